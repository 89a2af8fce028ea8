//! Notices an executor that has died or hung. It goes by the status alone, so it covers any executor.

use std::time::Duration;

use hilt_executor::Executor;
use tokio::sync::watch;

const MAX_INTERVAL: Duration = Duration::from_secs(1);

/// Holds the cause of the executor's failure. That is final: a hung thread cannot be taken back.
#[derive(Clone, Default)]
pub(super) struct Watchdog(watch::Sender<Option<String>>);

impl Watchdog {
    pub(super) fn failure(&self) -> Option<String> {
        self.0.borrow().clone()
    }

    /// Waits for the failure.
    pub(super) async fn failed(&self) -> String {
        let mut receiver = self.0.subscribe();
        let failure = receiver.wait_for(Option::is_some).await.expect("this holds a sender");
        failure.clone().unwrap_or_default()
    }

    /// Watches until the executor fails, and gives the cause.
    pub(super) async fn watch(&self, executor: &dyn Executor, stall_timeout: Duration) -> String {
        let interval = MAX_INTERVAL.min(stall_timeout / 4);
        // Intervals are added up, and the clock is not read: a process that was frozen and thawed has not hung.
        let (mut stalled, mut busy_at_step) = (Duration::ZERO, None);
        let cause = loop {
            let status = executor.status();
            if let Some(cause) = status.failure {
                break cause;
            }
            let now_busy_at = (status.running + status.waiting > 0).then_some(status.steps);
            stalled =
                if now_busy_at.is_some() && now_busy_at == busy_at_step { stalled + interval } else { Duration::ZERO };
            busy_at_step = now_busy_at;
            if stalled >= stall_timeout {
                break format!("it has work, and has finished no step in {} seconds", stall_timeout.as_secs_f64());
            }
            tokio::time::sleep(interval).await;
        };
        self.0.send_replace(Some(cause.clone()));
        cause
    }
}
