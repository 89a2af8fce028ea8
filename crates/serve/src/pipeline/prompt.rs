//! From a job's prompt to token ids. This runs on the text workers.

use std::sync::Arc;

use hilt_executor::Refusal;
use hilt_protocol::conversation::Conversation;
use hilt_protocol::json::Shape;
use hilt_protocol::{ApiError, ErrorKind};

use super::Prompt;
use crate::config::LimitSettings;
use crate::model::ModelText;
use crate::text::{Detokenizer, Vocabulary};

/// How to encode a prompt.
#[derive(Clone, Copy)]
pub(super) struct Encoding {
    pub(super) limits: LimitSettings,
    pub(super) bound: Bound,
    pub(super) truncate: Option<usize>,
    pub(super) echo: bool,
}

/// A text far above this many tokens is refused with only its start tokenized.
#[derive(Clone, Copy)]
pub(super) enum Bound {
    Context(usize),
    /// For a text that need not fit the context.
    Counting(usize),
}

pub(super) struct Encoded {
    pub(super) tokens: Arc<[u32]>,
    /// What it was rendered from.
    pub(super) conversation: Option<Conversation>,
    pub(super) echo: Option<Arc<Echo>>,
}

/// A prompt as it is shown again.
pub(super) struct Echo {
    pub(super) text: String,
    /// Each token, and how many characters come before it.
    pub(super) tokens: Vec<(u32, usize)>,
}

impl ModelText {
    pub(super) fn encode(&self, prompt: Prompt, how: Encoding) -> Result<Encoded, ApiError> {
        let is_chat = matches!(prompt, Prompt::Chat { .. });
        let (Bound::Context(limit) | Bound::Counting(limit)) = how.bound;
        let past_bound = || match how.bound {
            Bound::Context(_) => too_long(is_chat, limit, &format!("more than {limit}")),
            Bound::Counting(_) => not_tokenized(is_chat, &format!("{limit} tokens"), "max_counted_tokens"),
        };
        let check_length = |texts: &[&str]| {
            let max_bytes = how.limits.max_prompt_bytes;
            if texts.iter().map(|text| text.len()).sum::<usize>() > max_bytes {
                return Err(not_tokenized(is_chat, &format!("{} MiB", max_bytes >> 20), "max_prompt_mib"));
            }
            if self.tokenizer.is_far_above(limit, texts)? { Err(past_bound()) } else { Ok(()) }
        };
        let (mut text, mut source) = (None, None);
        let (mut tokens, add_special_tokens) = match prompt {
            Prompt::Chat { conversation, add_special_tokens } => {
                let no_template =
                    || ApiError::invalid("messages", "this model has no chat template; use /v1/completions");
                let format = self.format.as_ref().ok_or_else(no_template)?;
                if conversation.messages.is_empty() {
                    return Err(explain(Refusal::EmptyPrompt, true));
                }
                check_arguments(&conversation, how.limits.max_json_values)?;
                (format.render(source.insert(conversation), &check_length)?, add_special_tokens)
            }
            Prompt::Rendered { conversation, tokens } => {
                source = Some(conversation);
                (tokens, false)
            }
            Prompt::Text { text: raw, add_special_tokens } => {
                check_length(&[&raw])?;
                (self.tokenizer.encode(text.insert(raw))?, add_special_tokens)
            }
            Prompt::Tokens(tokens) => (tokens, false),
        };
        if matches!(how.bound, Bound::Counting(_)) && tokens.len() > limit {
            return Err(past_bound());
        }
        let mut added = if add_special_tokens { self.tokenizer.add_special_tokens(&mut tokens) } else { 0 };
        if let Some(excess @ 1..) = how.truncate.map(|keep| tokens.len().saturating_sub(keep)) {
            tokens.drain(..excess);
            (text, added) = (None, 0);
        }
        let echo = how.echo.then(|| Arc::new(Echo::new(self.tokenizer.vocabulary(), &tokens, added, text)));
        Ok(Encoded { tokens: tokens.into(), conversation: source, echo })
    }
}

/// They are JSON inside strings, which the body's limit saw as one value each.
fn check_arguments(conversation: &Conversation, max_values: usize) -> Result<(), ApiError> {
    let calls = conversation.messages.iter().flat_map(|message| &message.tool_calls);
    if calls.map(|call| Shape::of(call.arguments.as_bytes()).values).sum::<usize>() <= max_values {
        return Ok(());
    }
    Err(ApiError::invalid("messages", format!("their calls' arguments have more than {max_values} values"))
        .past("max_json_values"))
}

impl Echo {
    /// The first `added` tokens were not in the client's `text`. Without that, the text is what the tokens spell.
    pub(super) fn new(vocabulary: &Vocabulary, ids: &[u32], added: usize, text: Option<String>) -> Self {
        let (mut detokenizer, mut spelled, mut characters) = (Detokenizer::at_start(), String::new(), 0);
        let mut tokens: Vec<_> = ids[..added].iter().map(|&id| (id, 0)).collect();
        for &id in &ids[added..] {
            tokens.push((id, characters));
            let piece = detokenizer.push(vocabulary, id);
            characters += piece.chars().count();
            spelled += &piece;
        }
        spelled += &detokenizer.flush();
        Self { text: text.unwrap_or(spelled), tokens }
    }
}

pub(super) fn explain(refusal: Refusal, is_chat: bool) -> ApiError {
    match refusal {
        Refusal::EmptyPrompt => ApiError::invalid(field(is_chat), "must not be empty"),
        Refusal::PromptTooLong { prompt_tokens, max_seq_len } => {
            too_long(is_chat, max_seq_len, &prompt_tokens.to_string())
        }
        Refusal::UnknownToken { field, .. } => ApiError::invalid(field, refusal),
        _ => ApiError::internal(refusal.to_string()),
    }
}

/// Clients match on OpenAI's wording.
fn too_long(is_chat: bool, limit: usize, size: &str) -> ApiError {
    let field = field(is_chat);
    let message = format!(
        "This model's maximum context length is {limit} tokens. However, your {field} resulted in {size} tokens, \
         which leaves no room for a reply. Please reduce the length of the {field}."
    );
    ApiError { param: Some(field.into()), ..ApiError::new(ErrorKind::ContextLength, message) }
}

/// Its kind makes agents shorten their history.
fn not_tokenized(is_chat: bool, most: &str, key: &str) -> ApiError {
    let error = ApiError::invalid(field(is_chat), format!("more than {most} are not tokenized"));
    ApiError { kind: ErrorKind::ContextLength, ..error.past(key) }
}

fn field(is_chat: bool) -> &'static str {
    if is_chat { "messages" } else { "prompt" }
}
