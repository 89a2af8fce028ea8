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

impl<D: Device> Context<'_, D> {
    /// Takes a buffer out for the duration of `work`, so that `work` can still borrow other buffers.
    pub(super) fn with_buffer(&mut self, id: BufferId, work: impl FnOnce(&mut Self, &mut D::Buffer)) {
        let mut buffer = self.scratch.lend(id);
        work(self, &mut buffer);
        self.scratch.0[id.0] = Some(buffer);
    }
}

/// Names one buffer of a [`Scratch`].
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct BufferId(usize);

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
        let buffers = self.0.iter().map(|&(_, width)| device.alloc_buffer(rows, width).map(Some));
        Ok(Scratch(buffers.collect::<Result<_, _>>()?))
    }
}

/// A buffer is `None` while it is lent out.
pub(crate) struct Scratch<D: Device>(Vec<Option<D::Buffer>>);

impl<D: Device> Scratch<D> {
    /// Borrows several different buffers at once.
    pub(super) fn get<const N: usize>(&mut self, ids: [BufferId; N]) -> [&mut D::Buffer; N] {
        let buffers = self.0.get_disjoint_mut(ids.map(|id| id.0)).expect("a layer's buffers have different names");
        buffers.map(|buffer| buffer.as_mut().expect("the buffer is not lent out"))
    }

    /// Takes buffers out for the duration of `work`, so that `work` can still borrow other buffers.
    pub(super) fn with_buffers<const N: usize>(
        &mut self,
        ids: [BufferId; N],
        work: impl FnOnce(&mut Self, &mut [D::Buffer; N]),
    ) {
        let mut buffers = ids.map(|id| self.lend(id));
        work(self, &mut buffers);
        for (id, buffer) in ids.into_iter().zip(buffers) {
            self.0[id.0] = Some(buffer);
        }
    }

    fn lend(&mut self, id: BufferId) -> D::Buffer {
        self.0[id.0].take().expect("a buffer is lent to one borrower at a time")
    }

    /// Borrows all of these buffers, in no particular order.
    pub(crate) fn get_all(&mut self, ids: &[BufferId]) -> impl Iterator<Item = &mut D::Buffer> {
        let is_wanted = |&(index, _): &(usize, _)| ids.contains(&BufferId(index));
        self.0.iter_mut().enumerate().filter(is_wanted).filter_map(|(_, buffer)| buffer.as_mut())
    }
}
