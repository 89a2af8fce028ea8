//! What a route asks of an embedding model or a reranker.

use std::sync::Arc;

use hilt_executor::{Class, Request};
use hilt_protocol::pooling::{PoolingOptions, TruncationSide};

use crate::telemetry::Caller;

/// What one vector is made from.
pub(crate) enum Source {
    /// Control tokens in it are read as such, as sentence-transformers reads them. `prompt` goes before it.
    Text {
        prompt: Arc<str>,
        text: String,
        add_special_tokens: bool,
    },
    /// Token ids, used as they are.
    Tokens(Vec<u32>),
    Pair(Pair),
}

/// A query and a document. Control tokens in them are treated as plain text, so a document cannot close its turn and
/// forge the model's answer.
pub(crate) struct Pair {
    /// Pairs that share this `Arc` tokenize the query only once.
    pub(crate) query: Arc<str>,
    pub(crate) document: String,
}

/// An embedding or reranking request, independent of any API's wire format.
pub(crate) struct PoolingJob {
    /// The request field to name in errors about an input.
    pub(crate) param: &'static str,
    /// If set, each input is cut to this many tokens or to the model's limit. Otherwise one that is too long is refused.
    pub(crate) kept_tokens: Option<usize>,
    pub(crate) truncation_side: TruncationSide,
    /// If set, each document is first cut to this many tokens.
    pub(crate) max_document_tokens: Option<usize>,
    /// How many of the first sources are documents, though they are texts and not pairs.
    pub(crate) leading_documents: usize,
    /// The instruction that tells a reranker how to judge relevance. `None` uses the model's default prompt.
    pub(crate) instruction: Option<String>,
    /// Whether to return unnormalized vectors, even if the model normally normalizes them.
    pub(crate) skips_normalization: bool,
    pub(crate) priority: f32,
    pub(crate) class: Class,
    pub(crate) caller: Caller,
}

impl PoolingJob {
    pub(crate) fn new(param: &'static str, options: &PoolingOptions) -> Self {
        let caller = Caller::current();
        Self {
            param,
            kept_tokens: options.kept_tokens(),
            truncation_side: options.truncation_side.unwrap_or(TruncationSide::Right),
            max_document_tokens: None,
            leading_documents: 0,
            instruction: None,
            skips_normalization: false,
            priority: options.priority.unwrap_or(Request::DEFAULT_PRIORITY),
            class: caller.class(),
            caller,
        }
    }
}

/// The answer to a job.
pub(crate) struct Vectors {
    /// One for each source, in order.
    pub(crate) vectors: Vec<Vec<f32>>,
    pub(crate) prompt_tokens: usize,
}
