//! Global and shared memory, with their checks.

use memmap2::{MmapMut, MmapOptions};

/// Each allocation has a terabyte of addresses to itself, so a stray or truncated one hits nothing.
const SHIFT: u32 = 40;

/// The device's memory.
///
/// Bytes are kept inverted. Untouched pages then read as NaN and cost nothing, so a pool of many gigabytes is free.
#[derive(Default)]
pub struct Global {
    allocations: Vec<Option<MmapMut>>,
}

impl Global {
    /// Gives the address of fresh memory.
    pub fn alloc(&mut self, bytes: usize) -> Option<u64> {
        self.allocations.push(Some(MmapOptions::new().len(bytes).no_reserve_swap().map_anon().ok()?));
        Some((self.allocations.len() as u64) << SHIFT)
    }

    /// Frees an allocation, and gives its size. Its addresses are never used again.
    pub fn free(&mut self, address: u64) -> Result<usize, String> {
        let slot = self.allocations.get_mut(((address >> SHIFT) as usize).wrapping_sub(1));
        let map = slot.filter(|_| address.is_multiple_of(1 << SHIFT)).and_then(Option::take);
        map.map(|map| map.len()).ok_or_else(|| format!("{address:#x} is not an allocation"))
    }

    /// Copies out.
    #[inline]
    pub fn read(&mut self, address: u64, out: &mut [u8]) -> Result<(), String> {
        self.inverted(address, out.len())?.iter().zip(out).for_each(|(from, to)| *to = !*from);
        Ok(())
    }

    /// Copies in.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), String> {
        for (to, from) in self.inverted(address, bytes.len())?.chunks_mut(4096).zip(bytes.chunks(4096)) {
            // Writing what is already there would commit the page.
            if to.iter().zip(from).fold(false, |differs, (to, from)| differs | (*to != !*from)) {
                to.iter_mut().zip(from).for_each(|(to, from)| *to = !*from);
            }
        }
        Ok(())
    }

    #[inline]
    fn inverted(&mut self, address: u64, len: usize) -> Result<&mut [u8], String> {
        let map = self.allocations.get_mut(((address >> SHIFT) as usize).wrapping_sub(1)).and_then(Option::as_mut);
        let (offset, size) = ((address % (1 << SHIFT)) as usize, map.as_ref().map_or(0, |map| map.len()));
        map.and_then(|map| map.get_mut(offset..offset + len))
            .ok_or_else(|| format!("out of bounds: {len} bytes at {address:#x}, in a global allocation of {size}"))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    Atomic,
}

/// One block's shared memory. For each word it knows which warps have touched it since the last barrier.
#[derive(Default)]
pub(crate) struct Shared {
    bytes: Vec<u8>,
    words: Vec<Word>,
    barriers: u32,
}

#[derive(Clone, Copy, Default)]
struct Word {
    /// The count of barriers when `warps` was last right.
    as_of: u32,
    /// For each kind of access, a bit for each warp.
    warps: [u32; 3],
    /// Asynchronous copies to it that have not been waited for.
    in_flight: u32,
}

impl Shared {
    pub(crate) fn reset(&mut self, size: usize) {
        self.bytes.clear();
        self.bytes.resize(size, 0xff);
        self.words.clear();
        self.words.resize(size.div_ceil(4), Word::default());
    }

    pub(crate) fn pass_barrier(&mut self) {
        self.barriers += 1;
    }

    #[inline]
    pub(crate) fn access(
        &mut self,
        warp: usize,
        address: usize,
        len: usize,
        access: Access,
    ) -> Result<&mut [u8], String> {
        if address.saturating_add(len) > self.bytes.len() {
            return Err(format!(
                "out of bounds: {len} bytes at {address:#x}, in {} of shared memory",
                self.bytes.len()
            ));
        }
        for word in &mut self.words[address / 4..(address + len).div_ceil(4)] {
            if std::mem::replace(&mut word.as_of, self.barriers) != self.barriers {
                word.warps = [0; 3];
            }
            let [readers, writers, atomics] = word.warps;
            let rivals = match access {
                Access::Read => writers | atomics,
                Access::Write => readers | writers | atomics,
                Access::Atomic => readers | writers,
            } & !(1 << warp);
            if word.in_flight > 0 {
                return Err(format!("missing wait: shared memory at {address:#x} has an asynchronous copy in flight"));
            }
            if rivals != 0 {
                let other = rivals.trailing_zeros();
                return Err(format!(
                    "race: warps {warp} and {other} use shared memory at {address:#x} with no barrier between"
                ));
            }
            word.warps[access as usize] |= 1 << warp;
        }
        Ok(&mut self.bytes[address..address + len])
    }

    /// A copy may land at any time from now until it is waited for, so both moments count as writes.
    pub(crate) fn begin_copy(&mut self, warp: usize, address: usize, len: usize) -> Result<(), String> {
        self.access(warp, address, len, Access::Write)?;
        self.words[address / 4..(address + len) / 4].iter_mut().for_each(|word| word.in_flight += 1);
        Ok(())
    }

    pub(crate) fn end_copy(&mut self, warp: usize, address: usize, bytes: &[u8]) -> Result<(), String> {
        self.words[address / 4..(address + bytes.len()) / 4].iter_mut().for_each(|word| word.in_flight -= 1);
        self.access(warp, address, bytes.len(), Access::Write).map(|to| to.copy_from_slice(bytes))
    }
}
