//! Accepting connections, and ending those that stall.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::anyhow;
use axum::Router;
use axum::extract::Request;
use futures_util::future::Either;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::config::{LimitSettings, Settings};
use crate::tls::Tls;

/// Beyond `max_connections`, this many more connections each get one response, so that health probes still pass and
/// other clients learn that the server is full. Further connections wait in the kernel's backlog.
const OVERFLOW_CONNECTIONS: usize = 256;
const OVERFLOW_TIMEOUT: Duration = Duration::from_secs(1);
/// The file descriptors reserved for the store, the model and outgoing connections.
const RESERVED_FILES: usize = 128;
const BACKLOG: i32 = 4096;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// Closing a socket that has unread input resets it, and the client may lose the refusal that it was sent. So the rest
/// of a refused upload is thrown away for this long.
const LINGER: Duration = Duration::from_secs(5);
/// The first byte that a client of TLS sends. No HTTP request starts with it.
const TLS_HANDSHAKE: u8 = 0x16;

/// What a request knows of its connection.
#[derive(Clone, Copy)]
pub(crate) struct Connection {
    /// The address that the client connected to, even if the server listens on all interfaces.
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    /// Whether `max_connections` were already open when it was accepted.
    pub(crate) is_over_limit: bool,
    /// Whether the connection uses plain HTTP on an HTTPS port.
    pub(crate) lacks_tls: bool,
}

impl Connection {
    pub(crate) fn of(request: &Request) -> Option<Self> {
        request.extensions().get().copied()
    }
}

pub(crate) struct Listener {
    socket: TcpListener,
    pub(crate) address: SocketAddr,
    limits: LimitSettings,
    tls: Option<Arc<Tls>>,
    /// A permit for each connection that may be open.
    permits: Arc<Semaphore>,
    overflow_permits: Arc<Semaphore>,
}

impl Listener {
    pub(crate) async fn bind(Settings { host, port, limits, access, tls, .. }: &Settings) -> anyhow::Result<Self> {
        let tls = tls.as_ref().map(Tls::load).transpose()?.map(Arc::new);
        let socket = TcpListener::bind((host.as_str(), *port)).await.map_err(|cause| {
            let advice = match cause.kind() {
                std::io::ErrorKind::AddrInUse => "stop what is listening there, or pick another with --port",
                _ => "see --host and --port",
            };
            anyhow!("could not listen on {host}:{port}: {cause}; {advice}")
        })?;
        rustix::net::listen(&socket, BACKLOG)?;
        let address = socket.local_addr()?;
        if access.tenants.is_none() && !address.ip().to_canonical().is_loopback() {
            tracing::warn!("anyone who can reach {host} can use this server; set HILT_API_KEY to ask for a key");
        }
        let free_files = raise_open_file_limit().saturating_sub(OVERFLOW_CONNECTIONS + RESERVED_FILES);
        let max_connections = limits.max_connections.min(free_files.max(1));
        if max_connections < limits.max_connections {
            tracing::info!("the limit on open files leaves room for {max_connections} connections; see `ulimit -Hn`");
        }
        let permits = Arc::new(Semaphore::new(max_connections));
        let overflow_permits = Arc::new(Semaphore::new(OVERFLOW_CONNECTIONS));
        Ok(Self { socket, address, limits: *limits, tls, permits, overflow_permits })
    }

    /// Accepts connections until `close` resolves, and then waits for each one to finish its current response.
    pub(crate) async fn serve(&self, router: Router, close: impl Future<Output = ()>) {
        let closing = watch::Sender::new(());
        let accept = async {
            loop {
                if let Err(error) = self.accept(&router, closing.subscribe()).await {
                    tracing::warn!("a connection was not accepted: {error}");
                    // The process may be out of files or memory, so an immediate retry would fail too.
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            }
        };
        let renew_certificate = async {
            match &self.tls {
                Some(tls) => tls.watch().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = accept => {}
            () = renew_certificate => {}
            () = close => {}
        }
        closing.send_replace(());
        closing.closed().await;
    }

    async fn accept(&self, router: &Router, closing: watch::Receiver<()>) -> std::io::Result<()> {
        let (stream, peer) = self.socket.accept().await?;
        let (permit, is_over_limit) = tokio::select! {
            biased;
            permit = Arc::clone(&self.permits).acquire_owned() => (permit, false),
            permit = Arc::clone(&self.overflow_permits).acquire_owned() => (permit, true),
        };
        // Nagle's algorithm would hold a token back until the one before it is acknowledged.
        stream.set_nodelay(true)?;
        // The kernel then ends a connection whose client has stopped reading, or has vanished.
        let send_timeout = self.limits.send_timeout.as_millis().clamp(1, i32::MAX as u128) as u32;
        let _ = rustix::net::sockopt::set_tcp_user_timeout(&stream, send_timeout);

        let connection = Connection { local: stream.local_addr()?, peer, is_over_limit, lacks_tls: false };
        let header_timeout = if is_over_limit { OVERFLOW_TIMEOUT } else { self.limits.header_timeout };
        let router = router.clone();
        let acceptor = self.tls.as_ref().map(|tls| tls.acceptor());
        tokio::spawn(async move {
            match acceptor {
                Some(acceptor) => serve_tls(stream, acceptor, connection, router, header_timeout, closing).await,
                None => serve_http(stream, connection, router, header_timeout, closing).await,
            }
            drop(permit);
        });
        Ok(())
    }
}

/// Serves a connection on a TLS port. Plain HTTP is accepted too, so that the middleware can reject its requests with
/// an explanation.
async fn serve_tls(
    stream: TcpStream,
    acceptor: TlsAcceptor,
    connection: Connection,
    router: Router,
    header_timeout: Duration,
    mut closing: watch::Receiver<()>,
) {
    let handshake = async {
        let mut first_byte = [0];
        stream.peek(&mut first_byte).await?;
        if first_byte != [TLS_HANDSHAKE] {
            return Ok(Either::Left(stream));
        }
        acceptor.accept(stream).await.map(Either::Right)
    };
    let handshake = tokio::select! {
        handshake = timeout(header_timeout, handshake) => handshake.unwrap_or_else(|elapsed| Err(elapsed.into())),
        _ = closing.changed() => return,
    };
    match handshake {
        Ok(Either::Left(plain)) => {
            serve_http(plain, Connection { lacks_tls: true, ..connection }, router, header_timeout, closing).await
        }
        Ok(Either::Right(secure)) => serve_http(secure, connection, router, header_timeout, closing).await,
        Err(cause) => tracing::info!(client = %connection.peer, "a TLS handshake failed: {cause}"),
    }
}

async fn serve_http(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    connection: Connection,
    router: Router,
    header_timeout: Duration,
    mut closing: watch::Receiver<()>,
) {
    let linger = if connection.is_over_limit { OVERFLOW_TIMEOUT } else { LINGER };
    let router = TowerToHyperService::new(router);
    let has_request = AtomicBool::new(false);
    let service = service_fn(|mut request: Request<_>| {
        request.extensions_mut().insert(connection);
        has_request.store(true, Ordering::Relaxed);
        router.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(header_timeout);
    http.keep_alive(!connection.is_over_limit).max_buf_size(MAX_HEADER_BYTES);
    let outcome = {
        let mut serving = pin!(http.serve_connection(TokioIo::new(&mut stream), service));
        tokio::select! {
            outcome = &mut serving => outcome,
            _ = closing.changed() => {
                // hyper would wait for the rest of a first request's headers.
                if !has_request.load(Ordering::Relaxed) {
                    return;
                }
                serving.as_mut().graceful_shutdown();
                serving.await
            }
        }
    };
    drop(closing);
    if !outcome.is_err_and(|error| error.is_timeout()) {
        let close = async {
            stream.shutdown().await?;
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
        };
        let _ = timeout(linger, close).await;
    }
}

/// Each connection is an open file, and the usual soft limit is only 1,024. Gives the limit that now holds.
fn raise_open_file_limit() -> usize {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |files| files as usize)
}
