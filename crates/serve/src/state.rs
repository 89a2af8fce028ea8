//! The state that routes, middleware and background tasks share.

use std::sync::Arc;

use anyhow::Context;
use axum::Router;
use hilt_protocol::ApiError;
use utoipa::openapi::OpenApi;

use crate::config::{Settings, TenantSettings};
use crate::lifecycle::{Lifecycle, Phase};
use crate::models::{Lease, Models, Purpose};
use crate::pipeline::Pipeline;
use crate::store::Store;
use crate::telemetry::Caller;
use crate::tenants::{Tenant, Tenants};

/// The state that is passed to every route.
///
/// Its public fields describe one model: the first generative model at start-up. A route that lets requests pick a
/// model gets that model's state from [`for_model`](Self::for_model).
pub struct AppState {
    /// The pipeline, through which all generation goes.
    pub pipeline: Pipeline,
    /// The name that replies give the model.
    pub model_name: String,
    /// The server's settings.
    pub settings: Settings,
    /// The document that describes all routes.
    pub(crate) openapi: Arc<OpenApi>,
    /// The routes without the middleware, which the items of batches are sent to.
    pub(crate) routes: Router<Arc<AppState>>,
    pub(crate) tenants: Arc<Tenants>,
    pub(crate) store: Arc<Store>,
    pub(crate) lifecycle: Lifecycle,
    pub(crate) models: Arc<Models>,
    /// Set in the state of a request that has picked its model.
    pub(crate) _lease: Option<Lease>,
}

impl AppState {
    /// Returns the state for the generative model that a request's `model` field selects. The model is loaded if
    /// necessary, and stays loaded while the state is held. If the field names a LoRA adapter, the state's pipeline
    /// uses it.
    pub async fn for_model(&self, model: Option<&str>) -> Result<Arc<Self>, ApiError> {
        self.for_purpose(model, Purpose::Generation).await
    }

    /// Like `for_model`, for a route with any purpose.
    pub(crate) async fn for_purpose(&self, model: Option<&str>, purpose: Purpose) -> Result<Arc<Self>, ApiError> {
        let caller = Caller::current();
        let lease = self.models.lease(model, purpose, &caller.tenant()).await?;
        caller.set_telemetry(Arc::clone(&lease.pipeline.telemetry));
        Ok(Arc::new(Self {
            pipeline: lease.pipeline.clone(),
            model_name: lease.pipeline.adapter.as_ref().map_or(&lease.entry.name, |adapter| &adapter.name).clone(),
            settings: lease.entry.settings.clone(),
            openapi: Arc::clone(&self.openapi),
            routes: self.routes.clone(),
            tenants: Arc::clone(&self.tenants),
            store: Arc::clone(&self.store),
            lifecycle: self.lifecycle.clone(),
            models: Arc::clone(&self.models),
            _lease: Some(lease),
        }))
    }

    /// Reloads the tenants from the YAML file, as SIGHUP does. If the file is invalid, the current tenants stay in
    /// effect.
    pub fn reload_tenants(&self) -> anyhow::Result<()> {
        let tenants = self.settings.reread_tenants()?.context("the server was started without --config")?;
        self.tenants.replace(&tenants);
        let names: Vec<_> = tenants.iter().map(|tenant| tenant.name.as_str()).collect();
        tracing::info!("reloaded the tenants: {}", names.join(", "));
        self.warn_of_unserved_models(&tenants);
        Ok(())
    }

    /// Warns about names in a tenant's `models` that are not served, which may be typos. This is not an error, since
    /// the model may be loaded later.
    pub(crate) fn warn_of_unserved_models(&self, tenants: &[TenantSettings]) {
        let served = self.models.served_names(&Tenant::unlimited());
        for TenantSettings { name, models, .. } in tenants {
            for model in models.iter().flatten().filter(|model| !served.contains(model)) {
                tracing::warn!(
                    "the tenant `{name}` may use `{model}`, which is not served; there are: {}",
                    served.join(", ")
                );
            }
        }
    }

    /// Whether the server accepts more work. If not, it leaves background work to another replica.
    pub(crate) fn is_ready(&self) -> bool {
        self.lifecycle.phase() == Phase::Serving && self.models.total_failure().is_none()
    }

    /// Counts `bytes` against `max_buffered_mib`, until the current request's reply and its job have both ended.
    pub(crate) fn reserve_memory(&self, bytes: usize) -> Result<(), ApiError> {
        self.pipeline.memory().reserve(&Caller::current(), bytes)
    }
}
