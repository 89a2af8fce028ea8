//! `speculative_config`.

use std::num::NonZeroU8;

use hilt_executor::NGram;
use serde::Deserialize;
use serde_json::Value;

use super::SettingError;

#[derive(Deserialize)]
pub(super) struct SpeculativeConfig {
    decoding_type: Option<String>,
    max_draft_len: Option<NonZeroU8>,
    max_matching_ngram_size: Option<NonZeroU8>,
    is_use_oldest: Option<bool>,
    is_public_pool: Option<bool>,
}

impl SpeculativeConfig {
    /// This runs before the check for unknown keys, which would give a less helpful error for another method's keys.
    pub(super) fn check_method(section: Option<&Value>) -> Result<(), SettingError> {
        let Some(section) = section.and_then(Value::as_object).filter(|keys| !keys.is_empty()) else { return Ok(()) };
        let method = section.get("decoding_type").and_then(Value::as_str).unwrap_or("missing");
        let rule = format!("is {method}, and only NGram is supported");
        SettingError::ensure(method.eq_ignore_ascii_case("NGram"), "speculative_config.decoding_type", rule)
    }

    /// An empty section asks for none.
    pub(super) fn ngram(self) -> Result<Option<NGram>, SettingError> {
        if self.decoding_type.is_none() {
            return Ok(None);
        }
        if self.is_public_pool == Some(true) {
            tracing::warn!("is_public_pool has no effect: a request drafts from its own tokens alone");
        }
        let missing = || SettingError::new("speculative_config", "speculative_config needs max_draft_len");
        Ok(Some(NGram {
            max_draft_len: self.max_draft_len.ok_or_else(missing)?.get().into(),
            max_matching_ngram_size: self.max_matching_ngram_size.map_or(2, |size| size.get().into()),
            is_use_oldest: self.is_use_oldest.unwrap_or(true),
        }))
    }
}
