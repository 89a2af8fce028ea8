//! What a request takes from the store: earlier turns, and the items that it refers to. Both count as part of its body.

use std::collections::HashMap;

use hilt_protocol::json::Shape;
use hilt_protocol::{ApiError, ErrorKind};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::state::AppState;
use crate::store::History;

#[derive(Deserialize)]
struct Body {
    output: Vec<Value>,
}

pub(super) async fn load(state: &AppState, id: &str, max_bytes: usize) -> Result<History, ApiError> {
    let bytes = state.store.history_size(id).await?;
    if bytes > max_bytes {
        let cause = format!("its conversation is above {} MiB; start a new one", max_bytes >> 20);
        return Err(ApiError::too_long("previous_response_id", cause).past("max_history_mib"));
    }
    state.reserve_memory(bytes)?;
    state.store.history(id).await
}

pub(super) fn parse<T: DeserializeOwned>(json: &str) -> Result<T, ApiError> {
    serde_json::from_str(json).map_err(|cause| ApiError::internal(format!("a stored response is damaged: {cause}")))
}

/// A parsed value takes many times its text, so the earlier turns' inputs may have only as many as one body.
pub(super) fn check_values(history: &History, max_values: usize) -> Result<(), ApiError> {
    if history.turns.iter().map(|(input, _)| Shape::of(input.as_bytes()).values).sum::<usize>() > max_values {
        let cause = format!("its conversation has more than {max_values} JSON values; start a new one");
        return Err(ApiError::too_long("previous_response_id", cause).past("max_json_values"));
    }
    Ok(())
}

/// Every turn's input and output, in order, with or without the last one's output.
pub(super) fn items(history: &History, with_last_output: bool) -> Result<Vec<Value>, ApiError> {
    let mut items = Vec::new();
    for (index, (input, body)) in history.turns.iter().enumerate() {
        items.extend(parse::<Vec<Value>>(input)?);
        if with_last_output || index + 1 < history.turns.len() {
            items.extend(parse::<Body>(body)?.output);
        }
    }
    Ok(items)
}

/// An output item's id says where it is stored.
pub(super) fn item_id(prefix: &str, response_id: &str, index: usize) -> String {
    format!("{prefix}_{}_{index}", response_id.strip_prefix("resp_").unwrap_or(response_id))
}

fn output_by_id(response: &str) -> Result<HashMap<String, Value>, ApiError> {
    let with_id = |item: Value| (item["id"].as_str().unwrap_or_default().to_owned(), item);
    Ok(parse::<Body>(response)?.output.into_iter().map(with_id).collect())
}

/// Puts the output item that each `item_reference` names in its place.
pub(super) async fn resolve_references(state: &AppState, items: &mut [Value]) -> Result<(), ApiError> {
    let max_bytes = state.settings.limits.max_history_bytes;
    let mut bytes = 0;
    let mut outputs = HashMap::new();
    let mut charge = |more: usize| {
        bytes += more;
        if bytes > max_bytes {
            let cause = format!("what it refers to is above {} MiB", max_bytes >> 20);
            return Err(ApiError::too_long("input", cause).past("max_history_mib"));
        }
        state.reserve_memory(more)
    };
    for (index, item) in items.iter_mut().enumerate() {
        let is_reference = item["type"] == "item_reference" || (item["type"].is_null() && item["role"].is_null());
        let Some(id) = item["id"].as_str().filter(|_| is_reference) else { continue };
        let gone = || ApiError {
            kind: ErrorKind::NotFound,
            ..ApiError::invalid(&format!("input[{index}].id"), format!("no item `{id}` is stored"))
        };
        let response =
            format!("resp_{}", id.split_once('_').and_then(|(_, rest)| rest.rsplit_once('_')).unwrap_or_default().0);
        if !outputs.contains_key(&response) {
            let json = state.store.response(&response).await;
            let json = json.map_err(|error| if error.kind == ErrorKind::NotFound { gone() } else { error })?;
            charge(json.len())?;
            outputs.insert(response.clone(), state.pipeline.offload(move || output_by_id(&json)).await??);
        }
        *item = outputs[&response].get(id).ok_or_else(gone)?.clone();
        charge(item.to_string().len())?;
        // A request may have very many, and this is an I/O thread.
        tokio::task::consume_budget().await;
    }
    Ok(())
}
