//! `/v1/batches`, and the lines of its files.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::files::ExpiresAfter;
use super::metadata;
use crate::ApiError;
use crate::json::{Body, FromBody};
use crate::validate::require;

/// The routes that a batch can be for.
pub const ENDPOINTS: [&str; 4] = ["/v1/chat/completions", "/v1/completions", "/v1/responses", EMBEDDINGS];
/// The one among them that does not generate.
pub const EMBEDDINGS: &str = "/v1/embeddings";
/// The only `completion_window` that there is.
pub const COMPLETION_WINDOW: &str = "24h";
const MAX_CUSTOM_ID_BYTES: usize = 512;

/// A request to run a file of requests when there is room for them.
#[derive(Debug, Deserialize, ToSchema)]
pub struct CreateBatch {
    /// A file that was uploaded with the purpose `batch`.
    pub input_file_id: String,
    /// `/v1/chat/completions`, `/v1/completions`, `/v1/responses` or `/v1/embeddings`.
    pub endpoint: String,
    /// `24h`. The time that a batch really has is `store_config.batch_expiry_s`.
    pub completion_window: Option<String>,
    /// Kept with the batch.
    #[schema(value_type = Option<Object>)]
    pub metadata: Option<Map<String, Value>>,
    /// How long its files of results are kept.
    pub output_expires_after: Option<ExpiresAfter>,
}

impl FromBody for CreateBatch {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let request: Self = body.read()?;
        let is_known = ENDPOINTS.contains(&request.endpoint.as_str());
        require("endpoint", is_known, format_args!("must be one of {}", ENDPOINTS.join(", ")))?;
        let is_a_day = request.completion_window.as_ref().is_none_or(|window| window == COMPLETION_WINDOW);
        require("completion_window", is_a_day, format_args!("must be `{COMPLETION_WINDOW}`"))?;
        metadata::validate(request.metadata.as_ref())?;
        if let Some(expiry) = &request.output_expires_after {
            expiry.validate("output_expires_after")?;
        }
        Ok(request)
    }
}

/// One line of an input file.
#[derive(Debug, Deserialize)]
pub struct RequestLine {
    /// The client's id for the request, which is repeated in its result.
    pub custom_id: String,
    /// `POST`.
    pub method: Option<String>,
    /// The route.
    pub url: Option<String>,
    /// The request body. It is validated only when the item runs, and any error becomes its result.
    pub body: Box<RawValue>,
}

impl FromBody for RequestLine {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let line: Self = body.read()?;
        // PostgreSQL cannot store a NUL.
        let is_valid = (1..=MAX_CUSTOM_ID_BYTES).contains(&line.custom_id.len()) && !line.custom_id.contains('\0');
        require("custom_id", is_valid, format_args!("must have from 1 to {MAX_CUSTOM_ID_BYTES} bytes, and no NUL"))?;
        let is_post = line.method.as_ref().is_none_or(|method| method.eq_ignore_ascii_case("POST"));
        require("method", is_post, "must be `POST`")?;
        require("body", line.body.get().starts_with('{'), "must be an object")?;
        Ok(line)
    }
}

/// One line of an output file or an error file.
#[derive(Debug, Serialize)]
pub struct ResultLine<'a> {
    /// The line's id, which starts with `batch_req_`.
    pub id: String,
    /// The `custom_id` of the request.
    pub custom_id: &'a str,
    /// Null if the request was never run.
    pub response: Option<LineResponse<'a>>,
    /// Why the request was never run.
    pub error: Option<LineError>,
}

/// What a route answered.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct LineResponse<'a> {
    pub status_code: u16,
    pub request_id: String,
    #[serde(borrow)]
    pub body: &'a RawValue,
}

/// Why a request was never run.
#[derive(Debug, Serialize)]
pub struct LineError {
    /// `batch_cancelled` or `batch_expired`.
    pub code: &'static str,
    /// A human-readable description of the cause.
    pub message: &'static str,
}

/// A batch. Times are Unix seconds, and null until they have come.
#[derive(Debug, Serialize, ToSchema)]
#[allow(missing_docs)]
pub struct BatchObject {
    pub id: String,
    /// `batch`.
    pub object: &'static str,
    pub endpoint: String,
    /// The model of its first line.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    pub input_file_id: String,
    pub completion_window: &'static str,
    /// `failed`, `in_progress`, `finalizing`, `completed`, `expired`, `cancelling` or `cancelled`.
    pub status: &'static str,
    /// The faults of its input file, if it has `failed`.
    pub errors: Option<BatchErrors>,
    /// The results with the status 200, once it has ended, if there are any.
    pub output_file_id: Option<String>,
    /// The file of all other results, once the batch has ended, if there are any.
    pub error_file_id: Option<String>,
    pub created_at: i64,
    pub in_progress_at: Option<i64>,
    pub expires_at: i64,
    pub finalizing_at: Option<i64>,
    pub completed_at: Option<i64>,
    pub failed_at: Option<i64>,
    pub expired_at: Option<i64>,
    pub cancelling_at: Option<i64>,
    pub cancelled_at: Option<i64>,
    pub request_counts: BatchRequestCounts,
    /// Once it has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<BatchUsage>,
    #[schema(value_type = Option<Object>)]
    pub metadata: Option<Map<String, Value>>,
}

/// The faults of an input file.
#[derive(Debug, Serialize, ToSchema)]
pub struct BatchErrors {
    /// `list`.
    pub object: &'static str,
    /// The first of them.
    pub data: Vec<BatchError>,
}

/// A fault of an input file.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct BatchError {
    /// What kind of fault it is, such as `invalid_json_line` or `duplicate_custom_id`.
    pub code: String,
    /// The cause, for people.
    pub message: String,
    /// The field at fault.
    pub param: Option<String>,
    /// The number of the line, from 1.
    pub line: Option<usize>,
}

/// A batch's requests, by what has become of them.
#[derive(Debug, Serialize, ToSchema)]
#[allow(missing_docs)]
pub struct BatchRequestCounts {
    pub total: i64,
    pub completed: i64,
    /// With those that were cancelled or ran out of time.
    pub failed: i64,
}

/// Token counts. It can be read from the `usage` of any of the [`ENDPOINTS`].
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[allow(missing_docs)]
pub struct BatchUsage {
    #[serde(alias = "prompt_tokens")]
    pub input_tokens: u64,
    #[serde(alias = "prompt_tokens_details")]
    pub input_tokens_details: CachedTokens,
    #[serde(alias = "completion_tokens")]
    pub output_tokens: u64,
    #[serde(alias = "completion_tokens_details")]
    pub output_tokens_details: ReasoningTokens,
    pub total_tokens: u64,
}

/// More about the input.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct CachedTokens {
    /// Tokens that came from the KV cache.
    pub cached_tokens: u64,
}

/// More about the output.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct ReasoningTokens {
    /// Tokens that were reasoning.
    pub reasoning_tokens: u64,
}

impl std::ops::AddAssign for BatchUsage {
    fn add_assign(&mut self, other: Self) {
        self.input_tokens += other.input_tokens;
        self.input_tokens_details.cached_tokens += other.input_tokens_details.cached_tokens;
        self.output_tokens += other.output_tokens;
        self.output_tokens_details.reasoning_tokens += other.output_tokens_details.reasoning_tokens;
        self.total_tokens += other.total_tokens;
    }
}
