//! The models of one server. Each has a pipeline of its own, and they share the text workers and one budget of memory.
//!
//! | Part | Job |
//! |---|---|
//! | `entry` | One model, and the leases that keep it loaded |
//! | `choice` | Which model a request goes to |
//! | `loader` | From a model's settings to its pipeline |
//! | `budget` | The account of memory |
//! | `changes` | Loading and unloading while the server runs |
//! | `adapters` | The same for LoRA adapters |

mod adapters;
mod budget;
mod changes;
mod choice;
mod entry;
mod loader;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, ensure};
use hilt_executor::Task;
use hilt_protocol::ApiError;
use tokio::sync::watch;

use self::adapters::{check_adapter_names, check_base_models};
pub(crate) use self::budget::LEAST_KV_TOKENS;
use self::budget::{Need, in_mib};
pub(crate) use self::choice::Purpose;
pub(crate) use self::entry::{Entry, Lease};
pub(crate) use self::loader::DEFAULT_BUDGET_SHARE;
use self::loader::Loader;
use crate::backends::Backend;
use crate::config::Settings;
use crate::lifecycle::Lifecycle;
use crate::lora::AdapterSource;
use crate::pipeline::Pipeline;
use crate::telemetry::Sinks;
use crate::tenants::Tenant;

pub(crate) struct Models {
    /// The models, in the order they were configured.
    entries: Mutex<Vec<Arc<Entry>>>,
    /// Every model name that has ever been in `entries`, in order.
    names: Mutex<Vec<String>>,
    loader: Arc<Loader>,
    /// Held while a model loads, so that two loads never count on the same memory.
    loading: tokio::sync::Mutex<()>,
    has_strict_names: bool,
    /// Whether clients select adapters with the `model` field. If so, an unknown name may be a mistyped or unloaded
    /// adapter, so the request must not fall back to a base model.
    names_pick_adapters: AtomicBool,
    /// Set once a shutdown has ended all replies.
    is_aborted: watch::Sender<bool>,
}

impl Models {
    /// Finds every model, and then loads those that are not on demand.
    pub(crate) async fn start(
        settings: &Settings,
        backend: Arc<dyn Backend>,
        lifecycle: Lifecycle,
    ) -> anyhow::Result<Self> {
        let of_each_model = settings.of_each_model()?;
        let has_several = of_each_model.len() > 1;
        let may_change = settings.access.admin_key.is_some() || of_each_model[0].on_demand;
        let first = of_each_model[0].clone();
        let loader =
            tokio::task::spawn_blocking(move || Loader::new(&first, backend, lifecycle, has_several || may_change));
        let loader = Arc::new(loader.await??);
        // Name the model in errors only if there are several.
        let blame = |name: &str, error: anyhow::Error| {
            if has_several { error.context(format!("the model {name}")) } else { error }
        };

        let mut entries: Vec<Arc<Entry>> = Vec::new();
        for settings in of_each_model {
            let source = settings.model.clone().unwrap_or_default();
            let entry = loader.locate(settings).await.map_err(|error| blame(&source, error))?;
            let is_taken = entries.iter().any(|other| other.name == entry.name);
            ensure!(!is_taken, "two models are named `{}`; give one of them a served_model_name", entry.name);
            check_adapter_names(&entry, &entries).map_err(anyhow::Error::msg)?;
            entries.push(Arc::new(entry));
        }
        for entry in &entries {
            check_base_models(entry, &entries).map_err(anyhow::Error::msg)?;
        }

        let (on_demand, resident): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| entry.settings.on_demand);
        // On-demand models can replace each other, so only the largest must fit alongside the resident models.
        let largest_on_demand = on_demand.into_iter().max_by_key(|entry| loader.need(entry).bytes());
        let together = Vec::from_iter(resident.iter().copied().chain(largest_on_demand));
        let needs: Vec<Need> = together.iter().map(|entry| loader.need(entry)).collect();
        check_fit(&together, &needs, loader.budget.total)?;
        for (index, entry) in resident.into_iter().enumerate() {
            loader.load(entry, &needs[index + 1..]).await.map_err(|error| blame(&entry.name, error))?;
        }
        Ok(Self {
            names: Mutex::new(entries.iter().map(|entry| entry.name.clone()).collect()),
            names_pick_adapters: entries.iter().any(|entry| entry.expects_named_adapters()).into(),
            entries: Mutex::new(entries),
            loader,
            loading: tokio::sync::Mutex::default(),
            has_strict_names: settings.strict_model_names,
            is_aborted: watch::Sender::new(false),
        })
    }

    /// The default model's name and pipeline, for code that assumes a single model: the first generative model, if it
    /// is loaded.
    pub(crate) fn default_pipeline(&self, settings: &Settings) -> anyhow::Result<(String, Pipeline)> {
        let entry = self.choose(None, Purpose::Tokens, &Tenant::unlimited()).context("the server has no model")?;
        let pipeline = entry.pipeline().map_or_else(|| self.loader.pipeline_without_model(settings), Ok)?;
        Ok((entry.name.clone(), pipeline))
    }

    pub(crate) fn entries(&self) -> Vec<Arc<Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn change_entries(&self, change: impl FnOnce(&mut Vec<Arc<Entry>>)) {
        change(&mut self.entries.lock().unwrap_or_else(PoisonError::into_inner));
        self.loader.changed.send_replace(());
    }

    /// Adds a model to the list. A name that was listed before regains its position, since the first models handle
    /// requests for unknown names.
    fn insert(&self, entry: Arc<Entry>) {
        let mut names = self.names.lock().unwrap_or_else(PoisonError::into_inner);
        if !names.contains(&entry.name) {
            names.push(entry.name.clone());
        }
        self.names_pick_adapters.fetch_or(entry.expects_named_adapters(), Ordering::Relaxed);
        self.change_entries(|entries| {
            entries.push(entry);
            entries.sort_by_cached_key(|entry| names.iter().position(|name| *name == entry.name));
        });
    }

    /// The generative models, whether or not they are loaded.
    pub(crate) fn generators(&self) -> Vec<Arc<Entry>> {
        self.entries().into_iter().filter(|entry| entry.task == Task::Generate).collect()
    }

    /// The pipelines of the loaded models.
    pub(crate) fn pipelines(&self) -> Vec<Pipeline> {
        self.entries().iter().filter_map(|entry| entry.pipeline()).collect()
    }

    pub(crate) fn sinks(&self) -> &Arc<Sinks> {
        &self.loader.sinks
    }

    /// The names of the models and the adapters that this tenant may use.
    pub(crate) fn served_names(&self, tenant: &Tenant) -> Vec<String> {
        self.entries().iter().flat_map(|entry| entry.served_names()).filter(|name| tenant.may_use(name)).collect()
    }

    /// The model of exactly this name.
    pub(crate) fn find(&self, name: &str) -> Result<Arc<Entry>, ApiError> {
        let found = self.entries().into_iter().find(|entry| entry.name == name);
        found.ok_or_else(|| self.unknown_model(name, &Tenant::unlimited()))
    }

    /// The model that has this name, or that has an adapter of this name, if the tenant may use what it names.
    pub(crate) fn find_served(&self, name: &str, tenant: &Tenant) -> Result<Arc<Entry>, ApiError> {
        let found = self.entries().into_iter().find(|entry| entry.name == name || entry.adapter(name).is_some());
        found.filter(|_| tenant.may_use(name)).ok_or_else(|| self.unknown_model(name, tenant))
    }

    fn unknown_model(&self, name: &str, tenant: &Tenant) -> ApiError {
        choice::unknown_model(name, &self.served_names(tenant))
    }

    /// The model that this tenant's request with this `model` goes to.
    pub(crate) fn choose(&self, name: Option<&str>, purpose: Purpose, tenant: &Tenant) -> Result<Arc<Entry>, ApiError> {
        self.choose_with_adapter(name, purpose, tenant).map(|(entry, _)| entry)
    }

    /// Like `choose`, but also returns the adapter if `name` refers to one.
    fn choose_with_adapter(
        &self,
        name: Option<&str>,
        purpose: Purpose,
        tenant: &Tenant,
    ) -> Result<(Arc<Entry>, Option<Arc<AdapterSource>>), ApiError> {
        // If the tenant may not use the named model, fail rather than fall back to another.
        if let Some(name) = name.filter(|name| !tenant.may_use(name))
            && self.find_served(name, &Tenant::unlimited()).is_ok()
        {
            return Err(self.unknown_model(name, tenant));
        }
        let (base, adapter) = name.and_then(|name| self.find_adapter(name)).unzip();
        let name = base.as_ref().map(|base| base.name.as_str()).or(name);
        let could_name_adapter = purpose == Purpose::Generation && self.names_pick_adapters.load(Ordering::Relaxed);
        let is_strict = self.has_strict_names || could_name_adapter;
        let candidates = match &base {
            Some(base) => vec![Arc::clone(base)],
            None => self.entries().into_iter().filter(|entry| tenant.may_use(&entry.name)).collect(),
        };
        let entry = choice::choose(&candidates, || self.served_names(tenant), name, purpose, is_strict)?;
        Ok((Arc::clone(entry), adapter))
    }

    /// Loads the model if necessary, and keeps it loaded until the lease is dropped. The lease's pipeline uses the
    /// adapter, if there is one.
    pub(crate) async fn lease(
        self: &Arc<Self>,
        name: Option<&str>,
        purpose: Purpose,
        tenant: &Tenant,
    ) -> Result<Lease, ApiError> {
        let (entry, adapter) = self.choose_with_adapter(name, purpose, tenant)?;
        let mut lease = match entry.lease() {
            Some(lease) => lease,
            None => self.load_on_demand(entry).await?,
        };
        lease.pipeline.adapter = adapter;
        Ok(lease)
    }

    /// If every model has failed, returns the first one's cause. The server can then serve nothing.
    pub(crate) fn total_failure(&self) -> Option<String> {
        let failures: Option<Vec<_>> = self.entries().iter().map(|entry| entry.failure()).collect();
        failures?.into_iter().next()
    }

    /// Waits until every model has failed, and returns the first one's cause.
    pub(crate) async fn all_failed(&self) -> String {
        let mut changed = self.loader.changed.subscribe();
        loop {
            if let Some(cause) = self.total_failure() {
                return cause;
            }
            // The sender is `self`'s own, so this cannot fail.
            let _ = changed.changed().await;
        }
    }

    /// Ends every reply with an error, since the server is about to exit.
    pub(crate) fn abort_all(&self) {
        self.is_aborted.send_replace(true);
        for pipeline in self.pipelines() {
            pipeline.abort_all();
        }
    }

    async fn aborted(&self) {
        let _ = self.is_aborted.subscribe().wait_for(|&is_aborted| is_aborted).await;
    }
}

/// Runs a change on its own task, so that a client disconnect cannot leave it half done.
async fn detached<T: Send + 'static>(
    change: impl Future<Output = Result<T, ApiError>> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::spawn(change).await.map_err(|cause| ApiError::internal(cause.to_string()))?
}

/// Refuses models that do not fit together, before any of them is loaded.
fn check_fit(entries: &[&Arc<Entry>], needs: &[Need], budget: usize) -> anyhow::Result<()> {
    let total = needs.iter().fold(0_usize, |total, need| total.saturating_add(need.bytes()));
    let parts: Vec<_> =
        entries.iter().zip(needs).map(|(entry, need)| format!("{} {}", entry.name, in_mib(need.bytes()))).collect();
    ensure!(
        total <= budget,
        "the models need about {} ({}), and the memory budget is {}; quantize, mark some as on_demand, or raise --memory-budget-gib",
        in_mib(total),
        parts.join(", "),
        in_mib(budget),
    );
    Ok(())
}
