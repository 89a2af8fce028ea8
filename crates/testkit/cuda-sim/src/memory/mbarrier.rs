//! mbarriers, and the bulk copies that signal them.

use std::collections::VecDeque;

use super::shared::{AGENTS, Access, Clocks, Shared};

/// Both the arrivals and the bytes that a phase can wait for are below this.
const LIMIT: i64 = 1 << 20;

pub(super) struct Mbarrier {
    /// Its copies' place in the clocks.
    agent: usize,
    arrivals: i64,
    /// How many phases have completed.
    phases: u32,
    pending_arrivals: i64,
    pending_bytes: i64,
    /// What all who have arrived knew, and the same as of the last completed phase.
    arrived: Clocks,
    completed: Clocks,
    /// They land one by one when it is waited for, and only until the phase completes.
    copies: VecDeque<(usize, Vec<u8>)>,
}

impl Mbarrier {
    fn complete_if_due(&mut self) {
        if (self.pending_arrivals, self.pending_bytes) == (0, 0) {
            self.phases += 1;
            self.pending_arrivals = self.arrivals;
            self.arrived.seen[self.agent] = self.phases;
            self.completed = self.arrived.clone();
        }
    }
}

impl Shared {
    pub(crate) fn init_mbarrier(&mut self, warp: usize, address: usize, arrivals: u32) -> Result<(), String> {
        self.access(warp, address, 8, Access::Write)?;
        let agent = AGENTS.start + self.mbarriers.len();
        let arrivals = arrivals.into();
        if !(1..LIMIT).contains(&arrivals) || !AGENTS.contains(&agent) || self.mbarriers.contains_key(&address) {
            return Err(format!("an mbarrier for {arrivals} arrivals, or one too many, or one that is made twice"));
        }
        let arrived = Clocks::ZERO;
        let completed = Clocks::ZERO;
        let copies = VecDeque::new();
        let fresh = Mbarrier {
            agent,
            arrivals,
            phases: 0,
            pending_arrivals: arrivals,
            pending_bytes: 0,
            arrived,
            completed,
            copies,
        };
        self.mbarriers.insert(address, fresh);
        Ok(())
    }

    /// Arrives, after adding `bytes` to what the phase waits for.
    pub(crate) fn arrive(&mut self, warp: usize, address: usize, bytes: u32) -> Result<(), String> {
        let clocks = self.clocks[warp].clone();
        let mbarrier = self.mbarrier(warp, address, Access::Read)?;
        mbarrier.pending_bytes += i64::from(bytes);
        mbarrier.pending_arrivals -= 1;
        if mbarrier.pending_arrivals < 0 || mbarrier.pending_bytes >= LIMIT {
            return Err(format!("the mbarrier at {address:#x} has too many arrivals or bytes in one phase"));
        }
        mbarrier.arrived.join(&clocks);
        mbarrier.complete_if_due();
        self.tick(warp);
        self.signals += 1;
        Ok(())
    }

    /// Starts a bulk copy of `bytes` to `to`, which will signal the mbarrier at `address`.
    pub(crate) fn copy_bulk(&mut self, warp: usize, address: usize, to: usize, bytes: Vec<u8>) -> Result<(), String> {
        self.access(warp, to, bytes.len(), Access::Copy)?;
        self.mbarrier(warp, address, Access::AsyncRead)?.copies.push_back((to, bytes));
        self.signals += 1;
        Ok(())
    }

    /// Whether the phase with this parity is the last to have completed.
    pub(crate) fn try_wait(&mut self, warp: usize, address: usize, parity: u32) -> Result<bool, String> {
        loop {
            let mbarrier = self.mbarrier(warp, address, Access::Read)?;
            if mbarrier.phases % 2 != parity % 2 {
                let completed = mbarrier.completed.clone();
                self.clocks[warp].join(&completed);
                return Ok(true);
            }
            let Some((to, bytes)) = mbarrier.copies.pop_front() else { return Ok(false) };
            let stamp = (mbarrier.agent, mbarrier.phases + 1);
            mbarrier.pending_bytes -= bytes.len() as i64;
            mbarrier.complete_if_due();
            self.land(stamp, to, &bytes);
            self.signals += 1;
        }
    }

    /// The fewest phases that any mbarrier has completed, or 0 if there is none.
    pub(crate) fn fewest_phases(&self) -> u32 {
        self.mbarriers.values().map(|mbarrier| mbarrier.phases).min().unwrap_or(0)
    }

    pub(crate) fn has_bulk_copies_in_flight(&self) -> bool {
        self.mbarriers.values().any(|mbarrier| !mbarrier.copies.is_empty())
    }

    fn mbarrier(&mut self, warp: usize, address: usize, access: Access) -> Result<&mut Mbarrier, String> {
        self.observe(warp, address, access)?;
        self.mbarriers.get_mut(&address).ok_or_else(|| format!("no mbarrier has been made at {address:#x}"))
    }
}
