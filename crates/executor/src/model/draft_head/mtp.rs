//! Finds the head for multi-token prediction (MTP) that a model was trained with.

use super::{HeadKind, HeadSpec, Tap};
use crate::error::StartError;
use crate::model::checkpoint::Checkpoint;
use crate::model::spec::{LayerSpec, MlpSpec, ModelSpec};

/// The full names of an MTP head's modules.
pub(crate) struct MtpNames {
    pub(crate) embedding_norm: String,
    pub(crate) hidden_norm: String,
    /// The projection, whose input is the normed embedding followed by the normed hidden state.
    pub(crate) projection: String,
    pub(crate) layer: String,
    pub(crate) final_norm: String,
}

impl MtpNames {
    /// Qwen has a module for the head.
    fn in_own_module() -> Self {
        Self {
            embedding_norm: "mtp.pre_fc_norm_embedding".into(),
            hidden_norm: "mtp.pre_fc_norm_hidden".into(),
            projection: "mtp.fc".into(),
            layer: "mtp.layers.0".into(),
            final_norm: "mtp.norm".into(),
        }
    }

    /// DeepSeek and GLM store it as one more layer. That may also hold copies of the model's embeddings and output head, which
    /// are not read.
    fn in_layer(index: usize) -> Self {
        let layer = format!("model.layers.{index}");
        Self {
            embedding_norm: format!("{layer}.enorm"),
            hidden_norm: format!("{layer}.hnorm"),
            projection: format!("{layer}.eh_proj"),
            final_norm: format!("{layer}.shared_head.norm"),
            layer,
        }
    }
}

impl HeadSpec {
    /// Finds the MTP head in a model's checkpoint. If there are several, the first is used.
    pub(crate) fn mtp(model: &ModelSpec, checkpoint: &Checkpoint) -> Result<Self, StartError> {
        // Rule out Nemotron-H. Its head has several layers, and in a GGUF file it would be mistaken for DeepSeek's.
        if model.layers.iter().any(|layer| layer.mlp == MlpSpec::None) {
            return Err(StartError::Config("MTP is not supported for a model that has layers without an MLP".into()));
        }
        let candidates = [MtpNames::in_own_module(), MtpNames::in_layer(model.layers.len())];
        let [first, second] = candidates.each_ref().map(|names| format!("{}.weight", names.hidden_norm));
        let is_stored =
            |names: &MtpNames| checkpoint.floats(&format!("{}.weight", names.hidden_norm), &[model.hidden]).is_ok();
        let Some(names) = candidates.into_iter().find(is_stored) else {
            return Err(StartError::Config(format!(
                "MTP needs a model with an MTP head, as Qwen3.5, Qwen3-Next, GLM and DeepSeek have, but this checkpoint has \
                 neither `{first}` nor `{second}`"
            )));
        };

        // The head has the model's kind of attention even where the last layer is recurrent, and the last layer's kind of MLP.
        let (with_cache, _) = model.kv_caches().last().expect("a model has a layer with a KV cache");
        let last = model.layers.last().expect("a model has a layer");
        let layer = LayerSpec::with_mixer(model.layers[with_cache].mixer.clone(), last.mlp);
        if layer.window().is_some() || model.short_context().is_some() {
            return Err(StartError::Config("an MTP head with a sliding window or LongRoPE is not supported".into()));
        }
        let model = ModelSpec { layers: vec![layer], per_layer_embeddings: None, ..model.clone() };
        Ok(Self { model, taps: vec![Tap::FinalNorm], vocab: None, kind: HeadKind::Mtp(names) })
    }
}
