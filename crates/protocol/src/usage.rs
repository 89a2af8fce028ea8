//! `/v1/usage`.

use serde::Serialize;
use utoipa::ToSchema;

/// The tokens that have been used.
#[derive(Debug, Serialize, ToSchema)]
pub struct UsageReport {
    /// `list`.
    pub object: &'static str,
    /// The first day that was asked for.
    pub start_date: String,
    /// The last.
    pub end_date: String,
    /// In order of tenant, day and model. A day with no use has no entry.
    pub data: Vec<DailyUsage>,
}

/// What one tenant used of one model on one day.
#[derive(Debug, Serialize, ToSchema)]
pub struct DailyUsage {
    /// The tenant's name.
    pub tenant: String,
    /// The day on which the requests ended, in UTC, as `2027-01-31`.
    pub date: String,
    /// The served name. An adapter counts as its base model.
    pub model: String,
    /// Requests, and items of batches, that the engine began.
    pub requests: i64,
    /// Tokens in their prompts.
    pub input_tokens: i64,
    /// Of those, how many came from the cache.
    pub cached_tokens: i64,
    /// Tokens generated.
    pub output_tokens: i64,
    /// Of those, how many were reasoning.
    pub reasoning_tokens: i64,
}
