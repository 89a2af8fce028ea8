//! Writing a reply that may be large.

use axum::Json;
use axum::response::{IntoResponse, Response};
use hilt_protocol::ApiError;
use serde::Serialize;

use crate::pipeline::Pipeline;

/// A larger reply takes long enough to write that it is done on the text workers.
const INLINE_BYTES: usize = 32 << 10;

/// The JSON of what `build` gives, which is made from about this many `bytes`.
pub(crate) async fn json_reply<T: Serialize>(
    pipeline: &Pipeline,
    bytes: usize,
    build: impl FnOnce() -> T + Send + 'static,
) -> Result<Response, ApiError> {
    let respond = move || Json(build()).into_response();
    if bytes <= INLINE_BYTES { Ok(respond()) } else { pipeline.offload_sized(bytes, respond).await }
}
