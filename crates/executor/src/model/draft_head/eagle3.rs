//! Reads an Eagle3 checkpoint, as SpecForge, NVIDIA's Model Optimizer and `speculators` write them.

use std::num::NonZeroU32;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::vocab::DraftVocab;
use super::{HeadKind, HeadSpec, Tap};
use crate::files::{LoadError, json, read_json};
use crate::model::checkpoint::{Checkpoint, check_scheme};
use crate::model::hf_config::{object, size};
use crate::model::spec::{ModelSpec, QkNorm};
use crate::model::{families, inert_keys};

/// With fewer layers than this, the three layers that a head reads by default would not be in increasing order.
const MIN_LAYERS_FOR_DEFAULTS: usize = 7;

/// What is particular to an Eagle3 head.
pub(crate) struct Eagle3Spec {
    pub(crate) checkpoint: Checkpoint,
    /// The name of its layer's module.
    pub(crate) layer: &'static str,
    /// The model's vocabulary size, if the head has its own embedding table.
    pub(crate) embeddings: Option<usize>,
    /// Whether it has an output head of its own.
    pub(crate) has_lm_head: bool,
    /// Whether `fc` merges several hidden states. Without it, the head reads only one.
    pub(crate) has_fc: bool,
    pub(crate) norms: Eagle3Norms,
}

/// The norms in which Eagle3 heads differ.
#[derive(Clone, Copy, Deserialize)]
pub(crate) struct Eagle3Norms {
    /// Whether the residual stream begins with the normed hidden state.
    #[serde(default)]
    pub(crate) norm_before_residual: bool,
    /// Whether the joined hidden states go through `input_norm` before `fc`.
    #[serde(default)]
    pub(crate) norm_before_fc: bool,
    /// Whether each hidden state goes through its own norm before `fc`.
    #[serde(default)]
    pub(crate) fc_norm: bool,
    /// Whether the next guess is given the output of the final norm, and not its input.
    #[serde(default)]
    pub(crate) norm_output: bool,
}

#[derive(Deserialize)]
struct Keys {
    draft_vocab_size: Option<NonZeroU32>,
    target_hidden_size: Option<NonZeroU32>,
    /// As in vLLM, these are the layers whose inputs are read.
    eagle_aux_hidden_state_layer_ids: Option<Vec<u16>>,
    #[serde(default)]
    eagle_config: EagleConfig,
}

#[derive(Default, Deserialize)]
struct EagleConfig {
    use_aux_hidden_state: Option<bool>,
    /// As in SGLang, these are the layers whose outputs are read.
    eagle_aux_hidden_state_layer_ids: Option<Vec<u16>>,
}

/// A head's `config.json`, which has been checked as far as it can be without the model.
struct Config {
    head: ModelSpec,
    keys: Keys,
    norms: Eagle3Norms,
}

/// Refuses an Eagle3 head that Hilt cannot run, from the `config.json` in its folder alone.
pub fn check_eagle3_config(folder: &Path) -> Result<(), LoadError> {
    Config::read(folder).map(drop)
}

impl HeadSpec {
    /// The Eagle3 head in `folder`. `layers_to_capture` are the layers whose outputs it reads. If there are none, its config decides.
    pub(crate) fn eagle3(
        folder: &Path,
        layers_to_capture: &[usize],
        model: &ModelSpec,
        model_checkpoint: &Checkpoint,
    ) -> Result<Self, LoadError> {
        let config = Config::read(folder)?;
        let does_not_fit = |cause| LoadError::new(folder, format!("this Eagle3 head does not fit the model: {cause}"));
        config.check_fits(model).map_err(does_not_fit)?;
        let taps = config.taps(layers_to_capture, model.layers.len()).map_err(does_not_fit)?;
        let Config { mut head, keys, norms } = config;

        let checkpoint = Checkpoint::in_folder(folder)?;
        let layer = if checkpoint.has_name_with(".midlayer.") { "midlayer" } else { "layers.0" };
        if let Some(attention) = head.layers[0].attention_mut() {
            attention.qk_norm = checkpoint.has_name_with(".q_norm.").then_some(QkNorm::EACH_HEAD);
        }
        let has_embeddings =
            checkpoint.has_matrix("embed_tokens") && !are_embeddings_equal(&checkpoint, model_checkpoint, model)?;

        head.vocab = keys.draft_vocab_size.map_or(model.vocab, size);
        let offsets = checkpoint.indices("d2t", head.vocab)?;
        if offsets.is_none() && head.vocab < model.vocab {
            return Err(does_not_fit(format!(
                "it has only {} logits, and no `d2t` that names their tokens",
                head.vocab
            )));
        }
        let to_vocab = |offsets: Vec<i64>| DraftVocab::from_offsets(&offsets, model.vocab);
        let vocab = offsets.map(to_vocab).transpose().map_err(does_not_fit)?;
        let has_lm_head = checkpoint.has_matrix("lm_head") || head.vocab < model.vocab;
        // A head that uses the model's own output head needs no vocabulary mapping.
        let vocab = vocab.filter(|_| has_lm_head);

        let embeddings = has_embeddings.then_some(model.vocab);
        let has_fc = taps != [Tap::FinalNorm];
        let spec = Eagle3Spec { checkpoint, layer, embeddings, has_lm_head, has_fc, norms };
        Ok(Self { model: head, taps, vocab, kind: HeadKind::Eagle3(spec) })
    }
}

impl Config {
    fn read(folder: &Path) -> Result<Self, LoadError> {
        let file = &folder.join("config.json");
        let config = Self::from_json(read_json(file)?).map_err(|cause| LoadError::new(file, cause))?;
        check_scheme(folder)?;
        Ok(config)
    }

    fn from_json(mut all: Map<String, Value>) -> Result<Self, String> {
        all.retain(|_, value| !value.is_null());
        // `speculators` nests the settings of the layer, and has another default for one norm.
        if let Some(Value::Object(layer)) = all.remove("transformer_layer_config") {
            all.entry("norm_before_residual").or_insert(true.into());
            for (key, value) in layer.into_iter().filter(|(_, value)| !value.is_null()) {
                all.entry(key).or_insert(value);
            }
        }
        refuse_other_designs(&all)?;
        let keys = json::from_object(&all)?;
        let norms: Eagle3Norms = json::from_object(&all)?;
        if norms.norm_before_fc && norms.fc_norm {
            return Err("an Eagle3 head with both norm_before_fc and fc_norm is not supported".into());
        }
        // Its layer is Llama's, whichever family it was trained for.
        all.insert("model_type".into(), "llama".into());
        all.insert("num_hidden_layers".into(), 1.into());
        let head = families::read(all)?;
        if head.short_context().is_some() {
            return Err("an Eagle3 head with LongRoPE is not supported".into());
        }
        Ok(Self { head, keys, norms })
    }

    fn check_fits(&self, model: &ModelSpec) -> Result<(), String> {
        let sizes = [
            ("hidden_size", self.head.hidden, model.hidden),
            ("target_hidden_size", self.keys.target_hidden_size.map_or(model.hidden, size), model.hidden),
            ("vocab_size", self.head.vocab, model.vocab),
        ];
        if let Some((key, own, wanted)) = sizes.into_iter().find(|(_, own, wanted)| own != wanted) {
            return Err(format!("its {key} is {own}, and the model's is {wanted}"));
        }
        if let Some(logits) = self.keys.draft_vocab_size.filter(|&logits| size(logits) > model.vocab) {
            return Err(format!("its draft_vocab_size is {logits}, and the model has only {} tokens", model.vocab));
        }
        if model.first_cache().latent.is_some() {
            return Err("the model has latent attention, whose KV pool cannot hold the head's keys and values".into());
        }
        Ok(())
    }

    /// The hidden states that the head reads from a model with this many layers.
    fn taps(&self, layers_to_capture: &[usize], layers: usize) -> Result<Vec<Tap>, String> {
        let Keys { eagle_aux_hidden_state_layer_ids: inputs, eagle_config, .. } = &self.keys;
        let outputs = &eagle_config.eagle_aux_hidden_state_layer_ids;
        if eagle_config.use_aux_hidden_state == Some(false) {
            return Ok(vec![Tap::FinalNorm]);
        }
        let listed = [
            layers_to_capture.iter().map(|layer| layer.saturating_add(1)).collect(),
            inputs.iter().flatten().map(|&layer| usize::from(layer)).collect(),
            outputs.iter().flatten().map(|&layer| usize::from(layer) + 1).collect::<Vec<_>>(),
        ];
        let mut depths = match listed.into_iter().find(|depths| !depths.is_empty()) {
            Some(depths) => depths,
            None if layers >= MIN_LAYERS_FOR_DEFAULTS => vec![2, layers / 2, layers - 3],
            None => return Err(format!("the model has only {layers} layers, so set eagle3_layers_to_capture")),
        };
        depths.sort_unstable();
        depths.dedup();
        match depths.last() {
            Some(&depth) if depth > layers => {
                Err(format!("it reads the output of layer {}, and the model has {layers} layers", depth - 1))
            }
            _ => Ok(depths.into_iter().map(Tap::Layer).collect()),
        }
    }
}

/// Refuses the settings with which a head is something other than one layer of full attention.
fn refuse_other_designs(all: &Map<String, Value>) -> Result<(), String> {
    let supported = json!({
        "speculators_model_type": ["eagle3"],
        "num_hidden_layers": [1],
        "layer_types": [["full_attention"]],
        "use_sliding_window": [false],
        "kv_lora_rank": [],
    });
    let supported_within = json!({
        "use_input_layernorm_in_first_layer": [true],
        "use_last_layernorm": [true],
        "use_mtp_layernorm": [false],
    });
    let eagle_config = all.get("eagle_config").and_then(Value::as_object).cloned().unwrap_or_default();
    for (keys, supported) in [(all, supported), (&eagle_config, supported_within)] {
        for (key, values) in &object(supported) {
            inert_keys::check(keys, key, values).map_err(|cause| cause.replace("this model_type", "an Eagle3 head"))?;
        }
    }
    Ok(())
}

/// Many heads are saved with a copy of the model's embeddings, which need not be loaded again.
fn are_embeddings_equal(own: &Checkpoint, of_model: &Checkpoint, model: &ModelSpec) -> Result<bool, LoadError> {
    let shape = [model.vocab, model.hidden];
    match [own, of_model].map(|checkpoint| checkpoint.floats("model.embed_tokens.weight", &shape)) {
        [Ok(own), Ok(of_model)] => own.is_identical_to(&of_model),
        _ => Ok(false),
    }
}
