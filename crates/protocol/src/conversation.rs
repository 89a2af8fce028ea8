//! A conversation, independent of any API's wire format. Chat formats render it to token ids.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use crate::content::{MixedContent, append};
pub use crate::image::{Image, ImageSource};
use crate::json::replace_lone_surrogates;

/// Everything that decides a chat prompt, and the form of the reply to it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Conversation {
    /// The turns so far.
    pub messages: Vec<Message>,
    /// The functions that the assistant is told of. Their names differ.
    pub tools: Vec<Tool>,
    /// Whether the assistant may or must call the tools.
    pub tool_choice: ToolChoice,
    /// If set, the assistant may call only the tools with these names. The prompt still describes all tools, so that
    /// the prefix cache stays valid.
    pub allowed_tools: Option<HashSet<String>>,
    /// Whether one reply may hold several calls.
    pub parallel_tool_calls: bool,
    /// The most calls that one reply may hold.
    pub max_tool_calls: Option<usize>,
    /// What the text of the reply must match.
    pub response_format: Option<ResponseFormat>,
    /// Whether a JSON schema in `response_format` is rejected if part of it cannot be enforced. Otherwise that part is
    /// ignored.
    pub strict_format: bool,
    /// How hard a reasoning model should think.
    pub reasoning_effort: Option<ReasoningEffort>,
    /// Whether the prompt ends by opening the assistant's turn.
    pub add_generation_prompt: bool,
    /// Whether the reply goes on from the end of the last message. This overrides `add_generation_prompt`.
    pub continue_final_message: bool,
    /// Passed to templates that cite documents.
    pub documents: Option<Vec<Value>>,
    /// Variables that the client made up for the chat template, which is expected to read them.
    pub template_kwargs: Map<String, Value>,
    /// Settings for the model's image processor, as `transformers` names them. They count only if there are images.
    pub image_processor_kwargs: Map<String, Value>,
}

impl Conversation {
    /// A conversation that waits for the assistant's reply.
    pub fn new(messages: Vec<Message>) -> Self {
        Self {
            messages,
            tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            allowed_tools: None,
            parallel_tool_calls: true,
            max_tool_calls: None,
            response_format: None,
            strict_format: true,
            reasoning_effort: None,
            add_generation_prompt: true,
            continue_final_message: false,
            documents: None,
            template_kwargs: Map::new(),
            image_processor_kwargs: Map::new(),
        }
    }

    /// The images of all the messages, in order.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.messages.iter().flat_map(|message| &message.images)
    }

    /// Mutable references to the images of all the messages, in order.
    pub fn images_mut(&mut self) -> impl Iterator<Item = &mut Image> {
        self.messages.iter_mut().flat_map(|message| &mut message.images)
    }

    /// The tools that the reply may call.
    pub fn callable_tools(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter().filter(|tool| match &self.tool_choice {
            _ if self.max_tool_calls == Some(0) => false,
            ToolChoice::None => false,
            ToolChoice::Auto | ToolChoice::Required => {
                self.allowed_tools.as_ref().is_none_or(|allowed| allowed.contains(&tool.name))
            }
            ToolChoice::Named(name) => tool.name == *name,
        })
    }

    /// The most calls that the reply may hold, if there is a limit.
    pub fn call_limit(&self) -> Option<usize> {
        let is_single = !self.parallel_tool_calls || matches!(self.tool_choice, ToolChoice::Named(_));
        [self.max_tool_calls, is_single.then_some(1)].into_iter().flatten().min()
    }
}

/// One turn. Its strings are always plain text, whatever they look like.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// The message's author.
    pub role: Role,
    /// The message's text.
    pub content: String,
    /// The images in `content`, in order. Each records its position in the text.
    pub images: Vec<Image>,
    /// The speaker's name. For a tool's result, the function's.
    pub name: Option<String>,
    /// What the assistant thought first.
    pub reasoning: Option<String>,
    /// The calls that the assistant made.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's result answers.
    pub tool_call_id: Option<String>,
}

impl Message {
    /// A turn that is only text.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self::with_images(role, content.into().into())
    }

    pub(crate) fn with_images(role: Role, MixedContent { text, images }: MixedContent) -> Self {
        Self { role, content: text, images, name: None, reasoning: None, tool_calls: Vec::new(), tool_call_id: None }
    }

    /// Adds an image after what the message has so far.
    pub fn push_image(&mut self, image: Image) {
        append(&mut self.content, &mut self.images, image.into());
    }

    /// Adds the text and the images of another message after its own.
    pub fn push_content_of(&mut self, other: Self) {
        append(&mut self.content, &mut self.images, MixedContent { text: other.content, images: other.images });
    }
}

/// The author of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The platform's instructions.
    System,
    /// The application's instructions. Formats without this role take it as `System`.
    Developer,
    /// The person.
    User,
    /// The model.
    Assistant,
    /// A function that the model called.
    Tool,
}

/// A call that the assistant made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    /// The id that the call's result refers to.
    pub id: String,
    /// The function.
    pub name: String,
    /// The arguments. This should be a JSON object, but may be invalid, since truncated replies also come back as
    /// history.
    pub arguments: String,
}

impl ToolCall {
    /// The function name to copy into this call's results. It is truncated, since a name in history may have any length
    /// and any number of results may copy it.
    pub(crate) fn name_for_results(&self) -> String {
        self.name[..self.name.floor_char_boundary(2 * Tool::MAX_NAME_BYTES)].into()
    }

    /// Parses arguments as a JSON object. Text that is not an object, such as truncated output, is wrapped as a value
    /// inside one.
    pub fn object(arguments: &str) -> Value {
        match serde_json::from_str(&replace_lone_surrogates(arguments)) {
            Ok(Value::Object(arguments)) => arguments.into(),
            _ if arguments.trim().is_empty() => json!({}),
            _ => json!({"invalid_json": arguments}),
        }
    }
}

/// A function that the assistant can call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    /// See [`Tool::is_name_character`].
    pub name: String,
    /// What the function does.
    pub description: Option<String>,
    /// A JSON schema of its arguments. Without one, it takes none.
    pub parameters: Option<Value>,
    /// Whether every call must match the schema.
    pub strict: bool,
    /// For a tool whose one argument is the string [`Tool::INPUT`]: what that must match.
    pub input_grammar: Option<InputGrammar>,
}

/// What the text that a tool takes must match.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InputGrammar {
    /// A regular expression.
    Regex(String),
    /// A grammar in Lark.
    Lark(String),
}

impl Tool {
    /// The name of the single argument of a tool that takes plain text. The text is wrapped because models only know
    /// tools that take JSON.
    pub const INPUT: &str = "input";

    pub(crate) const MAX_NAME_BYTES: usize = 128;

    /// Whether a tool name may contain this character. No allowed character is special in any format's markup.
    pub fn is_name_character(character: char) -> bool {
        character.is_ascii_alphanumeric() || "_-.:/".contains(character)
    }
}

/// Whether the assistant may or must call tools.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The assistant may not call tools.
    None,
    /// The assistant decides whether to call tools.
    Auto,
    /// The assistant must call at least one tool.
    Required,
    /// The assistant must call this tool exactly once.
    Named(String),
}

impl ToolChoice {
    /// Whether the reply must be calls.
    pub fn is_forced(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_))
    }
}

/// What a reply's text must match.
#[derive(Clone, Debug, PartialEq)]
pub enum ResponseFormat {
    /// Any JSON object.
    JsonObject,
    /// JSON that fits a schema.
    JsonSchema {
        /// The client's name for the schema.
        name: Option<String>,
        /// What the schema is for.
        description: Option<String>,
        /// The schema.
        schema: Value,
    },
    /// A regular expression.
    Regex(String),
    /// A grammar in llguidance's dialect of Lark.
    Lark(String),
    /// A grammar in the EBNF of llama.cpp and XGrammar.
    Ebnf(String),
}

/// How hard a reasoning model should think.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum ReasoningEffort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    XHigh,
    Max,
}
