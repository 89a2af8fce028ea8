//! Loads a request's history from the store: earlier turns and referenced items. Both count as part of the request's
//! body.

use std::collections::HashMap;

use hilt_protocol::json::Shape;
use hilt_protocol::{ApiError, ErrorKind};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::http::current_tenant;
use crate::state::AppState;
use crate::store::{ConversationEnd, History, ResponseKey, StoredItem};

#[derive(Deserialize)]
struct Body {
    output: Vec<Value>,
}

/// What comes before a turn's own input.
#[derive(Default)]
pub(super) struct Earlier {
    /// The items of a conversation of the Conversations API. They come first.
    given: Vec<StoredItem>,
    /// Each stored turn's input and body, oldest first.
    turns: Vec<(String, String)>,
    /// Whether the last of those turns is still running.
    pub(super) is_running: bool,
}

/// A stored response, with all that came before it.
pub(super) async fn load_chain(state: &AppState, key: &ResponseKey, max_bytes: usize) -> Result<Earlier, ApiError> {
    const PARAM: &str = "previous_response_id";
    let bytes = state.store.history_size(key).await?;
    check_size(PARAM, bytes, max_bytes)?;
    state.reserve_memory(bytes)?;
    let History { turns, given, is_running } = state.store.history(key).await?;
    let given = match given {
        Some(end) => load_items(state, &end, PARAM, bytes, max_bytes).await?,
        None => Vec::new(),
    };
    Ok(Earlier { given, turns, is_running })
}

pub(super) async fn load_conversation(state: &AppState, end: &ConversationEnd) -> Result<Earlier, ApiError> {
    let given = load_items(state, end, "conversation", 0, state.settings.limits.max_history_bytes).await?;
    Ok(Earlier { given, ..Earlier::default() })
}

/// Loads a conversation's items. Their size plus the `loaded_bytes` of other history must fit in `max_bytes`.
async fn load_items(
    state: &AppState,
    end: &ConversationEnd,
    param: &str,
    loaded_bytes: usize,
    max_bytes: usize,
) -> Result<Vec<StoredItem>, ApiError> {
    let bytes = state.store.size_before(end).await?;
    check_size(param, loaded_bytes + bytes, max_bytes)?;
    state.reserve_memory(bytes)?;
    state.store.items_before(end).await
}

fn check_size(param: &str, bytes: usize, max_bytes: usize) -> Result<(), ApiError> {
    if bytes > max_bytes {
        let cause = format!("its conversation is above {} MiB; start a new one", max_bytes >> 20);
        return Err(ApiError::too_long(param, cause).past("max_history_mib"));
    }
    Ok(())
}

pub(super) fn parse<T: DeserializeOwned>(json: &str) -> Result<T, ApiError> {
    serde_json::from_str(json).map_err(|cause| ApiError::internal(format!("a stored response is damaged: {cause}")))
}

impl Earlier {
    /// Limits the JSON values in the earlier inputs to the limit for one body, since a parsed value takes many times
    /// the memory of its text.
    pub(super) fn check_values(&self, param: &str, max_values: usize) -> Result<(), ApiError> {
        let of_turns = self.turns.iter().map(|(input, _)| Shape::of(input.as_bytes()).values);
        let of_items = self.given.iter().map(|item| Shape::of(item.json().as_bytes()).values);
        if of_turns.chain(of_items).sum::<usize>() > max_values {
            let cause = format!("its conversation has more than {max_values} JSON values; start a new one");
            return Err(ApiError::too_long(param, cause).past("max_json_values"));
        }
        Ok(())
    }

    /// Every input and output, in order, with or without the last turn's output.
    pub(super) fn items(&self, with_last_output: bool) -> Result<Vec<Value>, ApiError> {
        let mut items: Vec<Value> = self.given.iter().map(|item| parse(&item.json())).collect::<Result<_, _>>()?;
        for (index, (input, body)) in self.turns.iter().enumerate() {
            items.extend(parse::<Vec<Value>>(input)?);
            if with_last_output || index + 1 < self.turns.len() {
                items.extend(parse::<Body>(body)?.output);
            }
        }
        Ok(items)
    }
}

/// Builds an output item's id, which encodes the response and index that it is stored under.
pub(super) fn item_id(prefix: &str, response_id: &str, index: usize) -> String {
    format!("{prefix}_{}_{index}", response_id.strip_prefix("resp_").unwrap_or(response_id))
}

fn output_by_id(response: &str) -> Result<HashMap<String, Value>, ApiError> {
    let with_id = |item: Value| (item["id"].as_str().unwrap_or_default().to_owned(), item);
    Ok(parse::<Body>(response)?.output.into_iter().map(with_id).collect())
}

/// Replaces each `item_reference` with the output item that it names. `param` is the request field that holds the
/// items.
pub(super) async fn resolve_references(state: &AppState, param: &str, items: &mut [Value]) -> Result<(), ApiError> {
    let max_bytes = state.settings.limits.max_history_bytes;
    let mut bytes = 0;
    let mut outputs = HashMap::new();
    let mut charge = |more: usize| {
        bytes += more;
        if bytes > max_bytes {
            let cause = format!("what it refers to is above {} MiB", max_bytes >> 20);
            return Err(ApiError::too_long(param, cause).past("max_history_mib"));
        }
        state.reserve_memory(more)
    };
    for (index, item) in items.iter_mut().enumerate() {
        let is_reference = item["type"] == "item_reference" || (item["type"].is_null() && item["role"].is_null());
        let Some(id) = item["id"].as_str().filter(|_| is_reference) else { continue };
        let gone = || ApiError {
            kind: ErrorKind::NotFound,
            ..ApiError::invalid(&format!("{param}[{index}].id"), format!("no item `{id}` is stored"))
        };
        let response =
            format!("resp_{}", id.split_once('_').and_then(|(_, rest)| rest.rsplit_once('_')).unwrap_or_default().0);
        if !outputs.contains_key(&response) {
            let json = state.store.response(&ResponseKey::new(&current_tenant(), &response)).await;
            let json = json.map_err(|error| if error.kind == ErrorKind::NotFound { gone() } else { error })?;
            charge(json.len())?;
            outputs.insert(response.clone(), state.pipeline.offload(move || output_by_id(&json)).await??);
        }
        *item = outputs[&response].get(id).ok_or_else(gone)?.clone();
        charge(item.to_string().len())?;
        // Yield regularly, since a request may have very many references and this runs on an I/O thread.
        tokio::task::consume_budget().await;
    }
    Ok(())
}
