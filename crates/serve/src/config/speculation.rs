//! `speculative_config`.

use std::num::NonZeroU8;

use hilt_executor::{DraftModel, NGram};
use serde::Deserialize;
use serde_json::Value;

use super::SettingError;

const SECTION: &str = "speculative_config";

#[derive(Deserialize)]
pub(super) struct SpeculativeConfig {
    decoding_type: Option<String>,
    max_draft_len: Option<NonZeroU8>,
    speculative_model: Option<String>,
    /// What older releases of trtllm-serve call it.
    speculative_model_dir: Option<String>,
    /// -1, which is the default of `SA`, asks for the longest match, however short that is.
    max_matching_ngram_size: Option<i16>,
    is_use_oldest: Option<bool>,
    is_public_pool: Option<bool>,
    enable_global_pool: Option<bool>,
}

/// What drafts tokens. At most one is set.
#[derive(Default)]
pub(super) struct Speculation {
    pub(super) ngram: Option<NGram>,
    /// Its path is the name that the operator gave, which may be a hub id.
    pub(super) draft_model: Option<DraftModel>,
}

#[derive(Clone, Copy, PartialEq)]
enum Method {
    NGram,
    /// trtllm-serve's suffix automaton finds the longest earlier match, and so does Hilt's `NGram`.
    SuffixAutomaton,
    DraftTarget,
}

impl Method {
    fn named(name: &str) -> Result<Self, SettingError> {
        match name.to_ascii_lowercase().replace(['_', '-'], "").as_str() {
            "ngram" => Ok(Self::NGram),
            "sa" => Ok(Self::SuffixAutomaton),
            "drafttarget" => Ok(Self::DraftTarget),
            _ => {
                let key = "speculative_config.decoding_type";
                Err(SettingError::new(
                    key,
                    format!("{key} is {name}, and only NGram is supported, besides SA and Draft_Target"),
                ))
            }
        }
    }
}

impl SpeculativeConfig {
    /// This runs before the check for unknown keys, which would give a less helpful error for another method's keys.
    pub(super) fn check_method(section: Option<&Value>) -> Result<(), SettingError> {
        let Some(section) = section.and_then(Value::as_object).filter(|keys| !keys.is_empty()) else { return Ok(()) };
        Method::named(section.get("decoding_type").and_then(Value::as_str).unwrap_or("missing")).map(drop)
    }

    /// An empty section asks for none.
    pub(super) fn speculation(self) -> Result<Speculation, SettingError> {
        let Some(method) = self.decoding_type.as_deref().map(Method::named).transpose()? else {
            return Ok(Speculation::default());
        };
        let needs = |key: &str| SettingError::new(SECTION, format!("{SECTION} needs {key}"));
        let max_draft_len = self.max_draft_len.ok_or_else(|| needs("max_draft_len"))?.get().into();
        let model = self.speculative_model.or(self.speculative_model_dir).filter(|name| !name.is_empty());
        if method == Method::DraftTarget {
            let draft_model = DraftModel::new(model.ok_or_else(|| needs("speculative_model"))?, max_draft_len);
            return Ok(Speculation { ngram: None, draft_model: Some(draft_model) });
        }

        SettingError::ensure(
            model.is_none(),
            "speculative_config.speculative_model",
            "needs `decoding_type: Draft_Target`",
        )?;
        for (key, value) in [("is_public_pool", self.is_public_pool), ("enable_global_pool", self.enable_global_pool)] {
            if value == Some(true) {
                tracing::warn!("{key} has no effect: a request drafts from its own tokens alone");
            }
        }
        let match_size = self.max_matching_ngram_size.unwrap_or(if method == Method::NGram { 2 } else { -1 });
        let key = "speculative_config.max_matching_ngram_size";
        SettingError::ensure(matches!(match_size, -1 | 1..=255), key, "must be from 1 to 255, or -1")?;
        let max_matching_ngram_size = match_size.unsigned_abs().into();
        let ngram = NGram { max_draft_len, max_matching_ngram_size, is_use_oldest: self.is_use_oldest.unwrap_or(true) };
        Ok(Speculation { ngram: Some(ngram), draft_model: None })
    }
}
