//! The `metadata` of a batch or a conversation.

use serde_json::{Map, Value};

use crate::ApiError;
use crate::validate::require;

/// This is above what OpenAI's own metadata limits allow, whatever characters are used.
const MAX_BYTES: usize = 64 << 10;

/// Limits the size of metadata. Any JSON is accepted, but a list returns up to a hundred of these at once.
pub(super) fn validate(metadata: Option<&Map<String, Value>>) -> Result<(), ApiError> {
    let bytes = serde_json::to_string(&metadata).map_or(usize::MAX, |json| json.len());
    require("metadata", bytes <= MAX_BYTES, format_args!("must be at most {} KiB", MAX_BYTES >> 10))
}
