//! Gemma 4's encoder, and the embedding of patches that its unified model has in place of one.

use std::num::NonZeroU16;

use hilt_kernels::BidirectionalAttention;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::parts::{RopeKeys, size};
use super::{
    AxialRope, Bidirectional, BlockKind, BlocksSpec, EmbeddingKind, EmbeddingSpec, Gelu, ImagesInDecoder,
    PositionsKind, PositionsSpec, ProjectorSpec, VisionSpec, keys_in,
};

const PROJECTION: &str = "embed_vision.embedding_projection";

fn defaults() -> Value {
    json!({
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "rope_parameters": {},
        "pooling_kernel_size": 3,
        "patch_size": 16,
        "position_embedding_size": 10_240,
        "use_clipped_linears": false,
        "standardize": false,
    })
}

#[derive(Deserialize)]
struct Keys {
    hidden_size: NonZeroU16,
    intermediate_size: NonZeroU16,
    num_hidden_layers: NonZeroU16,
    num_attention_heads: NonZeroU16,
    num_key_value_heads: NonZeroU16,
    head_dim: NonZeroU16,
    hidden_activation: Gelu,
    rms_norm_eps: f32,
    rope_parameters: RopeKeys,
    pooling_kernel_size: NonZeroU16,
    patch_size: NonZeroU16,
    position_embedding_size: NonZeroU16,
    use_clipped_linears: bool,
    standardize: bool,
}

pub(super) fn spec(config: &Map<String, Value>) -> Result<VisionSpec, String> {
    let keys: Keys = keys_in(config, "vision_config", defaults())?;
    if keys.num_key_value_heads != keys.num_attention_heads {
        return Err("in vision_config, num_key_value_heads must equal num_attention_heads".into());
    }
    if keys.hidden_activation != Gelu::Tanh {
        return Err("in vision_config, hidden_activation must be gelu_pytorch_tanh".into());
    }
    let hidden = size(keys.hidden_size);
    Ok(VisionSpec {
        patch: size(keys.patch_size),
        merge: size(keys.pooling_kernel_size),
        hidden,
        norm_eps: keys.rms_norm_eps,
        embedding: EmbeddingSpec { module: "vision_tower.patch_embedder.input_proj", kind: EmbeddingKind::Centered },
        positions: PositionsSpec {
            tensor: "vision_tower.patch_embedder.position_embedding_table",
            kind: PositionsKind::ByAxis { len: size(keys.position_embedding_size), is_axis_outermost: true },
        },
        blocks: Some(BlocksSpec {
            module: "vision_tower.encoder.layers",
            count: size(keys.num_hidden_layers),
            attention: BidirectionalAttention {
                heads: size(keys.num_attention_heads),
                dim: size(keys.head_dim),
                radius: None,
            },
            intermediate: size(keys.intermediate_size),
            rope: Some(AxialRope { theta: keys.rope_parameters.rope_theta.unwrap_or(100.0), is_column_first: true }),
            kind: BlockKind::Gemma4 { is_clipped: keys.use_clipped_linears },
        }),
        final_norm: None,
        projector: ProjectorSpec::Gemma4 {
            module: PROJECTION,
            scale: (hidden as f32).sqrt(),
            statistics: keys.standardize.then_some("vision_tower"),
        },
        deepstack: Vec::new(),
        in_decoder: images_in_decoder(config, false)?,
        renames: Vec::new(),
    })
}

#[derive(Deserialize)]
struct UnifiedKeys {
    patch_size: NonZeroU16,
    pooling_kernel_size: NonZeroU16,
    mm_embed_dim: NonZeroU16,
    mm_posemb_size: NonZeroU16,
    rms_norm_eps: f32,
}

/// The unified model has no transformer blocks. The square of patches that the regular encoder pools into one token is
/// a single large patch here.
pub(super) fn unified_spec(config: &Map<String, Value>) -> Result<VisionSpec, String> {
    let defaults = json!({"patch_size": 16, "pooling_kernel_size": 3, "mm_embed_dim": 3840, "mm_posemb_size": 1120, "rms_norm_eps": 1e-6});
    let keys: UnifiedKeys = keys_in(config, "vision_config", defaults)?;
    Ok(VisionSpec {
        patch: size(keys.patch_size) * size(keys.pooling_kernel_size),
        merge: 1,
        hidden: size(keys.mm_embed_dim),
        norm_eps: keys.rms_norm_eps,
        embedding: EmbeddingSpec { module: "vision_embedder", kind: EmbeddingKind::Normed },
        positions: PositionsSpec {
            tensor: "vision_embedder.pos_embedding",
            kind: PositionsKind::ByAxis { len: size(keys.mm_posemb_size), is_axis_outermost: false },
        },
        blocks: None,
        final_norm: None,
        projector: ProjectorSpec::Gemma4 { module: PROJECTION, scale: 1.0, statistics: None },
        deepstack: Vec::new(),
        in_decoder: images_in_decoder(config, true)?,
        renames: Vec::new(),
    })
}

#[derive(Deserialize)]
struct TextKeys {
    pad_token_id: u32,
}

fn images_in_decoder(
    config: &Map<String, Value>,
    is_bidirectional_by_default: bool,
) -> Result<ImagesInDecoder, String> {
    let keys: TextKeys = keys_in(config, "text_config", json!({"pad_token_id": 0}))?;
    // A null `use_bidirectional_attention` turns it off, whereas for other keys null means the default.
    let mode = config.get("text_config").and_then(|text| text.get("use_bidirectional_attention"));
    let is_bidirectional = mode.map_or(is_bidirectional_by_default, |mode| mode == "vision");
    Ok(ImagesInDecoder {
        mrope_sections: None,
        bidirectional: is_bidirectional.then_some(Bidirectional::SlidingLayers),
        // Image tokens use the padding token's per-layer embeddings.
        stand_in_token: keys.pad_token_id,
    })
}
