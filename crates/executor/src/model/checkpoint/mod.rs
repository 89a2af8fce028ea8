//! A model's tensors by name, whatever files they are in and however they are quantized.
//!
//! Each file format implements `TensorSource`, which looks tensors up by their `transformers` names. The layers load
//! through [`Checkpoint`], which presents any matrix as a [`StoredMatrix`] whose rows a device can read.

mod columns;
mod ggml;
mod gguf;
mod indices;
mod matrix;
mod multimodal;
mod quantized;
mod random;
mod safetensors;
mod shards;
mod store;
mod tensor;
#[cfg(test)]
mod tests;

use std::path::Path;

use hilt_kernels::Quantization;

use self::ggml::BlockType;
use self::gguf::GgufTensors;
pub(super) use self::gguf::{GgufLayout, LONG_ROPE_FACTORS, ROPE_DIVISORS, check_tensor, rope_factors};
pub(super) use self::matrix::StoredMatrix;
use self::multimodal::{is_for_images, is_for_text};
pub use self::quantized::QUANTIZATION_FILES;
use self::quantized::{Module, PACKED_WEIGHTS, Scheme, is_quantized_tensor, read_scheme};
pub(super) use self::quantized::{QUANT_METHODS, QuantizationKeys, check_scheme, quant_method};
use self::random::RandomTensors;
use self::safetensors::SafetensorsFiles;
pub use self::shards::{
    WEIGHTS_FILE, WEIGHTS_INDEX, check_safetensors, is_index, shard_files, text_shard_files, weights_candidates,
};
use self::store::TensorStore;
use self::tensor::{ElementType, StoredTensor};
pub(super) use self::tensor::{FloatTensor, Floats, TensorBytes, interleaved_row};
use crate::LoadProgress;
use crate::files::LoadError;
use crate::gguf::Gguf;

/// Suffixes of stored tensors that need not be loaded. Old checkpoints hold the rope's frequencies or a list of
/// positions, which are always recomputed. The rest are a matrix's own shape, activation scales (which Hilt computes at
/// run time), and KV scales (which only an FP8 cache reads).
const NEEDLESS: [&str; 15] = [
    "rotary_emb.inv_freq",
    "embeddings.position_ids",
    "embeddings.token_type_ids",
    ".weight_shape",
    "_proj_shape",
    ".input_scale",
    ".activation_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    "t2d", // An Eagle3 head needs this inverse of `d2t` only for training.
];

/// The method that the config in `folder` says that the model is quantized with, and about how many bits a weight then takes.
pub(super) fn stored_quantization(folder: &Path) -> Result<Option<(String, f64)>, LoadError> {
    Ok(read_scheme(folder)?.map(|scheme| (scheme.method.to_string(), scheme.bits_per_weight())))
}

pub(crate) struct Checkpoint {
    tensors: TensorStore,
    kind: Kind,
}

enum Kind {
    Safetensors(Option<Scheme>),
    Gguf { has_blocks: bool },
}

impl Checkpoint {
    /// Opens the weights in a model's folder, except those of any image or audio encoder.
    pub(crate) fn in_folder(folder: &Path) -> Result<Self, LoadError> {
        let checkpoint = Self::part_of_folder(folder, is_for_text)?;
        if folder.join("adapter_config.json").exists() {
            tracing::warn!("the adapter in {} is not applied; serve it with --lora-modules", folder.display());
        }
        Ok(checkpoint)
    }

    /// Opens the vision encoder's weights in a model's folder.
    pub(super) fn of_vision_encoder(folder: &Path) -> Result<Self, LoadError> {
        Self::part_of_folder(folder, is_for_images)
    }

    fn part_of_folder(folder: &Path, is_wanted: fn(&str) -> bool) -> Result<Self, LoadError> {
        let tensors = TensorStore::new(SafetensorsFiles::open(folder, is_wanted)?, "config.json");
        let is_quantized = tensors.names().any(is_quantized_tensor);
        let kind = Kind::Safetensors(if is_quantized { read_scheme(folder)? } else { None });
        Ok(Self { tensors, kind })
    }

    /// Opens one safetensors file of plain floats. `settings` names the config file that determines their shapes, for
    /// error messages.
    pub(super) fn in_file(file: &Path, settings: &'static str) -> Result<Self, LoadError> {
        let tensors = TensorStore::new(SafetensorsFiles::open_one(file)?, settings);
        Ok(Self { tensors, kind: Kind::Safetensors(None) })
    }

    pub(super) fn in_gguf(file: Gguf, layout: GgufLayout) -> Self {
        let has_blocks = file.tensors.values().any(|tensor| BlockType::of(tensor.ggml_type).is_some());
        let draft_blocks = layout.draft_blocks.clone();
        let tensors = TensorStore::new(GgufTensors { file, layout }, "the header");
        for block in draft_blocks {
            tensors.skip(&format!("model.layers.{block}"));
        }
        Self { tensors, kind: Kind::Gguf { has_blocks } }
    }

    /// A checkpoint that generates random values for any tensor requested. Its embeddings are no larger than
    /// `largest_embedding`.
    pub(crate) fn random(largest_embedding: f32) -> Self {
        let tensors = TensorStore::new(RandomTensors { largest_embedding }, "the config");
        Self { tensors, kind: Kind::Safetensors(None) }
    }

    /// Keeps `progress`, if there is one, up to date as its tensors are loaded.
    pub(crate) fn reporting_to(mut self, progress: Option<&LoadProgress>) -> Self {
        if let Some(progress) = progress {
            self.tensors.report_to(progress.clone());
        }
        self
    }

    /// Whether it has matrices that only a device with `Operation::EncodedWeights` can take.
    pub(crate) fn has_encoded_weights(&self) -> bool {
        matches!(self.kind, Kind::Safetensors(Some(_)) | Kind::Gguf { has_blocks: true })
    }

    /// The names of the stored tensors.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.names()
    }

    /// Whether the files hold this tensor.
    pub(super) fn has(&self, name: &str) -> bool {
        self.tensors.has(name)
    }

    /// Whether the files hold this tensor with this shape.
    pub(super) fn has_shape(&self, name: &str, shape: &[usize]) -> bool {
        self.tensors.peek(name, shape).is_ok_and(|tensor| tensor.shape == shape)
    }

    /// Whether any tensor's name has this part, which is written with a dot at each end, as in `.mlp.`.
    pub(super) fn has_name_with(&self, part: &str) -> bool {
        self.tensors.names().any(|name| format!(".{name}.").contains(part))
    }

    /// Whether the files hold the weights of this linear module, in any format.
    pub(super) fn has_matrix(&self, module: &str) -> bool {
        PACKED_WEIGHTS.iter().chain(&["weight"]).any(|tensor| self.has(&format!("{module}.{tensor}")))
    }

    /// Whether this linear module's weights are stored as anything other than plain floats.
    pub(super) fn is_quantized(&self, module: &str) -> bool {
        let weight = self.tensors.peek(&format!("{module}.weight"), &[]);
        let is_float = weight.is_ok_and(|weight| matches!(weight.element, ElementType::Float(_)));
        !is_float && self.has_matrix(module)
    }

    /// The weights of a linear module, such as `lm_head`, however they are stored.
    pub(super) fn matrix(&self, module: &str, rows: usize, inputs: usize) -> Result<StoredMatrix<'_>, LoadError> {
        let name = format!("{module}.weight");
        match &self.kind {
            Kind::Safetensors(Some(scheme)) => {
                let stored = &Module { tensors: &self.tensors, scheme, name: module, rows, inputs };
                if self.is_quantized(module) {
                    return quantized::matrix(stored);
                }
                quantized::check_plain(stored)?;
            }
            Kind::Safetensors(None) if self.is_quantized(module) => {
                if let Some(sign) = self.tensors.names().find(|name| is_quantized_tensor(name)) {
                    return Err(self
                        .tensors
                        .error(sign, "shows quantized weights, but config.json has no quantization_config"));
                }
            }
            Kind::Safetensors(None) => {}
            Kind::Gguf { .. } => {
                if let StoredTensor { element: ElementType::Blocks(blocks), bytes, .. } =
                    self.tensors.take(&name, &[rows, inputs])?
                {
                    return Ok(StoredMatrix::of_blocks(self.tensors.stored_name(&name), blocks, bytes, [rows, inputs]));
                }
            }
        }
        Ok(StoredMatrix::row_major(self.floats(&name, &[rows, inputs])?, rows, inputs))
    }

    /// Like `matrix`, for a module whose weights are stored as `[inputs, rows]`, in floats or in FP8.
    pub(super) fn transposed_matrix(
        &self,
        module: &str,
        rows: usize,
        inputs: usize,
    ) -> Result<StoredMatrix<'_>, LoadError> {
        match &self.kind {
            Kind::Safetensors(Some(scheme)) if self.is_quantized(module) => {
                quantized::transposed_fp8(&Module { tensors: &self.tensors, scheme, name: module, rows, inputs })
            }
            _ => StoredMatrix::transposed(&self.floats(&format!("{module}.weight"), &[inputs, rows])?, rows, inputs),
        }
    }

    /// A tensor of any floating-point type, which must have this shape.
    pub(super) fn floats(&self, name: &str, shape: &[usize]) -> Result<FloatTensor<'_>, LoadError> {
        let StoredTensor { bytes, element, .. } = self.tensors.take(name, shape)?;
        match element {
            ElementType::Float(dtype) => Ok(FloatTensor { bytes, dtype }),
            other => Err(self.tensors.error(name, format!("has the type {other}; supported: BF16, F16, F32"))),
        }
    }

    /// Reads an FP8 scale for keys or values. Most such tensors hold one number. If there is one per head, the largest
    /// is used.
    pub(super) fn kv_scale(&self, name: &str) -> Result<f32, LoadError> {
        let scales = self.floats(name, &self.tensors.peek(name, &[])?.shape)?.to_f32()?;
        if scales.is_empty() || !scales.iter().all(|scale| scale.is_normal() && *scale > 0.0) {
            return Err(self.tensors.error(name, "must be a positive, finite scale"));
        }
        let factor = if let Kind::Safetensors(Some(scheme)) = &self.kind { scheme.kv_scale_factor } else { 1.0 };
        Ok(factor * scales.into_iter().fold(0.0, f32::max))
    }

    /// A tensor of bytes, which must have this shape.
    pub(super) fn bytes(&self, name: &str, shape: &[usize]) -> Result<TensorBytes<'_>, LoadError> {
        self.tensors.typed(name, &ElementType::Byte, shape)
    }

    /// About how many bytes its tensors take on a device.
    pub(crate) fn loaded_bytes(&self, quantization: Quantization) -> usize {
        let bytes = |name: &str| {
            let StoredTensor { bytes, element, shape } = self.tensors.peek(name, &[]).ok()?;
            let is_table = ["embed", "embd", "lm_head"].iter().any(|part| name.contains(part));
            // The extra bit per weight allows for the scales. Embedding tables and output heads are never quantized
            // below eight bits.
            let bits = match (element, quantization) {
                (ElementType::Float(_), Quantization::Int4) if shape.len() > 1 && !is_table => 5,
                (ElementType::Float(_), rounded) if shape.len() > 1 && rounded != Quantization::None => 9,
                _ => return Some(bytes.len()),
            };
            Some(shape.iter().product::<usize>() * bits / 8)
        };
        self.tensors.names().filter_map(bytes).sum()
    }

    /// A few bytes sampled from all over the model, as a quick fingerprint.
    pub(super) fn samples(&self) -> Result<Vec<u8>, LoadError> {
        self.tensors.samples()
    }

    /// Checksums that change if any tensor changes, or how it is interpreted. This reads the whole checkpoint.
    pub(crate) fn checksums(&self) -> Result<Vec<u8>, LoadError> {
        let mut checksums = self.tensors.checksums()?;
        if let Kind::Safetensors(Some(scheme)) = &self.kind {
            checksums.extend(format!("{scheme:?}").bytes());
        }
        Ok(checksums)
    }

    /// Marks this module's tensors as used, if there are any.
    pub(super) fn skip(&self, module: &str) {
        self.tensors.skip(module);
    }

    /// Tensors that are left over after loading suggest that the settings belong to another model. A GGUF file has only
    /// what its model computes with, so there they are an error, as they are in llama.cpp.
    pub(crate) fn check_unused_tensors(&self) -> Result<(), LoadError> {
        let mut unused = self.tensors.unused();
        unused.retain(|name| !NEEDLESS.iter().any(|end| name.ends_with(end)) && !self.is_zero_bias(name));
        let Some(first) = unused.first() else { return Ok(()) };
        let lack = format!("no place for {} of the stored tensors, such as `{first}`", unused.len());
        if matches!(self.kind, Kind::Gguf { .. }) {
            return Err(LoadError::new(self.tensors.path(), format!("its architecture has {lack}")));
        }
        tracing::warn!("config.json has {lack}");
        Ok(())
    }

    /// Some quantizers give every linear layer a bias, and leave it at zero where the model has none.
    fn is_zero_bias(&self, name: &str) -> bool {
        name.ends_with(".bias") && self.is_zero(name)
    }

    /// Whether this tensor exists and all its bits are zero.
    pub(super) fn is_zero(&self, name: &str) -> bool {
        let bytes = || self.tensors.peek(name, &[])?.bytes.read_all();
        bytes().is_ok_and(|bytes| bytes.iter().all(|&byte| byte == 0))
    }
}
