//! A request's id, and its one line in the log.
//!
//! The line has no header, query or body, and no message of a 4xx, since those can quote a prompt or a key.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;
use hilt_protocol::ApiError;
use http_body_util::BodyExt;
use tracing::Level;

use super::paths::is_probe;
use crate::listener::Connection;
use crate::telemetry::Caller;

/// OpenAI's clients read the first, and Anthropic's the second.
const HEADERS: [&str; 2] = ["x-request-id", "request-id"];
const MAX_ID_BYTES: usize = 128;
const MAX_PATH_BYTES: usize = 200;
/// nginx's status for a client that left before any answer.
const CLIENT_LEFT: u16 = 499;

/// A request's log line, written on drop: once the response has been sent or the client has disconnected.
struct LogLine {
    id: String,
    method: Method,
    path: String,
    client: Option<SocketAddr>,
    arrival: Instant,
    caller: Caller,
    status: u16,
    error: Option<ApiError>,
}

/// The outermost middleware. A request id set by a proxy is reused, so that both logs show the same id.
pub(super) async fn record(request: Request, next: Next) -> Response {
    let is_plain = |id: &&str| {
        (1..=MAX_ID_BYTES).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:".contains(&byte))
    };
    let given = request.headers().get(HEADERS[0]).and_then(|id| id.to_str().ok()).filter(is_plain);
    let path = request.uri().path();
    let connection = Connection::of(&request);
    let mut line = LogLine {
        id: given.map_or_else(|| format!("req_{:016x}", fastrand::u64(..)), str::to_owned),
        method: request.method().clone(),
        path: path[..path.floor_char_boundary(MAX_PATH_BYTES)].escape_debug().to_string(),
        client: connection.map(|connection| connection.peer),
        arrival: Instant::now(),
        caller: Caller::new(connection.map(|connection| connection.local)),
        status: CLIENT_LEFT,
        error: None,
    };
    let mut response = line.caller.clone().scope(next.run(request)).await;

    let id = HeaderValue::from_str(&line.id).expect("an id is visible ASCII");
    for name in HEADERS {
        response.headers_mut().insert(name, id.clone());
    }
    line.status = response.status().as_u16();
    line.error = response.extensions_mut().remove();
    // The closure keeps the line alive until the body is dropped. Unlike a stream, `map_err` preserves the body's
    // length.
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _ = &line;
            error
        }))
    })
}

impl Drop for LogLine {
    fn drop(&mut self) {
        let job = self.caller.summary();
        let error = self.error.as_ref().or(job.as_ref().and_then(|job| job.error));
        let is_server_error = error.is_some_and(|error| error.kind.status() >= 500);
        // Only the top-level field is logged, since deeper parts of the path may be the client's own keys.
        let param = error.and_then(|error| error.param.as_deref()?.split(['.', '[']).next());
        let millis = |time: Duration| time.as_millis() as u64;
        macro_rules! line {
            ($level:expr) => {
                tracing::event!(
                    $level,
                    status = self.status,
                    ms = millis(self.arrival.elapsed()),
                    first_token_ms = job.as_ref().and_then(|job| job.first_token).map(millis),
                    prompt_tokens = job.as_ref().map(|job| job.usage.prompt_tokens),
                    cached_tokens = job.as_ref().map(|job| job.usage.cached_tokens),
                    output_tokens = job.as_ref().map(|job| job.usage.completion_tokens),
                    finish = job.as_ref().map(|job| display(job.finish)),
                    param = param.map(|param| display(param.escape_debug())),
                    error = error.filter(|_| is_server_error).map(|error| &*error.message),
                    tenant = self.caller.tenant_name().map(display),
                    client = self.client.map(display),
                    id = %self.id,
                    "{} {}",
                    self.method,
                    self.path,
                )
            };
        }
        if is_probe(&self.path) && self.status != 500 {
            line!(Level::DEBUG);
        } else if is_server_error || self.status >= 500 {
            line!(Level::WARN);
        } else {
            line!(Level::INFO);
        }
    }
}
