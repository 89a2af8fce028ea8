//! `GET /health` and `GET /health_generate`.
//!
//! Each reports on the model that `?model=` names, or else on the whole server. The server is healthy as long as any
//! model is, so that one failed model does not cause the others to be restarted.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, WeakShared, join_all};
use hilt_executor::{Class, Request, Task};
use hilt_protocol::ApiError;
use hilt_protocol::conversation::{Conversation, Message, Role};
use hilt_protocol::pooling::PoolingOptions;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::http::query;
use crate::lifecycle::Phase;
use crate::models::Entry;
use crate::pipeline::{Job, Pair, Pipeline, PoolingJob, Prompt, Source};
use crate::state::AppState;

type Probe = BoxFuture<'static, Result<(), String>>;
/// The running probe for each model. Only its callers hold strong references, so it is aborted when the last one
/// disconnects.
type RunningProbes = Mutex<HashMap<String, WeakShared<Probe>>>;
type Answer = (StatusCode, String);

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new()
        .routes(routes!(health))
        .routes(routes!(health_generate))
        .layer(Extension(Arc::<RunningProbes>::default()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct HealthQuery {
    /// A served name. Default: all models.
    model: Option<String>,
}

/// The models that a request asks about.
fn models_in(state: &AppState, uri: &Uri) -> Result<Vec<Arc<Entry>>, Answer> {
    let named = query(uri).and_then(|HealthQuery { model }| model.map(|name| state.models.find(&name)).transpose());
    let named = named.map_err(|error| (StatusCode::NOT_FOUND, error.message))?;
    Ok(named.map_or_else(|| state.models.entries(), |entry| vec![entry]))
}

/// Returns the first failure as an error if every model has failed. Otherwise returns one line for each failed model.
fn judge(models: &[Arc<Entry>], failures: Vec<Option<String>>) -> Result<Vec<String>, String> {
    if let Some(cause) = failures.first().and_then(Clone::clone).filter(|_| failures.iter().all(Option::is_some)) {
        return Err(cause);
    }
    let describe = |(model, failure): (&Arc<Entry>, Option<String>)| {
        Some(format!("Degraded: the model {} has failed: {}", model.name, failure?))
    };
    Ok(models.iter().zip(failures).filter_map(describe).collect())
}

/// Say whether to send work here, without giving the engine any.
#[utoipa::path(get, path = "/health", tag = "Health", params(HealthQuery), responses(
    (status = 200, description = "It is ready. The body names any model that has failed"),
    (status = 404, description = "There is no model of that name", body = String),
    (status = 503, description = "It is loading or shutting down, or its engine has died or hung", body = String),
))]
async fn health(State(state): State<Arc<AppState>>, uri: Uri) -> Result<Answer, Answer> {
    let models = models_in(&state, &uri)?;
    let mut lines = judge(&models, models.iter().map(|model| model.failure()).collect())
        .map_err(|cause| (StatusCode::SERVICE_UNAVAILABLE, format!("The engine has stopped: {cause}")))?;
    if state.lifecycle.phase() > Phase::Serving {
        return Err((StatusCode::SERVICE_UNAVAILABLE, "Shutting down".into()));
    }
    let fallback = models.iter().find_map(|model| model.pipeline()?.status().fallback);
    lines.extend(fallback.map(|fallback| format!("Degraded: {fallback}")));
    Ok((StatusCode::OK, lines.join("\n")))
}

/// Generate one token, the way that chat does, or embed or score one word.
///
/// A model that is not loaded is left so.
#[utoipa::path(get, path = "/health_generate", tag = "Health", params(HealthQuery), responses(
    (status = 200, description = "It did. The body names any model that did not", body = String),
    (status = 404, description = "There is no model of that name", body = String),
    (status = 500, description = "It failed, or ran out of time", body = String),
))]
async fn health_generate(
    State(state): State<Arc<AppState>>,
    Extension(running): Extension<Arc<RunningProbes>>,
    uri: Uri,
) -> Result<Answer, Answer> {
    let models = models_in(&state, &uri)?;
    let outcomes =
        join_all(models.iter().map(|model| join_probe(&running, model, state.settings.health.probe_timeout))).await;
    let mut lines = judge(&models, outcomes.into_iter().map(Result::err).collect())
        .map_err(|cause| (StatusCode::INTERNAL_SERVER_ERROR, format!("Generation health check failed: {cause}")))?;
    lines.insert(0, "Generation health check OK".into());
    Ok((StatusCode::OK, lines.join("\n")))
}

/// Joins the model's running probe, or starts a new one.
fn join_probe(running: &RunningProbes, model: &Arc<Entry>, timeout: Duration) -> Shared<Probe> {
    let mut running = running.lock().unwrap_or_else(PoisonError::into_inner);
    // Discard finished probes, even if a caller has yet to read the result: it does not reflect the model's current
    // health.
    running.retain(|_, probe| probe.upgrade().is_some_and(|probe| probe.peek().is_none()));
    let under_way = running.get(&model.name).and_then(WeakShared::upgrade);
    let shared = under_way.unwrap_or_else(|| probe(Arc::clone(model), timeout).boxed().shared());
    running.extend(shared.downgrade().map(|probe| (model.name.clone(), probe)));
    shared
}

/// Runs one probe. It takes no lease, so it does not keep an on-demand model from being unloaded.
async fn probe(model: Arc<Entry>, timeout: Duration) -> Result<(), String> {
    let Some(pipeline) = model.pipeline() else { return Ok(()) };
    let work = async {
        if model.task == Task::Generate { generate(&pipeline).await } else { pool(&pipeline, model.task).await }
    };
    match tokio::time::timeout(timeout, work).await {
        Ok(Err(_)) if model.pipeline().is_none() => Ok(()),
        Ok(outcome) => outcome.map_err(|error| error.message),
        Err(_) => Err(format!("no token after {} seconds", timeout.as_secs_f64())),
    }
}

async fn generate(pipeline: &Pipeline) -> Result<(), ApiError> {
    let mut job = Job::new(vec![match pipeline.can_chat() {
        true => Prompt::Chat {
            conversation: Conversation::new(vec![Message::new(Role::User, "hi")]),
            add_special_tokens: false,
        },
        false => Prompt::Text { text: "hi".into(), add_special_tokens: true },
    }]);
    job.max_tokens = Some(1);
    job.sampling.temperature = 0.0;
    job.class = Class::Probe;
    // Truncate the prompt, since a template's default system prompt could exceed the space reserved for probes.
    job.truncate_prompt = Some(pipeline.limits().max_seq_len.min(Request::PROBE_TOKENS).saturating_sub(1));
    pipeline.submit(job).await?.collect().await.map(drop)
}

async fn pool(pipeline: &Pipeline, task: Task) -> Result<(), ApiError> {
    let source = match task {
        Task::Rerank => Source::Pair(Pair { query: "hi".into(), document: "hi".into() }),
        _ => Source::Text { prompt: "".into(), text: "hi".into(), add_special_tokens: true },
    };
    let job = PoolingJob {
        class: Class::Probe,
        kept_tokens: Some(usize::MAX),
        ..PoolingJob::new("input", &PoolingOptions::default())
    };
    pipeline.embed(vec![source], job).await.map(drop)
}
