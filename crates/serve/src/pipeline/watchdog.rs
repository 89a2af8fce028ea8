//! Detects an executor that has died or hung. It reads only the executor's status, so it works with any executor.

use std::sync::Weak;
use std::time::Duration;

use hilt_executor::{Executor, Refusal};
use hilt_protocol::{ApiError, ErrorKind};
use tokio::sync::watch;

use super::prompt::refusal_error;

const MAX_INTERVAL: Duration = Duration::from_secs(1);

/// Holds the reason that generation has stopped. The state is permanent, since a hung thread cannot be recovered.
#[derive(Clone, Default)]
pub(super) struct Watchdog(watch::Sender<Option<StopCause>>);

#[derive(Clone)]
enum StopCause {
    Failure(String),
    Shutdown,
}

impl Watchdog {
    /// The cause of the executor's failure.
    pub(super) fn failure(&self) -> Option<String> {
        if let Some(StopCause::Failure(cause)) = &*self.0.borrow() { Some(cause.clone()) } else { None }
    }

    /// The error that all requests get from now on, if generation has stopped.
    pub(super) fn error(&self) -> Option<ApiError> {
        Some(match self.0.borrow().clone()? {
            StopCause::Failure(cause) => refusal_error(Refusal::Dead(cause), false),
            StopCause::Shutdown => {
                ApiError::new(ErrorKind::Unavailable, "the server shut down before the reply ended; try another")
            }
        })
    }

    /// Waits until generation has stopped, and returns the error for requests.
    pub(super) async fn ended(&self) -> ApiError {
        drop(self.0.subscribe().wait_for(Option::is_some).await);
        self.error().expect("an end is final")
    }

    pub(super) fn shut_down(&self) {
        self.0.send_modify(|end| _ = end.get_or_insert(StopCause::Shutdown));
    }

    /// Watches until the executor fails, and gives the cause. `None` if it is dropped first.
    pub(super) async fn watch(&self, executor: &Weak<dyn Executor>, stall_timeout: Duration) -> Option<String> {
        let interval = MAX_INTERVAL.min(stall_timeout / 4);
        // Sum the intervals rather than read the clock, so that a process that was suspended and resumed does not look
        // hung.
        let mut stalled = Duration::ZERO;
        let mut busy_at_step = None;
        let cause = loop {
            let status = executor.upgrade()?.status();
            if let Some(cause) = status.failure {
                break cause;
            }
            let now_busy_at = (status.running + status.waiting > 0).then_some(status.steps);
            let is_stuck = now_busy_at.is_some() && now_busy_at == busy_at_step;
            stalled = if is_stuck { stalled + interval } else { Duration::ZERO };
            busy_at_step = now_busy_at;
            if stalled >= stall_timeout {
                break format!("it has work, and has finished no step in {} seconds", stall_timeout.as_secs_f64());
            }
            tokio::time::sleep(interval).await;
        };
        self.0.send_replace(Some(StopCause::Failure(cause.clone())));
        Some(cause)
    }
}
