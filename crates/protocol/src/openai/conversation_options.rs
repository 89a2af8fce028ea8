//! The request fields that chat, Responses and Messages share. Each API takes the spellings of the other two.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::ApiError;
use crate::conversation::{Conversation, ReasoningEffort};
use crate::json::{Body, FromBody};
use crate::openai::{FormatSpec, RequestedFormat};
use crate::validate::{agree, require};

/// How a conversation is rendered, and the form of the reply to it.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ConversationOptions {
    /// Whether a reply may hold several calls. Default true.
    pub parallel_tool_calls: Option<bool>,
    /// The most calls that a reply may hold.
    pub max_tool_calls: Option<usize>,
    /// What the text after any reasoning must match.
    response_format: Option<FormatSpec>,
    /// What that field and its other spellings come to.
    #[serde(skip)]
    pub format: Option<RequestedFormat>,
    /// For gpt-oss, whose default is `low`, and for templates that read it.
    pub reasoning_effort: Option<ReasoningEffort>,
    /// How hard to think, as Responses spells it.
    reasoning: Option<ReasoningOptions>,
    /// Whether, and how long, to think, as Messages spells it.
    thinking: Option<Thinking>,
    /// Whether to think. A model that cannot ignores it.
    enable_thinking: Option<bool>,
    /// After this many tokens of reasoning, the model is made to answer. -1 is no limit.
    #[schema(minimum = -1)]
    thinking_token_budget: Option<i64>,
    /// Whether the prompt ends by opening the assistant's turn. Default true.
    add_generation_prompt: Option<bool>,
    /// Whether the reply goes on from the end of the last message, in place of opening a new turn.
    pub continue_final_message: Option<bool>,
    /// Passed to templates that cite documents.
    documents: Option<Vec<Value>>,
    /// More variables for the chat template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Settings for the model's image processor, such as `max_pixels`. They are read only if the model is given an image.
    #[schema(value_type = Option<Object>)]
    mm_processor_kwargs: Option<Value>,
    /// Its `image` is refused if the model is given an image.
    #[schema(value_type = Option<Object>)]
    media_io_kwargs: Option<Value>,
}

/// How hard to think. There are no summaries: reasoning is given whole.
#[derive(Debug, Deserialize, ToSchema)]
struct ReasoningOptions {
    /// The same as `reasoning_effort`.
    effort: Option<ReasoningEffort>,
    /// The same as `enable_thinking`.
    enabled: Option<bool>,
    /// The same as `thinking_token_budget`.
    max_tokens: Option<u32>,
    /// Refused.
    #[schema(value_type = Option<Object>)]
    experimental: Option<Map<String, Value>>,
}

/// Whether, and how long, to think. A model that cannot ignores it.
#[derive(Debug, Deserialize, ToSchema)]
struct Thinking {
    /// `disabled`, or anything else for on.
    r#type: String,
    /// The same as `thinking_token_budget`.
    budget_tokens: Option<u32>,
}

impl FromBody for ConversationOptions {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let mut options: Self = body.read()?;
        options.format = RequestedFormat::read(options.response_format.take(), body)?;
        let budget = &mut options.thinking_token_budget;
        require("thinking_token_budget", budget.is_none_or(|tokens| tokens >= -1), "must be 0 or more, or -1")?;
        if let Some(reasoning) = options.reasoning.take() {
            let is_experimental = reasoning.experimental.is_some_and(|keys| keys.values().any(|key| !key.is_null()));
            require("reasoning.experimental", !is_experimental, "persistent reasoning is not supported")?;
            agree(&mut options.reasoning_effort, reasoning.effort, "reasoning.effort")?;
            agree(&mut options.enable_thinking, reasoning.enabled, "reasoning.enabled")?;
            agree(budget, reasoning.max_tokens.map(i64::from), "reasoning.max_tokens")?;
        }
        if let Some(thinking) = options.thinking.take() {
            let is_on = !thinking.r#type.eq_ignore_ascii_case("disabled");
            agree(&mut options.enable_thinking, Some(is_on), "thinking.type")?;
            agree(budget, thinking.budget_tokens.map(i64::from), "thinking.budget_tokens")?;
        }
        require(
            "continue_final_message",
            options.continue_final_message != Some(true) || options.add_generation_prompt != Some(true),
            "it cannot go with `add_generation_prompt: true`, which opens a new turn",
        )?;
        Ok(options)
    }
}

impl ConversationOptions {
    /// The limit on reasoning tokens. Not every format can turn reasoning off, but a budget can end it in any format.
    pub fn thinking_budget(&self) -> Option<usize> {
        if self.enable_thinking == Some(false) {
            return Some(0);
        }
        self.thinking_token_budget.and_then(|tokens| tokens.try_into().ok())
    }

    /// Adds the constraint that an API has in a field of its own.
    pub(crate) fn add_format(&mut self, own: Option<RequestedFormat>) -> Result<(), ApiError> {
        self.format = RequestedFormat::merge(own, self.format.take())?;
        Ok(())
    }

    /// Sets these options on a conversation that has its messages.
    pub(crate) fn apply_to(&self, conversation: &mut Conversation) -> Result<(), ApiError> {
        conversation.parallel_tool_calls = self.parallel_tool_calls.unwrap_or(true);
        conversation.max_tool_calls = self.max_tool_calls;
        let forbids_forced_call = self.max_tool_calls == Some(0) && conversation.tool_choice.is_forced();
        require("max_tool_calls", !forbids_forced_call, "must be at least 1, since `tool_choice` requires a call")?;

        conversation.response_format = self.format.as_ref().map(|requested| requested.format.clone());
        conversation.strict_format = self.format.as_ref().is_some_and(|requested| requested.is_strict);
        conversation.reasoning_effort = self.reasoning_effort;
        conversation.documents = self.documents.clone();
        conversation.template_kwargs = self.chat_template_kwargs.clone().unwrap_or_default();
        // Convert these switches from strings, since a template treats any non-empty string as true.
        for switch in ["enable_thinking", "thinking"] {
            if let Some(value) = conversation.template_kwargs.get_mut(switch)
                && let Some(is_on) = value.as_str().and_then(|word| word.to_lowercase().parse::<bool>().ok())
            {
                *value = is_on.into();
            }
        }
        if let Some(is_on) = self.enable_thinking {
            conversation.template_kwargs.entry("enable_thinking").or_insert(is_on.into());
        }

        conversation.add_generation_prompt = self.add_generation_prompt.unwrap_or(true);
        conversation.continue_final_message = self.continue_final_message == Some(true);

        match self.image_processor_kwargs() {
            Ok(kwargs) => conversation.image_processor_kwargs = kwargs,
            // A text-only model ignores these fields, so defer the error until an image is opened.
            Err(error) => {
                for image in conversation.images_mut() {
                    image.source = Err(error.clone());
                }
            }
        }
        Ok(())
    }

    fn image_processor_kwargs(&self) -> Result<Map<String, Value>, ApiError> {
        let decoding = self.media_io_kwargs.as_ref().and_then(|kwargs| kwargs["image"].as_object());
        require(
            "media_io_kwargs.image",
            decoding.is_none_or(Map::is_empty),
            "how images are decoded cannot be chosen",
        )?;
        match &self.mm_processor_kwargs {
            None => Ok(Map::new()),
            Some(Value::Object(kwargs)) => Ok(kwargs.clone()),
            Some(_) => Err(ApiError::invalid("mm_processor_kwargs", "expected an object")),
        }
    }
}
