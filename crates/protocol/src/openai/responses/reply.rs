//! A response, and its items.

use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::{ResponseRequest, Toolbox, Truncation};
use crate::openai::CompletionTokensDetails;
use crate::openai::chat::ChatLogprob;
use crate::openai::conversations::ConversationId;

/// A response. The fields without a note are the request's, or their defaults.
#[derive(Debug, Serialize, ToSchema)]
#[allow(missing_docs)]
pub struct Response {
    pub id: String,
    /// `response`.
    pub object: &'static str,
    /// Unix time in seconds.
    pub created_at: i64,
    /// Null unless it has completed.
    pub completed_at: Option<i64>,
    /// The served model's name.
    pub model: String,
    pub status: Status,
    /// Null unless it has failed.
    pub error: Option<ResponseError>,
    /// Null unless it is incomplete.
    pub incomplete_details: Option<IncompleteDetails>,
    /// What the model has written so far.
    pub output: Vec<OutputItem>,
    /// Only once it has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<ResponseUsage>,
    pub instructions: Option<String>,
    pub previous_response_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub conversation: Option<ConversationId>,
    /// Without those that were skipped.
    #[schema(value_type = Vec<Object>)]
    pub tools: Vec<Value>,
    pub tool_choice: Value,
    pub parallel_tool_calls: bool,
    pub max_output_tokens: Option<usize>,
    pub max_tool_calls: Option<usize>,
    /// The one that is used, which may be the model's default.
    pub temperature: f64,
    /// The `top_p` that the reply was sampled with.
    pub top_p: f64,
    #[schema(value_type = Object)]
    pub reasoning: Value,
    #[schema(value_type = Object)]
    pub text: Value,
    pub truncation: Truncation,
    /// Whether it is in fact kept.
    pub store: bool,
    pub background: bool,
    #[schema(value_type = Object)]
    pub metadata: Map<String, Value>,
}

impl Response {
    /// A response that has just started.
    pub fn new(id: String, model: String, created_at: i64, request: &ResponseRequest, toolbox: &Toolbox) -> Self {
        let ResponseRequest { fields, conversation, options, .. } = request;
        // Convert through the decimal string, so that 0.7 does not become 0.699999988.
        let as_written = |value: Option<f32>| value.and_then(|value| value.to_string().parse().ok()).unwrap_or(1.0);
        let format = fields.text.as_ref().and_then(|text| text.format.as_ref());
        let mut format = format.map_or(json!({"type": "text"}), |format| format.clone().into());
        if format["type"] == "json_schema" && format["name"].is_null() {
            format["name"] = "response".into();
        }
        Self {
            id,
            object: "response",
            created_at,
            completed_at: None,
            model,
            status: Status::InProgress,
            error: None,
            incomplete_details: None,
            output: Vec::new(),
            usage: None,
            instructions: fields.instructions.clone(),
            previous_response_id: fields.previous_response_id.clone(),
            conversation: fields.conversation_id().map(|id| ConversationId { id: id.into() }),
            tools: toolbox.accepted.clone(),
            tool_choice: fields.tool_choice.clone().unwrap_or_else(|| "auto".into()),
            parallel_tool_calls: conversation.parallel_tool_calls.unwrap_or(true),
            max_output_tokens: options.max_tokens,
            max_tool_calls: conversation.max_tool_calls,
            temperature: as_written(options.temperature),
            top_p: as_written(options.top_p),
            reasoning: json!({"effort": conversation.reasoning_effort, "summary": null}),
            text: json!({"format": format}),
            truncation: fields.truncation.unwrap_or_default(),
            store: fields.store.unwrap_or(true),
            background: fields.background.unwrap_or(false),
            metadata: fields.metadata.clone().unwrap_or_default(),
        }
    }

    /// A copy of an in-progress response, without the fields whose size depends on the request or the model.
    pub fn outline(&self) -> Self {
        Self {
            id: self.id.clone(),
            model: self.model.clone(),
            error: None,
            incomplete_details: None,
            output: Vec::new(),
            usage: None,
            instructions: None,
            previous_response_id: self.previous_response_id.clone(),
            conversation: self.conversation.clone(),
            tools: Vec::new(),
            tool_choice: "auto".into(),
            reasoning: self.reasoning.clone(),
            text: json!({}),
            metadata: Map::new(),
            ..*self
        }
    }
}

/// How far a response or an item has got. Only a response can fail or be cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ResponseStatus)]
#[allow(missing_docs)]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
    Cancelled,
}

/// Why a response failed.
#[derive(Debug, Serialize, ToSchema)]
pub struct ResponseError {
    /// `server_error` or `invalid_prompt`.
    pub code: &'static str,
    /// The cause, for people.
    pub message: String,
}

/// Why a response is incomplete.
#[derive(Debug, Serialize, ToSchema)]
pub struct IncompleteDetails {
    /// `max_output_tokens`, which stands for the end of the context too.
    pub reason: &'static str,
}

/// Something that the model wrote. It can be sent back as input.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum OutputItem {
    Reasoning {
        id: String,
        status: Status,
        /// Always empty.
        summary: Vec<ItemPart>,
        content: Vec<ItemPart>,
    },
    Message {
        id: String,
        status: Status,
        role: &'static str,
        content: Vec<ItemPart>,
    },
    FunctionCall {
        id: String,
        status: Status,
        call_id: String,
        name: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<String>,
        arguments: String,
    },
    CustomToolCall {
        id: String,
        status: Status,
        call_id: String,
        name: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<String>,
        input: String,
    },
}

/// The text of an item.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum ItemPart {
    ReasoningText {
        text: String,
    },
    OutputText {
        text: String,
        /// Always empty.
        annotations: Vec<String>,
        logprobs: Vec<ChatLogprob>,
    },
}

/// Token counts.
#[derive(Debug, Serialize, ToSchema)]
#[allow(missing_docs)]
pub struct ResponseUsage {
    pub input_tokens: usize,
    pub input_tokens_details: InputTokensDetails,
    pub output_tokens: usize,
    pub output_tokens_details: CompletionTokensDetails,
    pub total_tokens: usize,
}

/// More about the input.
#[derive(Debug, Serialize, ToSchema)]
pub struct InputTokensDetails {
    /// Tokens that came from the KV cache.
    pub cached_tokens: usize,
    /// 0, since caching costs nothing.
    pub cache_write_tokens: usize,
}

/// The length of the prompt that a request for a response would have.
#[derive(Debug, Serialize, ToSchema)]
#[allow(missing_docs)]
pub struct InputTokenCount {
    /// `response.input_tokens`.
    pub object: &'static str,
    pub input_tokens: usize,
}

/// A page of the items of a conversation, or of those that a response was given.
#[derive(Debug, Serialize, ToSchema)]
#[allow(missing_docs)]
pub struct ItemList {
    /// `list`.
    pub object: &'static str,
    #[schema(value_type = Vec<Object>)]
    pub data: Vec<Value>,
    pub first_id: String,
    pub last_id: String,
    pub has_more: bool,
}
