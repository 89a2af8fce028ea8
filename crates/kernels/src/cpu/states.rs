//! The pool of recurrent states.

use super::memory::{Disjoint, Slab};
use crate::{DeviceError, StateLayout};

pub(crate) struct States {
    data: Slab,
    pub(crate) layout: StateLayout,
}

impl States {
    pub(crate) fn new(layout: StateLayout) -> Result<Self, DeviceError> {
        layout.check()?;
        Ok(Self { data: Slab::with_huge_pages(layout.slots * layout.slot_bytes())?, layout })
    }

    pub(crate) fn export(&self, slot: u32) -> Vec<u8> {
        bytemuck::cast_slice(&self.data.as_slice::<f32>()[self.layout.slot_range(slot)]).to_vec()
    }

    pub(crate) fn import(&mut self, slot: u32, bytes: &[u8]) -> Result<(), DeviceError> {
        DeviceError::check_block_size(self.layout.slot_bytes(), bytes)?;
        let numbers = &mut self.data.as_mut_slice::<f32>()[self.layout.slot_range(slot)];
        bytemuck::cast_slice_mut(numbers).copy_from_slice(bytes);
        Ok(())
    }

    pub(crate) fn share(&mut self) -> SharedStates<'_> {
        SharedStates { data: Disjoint::new(self.data.as_mut_slice()), layout: self.layout }
    }
}

/// The pool, as the tasks of one job see it.
#[derive(Clone, Copy)]
pub(crate) struct SharedStates<'a> {
    data: Disjoint<'a, f32>,
    layout: StateLayout,
}

impl<'a> SharedStates<'a> {
    /// `len` numbers of a slot, from `offset` on.
    ///
    /// # Safety
    /// Nothing may write them while the result is in use.
    #[inline(always)]
    pub(crate) unsafe fn read(&self, slot: u32, offset: usize, len: usize) -> &'a [f32] {
        // SAFETY: the caller's promise.
        unsafe { self.data.shared_part(self.layout.slot_range(slot).start + offset, len) }
    }

    /// # Safety
    /// Nothing else may use them while the result is in use.
    #[inline(always)]
    pub(crate) unsafe fn write(&self, slot: u32, offset: usize, len: usize) -> &'a mut [f32] {
        // SAFETY: the caller's promise.
        unsafe { self.data.part(self.layout.slot_range(slot).start + offset, len) }
    }
}
