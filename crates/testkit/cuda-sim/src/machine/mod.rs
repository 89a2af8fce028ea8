//! Runs a launch: one block after another, and in a block each warp in turn until it must wait.

mod collective;
mod transfer;
mod warp;

use self::warp::Warp;
use crate::memory::{Global, Shared};
use crate::ptx::Kernel;

/// What every GPU from Ampere on allows. Some allow more shared memory.
const MAX_THREADS: usize = 1024;
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
pub(crate) const MAX_SHARED: usize = 99 << 10;

/// How a kernel is launched.
pub struct Launch<'a> {
    /// Blocks.
    pub grid: [u32; 3],
    /// Threads in a block.
    pub block: [u32; 3],
    /// Bytes of dynamic shared memory.
    pub shared: usize,
    /// The bytes of each parameter.
    pub parameters: &'a [&'a [u8]],
}

/// What a warp can reach besides its registers.
struct Block<'a> {
    kernel: &'a Kernel,
    global: &'a mut Global,
    shared: Shared,
    parameters: Vec<u8>,
}

impl Launch<'_> {
    fn threads(&self) -> usize {
        self.block.iter().map(|&threads| threads as usize).product()
    }

    pub(crate) fn check(&self, kernel: &Kernel) -> Result<(), String> {
        let Self { grid, block, shared, .. } = self;
        let fits = (1..=kernel.max_threads.unwrap_or(MAX_THREADS).min(MAX_THREADS)).contains(&self.threads())
            && grid.iter().zip(MAX_GRID).all(|(&blocks, most)| (1..=most).contains(&blocks))
            && kernel.static_shared <= 48 << 10
            && kernel.static_shared + shared <= MAX_SHARED;
        let sizes = self.parameters.iter().map(|bytes| bytes.len());
        if !fits || !sizes.eq(kernel.parameters.iter().map(|(_, size)| *size)) {
            return Err(format!(
                "{}: invalid launch of {grid:?} blocks of {block:?} with {shared} bytes, or of these parameters",
                kernel.name
            ));
        }
        Ok(())
    }

    /// Runs the kernel to its end.
    pub fn run(&self, kernel: &Kernel, global: &mut Global) -> Result<(), String> {
        self.check(kernel)?;
        let mut parameters = Vec::new();
        for (bytes, &(offset, _)) in self.parameters.iter().zip(&kernel.parameters) {
            parameters.resize(offset, 0);
            parameters.extend(*bytes);
        }
        let mut block = Block { kernel, global, shared: Shared::default(), parameters };
        let mut warps: Vec<Warp> = (0..self.threads().div_ceil(32)).map(|index| Warp::new(kernel, index)).collect();

        // Backwards, which is as legal as any order and the one that code is least likely to count on.
        let [x, y, z] = self.grid.map(|blocks| (0..blocks).rev());
        for id in z.flat_map(|z| {
            y.clone().flat_map({
                let x = x.clone();
                move |y| x.clone().map(move |x| [x, y, z])
            })
        }) {
            block.shared.reset(kernel.static_shared + self.shared);
            warps.iter_mut().for_each(|warp| warp.reset(self, id));
            block.run(&mut warps).map_err(|cause| format!("{}, block {id:?}, {cause}", kernel.name))?;
        }
        Ok(())
    }
}

impl Block<'_> {
    fn run(&mut self, warps: &mut [Warp]) -> Result<(), String> {
        loop {
            let mut barrier = None;
            for warp in &mut *warps {
                // A warp that has exited counts as having arrived.
                let Some(id) = warp.run(self)? else { continue };
                if *barrier.get_or_insert(id) != id {
                    return Err("deadlock: its warps wait at different barriers".into());
                }
            }
            if barrier.is_none() {
                return Ok(());
            }
            self.shared.pass_barrier();
        }
    }
}
