//! The angles of rotary position embeddings, which are computed once in a step for each rope that a model has.

use hilt_kernels::Device;

use super::loader::Loader;
use super::scratch::{BufferId, Context, Scratch};
use crate::error::StartError;
use crate::model::rope::Rope;

pub(crate) struct RotaryEmbeddings<D: Device>(Vec<RotaryEmbedding<D>>);

struct RotaryEmbedding<D: Device> {
    rope: Rope,
    frequencies: D::Vector,
    long_frequencies: Option<D::Vector>,
    /// `[tokens, rotary width]`: the cosines, and then the sines.
    angles: BufferId,
}

impl<D: Device> Default for RotaryEmbeddings<D> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<D: Device> RotaryEmbeddings<D> {
    /// The buffer that will hold the angles of this rope. Layers with equal ropes get the same one.
    pub(super) fn angles_of<M>(&mut self, loader: &mut Loader<'_, D, M>, rope: Rope) -> Result<BufferId, StartError> {
        if let Some(known) = self.0.iter().find(|known| known.rope == rope) {
            return Ok(known.angles);
        }
        let frequencies = loader.device.load_vector(&rope.frequencies)?;
        let long_frequencies =
            rope.long.as_ref().map(|long| loader.device.load_vector(&long.frequencies)).transpose()?;
        let angles = loader.scratch.buffer(&format!("angles {}", self.0.len()), rope.width());
        self.0.push(RotaryEmbedding { rope, frequencies, long_frequencies, angles });
        Ok(angles)
    }

    pub(crate) fn buffers(&self) -> impl Iterator<Item = BufferId> {
        self.0.iter().map(|embedding| embedding.angles)
    }

    /// Fills those buffers for the positions of the current step. LongRoPE needs to know which sequences are long.
    pub(crate) fn compute_angles(&self, context: &mut Context<'_, D>, is_long: &[bool]) {
        self.write_angles(context.device, context.scratch, is_long);
    }

    /// The same for a model that has no cache.
    pub(super) fn write_angles(&self, device: &mut D, scratch: &mut Scratch<D>, is_long: &[bool]) {
        for RotaryEmbedding { rope, frequencies, long_frequencies, angles } in &self.0 {
            let [angles] = scratch.get([*angles]);
            match long_frequencies {
                Some(long) => device.long_rope_angles([frequencies, long], is_long, rope.scale, angles),
                None => device.rope_angles(frequencies, rope.scale, angles),
            }
        }
    }
}
