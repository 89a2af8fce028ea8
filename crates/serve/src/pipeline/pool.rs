//! The text workers, which keep templating, tokenizing and parsing off the I/O and engine threads.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};

use hilt_protocol::ApiError;
use tokio::sync::oneshot;

type Work = Box<dyn FnOnce() + Send>;

/// The queue that a piece of work joins. Each lane has its own threads, so work waits only behind work of the same
/// kind.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lane {
    /// Brief work that a stream, a probe or a finished reply is waiting for. It goes first, and may use any thread.
    Output,
    /// Work on a request of an ordinary size.
    Input,
    /// Work on a large request, which may take seconds.
    LargeInput,
    /// Decoding and resizing an image.
    Image,
}

impl Lane {
    /// About 60,000 tokens of prose.
    pub(super) const MAX_INPUT_BYTES: usize = 256 << 10;

    pub(super) fn for_input(bytes: usize) -> Self {
        if bytes > Self::MAX_INPUT_BYTES { Self::LargeInput } else { Self::Input }
    }
}

thread_local! {
    /// A weak reference to a value that the caller of this thread's current work holds while it waits.
    static CALLER: RefCell<Option<Weak<dyn Send + Sync>>> = const { RefCell::new(None) };
}

/// Whether the caller of this thread's current work has stopped waiting. Long-running work should check often and stop
/// early.
pub(super) fn is_abandoned() -> bool {
    CALLER.with_borrow(|caller| caller.as_ref().is_some_and(|caller| caller.strong_count() == 0))
}

/// The text worker pool. Queued work runs whether or not its caller is being polled, so a stalled client never occupies
/// a worker.
pub(crate) struct TextPool(Arc<Shared>);

#[derive(Default)]
struct Shared {
    queues: Mutex<Queues>,
    wake: Condvar,
}

#[derive(Default)]
struct Queues {
    lanes: [VecDeque<Work>; 4],
    /// How many more pieces of work may start in each lane.
    room: [usize; 4],
    closed: bool,
}

impl TextPool {
    /// Each input lane gets `workers` threads. One extra thread is reserved for output, so that prompts can never stall
    /// a stream.
    pub(crate) fn new(workers: NonZeroUsize) -> std::io::Result<Self> {
        let pool = Self(Arc::default());
        let threads = 3 * workers.get() + 1;
        pool.0.queues().room = [threads, workers.get(), workers.get(), workers.get()];
        for index in 0..threads {
            let shared = Arc::clone(&pool.0);
            std::thread::Builder::new()
                .name(format!("hilt-text-{index}"))
                .stack_size(16 << 20)
                .spawn(move || shared.work())?;
        }
        Ok(pool)
    }

    /// Runs `work` on a worker, unless this future is dropped first. A panic becomes an error.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        lane: Lane,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let (sender, receiver) = oneshot::channel();
        // This future owns the work until it starts, so a request whose client has left is freed at once.
        let work = Arc::new(Mutex::new(Some(work)));
        let queued = Arc::downgrade(&work);
        self.0.queues().lanes[lane as usize].push_back(Box::new(move || {
            let work = queued.upgrade().and_then(|work| work.lock().ok()?.take());
            if let Some(work) = work {
                CALLER.set(Some(queued));
                let _ = sender.send(work());
            }
        }));
        self.0.wake.notify_one();
        receiver
            .await
            .map_err(|_| ApiError::internal("a text worker failed on this request; the server's log has the cause"))
    }
}

impl Queues {
    /// The first lane whose next work may start.
    fn ready_lane(&self) -> Option<usize> {
        (0..self.lanes.len()).find(|&lane| self.room[lane] > 0 && !self.lanes[lane].is_empty())
    }
}

impl Shared {
    fn queues(&self) -> MutexGuard<'_, Queues> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        let mut queues = self.queues();
        while !queues.closed {
            let lane = queues.ready_lane();
            let Some((lane, work)) = lane.and_then(|lane| Some((lane, queues.lanes[lane].pop_front()?))) else {
                queues = self.wake.wait(queues).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            queues.room[lane] -= 1;
            // Wake another thread: this one may have been woken for different work than it took, or may have just freed
            // a lane.
            if queues.ready_lane().is_some() {
                self.wake.notify_one();
            }
            drop(queues);
            // The caller learns of a panic from its dropped channel.
            let _ = catch_unwind(AssertUnwindSafe(work));
            queues = self.queues();
            queues.room[lane] += 1;
        }
    }
}

impl Drop for TextPool {
    fn drop(&mut self) {
        self.0.queues().closed = true;
        self.0.wake.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn output_is_read_while_every_worker_is_on_input_and_more_waits() {
        let pool = TextPool::new(NonZeroUsize::MIN).unwrap();
        let gate = Arc::new(Mutex::new(0));
        let (open, opened) = std::sync::mpsc::channel();
        let count = || {
            let gate = Arc::clone(&gate);
            move || *gate.lock().unwrap() += 1
        };
        let long = pool.run(Lane::Input, move || opened.recv().unwrap());
        let output = async {
            pool.run(Lane::Output, count()).await.unwrap();
            pool.run(Lane::Output, count()).await.unwrap();
            open.send(*gate.lock().unwrap()).unwrap();
        };
        let (counted_first, waiting, ()) =
            futures_util::future::join3(long, pool.run(Lane::Input, count()), output).await;
        assert_eq!((counted_first, waiting), (Ok(2), Ok(())));
    }

    #[tokio::test]
    async fn work_that_is_given_up_while_it_waits_holds_nothing() {
        use futures_util::FutureExt;
        let pool = TextPool::new(NonZeroUsize::MIN).unwrap();
        let body = Arc::new(());
        let (_open, opened) = std::sync::mpsc::channel::<()>();
        let mut long = Box::pin(pool.run(Lane::Input, move || opened.recv()));
        let held = Arc::clone(&body);
        assert!((&mut long).now_or_never().is_none() && pool.run(Lane::Input, move || held).now_or_never().is_none());
        assert_eq!(Arc::strong_count(&body), 1);
    }

    #[tokio::test]
    async fn small_work_passes_large_work_which_learns_that_it_was_given_up() {
        use futures_util::FutureExt;
        let pool = TextPool::new(NonZeroUsize::MIN).unwrap();
        let (open, opened) = std::sync::mpsc::channel();
        let (report, reports) = std::sync::mpsc::channel();
        let mut large = Box::pin(pool.run(Lane::LargeInput, move || {
            report.send(is_abandoned()).unwrap();
            opened.recv().unwrap();
            report.send(is_abandoned()).unwrap();
        }));
        assert!((&mut large).now_or_never().is_none());
        assert_eq!(reports.recv(), Ok(false));
        assert_eq!(pool.run(Lane::Input, is_abandoned).await, Ok(false));

        drop(large);
        open.send(()).unwrap();
        assert_eq!(reports.recv(), Ok(true));
        assert_eq!(pool.run(Lane::LargeInput, is_abandoned).await, Ok(false));
    }

    #[tokio::test]
    async fn a_panic_fails_one_piece_of_work_and_spares_the_worker() {
        let pool = TextPool::new(NonZeroUsize::MIN).unwrap();
        assert!(pool.run(Lane::Input, || panic!("planted")).await.is_err());
        assert_eq!(pool.run(Lane::Input, || 7).await, Ok(7));
    }
}
