//! A block of a vision encoder, split into the parts before and after its attention.

use hilt_kernels::Device;

use crate::model::layers::scratch::Scratch;

/// Attention needs the keys of every patch. All else works on each patch alone, so a block is the two parts that come before and after it.
pub(super) trait Block<D: Device>: Send {
    /// Writes each patch's queries, keys and values, before any rope.
    fn project(&self, device: &mut D, scratch: &mut Scratch<D>, hidden: &D::Buffer, qkv: &mut D::Buffer);
    /// Adds the attention's output to `hidden`, and then the MLP's.
    fn add_outputs(&self, device: &mut D, scratch: &mut Scratch<D>, attended: &D::Buffer, hidden: &mut D::Buffer);
}
