//! Reading a request's body, within the limits on its size, its time, and the memory of all bodies together.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::TryStreamExt;
use hilt_protocol::{ApiError, ErrorKind};
use tokio::sync::Semaphore;

use super::compression::{self, Decoder, Encoding};
use super::paths::{BATCHES, FILES, is_probe, is_public};
use crate::config::LimitSettings;
use crate::http::refuse;
use crate::listener::Connection;
use crate::state::AppState;

/// Bodies that are being decoded at once. Each decoder has a window of up to 8 MiB.
const MAX_DECODERS: usize = 16;

pub(super) struct BodyReader {
    state: Arc<AppState>,
    decoders: Semaphore,
}

/// The middleware that gives routes a complete, decompressed body in memory. Only the file upload route reads its own
/// body.
pub(super) async fn read(State(reader): State<Arc<BodyReader>>, request: Request, next: Next) -> Response {
    let is_over_limit = Connection::of(&request).is_some_and(|connection| connection.is_over_limit);
    let (mut parts, body) = request.into_parts();
    let read = match parts.uri.path() {
        path if is_over_limit && !is_probe(path) => {
            Err(ApiError::overloaded("too many connections are open", "max_connections"))
        }
        FILES if parts.method == Method::POST => return next.run(Request::from_parts(parts, body)).await,
        // These routes need no body, and a client without the key must not be able to take memory.
        path if is_public(&parts.method, path) => Ok(Vec::new()),
        _ => reader.read_and_decode(&mut parts, body).await,
    };
    match read {
        Ok(bytes) => next.run(Request::from_parts(parts, bytes.into())).await,
        Err(error) => {
            let accepted = [(header::ACCEPT_ENCODING, compression::SUPPORTED)];
            let accepted = (error.kind == ErrorKind::UnsupportedEncoding).then_some(accepted);
            ([(header::CONNECTION, "close")], accepted, refuse(&parts.uri, error.kind, error.message)).into_response()
        }
    }
}

/// The most bytes that a body may have, both as it is sent and once it is decoded.
#[derive(Clone, Copy)]
struct SizeLimit {
    bytes: usize,
    key: &'static str,
}

impl SizeLimit {
    fn of(limits: &LimitSettings, path: &str) -> Self {
        let own = match path {
            BATCHES => Self { bytes: limits.max_batch_body_bytes, key: "max_batch_body_mib" },
            _ => Self { bytes: limits.max_body_bytes, key: "max_body_mib" },
        };
        let shared = Self { bytes: limits.max_buffered_bytes, key: "max_buffered_mib" };
        std::cmp::min_by_key(own, shared, |limit| limit.bytes)
    }

    fn check(self, what: &str, bytes: usize) -> Result<(), ApiError> {
        if bytes <= self.bytes {
            return Ok(());
        }
        Err(ApiError::new(ErrorKind::TooLarge, format!("{what} is above {} MiB", self.bytes >> 20)).past(self.key))
    }
}

impl BodyReader {
    pub(super) fn new(state: &Arc<AppState>) -> Self {
        Self { state: Arc::clone(state), decoders: Semaphore::new(MAX_DECODERS) }
    }

    async fn read_and_decode(&self, parts: &mut Parts, body: Body) -> Result<Vec<u8>, ApiError> {
        let limit = SizeLimit::of(&self.state.settings.limits, parts.uri.path());
        // Some clients put the header on every request, even one with no body.
        let encoding = if body.is_end_stream() { None } else { Encoding::of(&parts.headers)? };
        let bytes = self.read(body, limit).await?;
        let Some(encoding) = encoding else { return Ok(bytes) };

        let _permit = self.decoders.acquire().await;
        let mut decoder = Decoder::new(encoding, bytes)?;
        while !decoder.is_done {
            let reserved = decoder.decoded.len();
            decoder = self.state.pipeline.offload(move || decoder.step()).await??;
            limit.check("the decoded body", decoder.decoded.len())?;
            self.state.reserve_memory(decoder.decoded.len() - reserved)?;
        }
        parts.headers.remove(header::CONTENT_ENCODING);
        parts.headers.insert(header::CONTENT_LENGTH, HeaderValue::from(decoder.decoded.len()));
        Ok(decoder.decoded)
    }

    /// Memory is reserved as the bytes arrive, so a large `Content-Length` alone reserves nothing.
    async fn read(&self, body: Body, limit: SizeLimit) -> Result<Vec<u8>, ApiError> {
        let body_timeout = self.state.settings.limits.body_timeout;
        limit.check("the body", body.size_hint().lower() as usize)?;

        let mut chunks = body.into_data_stream();
        let mut bytes = Vec::new();
        let broken = |cause| ApiError::new(ErrorKind::Invalid, format!("the body could not be read: {cause}"));
        let read = async {
            while let Some(chunk) = chunks.try_next().await.map_err(broken)? {
                limit.check("the body", bytes.len() + chunk.len())?;
                self.state.reserve_memory(chunk.len())?;
                bytes.extend_from_slice(&chunk);
            }
            Ok(())
        };
        let timed_out = |_| {
            let cause = format!("the body did not arrive within {} seconds", body_timeout.as_secs_f64());
            ApiError::new(ErrorKind::Timeout, cause).past("body_timeout_s")
        };
        tokio::time::timeout(body_timeout, read).await.map_err(timed_out)??;
        Ok(bytes)
    }
}
