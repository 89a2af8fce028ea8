//! Which LoRA adapter a job runs with, and its weights.

use std::sync::Arc;

use anyhow::Context;
use hilt_executor::Adapter;
use hilt_protocol::openai::lora::LoraRequest;
use hilt_protocol::{ApiError, ErrorKind};

use super::Pipeline;
use crate::lora::{AdapterCache, AdapterSource, ServedAdapters};
use crate::telemetry::{Caller, TrackedLoraRequest};

/// The adapters of a loaded model.
#[derive(Clone)]
pub(crate) struct Adapters {
    pub(crate) served: Arc<ServedAdapters>,
    pub(crate) cache: Arc<AdapterCache>,
}

impl Pipeline {
    /// The adapter's weights, which are read unless they are in memory.
    pub(crate) async fn load_adapter(&self, source: &Arc<AdapterSource>) -> anyhow::Result<Adapter> {
        let adapters = self.adapters.as_ref().context("the model takes no adapters")?;
        adapters.cache.get(source, self.executor()?).await
    }

    /// The adapter weights that a job runs with, if any, and the guard that counts the job in the LoRA metric.
    pub(super) async fn adapter_for(
        &self,
        request: Option<LoraRequest>,
        caller: &Caller,
    ) -> Result<(Option<Adapter>, Option<TrackedLoraRequest>), ApiError> {
        let source = match (request, &self.adapter) {
            (Some(request), _) => Some(self.resolve_lora_request(request).await?),
            (None, named) => named.clone(),
        };
        self.check_access(caller, source.as_deref())?;
        let Some(source) = source else { return Ok((None, None)) };
        let tracked = self.telemetry.lora_requests.as_ref().map(|requests| requests.track(&source.name));
        let adapter = self.load_adapter(&source).await.map_err(|cause| {
            if source.is_requested() {
                return ApiError::invalid("lora_request", format!("the adapter cannot be loaded: {cause:#}"));
            }
            // The client gave only a name, and is not shown the server's paths.
            tracing::error!("the adapter {} cannot be loaded: {cause:#}", source.name);
            let message = format!("the adapter `{}` cannot be loaded; the server's log has the cause", source.name);
            ApiError::new(ErrorKind::Unavailable, message)
        })?;
        Ok((Some(adapter), tracked))
    }

    async fn resolve_lora_request(&self, request: LoraRequest) -> Result<Arc<AdapterSource>, ApiError> {
        let Some(adapters) = &self.adapters else {
            let cause = "this model takes no LoRA adapters; start the server with --enable-lora or a lora_config";
            return Err(ApiError::invalid("lora_request", cause));
        };
        let served = Arc::clone(&adapters.served);
        let source = self.offload(move || served.resolve(&request)).await??;
        match &self.adapter {
            Some(named) if !Arc::ptr_eq(named, &source) => {
                let cause = format!("`model` names another adapter, `{}`, and a request can have only one", named.name);
                Err(ApiError::invalid("lora_request", cause))
            }
            _ => Ok(source),
        }
    }
}
