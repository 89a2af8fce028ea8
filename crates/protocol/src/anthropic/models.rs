//! `/v1/models`, as Anthropic's clients read it.

use serde::Serialize;

/// A served model.
#[derive(Debug, Serialize)]
pub struct ModelInfo {
    /// The model's name.
    pub id: String,
    /// `model`.
    pub r#type: &'static str,
    /// The same value as `id`.
    pub display_name: String,
    /// RFC 3339, in UTC.
    pub created_at: String,
    /// `active`.
    pub lifecycle: &'static str,
    /// The most tokens that a prompt and its output may have together.
    pub max_input_tokens: usize,
    /// The same value as `max_input_tokens`.
    pub max_tokens: usize,
}

/// The only page of the list.
#[derive(Debug, Serialize)]
#[allow(missing_docs)]
pub struct ModelPage {
    pub data: Vec<ModelInfo>,
    pub has_more: bool,
    pub first_id: Option<String>,
    pub last_id: Option<String>,
}
