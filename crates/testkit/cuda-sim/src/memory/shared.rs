//! One block's shared memory, which finds races by vector clocks: whatever order the warps happen to run in, two
//! accesses conflict unless a barrier or an mbarrier orders them.

use std::collections::HashMap;
use std::ops::Range;

use super::mbarrier::Mbarrier;

const WARPS: usize = 32;
/// Those who access memory: the warps, and for each mbarrier the bulk copies that signal it.
pub(super) const AGENTS: Range<usize> = WARPS..WARPS + 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    Atomic,
    /// By `wgmma`. It goes through the async proxy, which sees an ordinary write only after a proxy fence.
    AsyncRead,
    /// The start of a copy, which may land at any time until it is waited for.
    Copy,
}

/// What is known to have happened.
#[derive(Clone)]
pub(super) struct Clocks {
    /// For each agent, up to when.
    pub(super) seen: [u32; AGENTS.end],
    /// For each warp, up to when its writes have passed a proxy fence too.
    fenced: [u32; WARPS],
}

impl Clocks {
    pub(super) const ZERO: Self = Self { seen: [0; _], fenced: [0; _] };

    pub(super) fn join(&mut self, other: &Self) {
        for (own, other) in self.seen.iter_mut().zip(other.seen) {
            *own = other.max(*own);
        }
        for (own, other) in self.fenced.iter_mut().zip(other.fenced) {
            *own = other.max(*own);
        }
    }
}

/// One access in a word's history, which goes back to its last write. Words with the same history share it.
#[derive(Clone, Copy, PartialEq)]
struct Event {
    access: Access,
    agent: usize,
    clock: u32,
    /// Indices into the events. The first of those stands for nothing at all.
    earlier: u32,
    write: u32,
    /// Whether this or an earlier one is atomic. If not, a read can conflict only with the write.
    has_atomics: bool,
}

#[derive(Default)]
pub(crate) struct Shared {
    bytes: Vec<u8>,
    /// For each word, its latest event.
    words: Vec<u32>,
    events: Vec<Event>,
    /// Events before this one precede a barrier that all warps have passed.
    floor: u32,
    /// The last access checked and the history that it met, and then what that became. Neighbours are usually alike.
    memo: Option<((Access, usize, u32), u32)>,
    pub(super) clocks: Vec<Clocks>,
    pub(super) mbarriers: HashMap<usize, Mbarrier>,
    /// Counts whatever could end a wait for an mbarrier.
    pub(crate) signals: u64,
}

impl Shared {
    pub(crate) fn reset(&mut self, size: usize, warps: usize) {
        self.bytes.clear();
        self.bytes.resize(size, 0xff);
        self.words.clear();
        self.words.resize(size.div_ceil(4), 0);
        self.events.clear();
        self.events.push(Event { access: Access::Write, agent: 0, clock: 0, earlier: 0, write: 0, has_atomics: false });
        self.mbarriers.clear();
        self.clocks = vec![Clocks::ZERO; warps];
        self.pass_barrier();
    }

    pub(crate) fn pass_barrier(&mut self) {
        self.synchronize(&Vec::from_iter(0..self.clocks.len()));
        self.floor = self.events.len() as u32;
    }

    /// Lets each of these warps see what all of them have done.
    pub(crate) fn synchronize(&mut self, warps: &[usize]) {
        let mut all = Clocks::ZERO;
        for &warp in warps {
            all.join(&self.clocks[warp]);
        }
        for &warp in warps {
            self.clocks[warp] = all.clone();
            self.tick(warp);
        }
    }

    /// `fence.proxy.async`.
    pub(crate) fn fence(&mut self, warp: usize) {
        let Clocks { seen, fenced } = &mut self.clocks[warp];
        fenced.copy_from_slice(&seen[..WARPS]);
        self.tick(warp);
    }

    /// Sets what the warp does next apart from what it has just made known.
    pub(super) fn tick(&mut self, warp: usize) {
        self.clocks[warp].seen[warp] += 1;
        self.memo = None;
    }

    #[inline]
    pub(crate) fn access(
        &mut self,
        warp: usize,
        address: usize,
        len: usize,
        access: Access,
    ) -> Result<&mut [u8], String> {
        for word in self.words_of(address, len)? {
            let key = (access, warp, self.words[word]);
            self.words[word] = match self.memo {
                Some((known, after)) if known == key => after,
                _ => {
                    let after =
                        self.extend(key).map_err(|cause| format!("{cause}, at {:#x} in shared memory", 4 * word))?;
                    self.memo.insert((key, after)).1
                }
            };
        }
        Ok(&mut self.bytes[address..address + len])
    }

    /// Ends a copy. It is seen by whoever sees this `agent` up to this `clock`.
    pub(super) fn land(&mut self, (agent, clock): (usize, u32), address: usize, bytes: &[u8]) {
        let event =
            self.record(Event { access: Access::Write, agent, clock, earlier: 0, write: 0, has_atomics: false });
        self.words[address / 4..(address + bytes.len()) / 4].fill(event);
        self.bytes[address..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Ends a `cp.async`, which its own warp has waited for.
    pub(crate) fn end_copy(&mut self, warp: usize, address: usize, bytes: &[u8]) {
        self.land((warp, self.clocks[warp].seen[warp]), address, bytes);
    }

    /// Checks that the warp sees the last write, and leaves no event.
    pub(super) fn observe(&self, warp: usize, address: usize, access: Access) -> Result<(), String> {
        let latest = self.words[self.words_of(address, 4)?.start];
        self.check_write(warp, latest, access).map_err(|cause| format!("{cause}, at {address:#x} in shared memory"))
    }

    #[inline]
    fn words_of(&self, address: usize, len: usize) -> Result<Range<usize>, String> {
        if address.saturating_add(len) > self.bytes.len() {
            return Err(format!(
                "out of bounds: {len} bytes at {address:#x}, in {} of shared memory",
                self.bytes.len()
            ));
        }
        Ok(address / 4..(address + len).div_ceil(4))
    }

    fn check_write(&self, warp: usize, latest: u32, access: Access) -> Result<(), String> {
        let latest = self.events[latest as usize];
        let write = if latest.access == Access::Write { latest } else { self.events[latest.write as usize] };
        let Event { agent, clock, .. } = write;
        let Clocks { seen, fenced } = &self.clocks[warp];
        if latest.access == Access::Copy || (AGENTS.contains(&agent) && seen[agent] < clock) {
            Err(format!("missing wait: warp {warp} has not waited for an asynchronous copy"))
        } else if seen[agent] < clock {
            Err(race(warp, agent))
        } else if access == Access::AsyncRead && fenced.get(agent).is_some_and(|&fenced| fenced < clock) {
            Err(format!("missing proxy fence: the async proxy need not see what warp {agent} wrote"))
        } else {
            Ok(())
        }
    }

    /// Checks an access against a history, and gives the history with it.
    fn extend(&mut self, (access, warp, latest): (Access, usize, u32)) -> Result<u32, String> {
        self.check_write(warp, latest, access)?;
        let is_read = |access| matches!(access, Access::Read | Access::AsyncRead);
        let last = self.events[latest as usize];
        let seen = &self.clocks[warp].seen;
        let mut at = if is_read(access) && !last.has_atomics { 0 } else { latest };
        while at >= self.floor {
            let other = self.events[at as usize];
            let commutes = (is_read(access) && is_read(other.access))
                || (access, other.access) == (Access::Atomic, Access::Atomic);
            if !commutes && seen[other.agent] < other.clock {
                return Err(race(warp, other.agent));
            }
            at = other.earlier;
        }

        let event = Event { access, agent: warp, clock: seen[warp], earlier: 0, write: 0, has_atomics: false };
        Ok(match access {
            Access::Write | Access::Copy => self.record(event),
            _ if (last.access, last.agent, last.clock) == (access, warp, event.clock) => latest,
            _ => self.record(Event {
                earlier: latest,
                write: if last.access == Access::Write { latest } else { last.write },
                has_atomics: access == Access::Atomic || last.has_atomics,
                ..event
            }),
        })
    }

    fn record(&mut self, event: Event) -> u32 {
        if self.events.last() != Some(&event) {
            self.events.push(event);
        }
        self.events.len() as u32 - 1
    }
}

fn race(warp: usize, other: usize) -> String {
    format!("race: nothing orders warps {warp} and {other}")
}
