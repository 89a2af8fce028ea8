//! Chat formats: how a conversation becomes token ids, and how token ids become a reply.

mod jinja;
mod plain;
mod template;
mod tojson;

use hilt_protocol::ApiError;
use hilt_protocol::conversation::Conversation;

pub(crate) use self::jinja::JinjaFormat;
pub(crate) use self::plain::PlainParser;

/// A model's way of writing down conversations. No route knows which one is in use.
pub trait ChatFormat: Send + Sync {
    /// The prompt. Nothing that a client wrote may become a control token in it.
    ///
    /// `check_length` should be given the text's size in bytes before it is tokenized, which is costly.
    fn render(
        &self,
        conversation: &Conversation,
        check_length: &dyn Fn(usize) -> Result<(), ApiError>,
    ) -> Result<Vec<u32>, ApiError>;

    /// A parser for one reply.
    fn parser(&self, skip_control_tokens: bool) -> Box<dyn ReplyParser>;
}

/// Reads one reply as it is generated. It never fails, whatever the model writes.
pub trait ReplyParser: Send {
    /// Appends the parts that this token completes.
    fn push(&mut self, token: u32, parts: &mut Vec<Part>);

    /// The reply is over: appends whatever was held back.
    fn flush(&mut self, parts: &mut Vec<Part>);
}

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// Text for the user.
    Text(String),
}

impl Part {
    /// Adds this to `parts`: onto the last one if it continues that, and not at all if it is empty.
    pub fn append_to(self, parts: &mut Vec<Self>) {
        match (parts.last_mut(), self) {
            (_, Self::Text(text)) if text.is_empty() => {}
            (Some(Self::Text(last)), Self::Text(text)) => last.push_str(&text),
            (_, part) => parts.push(part),
        }
    }
}
