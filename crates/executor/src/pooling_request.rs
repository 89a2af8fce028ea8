//! What an embedding model or a reranker is asked to do, and what it gives.

use crate::{Class, Request, Task, Tenant, Timeline};

/// What an executor's vectors are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolingInfo {
    /// With [`Task::Rerank`] a vector is the logit of each label. Otherwise it is an embedding.
    pub task: Task,
    /// The length of a vector.
    pub dimensions: usize,
    /// Whether the model scales each vector to a length of 1.
    pub is_normalized: bool,
}

impl PoolingInfo {
    /// For a model that does not normalize its vectors.
    pub fn new(task: Task, dimensions: usize) -> Self {
        Self { task, dimensions, is_normalized: false }
    }
}

/// One text, or one pair of texts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolingInput {
    /// Its token ids, with any special tokens.
    pub tokens: Vec<u32>,
    /// Which text of a pair each token belongs to, as BERT counts them. Tokens beyond this list have the type 0.
    pub token_types: Vec<u32>,
    /// How many tokens at its start are a prompt, which some models leave out of their pooling.
    pub prompt_len: usize,
    /// Whether to skip the final normalization to length 1, even if the model has one.
    pub skips_normalization: bool,
}

impl PoolingInput {
    /// A single text with no prompt.
    pub fn new(tokens: Vec<u32>) -> Self {
        Self { tokens, ..Self::default() }
    }
}

/// Inputs that are answered together.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PoolingRequest {
    /// The inputs. They may be spread over many steps, and batched with those of other requests.
    pub inputs: Vec<PoolingInput>,
    /// From 0 to 1, higher first.
    pub priority: f32,
    /// What kind of work this is.
    pub class: Class,
    /// Who it is for.
    pub tenant: Tenant,
}

impl PoolingRequest {
    /// An interactive request with the default priority.
    pub fn new(inputs: Vec<PoolingInput>) -> Self {
        Self { inputs, priority: Request::DEFAULT_PRIORITY, class: Class::Interactive, tenant: Tenant::default() }
    }
}

/// The answer to a [`PoolingRequest`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Pooled {
    /// One for each input, in order.
    pub vectors: Vec<Vec<f32>>,
    /// When the request was worked on. Its first and its last vector stand for the first and the last token.
    pub timeline: Timeline,
}

impl Pooled {
    /// For an executor other than Hilt's own.
    pub fn new(vectors: Vec<Vec<f32>>, timeline: Timeline) -> Self {
        Self { vectors, timeline }
    }
}
