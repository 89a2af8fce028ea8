//! The request fields that every generating route shares.

use std::collections::BTreeMap;

use serde::Deserialize;
use utoipa::ToSchema;

use super::handoff::{DisaggregatedParams, Handoff, HandoffField, KvTransferParams, RequestType};
use super::lora::LoraRequest;
use super::{FormatSpec, RequestedFormat};
use crate::fields::refuse_unsupported_sampling;
use crate::json::{Body, FromBody};
use crate::validate::{require, require_field, within};
use crate::{ApiError, ErrorKind};

/// The limit on stop tokens. Each choice gets its own copy of them.
const MAX_STOP_TOKENS: usize = 1024;
const MAX_SALT_BYTES: usize = 1024;

/// How to sample, when to stop, and how to reply.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct GenerationOptions {
    /// The served model or LoRA adapter to use. Any other name means the first model that generates, unless the server's names
    /// are strict or it serves adapters by name.
    pub model: Option<String>,
    /// The LoRA adapter to use, as trtllm-serve names it.
    #[doc(hidden)]
    pub lora_request: Option<LoraRequest>,
    /// The most tokens to generate for each choice. Default, and at most, the rest of the context.
    pub max_tokens: Option<usize>,
    /// No stop condition applies before this many tokens.
    pub min_tokens: Option<usize>,
    /// Choices for each prompt. Default 1.
    #[schema(minimum = 1)]
    pub n: Option<usize>,
    /// Accepted only when equal to `n`.
    pub best_of: Option<usize>,
    /// Makes sampling repeatable.
    #[schema(value_type = Option<i64>)]
    #[serde(default, deserialize_with = "crate::json::signed_or_unsigned")]
    pub seed: Option<i128>,
    /// 0 is greedy. Default: the model's, or 1.
    #[schema(minimum = 0)]
    pub temperature: Option<f32>,
    /// Keeps the fewest tokens that reach this share of the probability. Default: the model's, or 1.
    #[schema(minimum = 0, maximum = 1)]
    pub top_p: Option<f32>,
    /// Keeps this many tokens. 0 and -1 keep all.
    #[schema(minimum = -1)]
    pub top_k: Option<i64>,
    /// Drops tokens less likely than this share of the likeliest one.
    #[schema(minimum = 0, maximum = 1)]
    pub min_p: Option<f32>,
    /// Scales down tokens that are in the prompt or the output. Above 0; 1 is off.
    #[schema(exclusive_minimum = 0)]
    pub repetition_penalty: Option<f32>,
    /// From -2 to 2; subtracted for tokens that are in the output.
    #[schema(minimum = -2, maximum = 2)]
    pub presence_penalty: Option<f32>,
    /// From -2 to 2; subtracted for each time that a token is in the output.
    #[schema(minimum = -2, maximum = 2)]
    pub frequency_penalty: Option<f32>,
    /// From token id to a bias from -100 to 100.
    #[schema(value_type = Option<BTreeMap<String, f32>>)]
    pub logit_bias: Option<BTreeMap<u32, f32>>,
    /// Text that ends the output.
    pub stop: Option<Stop>,
    /// Tokens that end the output.
    pub stop_token_ids: Option<Vec<u32>>,
    /// Text that the output must not contain.
    pub bad_words: Option<Stop>,
    /// The only tokens that the output may have.
    pub allowed_token_ids: Option<Vec<u32>>,
    /// What the text must match.
    response_format: Option<FormatSpec>,
    /// What that field and its other spellings come to.
    #[doc(hidden)]
    #[serde(skip)]
    pub format: Option<RequestedFormat>,
    /// Whether the reply has the model's reasoning. Default true.
    pub include_reasoning: Option<bool>,
    /// Only `["text"]`.
    modalities: Option<Vec<String>>,
    /// Whether the output keeps the stop string or token that ended it.
    pub include_stop_str_in_output: Option<bool>,
    /// Whether to carry on past the model's end-of-sequence tokens.
    pub ignore_eos: Option<bool>,
    /// Whether control tokens are left out of the output. Default true.
    pub skip_special_tokens: Option<bool>,
    /// Keeps only the last so many tokens of the prompt.
    #[schema(minimum = 1)]
    pub truncate_prompt_tokens: Option<usize>,
    /// Whether to reply with server-sent events.
    pub stream: Option<bool>,
    /// Only with `stream`.
    pub stream_options: Option<StreamOptions>,
    /// Cached KV is shared only between requests with equal salts.
    pub cache_salt: Option<String>,
    /// From 0 to 1, higher first; default 0.5. It counts only if the server's queue goes by priority.
    #[schema(minimum = 0, maximum = 1)]
    pub priority: Option<f32>,
    /// Asks a worker for half of the work. A context worker's reply has this field too, and `prompt_token_ids`.
    pub disaggregated_params: Option<DisaggregatedParams>,
    /// The parameters of a KV hand-off, as vLLM spells them. A context worker's reply has this field too.
    pub kv_transfer_params: Option<KvTransferParams>,
    /// Whether a conversation that does not fit the context loses its oldest turns.
    #[doc(hidden)]
    #[serde(skip)]
    pub truncates_history: bool,
    /// Fields that the request gave under another name, and that name.
    #[doc(hidden)]
    #[serde(skip)]
    pub spellings: Vec<(&'static str, &'static str)>,
}

/// One string, or several.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub enum Stop {
    /// One.
    One(String),
    /// Several.
    Many(Vec<String>),
}

/// What a stream says about usage.
#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct StreamOptions {
    /// Whether a last chunk with no choices gives the usage. Default true.
    pub include_usage: Option<bool>,
    /// Whether every chunk gives the usage so far, as well.
    pub continuous_usage_stats: Option<bool>,
}

impl Stop {
    /// The strings, without empty ones, which clients send to mean none.
    pub fn strings(&self) -> impl Iterator<Item = &String> {
        let strings = match self {
            Self::One(string) => std::slice::from_ref(string),
            Self::Many(strings) => strings.as_slice(),
        };
        strings.iter().filter(|string| !string.is_empty())
    }
}

impl FromBody for GenerationOptions {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        refuse_unsupported_sampling(body)?;
        let mut options: Self = body.read()?;
        options.read_other_spellings(body)?;
        options.lora_request.take_if(|_| !body.asks_for_more_than("lora_request", &[]));
        options.format = RequestedFormat::read(options.response_format.take(), body)?;
        options.spellings.extend(options.format.as_ref().map(|format| ("response_format", format.param)));
        options.validate().map_err(|error| error.respelled(&options.spellings))?;
        Ok(options)
    }
}

impl GenerationOptions {
    /// The stop strings, without empty ones, which clients send to mean none.
    pub fn stop_strings(&self) -> impl Iterator<Item = &String> {
        self.stop.iter().flat_map(Stop::strings)
    }

    /// Reads the options for a request whose conversation holds the output constraint, which may have come from an
    /// API-specific field.
    pub(crate) fn for_conversation(body: &Body<'_>, format: Option<&RequestedFormat>) -> Result<Self, ApiError> {
        let mut options = Self::from_body(body)?;
        options.format = None;
        options.spellings.retain(|(field, _)| *field != "response_format");
        options.spellings.extend(format.map(|format| ("response_format", format.param)));
        Ok(options)
    }

    /// Validates the options for an API that returns only one choice.
    pub(crate) fn validate_single(&self) -> Result<(), ApiError> {
        let outcome = require("n", self.n.is_none_or(|n| n == 1), "this API has one output for each request");
        outcome.map_err(|error| error.respelled(&self.spellings))
    }

    fn validate(&self) -> Result<(), ApiError> {
        self.validate_sampling()?;
        self.validate_reply()?;
        self.validate_lengths()?;
        self.lora_request.as_ref().map_or(Ok(()), LoraRequest::validate)?;
        self.validate_handoff()
    }

    fn validate_lengths(&self) -> Result<(), ApiError> {
        match (self.min_tokens, self.max_tokens) {
            (Some(min), Some(max)) if min > max => {
                Err(ApiError::invalid("min_tokens", format!("{min} is above max_tokens ({max})")))
            }
            _ => Ok(()),
        }
    }

    fn validate_sampling(&self) -> Result<(), ApiError> {
        require("n", self.n != Some(0), "must be at least 1")?;
        within("top_p", self.top_p, 0.0..=1.0)?;
        within("min_p", self.min_p, 0.0..=1.0)?;
        within("presence_penalty", self.presence_penalty, -2.0..=2.0)?;
        within("frequency_penalty", self.frequency_penalty, -2.0..=2.0)?;
        for (token, &bias) in self.logit_bias.iter().flatten() {
            within(&format!("logit_bias.{token}"), Some(bias), -100.0..=100.0)?;
        }
        require("temperature", self.temperature.is_none_or(|t| t.is_finite() && t >= 0.0), "must be 0 or more")?;
        require("top_k", self.top_k.is_none_or(|k| k >= -1), "must be positive, or 0 or -1 for no limit")?;
        require(
            "repetition_penalty",
            self.repetition_penalty.is_none_or(|p| p.is_finite() && p > 0.0),
            "must be above 0",
        )?;
        require("best_of", self.best_of.is_none_or(|best_of| best_of == self.n.unwrap_or(1)), "must equal n")
    }

    fn validate_reply(&self) -> Result<(), ApiError> {
        let stop_tokens = self.stop_token_ids.as_ref().map_or(0, Vec::len);
        require(
            "stop_token_ids",
            stop_tokens <= MAX_STOP_TOKENS,
            format_args!("there may be at most {MAX_STOP_TOKENS}"),
        )?;
        let is_text = self.modalities.iter().flatten().all(|kind| kind == "text");
        require("modalities", is_text, "only text can be generated")?;
        require("truncate_prompt_tokens", self.truncate_prompt_tokens != Some(0), "must be at least 1")?;
        require("stream_options", self.stream_options.is_none() || self.stream == Some(true), "needs `stream: true`")?;
        if let Some(salt) = &self.cache_salt {
            require("cache_salt", !salt.trim().is_empty(), "must not be blank")?;
            require(
                "cache_salt",
                salt.len() <= MAX_SALT_BYTES,
                format_args!("must be at most {MAX_SALT_BYTES} bytes"),
            )?;
        }
        within("priority", self.priority, 0.0..=1.0)
            .map_err(|error| ApiError { kind: ErrorKind::Unprocessable, ..error })
    }

    /// The half of a disaggregated request that this asks for, or `None` for a whole request.
    pub fn handoff(&self) -> Option<Handoff> {
        // A generation request with no ticket gets an empty one, which is then refused as unsigned.
        let half = |field, is_context: bool, state: &Option<String>, request_id| {
            Some(Handoff { field, ticket: (!is_context).then(|| state.clone().unwrap_or_default()), request_id })
        };
        match (&self.disaggregated_params, &self.kv_transfer_params) {
            (Some(DisaggregatedParams { request_type: Some(kind), encoded_opaque_state, disagg_request_id }), _)
                if *kind != RequestType::ContextAndGeneration =>
            {
                half(
                    HandoffField::Disaggregated,
                    *kind == RequestType::ContextOnly,
                    encoded_opaque_state,
                    *disagg_request_id,
                )
            }
            (_, Some(KvTransferParams { do_remote_decode, do_remote_prefill, encoded_opaque_state }))
                if [do_remote_decode, do_remote_prefill].contains(&&Some(true)) =>
            {
                half(HandoffField::KvTransfer, *do_remote_prefill != Some(true), encoded_opaque_state, None)
            }
            _ => None,
        }
    }

    /// Whether the request asks for the context (prefill) half, whose reply is only for the router.
    #[doc(hidden)]
    pub fn is_context_only(&self) -> bool {
        self.handoff().is_some_and(|handoff| handoff.ticket.is_none())
    }

    fn validate_handoff(&self) -> Result<(), ApiError> {
        let is_typed =
            |params: &DisaggregatedParams| params.request_type.is_some() || params.encoded_opaque_state.is_none();
        require_field("disaggregated_params.request_type", self.disaggregated_params.as_ref().is_none_or(is_typed))?;
        require(
            "stream",
            !(self.is_context_only() && self.stream == Some(true)),
            "a context worker's reply cannot be streamed",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seed_is_read_when_another_crate_flattens_the_options() {
        #[derive(Deserialize)]
        struct Request {
            #[serde(flatten)]
            options: GenerationOptions,
        }
        let seed = |json| serde_json::from_str::<Request>(json).unwrap().options.seed;
        assert_eq!(seed(r#"{"seed": -5}"#), Some(-5));
        assert_eq!(seed(r#"{"seed": "18446744073709551615"}"#), Some(u64::MAX.into()));
        assert_eq!(seed(r#"{"seed": null}"#), None);
        assert_eq!(seed("{}"), None);
    }
}
