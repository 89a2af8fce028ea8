//! The device's memory: its bounds, its traffic, and what a kernel that starts early may touch.

use memmap2::{MmapMut, MmapOptions};

/// Each allocation has a terabyte of addresses to itself, so a stray or truncated one hits nothing.
const SHIFT: u32 = 40;

/// The memory of all the devices.
///
/// Bytes are kept inverted. Untouched pages then read as NaN and cost nothing, so a pool of many gigabytes is free.
#[derive(Default)]
pub struct Global {
    allocations: Vec<Option<Allocation>>,
    /// Who is using it now.
    pub(crate) user: User,
    /// The number of the latest launch, from 1.
    launch: u32,
    /// That launch cannot have started before those up to this one ended.
    settled: u32,
    /// Whether it has let the next one start before waiting for those before itself.
    pub(crate) has_let_next_start_early: bool,
    /// The bytes that it has read and written.
    pub(crate) traffic: u64,
    /// The most of those that are one block's.
    pub(crate) busiest_block: u64,
    /// The fewest phases that any mbarrier of any of its blocks completed.
    pub(crate) pipeline_laps: u32,
}

/// A stream, and the GPU that it is on.
#[derive(Clone, Copy, Default)]
pub(crate) struct User {
    pub(crate) gpu: usize,
    pub(crate) stream: usize,
}

struct Allocation {
    bytes: MmapMut,
    gpu: usize,
    /// How many queued collectives have yet to write it, and the stream that they are on.
    collectives: usize,
    collective_stream: usize,
    /// The last two launches to write it, the latest first.
    writers: [u32; 2],
}

impl Global {
    /// Gives the address of fresh memory.
    pub fn alloc(&mut self, bytes: usize) -> Option<u64> {
        let bytes = MmapOptions::new().len(bytes).no_reserve_swap().map_anon().ok()?;
        self.allocations.push(Some(Allocation {
            bytes,
            gpu: self.user.gpu,
            collectives: 0,
            collective_stream: 0,
            writers: [0; 2],
        }));
        Some((self.allocations.len() as u64) << SHIFT)
    }

    /// Frees an allocation, and gives its size. Its addresses are never used again.
    pub fn free(&mut self, address: u64) -> Result<usize, String> {
        let slot = self.allocations.get_mut(((address >> SHIFT) as usize).wrapping_sub(1));
        let allocation = slot.filter(|_| address.is_multiple_of(1 << SHIFT)).and_then(Option::take);
        allocation.map(|freed| freed.bytes.len()).ok_or_else(|| format!("{address:#x} is not an allocation"))
    }

    /// Copies out.
    pub fn read(&mut self, address: u64, out: &mut [u8]) -> Result<(), String> {
        find(&mut self.allocations, self.user, address, out.len())
            .map(|(allocation, offset)| allocation.read(offset, out))
    }

    /// Copies in.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), String> {
        find(&mut self.allocations, self.user, address, bytes.len())
            .map(|(allocation, offset)| allocation.write(offset, bytes))
    }

    /// Keeps other streams from these bytes' allocation until a collective that has been queued has ended.
    pub(crate) fn begin_collective(&mut self, address: u64, len: usize) -> Result<(), String> {
        let (allocation, _) = find(&mut self.allocations, self.user, address, len)?;
        allocation.collectives += 1;
        allocation.collective_stream = self.user.stream;
        Ok(())
    }

    pub(crate) fn end_collective(&mut self, address: u64) -> Result<(), String> {
        find(&mut self.allocations, self.user, address, 0).map(|(allocation, _)| allocation.collectives -= 1)
    }

    /// If it `overlaps`, it may start as soon as the last launch has let it.
    pub(crate) fn begin_launch(&mut self, overlaps: bool) {
        match (overlaps, std::mem::take(&mut self.has_let_next_start_early)) {
            (false, _) => self.settled = self.launch,
            (true, false) => self.settled = self.settled.max(self.launch.saturating_sub(1)),
            (true, true) => {}
        }
        self.launch += 1;
        self.traffic = 0;
        self.busiest_block = 0;
    }

    /// A kernel's read. It `is_early` until its thread has waited for earlier kernels.
    #[inline]
    pub(crate) fn load(&mut self, address: u64, out: &mut [u8], is_early: bool) -> Result<(), String> {
        let (allocation, offset) = find(&mut self.allocations, self.user, address, out.len())?;
        if is_early && allocation.writers[usize::from(allocation.writers[0] == self.launch)] > self.settled {
            return Err(format!(
                "missing griddepcontrol.wait: a kernel that may still be running writes near {address:#x}"
            ));
        }
        self.traffic += out.len() as u64;
        allocation.read(offset, out);
        Ok(())
    }

    /// A kernel's write.
    pub(crate) fn store(&mut self, address: u64, bytes: &[u8], is_early: bool) -> Result<(), String> {
        let (allocation, offset) = find(&mut self.allocations, self.user, address, bytes.len())?;
        if is_early {
            return Err(format!("missing griddepcontrol.wait: {address:#x} is written while earlier kernels may run"));
        }
        if allocation.writers[0] != self.launch {
            allocation.writers = [self.launch, allocation.writers[0]];
        }
        self.traffic += bytes.len() as u64;
        allocation.write(offset, bytes);
        Ok(())
    }
}

#[inline]
fn find(
    allocations: &mut [Option<Allocation>],
    user: User,
    address: u64,
    len: usize,
) -> Result<(&mut Allocation, usize), String> {
    let found = allocations.get_mut(((address >> SHIFT) as usize).wrapping_sub(1)).and_then(Option::as_mut);
    let offset = (address % (1 << SHIFT)) as usize;
    let size = found.as_ref().map_or(0, |found| found.bytes.len());
    match found.filter(|_| offset + len <= size) {
        None => Err(format!("out of bounds: {len} bytes at {address:#x}, in a global allocation of {size}")),
        Some(found) if found.gpu != user.gpu => {
            Err(format!("wrong device: {address:#x} is on GPU {}, and is used on GPU {}", found.gpu, user.gpu))
        }
        Some(found) if found.collectives > 0 && found.collective_stream != user.stream => {
            Err(format!("too early: a collective on another stream has yet to write near {address:#x}"))
        }
        Some(found) => Ok((found, offset)),
    }
}

impl Allocation {
    #[inline]
    fn read(&self, offset: usize, out: &mut [u8]) {
        for (from, to) in self.bytes[offset..].iter().zip(out) {
            *to = !*from;
        }
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        for (to, from) in self.bytes[offset..].chunks_mut(4096).zip(bytes.chunks(4096)) {
            // Writing what is already there would commit the page.
            if to.iter().zip(from).fold(false, |differs, (to, from)| differs | (*to != !*from)) {
                for (to, from) in to.iter_mut().zip(from) {
                    *to = !*from;
                }
            }
        }
    }
}
