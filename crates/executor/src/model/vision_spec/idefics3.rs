//! Idefics3 and SmolVLM: SigLIP on each tile of a picture, and then a pixel shuffle.

use std::num::NonZeroU16;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::parts::size;
use super::{ProjectorSpec, VisionSpec, keys_of, siglip};

#[derive(Deserialize)]
struct Keys {
    scale_factor: NonZeroU16,
}

pub(super) fn spec(config: &Map<String, Value>) -> Result<VisionSpec, String> {
    let mut defaults = siglip::defaults();
    defaults["hidden_size"] = json!(1152);
    defaults["num_attention_heads"] = json!(16);
    defaults["patch_size"] = json!(32);
    let Keys { scale_factor } = keys_of(config, json!({"scale_factor": 2}))?;
    let projector = ProjectorSpec::Linear { module: "connector.modality_projection.proj" };
    siglip::Keys::read(config, defaults)?.spec(size(scale_factor), projector)
}
