//! Moves named tensors from a checkpoint onto a device.

use hilt_kernels::{
    Activation, Device, Dtype, EncodedSource, Format, Gate, MatrixSource, Quantization, SegmentNorm, Storage,
};

use super::projection::Projection;
use super::scratch::ScratchPlan;
use crate::error::StartError;
use crate::files::LoadError;
use crate::model::adapter::{AdapterTargets, TargetModule};
use crate::model::checkpoint::{Checkpoint, FloatTensor, StoredMatrix, TensorBytes};
use crate::model::selection::Selection;
use crate::model::shard::Shard;
use crate::model::spec::ModelSpec;

/// Totals of the weights that one token goes through, in the form that the device keeps them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WeightTotals {
    pub(crate) bytes: f64,
    /// How many of them are bf16.
    pub(crate) bf16: f64,
    pub(crate) f16: f64,
    /// How many are other floats, which are widened to `f32`.
    pub(crate) other_floats: f64,
    pub(crate) integers: f64,
}

impl WeightTotals {
    /// The number of weights, which is also the multiply-adds per token.
    pub(crate) fn count(self) -> f64 {
        self.bf16 + self.f16 + self.other_floats + self.integers
    }

    fn add(&mut self, storage: Storage, rows: f64, inputs: usize) {
        self.bytes += rows * storage.packed_row_bytes(inputs) as f64;
        let count = match storage {
            Storage::Plain(Format::Float(Dtype::Bf16)) => &mut self.bf16,
            Storage::Plain(Format::Float(Dtype::F16)) => &mut self.f16,
            _ if storage.is_integer() => &mut self.integers,
            _ => &mut self.other_floats,
        };
        *count += rows * inputs as f64;
    }
}

/// How a family's checkpoints differ from the names that the layers ask for.
pub(crate) trait Renames {
    /// Each pair is a substring of a name that the layers ask for, and its replacement in the checkpoints.
    fn renames(&self) -> &[(&'static str, &'static str)];

    /// Like `renames`, for the names used in LoRA adapters.
    fn class_renames(&self) -> &[(&'static str, &'static str)] {
        self.renames()
    }
}

impl Renames for ModelSpec {
    fn renames(&self) -> &[(&'static str, &'static str)] {
        &self.renames
    }

    fn class_renames(&self) -> &[(&'static str, &'static str)] {
        &self.class_renames
    }
}

/// Loads a layer's tensors. Names are relative to a module, such as `model.layers.3.self_attn`.
pub(crate) struct Loader<'a, D, M = ModelSpec> {
    pub(super) device: &'a mut D,
    pub(super) scratch: &'a mut ScratchPlan,
    totals: &'a mut WeightTotals,
    /// The share of tokens that go through the matrices that it loads.
    pub(super) usage: f64,
    pub(super) model: &'a M,
    /// The part of each layer that is loaded.
    pub(crate) shard: Shard,
    /// How matrices are quantized as they load.
    pub(super) quantization: Quantization,
    /// If set, each [`Linear`](super::linear::Linear) that it loads is listed here, and can be adapted.
    pub(crate) adapter_targets: Option<&'a mut AdapterTargets>,
    /// Whether unquantized matrices are also loaded in encoded form, so that a device can run them in one kernel with
    /// quantized ones.
    encodes_all: bool,
    checkpoint: &'a Checkpoint,
    /// The module's name with a dot after it, or nothing at the top.
    prefix: String,
}

impl<'a, D: Device, M: Renames> Loader<'a, D, M> {
    pub(crate) fn new(
        device: &'a mut D,
        scratch: &'a mut ScratchPlan,
        totals: &'a mut WeightTotals,
        checkpoint: &'a Checkpoint,
        model: &'a M,
        quantization: Quantization,
    ) -> Self {
        Self {
            device,
            scratch,
            totals,
            usage: 1.0,
            model,
            shard: Shard::default(),
            quantization,
            adapter_targets: None,
            encodes_all: false,
            checkpoint,
            prefix: String::new(),
        }
    }

    /// A loader for a module inside this one.
    pub(crate) fn within(&mut self, module: &str) -> Loader<'_, D, M> {
        Loader { prefix: format!("{}{module}.", self.prefix), ..self.with_quantization(self.quantization) }
    }

    /// A loader for the same module with a different quantization.
    pub(super) fn with_quantization(&mut self, quantization: Quantization) -> Loader<'_, D, M> {
        Loader {
            device: self.device,
            scratch: self.scratch,
            totals: self.totals,
            usage: self.usage,
            model: self.model,
            shard: self.shard,
            quantization,
            adapter_targets: self.adapter_targets.as_deref_mut(),
            encodes_all: self.encodes_all,
            checkpoint: self.checkpoint,
            prefix: self.prefix.clone(),
        }
    }

    /// A loader for the same module whose matrices can all be run by one kernel, if any of `modules` is quantized.
    pub(super) fn for_one_kernel(&mut self, mut modules: impl Iterator<Item = String>) -> Loader<'_, D, M> {
        let encodes_all = modules.any(|module| self.is_quantized(&module));
        Loader { encodes_all, ..self.with_quantization(self.quantization) }
    }

    /// A loader for the same module, which disables LoRA adapters unless `is_adaptable` is set.
    pub(super) fn adaptable_if(&mut self, is_adaptable: bool) -> Loader<'_, D, M> {
        let mut loader = self.with_quantization(self.quantization);
        loader.adapter_targets.take_if(|_| !is_adaptable);
        loader
    }

    /// The whole name that this family's checkpoints give a module or a tensor.
    fn full_name(&self, name: &str) -> String {
        self.renamed(name, self.model.renames())
    }

    fn renamed(&self, name: &str, renames: &[(&str, &str)]) -> String {
        // With a dot at the end, a rename such as `.gate.` matches the name of that module as well as its tensors'.
        let mut full_name = format!("{}{name}.", self.prefix);
        for (usual, own) in renames {
            full_name = full_name.replace(usual, own);
        }
        full_name.pop();
        full_name
    }

    pub(super) fn has_tensor(&self, name: &str) -> bool {
        self.checkpoint.has(&self.full_name(name))
    }

    pub(super) fn has_shape(&self, name: &str, shape: &[usize]) -> bool {
        self.checkpoint.has_shape(&self.full_name(name), shape)
    }

    pub(super) fn has_matrix(&self, module: &str) -> bool {
        self.checkpoint.has_matrix(&self.full_name(module))
    }

    pub(super) fn is_quantized(&self, module: &str) -> bool {
        self.checkpoint.is_quantized(&self.full_name(module))
    }

    pub(super) fn floats(&self, name: &str, shape: &[usize]) -> Result<FloatTensor<'a>, LoadError> {
        self.checkpoint.floats(&self.full_name(name), shape)
    }

    pub(super) fn transposed_matrix(
        &self,
        module: &str,
        [rows, inputs]: [usize; 2],
    ) -> Result<StoredMatrix<'a>, LoadError> {
        self.checkpoint.transposed_matrix(&self.full_name(module), rows, inputs)
    }

    pub(super) fn bytes(&self, name: &str, shape: &[usize]) -> Result<TensorBytes<'a>, LoadError> {
        self.checkpoint.bytes(&self.full_name(name), shape)
    }

    /// Reads a small tensor to the host.
    pub(super) fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, LoadError> {
        self.floats(name, shape)?.to_f32()
    }

    /// Reads a scale for keys or values in FP8.
    pub(super) fn kv_scale(&self, name: &str) -> Result<f32, LoadError> {
        self.checkpoint.kv_scale(&self.full_name(name))
    }

    pub(super) fn vector(&mut self, name: &str, len: usize) -> Result<D::Vector, StartError> {
        let values = self.values(name, &[len])?;
        Ok(self.device.load_vector(&values)?)
    }

    /// Loads only these elements of a vector.
    pub(super) fn part_of_vector(&mut self, name: &str, own: &Selection) -> Result<D::Vector, StartError> {
        let values = self.values(name, &[own.whole_len()])?;
        Ok(self.device.load_vector(&own.of(&values))?)
    }

    /// Marks a module as deliberately unused, in case the checkpoint has it.
    pub(crate) fn skip(&self, module: &str) {
        self.checkpoint.skip(&self.full_name(module));
    }

    /// Loads linear modules that share an input, fused into one matrix. Each is given by its name and its number of
    /// outputs.
    pub(super) fn linear(
        &mut self,
        modules: &[(&str, usize)],
        inputs: usize,
        has_bias: bool,
        gate: Option<Activation>,
    ) -> Result<D::Matrix, StartError> {
        let projections = self.projections(modules, inputs, has_bias)?;
        self.fuse(projections, gate)
    }

    /// Finds several linear modules that share an input, without loading them.
    pub(super) fn projections(
        &self,
        modules: &[(&str, usize)],
        inputs: usize,
        has_bias: bool,
    ) -> Result<Vec<Projection<'a>>, LoadError> {
        modules.iter().map(|&(module, outputs)| self.projection(module, [outputs, inputs], has_bias)).collect()
    }

    /// Finds a linear module, which can be changed before it is loaded with [`fuse`](Self::fuse).
    pub(super) fn projection(
        &self,
        module: &str,
        [outputs, inputs]: [usize; 2],
        has_bias: bool,
    ) -> Result<Projection<'a>, LoadError> {
        let stored_name = self.full_name(module);
        let weights = self.checkpoint.matrix(&stored_name, outputs, inputs)?;
        let bias = if has_bias { self.values(&format!("{module}.bias"), &[outputs])? } else { Vec::new() };
        let class_name = self.renamed(module, self.model.class_renames());
        Ok(Projection { weights, module: TargetModule::new(stored_name, class_name, [outputs, inputs], bias) })
    }

    /// Loads projections that have the same input as one matrix. Either all have a bias, or none has.
    pub(super) fn fuse(
        &mut self,
        projections: Vec<Projection<'_>>,
        gate: Option<Activation>,
    ) -> Result<D::Matrix, StartError> {
        let mut parts = Vec::new();
        let mut bias = Vec::new();
        for projection in projections {
            bias.extend(projection.bias());
            parts.push(projection.weights);
        }
        // Only a device that supports quantized checkpoints has to accept parts that are stored in different formats.
        let parts = match self.checkpoint.has_encoded_weights() {
            true => StoredMatrix::merge_neighbours(parts),
            false => vec![StoredMatrix::concatenated(parts)],
        };
        self.matrix(&parts, (!bias.is_empty()).then_some(&bias), gate)
    }

    /// Loads `[heads][outputs][inputs]` weights as a matrix for each head, kept in `dtype`.
    pub(super) fn head_matrix(
        &mut self,
        weights: &[f32],
        [heads, inputs]: [usize; 2],
        dtype: Dtype,
    ) -> Result<D::Matrix, StartError> {
        let rows = weights.len() / inputs;
        let format = Format::Float(dtype);
        self.totals.add(Storage::Plain(format), self.usage * rows as f64, inputs);
        let read = |first_row: usize, out: &mut [u8]| {
            out.copy_from_slice(&dtype.encode(&weights[first_row * inputs..][..out.len() / dtype.size()]));
            Ok(())
        };
        let source = MatrixSource {
            format,
            rows,
            inputs,
            read: &read,
            bias: None,
            gate: None,
            quantization: Quantization::None,
        };
        Ok(self.device.load_head_matrix(&source, heads)?)
    }

    /// Loads one matrix from its parts.
    pub(super) fn matrix(
        &mut self,
        parts: &[StoredMatrix<'_>],
        bias: Option<&[f32]>,
        gate: Option<Activation>,
    ) -> Result<D::Matrix, StartError> {
        match gate {
            None => self.pack(parts, bias, None),
            Some(Activation::Gate(gate)) => self.pack(parts, bias, Some(gate)),
            // The packed layout is the same for every gate, so pack for SwiGLU and then set the real activation.
            Some(activation) => {
                let mut matrix = self.pack(parts, bias, Some(Gate::SwiGlu))?;
                self.device.set_activation(&mut matrix, activation)?;
                Ok(matrix)
            }
        }
    }

    fn pack(
        &mut self,
        parts: &[StoredMatrix<'_>],
        bias: Option<&[f32]>,
        gate: Option<Gate>,
    ) -> Result<D::Matrix, StartError> {
        let inputs = parts[0].inputs;
        let quantization = self.quantization;
        for part in parts {
            self.totals.add(part.storage.quantized(quantization), self.usage * part.rows as f64, inputs);
        }
        if let &[StoredMatrix { storage: Storage::Plain(format), rows, ref read, .. }] = parts
            && !self.encodes_all
        {
            return Ok(self.device.load_matrix(&MatrixSource {
                format,
                rows,
                inputs,
                read,
                bias,
                gate,
                quantization,
            })?);
        }
        let parts: Vec<_> = parts.iter().map(StoredMatrix::as_part).collect();
        Ok(self.device.load_encoded_matrix(&EncodedSource { parts: &parts, inputs, bias, gate, quantization })?)
    }
}

impl<D: Device> Loader<'_, D> {
    /// Loads the RMS norm that is in this module.
    pub(super) fn norm(&mut self, module: &str, width: usize) -> Result<SegmentNorm<D::Vector>, StartError> {
        self.scaled_norm(module, width, 1.0)
    }

    /// Like `norm`, with the output multiplied by `factor`.
    pub(super) fn scaled_norm(
        &mut self,
        module: &str,
        width: usize,
        factor: f32,
    ) -> Result<SegmentNorm<D::Vector>, StartError> {
        self.part_of_norm(module, &Selection::all(width), factor)
    }

    /// Loads an RMS norm for only the selected columns.
    pub(super) fn part_of_norm(
        &mut self,
        module: &str,
        own: &Selection,
        factor: f32,
    ) -> Result<SegmentNorm<D::Vector>, StartError> {
        let mut weights = own.of(&self.values(&format!("{module}.weight"), &[own.whole_len()])?);
        let offset = if self.model.norms_add_one { 1.0 } else { 0.0 };
        for weight in &mut weights {
            *weight = (*weight + offset) * factor;
        }
        self.norm_with_weights(&weights)
    }

    pub(super) fn norm_with_weights(&mut self, weights: &[f32]) -> Result<SegmentNorm<D::Vector>, StartError> {
        Ok(SegmentNorm { weight: self.device.load_vector(weights)?, width: weights.len(), eps: self.model.norm_eps })
    }
}
