//! From a job's prompt to token ids. This runs on the text workers.

mod images;
mod size;
mod tool_results;

use std::sync::Arc;

use hilt_executor::Refusal;
use hilt_protocol::ApiError;
use hilt_protocol::conversation::{Conversation, Role};
use hilt_protocol::json::Shape;

pub(super) use self::images::PromptImages;
pub(super) use self::size::estimate_bytes;
use super::{Prompt, pool};
use crate::config::LimitSettings;
use crate::format::ImageSlots;
use crate::images::PlannedImage;
use crate::model::ModelText;
use crate::text::{Detokenizer, TextLimits, Vocabulary};

/// An overlong prompt is still tokenized up to twice the context plus this many tokens, so that the error can report an
/// exact count.
const SPARE_COUNTED_TOKENS: usize = 32 << 10;

/// How to encode a prompt.
#[derive(Clone, Copy)]
pub(super) struct EncodeOptions {
    pub(super) limits: LimitSettings,
    pub(super) bound: TokenLimit,
    pub(super) truncate: Option<usize>,
    pub(super) echo: bool,
}

/// A text far above this many tokens is refused with only its start tokenized.
#[derive(Clone, Copy)]
pub(super) enum TokenLimit {
    Context(usize),
    /// For a text that need not fit the context.
    Counting(usize),
}

pub(super) struct EncodedPrompt {
    pub(super) tokens: Arc<[u32]>,
    /// The conversation that the prompt was rendered from.
    pub(super) conversation: Option<Conversation>,
    pub(super) echo: Option<Arc<Echo>>,
    pub(super) images: PromptImages,
}

/// A prompt as it is echoed in the reply.
pub(super) struct Echo {
    pub(super) text: String,
    /// Each token, and how many characters come before it.
    pub(super) tokens: Vec<(u32, usize)>,
}

impl ModelText {
    pub(super) fn encode(&self, prompt: Prompt, options: EncodeOptions) -> Result<EncodedPrompt, ApiError> {
        let is_chat = matches!(prompt, Prompt::Chat { .. });
        let max_tokens = match options.bound {
            TokenLimit::Context(limit) => limit.saturating_mul(2).saturating_add(SPARE_COUNTED_TOKENS),
            TokenLimit::Counting(limit) => limit,
        };
        let max_bytes = options.limits.max_prompt_bytes;
        let limits = TextLimits { param: field(is_chat), max_bytes, max_tokens, is_cancelled: &pool::is_abandoned };
        limits.check_cancelled()?;

        let is_tokenized_here = matches!(prompt, Prompt::Chat { .. } | Prompt::Text { .. });
        let mut text = None;
        let mut source = None;
        let mut images = PromptImages::default();
        let (mut tokens, add_special_tokens) = match prompt {
            Prompt::Chat { conversation, add_special_tokens } => {
                let tokens;
                (tokens, images) = self.render(source.insert(conversation), &options.limits, &limits)?;
                (tokens, add_special_tokens)
            }
            Prompt::Rendered { mut conversation, tokens } => {
                check_continuation(&mut conversation)?;
                // In disaggregated serving, a router resends the messages along with the tokens that the context worker
                // rendered from them.
                if conversation.images().next().is_some() {
                    conversation.messages = tool_results::in_call_order(conversation.messages);
                }
                let planned = self.plan_images(&conversation)?;
                let order = 0..planned.len();
                images = PromptImages::new(planned, order);
                source = Some(conversation);
                (tokens, false)
            }
            Prompt::Text { text: raw, add_special_tokens } => {
                limits.check_bytes(raw.len())?;
                let mut tokens = Vec::new();
                self.tokenizer.encode_into(text.insert(raw), self.tokenizer.control_tokens(), &limits, &mut tokens)?;
                (tokens, add_special_tokens)
            }
            Prompt::Tokens(tokens) => (tokens, false),
        };
        let count = tokens.len() + if is_tokenized_here { images.added_tokens() } else { 0 };
        match options.bound {
            _ if count <= max_tokens => {}
            TokenLimit::Context(limit) if is_tokenized_here => {
                return Err(context_length_error(is_chat, limit, TokenCount::AtLeast(count)));
            }
            // Leave this to the executor's check, which has the exact token count.
            TokenLimit::Context(_) => {}
            TokenLimit::Counting(limit) => {
                let cause = format!("more than {limit} tokens are not tokenized");
                return Err(ApiError::too_long(limits.param, cause).past("max_counted_tokens"));
            }
        }
        let mut added = if add_special_tokens { self.tokenizer.add_special_tokens(&mut tokens) } else { 0 };
        if let Some(vision) = self.vision.as_ref().filter(|_| !images.tiles.is_empty()) {
            if is_tokenized_here {
                tokens = images.expand(&tokens, vision.placeholder);
            }
            images.locate(&tokens, vision.placeholder)?;
        }
        if let Some(excess @ 1..) = options.truncate.map(|keep| tokens.len().saturating_sub(keep)) {
            tokens.drain(..images.drop_leading(excess));
            text = None;
            added = 0;
        }
        let echo = options.echo.then(|| Arc::new(Echo::new(self.tokenizer.vocabulary(), &tokens, added, text)));
        Ok(EncodedPrompt { tokens: tokens.into(), conversation: source, echo, images })
    }

    /// The tokens of a conversation, with one placeholder for each tile of its images.
    fn render(
        &self,
        conversation: &mut Conversation,
        settings: &LimitSettings,
        limits: &TextLimits<'_>,
    ) -> Result<(Vec<u32>, PromptImages), ApiError> {
        let no_template = || ApiError::invalid("messages", "this model has no chat template; use /v1/completions");
        let format = self.format.as_ref().ok_or_else(no_template)?;
        check_continuation(conversation)?;
        if conversation.messages.is_empty() {
            return Err(refusal_error(Refusal::EmptyPrompt, true));
        }
        check_arguments(conversation, settings.max_json_values)?;
        conversation.messages = tool_results::in_call_order(std::mem::take(&mut conversation.messages));

        let planned = self.plan_images(conversation)?;
        let Some(vision) = self.vision.as_ref().filter(|_| !planned.is_empty()) else {
            return Ok((format.render(conversation, limits)?, PromptImages::default()));
        };
        let slots = ImageSlots::new(conversation, &planned, &vision.tokens)?;
        let (tokens, order) = format.render_with_images(conversation, &slots, limits)?;
        Ok((tokens, PromptImages::new(planned, order)))
    }

    /// The images that the model will see.
    fn plan_images(&self, conversation: &Conversation) -> Result<Vec<PlannedImage>, ApiError> {
        match &self.vision {
            Some(vision) if conversation.images().next().is_some() => vision.processor.plan(conversation),
            _ => images::check_may_be_left_out(conversation).map(|()| Vec::new()),
        }
    }
}

/// Rejects a final message that no format can continue. An empty assistant message requests a fresh reply instead.
fn check_continuation(conversation: &mut Conversation) -> Result<(), ApiError> {
    let Some(last) = conversation.messages.last().filter(|_| conversation.continue_final_message) else {
        return Ok(());
    };
    if !last.tool_calls.is_empty() {
        let cause = "the last one has tool calls, so it cannot be continued; send their results after it";
        return Err(ApiError::invalid("messages", cause));
    }
    if last.role == Role::Assistant && last.content.is_empty() && last.reasoning.is_none() {
        conversation.messages.pop();
        conversation.continue_final_message = false;
        conversation.add_generation_prompt = true;
    }
    Ok(())
}

/// Limits the JSON values in past calls' arguments. They are JSON inside strings, so the body's limit counted each as
/// one value.
fn check_arguments(conversation: &Conversation, max_values: usize) -> Result<(), ApiError> {
    let calls = conversation.messages.iter().flat_map(|message| &message.tool_calls);
    if calls.map(|call| Shape::of(call.arguments.as_bytes()).values).sum::<usize>() <= max_values {
        return Ok(());
    }
    Err(ApiError::too_long("messages", format!("its calls' arguments have more than {max_values} values"))
        .past("max_json_values"))
}

impl Echo {
    /// The first `added` tokens are not part of the client's `text`. If `text` is `None`, it is decoded from the
    /// tokens.
    pub(super) fn new(vocabulary: &Vocabulary, ids: &[u32], added: usize, text: Option<String>) -> Self {
        let mut detokenizer = Detokenizer::at_start();
        let mut spelled = String::new();
        let mut characters = 0;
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

pub(super) fn refusal_error(refusal: Refusal, is_chat: bool) -> ApiError {
    match refusal {
        Refusal::EmptyPrompt => ApiError::invalid(field(is_chat), "must not be empty"),
        Refusal::PromptTooLong { prompt_tokens, max_seq_len } => {
            context_length_error(is_chat, max_seq_len, TokenCount::Exactly(prompt_tokens))
        }
        Refusal::UnknownToken { field, .. } => ApiError::invalid(field, refusal),
        Refusal::OutOfRange { field, rule } => ApiError::invalid(field, rule),
        Refusal::UnfitImage(_) => ApiError::invalid("messages", refusal),
        Refusal::WrongTask(_) => ApiError::invalid("model", refusal),
        _ => ApiError::internal(refusal.to_string()),
    }
}

/// A prompt's tokens.
enum TokenCount {
    Exactly(usize),
    AtLeast(usize),
}

/// The error for an overlong prompt. It includes OpenAI's wording, which clients match on, and Anthropic's, from which
/// they parse the numbers.
fn context_length_error(is_chat: bool, limit: usize, count: TokenCount) -> ApiError {
    let field = field(is_chat);
    let (size, comparison) = match count {
        // The reply needs one token of the context.
        TokenCount::Exactly(tokens) => {
            (tokens.to_string(), format!("{tokens} tokens > {}", limit.min(tokens.saturating_sub(1))))
        }
        TokenCount::AtLeast(tokens) => (format!("more than {limit}"), format!("at least {tokens} tokens > {limit}")),
    };
    let mut error = ApiError::too_long(field, format!("{comparison} maximum"));
    error.message = format!(
        "This model's maximum context length is {limit} tokens. However, your {field} resulted in {size} tokens, \
         which leaves no room for a reply. Please reduce the length of the {field}. {}",
        error.message
    );
    error
}

fn field(is_chat: bool) -> &'static str {
    if is_chat { "messages" } else { "prompt" }
}
