//! The state that routes, middleware and background tasks share.

use hilt_protocol::ApiError;
use utoipa::openapi::OpenApi;

use crate::config::Settings;
use crate::lifecycle::{Lifecycle, Phase};
use crate::pipeline::Pipeline;
use crate::store::Store;
use crate::telemetry::Caller;

/// What every route is handed.
pub struct AppState {
    /// The one way to generate.
    pub pipeline: Pipeline,
    /// The name that replies give the model.
    pub model_name: String,
    /// What the server was told.
    pub settings: Settings,
    /// The document that describes all routes.
    pub(crate) openapi: OpenApi,
    pub(crate) store: Store,
    pub(crate) lifecycle: Lifecycle,
}

impl AppState {
    /// Whether the server accepts more work. If not, it leaves background work to another replica.
    pub(crate) fn is_ready(&self) -> bool {
        self.lifecycle.phase() == Phase::Serving && !self.pipeline.has_stopped()
    }

    /// Counts `bytes` against `max_buffered_mib`, until the current request's reply and its job have both ended.
    pub(crate) fn reserve_memory(&self, bytes: usize) -> Result<(), ApiError> {
        self.pipeline.memory().reserve(&Caller::current(), bytes)
    }
}
