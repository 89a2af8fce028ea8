//! `/v1/conversations`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::metadata;
use crate::ApiError;
use crate::json::{Body, FromBody};
use crate::validate::{require, require_field};

/// The most items that one request adds to a conversation. They are stored in one transaction.
pub const MAX_NEW_ITEMS: usize = 1000;

/// A request for a new conversation.
#[derive(Debug, Deserialize, ToSchema)]
pub struct CreateConversation {
    /// Its first items, as the `input` of a response has them.
    #[schema(value_type = Option<Vec<Object>>)]
    pub items: Option<Vec<Value>>,
    /// Kept with the conversation.
    #[schema(value_type = Option<Object>)]
    pub metadata: Option<Map<String, Value>>,
}

impl FromBody for CreateConversation {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let request: Self = body.read()?;
        check_item_count("items", request.items.as_ref().map_or(0, Vec::len))?;
        metadata::validate(request.metadata.as_ref())?;
        Ok(request)
    }
}

/// A request to change a conversation.
#[derive(Debug, Deserialize, ToSchema)]
pub struct UpdateConversation {
    /// It replaces all that the conversation had.
    #[schema(value_type = Option<Object>)]
    pub metadata: Option<Map<String, Value>>,
}

impl FromBody for UpdateConversation {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let request: Self = body.read()?;
        require("items", !body.has("items"), "add them with POST /v1/conversations/{id}/items")?;
        metadata::validate(request.metadata.as_ref())?;
        Ok(request)
    }
}

/// A request to add items to the end of a conversation.
#[derive(Debug, Deserialize, ToSchema)]
pub struct CreateItems {
    /// As the `input` of a response has them.
    #[schema(value_type = Vec<Object>)]
    pub items: Vec<Value>,
}

impl FromBody for CreateItems {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        require_field("items", body.has("items"))?;
        let request: Self = body.read()?;
        check_item_count("items", request.items.len())?;
        Ok(request)
    }
}

pub(super) fn check_item_count(param: &str, count: usize) -> Result<(), ApiError> {
    require(param, count <= MAX_NEW_ITEMS, format_args!("at most {MAX_NEW_ITEMS} can join a conversation at once"))
}

/// A list of items that responses read from and add to.
#[derive(Debug, Serialize, ToSchema)]
#[allow(missing_docs)]
pub struct ConversationObject {
    pub id: String,
    /// `conversation`.
    pub object: &'static str,
    /// Unix time in seconds.
    pub created_at: i64,
    #[schema(value_type = Object)]
    pub metadata: Map<String, Value>,
}

/// Names a conversation.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a conversation's id, or an object with its `id`")]
pub enum ConversationParam {
    /// By its id.
    Id(String),
    /// By an object.
    Object(ConversationId),
}

/// A conversation, by its id alone.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ConversationId {
    /// It starts with `conv_`.
    pub id: String,
}
