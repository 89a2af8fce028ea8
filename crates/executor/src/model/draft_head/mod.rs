//! What a draft head computes, and where its weights are.
//!
//! A draft head is one small layer that guesses a model's next tokens from the model's own hidden states. At position `i` it
//! reads hidden state `i` and token `i + 1`, and guesses token `i + 2`. For each further guess, its own output stands in for the
//! hidden state that the model has yet to compute.
//!
//! `mtp` finds the head that is in a model's own checkpoint, and `eagle3` reads one that has a checkpoint of its own.

mod eagle3;
mod mtp;
mod vocab;

pub(super) use self::eagle3::Eagle3Spec;
pub use self::eagle3::check_eagle3_config;
pub(super) use self::mtp::MtpNames;
pub(crate) use self::vocab::DraftVocab;
use super::checkpoint::Checkpoint;
use super::digest::digest;
use super::spec::ModelSpec;
use crate::files::LoadError;

pub(crate) struct HeadSpec {
    /// The head, as a model of one layer. Its `vocab` is the number of its logits.
    pub(crate) model: ModelSpec,
    /// The hidden states that it reads, in the order that the model computes them. There is at least one.
    pub(super) taps: Vec<Tap>,
    /// Set if the head's logits do not map one to one onto the model's token ids.
    pub(crate) vocab: Option<DraftVocab>,
    pub(super) kind: HeadKind,
}

pub(super) enum HeadKind {
    Mtp(MtpNames),
    Eagle3(Eagle3Spec),
}

/// A point in the model at which hidden states are read. Earlier points compare as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tap {
    /// The residual stream after this many layers.
    Layer(usize),
    /// What the output head is given.
    FinalNorm,
}

impl HeadSpec {
    /// The head's own checkpoint, or `None` if its weights are in the model's.
    pub(crate) fn own_checkpoint(&self) -> Option<&Checkpoint> {
        match &self.kind {
            HeadKind::Mtp(_) => None,
            HeadKind::Eagle3(spec) => Some(&spec.checkpoint),
        }
    }

    /// The model with the head's layer appended. The KV pool is laid out for this combined model.
    pub(crate) fn appended_to(&self, model: &ModelSpec) -> ModelSpec {
        ModelSpec { layers: [&model.layers[..], &self.model.layers].concat(), ..model.clone() }
    }

    /// Tells heads of one model apart, by their weights and by the hidden states that they read.
    pub(crate) fn digest(&self) -> Result<String, LoadError> {
        let Some(checkpoint) = self.own_checkpoint() else { return Ok("MTP".into()) };
        Ok(format!("Eagle3 {} on {:?}", digest(&self.model, checkpoint)?, self.taps))
    }
}
