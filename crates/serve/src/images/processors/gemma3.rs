//! Gemma 3: the picture is stretched to a square. With "pan and scan", a long one is also shown in crops.

use std::num::{NonZeroU8, NonZeroU16};

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Family, ImageTokens, Processor};
use crate::images::layout::{Crop, Layout, Size, Tile};

pub(super) const FAMILY: Family = Family {
    model_types: &["gemma3"],
    defaults,
    adjustable_keys: &[
        "do_pan_and_scan",
        "pan_and_scan_min_crop_size",
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_ratio_to_activate",
    ],
    build: |keys| Ok(Box::new(keys.read::<Gemma3>()?)),
};

fn defaults() -> Value {
    json!({
        "resample": 2, "image_mean": 0.5, "image_std": 0.5, "size": {"height": 224, "width": 224}, "image_seq_length": 256,
        "do_pan_and_scan": false, "pan_and_scan_min_crop_size": 256, "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
        "boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>",
    })
}

#[derive(Deserialize)]
struct Gemma3 {
    size: TileSize,
    /// The number of tokens in a tile.
    image_seq_length: NonZeroU16,
    do_pan_and_scan: bool,
    pan_and_scan_min_crop_size: NonZeroU16,
    pan_and_scan_max_num_crops: NonZeroU8,
    pan_and_scan_min_ratio_to_activate: f64,
    boi_token: String,
    image_token: String,
    eoi_token: String,
}

#[derive(Deserialize)]
struct TileSize {
    width: NonZeroU16,
    height: NonZeroU16,
}

impl Processor for Gemma3 {
    fn tokens(&self) -> ImageTokens {
        ImageTokens {
            marker: self.boi_token.clone(),
            template_text: self.boi_token.clone(),
            placeholder: self.image_token.clone(),
            delimiters: [self.boi_token.clone(), self.eoi_token.clone()],
        }
    }

    fn max_tile_tokens(&self) -> usize {
        self.image_seq_length.get().into()
    }

    fn layout(&self, picture: Size, is_low_detail: bool) -> Result<Layout, String> {
        let size = Size { width: self.size.width.get().into(), height: self.size.height.get().into() };
        let tokens = self.max_tile_tokens();
        let tile_text = format!("\n\n{}{}{}\n\n", self.boi_token, self.image_token, self.eoi_token);
        let mut layout = Layout::whole(size, tokens, tile_text.clone());

        let crops = if self.do_pan_and_scan && !is_low_detail { self.crops(picture) } else { Vec::new() };
        if !crops.is_empty() {
            let crops_text = vec![tile_text.as_str(); crops.len()].join(" ");
            layout.text = format!(
                "Here is the original image {tile_text} and here are some crops to help you see better {crops_text}"
            );
            layout.tiles.extend(crops.into_iter().map(|crop| Tile { crop: Some(crop), size, tokens }));
        }
        Ok(layout)
    }
}

impl Gemma3 {
    /// Crops that are about square, along the longer side.
    fn crops(&self, picture: Size) -> Vec<Crop> {
        let long = picture.width.max(picture.height);
        let short = picture.width.min(picture.height);
        let ratio = f64::from(long) / f64::from(short);
        let min_side = u32::from(self.pan_and_scan_min_crop_size.get());
        let count = ((ratio + 0.5) as u32).min(long / min_side).max(2);
        let count = count.min(self.pan_and_scan_max_num_crops.get().into());
        let step = long.div_ceil(count);
        if ratio < self.pan_and_scan_min_ratio_to_activate || step.min(short) < min_side {
            return Vec::new();
        }
        let crop = |start: u32| {
            let length = step.min(long - start);
            if picture.width >= picture.height {
                Crop { left: start, top: 0, size: Size { width: length, height: short } }
            } else {
                Crop { left: 0, top: start, size: Size { width: short, height: length } }
            }
        };
        (0..long).step_by(step as usize).map(crop).collect()
    }
}
