//! Qwen2-VL's processor, which Qwen3-VL and Qwen3.5 use: the picture keeps its size, within bounds on its area.

use std::num::{NonZeroU8, NonZeroU32};

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Family, ImageTokens, Processor, ProcessorKeys};
use crate::images::layout::{Layout, Size};

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"],
    defaults,
    adjustable_keys: &["size", "min_pixels", "max_pixels"],
    build,
};

const MAX_ASPECT_RATIO: f64 = 200.0;
/// The number of pixels that OpenAI's models use at `detail: "low"`.
const LOW_DETAIL_PIXELS: f64 = 512.0 * 512.0;

fn defaults() -> Value {
    json!({
        "resample": 3, "image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711],
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}, "patch_size": 14, "merge_size": 2,
        "image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>",
    })
}

#[derive(Deserialize)]
struct Keys {
    size: AreaBounds,
    /// These two are older names for the keys of `size`.
    min_pixels: Option<NonZeroU32>,
    max_pixels: Option<NonZeroU32>,
    patch_size: NonZeroU8,
    merge_size: NonZeroU8,
    image_token: String,
    vision_start_token: String,
    vision_end_token: String,
}

/// Bounds on a picture's area in pixels, despite the field names.
#[derive(Deserialize)]
struct AreaBounds {
    shortest_edge: Option<NonZeroU32>,
    longest_edge: Option<NonZeroU32>,
}

struct Qwen2Vl {
    min_pixels: f64,
    max_pixels: f64,
    /// The side of the square that one token stands for.
    token_side: f64,
    tokens: ImageTokens,
}

fn build(keys: &ProcessorKeys) -> Result<Box<dyn Processor>, String> {
    let keys: Keys = keys.read()?;
    let min_pixels = keys.min_pixels.or(keys.size.shortest_edge).ok_or("size: it needs `shortest_edge`")?;
    let max_pixels = keys.max_pixels.or(keys.size.longest_edge).ok_or("size: it needs `longest_edge`")?;
    Ok(Box::new(Qwen2Vl {
        min_pixels: min_pixels.get().into(),
        max_pixels: max_pixels.get().into(),
        token_side: f64::from(keys.patch_size.get()) * f64::from(keys.merge_size.get()),
        tokens: ImageTokens {
            marker: keys.image_token.clone(),
            template_text: format!("{}{}{}", keys.vision_start_token, keys.image_token, keys.vision_end_token),
            placeholder: keys.image_token,
            delimiters: [keys.vision_start_token, keys.vision_end_token],
        },
    }))
}

impl Processor for Qwen2Vl {
    fn tokens(&self) -> ImageTokens {
        self.tokens.clone()
    }

    fn max_tile_tokens(&self) -> usize {
        let [fewest, most] = [self.min_pixels, self.max_pixels].map(|pixels| pixels / self.token_side.powi(2));
        // A narrow picture is never less than one token wide, and both sides of a small one are rounded up. Either can pass `most`.
        let narrow = (most * MAX_ASPECT_RATIO).sqrt();
        let enlarged = ((fewest * MAX_ASPECT_RATIO).sqrt() + 1.0) * ((fewest / MAX_ASPECT_RATIO).sqrt() + 1.0);
        most.max(narrow).max(enlarged) as usize
    }

    /// A port of `smart_resize` in `transformers`.
    fn layout(&self, picture: Size, is_low_detail: bool) -> Result<Layout, String> {
        let sides = picture.as_floats();
        let [width, height] = sides;
        if width.max(height) / width.min(height) > MAX_ASPECT_RATIO {
            return Err(format!("this model takes no image with one side over {MAX_ASPECT_RATIO} times the other"));
        }
        let max_pixels = if is_low_detail { self.max_pixels.min(LOW_DETAIL_PIXELS) } else { self.max_pixels };

        // The columns and the rows of tokens.
        let mut grid = sides.map(|side| (side / self.token_side).round_ties_even());
        let pixels = grid[0] * grid[1] * self.token_side.powi(2);
        if pixels > max_pixels {
            let shrink = (width * height / max_pixels).sqrt();
            grid = sides.map(|side| (side / shrink / self.token_side).floor().max(1.0));
        } else if pixels < self.min_pixels {
            let enlarge = (self.min_pixels / (width * height)).sqrt();
            grid = sides.map(|side| (side * enlarge / self.token_side).ceil());
        }
        let [width, height] = grid.map(|tokens| (tokens * self.token_side) as u32);
        Ok(Layout::whole(Size { width, height }, (grid[0] * grid[1]) as usize, self.tokens.placeholder.clone()))
    }
}
