//! Links a job to its HTTP request, so that middleware can handle headers for every route without the route's help.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use hilt_executor::Class;
use hilt_protocol::ApiError;
use hilt_protocol::openai::handoff::Offer;
use opentelemetry::trace::SpanContext;
use tokio::sync::{OwnedSemaphorePermit, watch};

use super::report::{Outcome, Report};
use super::usage::Usage;
use super::{Telemetry, timing_headers};
use crate::tenants::{RateLimited, Tenant};

tokio::task_local! {
    static CURRENT: Caller;
}

/// The context of the request behind a job: its tenant, arrival time and trace, and a slot for the job's report.
#[derive(Clone)]
pub struct Caller(Arc<Call>);

struct Call {
    arrival: Instant,
    /// Set once the API key has been checked. It stays unset on routes that need no key.
    tenant: OnceLock<Arc<Tenant>>,
    /// Set if a rate limit rejected the request.
    retry_after: OnceLock<Duration>,
    /// Set for a batch item, whose worker watches its progress.
    item_progress: Option<watch::Sender<Progress>>,
    /// Set only if traces are exported.
    trace_parent: OnceLock<SpanContext>,
    /// The local address that the request arrived at.
    local_address: Option<SocketAddr>,
    /// The request's share of `max_buffered_mib`.
    memory: Mutex<Option<OwnedSemaphorePermit>>,
    offer: OnceLock<Offer>,
    /// The telemetry of the model that the request selected.
    telemetry: OnceLock<Arc<Telemetry>>,
    /// The report of the request's first job to end.
    report: OnceLock<Arc<Report>>,
}

/// How far a job has got.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Progress {
    Preparing,
    /// The job has been submitted to the executor.
    Submitted,
    /// The job has produced its first token.
    Generating,
}

/// What the log says of a job.
pub(crate) struct Summary<'a> {
    pub(crate) usage: Usage,
    /// The time from the request's arrival to its first token.
    pub(crate) first_token: Option<Duration>,
    pub(crate) finish: &'static str,
    pub(crate) error: Option<&'a ApiError>,
}

impl Caller {
    /// The HTTP request that this task is answering. On any other task, a caller of the default tenant, with no trace and no limits.
    pub fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_else(|_| Self::new(None))
    }

    /// `local_address` is the address that the request reached this server at.
    pub(crate) fn new(local_address: Option<SocketAddr>) -> Self {
        Self::with(local_address, None)
    }

    /// A caller for stored work, which outlives the request that created it.
    pub(crate) fn of_tenant(tenant: Arc<Tenant>) -> Self {
        let caller = Self::new(None);
        caller.set_tenant(tenant);
        caller
    }

    /// A caller for an item of this tenant's batch. The receiver reports the job's progress.
    pub(crate) fn of_batch_item(tenant: Arc<Tenant>) -> (Self, watch::Receiver<Progress>) {
        let (sender, progress) = watch::channel(Progress::Preparing);
        let caller = Self::with(None, Some(sender));
        caller.set_tenant(tenant);
        (caller, progress)
    }

    fn with(local_address: Option<SocketAddr>, item_progress: Option<watch::Sender<Progress>>) -> Self {
        Self(Arc::new(Call {
            arrival: Instant::now(),
            tenant: OnceLock::new(),
            retry_after: OnceLock::new(),
            item_progress,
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

    pub(crate) fn set_tenant(&self, tenant: Arc<Tenant>) {
        let _ = self.0.tenant.set(tenant);
    }

    pub(crate) fn tenant(&self) -> Arc<Tenant> {
        self.0.tenant()
    }

    /// `None` if no key has been checked.
    pub(crate) fn tenant_name(&self) -> Option<&str> {
        self.0.tenant.get().map(|tenant| tenant.name())
    }

    /// Whether this is a batch item. A batch item is never streamed, and is exempt from rate limits.
    pub(crate) fn is_batch_item(&self) -> bool {
        self.0.item_progress.is_some()
    }

    /// The scheduling class of this caller's jobs.
    pub(crate) fn class(&self) -> Class {
        if self.is_batch_item() { Class::Background } else { Class::Interactive }
    }

    pub(super) fn report_progress(&self, reached: Progress) {
        if let Some(progress) = &self.0.item_progress {
            progress.send_if_modified(|last| std::mem::replace(last, reached) != reached);
        }
    }

    /// Records the delay for the response's `Retry-After` header, and returns the error.
    pub(crate) fn refuse(&self, RateLimited { error, wait }: RateLimited) -> ApiError {
        let _ = self.0.retry_after.set(wait);
        error
    }

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after.get().copied()
    }

    /// Keeps these permits until the request and all its jobs have ended.
    pub(crate) fn hold_memory(&self, more: OwnedSemaphorePermit) {
        self.tenant().add_buffered_bytes(more.num_permits());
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

    /// Sets the model whose metrics count the request if it fails before it has a job.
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

    /// The job's timings, as a server-sent event.
    pub(crate) fn timing_event(&self) -> Option<String> {
        self.completed().map(timing_headers::event)
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.0.report.get().is_some_and(|report| matches!(report.outcome, Outcome::Failed(_)))
    }
}

impl Call {
    fn tenant(&self) -> Arc<Tenant> {
        self.tenant.get().map_or_else(Tenant::unlimited, Arc::clone)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if let Some(memory) = self.memory.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            self.tenant().remove_buffered_bytes(memory.num_permits());
        }
    }
}

impl std::fmt::Debug for Caller {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Caller")
    }
}
