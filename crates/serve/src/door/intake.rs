//! Reading a request's body, within the limits on its size, its time, and the memory of all bodies together.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::header;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::TryStreamExt;
use hilt_protocol::{ApiError, ErrorKind};
use tokio::sync::Semaphore;

use super::access::is_open;
use super::{BATCHES, Connection, is_probe};
use crate::AppState;
use crate::config::LimitSettings;
use crate::http::refuse;
use crate::telemetry::Caller;

pub(crate) struct Intake {
    limits: LimitSettings,
    /// A permit for each byte.
    room: Arc<Semaphore>,
}

/// The middleware. A route is handed a body that is whole and in memory.
pub(super) async fn read_body(State(state): State<Arc<AppState>>, request: Request, next: Next) -> Response {
    let is_surplus = Connection::of(&request).is_some_and(|connection| connection.is_surplus);
    let (parts, body) = request.into_parts();
    let read = match parts.uri.path() {
        path if is_surplus && !is_probe(path) => {
            Err(ApiError::overloaded("too many connections are open", "max_connections"))
        }
        // These have no use for a body, and whoever lacks the key may take no room.
        path if is_open(&parts.method, path) => Ok(Vec::new()),
        path => state.intake.read(body, path == BATCHES).await,
    };
    match read {
        Ok(bytes) => next.run(Request::from_parts(parts, bytes.into())).await,
        Err(error) => ([(header::CONNECTION, "close")], refuse(&parts.uri, error.kind, error.message)).into_response(),
    }
}

impl Intake {
    pub(crate) fn new(limits: LimitSettings) -> Self {
        Self { limits, room: Arc::new(Semaphore::new(limits.max_buffered_bytes)) }
    }

    /// Takes room for the current request, until its reply and its job have both ended.
    pub(crate) fn reserve(&self, bytes: usize) -> Result<(), ApiError> {
        let room = Arc::clone(&self.room).try_acquire_many_owned(bytes.try_into().unwrap_or(u32::MAX));
        let full = |_| ApiError::overloaded("too many large requests are in flight", "max_buffered_mib");
        room.map(|room| Caller::current().hold(room)).map_err(full)
    }

    /// Room is taken as bytes come, so that announcing a large body holds none.
    async fn read(&self, body: Body, is_batch: bool) -> Result<Vec<u8>, ApiError> {
        let LimitSettings { max_body_bytes, max_batch_body_bytes, max_buffered_bytes, body_timeout, .. } = self.limits;
        let own =
            if is_batch { (max_batch_body_bytes, "max_batch_body_mib") } else { (max_body_bytes, "max_body_mib") };
        let (max_bytes, key) = own.min((max_buffered_bytes, "max_buffered_mib"));
        let check = |bytes: usize| match bytes <= max_bytes {
            true => Ok(()),
            false => {
                Err(ApiError::new(ErrorKind::TooLarge, format!("the body is above {} MiB", max_bytes >> 20)).past(key))
            }
        };
        check(body.size_hint().lower() as usize)?;

        let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
        let broken = |cause| ApiError::new(ErrorKind::Invalid, format!("the body could not be read: {cause}"));
        let read = async {
            while let Some(chunk) = chunks.try_next().await.map_err(broken)? {
                check(bytes.len() + chunk.len())?;
                self.reserve(chunk.len())?;
                bytes.extend_from_slice(&chunk);
            }
            Ok(())
        };
        let late = |_| {
            let cause = format!("the body did not arrive within {} seconds", body_timeout.as_secs_f64());
            ApiError::new(ErrorKind::Timeout, cause).past("body_timeout_s")
        };
        tokio::time::timeout(body_timeout, read).await.map_err(late)??;
        Ok(bytes)
    }
}
