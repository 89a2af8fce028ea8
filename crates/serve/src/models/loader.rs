//! Finds a model's files, and brings it into memory.

use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use anyhow::{Context, ensure};
use hilt_executor::{Engine, EngineConfig, Executor, Footprint, LoadProgress, Task};
use serde_json::Map;
use tokio::sync::watch;

use super::budget::{Budget, Need};
use super::entry::{Entry, LoadedModel};
use crate::backends::Backend;
use crate::config::Settings;
use crate::hub;
use crate::images::ImageProcessor;
use crate::lifecycle::Lifecycle;
use crate::lora::{AdapterCache, ServedAdapters};
use crate::model::{ModelText, with_draft_model};
use crate::pipeline::{Adapters, Pipeline, SamplingDefaults, SharedResources};
use crate::startup::Startup;
use crate::telemetry::{Sinks, Telemetry};
use crate::transfer::Transceiver;

/// The share of free memory that models may use by default. The rest is left for requests and for estimation errors.
pub(crate) const DEFAULT_BUDGET_SHARE: f64 = 0.9;

pub(super) struct Loader {
    backend: Arc<dyn Backend>,
    shared: SharedResources,
    pub(super) sinks: Arc<Sinks>,
    lifecycle: Lifecycle,
    pub(super) budget: Budget,
    /// Whether the loader tracks memory use. A server that will only ever have one model leaves that to its engine.
    keeps_account: bool,
    is_on_gpu: bool,
    /// Notified whenever a model fails.
    pub(super) changed: watch::Sender<()>,
}

impl Loader {
    /// This may block, and needs a runtime.
    pub(super) fn new(
        settings: &Settings,
        backend: Arc<dyn Backend>,
        lifecycle: Lifecycle,
        may_have_several: bool,
    ) -> anyhow::Result<Self> {
        let free =
            if may_have_several || settings.memory_budget.is_some() { backend.free_memory(settings) } else { None };
        let total = settings.memory_budget.or(free.map(|free| (free.bytes as f64 * DEFAULT_BUDGET_SHARE) as usize));
        Ok(Self {
            backend,
            shared: SharedResources::new(settings)?,
            sinks: Arc::new(Sinks::new(settings)?),
            lifecycle,
            budget: Budget::new(total.unwrap_or(usize::MAX)),
            keeps_account: total.is_some(),
            is_on_gpu: free.is_some_and(|free| free.is_on_gpu),
            changed: watch::Sender::new(()),
        })
    }

    /// Downloads a model's missing files, and determines its task and memory footprint.
    pub(super) async fn locate(self: &Arc<Self>, settings: Settings) -> anyhow::Result<Entry> {
        let backend = self.backend.name();
        ensure!(
            settings.engine.tp_size == 1 || self.backend.can_shard(),
            "the backend `{backend}` supports only a tp_size of 1"
        );
        let files = hub::locate(&settings, self.backend.default_model()).await?;
        let adapters = match &settings.lora {
            Some(lora) => Some(Arc::new(ServedAdapters::locate(lora, &settings).await?)),
            None => None,
        };
        let loader = Arc::clone(self);
        let describe = move || {
            let mut settings = with_draft_model(settings, &files)?;
            let task =
                if loader.backend.can_pool() { Task::of(&files.path, settings.engine.task)? } else { Task::Generate };
            // `--enable-lora` is for all of a server's models that can take adapters.
            if let Some(lora) = settings.lora.take_if(|_| task != Task::Generate) {
                ensure!(!lora.lists_adapters(), "only a model that generates can take LoRA adapters");
            }
            let lora = settings.lora.as_ref().map(|lora| lora.limits);
            // The sizes of images do not depend on the tokenizer, which is not loaded yet.
            let processor =
                if task == Task::Generate { ImageProcessor::load(&files.path, &Map::new(), &settings)? } else { None };
            settings.change_engine(|engine| {
                engine.task = Some(task);
                engine.lora = lora;
                engine.vision = processor.as_ref().map(ImageProcessor::vision_config);
            });
            let footprint = loader
                .keeps_account
                .then(|| Footprint::of(&files.path, loader.engine_config(&settings)))
                .transpose()?;
            let name = settings.served_model_name.clone().unwrap_or_else(|| files.name.clone());
            Ok(Entry {
                name,
                task,
                settings,
                files,
                adapters: adapters.filter(|_| lora.is_some()),
                footprint,
                loaded: Mutex::new(None),
                last_used: Mutex::new(Instant::now()),
            })
        };
        tokio::task::spawn_blocking(describe).await?
    }

    fn engine_config<'a>(&self, settings: &'a Settings) -> &'a EngineConfig {
        if self.is_on_gpu { &settings.gpu_engine } else { &settings.engine }
    }

    pub(super) fn need(&self, entry: &Entry) -> Need {
        let Some(mut footprint) = entry.footprint else { return Need::default() };
        if self.is_on_gpu {
            footprint.fixed = footprint.fixed_on_first_rank;
            footprint.kv_per_token /= self.gpus(entry);
        }
        Need::new(footprint, self.engine_config(&entry.settings))
    }

    /// The number of devices that a model is sharded across. The budget covers only the first device, which every model
    /// uses.
    fn gpus(&self, entry: &Entry) -> usize {
        if self.is_on_gpu { entry.settings.gpu_engine.tp_size } else { 1 }
    }

    /// The device's actual free memory, regardless of the budget. Other processes may have taken some.
    pub(super) async fn free_bytes(self: &Arc<Self>, entry: &Arc<Entry>) -> usize {
        let (loader, entry) = (Arc::clone(self), Arc::clone(entry));
        let free = tokio::task::spawn_blocking(move || loader.backend.free_memory(&entry.settings)).await;
        free.ok().flatten().map_or(usize::MAX, |free| free.bytes)
    }

    /// Loads a model that fits, and starts its watchdog. Its KV pool leaves room for these `others`.
    pub(super) async fn load(self: &Arc<Self>, entry: &Arc<Entry>, others: &[Need]) -> anyhow::Result<()> {
        let need = self.need(entry);
        let cache_limit =
            need.cache_limit(self.budget.left(), others).map(|bytes| bytes.saturating_mul(self.gpus(entry)));
        let start = {
            let (loader, entry) = (Arc::clone(self), Arc::clone(entry));
            let progress = Startup::report_load(&entry.name);
            move || loader.start(&entry, cache_limit, &progress)
        };
        let (executor, pipeline) = tokio::task::spawn_blocking(start).await??;
        // An on-demand model has a request waiting, so its adapters are loaded lazily instead.
        if !entry.settings.on_demand {
            for adapter in entry.served_adapters() {
                pipeline.load_adapter(&adapter).await.with_context(|| format!("the adapter {}", adapter.name))?;
            }
        }
        let reservation = self.budget.reserve(need.fixed + executor.status().cache_bytes / self.gpus(entry));

        let (watched, name, changed) = (pipeline.clone(), entry.name.clone(), self.changed.clone());
        let stall_timeout = entry.settings.health.stall_timeout;
        tokio::spawn(async move {
            if let Some(cause) = watched.watch(stall_timeout).await {
                tracing::error!("the model {name} has stopped: {cause}");
                changed.send_replace(());
            }
        });
        *entry.loaded() = Some(LoadedModel { pipeline, executor, reservation, leases: watch::Sender::new(()) });
        Ok(())
    }

    fn start(
        &self,
        entry: &Entry,
        cache_limit: Option<usize>,
        progress: &LoadProgress,
    ) -> anyhow::Result<(Arc<dyn Executor>, Pipeline)> {
        let Entry { name, task, files, .. } = entry;
        let mut settings = entry.settings.clone();
        let (text, sampling_defaults) = match task {
            Task::Generate => (ModelText::load(files, &settings)?, SamplingDefaults::load(&files.path, &settings)?),
            _ => (ModelText::load_for_pooling(files, *task, &settings)?, SamplingDefaults::default()),
        };
        let answer_tokens = text.tokenizer.token_id("yes").zip(text.tokenizer.token_id("no")).map(<[u32; 2]>::from);
        settings.change_engine(|engine| {
            engine.answer_tokens = answer_tokens.filter(|_| *task == Task::Rerank);
            engine.max_cache_bytes = cache_limit;
            engine.load_progress = Some(progress.clone());
        });

        let executor = self.backend.start(&files.path, &settings)?;
        let telemetry = Arc::new(Telemetry::new(&settings, name, Arc::downgrade(&executor), Arc::clone(&self.sinks))?);
        let transceiver = match settings.transceiver.clone() {
            Some(config) => Some(Transceiver::new(config, &*executor, Arc::clone(&telemetry), self.lifecycle.clone())?),
            None => None,
        };
        let mut pipeline =
            Pipeline::new(Arc::downgrade(&executor), text, &settings, &self.shared, telemetry, transceiver);
        pipeline.sampling_defaults = sampling_defaults;
        if let Some((served, lora)) = entry.adapters.clone().zip(settings.lora) {
            pipeline.adapters = Some(Adapters { served, cache: Arc::new(AdapterCache::new(lora.max_cpu_loras)) });
        }
        Ok((executor, pipeline))
    }

    /// A pipeline that has the text workers, and refuses every job.
    pub(super) fn pipeline_without_model(&self, settings: &Settings) -> anyhow::Result<Pipeline> {
        let executor: Weak<dyn Executor> = Weak::<Engine>::new();
        let telemetry = Arc::new(Telemetry::new(settings, "", executor.clone(), Arc::clone(&self.sinks))?);
        Ok(Pipeline::new(executor, ModelText::empty(), settings, &self.shared, telemetry, None))
    }
}
