//! `GET /v1/usage`, and `GET /admin/usage` for the operator.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use chrono::{Datelike, Days, NaiveDate, Utc};
use hilt_protocol::ApiError;
use hilt_protocol::openai::ErrorBody;
use hilt_protocol::usage::UsageReport;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::http::openai::OpenAiError;
use crate::http::{self, current_tenant};
use crate::state::AppState;

const DEFAULT_DAYS: u64 = 30;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new().routes(routes!(get_usage)).routes(routes!(get_usage_of_all))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct UsageQuery {
    /// The first day, in UTC, as `2027-01-31`. Default 29 days before the last.
    start_date: Option<String>,
    /// The last day. Default today.
    end_date: Option<String>,
}

/// Give the tokens that the caller's tenant has used, by day and model.
#[utoipa::path(get, path = "/v1/usage", tag = "Server", params(UsageQuery), responses(
    (status = 200, description = "The usage, on all the replicas that share the store", body = UsageReport),
    (status = "default", description = "The request is at fault, or the store failed", body = ErrorBody),
))]
async fn get_usage(State(state): State<Arc<AppState>>, uri: Uri) -> Result<Json<UsageReport>, OpenAiError> {
    Ok(Json(report(&state, Some(current_tenant().name()), http::query(&uri)?).await?))
}

/// Give the tokens that every tenant has used, by day and model. It needs the admin key.
#[utoipa::path(get, path = "/admin/usage", tag = "Server", params(UsageQuery), responses(
    (status = 200, description = "The usage, on all the replicas that share the store", body = UsageReport),
    (status = "default", description = "The request is at fault, or the store failed", body = ErrorBody),
))]
async fn get_usage_of_all(State(state): State<Arc<AppState>>, uri: Uri) -> Result<Json<UsageReport>, OpenAiError> {
    Ok(Json(report(&state, None, http::query(&uri)?).await?))
}

async fn report(state: &AppState, tenant: Option<&str>, query: UsageQuery) -> Result<UsageReport, ApiError> {
    let end = parse_day("end_date", query.end_date)?.unwrap_or_else(|| Utc::now().date_naive());
    let start = parse_day("start_date", query.start_date)?.unwrap_or(end - Days::new(DEFAULT_DAYS - 1));
    if start > end {
        return Err(ApiError::invalid("start_date", format!("must not be after the last day, {end}")));
    }
    state.store.check().await?;
    // Flush first, so that the report includes this server's latest requests. Only warn on failure, since a full store
    // can still be read.
    if let Err(error) = state.store.save_usage(&state.models.sinks().ledger).await {
        tracing::warn!("the latest usage is not in the store yet: {error}");
    }
    let data = state.store.usage(tenant, [start, end]).await?;
    Ok(UsageReport { object: "list", start_date: start.to_string(), end_date: end.to_string(), data })
}

/// Days are compared as text in the store, so a year must have four digits.
fn parse_day(param: &str, given: Option<String>) -> Result<Option<NaiveDate>, ApiError> {
    let parse = |text: String| text.parse::<NaiveDate>().ok().filter(|day| (1970..=9999).contains(&day.year()));
    given
        .map(|text| parse(text).ok_or_else(|| ApiError::invalid(param, "must be a day such as 2027-01-31")))
        .transpose()
}
