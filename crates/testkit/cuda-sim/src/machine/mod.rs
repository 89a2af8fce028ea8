//! Runs a launch: one block after another, and in a block each warp in turn until it must wait.

mod bulk;
mod collective;
mod hopper;
mod transfer;
mod warp;
mod wgmma;

use self::warp::{Stop, Warp};
use crate::memory::{Global, Shared};
use crate::ptx::Kernel;

/// What every GPU from Ampere on allows.
const MAX_THREADS: usize = 1024;
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];

impl Kernel {
    /// The shared memory that every GPU which can run it allows a block.
    pub(crate) fn max_shared(&self) -> usize {
        if self.is_hopper { 227 << 10 } else { 99 << 10 }
    }
}

/// How a kernel is launched.
pub struct Launch<'a> {
    /// Blocks.
    pub grid: [u32; 3],
    /// Threads in a block.
    pub block: [u32; 3],
    /// Bytes of dynamic shared memory.
    pub shared: usize,
    /// Whether it may start before the last launch has ended: a programmatic dependent launch.
    pub overlaps: bool,
    /// The bytes of each parameter.
    pub parameters: &'a [&'a [u8]],
}

/// What a warp can reach besides its registers.
struct Block<'a> {
    kernel: &'a Kernel,
    global: &'a mut Global,
    shared: Shared,
    parameters: Vec<u8>,
    warps: usize,
    /// Whether any thread of the launch has waited for earlier kernels.
    has_waited: bool,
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
            && kernel.static_shared + shared <= kernel.max_shared();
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
        global.begin_launch(self.overlaps);
        global.pipeline_laps = u32::MAX;
        let mut warps: Vec<Warp> = (0..self.threads().div_ceil(32)).map(|index| Warp::new(kernel, index)).collect();
        let mut block =
            Block { kernel, global, shared: Shared::default(), parameters, warps: warps.len(), has_waited: false };

        // Backwards, which is as legal as any order and the one that code is least likely to count on.
        let [x, y, z] = self.grid.map(|blocks| (0..blocks).rev());
        for id in z.flat_map(|z| {
            y.clone().flat_map({
                let x = x.clone();
                move |y| x.clone().map(move |x| [x, y, z])
            })
        }) {
            block.shared.reset(kernel.static_shared + self.shared, warps.len());
            for warp in warps.iter_mut() {
                warp.reset(self, id);
            }
            let traffic = block.global.traffic;
            block.run(&mut warps).map_err(|cause| format!("{}, block {id:?}, {cause}", kernel.name))?;
            block.global.busiest_block = block.global.busiest_block.max(block.global.traffic - traffic);
            block.global.pipeline_laps = block.global.pipeline_laps.min(block.shared.fewest_phases());
        }
        if self.overlaps && !block.has_waited {
            return Err(format!("{}: missing griddepcontrol.wait: it could end before earlier kernels", kernel.name));
        }
        Ok(())
    }
}

impl Block<'_> {
    fn run(&mut self, warps: &mut [Warp]) -> Result<(), String> {
        let mut stops = vec![Stop::Polling(0); warps.len()];
        loop {
            let signals = self.shared.signals;
            for (warp, stop) in warps.iter_mut().zip(&mut stops).filter(|(_, stop)| matches!(stop, Stop::Polling(_))) {
                *stop = warp.run(self)?;
            }
            if self.pass_named_barrier(&mut stops)? {
                continue;
            }
            // A warp that has exited counts as having arrived.
            let mut live = stops.iter().copied().filter(|&stop| stop != Stop::Exited);
            if let Some(Stop::Polling(line)) = live.clone().find(|stop| matches!(stop, Stop::Polling(_))) {
                if self.shared.signals == signals {
                    return Err(format!("line {line}: deadlock: nothing will complete this mbarrier's phase"));
                }
                continue;
            }
            let Some(barrier) = live.next() else { return self.end() };
            if live.any(|other| other != barrier) {
                return Err("deadlock: its warps wait at different barriers".into());
            }
            if let Stop::Barrier(id, Some(threads)) = barrier {
                return Err(format!("deadlock: fewer than {threads} threads come to barrier {id}"));
            }
            self.shared.pass_barrier();
            for stop in stops.iter_mut().filter(|stop| **stop == barrier) {
                *stop = Stop::Polling(0);
            }
        }
    }

    /// Lets the warps go on that wait at a barrier for only some threads, if that many have come. True if it did.
    fn pass_named_barrier(&mut self, stops: &mut [Stop]) -> Result<bool, String> {
        for index in 0..stops.len() {
            let barrier @ Stop::Barrier(id, Some(threads)) = stops[index] else { continue };
            let warps: Vec<usize> = (0..stops.len()).filter(|&warp| stops[warp] == barrier).collect();
            if 32 * warps.len() > threads {
                return Err(format!("race: more than {threads} threads come to barrier {id}"));
            }
            if 32 * warps.len() == threads {
                self.shared.synchronize(&warps);
                warps.into_iter().for_each(|warp| stops[warp] = Stop::Polling(0));
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn end(&self) -> Result<(), String> {
        if self.shared.has_bulk_copies_in_flight() {
            return Err("missing wait: it ends with a bulk copy in flight".into());
        }
        Ok(())
    }
}
