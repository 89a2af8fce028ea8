//! A thread pool on which groups of jobs take turns, so that a group with many slow jobs does not hold up the others.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

type BoxedFn = Box<dyn FnOnce() + Send>;

/// Once this is dropped, its threads finish the queued jobs and end.
pub(crate) struct FairPool(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    wake: Condvar,
}

#[derive(Default)]
struct State {
    /// The groups that have a job queued or running.
    groups: HashMap<usize, Group>,
    /// The groups that have a job queued, in the order of their turns.
    turns: VecDeque<usize>,
    is_closed: bool,
}

#[derive(Default)]
struct Group {
    queued: VecDeque<BoxedFn>,
    /// A group runs one job at a time. A request's choices share a lock, so a second thread would only wait.
    is_running: bool,
}

impl FairPool {
    pub(crate) fn new(name: &str, threads: usize) -> std::io::Result<Self> {
        let pool = Self(Arc::new(Shared { state: Mutex::default(), wake: Condvar::new() }));
        for index in 0..threads {
            let shared = Arc::clone(&pool.0);
            std::thread::Builder::new()
                .name(format!("{name}-{index}"))
                .stack_size(16 << 20)
                .spawn(move || shared.work())?;
        }
        Ok(pool)
    }

    /// Queues a job. If the job panics, the thread survives.
    pub(crate) fn run(&self, group: usize, job: impl FnOnce() + Send + 'static) {
        let mut state = self.0.state();
        let queued = &mut state.groups.entry(group).or_default().queued;
        queued.push_back(Box::new(job));
        if queued.len() == 1 {
            state.turns.push_back(group);
        }
        self.0.wake.notify_one();
    }
}

impl Drop for FairPool {
    fn drop(&mut self) {
        self.0.state().is_closed = true;
        self.0.wake.notify_all();
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        let mut state = self.state();
        loop {
            match state.start_job() {
                Some((group, job)) => {
                    drop(state);
                    let _ = catch_unwind(AssertUnwindSafe(job));
                    state = self.state();
                    state.finish_job(group);
                    // This thread may run another group's job next, so wake a sleeping thread for this group's next
                    // job.
                    if state.turns.len() > 1 {
                        self.wake.notify_one();
                    }
                }
                None if state.is_closed => return,
                None => state = self.wake.wait(state).unwrap_or_else(PoisonError::into_inner),
            }
        }
    }
}

impl State {
    fn start_job(&mut self) -> Option<(usize, BoxedFn)> {
        let turn = self.turns.iter().position(|key| !self.groups[key].is_running)?;
        let key = self.turns.remove(turn)?;
        let group = self.groups.get_mut(&key)?;
        let job = group.queued.pop_front()?;
        group.is_running = true;
        if !group.queued.is_empty() {
            self.turns.push_back(key);
        }
        Some((key, job))
    }

    fn finish_job(&mut self, key: usize) {
        let group = self.groups.get_mut(&key).expect("a group stays while it has a job running");
        group.is_running = false;
        if group.queued.is_empty() {
            self.groups.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_group_of_stuck_jobs_holds_up_no_other_group() {
        let pool = FairPool::new("test", 4).unwrap();
        let (finished, finishes) = mpsc::channel();
        let gate = Arc::new(Mutex::new(()));
        let closed_gate = gate.lock().unwrap();
        for job in 0..64 {
            let gate = Arc::clone(&gate);
            let finished = finished.clone();
            pool.run(10 + job % 3, move || {
                drop(gate.lock());
                finished.send("stuck").unwrap();
            });
        }
        pool.run(2, || panic!("planted"));
        pool.run(2, move || finished.send("other").unwrap());
        assert_eq!(finishes.recv_timeout(Duration::from_secs(60)), Ok("other"));

        drop(closed_gate);
        drop(pool);
        assert_eq!(finishes.iter().count(), 64);
    }
}
