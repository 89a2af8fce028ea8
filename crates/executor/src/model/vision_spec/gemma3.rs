//! Gemma 3: SigLIP, whose patches are averaged down to a fixed number of tokens.

use std::num::NonZeroU16;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::parts::size;
use super::{Bidirectional, ImagesInDecoder, ProjectorSpec, VisionSpec, keys_of, siglip};

#[derive(Deserialize)]
struct Keys {
    mm_tokens_per_image: NonZeroU16,
}

pub(super) fn spec(config: &Map<String, Value>) -> Result<VisionSpec, String> {
    let Keys { mm_tokens_per_image } = keys_of(config, json!({"mm_tokens_per_image": 256}))?;
    let siglip = siglip::Keys::read(config, siglip::defaults())?;
    let merge = siglip.side() / size(mm_tokens_per_image).isqrt();
    if merge == 0 || (siglip.side() / merge).pow(2) != size(mm_tokens_per_image) {
        return Err(format!("an image's patches do not divide into mm_tokens_per_image ({mm_tokens_per_image})"));
    }
    Ok(VisionSpec {
        in_decoder: ImagesInDecoder { bidirectional: Some(Bidirectional::EveryLayer), ..ImagesInDecoder::default() },
        renames: vec![("vision_model.", "vision_tower.vision_model.")],
        ..siglip.spec(merge, ProjectorSpec::Gemma3 { module: "multi_modal_projector" })?
    })
}
