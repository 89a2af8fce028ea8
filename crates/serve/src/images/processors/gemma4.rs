//! Gemma 4: the picture keeps its shape, and is scaled up or down to fill a budget of tokens.

use std::num::{NonZeroU8, NonZeroU16};

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Family, ImageTokens, Processor, ProcessorKeys};
use crate::images::layout::{Layout, Size};

pub(super) const FAMILY: Family =
    Family { model_types: &["gemma4", "gemma4_unified"], defaults, adjustable_keys: &["max_soft_tokens"], build };

/// The token budgets that the models were trained with.
const BUDGETS: [u16; 5] = [70, 140, 280, 560, 1120];

fn defaults() -> Value {
    json!({
        "resample": 3, "do_normalize": false, "image_mean": 0.0, "image_std": 1.0,
        "patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280,
        "boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>",
    })
}

#[derive(Deserialize)]
struct Gemma4 {
    patch_size: NonZeroU8,
    pooling_kernel_size: NonZeroU8,
    max_soft_tokens: NonZeroU16,
    boi_token: String,
    image_token: String,
    eoi_token: String,
}

fn build(keys: &ProcessorKeys) -> Result<Box<dyn Processor>, String> {
    let processor: Gemma4 = keys.read()?;
    if !BUDGETS.contains(&processor.max_soft_tokens.get()) {
        return Err(format!("max_soft_tokens: must be one of {BUDGETS:?}"));
    }
    Ok(Box::new(processor))
}

impl Processor for Gemma4 {
    fn tokens(&self) -> ImageTokens {
        ImageTokens {
            marker: self.image_token.clone(),
            template_text: self.image_token.clone(),
            placeholder: self.image_token.clone(),
            delimiters: [self.boi_token.clone(), self.eoi_token.clone()],
        }
    }

    fn max_tile_tokens(&self) -> usize {
        self.max_soft_tokens.get().into()
    }

    /// A port of `get_aspect_ratio_preserving_size` in `transformers`.
    fn layout(&self, picture: Size, is_low_detail: bool) -> Result<Layout, String> {
        let budget = u32::from(if is_low_detail { BUDGETS[0] } else { self.max_soft_tokens.get() });
        // The side of the square that one token stands for.
        let token_side = u32::from(self.patch_size.get()) * u32::from(self.pooling_kernel_size.get());
        let scale = (f64::from(budget) * f64::from(token_side).powi(2) / picture.pixels() as f64).sqrt();
        let [columns, rows] = match picture.as_floats().map(|side| (scale * side / f64::from(token_side)) as u32) {
            [_, 0] => [(picture.width / picture.height).min(budget), 1],
            [0, _] => [1, (picture.height / picture.width).min(budget)],
            grid => grid,
        };
        let size = Size { width: columns * token_side, height: rows * token_side };
        let text = format!("{}{}{}", self.boi_token, self.image_token, self.eoi_token);
        Ok(Layout::whole(size, (columns * rows) as usize, text))
    }
}
