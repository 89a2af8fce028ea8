//! The text workers, which keep templating, tokenizing and parsing off the I/O and engine threads.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use hilt_protocol::ApiError;
use tokio::sync::oneshot;

type Work = Box<dyn FnOnce() + Send>;

/// Which queue work joins.
#[derive(Clone, Copy)]
pub(crate) enum Lane {
    /// Microseconds of work that a stream is waiting for. It goes first.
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
    closed: bool,
}

impl TextPool {
    pub(crate) fn new(workers: NonZeroUsize) -> std::io::Result<Self> {
        let pool = Self(Arc::default());
        for index in 0..workers.get() {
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
        self.0.queues().lanes[lane as usize].push_back(Box::new(move || {
            if !sender.is_closed() {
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
            queues = match queues.lanes.iter_mut().find_map(VecDeque::pop_front) {
                Some(work) => {
                    drop(queues);
                    // The caller learns of a panic from its dropped channel.
                    let _ = catch_unwind(AssertUnwindSafe(work));
                    self.queues()
                }
                None => self.wake.wait(queues).unwrap_or_else(PoisonError::into_inner),
            };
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
    async fn a_panic_fails_one_piece_of_work_and_spares_the_worker() {
        let pool = TextPool::new(NonZeroUsize::MIN).unwrap();
        assert!(pool.run(Lane::Input, || panic!("planted")).await.is_err());
        assert_eq!(pool.run(Lane::Input, || 7).await, Ok(7));
    }
}
