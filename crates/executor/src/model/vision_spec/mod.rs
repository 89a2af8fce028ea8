//! What a vision encoder computes, and how its outputs enter the decoder.
//!
//! ```text
//! pixels --> patches --embedding--> blocks of attention and MLP --projector--> an embedding for each square of patches
//! ```
//!
//! A spec is plain data, as a [`ModelSpec`] is. Each file here turns one family's config into one, and `layers/vision` runs it.

mod gemma3;
mod gemma4;
mod idefics3;
mod parts;
mod qwen3_vl;
mod siglip;

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub(super) use self::parts::{
    AxialRope, BlockKind, BlocksSpec, EmbeddingKind, EmbeddingSpec, Gelu, PositionsKind, PositionsSpec, ProjectorSpec,
    VitNames,
};
use super::checkpoint::Checkpoint;
use super::spec::ModelSpec;
use crate::files::{LoadError, json, read_json};
use crate::gguf::is_gguf;
use crate::image::Pixels;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct VisionSpec {
    /// The side of a patch, in pixels.
    pub(super) patch: usize,
    /// The side of the square of patches that becomes one token.
    pub(super) merge: usize,
    /// The width of the residual stream.
    pub(super) hidden: usize,
    /// The epsilon of the norms.
    pub(super) norm_eps: f32,
    pub(super) embedding: EmbeddingSpec,
    pub(super) positions: PositionsSpec,
    /// `None` for a model that only embeds its patches.
    pub(super) blocks: Option<BlocksSpec>,
    /// The layer norm that each patch goes through before the projector, if there is one.
    pub(super) final_norm: Option<&'static str>,
    pub(super) projector: ProjectorSpec,
    /// DeepStack: the output of each of these blocks has a projector too. The result of the `n`th is added to the image's tokens after the
    /// decoder's `n`th layer.
    pub(super) deepstack: Vec<(usize, ProjectorSpec)>,
    pub(crate) in_decoder: ImagesInDecoder,
    /// Each pair is a part of a module's name, and what this checkpoint has in its place.
    pub(super) renames: Vec<(&'static str, &'static str)>,
}

/// How a decoder treats the tokens of an image, beyond taking their embeddings from the encoder.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ImagesInDecoder {
    /// If set, image tokens get M-RoPE positions. See [`ModelSpec::mrope_sections`].
    pub(crate) mrope_sections: Option<[usize; 3]>,
    pub(crate) bidirectional: Option<Bidirectional>,
    /// The token id that stands in for image tokens in the decoder's other lookups, such as per-layer embeddings.
    pub(crate) stand_in_token: u32,
}

/// The layers in which the tokens of an image attend to each other bidirectionally.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Bidirectional {
    EveryLayer,
    SlidingLayers,
}

impl VisionSpec {
    /// The vision encoder of the model at `path`, and its weights. `None` if Hilt serves none for that `model_type`.
    pub(crate) fn open(path: &Path, decoder: &ModelSpec) -> Result<Option<(Self, Checkpoint)>, LoadError> {
        if is_gguf(path) {
            return Ok(None);
        }
        let file = &path.join("config.json");
        let read = Self::from_json(&read_json(file)?, decoder).map_err(|cause| LoadError::new(file, cause))?;
        let Some(mut spec) = read else { return Ok(None) };
        let checkpoint = Checkpoint::of_vision_encoder(path)?;
        // `transformers` 5 has SigLIP's layers one module higher than its earlier releases.
        if !checkpoint.has_name_with(".vision_model.") {
            spec.renames.push((".vision_model.", "."));
        }
        Ok(Some((spec, checkpoint)))
    }

    fn from_json(config: &Map<String, Value>, decoder: &ModelSpec) -> Result<Option<Self>, String> {
        let spec = match config.get("model_type").and_then(Value::as_str).unwrap_or_default() {
            "idefics3" | "smolvlm" => idefics3::spec(config)?,
            "gemma3" => gemma3::spec(config)?,
            "gemma4" => gemma4::spec(config)?,
            "gemma4_unified" => gemma4::unified_spec(config)?,
            "qwen3_vl" | "qwen3_vl_moe" => qwen3_vl::spec(config)?,
            "qwen3_5" | "qwen3_5_moe" => qwen3_vl::qwen3_5_spec(config)?,
            _ => return Ok(None),
        };
        spec.check(decoder)?;
        Ok(Some(spec))
    }

    fn check(&self, decoder: &ModelSpec) -> Result<(), String> {
        let block_count = self.blocks.as_ref().map_or(0, |blocks| blocks.count);
        if self.deepstack.len() > decoder.layers.len() || self.deepstack.iter().any(|&(block, _)| block >= block_count)
        {
            return Err("deepstack_visual_indexes does not fit the model's layers".into());
        }
        if self.in_decoder.stand_in_token as usize >= decoder.vocab {
            return Err("pad_token_id is not in the vocabulary".into());
        }
        match self.positions.kind {
            PositionsKind::Grid { side } if side == 0 || !side.is_multiple_of(self.merge) => {
                Err(format!("an image's side of {side} patches does not divide into tokens of {}", self.merge))
            }
            _ => self.blocks.as_ref().map_or(Ok(()), BlocksSpec::check),
        }
    }

    /// The same decoder, with all that it must do differently for images.
    pub(crate) fn apply_to(&self, decoder: &ModelSpec) -> ModelSpec {
        let mut decoder = ModelSpec { mrope_sections: self.in_decoder.mrope_sections, ..decoder.clone() };
        for attention in decoder.layers.iter_mut().filter_map(|layer| layer.attention_mut()) {
            attention.sees_whole_images = match self.in_decoder.bidirectional {
                Some(Bidirectional::EveryLayer) => true,
                Some(Bidirectional::SlidingLayers) => attention.window.is_some(),
                None => false,
            };
        }
        decoder
    }

    pub(crate) fn patches_per_token(&self) -> usize {
        self.merge * self.merge
    }

    /// The rows and the columns of an image's tokens.
    pub(crate) fn token_grid(&self, pixels: &Pixels) -> [usize; 2] {
        [pixels.height(), pixels.width()].map(|side| side / (self.patch * self.merge))
    }

    /// The tokens that an image becomes, or why the encoder cannot take its size.
    pub(crate) fn count_tokens(&self, pixels: &Pixels) -> Result<usize, String> {
        let sides = [pixels.height(), pixels.width()];
        let token_side = self.patch * self.merge;
        let rule = match self.positions.kind {
            // As in a convolution, pixels that fill no whole patch are left out.
            PositionsKind::Grid { side } if sides.iter().all(|pixels| pixels / self.patch == side) => None,
            PositionsKind::Grid { side } => Some(format!("each side must be {}", side * self.patch)),
            PositionsKind::ByAxis { len, .. } if sides.iter().any(|pixels| pixels / self.patch > len) => {
                Some(format!("no side may be over {}", len * self.patch))
            }
            _ if sides.iter().all(|pixels| pixels.is_multiple_of(token_side)) => None,
            _ => Some(format!("each side must be a multiple of {token_side}")),
        };
        match rule {
            Some(rule) => Err(format!("it has {pixels:?}, but {rule}")),
            None => Ok(self.token_grid(pixels).iter().product()),
        }
    }

    /// About what the activations of an image of this many tokens take on the CPU.
    pub(crate) fn activation_bytes(&self, tokens: usize) -> usize {
        // Each patch's hidden state, query, key and value are kept between steps. A second, smaller image may add
        // another quarter.
        tokens.saturating_mul(self.patches_per_token() * 5 * self.hidden * size_of::<f32>())
    }
}

/// The keys of one section of a config, such as `vision_config`. `defaults` has the values that `transformers` gives absent ones.
fn keys_in<T: DeserializeOwned>(config: &Map<String, Value>, section: &str, defaults: Value) -> Result<T, String> {
    let given = config.get(section).and_then(Value::as_object).cloned().unwrap_or_default();
    keys_of(&given, defaults).map_err(|cause| format!("in {section}, {cause}"))
}

/// Like `keys_in`, for the top-level keys of a config.
fn keys_of<T: DeserializeOwned>(config: &Map<String, Value>, mut defaults: Value) -> Result<T, String> {
    for (key, value) in config.iter().filter(|(_, value)| !value.is_null()) {
        defaults[key] = value.clone();
    }
    json::from_value(defaults)
}
