//! `cache_transceiver_config` and `internal_request_auth_key`.

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use axum::http::uri::Authority;
use serde::Deserialize;

use super::{Secret, SettingError};

/// A shorter key could be brute-forced from the signature on a KV transfer ticket, which clients can see.
const MIN_KEY_BYTES: usize = 16;

/// How a worker hands KV to others, and takes it from them.
#[derive(Clone, Debug)]
pub(crate) struct TransceiverSettings {
    /// The signing key that all workers share.
    pub(crate) key: Secret,
    /// How long KV is kept for its generation worker.
    pub(crate) timeout: Duration,
    /// The limit on KV tokens held for other workers, and separately on received KV tokens waiting to be used. The
    /// default is the size of the KV pool, capped at a sixth of the remaining memory.
    pub(crate) max_tokens_in_buffer: Option<usize>,
    /// The address at which other workers reach this one. The default is the address that each context request arrived
    /// at.
    pub(crate) advertise_address: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct TransceiverConfig {
    kv_transfer_timeout_ms: Option<NonZeroU32>,
    max_tokens_in_buffer: Option<NonZeroUsize>,
    advertise_address: Option<String>,
}

impl TransceiverConfig {
    pub(super) fn settings(self, key: Option<Secret>) -> Result<TransceiverSettings, SettingError> {
        let missing = "cache_transceiver_config needs internal_request_auth_key, or HILT_INTERNAL_REQUEST_AUTH_KEY";
        let key = key.ok_or_else(|| SettingError::new("cache_transceiver_config", missing))?;
        let rule = format!("must have at least {MIN_KEY_BYTES} bytes");
        SettingError::ensure(key.0.len() >= MIN_KEY_BYTES, "internal_request_auth_key", rule)?;
        if let Some(address) = &self.advertise_address {
            let has_port = address.parse::<Authority>().is_ok_and(|authority| authority.port_u16().is_some());
            let rule = format!("must be HOST:PORT, not `{address}`");
            SettingError::ensure(has_port, "cache_transceiver_config.advertise_address", rule)?;
        }
        Ok(TransceiverSettings {
            key,
            timeout: Duration::from_millis(self.kv_transfer_timeout_ms.map_or(60_000, |timeout| timeout.get().into())),
            max_tokens_in_buffer: self.max_tokens_in_buffer.map(usize::from),
            advertise_address: self.advertise_address,
        })
    }
}
