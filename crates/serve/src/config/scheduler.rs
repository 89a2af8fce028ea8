//! `scheduler_config`.

use std::time::Duration;

use anyhow::{Context, ensure};
use hilt_executor::QueuePolicy;
use serde::Deserialize;

#[derive(Default, Deserialize)]
pub(super) struct SchedulerConfig {
    waiting_queue_policy: Option<Order>,
    waiting_queue_max_wait_s: Option<f64>,
    capacity_scheduler_policy: Option<Eviction>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Order {
    Fcfs,
    Priority,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
enum Eviction {
    GuaranteedNoEvict,
    MaxUtilization,
}

impl SchedulerConfig {
    pub(super) fn policy(self) -> anyhow::Result<QueuePolicy> {
        const MAX_WAIT: &str = "scheduler_config.waiting_queue_max_wait_s";
        let max_wait = self.waiting_queue_max_wait_s.map(Duration::try_from_secs_f64).transpose().context(MAX_WAIT)?;
        if self.waiting_queue_policy != Some(Order::Priority) {
            ensure!(max_wait.is_none(), "{MAX_WAIT} needs `waiting_queue_policy: priority`");
            return Ok(QueuePolicy::Fcfs);
        }
        Ok(QueuePolicy::Priority {
            max_wait,
            displaces: self.capacity_scheduler_policy != Some(Eviction::GuaranteedNoEvict),
        })
    }
}
