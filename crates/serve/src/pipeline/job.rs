//! What a route asks of the pipeline.

use hilt_executor::{Class, Request, Sampling};
use hilt_protocol::conversation::{Conversation, ResponseFormat};
use hilt_protocol::openai::handoff::Handoff;
use hilt_protocol::openai::lora::LoraRequest;

use super::PartialSampling;
use crate::telemetry::Caller;

/// A request, as no API in particular spells it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// The prompts. Choice `c` of prompt `p` has the index `p * choices + c`.
    pub prompts: Vec<Prompt>,
    /// Choices for each prompt.
    pub choices: usize,
    /// Keeps only the last so many tokens of each prompt.
    pub truncate_prompt: Option<usize>,
    /// Whether a conversation that does not fit the context loses its oldest turns.
    pub(crate) truncates_history: bool,
    /// How tokens are drawn. The pipeline sets its `seed` and `choice`.
    pub sampling: Sampling,
    /// For a job that was made from a request: the settings which that gave. The model's defaults replace the others.
    pub(crate) requested_sampling: Option<PartialSampling>,
    /// Text that the output must not contain, in its reasoning and calls too.
    pub bad_words: Vec<String>,
    /// Unless it is empty, the only tokens that the output may have.
    pub allowed_tokens: Vec<u32>,
    /// Unset, one is drawn at random.
    pub seed: Option<u64>,
    /// Unset, the rest of the context.
    pub max_tokens: Option<usize>,
    /// When a choice ends.
    pub stop: StopConditions,
    /// What the text after a raw prompt must match. A conversation has its own.
    pub raw_format: Option<ResponseFormat>,
    /// Whether a JSON schema there is refused if part of it cannot be enforced. If not, that part is left out.
    pub raw_format_is_strict: bool,
    /// After this many tokens of reasoning, the model is made to answer.
    pub thinking_budget: Option<usize>,
    /// Whether control tokens are left out of the text.
    pub skip_control_tokens: bool,
    /// Whether reasoning is left out of the reply. It is still generated and counted.
    pub skip_reasoning: bool,
    /// Whether to score tokens, and if so with how many of the likeliest.
    pub logprobs: Option<usize>,
    /// Whether each choice starts with its prompt, scored if `logprobs` is set.
    pub echo: bool,
    /// Cached KV is shared only between jobs with equal salts.
    pub cache_salt: Option<String>,
    /// From 0 to 1, higher first.
    pub priority: f32,
    /// What kind of work this is.
    pub class: Class,
    /// Whether the route wants [`Reply::perf_metrics`](super::Reply::perf_metrics) in full.
    pub return_perf_metrics: bool,
    /// An adapter that the request names otherwise than by its `model`.
    pub(crate) lora_request: Option<LoraRequest>,
    /// Set if another worker does half of it.
    pub(crate) handoff: Option<Handoff>,
    /// Fields that the request gave under another name, and that name, for errors to use.
    pub(crate) spellings: Vec<(&'static str, &'static str)>,
    /// Who it is for. By default, the HTTP request being answered.
    pub caller: Caller,
}

impl Job {
    /// One choice for each prompt, with default settings.
    pub fn new(prompts: Vec<Prompt>) -> Self {
        let caller = Caller::current();
        Self {
            prompts,
            choices: 1,
            truncate_prompt: None,
            truncates_history: false,
            sampling: Sampling::default(),
            requested_sampling: None,
            bad_words: Vec::new(),
            allowed_tokens: Vec::new(),
            seed: None,
            max_tokens: None,
            stop: StopConditions::default(),
            raw_format: None,
            raw_format_is_strict: true,
            thinking_budget: None,
            skip_control_tokens: true,
            skip_reasoning: false,
            logprobs: None,
            echo: false,
            cache_salt: None,
            priority: Request::DEFAULT_PRIORITY,
            class: caller.class(),
            return_perf_metrics: false,
            lora_request: None,
            handoff: None,
            spellings: Vec::new(),
            caller,
        }
    }
}

/// What the model continues.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// A conversation, rendered by the model's chat format.
    Chat {
        /// The conversation.
        conversation: Conversation,
        /// Whether to add the tokenizer's BOS if the format did not.
        add_special_tokens: bool,
    },
    /// A conversation that the client has rendered. It still says how the reply is read and constrained.
    Rendered {
        /// The conversation. Its messages are not used.
        conversation: Conversation,
        /// Token ids, used as they are.
        tokens: Vec<u32>,
    },
    /// Raw text. Control tokens in it are read as such.
    Text {
        /// The text.
        text: String,
        /// Whether to add the tokenizer's BOS if the text does not start with it.
        add_special_tokens: bool,
    },
    /// Token ids, used as they are.
    Tokens(Vec<u32>),
}

/// When a choice ends, besides its length.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StopConditions {
    /// Text that ends it.
    pub strings: Vec<String>,
    /// Tokens that end it.
    pub tokens: Vec<u32>,
    /// Whether the text keeps the string or token that ended it.
    pub keep_stop: bool,
    /// Whether to carry on past the model's EOS tokens.
    pub ignore_eos: bool,
    /// Nothing ends it before this many tokens.
    pub min_tokens: usize,
}
