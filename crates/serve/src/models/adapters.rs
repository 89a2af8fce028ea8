//! The names of LoRA adapters, and loading and unloading them while the server runs.
//!
//! Models and adapters share one space of names, since a request's `model` may give either.

use std::sync::Arc;

use hilt_protocol::openai::lora::LoadLoraAdapter;
use hilt_protocol::{ApiError, ErrorKind};

use super::entry::Entry;
use super::{Models, Purpose, detached};
use crate::config::check_adapter_name;
use crate::lora::AdapterSource;
use crate::tenants::Tenant;

impl Models {
    /// The adapter of this name, and its base model.
    pub(crate) fn find_adapter(&self, name: &str) -> Option<(Arc<Entry>, Arc<AdapterSource>)> {
        self.entries().into_iter().find_map(|entry| entry.adapter(name).map(|adapter| (entry, adapter)))
    }

    /// Loads an adapter and starts serving it. On failure, any adapter that it would have replaced stays in place.
    pub(crate) async fn load_adapter(self: &Arc<Self>, request: LoadLoraAdapter) -> Result<(), ApiError> {
        let models = Arc::clone(self);
        detached(async move {
            check_adapter_name(&request.lora_name).map_err(|cause| ApiError::invalid("lora_name", cause))?;
            let base = models.base_model_for(&request)?;
            models.check_name_is_free(&request, &base)?;
            let unusable = |cause: anyhow::Error| ApiError::invalid("lora_path", format!("{cause:#}"));
            let source = AdapterSource::locate(&request.lora_name, &request.lora_path, &base.settings)
                .await
                .map_err(unusable)?;
            let lease = models.lease(Some(&base.name), Purpose::Generation, &Tenant::unlimited()).await?;
            lease.pipeline.load_adapter(&source).await.map_err(unusable)?;

            // Check again under the lock, since models and adapters may have been added or removed meanwhile.
            let _loading = models.loading.lock().await;
            let is_served = models.find(&base.name).is_ok_and(|entry| Arc::ptr_eq(&entry, &base));
            let Some(served) = base.adapters.as_ref().filter(|_| is_served) else {
                return Err(ApiError::new(
                    ErrorKind::Unavailable,
                    format!("the model `{}` has been unloaded", base.name),
                ));
            };
            models.check_name_is_free(&request, &base).inspect_err(|_| base.free_weights(&source))?;
            if let Some(replaced) = served.insert(source) {
                base.free_weights(&replaced);
            }
            tracing::info!("loaded the adapter {} for {}", request.lora_name, base.name);
            Ok(())
        })
        .await
    }

    /// Stops serving an adapter. Requests that have begun keep its weights until they end.
    pub(crate) fn unload_adapter(&self, name: &str) -> Result<(), ApiError> {
        for entry in self.entries() {
            if let Some(removed) = entry.adapters.as_ref().and_then(|served| served.remove(name)) {
                entry.free_weights(&removed);
                tracing::info!("unloaded the adapter {name}");
                return Ok(());
            }
        }
        let unknown = ApiError::invalid("lora_name", format!("there is no adapter `{name}`"));
        Err(ApiError { kind: ErrorKind::NotFound, ..unknown })
    }

    fn base_model_for(&self, request: &LoadLoraAdapter) -> Result<Arc<Entry>, ApiError> {
        let base = match (&request.base_model_name, self.find_adapter(&request.lora_name)) {
            (Some(name), _) => {
                Some(self.find(name).map_err(|error| ApiError { param: Some("base_model_name".into()), ..error })?)
            }
            (None, Some((base, _))) => Some(base),
            (None, None) => self.entries().into_iter().find(|entry| entry.expects_named_adapters()),
        };
        // With only a `lora_config`, any `model` value is accepted. After a restart, requests for this adapter would
        // then silently get the base model.
        base.filter(|base| base.expects_named_adapters()).ok_or_else(|| {
            ApiError::new(
                ErrorKind::Invalid,
                "the model takes no adapters by name; start the server with --enable-lora",
            )
        })
    }

    fn check_name_is_free(&self, request: &LoadLoraAdapter, base: &Entry) -> Result<(), ApiError> {
        let name = &request.lora_name;
        let cause = match self.find_adapter(name) {
            _ if self.find(name).is_ok() => format!("`{name}` is the name of a model"),
            Some((other, _)) if other.name != base.name => format!("`{name}` is an adapter of `{}`", other.name),
            Some(_) if request.load_inplace != Some(true) => {
                format!("the adapter `{name}` has already been loaded; send `load_inplace: true` to replace it")
            }
            _ => return Ok(()),
        };
        Err(ApiError::invalid("lora_name", cause))
    }
}

/// Refuses a new model if its adapters' names are taken, or its own name is that of an adapter.
pub(super) fn check_adapter_names(entry: &Entry, others: &[Arc<Entry>]) -> Result<(), String> {
    let mut taken: Vec<String> = others.iter().flat_map(|other| other.served_names()).collect();
    for name in entry.served_names() {
        if taken.contains(&name) {
            return Err(format!("`{name}` is the name of an adapter, and also of a model or of another adapter"));
        }
        taken.push(name);
    }
    Ok(())
}

/// Rejects a misleading `base_model_name`. In vLLM it is only a label, and in Hilt an adapter always belongs to the
/// model that lists it.
pub(super) fn check_base_models(entry: &Entry, entries: &[Arc<Entry>]) -> Result<(), String> {
    for module in entry.settings.lora.iter().flat_map(|lora| &lora.modules) {
        let is_named = |other: &&Arc<Entry>| module.base_model_name.as_ref() == Some(&other.name);
        if let Some(other) = entries.iter().find(is_named).filter(|other| other.name != entry.name) {
            return Err(format!(
                "the adapter `{}` is for `{}`; put it in that model's lora_modules",
                module.name, other.name
            ));
        }
    }
    Ok(())
}
