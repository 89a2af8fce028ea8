//! SigLIP's encoder, which Idefics3, SmolVLM and Gemma 3 have. It takes squares of one size.

use std::num::NonZeroU16;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::parts::{attention_over, size};
use super::{
    BlockKind, BlocksSpec, EmbeddingKind, EmbeddingSpec, Gelu, ImagesInDecoder, PositionsKind, PositionsSpec,
    ProjectorSpec, VisionSpec, VitNames, keys_in,
};

const NAMES: VitNames = VitNames {
    attention_norm: "layer_norm1",
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    attention_output: "self_attn.out_proj",
    mlp_norm: "layer_norm2",
    mlp_input: "mlp.fc1",
    mlp_output: "mlp.fc2",
};

pub(super) fn defaults() -> Value {
    json!({
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    })
}

#[derive(Deserialize)]
pub(super) struct Keys {
    hidden_size: NonZeroU16,
    intermediate_size: NonZeroU16,
    num_hidden_layers: NonZeroU16,
    num_attention_heads: NonZeroU16,
    image_size: NonZeroU16,
    patch_size: NonZeroU16,
    hidden_act: Gelu,
    layer_norm_eps: f32,
}

impl Keys {
    pub(super) fn read(config: &Map<String, Value>, defaults: Value) -> Result<Self, String> {
        keys_in(config, "vision_config", defaults)
    }

    /// The patches along an image's side.
    pub(super) fn side(&self) -> usize {
        size(self.image_size) / size(self.patch_size)
    }

    pub(super) fn spec(&self, merge: usize, projector: ProjectorSpec) -> Result<VisionSpec, String> {
        let hidden = size(self.hidden_size);
        Ok(VisionSpec {
            patch: size(self.patch_size),
            merge,
            hidden,
            norm_eps: self.layer_norm_eps,
            embedding: EmbeddingSpec {
                module: "vision_model.embeddings.patch_embedding",
                kind: EmbeddingKind::Convolution { frames: None },
            },
            positions: PositionsSpec {
                tensor: "vision_model.embeddings.position_embedding.weight",
                kind: PositionsKind::Grid { side: self.side() },
            },
            blocks: Some(BlocksSpec {
                module: "vision_model.encoder.layers",
                count: size(self.num_hidden_layers),
                attention: attention_over(hidden, self.num_attention_heads)?,
                intermediate: size(self.intermediate_size),
                rope: None,
                kind: BlockKind::Vit { names: &NAMES, activation: self.hidden_act },
            }),
            final_norm: Some("vision_model.post_layernorm"),
            projector,
            deepstack: Vec::new(),
            in_decoder: ImagesInDecoder::default(),
            renames: Vec::new(),
        })
    }
}
