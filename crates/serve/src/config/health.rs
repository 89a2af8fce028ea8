//! `health_config`.

use std::time::Duration;

use serde::Deserialize;

use super::error::{SettingError, positive_seconds};

/// When an engine counts as hung, and what follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HealthSettings {
    /// An engine that has work and finishes no step for this long is hung.
    pub(crate) stall_timeout: Duration,
    /// How long `/health_generate` waits for its token.
    pub(crate) probe_timeout: Duration,
    /// How long the server keeps running after its engine dies, so that errors reach clients and health probes see the
    /// cause.
    pub(crate) exit_grace: Duration,
}

#[derive(Default, Deserialize)]
pub(super) struct HealthConfig {
    stall_timeout_s: Option<f64>,
    probe_timeout_s: Option<f64>,
    exit_grace_s: Option<f64>,
}

impl HealthConfig {
    pub(super) fn settings(self) -> Result<HealthSettings, SettingError> {
        Ok(HealthSettings {
            stall_timeout: positive_seconds("health_config.stall_timeout_s", self.stall_timeout_s.unwrap_or(60.0))?,
            probe_timeout: positive_seconds("health_config.probe_timeout_s", self.probe_timeout_s.unwrap_or(30.0))?,
            exit_grace: positive_seconds("health_config.exit_grace_s", self.exit_grace_s.unwrap_or(10.0))?,
        })
    }
}
