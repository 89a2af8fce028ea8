//! Reads an adapter's folder, and checks it against the model.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::config::AdapterConfig;
use super::dora;
use super::targets::{AdapterTargets, TargetModule};
use super::weights::{AdapterWeights, ModuleUpdate};
use crate::adapter::Adapter;
use crate::files::LoadError;
use crate::model::checkpoint::{Checkpoint, Floats};
use crate::model::open::open;

const WEIGHTS_FILE: &str = "adapter_model.safetensors";
/// The weights file that older releases of PEFT saved. It is not supported, since reading it would mean running a
/// pickle.
const PICKLED_WEIGHTS_FILE: &str = "adapter_model.bin";

/// Reads adapters for one model that has been loaded.
pub(crate) struct AdapterReader {
    targets: Arc<AdapterTargets>,
    /// The model's folder or GGUF file, which DoRA reads again. A model with random weights has none.
    model_path: Option<PathBuf>,
    max_rank: usize,
    /// Loaded adapters by digest. If an adapter is read again while its weights are still in use, the weights are
    /// shared.
    in_use: Mutex<HashMap<[u8; 32], Weak<AdapterWeights>>>,
}

/// The names of one module's tensors in an adapter's file.
#[derive(Default)]
struct ModuleTensors<'a> {
    a: Option<&'a str>,
    b: Option<&'a str>,
    magnitudes: Option<&'a str>,
}

/// An adapter whose file is open.
struct Source<'a> {
    config: AdapterConfig,
    file: &'a Path,
    tensors: &'a Checkpoint,
    /// The model's own weights, for DoRA.
    base: Option<Checkpoint>,
}

impl AdapterReader {
    pub(crate) fn new(targets: Arc<AdapterTargets>, model_path: Option<&Path>, max_rank: usize) -> Self {
        Self { targets, model_path: model_path.map(Path::to_owned), max_rank, in_use: Mutex::default() }
    }

    pub(crate) fn read(&self, folder: &Path) -> Result<Adapter, LoadError> {
        let config = AdapterConfig::read(folder)?;
        let file = &folder.join(WEIGHTS_FILE);
        if !file.exists() && folder.join(PICKLED_WEIGHTS_FILE).exists() {
            return Err(LoadError::new(
                file,
                format!("not found, and Hilt does not read {PICKLED_WEIGHTS_FILE}; save it as safetensors"),
            ));
        }
        let tensors = &Checkpoint::in_file(file, AdapterConfig::FILE)?;
        let base = if config.is_dora { Some(self.open_model(file)?) } else { None };
        let source = Source { config, file, tensors, base };

        let mut modules = BTreeMap::new();
        for (name, tensors) in source.tensors_by_module()? {
            let Some(target) = self.targets.find(name) else {
                source.refuse_unless_untrained(name, &tensors)?;
                continue;
            };
            let rank = source.config.rank(name);
            if rank > self.max_rank {
                return Err(source.error(format!("`{name}` has rank {rank}, but max_lora_rank is {}", self.max_rank)));
            }
            if modules.insert(target.stored_name.clone(), source.read_update(name, &tensors, target)?).is_some() {
                return Err(source.error(format!("it has the module `{name}` under two names")));
            }
        }
        if modules.is_empty() {
            return Err(source.error("it adapts none of the model's modules".into()));
        }
        Ok(self.share(AdapterWeights { targets: self.targets.clone(), modules }))
    }

    fn share(&self, weights: AdapterWeights) -> Adapter {
        let digest = weights.digest();
        let mut in_use = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        in_use.retain(|_, weights| weights.strong_count() > 0);
        let weights = in_use.get(&digest).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(weights));
        in_use.insert(digest, Arc::downgrade(&weights));
        Adapter::new(digest, weights)
    }

    /// Whether it was this reader that read an adapter.
    pub(crate) fn has_read(&self, adapter: &Adapter) -> bool {
        adapter.weights::<AdapterWeights>().is_some_and(|weights| Arc::ptr_eq(&weights.targets, &self.targets))
    }

    fn open_model(&self, adapter_file: &Path) -> Result<Checkpoint, LoadError> {
        let no_files = || LoadError::new(adapter_file, "use_dora needs the model's files, and its weights are random");
        Ok(open(self.model_path.as_ref().ok_or_else(no_files)?)?.1)
    }
}

impl Source<'_> {
    fn error(&self, cause: String) -> LoadError {
        LoadError::new(self.file, cause)
    }

    /// Sorts out names such as `base_model.model.model.layers.0.mlp.up_proj.lora_A.weight`.
    fn tensors_by_module(&self) -> Result<BTreeMap<&str, ModuleTensors<'_>>, LoadError> {
        let mut modules = BTreeMap::<_, ModuleTensors<'_>>::new();
        for name in self.tensors.names() {
            let unsupported = || {
                self.error(format!(
                    "the tensor `{name}` is not supported, since it is no low-rank update of a linear layer"
                ))
            };
            let (module, role) = name.rsplit_once(".lora_").ok_or_else(unsupported)?;
            let tensors = modules.entry(module.strip_prefix("base_model.model.").unwrap_or(module)).or_default();
            // Some trainers save the adapter's name too, as in `lora_A.default.weight`.
            let place = match role.split('.').next() {
                Some("A") if role.ends_with(".weight") => &mut tensors.a,
                Some("B") if role.ends_with(".weight") => &mut tensors.b,
                Some("magnitude_vector") if self.config.is_dora => &mut tensors.magnitudes,
                Some("magnitude_vector") => return Err(self.error(format!("it has `{name}`, but use_dora is not set"))),
                _ => return Err(unsupported()),
            };
            if let Some(other) = place.replace(name) {
                return Err(self.error(format!("it has both `{other}` and `{name}`; save one adapter in each folder")));
            }
        }
        Ok(modules)
    }

    /// Refuses a module that cannot be adapted, unless its `B` is all zeros, which changes nothing. Training on text
    /// leaves the modules of a vision encoder like that.
    fn refuse_unless_untrained(&self, module: &str, tensors: &ModuleTensors<'_>) -> Result<(), LoadError> {
        if tensors.b.is_some_and(|b| self.tensors.is_zero(b)) {
            return Ok(());
        }
        Err(self.error(format!(
            "the module `{module}` cannot be adapted. Either the adapter is for another model, or that is the output head, a router, a \
             routed expert, kv_b_proj, a part of a vision encoder, or a module that a GGUF file has split or reordered"
        )))
    }

    fn read_update(
        &self,
        module: &str,
        tensors: &ModuleTensors<'_>,
        target: &TargetModule,
    ) -> Result<ModuleUpdate, LoadError> {
        let read = |name: Option<&str>, role: &str, shape: &[usize]| {
            let name = name.ok_or_else(|| self.error(format!("`{module}` has no {role}")))?;
            self.read_finite(name, shape)
        };
        let [outputs, inputs] = target.shape;
        let rank = self.config.rank(module);
        let mut update = ModuleUpdate {
            rank,
            a: read(tensors.a, "lora_A", &[rank, inputs])?,
            b: read(tensors.b, "lora_B", &[outputs, rank])?,
            scale: self.config.scale(module),
            row_factors: Vec::new(),
        };
        if !update.scale.is_finite() {
            return Err(self.error(format!("the alpha of `{module}` is not finite")));
        }
        if let Some(base) = &self.base {
            let magnitudes = read(tensors.magnitudes, "lora_magnitude_vector", &[outputs])?.to_f32();
            let weights = base.matrix(&target.stored_name, outputs, inputs)?;
            update.row_factors =
                dora::row_factors(&weights, &update, &magnitudes).map_err(|error| self.error(error.to_string()))?;
        }
        Ok(update)
    }

    fn read_finite(&self, name: &str, shape: &[usize]) -> Result<Floats, LoadError> {
        let floats = self.tensors.floats(name, shape)?.read()?;
        if !floats.to_f32().iter().all(|value| value.is_finite()) {
            return Err(self.error(format!("`{name}` has numbers that are not finite")));
        }
        Ok(floats)
    }
}
