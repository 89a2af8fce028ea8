//! A model's size, from its config alone, for choosing a model before its weights are downloaded.
//!
//! [`Footprint`](crate::Footprint) is the closer estimate that a server makes once it has the weights' headers.

use std::path::Path;

use hilt_kernels::Quantization;

use crate::engine::StateConfig;
use crate::footprint::{activation_bytes, layer_kv_per_token};
use crate::gguf::is_gguf;
use crate::model::{self, Backbone, Checkpoint, ModelConfig, ModelSpec, Parameters, PoolingModel, StoredBits};
use crate::pooling::step_limits;
use crate::{EngineConfig, StartError, Task};

/// What a model will take in memory under one [`EngineConfig`]. It leaves out any vision encoder, draft model and adapters.
pub struct Sizing {
    task: Task,
    parameters: Parameters,
    storage: Storage,
    context: usize,
    activation_bytes: usize,
    /// One for each layer with a KV cache of its own.
    caches: Vec<LayerCache>,
    state_bytes: usize,
}

enum Storage {
    Safetensors(StoredBits),
    /// The header of a GGUF file has the size of every tensor.
    Gguf(Box<Checkpoint>),
}

struct LayerCache {
    bytes_per_token: usize,
    window: Option<usize>,
}

impl Sizing {
    /// Reads the `config.json` in a folder, or the header of a GGUF file. It fails, with the loader's own message, if the model is one
    /// that Hilt does not load.
    pub fn read(path: &Path, config: &EngineConfig) -> Result<Self, StartError> {
        config.validate()?;
        let task = Task::of(path, config.task)?;
        if task != Task::Generate {
            return Self::of_pooling_model(path, task, config);
        }
        let (spec, storage) = if is_gguf(path) {
            let (spec, checkpoint) = model::open(path)?;
            (spec, Storage::Gguf(Box::new(checkpoint)))
        } else {
            (ModelConfig::read(path)?.into_original(), Storage::Safetensors(StoredBits::of_decoder(path)?))
        };
        let shard = config.first_shard();
        shard.check(&spec).map_err(StartError::Config)?;
        let rows = config.max_num_tokens.min(EngineConfig::MAX_STEP_TOKENS);
        let ranks = config.tp_size;
        let caches = |spec: ModelSpec| {
            let of_layer = |(_, cache)| LayerCache {
                bytes_per_token: ranks * layer_kv_per_token(cache, config),
                window: cache.window,
            };
            spec.kv_caches().map(of_layer).collect()
        };
        Ok(Self {
            task,
            parameters: Parameters::of_decoder(&spec),
            storage,
            context: config.max_seq_len.map_or(spec.context, |len| len.min(spec.context)),
            activation_bytes: ranks * activation_bytes(rows, spec.hidden, spec.nominal_intermediate / ranks),
            caches: caches(shard.with_own_heads(&spec)),
            state_bytes: spec.layers.iter().filter_map(|layer| layer.mixer.state_len()).sum::<usize>()
                * size_of::<f32>(),
        })
    }

    fn of_pooling_model(folder: &Path, task: Task, config: &EngineConfig) -> Result<Self, StartError> {
        let model = PoolingModel::read(folder, config.task)?;
        let limits = step_limits(&model, config)?;
        let (parameters, stored) = match &model.backbone {
            Backbone::Encoder(spec) => (Parameters::of_encoder(spec), StoredBits::of_encoder(folder, spec)?),
            Backbone::Decoder(spec) => (Parameters::of_decoder(spec), StoredBits::of_decoder(folder)?),
        };
        Ok(Self {
            task,
            parameters,
            storage: Storage::Safetensors(stored),
            context: limits.context,
            activation_bytes: activation_bytes(limits.rows, limits.hidden, model.intermediate()),
            caches: Vec::new(),
            state_bytes: 0,
        })
    }

    /// What the model does.
    pub fn task(&self) -> Task {
        self.task
    }

    /// How many weights it has.
    pub fn parameters(&self) -> usize {
        self.parameters.total()
    }

    /// How many of them a token goes through. In a mixture of experts that is fewer than all.
    pub fn active_parameters(&self) -> usize {
        self.parameters.active()
    }

    /// The longest sequence that it takes.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The name of the checkpoint's own quantization, if it has one. [`EngineConfig::quantization`] leaves such weights as they are.
    pub fn stored_quantization(&self) -> Option<&str> {
        match &self.storage {
            Storage::Safetensors(stored) => stored.quantization.as_deref(),
            Storage::Gguf(checkpoint) => checkpoint.has_encoded_weights().then_some("GGUF"),
        }
    }

    /// The size of its weights, if they are rounded in this way at load.
    pub fn weight_bytes(&self, quantization: Quantization) -> usize {
        match &self.storage {
            Storage::Safetensors(stored) => self.parameters.bytes(stored, quantization),
            Storage::Gguf(checkpoint) => checkpoint.loaded_bytes(quantization),
        }
    }

    /// The size of the buffers that a full step computes in.
    pub fn activation_bytes(&self) -> usize {
        self.activation_bytes
    }

    /// The KV that one token takes in all layers. It is 0 for a model that keeps none between steps.
    pub fn kv_per_token(&self) -> usize {
        self.caches.iter().map(|cache| cache.bytes_per_token).sum()
    }

    /// The longest sliding window that is shorter than the context, if a layer has one. Past it, each token takes less KV.
    pub fn sliding_window(&self) -> Option<usize> {
        self.caches.iter().filter_map(|cache| cache.window).filter(|&window| window < self.context).max()
    }

    /// The recurrent state that a sequence has, whatever its length. Only hybrid models have any.
    pub fn state_bytes(&self) -> usize {
        self.state_bytes
    }

    /// The cache that a running sequence of this many tokens holds. A layer with a sliding window keeps only that window, and a sequence
    /// has two copies of its recurrent state.
    pub fn sequence_bytes(&self, tokens: usize) -> usize {
        let of_layer =
            |cache: &LayerCache| cache.bytes_per_token * cache.window.map_or(tokens, |window| window.min(tokens));
        self.caches.iter().map(of_layer).sum::<usize>() + StateConfig::SLOTS_PER_SEQUENCE * self.state_bytes
    }
}
