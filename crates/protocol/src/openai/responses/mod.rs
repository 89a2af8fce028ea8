//! `/v1/responses`.

mod input;
mod reply;
mod tools;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

pub use self::input::as_resource;
pub use self::reply::{
    IncompleteDetails, InputTokensDetails, ItemList, ItemPart, OutputItem, Response, ResponseError, ResponseUsage,
    Status,
};
pub use self::tools::{Callee, Toolbox};
use super::{GenerationOptions, MAX_TOP_LOGPROBS};
use crate::ApiError;
use crate::conversation::{Conversation, ReasoningEffort, ResponseFormat, Role};
use crate::json::{Body, FromBody};
use crate::turns::Turns;
use crate::validate::{require, require_field, within};

const UNSUPPORTED: &[(&str, &str)] = &[
    ("prompt", "there are no stored prompts"),
    ("conversation", "use `previous_response_id` instead"),
    ("prompt_token_ids", "use chat or completions for token ids"),
];

/// A request for a response.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ResponseRequest {
    /// The fields of this route alone.
    #[serde(flatten)]
    pub fields: ResponseFields,
    /// The fields shared with chat.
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
    /// `function`, `custom` and `namespace` tools. Other kinds are skipped.
    #[schema(value_type = Option<Vec<Object>>)]
    pub tools: Option<Vec<Value>>,
    /// `none`, `auto`, `required`, one tool, or `allowed_tools`.
    pub tool_choice: Option<Value>,
    /// Whether a response may hold several calls. Default true.
    pub parallel_tool_calls: Option<bool>,
    /// The most tokens to generate, reasoning included. Default, and at most, the rest of the context.
    pub max_output_tokens: Option<usize>,
    /// How hard to think.
    pub reasoning: Option<ReasoningOptions>,
    /// After this many tokens of reasoning, the model is made to answer.
    pub thinking_token_budget: Option<usize>,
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

/// How hard to think. There are no summaries: reasoning is given whole.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ReasoningOptions {
    /// For gpt-oss, whose default is `low`, and for templates that read it.
    pub effort: Option<ReasoningEffort>,
}

/// The form of the text.
#[derive(Debug, Deserialize, ToSchema)]
pub struct TextOptions {
    /// `text`, `json_object`, or `json_schema` with its `name` and `schema`. Chat's other types work too.
    #[schema(value_type = Option<Object>)]
    pub format: Option<Map<String, Value>>,
}

impl FromBody for ResponseRequest {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        body.refuse(UNSUPPORTED)?;
        let (mut fields, mut options) = (body.read::<ResponseFields>()?, GenerationOptions::from_body(body)?);
        options.max_tokens = fields.max_output_tokens.or(options.max_tokens);
        options.validate_single()?;
        if options.is_context_only() {
            // The generation worker's response is the real one.
            (fields.store, fields.background) = (Some(false), None);
        }
        within("top_logprobs", fields.top_logprobs, 0..=MAX_TOP_LOGPROBS)?;
        let is_background = fields.background == Some(true);
        require("background", !(is_background && fields.store == Some(false)), "needs `store: true`")?;
        require_field("input", fields.input.is_some() || fields.previous_response_id.is_some())?;
        let is_id = fields.request_id.as_ref().is_none_or(|id| id.starts_with("resp_") && crate::is_id(id));
        require("request_id", is_id, "must be `resp_` and then letters, digits, `_` and `-`, 128 in all at most")?;
        Ok(Self { fields, options, source: is_background.then(|| body.text()) })
    }
}

impl ResponseFields {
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

    /// The conversation of the earlier turns' items and this turn's, and how to read its calls.
    pub fn lower(&self, history: &[Value], input: &[Value]) -> Result<(Conversation, Toolbox), ApiError> {
        let (mut turns, mut toolbox) = (Turns::default(), Toolbox::new(self.tools.as_deref().unwrap_or_default())?);
        if let Some(instructions) = self.instructions.as_ref().filter(|text| !text.is_empty()) {
            turns.say(Role::Developer, instructions);
        }
        for item in history {
            input::lower(item, "previous_response_id", &mut turns, &mut toolbox)?;
        }
        for (index, item) in input.iter().enumerate() {
            input::lower(item, &format!("input[{index}]"), &mut turns, &mut toolbox)?;
        }
        require("input", !turns.messages.is_empty(), "must not be empty")?;
        let (tools, tool_choice) = toolbox.choose(self.tool_choice.as_ref())?;
        let effort = self.reasoning.as_ref().and_then(|reasoning| reasoning.effort);
        let conversation = Conversation {
            tools,
            tool_choice,
            parallel_tool_calls: self.parallel_tool_calls.unwrap_or(true),
            response_format: self.response_format()?,
            reasoning_effort: effort,
            ..Conversation::new(turns.messages)
        };
        Ok((conversation, toolbox))
    }

    fn format(&self) -> Option<&Map<String, Value>> {
        self.text.as_ref()?.format.as_ref()
    }

    fn response_format(&self) -> Result<Option<ResponseFormat>, ApiError> {
        let Some(format) = self.format() else { return Ok(None) };
        let mut spec = Value::Object(format.clone());
        if spec["type"] == "json_schema" {
            require_field("text.format.schema", !spec["schema"].is_null())?;
            spec["json_schema"] = format.clone().into();
        }
        super::FormatSpec::lower(Some(crate::json::read_at("text.format", &spec)?))
            .map_err(|error| error.renamed("response_format", "text.format"))
    }
}
