//! Counts a model's weights from its config alone. Norms and biases are left out: they are well under a thousandth of a real model.

use std::path::Path;

use hilt_kernels::Quantization;
use serde_json::{Map, Value};

use super::checkpoint::stored_quantization;
use super::encoder_spec::EncoderSpec;
use super::spec::{ExpertStorage, ModelSpec};
use crate::files::{LoadError, read_json};

/// Four bits for each weight, and a byte for the scale of each 32.
const MXFP4_BITS: f64 = 4.25;

/// How many weights of each kind a model has.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Parameters {
    /// In the linear layers, the output head apart.
    matrices: usize,
    /// In experts that the family always stores in MXFP4.
    mxfp4_experts: usize,
    /// In the embedding tables and the output head.
    tables: usize,
    /// In the experts that a token is not routed to.
    idle: usize,
}

/// How many bits a weight takes in memory, scales included, if it is not rounded at load.
#[derive(Clone, Debug)]
pub(crate) struct StoredBits {
    pub(crate) matrices: f64,
    pub(crate) tables: f64,
    /// The checkpoint's own quantization, such as `awq`. Such weights are never rounded again.
    pub(crate) quantization: Option<String>,
    /// Whether the tables are rounded to eight bits when the matrices are quantized at load.
    pub(crate) rounds_tables: bool,
}

impl StoredBits {
    pub(crate) fn of_decoder(folder: &Path) -> Result<Self, LoadError> {
        let float_bits = if is_saved_in_f32(folder)? { 32.0 } else { 16.0 };
        let (quantization, quantized_bits) = stored_quantization(folder)?.unzip();
        Ok(Self {
            matrices: quantized_bits.unwrap_or(float_bits),
            tables: float_bits,
            quantization,
            rounds_tables: true,
        })
    }

    /// An encoder's tables are always in f32, and its matrices are narrowed to 16 bits unless it needs the precision.
    pub(crate) fn of_encoder(folder: &Path, spec: &EncoderSpec) -> Result<Self, LoadError> {
        let matrices = if spec.keeps_f32 && is_saved_in_f32(folder)? { 32.0 } else { 16.0 };
        Ok(Self { matrices, tables: 32.0, quantization: None, rounds_tables: false })
    }
}

fn is_saved_in_f32(folder: &Path) -> Result<bool, LoadError> {
    let config: Map<String, Value> = read_json(&folder.join("config.json"))?;
    Ok(["dtype", "torch_dtype"].iter().find_map(|&key| config.get(key)?.as_str()) == Some("float32"))
}

impl Parameters {
    pub(crate) fn of_decoder(spec: &ModelSpec) -> Self {
        let table_copies = if spec.tied_embeddings { 1 } else { 2 };
        let mut counts = Self { tables: table_copies * spec.vocab * spec.hidden, ..Self::default() };
        if let Some(embeddings) = spec.per_layer_embeddings {
            let width = spec.layers.len() * embeddings.width;
            counts.tables += embeddings.vocab * width;
            counts.matrices += spec.hidden * width;
        }
        for layer in &spec.layers {
            counts.matrices += spec.dense_weights(layer);
            let Some(experts) = layer.mlp.experts() else { continue };
            let router = experts.count * spec.hidden;
            counts.matrices += router;
            let per_expert = experts.expert.weights(experts.width(spec.hidden));
            match experts.storage {
                ExpertStorage::InterleavedMxfp4 => counts.mxfp4_experts += experts.count * per_expert,
                _ => counts.matrices += experts.count * per_expert,
            }
            counts.idle += (experts.count - experts.routing.top_k) * per_expert;
        }
        counts
    }

    pub(crate) fn of_encoder(spec: &EncoderSpec) -> Self {
        let mlp_matrices = if spec.is_gated { 3 } else { 2 };
        let per_layer = spec.hidden * (4 * spec.hidden + mlp_matrices * spec.intermediate);
        let table_rows = spec.vocab + spec.positions.map_or(0, |positions| positions.rows) + spec.token_types;
        Self { matrices: spec.layers.len() * per_layer, tables: table_rows * spec.hidden, ..Self::default() }
    }

    pub(crate) fn total(self) -> usize {
        self.matrices + self.mxfp4_experts + self.tables
    }

    pub(crate) fn active(self) -> usize {
        self.total() - self.idle
    }

    /// Their size in memory. The widths of rounded weights allow for the scales, as those of `Checkpoint::loaded_bytes` do.
    pub(crate) fn bytes(self, stored: &StoredBits, quantization: Quantization) -> usize {
        let matrix_bits = match quantization {
            _ if stored.quantization.is_some() => stored.matrices,
            Quantization::None => stored.matrices,
            Quantization::Int4 => 5.0,
            _ => 9.0,
        };
        let table_bits = if stored.rounds_tables && quantization != Quantization::None { 9.0 } else { stored.tables };
        let parts = [(self.matrices, matrix_bits), (self.mxfp4_experts, MXFP4_BITS), (self.tables, table_bits)];
        parts.into_iter().map(|(count, bits)| (count as f64 * bits / 8.0) as usize).sum()
    }
}
