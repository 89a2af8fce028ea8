//! Ties a job to the HTTP request that made it, so that headers work on every route without its help.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::{StreamExt, future, stream};
use hilt_protocol::ApiError;
use hilt_protocol::openai::handoff::Offer;
use opentelemetry::trace::SpanContext;
use tokio::sync::OwnedSemaphorePermit;

use super::report::{Outcome, Report};
use super::{Telemetry, timing_headers, traces};
use crate::door::Connection;
use crate::http::is_event_stream;
use crate::pipeline::Usage;

tokio::task_local! {
    static CURRENT: Caller;
}

/// Who a job is for: when they called, the trace that they are in, and where its report is left for them.
#[derive(Clone)]
pub struct Caller(Arc<Call>);

struct Call {
    arrival: Instant,
    /// Unset, unless spans are sent.
    trace_parent: OnceLock<SpanContext>,
    /// The address that they reached this server at.
    local_address: Option<SocketAddr>,
    /// Its share of the memory for bodies.
    room: Mutex<Option<OwnedSemaphorePermit>>,
    offer: OnceLock<Offer>,
    /// That of the call's first job to end.
    report: OnceLock<Arc<Report>>,
}

/// What the log says of a job.
pub(crate) struct Summary<'a> {
    pub(crate) usage: Usage,
    /// From the request's arrival.
    pub(crate) first_token: Option<Duration>,
    pub(crate) finish: &'static str,
    pub(crate) error: Option<&'a ApiError>,
}

impl Caller {
    /// The HTTP request that this task is answering. On any other task, a caller with no trace.
    pub fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_else(|_| Self::new(None))
    }

    pub(crate) fn of(request: &Request) -> Self {
        Self::new(Connection::of(request).map(|connection| connection.local))
    }

    fn new(local_address: Option<SocketAddr>) -> Self {
        Self(Arc::new(Call {
            arrival: Instant::now(),
            trace_parent: OnceLock::new(),
            local_address,
            room: Mutex::default(),
            offer: OnceLock::new(),
            report: OnceLock::new(),
        }))
    }

    /// Runs `handler` with this as the current caller.
    pub(crate) async fn answer(self, handler: impl Future<Output = Response>) -> Response {
        CURRENT.scope(self, handler).await
    }

    pub(crate) fn hold(&self, more: OwnedSemaphorePermit) {
        match &mut *self.0.room.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(room) => room.merge(more),
            none => *none = Some(more),
        }
    }

    /// Once its job has ended.
    pub(crate) fn summary(&self) -> Option<Summary<'_>> {
        let report = self.0.report.get()?;
        let (finish, error) = match &report.outcome {
            Outcome::Complete => (report.finish_reasons[0], None),
            Outcome::Cancelled => ("cancelled", None),
            Outcome::Failed(error) => ("error", Some(error)),
        };
        let first_token = report.server_first_token.map(|time| time - report.server_arrival);
        Some(Summary { usage: report.usage, first_token, finish, error })
    }

    pub(crate) fn local_address(&self) -> Option<SocketAddr> {
        self.0.local_address
    }

    /// Leaves what a context worker adds to its reply.
    pub(crate) fn leave_offer(&self, offer: Offer) {
        let _ = self.0.offer.set(offer);
    }

    pub(crate) fn offer(&self) -> Option<&Offer> {
        self.0.offer.get()
    }

    pub(super) fn arrival(&self) -> Instant {
        self.0.arrival
    }

    pub(super) fn trace_parent(&self) -> &SpanContext {
        self.0.trace_parent.get_or_init(|| SpanContext::NONE)
    }

    pub(super) fn leave(&self, report: Arc<Report>) {
        let _ = self.0.report.set(report);
    }

    fn completed(&self) -> Option<&Report> {
        self.0.report.get().map(Arc::as_ref).filter(|report| report.outcome == Outcome::Complete)
    }

    fn has_failed(&self) -> bool {
        self.0.report.get().is_some_and(|report| matches!(report.outcome, Outcome::Failed(_)))
    }
}

impl std::fmt::Debug for Caller {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Caller")
    }
}

/// The middleware around every route.
pub(crate) async fn observe(State(telemetry): State<Arc<Telemetry>>, request: Request, next: Next) -> Response {
    let is_post = request.method() == Method::POST;
    let opts_in = request.headers().get("x-trtllm-return-metrics").is_some_and(|value| value == "1");
    let caller = Caller::current();
    if telemetry.traces.as_ref().is_some_and(|traces| !traces.ignores_parents) {
        caller.0.trace_parent.get_or_init(|| traces::parent(request.headers()));
    }
    let mut response = next.run(request).await;

    // A job counts its own failure, which may come after a stream's 200. This counts the requests that made none.
    if is_post && response.status().as_u16() >= 400 && !caller.has_failed() {
        telemetry.prometheus.count_error(response.status().as_u16());
    }
    if !(opts_in && telemetry.returns_timings) {
        return response;
    }
    if !is_event_stream(&response) {
        response.headers_mut().extend(caller.completed().into_iter().flat_map(timing_headers::headers));
        return response;
    }
    let event = stream::once(async move { caller.completed().map(|report| Ok(timing_headers::event(report).into())) });
    response.map(|body| Body::from_stream(body.into_data_stream().chain(event.filter_map(future::ready))))
}
