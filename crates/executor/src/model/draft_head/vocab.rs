//! The smaller vocabulary of a head that guesses only the most frequent tokens.

use hilt_kernels::Draw;

/// Maps between the head's logits and the model's tokens.
#[derive(Clone)]
pub(crate) struct DraftVocab {
    /// The token of each of the head's logits.
    tokens: Vec<u32>,
    /// The logit of each of the model's tokens, if it has one.
    logits: Vec<Option<u32>>,
}

impl DraftVocab {
    /// Logit `i` is that of token `i + offsets[i]`, which must be one of the model's `vocab` tokens.
    pub(super) fn from_offsets(offsets: &[i64], vocab: usize) -> Result<Self, String> {
        let mut tokens = Vec::with_capacity(offsets.len());
        let mut logits = vec![None; vocab];
        for (logit, &offset) in (0_u32..).zip(offsets) {
            let token = offset.saturating_add(logit.into());
            let Some(entry) = usize::try_from(token).ok().and_then(|token| logits.get_mut(token)) else {
                return Err(format!("`d2t` maps logit {logit} to token {token}, but the model has {vocab} tokens"));
            };
            *entry = Some(logit);
            tokens.push(token as u32);
        }
        Ok(Self { tokens, logits })
    }

    /// The token id of each logit, as floats for the device. Any id below 2²⁴ is exact.
    pub(crate) fn tokens(&self) -> Vec<f32> {
        self.tokens.iter().map(|&token| token as f32).collect()
    }

    /// Rewrites a `Draw` over the model's vocabulary into one over the head's.
    pub(crate) fn restrict(&self, draw: &mut Draw) {
        draw.adjustments.retain_mut(|adjustment| {
            let logit = self.logits.get(adjustment.token as usize).copied().flatten();
            logit.map(|logit| adjustment.token = logit).is_some()
        });
    }
}
