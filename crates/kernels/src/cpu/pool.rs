//! A persistent thread pool for jobs that last microseconds.
//!
//! Workers spin between the operations of a step and sleep when no work comes. The caller works too, and waits only for
//! workers that joined the job. So if another process takes a core, only that core's share of the throughput is lost.
//!
//! No cache line is written by all threads. A worker touches its own share and those of `log2(threads)` others, and only
//! the caller looks at every one.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::topology::{self, Core, affinity};

/// How long a worker spins before it sleeps. Longer than the host's work between two steps.
const SPIN_TIME: Duration = Duration::from_millis(1);
/// A pool with fewer threads than this is not pinned. The server's other threads need the same few cores, and the OS
/// schedules them better.
const MIN_PINNED_THREADS: usize = 4;

/// One job: a function that every thread calls with its own index.
type ParallelFn<'a> = &'a (dyn Fn(usize) + Sync);

/// A handle on the threads. Clones share them, and take turns by job.
#[derive(Clone)]
pub(crate) struct Pool {
    workers: Arc<Workers>,
    /// Makes the pool not `Sync`, so that a job cannot start another job.
    one_caller: PhantomData<Cell<()>>,
    /// How many tasks each job has had.
    #[cfg(test)]
    pub(crate) tasks_of_jobs: std::cell::RefCell<Vec<usize>>,
}

/// Owns the threads, and ends them when it is dropped.
struct Workers {
    shared: Arc<Shared>,
    handles: Vec<JoinHandle<()>>,
    /// Held by the caller whose job is running.
    turn: Mutex<()>,
}

#[derive(Default)]
struct Shared {
    /// The running job, on the caller's stack, or null.
    job: AtomicPtr<ParallelFn<'static>>,
    /// Counts jobs, so that a worker enters each at most once.
    epoch: AtomicUsize,
    /// Workers that are asleep, or about to be.
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
    /// One for each thread, with the caller's first.
    slots: Vec<Slot>,
}

/// A thread's slot. It has its own cache lines, so that claiming a task from its share does not disturb other threads.
#[derive(Default)]
#[repr(align(128))]
struct Slot {
    /// The next task of the thread's share.
    next_task: AtomicUsize,
    /// Whether the thread may be using the job.
    is_inside: AtomicBool,
}

/// All the cores if this many threads are to be pinned, and otherwise none.
fn cores_to_pin(threads: usize) -> Vec<Core> {
    let cores = topology::cores();
    if threads == cores.len() && threads >= MIN_PINNED_THREADS { cores } else { Vec::new() }
}

impl Pool {
    /// A pool of `threads` threads, counting the caller's.
    ///
    /// If it has a thread for every core, each worker is pinned to one. Neighbouring shares of a job then run on one NUMA
    /// node, and weights stay on the node of the thread that loaded them, which is the one that reads them. With fewer
    /// threads, other processes are likely to be using some cores, and there is no telling which.
    pub(crate) fn new(threads: usize) -> std::io::Result<Self> {
        Self::on_cores(threads, &cores_to_pin(threads))
    }

    /// Divides `threads` evenly among one pool per rank, with at least one thread each. If threads are pinned, each
    /// pool gets adjacent cores, and so its own NUMA node if there are as many nodes as ranks. Each pool is returned
    /// with the core for its calling thread, which is empty if threads are not pinned.
    pub(crate) fn for_ranks(threads: usize, ranks: usize) -> std::io::Result<Vec<(Self, Core)>> {
        let cores = cores_to_pin(threads);
        let pool_of = |rank: usize| {
            let cores = topology::share_of(&cores, rank, ranks);
            Ok((Self::on_cores((threads / ranks).max(1), cores)?, cores.first().cloned().unwrap_or_default()))
        };
        (0..ranks).map(pool_of).collect()
    }

    /// Pins worker `i` to `cores[i]`, if there is one. The calling thread is not pinned, since threads that it spawns
    /// would inherit its affinity. It tends to run on the first core, which no worker uses.
    fn on_cores(threads: usize, cores: &[Core]) -> std::io::Result<Self> {
        let slots = (0..threads).map(|_| Slot::default()).collect();
        let shared = Arc::new(Shared { slots, ..Shared::default() });
        let mut workers = Workers { shared, handles: Vec::new(), turn: Mutex::default() };
        for index in 1..threads {
            let shared = Arc::clone(&workers.shared);
            let core = cores.get(index).cloned();
            let work = move || {
                if let Some(core) = core {
                    affinity::pin(&core);
                }
                shared.work(index);
            };
            workers.handles.push(thread::Builder::new().name(format!("hilt-cpu-{index}")).spawn(work)?);
        }
        Ok(Self {
            workers: Arc::new(workers),
            one_caller: PhantomData,
            #[cfg(test)]
            tasks_of_jobs: Default::default(),
        })
    }

    pub(crate) fn threads(&self) -> usize {
        self.workers.shared.slots.len()
    }

    /// The largest grain, up to `most`, with which `count` items give every thread a task.
    pub(crate) fn grain(&self, count: usize, most: usize) -> usize {
        (count / self.threads()).clamp(1, most)
    }

    /// Calls `task(thread, items)` on disjoint ranges of at most `grain` items that cover `0..count`.
    ///
    /// Each thread starts on a contiguous share, which keeps its reads sequential, and then helps others.
    pub(crate) fn run(&self, count: usize, grain: usize, task: &(dyn Fn(usize, Range<usize>) + Sync)) {
        let tasks = count.div_ceil(grain);
        #[cfg(test)]
        self.tasks_of_jobs.borrow_mut().push(tasks);
        if tasks <= 1 {
            if count > 0 {
                task(0, 0..count);
            }
            return;
        }
        // A panic is raised only after its job has ended, so it leaves nothing half done.
        let _turn = self.workers.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let slots = &self.workers.shared.slots;
        // Rounding up gives the first task to the calling thread, which starts first.
        let first_task = |share: usize| (tasks * share).div_ceil(slots.len());
        for (share, slot) in slots.iter().enumerate() {
            slot.next_task.store(first_task(share), Relaxed);
        }
        self.workers.broadcast(&|thread| {
            for share in shares_to_visit(thread, slots.len()) {
                let next_task = &slots[share].next_task;
                let end = first_task(share + 1);
                // Load before the atomic add, so that a finished share's cache line is not taken from its owner.
                while next_task.load(Relaxed) < end {
                    let index = next_task.fetch_add(1, Relaxed);
                    if index < end {
                        task(thread, index * grain..count.min((index + 1) * grain));
                    }
                }
            }
        });
    }
}

/// The shares that a thread works on, in order: its own, and then those at power-of-two distances, nearest first.
///
/// The calling thread visits all the shares, so a job finishes even if no worker joins it.
fn shares_to_visit(thread: usize, threads: usize) -> impl Iterator<Item = usize> {
    let partners = (0..threads.next_power_of_two().ilog2()).map(move |bit| thread ^ (1 << bit));
    let everyone = if thread == 0 { 1..threads } else { 0..0 };
    std::iter::once(thread).chain(partners.filter(move |&partner| partner < threads)).chain(everyone)
}

impl Workers {
    /// Runs `job` on the caller and on every worker that turns up before the caller is done.
    fn broadcast(&self, job: ParallelFn<'_>) {
        let shared = &*self.shared;
        shared.job.store((&raw const job).cast_mut().cast(), SeqCst);
        shared.epoch.fetch_add(1, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            for handle in &self.handles {
                handle.thread().unpark();
            }
        }

        shared.call(job, 0);

        shared.job.store(std::ptr::null_mut(), SeqCst);
        for slot in &shared.slots[1..] {
            while !spin_briefly(|| !slot.is_inside.load(SeqCst)) {
                thread::yield_now();
            }
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a CPU kernel panicked");
    }
}

impl Shared {
    fn work(&self, index: usize) {
        let is_inside = &self.slots[index].is_inside;
        let mut seen = 0;
        loop {
            self.wait_for_job(seen);
            seen = self.epoch.load(SeqCst);
            if self.closed.load(SeqCst) {
                return;
            }
            is_inside.store(true, SeqCst);
            // SAFETY: the caller clears `job` and then waits until no worker is inside, before the job goes out of
            // scope. `is_inside` was set before this load, so a job seen here is still alive.
            if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() } {
                self.call(*job, index);
            }
            is_inside.store(false, SeqCst);
        }
    }

    fn wait_for_job(&self, seen: usize) {
        let has_job = || self.epoch.load(SeqCst) != seen;
        let idle_since = Instant::now();
        while !spin_briefly(has_job) {
            if idle_since.elapsed() < SPIN_TIME {
                thread::yield_now();
                continue;
            }
            // A caller counts sleepers after it has posted its job. So either it sees this one, or this one sees the job.
            self.sleepers.fetch_add(1, SeqCst);
            if !has_job() {
                thread::park();
            }
            self.sleepers.fetch_sub(1, SeqCst);
        }
    }

    /// Runs a job and catches any panic, which must not unwind while other threads still use the job. The panic is
    /// re-raised afterwards.
    fn call(&self, job: ParallelFn<'_>, thread: usize) {
        if catch_unwind(AssertUnwindSafe(|| job(thread))).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

/// Polls for some microseconds, and says whether `done` came true.
fn spin_briefly(done: impl Fn() -> bool) -> bool {
    (0..512).any(|_| {
        done() || {
            std::hint::spin_loop();
            false
        }
    })
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.shared.epoch.fetch_add(1, SeqCst);
        for handle in self.handles.drain(..) {
            handle.thread().unpark();
            // Workers catch their jobs' panics, so there is no error to report.
            let _ = handle.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_visited_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        for threads in [1, 2, 5, 11] {
            let pool = Pool::new(threads).unwrap();
            for _ in 0..500 {
                let visits: Vec<_> = (0..rng.usize(0..70)).map(|_| AtomicUsize::new(0)).collect();
                let grain = rng.usize(1..6);
                pool.run(visits.len(), grain, &|thread, items| {
                    assert!(thread < threads && items.len() <= grain);
                    for item in items {
                        visits[item].fetch_add(1, Relaxed);
                    }
                });
                assert!(visits.iter().all(|visits| visits.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn the_cost_of_a_job_is_far_from_quadratic_in_threads() {
        let visits: usize = (0..192).map(|thread| shares_to_visit(thread, 192).count()).sum();
        assert!(visits <= 192 * 10, "{visits}");
    }

    #[test]
    fn two_callers_take_turns() {
        let pool = Pool::new(3).unwrap();
        thread::scope(|scope| {
            for pool in [pool.clone(), pool.clone()] {
                scope.spawn(move || {
                    for _ in 0..300 {
                        let visits = AtomicUsize::new(0);
                        pool.run(20, 1, &|_, _| _ = visits.fetch_add(1, Relaxed));
                        assert_eq!(visits.into_inner(), 20);
                    }
                });
            }
        });
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_sleeping_worker_wakes_on_its_core_and_the_caller_stays_free() {
        let allowed = affinity::allowed();
        let core = vec![*allowed.last().unwrap()];
        let pool = Pool::on_cores(2, &[allowed.clone(), core.clone()]).unwrap();
        while pool.workers.shared.sleepers.load(SeqCst) == 0 {
            thread::yield_now();
        }
        let both = std::sync::Barrier::new(2);
        pool.run(2, 1, &|thread, _| {
            both.wait();
            assert_eq!(&affinity::allowed(), [&allowed, &core][thread]);
        });
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let pool = Pool::new(3).unwrap();
        let outcome = catch_unwind(AssertUnwindSafe(|| pool.run(9, 1, &|_, items| assert_ne!(items.start, 7))));
        assert!(outcome.is_err());
        let visits = AtomicUsize::new(0);
        pool.run(9, 1, &|_, _| _ = visits.fetch_add(1, Relaxed));
        assert_eq!(visits.into_inner(), 9);
    }
}
