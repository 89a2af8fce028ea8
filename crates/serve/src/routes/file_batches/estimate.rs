//! Estimates the storage that a batch line's result will need.

use hilt_protocol::json::Body;
use hilt_protocol::openai::completions::Prompts;
use serde::Deserialize;
use serde_json::Value;

use crate::batches::BYTES_PER_TOKEN;
use crate::models::Entry;

/// The size of a result, excluding its text or embedding values.
const OVERHEAD_BYTES: usize = 768;
/// More than any store holds, and small enough that the sum for a whole batch cannot overflow.
const MAX_RESULT_BYTES: usize = 1 << 44;
/// The assumed output length. Few OpenAI requests set a limit, and reserving the whole context for each would fit no
/// store.
const USUAL_OUTPUT_TOKENS: usize = 1024;
/// The assumed vector size for an embedding model that is not loaded.
const USUAL_DIMENSIONS: usize = 1024;
const BYTES_PER_NUMBER: usize = 12;
/// The size of a token with its logprob, or of one of its alternatives.
const BYTES_PER_SCORE: usize = 48;

#[derive(Default, Deserialize)]
struct OutputLimits {
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    max_output_tokens: Option<usize>,
    n: Option<u8>,
    prompt: Option<Prompts>,
    echo: Option<bool>,
    /// A switch for chat, and the number of alternatives for completions.
    logprobs: Option<Value>,
    top_logprobs: Option<u8>,
}

impl OutputLimits {
    fn bytes(&self, max_seq_len: usize, request_bytes: usize) -> usize {
        let limit = self.max_output_tokens.or(self.max_completion_tokens).or(self.max_tokens);
        let prompts = self.prompt.as_ref().map_or(1, Prompts::count);
        let mut tokens = prompts * limit.unwrap_or(USUAL_OUTPUT_TOKENS).min(max_seq_len);
        if self.echo == Some(true) {
            tokens += request_bytes / BYTES_PER_TOKEN;
        }
        let alternatives = match &self.logprobs {
            Some(Value::Number(count)) => count.as_u64().and_then(|count| u8::try_from(count).ok()),
            Some(Value::Bool(true)) => self.top_logprobs.or(Some(0)),
            _ => self.top_logprobs,
        };
        let scores = alternatives.map_or(0, |alternatives| 1 + usize::from(alternatives));
        tokens.saturating_mul(usize::from(self.n.unwrap_or(1)) * (BYTES_PER_TOKEN + scores * BYTES_PER_SCORE))
    }
}

#[derive(Deserialize)]
struct Inputs {
    input: Prompts,
}

/// What the size of a model's results depends on.
pub(super) enum ResultSize {
    Generated { max_seq_len: usize },
    Embedded { dimensions: usize },
}

impl ResultSize {
    pub(super) fn of(model: &Entry, is_embedding: bool) -> Self {
        if !is_embedding {
            return Self::Generated { max_seq_len: model.max_seq_len() };
        }
        let info = model.pipeline().and_then(|pipeline| pipeline.pooling_info().ok());
        Self::Embedded { dimensions: info.map_or(USUAL_DIMENSIONS, |info| info.dimensions) }
    }

    /// Estimates the size of a request's result. A request that cannot be parsed will get an error, which is small.
    pub(super) fn bytes(&self, request: &str) -> usize {
        let Ok(body) = Body::new(request.as_bytes()) else { return OVERHEAD_BYTES };
        let content = match *self {
            Self::Generated { max_seq_len } => {
                body.read::<OutputLimits>().unwrap_or_default().bytes(max_seq_len, request.len())
            }
            Self::Embedded { dimensions } => {
                body.read().map_or(0, |Inputs { input }| input.count() * dimensions * BYTES_PER_NUMBER)
            }
        };
        OVERHEAD_BYTES + content.min(MAX_RESULT_BYTES)
    }
}
