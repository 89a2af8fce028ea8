//! What happens to a job before and after [`Pipeline::start`] hands it to the executor.

use std::sync::Arc;

use futures_util::stream::SelectAll;
use hilt_protocol::ApiError;

use super::admission::at_most;
use super::read_ahead::read_ahead;
use super::token_filter::{MAX_BAD_WORDS, TokenFilter};
use super::{Job, Pipeline, Prompt, Reply};

/// One job's unread deltas may use `max_buffered_mib` divided by this number.
const UNREAD_SHARE: usize = 8;

impl Pipeline {
    /// Validates and starts a job. All request errors are detected here, before the response headers are sent.
    pub async fn submit(&self, mut job: Job) -> Result<Reply, ApiError> {
        let spellings = std::mem::take(&mut job.spellings);
        let mut reply = self.complete_and_start(job).await.map_err(|error| error.respelled(&spellings))?;
        if reply.choices > 1 {
            let max_bytes = self.admission.limits.max_buffered_bytes / UNREAD_SHARE;
            reply.streams = SelectAll::from_iter([read_ahead(reply.streams, max_bytes)]);
        }
        Ok(reply)
    }

    async fn complete_and_start(&self, mut job: Job) -> Result<Reply, ApiError> {
        self.check_echo(&job)?;
        if let Some(requested) = job.requested_sampling {
            self.sampling_defaults.complete(requested, &mut job.sampling);
        }
        if job.truncates_history {
            for mut prompt in std::mem::take(&mut job.prompts) {
                // Load the images first, so that they are fetched only once although truncation counts the prompt many
                // times.
                self.load_images(&mut prompt, true, &job.caller).await?;
                job.prompts.push(self.truncate_history(prompt, job.max_tokens).await?);
            }
        }
        let filter = self.token_filter(&mut job).await?;
        self.start(job, filter).await
    }

    /// Limits the size of echoed text, since each choice gets a copy of its prompt. `max_scores` limits the number of
    /// tokens, but a token can be long.
    fn check_echo(&self, job: &Job) -> Result<(), ApiError> {
        if !job.echo {
            return Ok(());
        }
        let text_bytes = |prompt: &Prompt| match prompt {
            Prompt::Text { text, .. } => text.len(),
            Prompt::Tokens(tokens) | Prompt::Rendered { tokens, .. } => self.spelled_bytes(tokens),
            Prompt::Chat { conversation, .. } => {
                conversation.messages.iter().map(|message| message.content.len()).sum()
            }
        };
        let bytes = job.prompts.iter().map(text_bytes).sum::<usize>().saturating_mul(job.choices);
        at_most("echo", "the prompts' bytes times n", bytes, self.admission.limits.max_body_bytes, "max_body_mib")
    }

    /// The length of the text that these tokens spell.
    pub(super) fn spelled_bytes(&self, tokens: &[u32]) -> usize {
        let vocabulary = self.vocabulary();
        tokens.iter().map(|&token| vocabulary.bytes(token).len()).sum()
    }

    async fn token_filter(&self, job: &mut Job) -> Result<Option<Arc<TokenFilter>>, ApiError> {
        let mut bad_words = std::mem::take(&mut job.bad_words);
        bad_words.retain(|word| !word.is_empty());
        let allowed_tokens = std::mem::take(&mut job.allowed_tokens);
        if bad_words.is_empty() && allowed_tokens.is_empty() {
            return Ok(None);
        }
        if bad_words.len() > MAX_BAD_WORDS {
            return Err(ApiError::invalid("bad_words", format!("there may be at most {MAX_BAD_WORDS}")));
        }
        let limits = &self.admission.limits;
        let bytes = bad_words.iter().map(String::len).sum();
        let max_bytes = limits.max_stop_strings.saturating_mul(limits.max_stop_string_bytes);
        at_most("bad_words", "their bytes together", bytes, max_bytes, "max_stop_strings times max_stop_string_bytes")?;

        let tokenizer = Arc::clone(&self.text.tokenizer);
        let vocab_size = self.limits().vocab_size;
        let filter = self.offload(move || TokenFilter::new(tokenizer, vocab_size, &bad_words, &allowed_tokens));
        Ok(Some(Arc::new(filter.await??)))
    }
}
