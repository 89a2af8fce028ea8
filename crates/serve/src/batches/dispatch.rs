//! Sends batch items to the server's own routes, so an item gets exactly the response that a client would and routes
//! need no batch-specific code. The item's [`Caller`] marks it as background work.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::{Method, Uri};
use axum::response::Response;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use hilt_protocol::{ApiError, ErrorKind};
use serde_json::value::RawValue;
use tokio::sync::{Semaphore, watch};
use tower::ServiceExt;

use crate::http::refuse;
use crate::state::AppState;
use crate::telemetry::{Caller, Progress};
use crate::tenants::Tenant;

/// The most bytes of one tenant's items that are parsed and tokenized at once. Interactive requests share the text workers, and so wait
/// behind at most this much for each tenant, or behind one larger item. The limit is not shared, because an item may take long to prepare,
/// as when it compiles a grammar or fetches an image, and that must not hold up another tenant's batch.
const MAX_PREPARING_BYTES: usize = 32 << 10;

pub(crate) struct Dispatcher {
    routes: Router,
    max_body_bytes: usize,
    retry_delay: Duration,
    /// By tenant, a permit for each byte of [`MAX_PREPARING_BYTES`].
    preparing: Mutex<HashMap<String, Arc<Semaphore>>>,
}

/// A route's response to a batch item.
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) body: Box<RawValue>,
    /// Set if the request failed.
    pub(crate) error: Option<ApiError>,
}

/// An item that has been submitted to the executor or is already answered. Dropping this aborts the item.
pub(crate) struct RunningItem {
    answer: MaybeDone<BoxFuture<'static, Answer>>,
    progress: watch::Receiver<Progress>,
}

impl Dispatcher {
    pub(crate) fn new(state: &Arc<AppState>, retry_delay: Duration) -> Self {
        Self {
            routes: state.routes.clone().layer(DefaultBodyLimit::disable()).with_state(Arc::clone(state)),
            max_body_bytes: state.settings.limits.max_body_bytes,
            retry_delay,
            preparing: Mutex::default(),
        }
    }

    /// Posts `body` to the route at `path`. It tries again while the server is overloaded, since that is not the item's fault.
    pub(crate) async fn submit(&self, tenant: &Arc<Tenant>, path: &str, body: Bytes) -> RunningItem {
        let permits = self.permits_of(tenant);
        loop {
            let preparing = permits.acquire_many(body.len().min(MAX_PREPARING_BYTES) as u32).await;
            let mut item = self.start(tenant, path, body.clone());
            item.wait_for(Progress::Submitted).await;
            drop(preparing);
            let is_overloaded = |answer: &Answer| answer.status == ErrorKind::Overloaded.status();
            if !matches!(&item.answer, MaybeDone::Done(answer) if is_overloaded(answer)) {
                return item;
            }
            tokio::time::sleep(self.retry_delay).await;
        }
    }

    fn permits_of(&self, tenant: &Tenant) -> Arc<Semaphore> {
        let mut by_tenant = self.preparing.lock().unwrap_or_else(PoisonError::into_inner);
        Arc::clone(by_tenant.entry(tenant.name().into()).or_insert_with(|| Semaphore::new(MAX_PREPARING_BYTES).into()))
    }

    fn start(&self, tenant: &Arc<Tenant>, path: &str, body: Bytes) -> RunningItem {
        let uri = Uri::try_from(path).unwrap_or_default();
        // An empty body means that the item was too large when its batch was created, so its params were not stored.
        let is_too_large = body.is_empty() || body.len() > self.max_body_bytes;
        let refusal = is_too_large.then(|| {
            let cause = format!("the item is above {} MiB", self.max_body_bytes >> 20);
            let error = ApiError::new(ErrorKind::TooLarge, cause).past("max_body_mib");
            refuse(&uri, error.kind, error.message)
        });
        let mut request = Request::new(Body::from(body));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = uri;

        let routes = self.routes.clone();
        let answer = async move {
            let Ok(response) = match refusal {
                Some(refusal) => Ok(refusal),
                None => routes.oneshot(request).await,
            };
            Answer::read(response).await
        };
        let (caller, progress) = Caller::of_batch_item(Arc::clone(tenant));
        RunningItem { answer: maybe_done(caller.scope(answer).boxed()), progress }
    }
}

impl Answer {
    /// An error in the form that the route at `path` would give it.
    pub(super) async fn refusal(path: &str, error: ApiError) -> Self {
        Self::read(refuse(&Uri::try_from(path).unwrap_or_default(), error.kind, error.message)).await
    }

    async fn read(response: Response) -> Self {
        let (mut parts, body) = response.into_parts();
        let bytes = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
        // Every route that takes items answers in JSON.
        let body = serde_json::from_slice(&bytes).unwrap_or_default();
        Self { status: parts.status.as_u16(), body, error: parts.extensions.remove() }
    }
}

impl RunningItem {
    /// Drives the item until it reaches the `wanted` stage or is answered.
    pub(super) async fn wait_for(&mut self, wanted: Progress) {
        let has_got_there = async { self.progress.wait_for(|&reached| reached >= wanted).await.is_ok() };
        tokio::select! {
            () = &mut self.answer => {}
            true = has_got_there => {}
        }
    }

    pub(crate) async fn finish(self) -> Answer {
        match self.answer {
            MaybeDone::Future(answer) => answer.await,
            MaybeDone::Done(answer) => answer,
            MaybeDone::Gone => unreachable!("only this takes the answer"),
        }
    }
}
