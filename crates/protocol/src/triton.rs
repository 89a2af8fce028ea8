//! Triton's generate extension, as its TensorRT-LLM backend speaks it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::ApiError;
use crate::fields::{Api, refuse_unread};
use crate::json::{Body, FromBody};
use crate::openai::GenerationOptions;
use crate::validate::{agree, require, require_field};

const PREFIX: &str = "sampling_param_";
/// Inputs whose value is a list. Any other may come as a tensor of one element.
const LISTS: &[&str] = &[
    "stop",
    "stop_token_ids",
    "allowed_token_ids",
    "guided_choice",
    "modalities",
    "bad_token_ids",
    "logprob_token_ids",
];
/// Every event of a stream repeats the id.
const MAX_ID_BYTES: usize = 1024;
const MAX_SAMPLING_PARAMETERS_BYTES: usize = 1 << 20;

/// A request to continue a text, or to cancel one that is running.
///
/// Inputs may also be inside `parameters` or `sampling_parameters`, and any may have the prefix `sampling_param_`.
#[derive(Debug, Deserialize, ToSchema)]
pub struct GenerateRequest {
    /// The inputs of this API alone.
    #[serde(flatten)]
    pub fields: GenerateFields,
    /// The inputs shared with OpenAI's routes. `max_tokens` defaults to 32.
    #[serde(flatten)]
    pub options: GenerationOptions,
    /// Set by `"stop": true`, which cancels the running requests with the same `id`.
    #[serde(skip)]
    pub cancels: bool,
}

/// The inputs that only Triton has.
#[derive(Debug, Deserialize, ToSchema)]
pub struct GenerateFields {
    /// Given back in each response.
    pub id: Option<String>,
    /// The prompt. Required, except to cancel.
    pub text_input: Option<String>,
    /// On `generate_stream`, false gives a single event. On `generate`, true is an error.
    pub streaming: Option<bool>,
    /// Unless true, `text_output` starts with the prompt.
    pub exclude_input_from_output: Option<bool>,
    /// Whether the last response has the twelve metrics.
    pub return_perf_metrics: Option<bool>,
    /// Whether responses have `finish_reason`.
    pub return_finish_reason: Option<bool>,
    /// Whether responses have `stop_reason`.
    pub return_stop_reason: Option<bool>,
    /// Whether responses have `cumulative_logprob`.
    pub return_cumulative_logprob: Option<bool>,
    /// Whether responses have `num_input_tokens`.
    pub return_num_input_tokens: Option<bool>,
    /// Whether responses have `num_output_tokens`.
    pub return_num_output_tokens: Option<bool>,
    /// Whether to add the tokenizer's BOS. Default true.
    pub add_special_tokens: Option<bool>,
    /// False is greedy, and true samples. By default it samples if the request or the model has a sampling setting.
    pub do_sample: Option<bool>,
}

impl FromBody for GenerateRequest {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let mut given: Map<String, Value> = body.read()?;
        match given.remove("parameters") {
            Some(Value::Object(parameters)) => {
                given.extend(parameters.into_iter().filter(|(_, value)| !value.is_null()))
            }
            None | Some(Value::Null) => {}
            Some(_) => return Err(ApiError::invalid("parameters", "must be an object")),
        }
        if let Some(parameters) = given.remove("sampling_parameters") {
            given.extend(sampling_parameters(parameters)?.into_iter().filter(|(_, value)| !value.is_null()));
        }
        let cancel = given.get("stop").and_then(|stop| stop.as_bool().or(stop[0].as_bool()));
        if cancel.is_some() {
            given.remove("stop");
        }
        // A name with the prefix beats the same without it.
        let (prefixed, bare): (Vec<_>, Vec<_>) =
            given.into_iter().filter(|(_, value)| !value.is_null()).partition(|(name, _)| name.starts_with(PREFIX));
        let inputs = bare.into_iter().chain(prefixed).map(|(name, value)| {
            let name = name.strip_prefix(PREFIX).unwrap_or(&name).to_owned();
            match value {
                Value::Array(mut one) if one.len() == 1 && !LISTS.contains(&name.as_str()) => (name, one.remove(0)),
                value => (name, value),
            }
        });
        let bytes = Value::Object(inputs.collect()).to_string();
        let body = Body::new(bytes.as_bytes())?;
        let mut fields: GenerateFields = body.read()?;
        require_field("text_input", fields.text_input.is_some() || cancel == Some(true))?;
        refuse_unread(&body, Api::Triton)?;
        let options = GenerationOptions::from_body(&body)?;
        options.validate_single()?;

        let id_bytes = fields.id.as_ref().map_or(0, String::len);
        require("id", id_bytes <= MAX_ID_BYTES, format_args!("must be at most {MAX_ID_BYTES} bytes"))?;
        // These two are the names of Triton's ensemble model and of its vLLM backend.
        fields.streaming = fields.streaming.or(options.stream);
        let excludes_input = body.field("exclude_input_in_output")?;
        agree(&mut fields.exclude_input_from_output, excludes_input, "exclude_input_in_output")?;
        Ok(Self { fields, options, cancels: cancel == Some(true) })
    }
}

/// Triton's vLLM backend takes its settings as one JSON object inside a string.
fn sampling_parameters(given: Value) -> Result<Map<String, Value>, ApiError> {
    const PARAM: &str = "sampling_parameters";
    match given {
        Value::Null => Ok(Map::new()),
        Value::Object(parameters) => Ok(parameters),
        Value::String(text) => {
            let rule = format_args!("must be at most {} MiB", MAX_SAMPLING_PARAMETERS_BYTES >> 20);
            require(PARAM, text.len() <= MAX_SAMPLING_PARAMETERS_BYTES, rule)?;
            let parameters = Body::new(text.as_bytes()).and_then(|body| body.read());
            parameters.map_err(|_| ApiError::invalid(PARAM, "the string must hold a JSON object"))
        }
        _ => Err(ApiError::invalid(PARAM, "must be an object, or a string that holds one")),
    }
}

/// The reply, or an event of a streamed one. As in Triton, every output is a string, and one with no value is `None`.
#[derive(Debug, Serialize, ToSchema)]
pub struct GenerateResponse<'a> {
    /// The request's, if it had one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<&'a str>,
    /// The name in the path.
    pub model_name: &'a str,
    /// `1`.
    pub model_version: &'a str,
    /// The whole text so far.
    pub text_output: &'a str,
    /// `stop`, `length` or `cancelled`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finish_reason: Option<String>,
    /// The stop string or token that ended it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_reason: Option<String>,
    /// The sum of the generated tokens' log-probabilities.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cumulative_logprob: Option<String>,
    /// The tokens of the prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub num_input_tokens: Option<String>,
    /// The tokens generated so far.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub num_output_tokens: Option<String>,
    /// Only in the last response.
    #[serde(flatten)]
    #[schema(value_type = PerfOutputs)]
    pub metrics: Option<PerfOutputs>,
}

/// A request's measurements. Times are nanoseconds on the system's monotonic clock.
#[derive(Debug, Default, Serialize, ToSchema)]
#[allow(missing_docs)]
// `serde(default)` makes every field optional in the OpenAPI schema.
#[serde(default)]
pub struct PerfOutputs {
    pub kv_cache_reused_block: String,
    pub kv_cache_missed_block: String,
    pub kv_cache_hit_rate: String,
    pub kv_cache_alloc_new_blocks: String,
    pub kv_cache_alloc_total_blocks: String,
    pub arrival_time_ns: String,
    pub first_scheduled_time_ns: String,
    pub first_token_time_ns: String,
    pub last_token_time_ns: String,
    pub acceptance_rate: String,
    pub total_accepted_draft_tokens: String,
    pub total_draft_tokens: String,
}

/// An error reply, or a failing stream's last event.
#[derive(Debug, Serialize, ToSchema)]
pub struct TritonErrorBody {
    /// The cause.
    pub error: String,
}

impl From<ApiError> for TritonErrorBody {
    fn from(error: ApiError) -> Self {
        Self { error: error.message }
    }
}
