//! `speculative_config`.

use std::num::NonZeroU8;

use hilt_executor::{DraftHead, DraftModel, NGram};
use serde::Deserialize;
use serde_json::Value;

use super::SettingError;

const SECTION: &str = "speculative_config";

#[derive(Deserialize)]
pub(super) struct SpeculativeConfig {
    decoding_type: Option<String>,
    max_draft_len: Option<NonZeroU8>,
    speculative_model: Option<String>,
    /// The key for the draft model in older releases of trtllm-serve.
    speculative_model_dir: Option<String>,
    /// -1, which is the default of `SA`, asks for the longest match, however short that is.
    max_matching_ngram_size: Option<i16>,
    is_use_oldest: Option<bool>,
    is_public_pool: Option<bool>,
    enable_global_pool: Option<bool>,
    /// For `MTP`, the length of a draft if `max_draft_len` does not give it.
    num_nextn_predict_layers: Option<NonZeroU8>,
    /// The model's layers whose outputs an Eagle3 head reads.
    eagle3_layers_to_capture: Option<Vec<u16>>,
    /// The tokens in a tree of drafts. A chain has `max_draft_len`.
    max_total_draft_tokens: Option<usize>,
}

/// The source of draft tokens. At most one field is set.
#[derive(Default)]
pub(super) struct Speculation {
    pub(super) ngram: Option<NGram>,
    /// The path in this is the name that the operator gave, which may be a hub id.
    pub(super) draft_model: Option<DraftModel>,
    /// As with `draft_model`, an Eagle3 head's path may be a hub id.
    pub(super) draft_head: Option<DraftHead>,
}

#[derive(Clone, Copy, PartialEq)]
enum Method {
    NGram,
    /// trtllm-serve's suffix automaton finds the longest earlier match, and so does Hilt's `NGram`.
    SuffixAutomaton,
    DraftTarget,
    Mtp,
    Eagle3,
}

impl Method {
    fn named(name: &str) -> Result<Self, SettingError> {
        match name.to_ascii_lowercase().replace(['_', '-'], "").as_str() {
            "ngram" => Ok(Self::NGram),
            "sa" => Ok(Self::SuffixAutomaton),
            "drafttarget" => Ok(Self::DraftTarget),
            "mtp" => Ok(Self::Mtp),
            "eagle3" | "eagle" => Ok(Self::Eagle3),
            _ => {
                let key = "speculative_config.decoding_type";
                Err(SettingError::new(key, format!("{key} is {name}; supported: NGram, SA, Draft_Target, MTP, Eagle3")))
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

    /// An empty section turns speculative decoding off.
    pub(super) fn speculation(self) -> Result<Speculation, SettingError> {
        let Some(method) = self.decoding_type.as_deref().map(Method::named).transpose()? else {
            return Ok(Speculation::default());
        };
        let needs = |key: &str| SettingError::new(SECTION, format!("{SECTION} needs {key}"));
        let nextn_layers = self.num_nextn_predict_layers.unwrap_or(NonZeroU8::MIN);
        let max_draft_len = self.max_draft_len.or((method == Method::Mtp).then_some(nextn_layers));
        let max_draft_len = max_draft_len.ok_or_else(|| needs("max_draft_len"))?.get().into();
        let given_model = self.speculative_model.as_deref().or(self.speculative_model_dir.as_deref());
        let given_model = given_model.filter(|name| !name.is_empty());
        self.check_keys_suit(method, given_model.is_some(), max_draft_len)?;

        let model = || given_model.ok_or_else(|| needs("speculative_model"));
        let mut speculation = Speculation::default();
        match method {
            Method::NGram | Method::SuffixAutomaton => speculation.ngram = Some(self.ngram(method, max_draft_len)?),
            Method::DraftTarget => speculation.draft_model = Some(DraftModel::new(model()?, max_draft_len)),
            Method::Mtp => speculation.draft_head = Some(DraftHead::mtp(max_draft_len)),
            Method::Eagle3 => {
                let head = speculation.draft_head.insert(DraftHead::eagle3(model()?, max_draft_len));
                head.eagle3_layers_to_capture
                    .extend(self.eagle3_layers_to_capture.into_iter().flatten().map(usize::from));
            }
        }
        Ok(speculation)
    }

    /// Refuses the keys that belong to another method, and those that ask for a tree of drafts.
    fn check_keys_suit(&self, method: Method, has_model: bool, max_draft_len: usize) -> Result<(), SettingError> {
        SettingError::ensure(
            !has_model || matches!(method, Method::DraftTarget | Method::Eagle3),
            "speculative_config.speculative_model",
            "needs `decoding_type: Draft_Target` or `Eagle3`",
        )?;
        SettingError::ensure(
            self.num_nextn_predict_layers.is_none() || method == Method::Mtp,
            "speculative_config.num_nextn_predict_layers",
            "needs `decoding_type: MTP`",
        )?;
        SettingError::ensure(
            self.eagle3_layers_to_capture.is_none() || method == Method::Eagle3,
            "speculative_config.eagle3_layers_to_capture",
            "needs `decoding_type: Eagle3`",
        )?;
        SettingError::ensure(
            self.max_total_draft_tokens.is_none_or(|tokens| tokens == max_draft_len),
            "speculative_config.max_total_draft_tokens",
            "must equal max_draft_len, since trees of drafts are not supported",
        )
    }

    fn ngram(&self, method: Method, max_draft_len: usize) -> Result<NGram, SettingError> {
        for (key, value) in [("is_public_pool", self.is_public_pool), ("enable_global_pool", self.enable_global_pool)] {
            if value == Some(true) {
                tracing::warn!("{key} has no effect: a request drafts from its own tokens alone");
            }
        }
        let match_size = self.max_matching_ngram_size.unwrap_or(if method == Method::NGram { 2 } else { -1 });
        let key = "speculative_config.max_matching_ngram_size";
        SettingError::ensure(matches!(match_size, -1 | 1..=255), key, "must be from 1 to 255, or -1")?;
        let max_matching_ngram_size = match_size.unsigned_abs().into();
        Ok(NGram { max_draft_len, max_matching_ngram_size, is_use_oldest: self.is_use_oldest.unwrap_or(true) })
    }
}
