//! An error for an invalid setting. It carries the setting's key, so that its line in the config file can be reported.

use std::fmt;
use std::time::Duration;

/// An invalid setting. `Display` prints only the cause, without the key.
#[derive(Debug)]
pub(super) struct SettingError {
    /// The dotted key, such as `health_config.exit_grace_s`, or the environment variable of a setting that has no key.
    pub(super) key: String,
    cause: String,
}

impl SettingError {
    pub(super) fn new(key: &str, cause: impl fmt::Display) -> Self {
        Self { key: key.into(), cause: cause.to_string() }
    }

    /// Fails with "`key` `rule`" unless the rule `holds`.
    pub(super) fn ensure(holds: bool, key: &str, rule: impl fmt::Display) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::new(key, format_args!("{key} {rule}"))) }
    }
}

impl fmt::Display for SettingError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.cause)
    }
}

impl std::error::Error for SettingError {}

/// Converts seconds to a duration of at most a century, which can be added to any clock without overflow.
pub(super) fn seconds(key: &str, seconds: f64) -> Result<Duration, SettingError> {
    SettingError::ensure(seconds >= 0.0, key, "must be 0 or more")?;
    SettingError::ensure(seconds < 3.2e9, key, "must be under a century")?;
    Ok(Duration::from_secs_f64(seconds))
}

pub(super) fn positive_seconds(key: &str, given: f64) -> Result<Duration, SettingError> {
    SettingError::ensure(given > 0.0, key, "must be above 0")?;
    seconds(key, given)
}
