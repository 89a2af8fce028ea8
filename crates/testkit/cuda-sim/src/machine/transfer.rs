//! Loads, stores, atomics and asynchronous copies.

use std::collections::VecDeque;

use super::Block;
use super::warp::{Warp, each};
use crate::memory::{Access, Shared};
use crate::ptx::{Address, Register, SHARED_WINDOW, Space};

/// Each lane's copies in flight. They land only when waited for, which is the latest that they may.
#[derive(Default)]
pub(super) struct Copies {
    lanes: [VecDeque<Pending>; 32],
    committed: [usize; 32],
}

struct Pending {
    group: usize,
    address: usize,
    bytes: [u8; 16],
    size: usize,
}

impl Copies {
    pub(super) fn commit(&mut self, lanes: u32) {
        for lane in each(lanes) {
            self.committed[lane] += 1;
        }
    }

    pub(super) fn wait(&mut self, groups: usize, lanes: u32, warp: usize, shared: &mut Shared) {
        for lane in each(lanes) {
            while let Some(copy) = self.lanes[lane].pop_front_if(|copy| copy.group + groups < self.committed[lane]) {
                shared.end_copy(warp, copy.address, &copy.bytes[..copy.size]);
            }
        }
    }
}

impl Warp {
    /// Where a lane's access of `size` bytes goes.
    #[inline]
    pub(super) fn locate(
        &self,
        Address { space, base, offset }: Address,
        lane: usize,
        size: usize,
    ) -> Result<(Space, u64), String> {
        let address = self.registers[base][lane].wrapping_add(offset);
        if address & (size as u64 - 1) != 0 {
            return Err(format!("misaligned: {size} bytes at {address:#x}"));
        }
        Ok(match space {
            Space::Generic if address >= SHARED_WINDOW => (Space::Shared, address - SHARED_WINDOW),
            Space::Shared => (space, address & u64::from(u32::MAX)),
            _ => (space, address),
        })
    }

    #[inline]
    fn read(
        &self,
        (lane, (space, address)): (usize, (Space, u64)),
        out: &mut [u8],
        access: Access,
        block: &mut Block<'_>,
    ) -> Result<(), String> {
        let start = address as usize;
        match space {
            Space::Generic | Space::Global => block.global.load(address, out, self.is_early(lane))?,
            Space::Shared => out.copy_from_slice(block.shared.access(self.index, start, out.len(), access)?),
            Space::Parameter => out.copy_from_slice(
                block.parameters.get(start..start + out.len()).ok_or("out of bounds: past the parameters")?,
            ),
        }
        Ok(())
    }

    fn write(
        &self,
        (lane, (space, address)): (usize, (Space, u64)),
        bytes: &[u8],
        access: Access,
        block: &mut Block<'_>,
    ) -> Result<(), String> {
        match space {
            Space::Shared => block
                .shared
                .access(self.index, address as usize, bytes.len(), access)
                .map(|to| to.copy_from_slice(bytes)),
            _ => block.global.store(address, bytes, self.is_early(lane)),
        }
    }

    pub(super) fn load(
        &mut self,
        to: &[Register],
        from: Address,
        (size, is_signed): (usize, bool),
        active: u32,
        block: &mut Block<'_>,
    ) -> Result<(), String> {
        let len = to.len() * size;
        let unused = 64 - 8 * size;
        // With room to read a whole word from the last value.
        let mut bytes = [0; 40];
        let mut last = None;
        for lane in each(active) {
            let place = self.locate(from, lane, len)?;
            if last.replace(place) != Some(place) {
                self.read((lane, place), &mut bytes[..len], Access::Read, block)?;
            }
            for (index, &to) in to.iter().enumerate() {
                let high = u64::from_le_bytes(*bytes[index * size..].first_chunk().expect("there is room")) << unused;
                self.registers[to][lane] = if is_signed { (high as i64 >> unused) as u64 } else { high >> unused };
            }
        }
        Ok(())
    }

    pub(super) fn store(
        &self,
        to: Address,
        from: &[Register],
        size: usize,
        active: u32,
        block: &mut Block<'_>,
    ) -> Result<(), String> {
        let len = from.len() * size;
        let mut bytes = [0; 40];
        for lane in each(active) {
            for (index, &from) in from.iter().enumerate() {
                bytes[index * size..][..8].copy_from_slice(&self.registers[from][lane].to_le_bytes());
            }
            self.write((lane, self.locate(to, lane, len)?), &bytes[..len], Access::Write, block)?;
        }
        Ok(())
    }

    pub(super) fn atomic(
        &mut self,
        (to, operand): (Register, Register),
        at: Address,
        (size, update): (usize, fn(u64, u64) -> u64),
        active: u32,
        block: &mut Block<'_>,
    ) -> Result<(), String> {
        for lane in each(active) {
            let place = self.locate(at, lane, size)?;
            let mut old = [0; 8];
            self.read((lane, place), &mut old[..size], Access::Atomic, block)?;
            let new = update(u64::from_le_bytes(old), self.registers[operand][lane]);
            self.write((lane, place), &new.to_le_bytes()[..size], Access::Atomic, block)?;
            self.registers[to][lane] = u64::from_le_bytes(old);
        }
        Ok(())
    }

    pub(super) fn begin_copies(
        &mut self,
        (to, from): (Address, Address),
        (size, len): (usize, Register),
        active: u32,
        block: &mut Block<'_>,
    ) -> Result<(), String> {
        for lane in each(active) {
            let mut bytes = [0; 16];
            let len = self.registers[len][lane] as u32 as usize;
            if len > 0 {
                let wanted = bytes[..size].get_mut(..len).ok_or("a copy's source is larger than the copy")?;
                self.read((lane, self.locate(from, lane, size)?), wanted, Access::Read, block)?;
            }
            let address = self.locate(to, lane, size)?.1 as usize;
            block.shared.access(self.index, address, size, Access::Copy)?;
            self.copies.lanes[lane].push_back(Pending { group: self.copies.committed[lane], address, bytes, size });
        }
        Ok(())
    }
}
