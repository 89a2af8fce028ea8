//! Anthropic's Messages API.

pub mod batches;
mod content;
mod models;
mod reply;

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

pub use self::content::{InputMessage, Speaker};
pub use self::models::{ModelInfo, ModelPage};
pub use self::reply::{AnthropicErrorBody, ContentBlock, Message, MessageStopReason, MessageUsage, TokenCount};
use crate::conversation::{Conversation, ReasoningEffort, ResponseFormat, Role};
use crate::fields::{Api, refuse_unread};
use crate::json::{Body, FromBody};
use crate::openai::tools::{
    ChatToolChoice, FunctionDefinition, FunctionName, ToolList, ToolMode, apply_tool_choice, is_called_directly,
};
use crate::openai::{GenerationOptions, RequestedFormat};
use crate::validate::{agree, require, require_field};
use crate::{ApiError, ConversationOptions};

/// A request for the assistant's next turn.
#[derive(Debug, Deserialize, ToSchema)]
pub struct MessageRequest {
    /// The fields that decide the prompt.
    #[serde(flatten)]
    pub prompt: MessagePrompt,
    /// The fields shared with every route. `max_tokens` is required, and `stop` is also called `stop_sequences`.
    #[serde(flatten)]
    pub options: GenerationOptions,
}

/// The request fields that decide a prompt, which are all that `count_tokens` reads.
#[derive(Debug, Deserialize, ToSchema)]
pub struct MessagePrompt {
    /// The fields of this API alone.
    #[serde(flatten)]
    pub fields: MessageFields,
    /// The fields shared with chat and Responses.
    #[serde(flatten)]
    pub options: ConversationOptions,
}

/// The fields of a prompt that only Messages has.
#[derive(Debug, Deserialize, ToSchema)]
pub struct MessageFields {
    /// The conversation so far. If it ends with the assistant, the reply continues that message.
    pub messages: Vec<InputMessage>,
    /// A string, or text blocks.
    #[schema(value_type = Option<Object>)]
    pub system: Option<Value>,
    /// The tools that the assistant can call. Those with a `type` of Anthropic's own are skipped.
    pub tools: Option<Vec<MessageTool>>,
    /// Default `auto`.
    pub tool_choice: Option<MessageToolChoice>,
    /// The effort and the form of the reply.
    pub output_config: Option<OutputConfig>,
    /// The older place of `output_config.format`.
    pub output_format: Option<OutputFormat>,
}

/// A tool that the assistant can call.
#[derive(Debug, Deserialize, ToSchema)]
pub struct MessageTool {
    /// `custom`, if anything.
    pub r#type: Option<String>,
    /// Up to 128 ASCII letters, digits and `_-.:/`.
    pub name: Option<String>,
    /// What it does.
    pub description: Option<String>,
    /// A JSON schema of its input.
    #[schema(value_type = Option<Object>)]
    pub input_schema: Option<Map<String, Value>>,
    /// Whether every call must match the schema.
    pub strict: Option<bool>,
    /// Inputs to show the model, after the description.
    #[schema(value_type = Option<Vec<Object>>)]
    pub input_examples: Option<Vec<Value>>,
    /// A tool is skipped unless `direct` is among them.
    pub allowed_callers: Option<Vec<String>>,
}

/// Whether the assistant may or must call tools.
#[derive(Debug, Deserialize, ToSchema)]
pub struct MessageToolChoice {
    /// Which.
    pub r#type: ChoiceType,
    /// For `tool`: the tool.
    pub name: Option<String>,
    /// Whether a reply has at most one call.
    pub disable_parallel_tool_use: Option<bool>,
}

/// Whether the assistant may not, may or must call tools, or must call a given one.
#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum ChoiceType {
    None,
    Auto,
    Any,
    Tool,
}

/// The effort and the form of the reply.
#[derive(Debug, Deserialize, ToSchema)]
pub struct OutputConfig {
    /// For gpt-oss, whose default is `low`, and for templates that read it.
    pub effort: Option<ReasoningEffort>,
    /// What the text must match.
    pub format: Option<OutputFormat>,
}

/// What the text must match.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputFormat {
    /// JSON that fits a schema.
    JsonSchema {
        /// The schema.
        #[schema(value_type = Object)]
        schema: Value,
    },
}

#[derive(Deserialize)]
struct Resumption {
    r#type: String,
}

impl OutputFormat {
    /// Anthropic promises that the text conforms, so a schema that cannot be wholly enforced is refused.
    fn into_requested(self, param: &'static str) -> RequestedFormat {
        let Self::JsonSchema { schema } = self;
        let format = ResponseFormat::JsonSchema { name: None, description: None, schema };
        RequestedFormat { format, is_strict: true, param }
    }
}

impl FromBody for MessagePrompt {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let mut fields: MessageFields = body.read()?;
        refuse_unread(body, Api::Messages)?;
        let mut options = ConversationOptions::from_body(body)?;
        options.add_format(fields.output_format.take().map(|format| format.into_requested("output_format")))?;
        if let Some(OutputConfig { effort, format }) = fields.output_config.take() {
            agree(&mut options.reasoning_effort, effort, "output_config.effort")?;
            options.add_format(format.map(|format| format.into_requested("output_config.format")))?;
        }
        let allows_several =
            fields.tool_choice.as_ref().and_then(|choice| choice.disable_parallel_tool_use.map(|off| !off));
        agree(&mut options.parallel_tool_calls, allows_several, "tool_choice.disable_parallel_tool_use")?;
        Ok(Self { fields, options })
    }
}

impl FromBody for MessageRequest {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let prompt = MessagePrompt::from_body(body)?;
        let options = GenerationOptions::for_conversation(body, prompt.options.format.as_ref())?;
        options.validate_single()?;
        require_field("max_tokens", options.max_tokens.is_some())?;
        let resumes = body.field::<Resumption>("resumption")?.is_some_and(|given| given.r#type != "disabled");
        require("resumption", !resumes, "send the unfinished reply as the last message to continue it")?;
        Ok(Self { prompt, options })
    }
}

impl TryFrom<MessagePrompt> for Conversation {
    type Error = ApiError;

    fn try_from(MessagePrompt { fields, mut options }: MessagePrompt) -> Result<Self, ApiError> {
        let mut conversation = Self::new(content::to_messages(fields.system.as_ref(), &fields.messages)?);
        let mut list = ToolList::default();
        for (index, tool) in fields.tools.into_iter().flatten().enumerate() {
            let path = format!("tools[{index}]");
            if let Some(function) = tool.into_function(&path)? {
                list.add(function.into(), &path, "input_schema")?;
            }
        }
        conversation.tools = list.tools;
        apply_tool_choice(fields.tool_choice.map(MessageToolChoice::into_chat_choice).transpose()?, &mut conversation)?;

        if options.continue_final_message.is_none() {
            options.continue_final_message = Some(ends_with_prefill(&mut conversation)?);
        }
        let latest_effort = fields.messages.iter().rev().find_map(|message| message.output_config.as_ref()?.effort);
        options.reasoning_effort = latest_effort.or(options.reasoning_effort);
        options.apply_to(&mut conversation)?;
        Ok(conversation)
    }
}

/// Whether the last message is a prefill of the reply. An empty assistant message is not, and is removed.
fn ends_with_prefill(conversation: &mut Conversation) -> Result<bool, ApiError> {
    let Some(last) = conversation.messages.last().filter(|last| last.role == Role::Assistant) else { return Ok(false) };
    require("messages", last.tool_calls.is_empty(), "the last message calls tools; send their `tool_result` blocks")?;
    let is_empty = last.content.is_empty() && last.reasoning.is_none();
    if is_empty {
        conversation.messages.pop();
    }
    Ok(!is_empty)
}

impl MessageTool {
    /// `None` for a tool that is skipped.
    fn into_function(self, path: &str) -> Result<Option<FunctionDefinition>, ApiError> {
        if self.r#type.is_some_and(|kind| kind != "custom") || !is_called_directly(self.allowed_callers.as_deref()) {
            return Ok(None);
        }
        let name = self.name.ok_or_else(|| ApiError::missing(&format!("{path}.name")))?;
        let mut description = self.description;
        for example in self.input_examples.into_iter().flatten() {
            let text = description.get_or_insert_default();
            *text += if text.is_empty() { "" } else { "\n" };
            *text += &format!("Example input: {example}");
        }
        Ok(Some(FunctionDefinition { name, description, parameters: self.input_schema, strict: self.strict }))
    }
}

impl MessageToolChoice {
    fn into_chat_choice(self) -> Result<ChatToolChoice, ApiError> {
        Ok(match self.r#type {
            ChoiceType::None => ChatToolChoice::Mode(ToolMode::None),
            ChoiceType::Auto => ChatToolChoice::Mode(ToolMode::Auto),
            ChoiceType::Any => ChatToolChoice::Mode(ToolMode::Required),
            ChoiceType::Tool => {
                let name = self.name.ok_or_else(|| ApiError::missing("tool_choice.name"))?;
                ChatToolChoice::Named { function: FunctionName { name } }
            }
        })
    }
}
