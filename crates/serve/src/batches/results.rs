//! How an item's result is stored, and how that becomes a line of one of OpenAI's files.
//!
//! A stored result is a JSON object whose `type` is the item's outcome. For a Message Batch it is the `result` that the client is given.

use hilt_protocol::ApiError;
use hilt_protocol::openai::batches::{BatchUsage, LineError, LineResponse, ResultLine};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::dispatch::Answer;
use crate::store::{ItemOutcome, new_id};

/// The expected average size of a generated token. Few replies reach their `max_tokens`, and results that exceed the
/// estimate are still stored.
pub(crate) const BYTES_PER_TOKEN: usize = 4;

/// An item that was never run has only its `type`.
#[derive(Default, Serialize, Deserialize)]
struct StoredResult<'a> {
    /// The message, for a Message Batch item that succeeded.
    #[serde(skip_serializing_if = "Option::is_none", skip_deserializing)]
    message: Option<&'a RawValue>,
    /// The error, for a Message Batch item that failed.
    #[serde(skip_serializing_if = "Option::is_none", skip_deserializing)]
    error: Option<&'a RawValue>,
    /// The response, for an item of an OpenAI batch.
    #[serde(skip_serializing_if = "Option::is_none", borrow)]
    response: Option<LineResponse<'a>>,
    r#type: &'a str,
}

/// A line of an output file or an error file, with its line break.
pub(super) struct Line {
    pub(super) text: String,
    /// Set if its request succeeded.
    pub(super) usage: Option<BatchUsage>,
}

#[derive(Default, Deserialize)]
struct WithUsage {
    usage: Option<BatchUsage>,
}

/// The stored result of an item that has been answered.
pub(super) fn answered(answer: &Answer, is_of_message_batch: bool) -> (ItemOutcome, String) {
    let outcome = if answer.error.is_none() { ItemOutcome::Succeeded } else { ItemOutcome::Errored };
    let mut result = StoredResult { r#type: outcome.name(), ..StoredResult::default() };
    match outcome {
        _ if !is_of_message_batch => result.response = Some(response(answer)),
        ItemOutcome::Succeeded => result.message = Some(&answer.body),
        _ => result.error = Some(&answer.body),
    }
    (outcome, to_json(&result))
}

/// The stored result of an item that was canceled or expired.
pub(super) fn unanswered(outcome: ItemOutcome) -> (ItemOutcome, String) {
    (outcome, to_json(&StoredResult { r#type: outcome.name(), ..StoredResult::default() }))
}

/// The line for an answer that is not stored.
pub(crate) fn answer_line(custom_id: &str, answer: &Answer) -> String {
    line_text(custom_id, Some(response(answer)), None)
}

/// The line for a stored result.
pub(super) fn stored_line(custom_id: &str, result: &str) -> Result<Line, ApiError> {
    let StoredResult { response, r#type, .. } = serde_json::from_str(result)
        .map_err(|cause| ApiError::internal(format!("a stored result is damaged: {cause}")))?;
    let succeeded = response.as_ref().filter(|_| r#type == ItemOutcome::Succeeded.name());
    let usage = succeeded.map(|response| {
        let WithUsage { usage } = serde_json::from_str(response.body.get()).unwrap_or_default();
        usage.unwrap_or_default()
    });
    let error = response.is_none().then(|| match r#type == ItemOutcome::Canceled.name() {
        true => LineError { code: "batch_cancelled", message: "the batch was cancelled before this request had run" },
        false => LineError { code: "batch_expired", message: "the batch ran out of time before this request had run" },
    });
    Ok(Line { text: line_text(custom_id, response, error), usage })
}

fn response(answer: &Answer) -> LineResponse<'_> {
    LineResponse { status_code: answer.status, request_id: new_id("req"), body: &answer.body }
}

fn line_text(custom_id: &str, response: Option<LineResponse<'_>>, error: Option<LineError>) -> String {
    to_json(&ResultLine { id: new_id("batch_req"), custom_id, response, error }) + "\n"
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("wire types are plain data")
}
