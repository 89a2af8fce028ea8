//! `/v1/responses`.

mod input;
mod reply;
mod tools;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use self::input::ConversationBuilder;
pub use self::input::{CONTINUATION, as_resource, check_item};
pub use self::reply::{
    IncompleteDetails, InputTokenCount, InputTokensDetails, ItemList, ItemPart, OutputItem, Response, ResponseError,
    ResponseUsage, Status,
};
pub use self::tools::{Callee, Toolbox};
use super::conversations::{ConversationParam, check_item_count};
use super::{GenerationOptions, MAX_TOP_LOGPROBS, RequestedFormat};
use crate::conversation::{Conversation, Role};
use crate::fields::{Api, refuse_unread};
use crate::json::{Body, FromBody, read_at};
use crate::validate::{require, require_field, within};
use crate::{ApiError, ConversationOptions};

/// A request for a response.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ResponseRequest {
    /// The fields of this route alone.
    #[serde(flatten)]
    pub fields: ResponseFields,
    /// The fields shared with chat and Messages.
    #[serde(flatten)]
    pub conversation: ConversationOptions,
    /// The fields shared with every route.
    #[serde(flatten)]
    pub options: GenerationOptions,
    /// The body of a background request, from which another server can run it again.
    #[serde(skip)]
    pub source: Option<String>,
}

/// The request fields that only Responses has.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ResponseFields {
    /// What the user says, or a list of items.
    pub input: Option<Input>,
    /// They apply to this turn alone.
    pub instructions: Option<String>,
    /// The stored response that this one continues.
    pub previous_response_id: Option<String>,
    /// The stored conversation whose items come before `input`. This turn's input and output are added to it.
    pub conversation: Option<ConversationParam>,
    /// `function`, `custom` and `namespace` tools. Other kinds are skipped.
    #[schema(value_type = Option<Vec<Object>>)]
    pub tools: Option<Vec<Value>>,
    /// `none`, `auto`, `required`, one tool, or `allowed_tools`.
    pub tool_choice: Option<Value>,
    /// The most tokens to generate, reasoning included. Default, and at most, the rest of the context.
    pub max_output_tokens: Option<usize>,
    /// What happens to a conversation that does not fit the context. Default `disabled`.
    pub truncation: Option<Truncation>,
    /// Only `prewarm` is read.
    pub prompt_cache_options: Option<PromptCacheOptions>,
    /// The form of the text.
    pub text: Option<TextOptions>,
    /// `message.output_text.logprobs` asks for scores. Other entries are ignored.
    pub include: Option<Vec<String>>,
    /// Asks for scores, with this many of the likeliest tokens, up to 20.
    pub top_logprobs: Option<usize>,
    /// Whether to keep the response. Default true.
    pub store: Option<bool>,
    /// Whether to answer at once, and go on without the client.
    pub background: Option<bool>,
    /// Kept with the response.
    #[schema(value_type = Option<Object>)]
    pub metadata: Option<Map<String, Value>>,
    /// The response's id, in place of a random one. It starts with `resp_`.
    pub request_id: Option<String>,
}

/// What the user says, or a list of items.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of items")]
pub enum Input {
    /// One message of the user's.
    Text(String),
    /// Messages, reasoning, calls and their outputs.
    #[schema(value_type = Vec<Object>)]
    Items(Vec<Value>),
}

/// What happens to a conversation that does not fit the context.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Truncation {
    /// It loses its oldest turns.
    Auto,
    /// It is refused.
    #[default]
    Disabled,
}

/// Options of the prefix cache.
#[derive(Debug, Deserialize, ToSchema)]
pub struct PromptCacheOptions {
    /// Whether to compute and cache the prompt, and generate nothing.
    pub prewarm: Option<bool>,
}

/// The form of the text.
#[derive(Debug, Deserialize, ToSchema)]
pub struct TextOptions {
    /// `text`, `json_object`, or `json_schema` with its `name` and `schema`. Chat's other types work too.
    #[schema(value_type = Option<Object>)]
    pub format: Option<Map<String, Value>>,
}

impl TextOptions {
    fn requested_format(&self) -> Result<Option<RequestedFormat>, ApiError> {
        let Some(format) = &self.format else { return Ok(None) };
        read_at::<super::FormatSpec>("text.format", &format.clone().into())?.into_requested("text.format")
    }
}

impl FromBody for ResponseRequest {
    /// The request's tools are kept three times: as sent, as the model sees them, and as the response echoes them.
    const BYTES_PER_VALUE: usize = 512;

    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        refuse_unread(body, Api::Responses)?;
        let mut fields: ResponseFields = body.read()?;
        let mut conversation = ConversationOptions::from_body(body)?;
        conversation.add_format(fields.text.as_ref().map(TextOptions::requested_format).transpose()?.flatten())?;
        let mut options = GenerationOptions::for_conversation(body, conversation.format.as_ref())?;
        options.validate_single()?;
        options.truncates_history = fields.truncation == Some(Truncation::Auto);
        if fields.prompt_cache_options.as_ref().is_some_and(|cache| cache.prewarm == Some(true)) {
            options.max_tokens = Some(0);
            options.min_tokens = None;
        }
        if options.is_context_only() {
            // Do not store a context worker's response: the generation worker produces the real one.
            fields.store = Some(false);
            fields.background = None;
        }
        within("top_logprobs", fields.top_logprobs, 0..=MAX_TOP_LOGPROBS)?;
        let is_background = fields.background == Some(true);
        require("background", !(is_background && fields.store == Some(false)), "needs `store: true`")?;
        let has_history = fields.previous_response_id.is_some() || fields.conversation_id().is_some();
        require_field("input", fields.input.is_some() || has_history)?;
        if fields.conversation_id().is_some() {
            require(
                "conversation",
                fields.previous_response_id.is_none(),
                "cannot be given with `previous_response_id`",
            )?;
            if let Some(Input::Items(items)) = &fields.input {
                check_item_count("input", items.len())?;
            }
        }
        let is_id = fields.request_id.as_ref().is_none_or(|id| id.starts_with("resp_") && crate::is_id(id));
        require("request_id", is_id, "must be `resp_` and then letters, digits, `_` and `-`, 128 in all at most")?;
        Ok(Self { fields, conversation, options, source: is_background.then(|| body.text()) })
    }
}

impl ResponseFields {
    /// The id of the conversation that it names. An empty one names none.
    pub fn conversation_id(&self) -> Option<&str> {
        let id = match self.conversation.as_ref()? {
            ConversationParam::Id(id) => id,
            ConversationParam::Object(conversation) => &conversation.id,
        };
        (!id.is_empty()).then_some(id)
    }

    /// The field that brings its earlier turns.
    pub fn history_param(&self) -> &'static str {
        if self.conversation_id().is_some() { "conversation" } else { "previous_response_id" }
    }

    /// Takes this turn's items out.
    pub fn take_input(&mut self) -> Vec<Value> {
        match self.input.take() {
            None => Vec::new(),
            Some(Input::Text(text)) => vec![json!({"role": "user", "content": text})],
            Some(Input::Items(items)) => items,
        }
    }

    /// How many of the likeliest tokens to list, if scores are wanted.
    pub fn logprobs(&self) -> Option<usize> {
        let is_included = self.include.iter().flatten().any(|entry| entry == "message.output_text.logprobs");
        self.top_logprobs.filter(|&top| top > 0).or(is_included.then_some(0))
    }
}

impl ResponseRequest {
    /// The same as [`to_conversation`](Self::to_conversation), under its released name.
    pub fn lower(&self, history: &[Value], input: &[Value]) -> Result<(Conversation, Toolbox), ApiError> {
        self.to_conversation(history, input)
    }

    /// The conversation of the earlier turns' items and this turn's, and how to read its calls.
    pub fn to_conversation(&self, history: &[Value], input: &[Value]) -> Result<(Conversation, Toolbox), ApiError> {
        let fields = &self.fields;
        let mut builder = ConversationBuilder::new(Toolbox::new(fields.tools.as_deref().unwrap_or_default())?);
        if let Some(instructions) = fields.instructions.as_ref().filter(|text| !text.is_empty()) {
            builder.turns.add_text(Role::Developer, instructions);
        }
        for item in history {
            builder.add(item, fields.history_param())?;
        }
        for (index, item) in input.iter().enumerate() {
            builder.add(item, &format!("input[{index}]"))?;
        }
        let ConversationBuilder { turns, mut toolbox, effort, text } = builder;
        require("input", !turns.messages.is_empty(), "must not be empty")?;

        let mut conversation = Conversation::new(turns.messages);
        toolbox.choose(fields.tool_choice.as_ref(), &mut conversation)?;
        self.conversation.apply_to(&mut conversation)?;
        conversation.reasoning_effort = effort.or(conversation.reasoning_effort);
        if let Some(text) = text {
            let requested = text.requested_format()?;
            conversation.strict_format = requested.as_ref().is_some_and(|requested| requested.is_strict);
            conversation.response_format = requested.map(|requested| requested.format);
        }
        Ok((conversation, toolbox))
    }
}
