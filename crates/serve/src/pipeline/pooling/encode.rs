//! From texts and pairs to token ids, as sentence-transformers makes them. This runs on the text workers.

use std::borrow::Cow;
use std::sync::Arc;

use hilt_executor::PoolingInput;
use hilt_protocol::pooling::TruncationSide;
use hilt_protocol::{ApiError, ErrorKind};

use super::job::{Pair, PoolingJob, Source};
use crate::config::LimitSettings;
use crate::format::PairTemplate;
use crate::model::{PairFormat, PoolingText};
use crate::pipeline::pool::is_abandoned;
use crate::text::{PairLayout, PairPart, TextLimits, Tokenizer};

/// An overlong input is still tokenized this far past the limit, so that the error can report an exact count.
const SPARE_COUNTED_TOKENS: usize = 32 << 10;

pub(super) struct InputEncoder<'a> {
    tokenizer: &'a Tokenizer,
    text: &'a PoolingText,
    job: &'a PoolingJob,
    limits: LimitSettings,
    /// The model's limit.
    max_len: usize,
    /// The latest prompt and the latest query, each with its tokens.
    last_prompt: Option<(Arc<str>, Vec<u32>)>,
    last_query: Option<(Arc<str>, Vec<u32>)>,
}

impl<'a> InputEncoder<'a> {
    pub(super) fn new(
        tokenizer: &'a Tokenizer,
        text: &'a PoolingText,
        job: &'a PoolingJob,
        limits: LimitSettings,
        max_len: usize,
    ) -> Self {
        Self { tokenizer, text, job, limits, max_len, last_prompt: None, last_query: None }
    }

    /// Encodes the source at `index` of the job, or refuses it for its length.
    pub(super) fn encode(&mut self, index: usize, source: Source) -> Result<PoolingInput, ApiError> {
        let mut input = match source {
            Source::Text { prompt, text, add_special_tokens } => {
                let max_tokens = self.job.max_document_tokens.filter(|_| index < self.job.leading_documents);
                self.encode_text(prompt, &text, add_special_tokens, max_tokens)?
            }
            Source::Tokens(mut tokens) => {
                self.cut(&mut tokens, self.room(0)?);
                PoolingInput::new(tokens)
            }
            Source::Pair(pair) => match &self.text.pair_format {
                PairFormat::Joined(layout) => self.join(layout, pair)?,
                PairFormat::Template { template, suffix } => self.render(template, suffix, &pair)?,
            },
        };
        if input.tokens.is_empty() {
            return Err(ApiError::invalid(self.job.param, format!("the one at index {index} has no tokens")));
        }
        if input.tokens.len() > self.max_len {
            return Err(self.too_long(index, input.tokens.len()));
        }
        input.skips_normalization = self.job.skips_normalization;
        Ok(input)
    }

    /// `max_tokens` is about the text alone, without its prompt and its special tokens.
    fn encode_text(
        &mut self,
        prompt: Arc<str>,
        text: &str,
        add_special_tokens: bool,
        max_tokens: Option<usize>,
    ) -> Result<PoolingInput, ApiError> {
        let [prefix, suffix] = if add_special_tokens { self.tokenizer.affixes() } else { [&[][..]; 2] };
        if !self.last_prompt.as_ref().is_some_and(|(last, _)| Arc::ptr_eq(last, &prompt)) {
            self.last_prompt = Some((Arc::clone(&prompt), self.tokenizer.encode(&self.lowercased(&prompt))?));
        }
        let prompt_tokens = self.last_prompt.as_ref().map_or(0, |(_, tokens)| tokens.len());
        let with_prompt = max_tokens.map_or(usize::MAX, |tokens| tokens.saturating_add(prompt_tokens));
        let room = self.room(prefix.len() + suffix.len())?.map(|room| room.min(with_prompt));
        let whole = if prompt.is_empty() { Cow::Borrowed(text) } else { format!("{prompt}{text}").into() };
        let mut tokens = self.tokenize(&self.lowercased(&whole), room)?;
        self.cut(&mut tokens, room);

        let mut input = PoolingInput::new([prefix, &tokens, suffix].concat());
        if !prompt.is_empty() {
            input.prompt_len = prefix.len() + prompt_tokens;
        }
        Ok(input)
    }

    /// Joins a query and a document as the tokenizer does. Truncation removes tokens from the longer text first.
    fn join(&mut self, layout: &PairLayout, Pair { query, document }: Pair) -> Result<PoolingInput, ApiError> {
        let room = self.room(layout.iter().filter(|(part, _)| matches!(part, PairPart::Token(_))).count())?;
        if !self.last_query.as_ref().is_some_and(|(last, _)| Arc::ptr_eq(last, &query)) {
            let text = format!("{}{query}", self.instruction()?);
            let tokens = self.tokenize(&self.tokenizer.escape(&self.lowercased(&text)), None)?;
            self.last_query = Some((query, tokens));
        }
        let query = self.last_query.as_ref().map_or(&[][..], |(_, tokens)| tokens);
        // Tokenize only enough of the document to tell whether it is longer than both the available room and the query.
        let wanted = room.map(|room| room.max(query.len()));
        let mut document = self.tokenize(&self.tokenizer.escape(&self.lowercased(&document)), wanted)?;
        self.cut(&mut document, self.job.max_document_tokens);

        let lens = [query.len(), document.len()];
        let kept_lens = room.map_or(lens, |room| longest_first(lens, room));
        let texts = [query, &document];
        let mut input = PoolingInput::default();
        for (part, token_type) in layout {
            input.tokens.extend_from_slice(match part {
                PairPart::Token(id) => std::slice::from_ref(id),
                &PairPart::Text(index) => self.kept(texts[index], kept_lens[index]),
            });
            input.token_types.resize(input.tokens.len(), *token_type);
        }
        Ok(input)
    }

    /// Renders a pair with a template. Truncation removes the end of the document, but keeps the template's suffix.
    fn render(&self, template: &PairTemplate, suffix: &[u32], pair: &Pair) -> Result<PoolingInput, ApiError> {
        if self.job.truncation_side == TruncationSide::Left {
            return Err(ApiError::invalid(
                "truncation_side",
                "this model's pairs can only lose the end of the document",
            ));
        }
        let [instruction, query, document] =
            [self.instruction()?, &pair.query, &pair.document].map(|text| self.tokenizer.escape(text));
        let mut room = self.room(suffix.len())?.map(|room| room + suffix.len());
        let encode = |document: &str, room| {
            self.tokenize(&template.render(&instruction, [&query, document], &self.text_limits(usize::MAX))?, room)
        };
        if let Some(document_tokens) = self.job.max_document_tokens {
            let without_document = encode("", room)?.len();
            room = room.map(|room| room.min(without_document.saturating_add(document_tokens)));
        }
        let mut tokens = encode(&document, room)?;
        if let Some(room) = room.filter(|&room| tokens.len() > room) {
            tokens.truncate(room.saturating_sub(suffix.len()));
            tokens.extend(suffix);
        }
        Ok(PoolingInput::new(tokens))
    }

    fn instruction(&self) -> Result<&'a str, ApiError> {
        self.job.instruction.as_deref().map_or_else(|| self.text.prompt(None), Ok)
    }

    /// Lowercases the text if the model requires it, one character at a time as the library's normalizer does.
    fn lowercased<'t>(&self, text: &'t str) -> Cow<'t, str> {
        if self.text.lowercases { text.chars().flat_map(char::to_lowercase).collect() } else { text.into() }
    }

    /// How many text tokens an input may keep besides `special_tokens`. `None` if the input is not to be truncated.
    fn room(&self, special_tokens: usize) -> Result<Option<usize>, ApiError> {
        let Some(kept) = self.job.kept_tokens.or(self.job.max_document_tokens.map(|_| usize::MAX)) else {
            return Ok(None);
        };
        if kept <= special_tokens {
            let rule = format!("must be above the {special_tokens} tokens that the model adds to every input");
            return Err(ApiError::invalid("truncate_prompt_tokens", rule));
        }
        Ok(Some(kept.min(self.max_len).saturating_sub(special_tokens)))
    }

    /// Tokenizes a text, possibly stopping early once there are more than `wanted` tokens. If `wanted` is `None`, it
    /// stops once there are enough to reject the input.
    fn tokenize(&self, text: &str, wanted: Option<usize>) -> Result<Vec<u32>, ApiError> {
        let needs_end = self.job.truncation_side == TruncationSide::Left && self.room(0)?.is_some();
        let most_counted = self.limits.max_counted_tokens.max(self.max_len);
        let limits = self.text_limits(if needs_end {
            most_counted
        } else {
            wanted.unwrap_or(self.max_len + SPARE_COUNTED_TOKENS)
        });
        limits.check_bytes(text.len())?;
        let mut tokens = Vec::new();
        self.tokenizer.encode_into(text, self.tokenizer.control_tokens(), &limits, &mut tokens)?;
        if needs_end && tokens.len() > most_counted {
            let cause = format!("more than {most_counted} tokens are not tokenized");
            return Err(ApiError::too_long(self.job.param, cause).past("max_counted_tokens"));
        }
        Ok(tokens)
    }

    fn text_limits(&self, max_tokens: usize) -> TextLimits<'static> {
        TextLimits {
            param: self.job.param,
            max_bytes: self.limits.max_prompt_bytes,
            max_tokens,
            is_cancelled: &is_abandoned,
        }
    }

    fn kept<'t>(&self, tokens: &'t [u32], len: usize) -> &'t [u32] {
        let len = len.min(tokens.len());
        match self.job.truncation_side {
            TruncationSide::Left => &tokens[tokens.len() - len..],
            TruncationSide::Right => &tokens[..len],
        }
    }

    fn cut(&self, tokens: &mut Vec<u32>, room: Option<usize>) {
        if let Some(room) = room.filter(|&room| tokens.len() > room) {
            *tokens = self.kept(tokens, room).to_vec();
        }
    }

    /// The error for an overlong input. It uses OpenAI's wording, which clients match on.
    fn too_long(&self, index: usize, tokens: usize) -> ApiError {
        let Self { max_len, job: PoolingJob { param, .. }, .. } = *self;
        let count = if tokens > max_len + SPARE_COUNTED_TOKENS {
            format!("more than {}", max_len + SPARE_COUNTED_TOKENS)
        } else {
            tokens.to_string()
        };
        let message = format!(
            "This model's maximum context length is {max_len} tokens. However, the input at index {index} of `{param}` has {count} \
             tokens. Shorten it, or send `truncate_prompt_tokens: -1` to have it cut."
        );
        ApiError { param: Some((*param).into()), ..ApiError::new(ErrorKind::ContextLength, message) }
    }
}

/// Splits `room` tokens between two texts. The shorter text is not truncated if it needs at most half.
fn longest_first([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}

#[cfg(test)]
mod tests {
    use tokenizers::utils::truncation::{TruncationParams, truncate_encodings};
    use tokenizers::{Encoding, Token};

    use super::*;

    #[test]
    fn a_pair_is_cut_as_the_tokenizers_library_cuts_it() {
        let text = |len| Encoding::from_tokens(vec![Token::new(0, String::new(), (0, 0)); len], 0);
        for room in 1..12 {
            for lens in (0..15).flat_map(|first| (0..15).map(move |second| [first, second])) {
                let parameters = TruncationParams { max_length: room, ..TruncationParams::default() };
                let (first, second) = truncate_encodings(text(lens[0]), Some(text(lens[1])), &parameters).unwrap();
                assert_eq!(longest_first(lens, room), [first.len(), second.unwrap().len()], "{lens:?} in {room}");
            }
        }
    }
}
