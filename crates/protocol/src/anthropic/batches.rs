//! `/v1/messages/batches`.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::ApiError;
use crate::json::{Body, FromBody};
use crate::validate::require;

const MAX_ITEMS: usize = 100_000;
const MAX_CUSTOM_ID: usize = 64;

/// A request to run messages when there is room for them.
#[derive(Debug, Deserialize, ToSchema)]
pub struct BatchRequest {
    /// From 1 to 100,000.
    pub requests: Vec<BatchItem>,
}

/// One message of a batch.
#[derive(Debug, Deserialize, ToSchema)]
pub struct BatchItem {
    /// Names its result: 1 to 64 letters, digits, `_` and `-`, and unlike the others.
    pub custom_id: String,
    /// A request to `/v1/messages`. It is checked when its turn comes, and a fault in it is its result.
    #[schema(value_type = Object)]
    pub params: Box<RawValue>,
}

impl FromBody for BatchRequest {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let request = body.read::<Self>()?;
        let mut ids = HashSet::new();
        let count = request.requests.len();
        require(
            "requests",
            (1..=MAX_ITEMS).contains(&count),
            format_args!("there must be 1 to {MAX_ITEMS}, not {count}"),
        )?;
        for (index, BatchItem { custom_id, params }) in request.requests.iter().enumerate() {
            let param = format!("requests[{index}].custom_id");
            let is_valid = crate::is_id(custom_id) && custom_id.len() <= MAX_CUSTOM_ID;
            require(&param, is_valid, format_args!("must be 1 to {MAX_CUSTOM_ID} letters, digits, `_` and `-`"))?;
            require(&param, ids.insert(custom_id), format_args!("`{custom_id}` is there twice"))?;
            require(&format!("requests[{index}].params"), params.get().starts_with('{'), "must be an object")?;
        }
        Ok(request)
    }
}

/// A batch. Times are RFC 3339, in UTC.
#[derive(Debug, Serialize, ToSchema)]
#[allow(missing_docs)]
pub struct MessageBatch {
    pub id: String,
    /// `message_batch`.
    pub r#type: &'static str,
    /// `in_progress`, `canceling` or `ended`.
    pub processing_status: &'static str,
    pub request_counts: RequestCounts,
    pub created_at: String,
    /// What has not run by then is `expired`.
    pub expires_at: String,
    pub ended_at: Option<String>,
    pub cancel_initiated_at: Option<String>,
    /// Null: an old batch is deleted whole.
    pub archived_at: Option<String>,
    /// Once it has ended. It is relative, so that it holds behind any proxy.
    pub results_url: Option<String>,
}

/// A batch's items, by what has become of them. They always add up to its size.
#[derive(Clone, Copy, Debug, Serialize, ToSchema)]
#[allow(missing_docs)]
pub struct RequestCounts {
    pub processing: i64,
    pub succeeded: i64,
    pub errored: i64,
    pub canceled: i64,
    pub expired: i64,
}

/// A page of batches, newest first.
#[derive(Debug, Serialize, ToSchema)]
#[allow(missing_docs)]
pub struct BatchList {
    pub data: Vec<MessageBatch>,
    pub has_more: bool,
    pub first_id: Option<String>,
    pub last_id: Option<String>,
}
