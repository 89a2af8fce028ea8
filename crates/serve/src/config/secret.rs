//! Keys and passwords.

use std::fmt;

use serde::Deserialize;

/// Text that stays out of logs.
#[derive(Clone, Deserialize)]
pub(crate) struct Secret(pub(crate) String);

impl Secret {
    /// Whether the secret is non-empty and valid as an API key in an HTTP header.
    pub(super) fn is_sendable(&self) -> bool {
        !self.0.is_empty() && self.0.bytes().all(|byte| byte.is_ascii_graphic())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<secret>")
    }
}
