//! Triton's `/v2` routes.

mod generate;
mod metadata;

use std::sync::Arc;

use axum::Extension;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{Method, header};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use hilt_protocol::triton::GenerateRequest;
use hilt_protocol::{ApiError, ErrorKind};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::generate::Cancellations;
use self::metadata::VERSION;
use crate::http::{JsonRequest, TritonError, current_tenant};
use crate::state::AppState;

/// The name that Triton's TensorRT-LLM backend gives any model.
const DEFAULT_NAME: &str = "tensorrt_llm";

#[derive(OpenApi)]
#[openapi(paths(
    generate::generate,
    generate::generate_stream,
    metadata::model,
    metadata::config,
    metadata::model_ready
))]
struct ModelPaths;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::with_openapi(ModelPaths::openapi())
        .route("/v2/models/{*path}", any(dispatch))
        .layer(Extension(Arc::<Cancellations>::default()))
        .routes(routes!(metadata::server))
        .routes(routes!(metadata::live))
        .routes(routes!(metadata::ready))
}

/// A served name such as `org/model` has a slash in it, which a router's `{name}` would not match.
async fn dispatch(
    State(state): State<Arc<AppState>>,
    Extension(cancellations): Extension<Arc<Cancellations>>,
    method: Method,
    path: Result<Path<String>, PathRejection>,
    JsonRequest(request): JsonRequest<GenerateRequest>,
) -> Result<Response, TritonError> {
    let Path(path) = path.map_err(|rejection| ApiError::new(ErrorKind::Invalid, rejection.body_text()))?;
    let names = state.models.served_names(&current_tenant());
    let served: Vec<_> = names.iter().map(String::as_str).collect();
    let (name, action) = split(&path, &served)?;
    let model = served.contains(&name).then_some(name);
    let name = name.to_owned();
    match (action, method) {
        ("/generate", Method::POST) => {
            generate::generate(state.for_model(model).await?, &cancellations, name, request?).await
        }
        ("/generate_stream", Method::POST) => {
            generate::generate_stream(state.for_model(model).await?, &cancellations, name, request?).await
        }
        ("", Method::GET | Method::HEAD) => Ok(metadata::model(&name).into_response()),
        ("/config", Method::GET | Method::HEAD) => Ok(metadata::config(&name).into_response()),
        ("/ready", Method::GET | Method::HEAD) => Ok(metadata::model_ready(&state, model).into_response()),
        ("/generate" | "/generate_stream" | "" | "/config" | "/ready", method) => {
            let allowed = if action.starts_with("/generate") { "POST" } else { "GET,HEAD" };
            let error = ApiError::new(ErrorKind::MethodNotAllowed, format!("/v2/models/{path} does not take {method}"));
            Ok(([(header::ALLOW, allowed)], TritonError::from(error)).into_response())
        }
        _ => {
            let cause = format!("there is no route /v2/models/{path}; the model's only version is {VERSION}");
            Err(ApiError::new(ErrorKind::NotFound, cause).into())
        }
    }
}

/// Splits a path into the model's name and the rest of the path after the name and any version.
fn split<'a>(path: &'a str, served: &[&'a str]) -> Result<(&'a str, &'a str), ApiError> {
    let after =
        |text: &'a str, start: &str| text.strip_prefix(start).filter(|rest| rest.is_empty() || rest.starts_with('/'));
    let names = served.iter().copied().chain([DEFAULT_NAME]);
    // One name may be the start of another, as `org` is of `org/model`.
    let found = names.filter_map(|name| Some((name, after(path, name)?))).max_by_key(|(name, _)| name.len());
    let (name, rest) = found.ok_or_else(|| {
        let served = served.join("`, `");
        let cause =
            format!("/v2/models/{path} names an unknown model; this server has `{served}`, or `{DEFAULT_NAME}`");
        ApiError::new(ErrorKind::NotFound, cause)
    })?;
    Ok((name, after(rest, &format!("/versions/{VERSION}")).unwrap_or(rest)))
}
