//! The text workers, which keep templating, tokenizing and parsing off the I/O and engine threads.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use hilt_protocol::ApiError;
use tokio::sync::oneshot;

type Work = Box<dyn FnOnce() + Send>;

/// Which queue work joins.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lane {
    /// Brief work that a stream, a probe or a finished reply is waiting for. It goes first.
    Output,
    /// Work on a request, which may take a second.
    Input,
}

/// Queued work runs whether or not its caller is being polled, so a stalled client holds no worker.
pub(crate) struct TextPool(Arc<Shared>);

#[derive(Default)]
struct Shared {
    queues: Mutex<Queues>,
    wake: Condvar,
}

#[derive(Default)]
struct Queues {
    lanes: [VecDeque<Work>; 2],
    /// How many more pieces of input work may start.
    input_room: usize,
    closed: bool,
}

impl TextPool {
    /// It has one thread more than may work on input, so that no number of long prompts holds up a stream.
    pub(crate) fn new(workers: NonZeroUsize) -> std::io::Result<Self> {
        let pool = Self(Arc::default());
        pool.0.queues().input_room = workers.get();
        for index in 0..=workers.get() {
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
            if let Some(work) = queued.upgrade().and_then(|work| work.lock().ok()?.take()) {
                let _ = sender.send(work());
            }
        }));
        self.0.wake.notify_one();
        receiver
            .await
            .map_err(|_| ApiError::internal("a text worker failed on this request; the server's log has the cause"))
    }
}

impl Shared {
    fn queues(&self) -> MutexGuard<'_, Queues> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        let mut queues = self.queues();
        while !queues.closed {
            let lane = if queues.lanes[Lane::Output as usize].is_empty() && queues.input_room > 0 {
                Lane::Input
            } else {
                Lane::Output
            };
            let Some(work) = queues.lanes[lane as usize].pop_front() else {
                queues = self.wake.wait(queues).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let room = usize::from(lane == Lane::Input);
            queues.input_room -= room;
            drop(queues);
            // The caller learns of a panic from its dropped channel.
            let _ = catch_unwind(AssertUnwindSafe(work));
            queues = self.queues();
            queues.input_room += room;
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
        let (pool, gate) = (TextPool::new(NonZeroUsize::MIN).unwrap(), Arc::new(Mutex::new(0)));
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
        let (pool, body) = (TextPool::new(NonZeroUsize::MIN).unwrap(), Arc::new(()));
        let (_open, opened) = std::sync::mpsc::channel::<()>();
        let mut long = Box::pin(pool.run(Lane::Input, move || opened.recv()));
        let held = Arc::clone(&body);
        assert!((&mut long).now_or_never().is_none() && pool.run(Lane::Input, move || held).now_or_never().is_none());
        assert_eq!(Arc::strong_count(&body), 1);
    }

    #[tokio::test]
    async fn a_panic_fails_one_piece_of_work_and_spares_the_worker() {
        let pool = TextPool::new(NonZeroUsize::MIN).unwrap();
        assert!(pool.run(Lane::Input, || panic!("planted")).await.is_err());
        assert_eq!(pool.run(Lane::Input, || 7).await, Ok(7));
    }
}
