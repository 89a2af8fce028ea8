//! The encoder of Qwen3-VL and Qwen3.5, which takes an image at its own size. Their decoders place its tokens with M-RoPE.

use std::num::NonZeroU16;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::parts::{RopeKeys, attention_over, size};
use super::{
    AxialRope, BlockKind, BlocksSpec, EmbeddingKind, EmbeddingSpec, Gelu, ImagesInDecoder, PositionsKind,
    PositionsSpec, ProjectorSpec, VisionSpec, VitNames, keys_in,
};

const NAMES: VitNames = VitNames {
    attention_norm: "norm1",
    qkv: &["attn.qkv"],
    attention_output: "attn.proj",
    mlp_norm: "norm2",
    mlp_input: "mlp.linear_fc1",
    mlp_output: "mlp.linear_fc2",
};

fn defaults() -> Value {
    json!({
        "depth": 27,
        "hidden_size": 1152,
        "hidden_act": "gelu_pytorch_tanh",
        "intermediate_size": 4304,
        "num_heads": 16,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
        "rope_parameters": {},
    })
}

#[derive(Deserialize)]
struct Keys {
    depth: NonZeroU16,
    hidden_size: NonZeroU16,
    hidden_act: Gelu,
    intermediate_size: NonZeroU16,
    num_heads: NonZeroU16,
    patch_size: NonZeroU16,
    spatial_merge_size: NonZeroU16,
    temporal_patch_size: NonZeroU16,
    num_position_embeddings: NonZeroU16,
    deepstack_visual_indexes: Vec<usize>,
    rope_parameters: RopeKeys,
}

/// The decoder's rope, under its older name and its newer.
#[derive(Deserialize)]
struct TextKeys {
    rope_scaling: Option<MropeKeys>,
    rope_parameters: Option<MropeKeys>,
}

#[derive(Deserialize)]
struct MropeKeys {
    mrope_section: Option<[usize; 3]>,
}

pub(super) fn spec(config: &Map<String, Value>) -> Result<VisionSpec, String> {
    spec_with_sections(config, [24, 20, 20])
}

/// Qwen3.5 has no DeepStack, whatever its config says.
pub(super) fn qwen3_5_spec(config: &Map<String, Value>) -> Result<VisionSpec, String> {
    Ok(VisionSpec { deepstack: Vec::new(), ..spec_with_sections(config, [11, 11, 10])? })
}

fn spec_with_sections(config: &Map<String, Value>, default_sections: [usize; 3]) -> Result<VisionSpec, String> {
    let keys: Keys = keys_in(config, "vision_config", defaults())?;
    let text: TextKeys = keys_in(config, "text_config", json!({}))?;
    let sections = [text.rope_scaling, text.rope_parameters].into_iter().find_map(|rope| rope?.mrope_section);
    let deepstack_merger =
        |index| ProjectorSpec::Mlp { module: format!("visual.deepstack_merger_list.{index}"), has_norm: true };
    let hidden = size(keys.hidden_size);
    Ok(VisionSpec {
        patch: size(keys.patch_size),
        merge: size(keys.spatial_merge_size),
        hidden,
        norm_eps: 1e-6,
        embedding: EmbeddingSpec {
            module: "visual.patch_embed.proj",
            kind: EmbeddingKind::Convolution { frames: Some(size(keys.temporal_patch_size)) },
        },
        positions: PositionsSpec {
            tensor: "visual.pos_embed.weight",
            kind: PositionsKind::InterpolatedGrid { side: size(keys.num_position_embeddings).isqrt() },
        },
        blocks: Some(BlocksSpec {
            module: "visual.blocks",
            count: size(keys.depth),
            attention: attention_over(hidden, keys.num_heads)?,
            intermediate: size(keys.intermediate_size),
            rope: Some(AxialRope {
                theta: keys.rope_parameters.rope_theta.unwrap_or(10_000.0),
                is_column_first: false,
            }),
            kind: BlockKind::Vit { names: &NAMES, activation: keys.hidden_act },
        }),
        final_norm: Some("visual.merger.norm"),
        projector: ProjectorSpec::Mlp { module: "visual.merger".into(), has_norm: false },
        deepstack: keys.deepstack_visual_indexes.into_iter().zip((0..).map(deepstack_merger)).collect(),
        in_decoder: ImagesInDecoder {
            mrope_sections: sections.or(Some(default_sections)),
            ..ImagesInDecoder::default()
        },
        renames: Vec::new(),
    })
}
