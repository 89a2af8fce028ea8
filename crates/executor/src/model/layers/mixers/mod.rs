//! The half of a layer that mixes information between tokens: attention of some kind, or a recurrence.

mod attention;
mod delta_net;
mod head_norms;
mod latent_attention;
mod mamba2;
mod recurrent;
mod short_conv;

use hilt_kernels::{Device, Write};

use self::attention::Attention;
use self::delta_net::DeltaNet;
use self::latent_attention::LatentAttention;
use self::mamba2::Mamba2;
use self::short_conv::ShortConv;
use super::loader::Loader;
use super::rotary::RotaryEmbeddings;
use super::scratch::{BufferId, Context};
use super::sum::sum_over_ranks;
use crate::error::StartError;
use crate::model::shard::Shard;
use crate::model::spec::{AttentionSpec, MixerSpec};

/// A mixer's forward pass is split in two halves, because in the last mixer the rows that need no logits need only the
/// first half.
pub(super) trait Mixer<D: Device>: Send {
    /// Stores what later tokens will need from `x`.
    fn update_cache(&self, context: &mut Context<'_, D>, x: &D::Buffer);
    /// The buffers that the first half leaves for the second.
    fn carried_over(&self) -> Vec<BufferId>;
    /// Writes the mixer's output to `out`.
    fn write_output(&self, context: &mut Context<'_, D>, write: Write, out: &mut D::Buffer);
}

/// Wraps a mixer whose heads are divided among the ranks, and sums the ranks' outputs.
struct Summed<M> {
    own_heads: M,
    shard: Shard,
}

impl<D: Device, M: Mixer<D>> Mixer<D> for Summed<M> {
    fn update_cache(&self, context: &mut Context<'_, D>, x: &D::Buffer) {
        self.own_heads.update_cache(context, x);
    }

    fn carried_over(&self) -> Vec<BufferId> {
        self.own_heads.carried_over()
    }

    fn write_output(&self, context: &mut Context<'_, D>, write: Write, out: &mut D::Buffer) {
        sum_over_ranks(context, self.shard, (write, out), |context, write, out| {
            self.own_heads.write_output(context, write, out)
        });
    }
}

fn summed<D: Device>(shard: Shard, own_heads: impl Mixer<D> + 'static) -> Box<dyn Mixer<D>> {
    Box::new(Summed { own_heads, shard })
}

/// Where a mixer's cache is. A mixer uses either the KV layer or the state offset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CachePlace {
    /// The layer of the KV pool that holds its keys and values.
    pub(crate) kv_layer: usize,
    /// Whether the KV pool holds FP8.
    pub(crate) is_fp8: bool,
    /// Where in a slot its recurrent state begins.
    pub(crate) state_offset: usize,
}

/// `loader` is scoped to the layer. Returns `None` if the layer has no mixer.
pub(super) fn load<D: Device>(
    loader: &mut Loader<'_, D>,
    spec: &MixerSpec,
    ropes: &mut RotaryEmbeddings<D>,
    place @ CachePlace { kv_layer, state_offset, .. }: CachePlace,
) -> Result<Option<Box<dyn Mixer<D>>>, StartError> {
    let shard = loader.shard;
    Ok(Some(match spec {
        MixerSpec::None => return Ok(None),
        MixerSpec::Attention(spec) => load_attention(loader, spec, loader.model.hidden, ropes, place)?,
        MixerSpec::LatentAttention(spec) => {
            summed(shard, LatentAttention::load(&mut loader.within("self_attn"), spec, ropes, kv_layer)?)
        }
        MixerSpec::DeltaNet(spec) => {
            summed(shard, DeltaNet::load(&mut loader.within("linear_attn"), *spec, state_offset)?)
        }
        MixerSpec::Mamba2(spec) => summed(shard, Mamba2::load(&mut loader.within("mamba"), *spec, state_offset)?),
        MixerSpec::ShortConv(spec) => summed(shard, ShortConv::load(&mut loader.within("conv"), *spec, state_offset)?),
    }))
}

/// Loads grouped-query attention whose input has `inputs` columns. `loader` is scoped to the layer.
pub(super) fn load_attention<D: Device>(
    loader: &mut Loader<'_, D>,
    spec: &AttentionSpec,
    inputs: usize,
    ropes: &mut RotaryEmbeddings<D>,
    place: CachePlace,
) -> Result<Box<dyn Mixer<D>>, StartError> {
    Ok(summed(loader.shard, Attention::load(&mut loader.within("self_attn"), spec, inputs, ropes, place)?))
}
