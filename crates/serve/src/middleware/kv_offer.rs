//! In disaggregated serving, tells the router where a context worker's KV can be fetched.

use axum::Json;
use axum::response::{IntoResponse, Response};

use crate::telemetry::Caller;

/// Adds the job's KV transfer offer, if any, to the response. Such a response is small: JSON with one token for each
/// choice.
pub(super) async fn add_to_reply(response: Response) -> Response {
    let caller = Caller::current();
    let Some(offer) = caller.offer().filter(|_| response.status().is_success()) else { return response };
    let (parts, body) = response.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
    let Ok(mut reply) = serde_json::from_slice(&body) else { return (parts, body).into_response() };
    offer.add_to(&mut reply);
    Json(reply).into_response()
}
