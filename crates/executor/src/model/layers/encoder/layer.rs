//! One layer of an encoder: attention, and then an MLP.

use hilt_kernels::{BidirectionalAttention, Device, Heads, LayerNorm, RowOperation, Write};

use super::weights::{EncoderLoader, load_linear, load_norm};
use crate::error::StartError;
use crate::model::layers::rotary::RotaryEmbeddings;
use crate::model::layers::scratch::{BufferId, Scratch};

// Indices into a chain's buffers: first the residual stream's, then the branch's own.
const HIDDEN: usize = 0;
const SPARE: usize = 1;
const FIRST_OWN: usize = 2;
const SECOND_OWN: usize = 3;

/// The residual stream, and a buffer of the same size. Both are `[tokens, hidden]`.
pub(super) struct Stream<D: Device> {
    pub(super) hidden: D::Buffer,
    pub(super) spare: D::Buffer,
}

impl<D: Device> Stream<D> {
    /// Replaces the stream with what `operation` makes of it.
    pub(super) fn replace(&mut self, operation: impl FnOnce(&D::Buffer, &mut D::Buffer)) {
        operation(&self.hidden, &mut self.spare);
        std::mem::swap(&mut self.hidden, &mut self.spare);
    }

    /// Runs a chain of row operations on the stream's buffers and a branch's `own` buffers. The first `kept` of `own`
    /// hold data that must be preserved, and the rest are scratch.
    fn run(
        &mut self,
        device: &mut D,
        chain: &[RowOperation<'_, D::Matrix, D::Vector>],
        own: Vec<&mut D::Buffer>,
        kept: usize,
    ) {
        let mut buffers = Vec::from_iter([&mut self.hidden, &mut self.spare].into_iter().chain(own));
        device.run_chain(chain, &mut buffers, FIRST_OWN + kept);
    }
}

/// The norm of one branch.
enum BranchNorm<V> {
    /// `x += branch(norm(x))`.
    Before(LayerNorm<V>),
    /// `x = norm(x + branch(x))`.
    After(LayerNorm<V>),
    /// `x += branch(x)`. In a pre-norm model, the embeddings' norm also serves as the first branch's.
    None,
}

impl<V> BranchNorm<V> {
    /// Begins a branch. Returns the norm to run first, if any, and the index of the buffer that holds the branch's
    /// input.
    fn enter<M>(&self) -> (Option<RowOperation<'_, M, V>>, usize) {
        match self {
            Self::Before(norm) => (Some(RowOperation::LayerNorm { x: HIDDEN, norm, out: SPARE }), SPARE),
            _ => (None, HIDDEN),
        }
    }

    /// Runs the rest of a branch, which ends by adding to the stream, and then any post-norm. `own` are the branch's
    /// buffers. The first `kept` of them hold data that must be preserved, and the rest are scratch.
    fn finish<'a, D: Device<Vector = V>>(
        &'a self,
        device: &mut D,
        mut chain: Vec<RowOperation<'a, D::Matrix, V>>,
        stream: &mut Stream<D>,
        (own, kept): (Vec<&mut D::Buffer>, usize),
    ) {
        if let Self::After(norm) = self {
            chain.push(RowOperation::LayerNorm { x: HIDDEN, norm, out: SPARE });
        }
        stream.run(device, &chain, own, kept);
        if let Self::After(_) = self {
            std::mem::swap(&mut stream.hidden, &mut stream.spare);
        }
    }
}

pub(super) struct EncoderLayer<D: Device> {
    shape: BidirectionalAttention,
    attention_norm: BranchNorm<D::Vector>,
    qkv_proj: D::Matrix,
    o_proj: D::Matrix,
    mlp_norm: BranchNorm<D::Vector>,
    /// Its outputs go through GELU.
    mlp_input: D::Matrix,
    /// In a gated MLP, the matrix whose outputs multiply the GELU's, and the buffer for those outputs.
    up_proj: Option<(D::Matrix, BufferId)>,
    down_proj: D::Matrix,
    angles: Option<BufferId>,
    /// `[tokens, 3 * hidden]`.
    qkv: BufferId,
    /// `[tokens, hidden]`.
    attended: BufferId,
    /// `[tokens, intermediate]`.
    activated: BufferId,
}

impl<D: Device> EncoderLayer<D> {
    /// `loader` is scoped to the layer at `index`.
    pub(super) fn load(
        loader: &mut EncoderLoader<'_, D>,
        index: usize,
        ropes: &mut RotaryEmbeddings<D>,
    ) -> Result<Self, StartError> {
        let spec = loader.model;
        let (names, hidden, intermediate) = (spec.names, spec.hidden, spec.intermediate);
        let mut norm = |module: &str| {
            let placed = if spec.is_pre_norm { BranchNorm::Before } else { BranchNorm::After };
            load_norm(loader, module).map(placed)
        };
        let attention_norm =
            if spec.is_pre_norm && index == 0 { BranchNorm::None } else { norm(names.attention_norm)? };
        let mlp_norm = norm(names.mlp_norm)?;

        let part_shape = [3 * hidden / names.qkv.len(), hidden];
        let parts = names.qkv.iter().map(|module| loader.projection(module, part_shape, spec.has_attention_bias));
        let qkv_proj = parts.collect::<Result<_, _>>()?;
        let o_proj = loader.projection(names.attention_output, [hidden, hidden], spec.has_attention_bias)?;
        let down_proj = loader.projection(names.mlp_output, [hidden, intermediate], spec.has_mlp_bias)?;

        let (mlp_input, up_proj) = if spec.is_gated {
            let both = || loader.projection(names.mlp_input, [2 * intermediate, hidden], spec.has_mlp_bias);
            (both()?.select(0..intermediate), Some(both()?.select(intermediate..2 * intermediate)))
        } else {
            (loader.projection(names.mlp_input, [intermediate, hidden], spec.has_mlp_bias)?, None)
        };
        let up_proj = match up_proj {
            Some(up_proj) => Some((load_linear(loader, vec![up_proj])?, loader.scratch.buffer("ups", intermediate))),
            None => None,
        };
        let layer = &spec.layers[index];
        Ok(Self {
            shape: layer.attention,
            attention_norm,
            qkv_proj: load_linear(loader, qkv_proj)?,
            o_proj: load_linear(loader, vec![o_proj])?,
            mlp_norm,
            mlp_input: load_linear(loader, vec![mlp_input])?,
            up_proj,
            down_proj: load_linear(loader, vec![down_proj])?,
            angles: layer.rope.clone().map(|rope| ropes.angles_of(loader, rope)).transpose()?,
            qkv: loader.scratch.buffer("qkv", 3 * hidden),
            attended: loader.scratch.buffer("attended", hidden),
            activated: loader.scratch.buffer("activated", intermediate),
        })
    }

    pub(super) fn attend(&self, device: &mut D, scratch: &mut Scratch<D>, stream: &mut Stream<D>) {
        let (norm, x) = self.attention_norm.enter();
        let mut chain = Vec::from_iter(norm);
        chain.push(RowOperation::Linear { x, matrix: &self.qkv_proj, write: Write::Replace, out: FIRST_OWN });
        stream.run(device, &chain, scratch.get([self.qkv]).into(), 1);
        if let Some(angles) = self.angles {
            // The keys follow the queries in the buffer and rotate in the same way, so they are treated as more query
            // heads.
            let turning = Heads { query: 2 * self.shape.heads, kv: self.shape.heads, dim: self.shape.dim };
            let [qkv, angles] = scratch.get([self.qkv, angles]);
            device.rope_queries(qkv, angles, turning);
        }
        let [qkv, attended] = scratch.get([self.qkv, self.attended]);
        device.bidirectional_attention(qkv, self.shape, attended);
        let output = RowOperation::Linear { x: FIRST_OWN, matrix: &self.o_proj, write: Write::Add, out: HIDDEN };
        self.attention_norm.finish(device, vec![output], stream, (vec![attended], 1));
    }

    pub(super) fn feed_forward(&self, device: &mut D, scratch: &mut Scratch<D>, stream: &mut Stream<D>) {
        let (norm, x) = self.mlp_norm.enter();
        let mut chain = Vec::from_iter(norm);
        chain.push(RowOperation::Linear { x, matrix: &self.mlp_input, write: Write::Replace, out: FIRST_OWN });
        let own = match &self.up_proj {
            Some((up_proj, ups)) => {
                chain.push(RowOperation::Linear { x, matrix: up_proj, write: Write::Replace, out: SECOND_OWN });
                chain.push(RowOperation::Gelu { x: FIRST_OWN, ups: Some(SECOND_OWN) });
                scratch.get([self.activated, *ups]).into()
            }
            None => {
                chain.push(RowOperation::Gelu { x: FIRST_OWN, ups: None });
                scratch.get([self.activated]).into()
            }
        };
        chain.push(RowOperation::Linear { x: FIRST_OWN, matrix: &self.down_proj, write: Write::Add, out: HIDDEN });
        self.mlp_norm.finish(device, chain, stream, (own, 0));
    }
}
