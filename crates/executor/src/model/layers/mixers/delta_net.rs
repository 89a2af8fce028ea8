//! Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next.

use hilt_kernels::{Convolution, Device, GatedNorm, Quantization, Recurrence, RecurrentHeads, UpdateRule, Write};

use super::Mixer;
use super::recurrent::{load_convolution, load_recurrence};
use crate::error::StartError;
use crate::files::LoadError;
use crate::model::layers::linear::Linear;
use crate::model::layers::loader::Loader;
use crate::model::layers::projection::Projection;
use crate::model::layers::scratch::{BufferId, Context};
use crate::model::selection::Selection;
use crate::model::spec::DeltaNetSpec;

pub(super) struct DeltaNet<D: Device> {
    /// Gives the queries, the keys, the values, and then `z`, the output's gates.
    in_proj_qkvz: Linear<D>,
    /// Gives each value head's beta, and then each one's time step.
    in_proj_ba: Linear<D>,
    conv1d: Convolution<D::Vector>,
    recurrence: Recurrence<D::Vector>,
    norm: GatedNorm<D::Vector>,
    out_proj: Linear<D>,
    /// The buffers for the outputs of `in_proj_qkvz` and `in_proj_ba`.
    qkvz: BufferId,
    ba: BufferId,
    /// `[tokens, queries + keys + values]`.
    convolved: BufferId,
    /// `[tokens, values]`.
    mixed: BufferId,
}

impl<D: Device> DeltaNet<D> {
    pub(super) fn load(
        loader: &mut Loader<'_, D>,
        spec: DeltaNetSpec,
        state_offset: usize,
    ) -> Result<Self, StartError> {
        let heads = spec.heads;
        // An adapter has the value heads in the order of `transformers`, and a GGUF file may have them in another.
        let loader = &mut loader.adaptable_if(!heads.is_tiled || heads.key == heads.value);
        let own_heads = loader.shard.value_heads(heads);
        let keys = loader.shard.heads(heads.key).widened(heads.key_dim);
        let values = own_heads.widened(heads.value_dim);
        let qkv = Selection::concat(&[&keys, &keys, &values]);
        let qkv_width = qkv.count();
        let value_width = values.count();
        let qkvz = Projection::select_among(find_qkvz(loader, spec)?, &Selection::concat(&[&qkv, &values]));
        let ba = Projection::select_among(find_ba(loader, spec)?, &Selection::concat(&[&own_heads, &own_heads]));
        let conv1d = load_convolution(&mut loader.within("conv1d"), (&qkv, spec.taps), false, state_offset)?;
        let rule = UpdateRule::Delta { beta_column: 0 };
        // All heads have the same weights. Unlike the model's other norms, this one never adds 1 to them.
        let norm_weights = loader.values("norm.weight", &[heads.value_dim])?.repeat(own_heads.count());
        Ok(Self {
            in_proj_qkvz: Linear::fuse(loader, qkvz, None)?,
            // `in_proj_ba` is never quantized: it is small, and an error in a decay compounds over the whole sequence.
            in_proj_ba: Linear::fuse(&mut loader.with_quantization(Quantization::None), ba, None)?,
            recurrence: load_recurrence(loader, (heads, rule), own_heads.count(), &conv1d)?,
            conv1d,
            norm: GatedNorm {
                weight: loader.device.load_vector(&norm_weights)?,
                width: heads.value_dim,
                eps: loader.model.norm_eps,
                first_gate: qkv_width,
                gates_first: false,
            },
            out_proj: Linear::load_output(loader, "out_proj", values, false)?,
            qkvz: loader.scratch.buffer("qkvz", qkv_width + value_width),
            ba: loader.scratch.buffer("ba", 2 * own_heads.count()),
            convolved: loader.scratch.buffer("convolved", qkv_width),
            mixed: loader.scratch.buffer("mixed", value_width),
        })
    }
}

impl<D: Device> Mixer<D> for DeltaNet<D> {
    fn update_cache(&self, Context { device, kv, scratch }: &mut Context<'_, D>, x: &D::Buffer) {
        let [qkvz, ba, convolved, mixed] = scratch.get([self.qkvz, self.ba, self.convolved, self.mixed]);
        self.in_proj_qkvz.forward(device, x, Write::Replace, qkvz);
        self.in_proj_ba.forward(device, x, Write::Replace, ba);
        device.convolve(qkvz, &self.conv1d, kv, convolved);
        device.recur(convolved, ba, &self.recurrence, kv, mixed);
        device.gated_norm(mixed, qkvz, &self.norm);
    }

    fn carried_over(&self) -> Vec<BufferId> {
        vec![self.mixed]
    }

    fn write_output(&self, context: &mut Context<'_, D>, write: Write, out: &mut D::Buffer) {
        let [mixed] = context.scratch.get([self.mixed]);
        self.out_proj.forward(context.device, mixed, write, out);
    }
}

/// The parts of `in_proj_qkvz`.
///
/// Qwen3.5 stores two matrices, and Qwen3-Next packs them by key head. llama.cpp's converter unpacks those of Qwen3-Next, and
/// may put those of Qwen3.5 one after the other.
fn find_qkvz<'a, D: Device>(loader: &Loader<'a, D>, spec: DeltaNetSpec) -> Result<Vec<Projection<'a>>, LoadError> {
    let heads = spec.heads;
    let find = |module: &str, outputs: usize| loader.projection(module, [outputs, loader.model.hidden], false);
    Ok(if spec.is_packed && !loader.has_matrix("in_proj_qkv") {
        let values = heads.value_width() / heads.key;
        vec![unpack(loader, "in_proj_qkvz", heads, &[heads.key_dim, heads.key_dim, values, values])?]
    } else if loader.has_matrix("in_proj_qkv_then_z") {
        vec![find("in_proj_qkv_then_z", heads.qkv_width() + heads.value_width())?]
    } else {
        vec![find("in_proj_qkv", heads.qkv_width())?, find("in_proj_z", heads.value_width())?]
    })
}

/// Finds the parts of `in_proj_ba`, as `find_qkvz` does. The converter leaves this matrix packed.
fn find_ba<'a, D: Device>(loader: &Loader<'a, D>, spec: DeltaNetSpec) -> Result<Vec<Projection<'a>>, LoadError> {
    let heads = spec.heads;
    let find = |module: &str, outputs: usize| loader.projection(module, [outputs, loader.model.hidden], false);
    Ok(if spec.is_packed {
        vec![unpack(loader, "in_proj_ba", heads, &[heads.value / heads.key; 2])?]
    } else if loader.has_matrix("in_proj_b_then_a") {
        vec![find("in_proj_b_then_a", 2 * heads.value)?]
    } else {
        vec![find("in_proj_b", heads.value)?, find("in_proj_a", heads.value)?]
    })
}

/// Finds a matrix whose rows are grouped by key head, and reorders the rows so that each part is contiguous.
fn unpack<'a, D: Device>(
    loader: &Loader<'a, D>,
    module: &str,
    heads: RecurrentHeads,
    part_widths: &[usize],
) -> Result<Projection<'a>, LoadError> {
    let head_width: usize = part_widths.iter().sum();
    let projection = loader.projection(module, [heads.key * head_width, loader.model.hidden], false)?;
    let mut rows = Vec::new();
    let mut start = 0;
    for width in part_widths {
        for head in 0..heads.key {
            let first = head * head_width + start;
            rows.extend(first..first + width);
        }
        start += width;
    }
    Ok(projection.select(rows))
}
