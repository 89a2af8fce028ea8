//! Estimates the storage that a batch line's result will need.

use hilt_protocol::json::Body;
use hilt_protocol::openai::completions::Prompts;
use serde::Deserialize;

use crate::batches::BYTES_PER_TOKEN;
use crate::models::Entry;

/// The size of a result, excluding its text or embedding values.
const OVERHEAD_BYTES: usize = 768;
/// The assumed output length. Few OpenAI requests set a limit, and reserving the whole context for each would fit no
/// store.
const USUAL_OUTPUT_TOKENS: usize = 1024;
/// The assumed vector size for an embedding model that is not loaded.
const USUAL_DIMENSIONS: usize = 1024;
const BYTES_PER_NUMBER: usize = 12;

#[derive(Default, Deserialize)]
struct OutputLimits {
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    max_output_tokens: Option<usize>,
    n: Option<u8>,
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
                let OutputLimits { max_tokens, max_completion_tokens, max_output_tokens, n } =
                    body.read().unwrap_or_default();
                let tokens = max_output_tokens.or(max_completion_tokens).or(max_tokens).unwrap_or(USUAL_OUTPUT_TOKENS);
                tokens.min(max_seq_len) * usize::from(n.unwrap_or(1)) * BYTES_PER_TOKEN
            }
            Self::Embedded { dimensions } => {
                body.read().map_or(0, |Inputs { input }| input.count() * dimensions * BYTES_PER_NUMBER)
            }
        };
        OVERHEAD_BYTES + content
    }
}
