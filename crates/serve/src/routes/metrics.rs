//! `GET /metrics` and `GET /prometheus/metrics`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::http::openai::OpenAiError;
use crate::models::Purpose;
use crate::state::AppState;
use crate::telemetry::{MetricsFormat, ScrapedModel, iterations, scrape};
use crate::tenants::Tenant;

const OPEN_METRICS: &str = "application/openmetrics-text";

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new().routes(routes!(metrics)).routes(routes!(prometheus_metrics))
}

/// Give Prometheus's series, or the latest steps of the first model that generates.
///
/// It gives the steps only under `enable_iter_perf_stats`, and unless `Accept` asks for text. Each is given once.
#[utoipa::path(get, path = "/metrics", tag = "Server", responses(
    (status = 200, description = "The metrics", content((String = "text/plain"), (Vec<Object> = "application/json"))),
))]
async fn metrics(State(state): State<Arc<AppState>>, headers: HeaderMap) -> Result<Response, OpenAiError> {
    if !state.settings.telemetry.enable_iter_perf_stats
        || accepts(&headers, "text/plain")
        || accepts(&headers, OPEN_METRICS)
    {
        return Ok(prometheus_metrics(State(state), headers).await);
    }
    let first_model =
        state.models.choose(None, Purpose::Tokens, &Tenant::unlimited()).ok().and_then(|entry| entry.pipeline());
    let steps = first_model.map(|pipeline| pipeline.take_iterations()).unwrap_or_default();
    Ok(state.pipeline.offload_briefly(move || Json(iterations::to_json(&steps)).into_response()).await?)
}

/// Give Prometheus's series.
#[utoipa::path(get, path = "/prometheus/metrics", tag = "Server", responses(
    (status = 200, description = "Prometheus's text, or OpenMetrics if `Accept` asks for it", body = String),
))]
async fn prometheus_metrics(State(state): State<Arc<AppState>>, headers: HeaderMap) -> Response {
    let format = if accepts(&headers, OPEN_METRICS) { MetricsFormat::OpenMetrics } else { MetricsFormat::Prometheus };
    let entries = state.models.entries();
    let mut models = Vec::new();
    for entry in &entries {
        let telemetry = entry.pipeline().map(|pipeline| pipeline.telemetry);
        models.push(ScrapedModel { name: &entry.name, telemetry, has_failed: entry.failure().is_some() });
    }
    let (content_type, body) = scrape(&models, format);
    ([(header::CONTENT_TYPE, content_type)], body).into_response()
}

/// Whether the `Accept` header lists a media type that starts with `start`.
fn accepts(headers: &HeaderMap, start: &str) -> bool {
    let mut types = headers.get_all(header::ACCEPT).iter().flat_map(|value| value.to_str().unwrap_or("").split(','));
    types.any(|kind| kind.trim().to_ascii_lowercase().starts_with(start))
}
