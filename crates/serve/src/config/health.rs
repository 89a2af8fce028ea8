//! `health_config`.

use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Deserialize;

/// When an engine counts as hung, and what follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HealthSettings {
    /// An engine that has work and finishes no step for this long is hung.
    pub stall_timeout: Duration,
    /// How long `/health_generate` waits for its token.
    pub probe_timeout: Duration,
    /// How long the server outlives its engine, so that errors are delivered and probes see why.
    pub exit_grace: Duration,
}

#[derive(Default, Deserialize)]
pub(super) struct HealthConfig {
    stall_timeout_s: Option<f64>,
    probe_timeout_s: Option<f64>,
    exit_grace_s: Option<f64>,
}

impl HealthConfig {
    pub(super) fn settings(self) -> anyhow::Result<HealthSettings> {
        let seconds = |key: &str, value: f64| {
            ensure!(value > 0.0, "health_config.{key} must be above 0");
            Duration::try_from_secs_f64(value).with_context(|| format!("health_config.{key}"))
        };
        Ok(HealthSettings {
            stall_timeout: seconds("stall_timeout_s", self.stall_timeout_s.unwrap_or(60.0))?,
            probe_timeout: seconds("probe_timeout_s", self.probe_timeout_s.unwrap_or(30.0))?,
            exit_grace: seconds("exit_grace_s", self.exit_grace_s.unwrap_or(10.0))?,
        })
    }
}
