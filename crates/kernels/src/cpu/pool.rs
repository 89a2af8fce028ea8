//! A persistent thread pool for jobs that last microseconds.
//!
//! Workers spin between the operations of a step and sleep when no work comes. The caller works too, and
//! waits only for workers that joined the job, so a core stolen by another process costs its share and no more.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How long a worker spins before it sleeps. Longer than the host's work between two steps.
const SPIN_TIME: Duration = Duration::from_millis(1);

/// One job: a function that every thread calls with its own index.
type ParallelFn<'a> = &'a (dyn Fn(usize) + Sync);

pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// For each thread, the next item of its share.
    cursors: Vec<Cursor>,
    /// One job runs at a time, and a job cannot start another: the pool is not `Sync`.
    one_caller: PhantomData<Cell<()>>,
}

#[derive(Default)]
struct Shared {
    /// The running job, on the caller's stack, or null.
    job: AtomicPtr<ParallelFn<'static>>,
    /// Counts jobs, so that a worker enters each at most once.
    epoch: AtomicUsize,
    /// Workers that may be using `job`.
    inside: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

/// On cache lines of its own, so that a thread claiming from its share disturbs no other.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

impl Pool {
    /// A pool of `threads` threads, counting the caller's.
    pub(crate) fn new(threads: usize) -> std::io::Result<Self> {
        let cursors = (0..threads).map(|_| Cursor::default()).collect();
        let mut pool = Self { shared: Arc::default(), workers: Vec::new(), cursors, one_caller: PhantomData };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            pool.workers
                .push(thread::Builder::new().name(format!("hilt-cpu-{index}")).spawn(move || shared.work(index))?);
        }
        Ok(pool)
    }

    pub(crate) fn threads(&self) -> usize {
        self.cursors.len()
    }

    /// Calls `task(thread, items)` on disjoint ranges of at most `grain` items that cover `0..count`.
    ///
    /// Each thread starts on a contiguous share, which keeps its reads sequential, then helps the others.
    pub(crate) fn run(&self, count: usize, grain: usize, task: &(dyn Fn(usize, Range<usize>) + Sync)) {
        if count <= grain {
            if count > 0 {
                task(0, 0..count);
            }
            return;
        }
        let threads = self.threads();
        let cursors = &self.cursors;
        for (share, cursor) in cursors.iter().enumerate() {
            cursor.0.store(count * share / threads, Relaxed);
        }
        self.broadcast(&|thread| {
            for share in (thread..threads).chain(0..thread) {
                let end = count * (share + 1) / threads;
                loop {
                    let start = cursors[share].0.fetch_add(grain, Relaxed);
                    if start >= end {
                        break;
                    }
                    task(thread, start..end.min(start + grain));
                }
            }
        });
    }

    /// Runs `job` on the caller and on every worker that turns up before the caller is done.
    fn broadcast(&self, job: ParallelFn<'_>) {
        let shared = &*self.shared;
        shared.job.store((&raw const job).cast_mut().cast(), SeqCst);
        shared.epoch.fetch_add(1, SeqCst);
        for worker in &self.workers {
            worker.thread().unpark();
        }

        shared.call(job, 0);

        shared.job.store(std::ptr::null_mut(), SeqCst);
        while !spin_briefly(|| shared.inside.load(SeqCst) == 0) {
            thread::yield_now();
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a CPU kernel panicked");
    }
}

impl Shared {
    fn work(&self, index: usize) {
        let mut seen = 0;
        loop {
            let idle_since = Instant::now();
            while !spin_briefly(|| self.epoch.load(SeqCst) != seen) {
                if idle_since.elapsed() < SPIN_TIME { thread::yield_now() } else { thread::park() }
            }
            seen = self.epoch.load(SeqCst);
            if self.closed.load(SeqCst) {
                return;
            }
            self.inside.fetch_add(1, SeqCst);
            // SAFETY: the caller clears `job` and then waits for `inside` to be 0 before the job goes out of
            // scope. `inside` was raised before this load, so a job seen here is still alive.
            if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() } {
                self.call(*job, index);
            }
            self.inside.fetch_sub(1, SeqCst);
        }
    }

    /// A panic must not unwind past a job that other threads still use, so it is raised again afterwards.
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

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.shared.epoch.fetch_add(1, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch their jobs' panics, so there is no error to report.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_visited_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        for threads in [1, 2, 5] {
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
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let pool = Pool::new(3).unwrap();
        let outcome = catch_unwind(AssertUnwindSafe(|| pool.run(9, 1, &|_, items| assert_ne!(items.start, 7))));
        assert!(outcome.is_err());
        let visits = AtomicUsize::new(0);
        pool.run(9, 1, &|_, _| _ = visits.fetch_add(1, Relaxed));
        assert_eq!(visits.into_inner(), 9);
    }
}
