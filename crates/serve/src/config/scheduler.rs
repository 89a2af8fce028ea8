//! `scheduler_config`.

use clap::ValueEnum;
use hilt_executor::QueuePolicy;
use serde::Deserialize;

use super::error::{SettingError, seconds};
use super::spelling::named_like_its_flag;

#[derive(Default, Deserialize)]
pub(super) struct SchedulerConfig {
    waiting_queue_policy: Option<WaitingQueuePolicy>,
    waiting_queue_max_wait_s: Option<f64>,
    capacity_scheduler_policy: Option<CapacityPolicy>,
}

#[derive(Clone, PartialEq, Deserialize, ValueEnum)]
#[serde(try_from = "String")]
enum WaitingQueuePolicy {
    Fcfs,
    Priority,
}

#[derive(Clone, PartialEq, Deserialize, ValueEnum)]
#[serde(try_from = "String")]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
enum CapacityPolicy {
    GuaranteedNoEvict,
    MaxUtilization,
}

named_like_its_flag!(WaitingQueuePolicy, CapacityPolicy);

impl SchedulerConfig {
    pub(super) fn policy(self) -> Result<QueuePolicy, SettingError> {
        const MAX_WAIT: &str = "scheduler_config.waiting_queue_max_wait_s";
        let max_wait = self.waiting_queue_max_wait_s.map(|given| seconds(MAX_WAIT, given)).transpose()?;
        if self.waiting_queue_policy != Some(WaitingQueuePolicy::Priority) {
            SettingError::ensure(max_wait.is_none(), MAX_WAIT, "needs `waiting_queue_policy: priority`")?;
            return Ok(QueuePolicy::Fcfs);
        }
        Ok(QueuePolicy::Priority {
            max_wait,
            displaces: self.capacity_scheduler_policy != Some(CapacityPolicy::GuaranteedNoEvict),
        })
    }
}
