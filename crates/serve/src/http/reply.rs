//! Writing a reply that may be large.

use axum::Json;
use axum::response::{IntoResponse, Response};
use hilt_protocol::ApiError;
use serde::Serialize;

use crate::pipeline::Pipeline;

/// Replies larger than this are serialized on the text workers, since that takes a while.
const INLINE_BYTES: usize = 32 << 10;

/// Serializes the result of `build` as a JSON response. `bytes` is the approximate size of its data.
pub(crate) async fn json_reply<T: Serialize>(
    pipeline: &Pipeline,
    bytes: usize,
    build: impl FnOnce() -> T + Send + 'static,
) -> Result<Response, ApiError> {
    let respond = move || Json(build()).into_response();
    if bytes <= INLINE_BYTES { Ok(respond()) } else { pipeline.offload_sized(bytes, respond).await }
}
