//! Reads the body of a new batch, and estimates the room that its results will take.

use std::sync::Arc;

use axum::body::Bytes;
use hilt_protocol::ApiError;
use hilt_protocol::anthropic::batches::{BatchItem, BatchRequest};
use serde::Deserialize;
use serde_json::Value;

use crate::batches::{BYTES_PER_TOKEN, PARSERS};
use crate::http;
use crate::models::{Entry, Purpose};
use crate::state::AppState;
use crate::store::NewItem;

/// The size of a result, excluding its text and the model's name.
const RESULT_OVERHEAD_BYTES: usize = 384;

#[derive(Deserialize)]
struct TokenLimit {
    max_tokens: Value,
}

#[derive(Deserialize)]
struct ModelName {
    model: String,
}

/// Parses a batch on a dedicated thread. A full-size batch takes seconds to parse, which would tie up the text workers.
///
/// Also returns the batch's model, which is the first item's. Replicas that serve that model will run the batch, but
/// each item still goes to the model that it names.
pub(super) async fn read(state: &Arc<AppState>, body: Bytes) -> Result<(Arc<Entry>, Vec<NewItem>), ApiError> {
    let state = Arc::clone(state);
    let tenant = http::current_tenant();
    let permit = PARSERS.acquire().await;
    let parse = move || {
        let _permit = permit;
        let request: BatchRequest = http::parse(&body, &state.settings.limits)?;
        let named = request.requests.first().and_then(|item| serde_json::from_str::<ModelName>(item.params.get()).ok());
        // If the item does not name a generative model, use the default here. The item gets its error when it runs.
        let choose = |name: Option<&str>| state.models.choose(name, Purpose::Generation, &tenant);
        let model = choose(named.as_ref().map(|named| named.model.as_str())).or_else(|_| choose(None))?;

        let overhead_bytes = RESULT_OVERHEAD_BYTES + model.name.len();
        let max_seq_len = model.max_seq_len();
        let items =
            request.requests.into_iter().map(|item| new_item(&state, item, overhead_bytes, max_seq_len)).collect();
        Ok((model, items))
    };
    tokio::task::spawn_blocking(parse).await.map_err(|cause| ApiError::internal(cause.to_string()))?
}

fn new_item(
    state: &AppState,
    BatchItem { custom_id, params }: BatchItem,
    overhead_bytes: usize,
    max_seq_len: usize,
) -> NewItem {
    // An item that is too large to run is stored without its params, and the worker gives it its error.
    let is_too_large = params.get().len() > state.settings.limits.max_body_bytes;
    let params: Box<str> = if is_too_large { Box::default() } else { params.into() };
    let tokens = max_tokens(&params).min(max_seq_len);
    let result_bytes = overhead_bytes + tokens * BYTES_PER_TOKEN;
    NewItem { custom_id, params, result_bytes }
}

/// An item's `max_tokens`, or 0 if it is missing or invalid, since the item's result will then be an error.
fn max_tokens(params: &str) -> usize {
    let number = match serde_json::from_str(params) {
        Ok(TokenLimit { max_tokens: Value::String(text) }) => text.trim().parse().ok(),
        Ok(TokenLimit { max_tokens }) => max_tokens.as_f64(),
        Err(_) => None,
    };
    number.map_or(0, |number| number as usize)
}
