//! What an encoder computes. Each file here turns the `config.json` of some `model_type`s into an [`EncoderSpec`].

mod bert;
mod modernbert;

use hilt_kernels::BidirectionalAttention;
use serde_json::{Map, Value};

use super::checkpoint::Checkpoint;
use super::rope::Rope;

type ReadSpec = fn(&Map<String, Value>) -> Result<EncoderSpec, String>;

/// Each `model_type`, and what reads its config.
const FAMILIES: [(&str, ReadSpec); 5] = [
    ("bert", bert::bert),
    ("roberta", bert::roberta),
    ("xlm-roberta", bert::roberta),
    ("camembert", bert::roberta),
    ("modernbert", modernbert::spec),
];

/// Far more than any encoder has, and few enough that a config cannot make Hilt run out of memory before its tensors are checked.
const MAX_LAYERS: usize = 1024;

/// A transformer in which every token sees the whole sequence, or a window on both sides.
#[derive(Clone, Debug)]
pub(crate) struct EncoderSpec {
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) vocab: usize,
    /// The longest sequence that it has positions for.
    pub(crate) context: usize,
    pub(super) layers: Vec<EncoderLayerSpec>,
    /// `None` if its layers have rotary embeddings instead.
    pub(super) positions: Option<LearnedPositions>,
    /// The rows of its table of token types. It is 0 if there is no such table.
    pub(super) token_types: usize,
    pub(super) norm_eps: f32,
    /// Whether each branch of a layer begins with its norm. Otherwise a norm follows each sum, as in BERT.
    pub(super) is_pre_norm: bool,
    /// Whether the MLP's first matrix has twice the outputs, of which the first half gates the second.
    pub(super) is_gated: bool,
    pub(super) has_attention_bias: bool,
    pub(super) has_mlp_bias: bool,
    pub(super) has_norm_bias: bool,
    pub(super) names: &'static ModuleNames,
    pub(super) classifier: ClassifierSpec,
    /// Whether weights that were saved in f32 are kept in f32, though 16 bits would be faster.
    pub(super) keeps_f32: bool,
}

#[derive(Clone, Debug)]
pub(super) struct EncoderLayerSpec {
    pub(super) attention: BidirectionalAttention,
    pub(super) rope: Option<Rope>,
}

/// A table with an embedding for each position.
#[derive(Clone, Copy, Debug)]
pub(super) struct LearnedPositions {
    pub(super) rows: usize,
    /// If set, positions are numbered as in RoBERTa: the padding token's position is its own id, and other tokens count
    /// up from there.
    pub(super) padding_token: Option<u32>,
}

/// What a family's checkpoints call their modules. Those of a layer are relative to that layer.
#[derive(Debug)]
pub(super) struct ModuleNames {
    /// The module that holds all the others in a checkpoint that has a head too.
    pub(super) backbone: &'static str,
    pub(super) token_embeddings: &'static str,
    pub(super) embeddings_norm: &'static str,
    pub(super) layers: &'static str,
    /// The query, key and value projections, or a single fused one.
    pub(super) qkv: &'static [&'static str],
    pub(super) attention_output: &'static str,
    pub(super) attention_norm: &'static str,
    pub(super) mlp_input: &'static str,
    pub(super) mlp_output: &'static str,
    pub(super) mlp_norm: &'static str,
}

/// The head of the family's `ForSequenceClassification` model: a dense layer, its activation, perhaps a norm, and the logits.
#[derive(Clone, Debug)]
pub(super) struct ClassifierSpec {
    /// Whether it takes the mean of all tokens. Otherwise it takes the first.
    pub(super) takes_mean: bool,
    pub(super) dense: &'static str,
    pub(super) has_dense_bias: bool,
    /// Whether its activation is GELU. Otherwise it is tanh.
    pub(super) has_gelu: bool,
    pub(super) norm: Option<&'static str>,
    pub(super) output: &'static str,
}

impl EncoderSpec {
    /// Whether this is an encoder that Hilt loads.
    pub(super) fn is_known(model_type: &str) -> bool {
        FAMILIES.iter().any(|&(known, _)| known == model_type)
    }

    /// The supported model types, as listed in error messages.
    pub(super) fn model_types() -> String {
        FAMILIES.map(|(model_type, _)| model_type).join(", ")
    }

    /// `None` if `model_type` is no encoder.
    pub(super) fn read(model_type: &str, config: &Map<String, Value>) -> Option<Result<Self, String>> {
        FAMILIES.iter().find(|&&(known, _)| known == model_type).map(|(_, read)| read(config))
    }

    /// The attention of its first layer. All layers have the same heads.
    pub(crate) fn attention(&self) -> BidirectionalAttention {
        self.layers[0].attention
    }

    /// What the names of the backbone's tensors begin with in this checkpoint.
    pub(super) fn prefix_in(&self, checkpoint: &Checkpoint) -> String {
        let ModuleNames { backbone, token_embeddings, .. } = self.names;
        let is_wrapped = checkpoint.has_matrix(&format!("{backbone}.{token_embeddings}"));
        if is_wrapped { format!("{backbone}.") } else { String::new() }
    }
}

/// Attention over the whole sequence, for a config that has this many `layers`.
fn full_attention(hidden: usize, heads: usize, layers: usize) -> Result<BidirectionalAttention, String> {
    let dim = hidden / heads;
    if dim * heads != hidden || !dim.is_multiple_of(8) || dim > BidirectionalAttention::MAX_DIM {
        let most = BidirectionalAttention::MAX_DIM;
        return Err(format!(
            "hidden_size ({hidden}) divided by num_attention_heads ({heads}) must be a multiple of 8, up to {most}"
        ));
    }
    if layers > MAX_LAYERS {
        return Err(format!("num_hidden_layers must be at most {MAX_LAYERS}"));
    }
    Ok(BidirectionalAttention { heads, dim, radius: None })
}

/// Refuses any other value of a key than the one that Hilt computes.
fn require_value(key: &str, value: Option<&str>, supported: &str) -> Result<(), String> {
    match value {
        Some(value) if value != supported => {
            Err(format!("the {key} `{value}` is not supported; supported: {supported}"))
        }
        _ => Ok(()),
    }
}
