//! Ties a job to the HTTP request that made it, so that headers work on every route without its help.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use hilt_protocol::ApiError;
use hilt_protocol::openai::handoff::Offer;
use opentelemetry::trace::SpanContext;
use tokio::sync::OwnedSemaphorePermit;

use super::report::{Outcome, Report};
use super::usage::Usage;
use super::{Telemetry, timing_headers};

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
    /// The request's share of `max_buffered_mib`.
    memory: Mutex<Option<OwnedSemaphorePermit>>,
    offer: OnceLock<Offer>,
    /// That of the model which the request picked.
    telemetry: OnceLock<Arc<Telemetry>>,
    /// The report of the request's first job to end.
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

    /// `local_address` is the address that the request reached this server at.
    pub(crate) fn new(local_address: Option<SocketAddr>) -> Self {
        Self(Arc::new(Call {
            arrival: Instant::now(),
            trace_parent: OnceLock::new(),
            local_address,
            memory: Mutex::default(),
            offer: OnceLock::new(),
            telemetry: OnceLock::new(),
            report: OnceLock::new(),
        }))
    }

    /// Runs `handler` with this as the current caller.
    pub(crate) async fn scope<T>(self, handler: impl Future<Output = T>) -> T {
        CURRENT.scope(self, handler).await
    }

    /// Keeps these permits until the request and all its jobs have ended.
    pub(crate) fn hold_memory(&self, more: OwnedSemaphorePermit) {
        match &mut *self.0.memory.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(memory) => memory.merge(more),
            none => *none = Some(more),
        }
    }

    /// `None` until its job has ended.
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

    /// Stores what a context worker adds to its reply.
    pub(crate) fn set_offer(&self, offer: Offer) {
        let _ = self.0.offer.set(offer);
    }

    pub(crate) fn offer(&self) -> Option<&Offer> {
        self.0.offer.get()
    }

    /// Says whose series count the request, if it fails before it has a job.
    pub(crate) fn set_telemetry(&self, telemetry: Arc<Telemetry>) {
        let _ = self.0.telemetry.set(telemetry);
    }

    pub(crate) fn telemetry(&self) -> Option<Arc<Telemetry>> {
        self.0.telemetry.get().cloned()
    }

    pub(super) fn arrival(&self) -> Instant {
        self.0.arrival
    }

    pub(super) fn set_trace_parent(&self, parent: SpanContext) {
        let _ = self.0.trace_parent.set(parent);
    }

    pub(super) fn trace_parent(&self) -> &SpanContext {
        self.0.trace_parent.get_or_init(|| SpanContext::NONE)
    }

    pub(super) fn set_report(&self, report: Arc<Report>) {
        let _ = self.0.report.set(report);
    }

    fn completed(&self) -> Option<&Report> {
        self.0.report.get().map(Arc::as_ref).filter(|report| report.outcome == Outcome::Complete)
    }

    /// The timings of its job, as response headers. There are none unless the job has completed.
    pub(crate) fn timing_headers(&self) -> HeaderMap {
        self.completed().into_iter().flat_map(timing_headers::headers).collect()
    }

    /// The same timings, as a server-sent event.
    pub(crate) fn timing_event(&self) -> Option<String> {
        self.completed().map(timing_headers::event)
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.0.report.get().is_some_and(|report| matches!(report.outcome, Outcome::Failed(_)))
    }
}

impl std::fmt::Debug for Caller {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Caller")
    }
}
