//! The seam between the server and whatever generates tokens.

use std::path::Path;
use std::sync::Weak;

use async_trait::async_trait;

use crate::request::{require, validate_tenant};
use crate::{
    Adapter, Generation, Iteration, KvFormat, Pooled, PoolingInfo, PoolingInput, PoolingRequest, Refusal, Request,
    StartError, Status,
};

/// Generates tokens. The conformance suite in `hilt-testkit` checks an implementation.
#[async_trait]
pub trait Executor: Send + Sync + 'static {
    /// Accepts a request or refuses it, without waiting for its turn.
    async fn generate(&self, request: Request) -> Result<Generation, Refusal>;

    /// The limits on a request. They never change.
    fn limits(&self) -> Limits;

    /// The executor's load and progress. This never waits for the engine, which may be hung.
    fn status(&self) -> Status;

    /// The steps since the last call, oldest first, if it keeps them.
    fn take_iterations(&self) -> Vec<Iteration> {
        Vec::new()
    }

    /// `None` if it cannot export and import KV. This never changes.
    fn kv_format(&self) -> Option<KvFormat> {
        None
    }

    /// How many extra blocks follow the prompt's KV blocks in an export. They hold the state of the model's recurrent
    /// layers, without which the KV blocks are useless. This never changes.
    fn state_blocks(&self) -> usize {
        0
    }

    /// A weak reference that can be upgraded while the executor holds its memory, which may last a moment after the
    /// executor is dropped. A server waits for it to expire before loading another model in its place.
    fn liveness(&self) -> Weak<()> {
        Weak::new()
    }

    /// The most tokens that one image may fill, or `None` if a request may not have [`images`](Request::images). This
    /// never changes.
    fn max_image_tokens(&self) -> Option<usize> {
        None
    }

    /// Reads the LoRA adapter in a folder of PEFT's format, for requests to name. It blocks while it reads, and holds up no request.
    fn load_adapter(&self, _folder: &Path) -> Result<Adapter, StartError> {
        Err(StartError::Config("this executor takes no LoRA adapters".into()))
    }

    /// Set if its model gives a vector for each input, and generates nothing. This never changes.
    fn pooling(&self) -> Option<PoolingInfo> {
        None
    }

    /// Gives a vector for each input. Dropping the future cancels what is left. Only for an executor that has
    /// [`pooling`](Self::pooling).
    async fn pool(&self, _request: PoolingRequest) -> Result<Pooled, Refusal> {
        Err(Refusal::WrongTask("give embeddings or scores"))
    }
}

/// The bounds on a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most tokens in a prompt and its output together.
    pub max_seq_len: usize,
    /// Token ids are below this.
    pub vocab_size: usize,
}

impl Limits {
    /// Refuses a request that is outside the limits, or has a field out of its range. Otherwise gives how many tokens it may generate.
    pub fn admit(self, request: &Request) -> Result<usize, Refusal> {
        let Self { max_seq_len, vocab_size } = self;
        let prompt_tokens = request.prompt.len();
        if prompt_tokens == 0 {
            return Err(Refusal::EmptyPrompt);
        }
        if prompt_tokens.saturating_add(request.max_tokens.min(1)) > max_seq_len {
            return Err(Refusal::PromptTooLong { prompt_tokens, max_seq_len });
        }
        request.validate()?;
        let prompt = request.prompt.iter().map(|&token| ("prompt", token));
        let stops = request.stop_tokens.iter().map(|&token| ("stop_token_ids", token));
        let biased = request.sampling.logit_bias.iter().map(|&(token, _)| ("logit_bias", token));
        match prompt.chain(stops).chain(biased).find(|&(_, token)| token as usize >= vocab_size) {
            Some((field, token)) => Err(Refusal::UnknownToken { field, token, vocab_size }),
            None => Ok(request.max_tokens.min(max_seq_len - prompt_tokens)),
        }
    }

    /// Refuses a request that is outside the limits. An input may have all of `max_seq_len`, since nothing is generated.
    pub fn admit_pooling(self, request: &PoolingRequest) -> Result<(), Refusal> {
        let Self { max_seq_len, vocab_size } = self;
        require("priority", request.priority, (0.0..=1.0).contains(&request.priority), "from 0 to 1")?;
        validate_tenant(&request.tenant)?;
        if request.inputs.is_empty() || request.inputs.iter().any(|input| input.tokens.is_empty()) {
            return Err(Refusal::EmptyPrompt);
        }
        for PoolingInput { tokens, .. } in &request.inputs {
            if tokens.len() > max_seq_len {
                return Err(Refusal::PromptTooLong { prompt_tokens: tokens.len(), max_seq_len });
            }
            if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocab_size) {
                return Err(Refusal::UnknownToken { field: "input", token, vocab_size });
            }
        }
        Ok(())
    }
}
