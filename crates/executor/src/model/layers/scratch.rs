//! The buffers that layers keep their intermediate results in.
//!
//! A layer asks for its buffers as it loads. Layers run one after another, so those that ask for the same name and
//! width get the same buffer, and a model needs few of them however many layers it has.

use hilt_kernels::{Device, DeviceError};

/// What a layer's forward pass works with, besides its input and its output.
pub(crate) struct Context<'a, D: Device> {
    pub(crate) device: &'a mut D,
    pub(crate) kv: &'a mut D::KvCache,
    pub(crate) scratch: &'a mut Scratch<D>,
}

/// Names one buffer of a [`Scratch`].
#[derive(Clone, Copy)]
pub(super) struct BufferId(usize);

/// The name and the width of each buffer that has been asked for.
#[derive(Default)]
pub(crate) struct ScratchPlan(Vec<(String, usize)>);

impl ScratchPlan {
    pub(super) fn buffer(&mut self, name: &str, width: usize) -> BufferId {
        let wanted = (name.to_owned(), width);
        if let Some(index) = self.0.iter().position(|known| *known == wanted) {
            return BufferId(index);
        }
        self.0.push(wanted);
        BufferId(self.0.len() - 1)
    }

    /// Allocates the buffers, for steps of up to `rows` tokens.
    pub(crate) fn alloc<D: Device>(&self, device: &mut D, rows: usize) -> Result<Scratch<D>, DeviceError> {
        let buffers = self.0.iter().map(|&(_, width)| device.alloc_buffer(rows, width));
        Ok(Scratch(buffers.collect::<Result<_, _>>()?))
    }
}

pub(crate) struct Scratch<D: Device>(Vec<D::Buffer>);

impl<D: Device> Scratch<D> {
    /// Borrows several different buffers at once.
    pub(super) fn get<const N: usize>(&mut self, ids: [BufferId; N]) -> [&mut D::Buffer; N] {
        self.0.get_disjoint_mut(ids.map(|id| id.0)).expect("a layer's buffers have different names")
    }
}
