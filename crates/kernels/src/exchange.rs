//! An all-gather between the threads of several ranks, within one process.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};

use crate::{Abort, DeviceError, Rank};

/// How long a rank spins before it sleeps. Ranks do equal work, so the last usually arrives soon after the first.
const SPIN_TIME: Duration = Duration::from_micros(200);

/// One rank's end of an exchange.
pub(crate) struct Exchange<T> {
    pub(crate) rank: Rank,
    shared: Arc<Shared<T>>,
}

struct Shared<T> {
    /// `[round % 2][rank]`. No rank can be two rounds ahead of another, so none writes what another has yet to read.
    posts: [Vec<RwLock<Vec<T>>>; 2],
    /// How many rounds every rank has posted in.
    rounds: AtomicUsize,
    /// Why it has been aborted, if it has.
    failure: OnceLock<String>,
    /// How many ranks have posted in this round.
    arrivals: Mutex<usize>,
    changed: Condvar,
}

/// What every rank posted in one round, in the order of the ranks.
pub(crate) struct Posts<'a, T>(Vec<RwLockReadGuard<'a, Vec<T>>>);

impl<T> Posts<'_, T> {
    pub(crate) fn slices(&self) -> Vec<&[T]> {
        self.0.iter().map(|post| &post[..]).collect()
    }
}

impl<T: Send + Sync + 'static> Exchange<T> {
    /// Creates an end for each of `count` ranks, and the handle that aborts their waits.
    pub(crate) fn between(count: usize) -> (Vec<Self>, Abort) {
        let shared = Arc::new(Shared {
            posts: [(); 2].map(|()| (0..count).map(|_| RwLock::default()).collect()),
            rounds: AtomicUsize::new(0),
            failure: OnceLock::new(),
            arrivals: Mutex::new(0),
            changed: Condvar::new(),
        });
        let ends = Rank::all(count).map(|rank| Self { rank, shared: Arc::clone(&shared) }).collect();
        (ends, Arc::new(move || shared.abort("the ranks have been stopped".into())))
    }

    /// Posts this rank's values, and waits until every rank has done so. `write` fills in the list, which still holds
    /// an older post.
    pub(crate) fn post(&self, write: impl FnOnce(&mut Vec<T>)) -> Result<Posts<'_, T>, DeviceError> {
        self.check()?;
        let round = self.shared.rounds.load(Ordering::Acquire);
        let posts = &self.shared.posts[round % 2];
        write(&mut posts[self.rank.index].write().unwrap_or_else(PoisonError::into_inner));
        self.shared.finish_round(round);
        self.check()?;
        Ok(Posts(posts.iter().map(|post| post.read().unwrap_or_else(PoisonError::into_inner)).collect()))
    }

    /// Fails once the exchange has been aborted.
    pub(crate) fn check(&self) -> Result<(), DeviceError> {
        self.shared.failure.get().map_or(Ok(()), |cause| Err(DeviceError::Fault(cause.clone())))
    }

    /// Says that this rank will post no more, and why, so that no other waits for it.
    #[cfg_attr(not(any(test, feature = "cuda")), expect(dead_code))]
    pub(crate) fn leave(&self, cause: &DeviceError) {
        self.shared.abort(format!("rank {} failed: {cause}", self.rank.index));
    }
}

impl<T: Send + Sync + 'static> Default for Exchange<T> {
    /// The exchange of a single device.
    fn default() -> Self {
        Self::between(1).0.remove(0)
    }
}

impl<T> Shared<T> {
    /// Returns once every rank has called this, or the exchange is aborted.
    fn finish_round(&self, round: usize) {
        let lock = || self.arrivals.lock().unwrap_or_else(PoisonError::into_inner);
        let mut arrivals = lock();
        *arrivals += 1;
        if *arrivals == self.posts[0].len() {
            *arrivals = 0;
            self.rounds.store(round + 1, Ordering::Release);
            return self.changed.notify_all();
        }
        drop(arrivals);

        let must_wait = || self.rounds.load(Ordering::Acquire) == round && self.failure.get().is_none();
        let started = Instant::now();
        while must_wait() {
            if started.elapsed() > SPIN_TIME {
                return drop(self.changed.wait_while(lock(), |_| must_wait()));
            }
            std::thread::yield_now();
        }
    }

    fn abort(&self, cause: String) {
        self.failure.get_or_init(|| cause);
        // Holding the lock ensures that no rank is between checking the flag and going to sleep.
        let _arrivals = self.arrivals.lock();
        self.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_sees_every_post_of_each_round() {
        std::thread::scope(|scope| {
            for end in Exchange::between(3).0 {
                scope.spawn(move || {
                    for round in 0..500 {
                        let posts = end.post(|own| *own = vec![round, end.rank.index]).unwrap();
                        assert_eq!(posts.slices(), [[round, 0], [round, 1], [round, 2]]);
                    }
                });
            }
        });
    }

    #[test]
    fn a_rank_that_leaves_tells_the_others_why() {
        let (ends, abort) = Exchange::<u8>::between(2);
        ends[1].leave(&DeviceError::OutOfMemory(0));
        abort();
        assert!(ends[0].post(|_| {}).is_err_and(|error| error.to_string().contains("rank 1 failed: out of memory")));
    }

    #[test]
    fn an_abort_wakes_a_rank_that_waits() {
        let (ends, abort) = Exchange::<u8>::between(2);
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| ends[0].post(|_| {}).is_err());
            std::thread::sleep(10 * SPIN_TIME);
            abort();
            assert!(waiting.join().unwrap() && ends[1].post(|_| {}).is_err());
        });
    }
}
