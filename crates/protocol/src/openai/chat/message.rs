//! The messages of a request.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::ApiError;
use crate::content::MixedContent;
use crate::conversation::{Image, Message, Role};
use crate::openai::tools::ChatToolCall;
use crate::validate::{require, require_field};

/// One turn of the conversation.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ChatMessage {
    /// Who speaks.
    pub role: ChatRole,
    /// Only the assistant's may be null.
    pub content: Option<Content>,
    /// The speaker's name.
    pub name: Option<String>,
    /// What the assistant thought first.
    pub reasoning: Option<String>,
    /// Another name of `reasoning`.
    pub reasoning_content: Option<String>,
    /// The calls that the assistant made.
    pub tool_calls: Option<Vec<ChatToolCall>>,
    /// The call that a tool's result answers.
    pub tool_call_id: Option<String>,
    /// What the assistant said in place of an answer.
    pub refusal: Option<String>,
    /// On the last message, the same as `continue_final_message`.
    pub prefix: Option<bool>,
    /// Refused: use `tool_calls`.
    #[schema(value_type = Option<Object>)]
    pub function_call: Option<IgnoredAny>,
    /// Refused, since there is only text.
    #[schema(value_type = Option<Object>)]
    pub audio: Option<IgnoredAny>,
}

/// Who speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum ChatRole {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

/// A message's text, or its parts.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of parts such as {\"type\": \"text\", \"text\": \"...\"}")]
pub enum Content {
    /// Whole.
    Text(String),
    /// In parts. Texts that follow each other are joined with line breaks.
    Parts(Vec<ContentPart>),
}

/// A part of a message.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ContentPart {
    /// `text`, `refusal`, or `image_url` for a model that sees. Audio, video and files are refused.
    pub r#type: String,
    /// The text.
    pub text: Option<String>,
    /// The text of a `refusal` part.
    pub refusal: Option<String>,
    /// The image: its `url`, which may be a `data:` URL, and perhaps `detail: "low"`.
    #[schema(value_type = Option<Object>)]
    pub image_url: Option<Value>,
}

impl ChatMessage {
    pub(super) fn into_message(self, index: usize) -> Result<Message, ApiError> {
        let path = |field: &str| format!("messages[{index}].{field}");
        let role = match self.role {
            ChatRole::System => Role::System,
            ChatRole::Developer => Role::Developer,
            ChatRole::User => Role::User,
            ChatRole::Assistant => Role::Assistant,
            ChatRole::Tool => Role::Tool,
        };
        require(&path("function_call"), self.function_call.is_none(), "use `tool_calls` instead")?;
        require(&path("audio"), self.audio.is_none(), "audio is not supported, only text")?;
        let mut content = match self.content {
            Some(content) => content.join(&path("content"))?,
            None if role == Role::Assistant => MixedContent::default(),
            None => return Err(ApiError::missing(&path("content"))),
        };
        if let Some(refusal) = self.refusal.filter(|refusal| !refusal.is_empty()) {
            content.text += if content.text.is_empty() { "" } else { "\n" };
            content.text += &refusal;
        }
        let tool_calls: Vec<_> = self.tool_calls.into_iter().flatten().map(Into::into).collect();
        require(
            &path("tool_calls"),
            tool_calls.is_empty() || role == Role::Assistant,
            "only the assistant calls tools",
        )?;
        require_field(&path("tool_call_id"), self.tool_call_id.is_some() || role != Role::Tool)?;
        let reasoning = [self.reasoning, self.reasoning_content].into_iter().flatten().find(|text| !text.is_empty());
        let message = Message::with_images(role, content);
        Ok(Message { name: self.name, reasoning, tool_calls, tool_call_id: self.tool_call_id, ..message })
    }
}

impl Content {
    fn join(self, path: &str) -> Result<MixedContent, ApiError> {
        let parts = match self {
            Self::Text(text) => return Ok(text.into()),
            Self::Parts(parts) => parts,
        };
        let parts = parts.into_iter().enumerate().map(|(index, part)| part.read(&format!("{path}[{index}]")));
        Ok(MixedContent::from_lines(parts.collect::<Result<Vec<_>, _>>()?))
    }
}

impl ContentPart {
    fn read(self, path: &str) -> Result<MixedContent, ApiError> {
        match self.r#type.as_str() {
            "text" | "refusal" => {
                self.text.or(self.refusal).map(Into::into).ok_or_else(|| ApiError::missing(&format!("{path}.text")))
            }
            "image_url" => Ok(Image::from_chat(&self.image_url.unwrap_or_default(), path).into()),
            other => {
                let cause = format!("`{other}` parts are not supported, only text, and `image_url` if the model sees");
                Err(ApiError::invalid(&format!("{path}.type"), cause))
            }
        }
    }
}
