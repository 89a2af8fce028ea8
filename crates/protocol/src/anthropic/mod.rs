//! Anthropic's Messages API.

pub mod batches;
mod content;
mod reply;

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

pub use self::content::{InputMessage, Speaker};
pub use self::reply::{AnthropicErrorBody, ContentBlock, Message, MessageStopReason, MessageUsage, TokenCount};
use crate::ApiError;
use crate::conversation::{Conversation, ReasoningEffort, ResponseFormat, Role};
use crate::json::{Body, FromBody};
use crate::openai::tools::{ChatToolChoice, FunctionDefinition, FunctionName, ToolList, ToolMode, lower_choice};
use crate::openai::{GenerationOptions, Stop};
use crate::validate::require_field;

/// A request for the assistant's next turn.
#[derive(Debug, Deserialize, ToSchema)]
pub struct MessageRequest {
    /// The fields that decide the prompt.
    #[serde(flatten)]
    pub prompt: MessagePrompt,
    /// The fields shared with OpenAI's routes. `max_tokens` is required, and `stop` is called `stop_sequences`.
    #[serde(flatten)]
    pub options: GenerationOptions,
}

/// The request fields that decide a prompt, which are all that `count_tokens` reads.
#[derive(Debug, Deserialize, ToSchema)]
pub struct MessagePrompt {
    /// The conversation so far. If it ends with the assistant, the reply continues that message.
    pub messages: Vec<InputMessage>,
    /// A string, or text blocks.
    #[schema(value_type = Option<Object>)]
    pub system: Option<Value>,
    /// The tools that the assistant can call. Those with a `type` of Anthropic's own are skipped.
    pub tools: Option<Vec<MessageTool>>,
    /// Default `auto`.
    pub tool_choice: Option<MessageToolChoice>,
    /// Whether, and how long, to think.
    pub thinking: Option<Thinking>,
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

/// Whether, and how long, to think. A model that cannot ignores it.
#[derive(Debug, Deserialize, ToSchema)]
pub struct Thinking {
    /// `disabled`, or anything else for on.
    pub r#type: String,
    /// After this many tokens of reasoning, the model is made to answer.
    pub budget_tokens: Option<usize>,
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
struct StopSequences {
    stop_sequences: Option<Stop>,
}

impl FromBody for MessagePrompt {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        body.refuse(&[("mcp_servers", "there are no hosted tools")])?;
        body.read()
    }
}

impl FromBody for MessageRequest {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let (prompt, mut options) = (MessagePrompt::from_body(body)?, GenerationOptions::from_body(body)?);
        options.stop = body.read::<StopSequences>()?.stop_sequences;
        options.validate_single()?;
        require_field("max_tokens", options.max_tokens.is_some())?;
        Ok(Self { prompt, options })
    }
}

impl MessagePrompt {
    /// The most tokens of reasoning. Not every format can be told not to think, but any can be stopped.
    pub fn thinking_budget(&self) -> Option<usize> {
        self.thinking.as_ref().and_then(|thinking| if thinking.is_on() { thinking.budget_tokens } else { Some(0) })
    }
}

impl Thinking {
    fn is_on(&self) -> bool {
        self.r#type != "disabled"
    }
}

impl TryFrom<MessagePrompt> for Conversation {
    type Error = ApiError;

    fn try_from(prompt: MessagePrompt) -> Result<Self, ApiError> {
        let mut conversation = Self::new(content::lower(prompt.system.as_ref(), &prompt.messages)?);
        conversation.continue_final_message =
            conversation.messages.last().is_some_and(|last| last.role == Role::Assistant);
        let mut list = ToolList::default();
        for (index, tool) in prompt.tools.into_iter().flatten().enumerate() {
            let (MessageTool { r#type, name, description, input_schema, strict }, path) =
                (tool, format!("tools[{index}]"));
            if r#type.is_none_or(|kind| kind == "custom") {
                let name = name.ok_or_else(|| ApiError::missing(&format!("{path}.name")))?;
                let function = FunctionDefinition { name, description, parameters: input_schema, strict };
                list.add(function.into(), &path, "input_schema")?;
            }
        }
        conversation.tools = list.tools;
        if let Some(MessageToolChoice { r#type, name, disable_parallel_tool_use }) = prompt.tool_choice {
            let choice = match r#type {
                ChoiceType::None => ChatToolChoice::Mode(ToolMode::None),
                ChoiceType::Auto => ChatToolChoice::Mode(ToolMode::Auto),
                ChoiceType::Any => ChatToolChoice::Mode(ToolMode::Required),
                ChoiceType::Tool => {
                    let name = name.ok_or_else(|| ApiError::missing("tool_choice.name"))?;
                    ChatToolChoice::Named { function: FunctionName { name } }
                }
            };
            conversation.tool_choice = lower_choice(Some(choice), &conversation.tools)?;
            conversation.parallel_tool_calls = disable_parallel_tool_use != Some(true);
        }
        let (effort, format) = prompt.output_config.map_or((None, None), |config| (config.effort, config.format));
        conversation.reasoning_effort = effort;
        conversation.response_format = format.or(prompt.output_format).map(|OutputFormat::JsonSchema { schema }| {
            ResponseFormat::JsonSchema { name: None, description: None, schema }
        });
        conversation
            .template_kwargs
            .extend(prompt.thinking.map(|thinking| ("enable_thinking".into(), thinking.is_on().into())));
        Ok(conversation)
    }
}
