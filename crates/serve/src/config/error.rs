//! A setting that is refused, by its key, so that the file's line can be named.

use std::fmt;
use std::time::Duration;

/// It displays as its cause alone.
#[derive(Debug)]
pub(super) struct SettingError {
    /// Dotted, as in `health_config.exit_grace_s`, or the variable of a setting that has no key.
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

/// A time of up to a century, which can be added to any clock.
pub(super) fn seconds(key: &str, seconds: f64) -> Result<Duration, SettingError> {
    SettingError::ensure(seconds >= 0.0, key, "must be 0 or more")?;
    SettingError::ensure(seconds < 3.2e9, key, "must be under a century")?;
    Ok(Duration::from_secs_f64(seconds))
}

pub(super) fn positive_seconds(key: &str, given: f64) -> Result<Duration, SettingError> {
    SettingError::ensure(given > 0.0, key, "must be above 0")?;
    seconds(key, given)
}
