//! A thread for each of a model's ranks, and the limit on how long they are waited for.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hilt_kernels::{Abort, DeviceError};

use crate::engine::no_thread;
use crate::error::panic_message;

/// A `T` for each rank. All are given the same calls, at the same time.
pub(super) enum Ranks<T> {
    /// One rank runs on the caller's thread.
    Alone(T),
    Threads(Threads<T>),
}

type Job<T> = Box<dyn FnOnce(&mut T) + Send>;

pub(super) struct Threads<T> {
    jobs: Vec<Sender<Job<T>>>,
    /// Nothing is ever sent on this channel. It closes once every thread has dropped its `T`.
    ended: Receiver<()>,
    connection: Connection,
}

/// What the ranks of a model share.
#[derive(Clone)]
pub(super) struct Connection {
    abort: Abort,
    /// The longest that any call may take.
    timeout: Duration,
    /// The first failure. The other ranks' errors are only consequences of it.
    failure: Arc<OnceLock<String>>,
}

impl Connection {
    pub(super) fn new(abort: Abort, timeout: Duration) -> Self {
        Self { abort, timeout, failure: Arc::default() }
    }

    /// Stops all the ranks for good, since those that are left would wait for ever in their next collective.
    fn fail(&self, cause: String) -> DeviceError {
        let first_cause = self.failure.get_or_init(|| cause);
        (self.abort)();
        DeviceError::Fault(first_cause.clone())
    }
}

impl<T: Send + 'static> Ranks<T> {
    /// Without a `connection` there must be one rank. Otherwise each thread calls `enter` first.
    pub(super) fn start(mut ranks: Vec<T>, connection: Option<Connection>, enter: fn(&T)) -> Result<Self, DeviceError> {
        let Some(connection) = connection else { return Ok(Self::Alone(ranks.remove(0))) };
        let (alive, ended) = mpsc::channel();
        let mut jobs = Vec::new();
        for (index, mut rank) in ranks.into_iter().enumerate() {
            let (sender, receiver) = mpsc::channel::<Job<T>>();
            let alive = alive.clone();
            let run = move || {
                enter(&rank);
                receiver.into_iter().for_each(|job| job(&mut rank));
                drop(rank);
                drop(alive);
            };
            std::thread::Builder::new().name(format!("hilt-rank-{index}")).spawn(run).map_err(no_thread)?;
            jobs.push(sender);
        }
        Ok(Self::Threads(Threads { jobs, ended, connection }))
    }

    /// Gives each rank's result. If one of several fails, panics or takes too long, this call and all later ones fail with that cause.
    pub(super) fn call<A, R>(
        &mut self,
        argument: A,
        work: fn(&mut T, A) -> Result<R, DeviceError>,
    ) -> Result<Vec<R>, DeviceError>
    where
        A: Clone + Send + 'static,
        R: Send + 'static,
    {
        match self {
            Self::Alone(rank) => Ok(vec![work(rank, argument)?]),
            Self::Threads(threads) => threads.call_each(vec![argument; threads.jobs.len()], work),
        }
    }

    /// Like `call`, for work that has no result. A failure is reported by the next call.
    pub(super) fn tell<A: Clone + Send + 'static>(&mut self, argument: A, work: fn(&mut T, A)) {
        let _ = self.call((argument, work), |rank, (argument, work)| {
            work(rank, argument);
            Ok(())
        });
    }
}

impl<T: 'static> Threads<T> {
    /// As [`Ranks::call`], but each rank has an argument of its own.
    pub(super) fn call_each<A, R>(
        &self,
        arguments: Vec<A>,
        work: fn(&mut T, A) -> Result<R, DeviceError>,
    ) -> Result<Vec<R>, DeviceError>
    where
        A: Send + 'static,
        R: Send + 'static,
    {
        if let Some(cause) = self.connection.failure.get() {
            return Err(DeviceError::Fault(cause.clone()));
        }
        let (sender, replies) = mpsc::channel();
        for (index, (jobs, argument)) in self.jobs.iter().zip(arguments).enumerate() {
            let sender = sender.clone();
            let job = move |rank: &mut T| {
                let reply = match catch_unwind(AssertUnwindSafe(|| work(rank, argument))) {
                    Ok(result) => result.map_err(|error| format!("rank {index} failed: {error}")),
                    Err(panic) => Err(format!("rank {index} panicked: {}", panic_message(&*panic))),
                };
                // The caller has gone if another rank has failed.
                let _ = sender.send((index, reply));
            };
            jobs.send(Box::new(job))
                .map_err(|_| self.connection.fail(format!("the thread of rank {index} has ended")))?;
        }

        let timeout = self.connection.timeout;
        let started = Instant::now();
        let mut results: Vec<_> = self.jobs.iter().map(|_| None).collect();
        for _ in &self.jobs {
            match replies.recv_timeout(timeout.saturating_sub(started.elapsed())) {
                Ok((index, reply)) => results[index] = Some(reply.map_err(|cause| self.connection.fail(cause))?),
                Err(_) => {
                    let silent = Vec::from_iter((0..results.len()).filter(|&index| results[index].is_none()));
                    return Err(self
                        .connection
                        .fail(format!("the ranks {silent:?} did not answer within {timeout:?}")));
                }
            }
        }
        Ok(results.into_iter().flatten().collect())
    }
}

impl<T> Drop for Threads<T> {
    /// Waits for the devices to be freed, so that another model can have their memory. A rank that hangs is left behind.
    fn drop(&mut self) {
        self.jobs.clear();
        if self.ended.recv_timeout(self.connection.timeout) == Err(mpsc::RecvTimeoutError::Timeout) {
            self.connection.fail("a rank did not stop".into());
        }
    }
}

/// Runs `work` for all the ranks in parallel. It may borrow data and has no time limit, but must not use collectives.
pub(super) fn in_parallel<T: Send, R: Send, E: From<DeviceError> + Send>(
    ranks: Vec<T>,
    work: impl Fn(T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    if ranks.len() == 1 {
        return ranks.into_iter().map(work).collect();
    }
    std::thread::scope(|scope| {
        let spawn = |rank| std::thread::Builder::new().name("hilt-rank-load".into()).spawn_scoped(scope, || work(rank));
        let threads = ranks.into_iter().map(spawn).collect::<Result<Vec<_>, _>>().map_err(no_thread)?;
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

#[cfg(test)]
mod tests {
    use std::sync::{Condvar, Mutex};

    use super::*;

    /// A rank's index, and a collective that never finishes unless it is aborted.
    type Stuck = (usize, Arc<(Mutex<bool>, Condvar)>);

    fn wait_for_abort((_, aborted): &Stuck) -> Result<(), DeviceError> {
        drop(aborted.1.wait_while(aborted.0.lock().unwrap(), |is_aborted| !*is_aborted));
        Err(DeviceError::Fault("aborted".into()))
    }

    /// The errors of a call to three ranks, and of the call after it.
    fn errors(timeout: Duration, work: fn(&mut Stuck, ()) -> Result<(), DeviceError>) -> [String; 2] {
        let aborted = Arc::new((Mutex::new(false), Condvar::new()));
        let states = (0..3).map(|index| (index, aborted.clone())).collect();
        let abort = move || {
            *aborted.0.lock().unwrap() = true;
            aborted.1.notify_all();
        };
        let mut ranks = Ranks::start(states, Some(Connection::new(Arc::new(abort), timeout)), |_| {}).unwrap();
        [work, |_, ()| Ok(())].map(|work| ranks.call((), work).unwrap_err().to_string())
    }

    #[test]
    fn the_first_failure_frees_the_other_ranks_and_is_the_cause_from_then_on() {
        let panics =
            errors(Duration::MAX, |rank, ()| if rank.0 == 1 { panic!("on purpose") } else { wait_for_abort(rank) });
        assert!(panics.iter().all(|error| error.ends_with("rank 1 panicked: on purpose")), "{panics:?}");
        let fails =
            errors(
                Duration::MAX,
                |rank, ()| if rank.0 == 2 { Err(DeviceError::OutOfMemory(0)) } else { wait_for_abort(rank) },
            );
        assert!(fails.iter().all(|error| error.contains("rank 2 failed: out of memory")), "{fails:?}");
        let hangs = errors(Duration::from_millis(50), |rank, ()| wait_for_abort(rank));
        assert!(
            hangs.iter().all(|error| error.ends_with("the ranks [0, 1, 2] did not answer within 50ms")),
            "{hangs:?}"
        );
    }
}
