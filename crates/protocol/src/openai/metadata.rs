//! The `metadata` of a batch or a conversation.

use serde_json::{Map, Value};

use crate::ApiError;
use crate::validate::require;

/// OpenAI's own limits come to less, whatever the characters.
const MAX_BYTES: usize = 64 << 10;

/// Any JSON is kept, but a list gives a hundred of these at once, so their size is limited.
pub(super) fn validate(metadata: Option<&Map<String, Value>>) -> Result<(), ApiError> {
    let bytes = serde_json::to_string(&metadata).map_or(usize::MAX, |json| json.len());
    require("metadata", bytes <= MAX_BYTES, format_args!("must be at most {} KiB", MAX_BYTES >> 10))
}
