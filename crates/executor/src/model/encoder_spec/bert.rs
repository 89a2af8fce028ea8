//! BERT, and RoBERTa and XLM-RoBERTa, which differ from it in how they count positions and in their classifiers.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    ClassifierSpec, EncoderLayerSpec, EncoderSpec, LearnedPositions, ModuleNames, full_attention, require_value,
};
use crate::files::json;

const BERT_NAMES: ModuleNames = ModuleNames {
    backbone: "bert",
    token_embeddings: "embeddings.word_embeddings",
    embeddings_norm: "embeddings.LayerNorm",
    layers: "encoder.layer",
    qkv: &["attention.self.query", "attention.self.key", "attention.self.value"],
    attention_output: "attention.output.dense",
    attention_norm: "attention.output.LayerNorm",
    mlp_input: "intermediate.dense",
    mlp_output: "output.dense",
    mlp_norm: "output.LayerNorm",
};
const ROBERTA_NAMES: ModuleNames = ModuleNames { backbone: "roberta", ..BERT_NAMES };

/// The config's keys. The optional ones have the defaults of `BertConfig` in `transformers`.
#[derive(Deserialize)]
struct Keys {
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_attention_heads: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    vocab_size: NonZeroU32,
    max_position_embeddings: Option<NonZeroU32>,
    type_vocab_size: Option<u32>,
    layer_norm_eps: Option<f32>,
    pad_token_id: Option<u32>,
    hidden_act: Option<String>,
    position_embedding_type: Option<String>,
    is_decoder: Option<bool>,
}

pub(super) fn bert(config: &Map<String, Value>) -> Result<EncoderSpec, String> {
    let keys: Keys = json::from_object(config)?;
    require_value("hidden_act", keys.hidden_act.as_deref(), "gelu")?;
    require_value("position_embedding_type", keys.position_embedding_type.as_deref(), "absolute")?;
    if keys.is_decoder == Some(true) {
        return Err("is_decoder is not supported in an encoder".into());
    }
    let size = |count: NonZeroU32| count.get() as usize;
    let layers = size(keys.num_hidden_layers);
    let attention = full_attention(size(keys.hidden_size), size(keys.num_attention_heads), layers)?;
    let context = keys.max_position_embeddings.map_or(512, size);
    Ok(EncoderSpec {
        hidden: size(keys.hidden_size),
        intermediate: size(keys.intermediate_size),
        vocab: size(keys.vocab_size),
        context,
        layers: vec![EncoderLayerSpec { attention, rope: None }; layers],
        positions: Some(LearnedPositions { rows: context, padding_token: None }),
        token_types: keys.type_vocab_size.unwrap_or(2) as usize,
        norm_eps: keys.layer_norm_eps.unwrap_or(1e-12),
        is_pre_norm: false,
        is_gated: false,
        has_attention_bias: true,
        has_mlp_bias: true,
        has_norm_bias: true,
        keeps_f32: false,
        names: &BERT_NAMES,
        classifier: ClassifierSpec {
            takes_mean: false,
            dense: "bert.pooler.dense",
            has_dense_bias: true,
            has_gelu: false,
            norm: None,
            output: "classifier",
        },
    })
}

pub(super) fn roberta(config: &Map<String, Value>) -> Result<EncoderSpec, String> {
    let spec = bert(config)?;
    let padding_token = json::from_object::<Keys>(config)?.pad_token_id.unwrap_or(1);
    let rows = spec.context;
    let context = rows.saturating_sub(padding_token as usize + 1);
    if context == 0 {
        return Err(format!(
            "max_position_embeddings ({rows}) leaves no position after pad_token_id ({padding_token})"
        ));
    }
    Ok(EncoderSpec {
        context,
        positions: Some(LearnedPositions { rows, padding_token: Some(padding_token) }),
        names: &ROBERTA_NAMES,
        classifier: ClassifierSpec { dense: "classifier.dense", output: "classifier.out_proj", ..spec.classifier },
        ..spec
    })
}
