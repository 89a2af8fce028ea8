//! Chat formats: how a conversation becomes token ids, and how token ids become a reply.

mod continuation;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod harmony;
mod image_slots;
mod jinja;
mod markup;
mod plain;

use std::sync::Arc;

use hilt_protocol::ApiError;
use hilt_protocol::conversation::Conversation;
use hilt_protocol::reply::Part;

pub(crate) use self::harmony::HarmonyFormat;
pub(crate) use self::image_slots::ImageSlots;
pub(crate) use self::jinja::{JinjaFormat, PairTemplate, TemplateModel, TemplateRole};
pub(crate) use self::plain::PlainParser;
use crate::grammar::GrammarBuilder;
use crate::text::TextLimits;

/// Renders a model's prompts and parses its replies. Routes do not know which format is in use.
pub(crate) trait ChatFormat: Send + Sync {
    /// Renders the prompt as token ids. Client-supplied text must never become a control token.
    fn render(&self, conversation: &Conversation, limits: &TextLimits<'_>) -> Result<Vec<u32>, ApiError>;

    /// Like `render`, for a conversation with images. Each tile gets one placeholder token. Also returns the image
    /// indexes in prompt order.
    fn render_with_images(
        &self,
        _conversation: &Conversation,
        _slots: &ImageSlots<'_>,
        _limits: &TextLimits<'_>,
    ) -> Result<(Vec<u32>, Vec<usize>), ApiError> {
        Err(ApiError::invalid("messages", "this model's chat format has no place for images"))
    }

    /// How to read the replies to this prompt.
    fn parser(&self, conversation: &Conversation, prompt: &[u32]) -> MakeParser;

    /// The start rule for every reply that the conversation allows: reasoning at most once, then calls or text.
    fn grammar(
        &self,
        conversation: &Conversation,
        prompt: &[u32],
        builder: &mut GrammarBuilder<'_>,
    ) -> Result<String, ApiError>;

    /// The tokens that end reasoning, if the model reasons.
    fn end_of_reasoning(&self) -> Option<Arc<[u32]>>;
}

/// Makes a parser for one reply, given whether control tokens are left out of its text.
pub(crate) type MakeParser = Arc<dyn Fn(bool) -> Box<dyn ReplyParser> + Send + Sync>;

/// How a reply came to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The model ended it, so whatever it left open is as complete as it will be.
    Finished,
    /// The length limit or a stop condition ended the reply.
    CutShort,
}

/// Reads one reply as it is generated. It never fails, whatever the model writes.
pub(crate) trait ReplyParser: Send {
    /// Appends the parts that this token completes.
    fn push(&mut self, token: u32, parts: &mut Vec<Part>);

    /// The reply is over: appends whatever was held back.
    fn flush(&mut self, ending: Ending, parts: &mut Vec<Part>);

    /// Whether the next token would be reasoning.
    fn is_reasoning(&self) -> bool {
        false
    }
}
