//! What a route asks of the pipeline.

use hilt_executor::{Class, Request, Sampling};
use hilt_protocol::conversation::{Conversation, ResponseFormat};
use hilt_protocol::openai::handoff::Handoff;
use hilt_protocol::openai::lora::LoraRequest;

use super::PartialSampling;
use crate::telemetry::Caller;

/// A generation request, independent of any API's wire format.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// The prompts. Choice `c` of prompt `p` has the index `p * choices + c`.
    pub prompts: Vec<Prompt>,
    /// Choices for each prompt.
    pub choices: usize,
    /// If set, only this many tokens from the end of each prompt are kept.
    pub truncate_prompt: Option<usize>,
    /// Whether a conversation that does not fit the context loses its oldest turns.
    pub(crate) truncates_history: bool,
    /// How tokens are drawn. The pipeline sets its `seed` and `choice`.
    pub sampling: Sampling,
    /// For a job built from a request, the sampling settings that the request specified. The rest take the model's
    /// defaults.
    pub(crate) requested_sampling: Option<PartialSampling>,
    /// Text that the output must not contain, in its reasoning and calls too.
    pub bad_words: Vec<String>,
    /// Unless it is empty, the only tokens that the output may have.
    pub allowed_tokens: Vec<u32>,
    /// The sampling seed. `None` picks one at random.
    pub seed: Option<u64>,
    /// The most tokens to generate. `None` allows the rest of the context.
    pub max_tokens: Option<usize>,
    /// When a choice ends.
    pub stop: StopConditions,
    /// The format that the output for a raw prompt must match. A conversation carries its own format.
    pub raw_format: Option<ResponseFormat>,
    /// Whether a JSON schema in `raw_format` is rejected if part of it cannot be enforced. Otherwise that part is
    /// ignored.
    pub raw_format_is_strict: bool,
    /// After this many tokens of reasoning, the model is made to answer.
    pub thinking_budget: Option<usize>,
    /// Whether control tokens are left out of the text.
    pub skip_control_tokens: bool,
    /// Whether reasoning is left out of the reply. It is still generated and counted.
    pub skip_reasoning: bool,
    /// If set, returns logprobs with this many top alternatives for each token.
    pub logprobs: Option<usize>,
    /// Whether each choice starts with its prompt, scored if `logprobs` is set.
    pub echo: bool,
    /// Cached KV is shared only between jobs with equal salts.
    pub cache_salt: Option<String>,
    /// The scheduling priority, from 0 to 1. Higher runs first.
    pub priority: f32,
    /// What kind of work this is.
    pub class: Class,
    /// Whether the route wants [`Reply::perf_metrics`](super::Reply::perf_metrics) in full.
    pub return_perf_metrics: bool,
    /// An adapter that the request selects explicitly, rather than through its `model` field.
    pub(crate) lora_request: Option<LoraRequest>,
    /// Set in disaggregated serving, where another worker runs the job's prefill or decode.
    pub(crate) handoff: Option<Handoff>,
    /// Pairs of a field and the alias that the request used for it, so that errors can name the alias.
    pub(crate) spellings: Vec<(&'static str, &'static str)>,
    /// The request that this job belongs to. By default, the HTTP request being handled.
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
    /// A conversation that the client has already rendered to tokens. The conversation still determines how the reply
    /// is parsed and constrained.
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

/// The conditions that end a choice, besides the length limit.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StopConditions {
    /// Stop strings.
    pub strings: Vec<String>,
    /// Stop token ids.
    pub tokens: Vec<u32>,
    /// Whether the output includes the matched stop string or token.
    pub keep_stop: bool,
    /// Whether to carry on past the model's EOS tokens.
    pub ignore_eos: bool,
    /// No stop condition applies before this many tokens.
    pub min_tokens: usize,
}
