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
    /// For M-RoPE, the axis that each frequency goes with.
    axes: Option<D::Vector>,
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
        self.0.push(RotaryEmbedding { rope, frequencies, long_frequencies, axes: None, angles });
        Ok(angles)
    }

    /// Prepares the ropes for [`compute_mrope_angles`](Self::compute_mrope_angles). See `ModelSpec::mrope_sections`.
    pub(crate) fn set_mrope_sections(&mut self, device: &mut D, sections: [usize; 3]) -> Result<(), StartError> {
        let axis_of = |pair: usize| if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 };
        for embedding in &mut self.0 {
            let axes = Vec::from_iter((0..embedding.rope.frequencies.len()).map(|pair| axis_of(pair) as f32));
            embedding.axes = Some(device.load_vector(&axes)?);
        }
        Ok(())
    }

    pub(crate) fn buffers(&self) -> impl Iterator<Item = BufferId> {
        self.0.iter().map(|embedding| embedding.angles)
    }

    /// Fills the angle buffers for the positions of the current step. LongRoPE needs to know which sequences are long.
    pub(crate) fn compute_angles(&self, context: &mut Context<'_, D>, is_long: &[bool]) {
        self.write_angles(context.device, context.scratch, is_long);
    }

    /// Like `compute_angles`, for M-RoPE, where each token's position is a time, a row and a column.
    pub(crate) fn compute_mrope_angles(&self, context: &mut Context<'_, D>, positions: &[[u32; 3]]) {
        for RotaryEmbedding { rope, frequencies, axes, angles, .. } in &self.0 {
            let [angles] = context.scratch.get([*angles]);
            let axes = axes.as_ref().expect("only a model with M-RoPE is given such positions");
            context.device.axial_rope_angles(frequencies, axes, positions, rope.scale, angles);
        }
    }

    /// [`compute_angles`](Self::compute_angles) for a model that has no cache.
    pub(super) fn write_angles(&self, device: &mut D, scratch: &mut Scratch<D>, is_long: &[bool]) {
        for RotaryEmbedding { rope, frequencies, long_frequencies, angles, .. } in &self.0 {
            let [angles] = scratch.get([*angles]);
            match long_frequencies {
                Some(long) => device.long_rope_angles([frequencies, long], is_long, rope.scale, angles),
                None => device.rope_angles(frequencies, rope.scale, angles),
            }
        }
    }
}
