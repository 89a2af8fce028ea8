//! The HTTP side of telemetry: reads a request's trace context, counts refusals, and returns timings on request.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::{StreamExt, future, stream};

use crate::http::is_event_stream;
use crate::state::AppState;
use crate::telemetry::Caller;

pub(super) async fn observe(State(state): State<Arc<AppState>>, request: Request, next: Next) -> Response {
    let is_post = request.method() == Method::POST;
    let wants_timings = request.headers().get("x-trtllm-return-metrics").is_some_and(|value| value == "1");
    let caller = Caller::current();
    let sinks = state.models.sinks();
    sinks.read_trace_parent(&caller, request.headers());
    let mut response = next.run(request).await;

    // A job counts its own failure, which may come after a stream's 200. This counts requests that failed without a
    // job, for the model that they picked, or else for the first.
    let status = response.status().as_u16();
    if is_post && status >= 400 && !caller.has_failed() {
        let of_first_model = || state.models.pipelines().into_iter().next().map(|pipeline| pipeline.telemetry);
        if let Some(telemetry) = caller.telemetry().or_else(of_first_model) {
            telemetry.count_error(&caller, status);
        }
    }
    if !(wants_timings && sinks.returns_timings) {
        return response;
    }
    if !is_event_stream(&response) {
        response.headers_mut().extend(caller.timing_headers());
        return response;
    }
    // A stream's timings are known only at its end, so they follow it as one more event.
    let event = stream::once(async move { caller.timing_event() }).filter_map(future::ready);
    let event = event.map(|event| Ok(event.into()));
    response.map(|body| Body::from_stream(body.into_data_stream().chain(event)))
}
