//! Idefics3 and SmolVLM: square tiles in rows, and then the whole picture as one more.

use std::num::NonZeroU16;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Family, ImageTokens, Processor};
use crate::images::layout::{Crop, Layout, Size, Tile};

pub(super) const FAMILY: Family = Family {
    model_types: &["idefics3", "smolvlm"],
    defaults,
    adjustable_keys: &["size", "do_image_splitting"],
    build: |keys| Ok(Box::new(keys.read::<Idefics3>()?)),
};

/// `transformers` makes no picture longer than this, whatever `size` says.
const MAX_SIDE: u32 = 4096;

fn defaults() -> Value {
    json!({
        "resample": 1, "image_mean": 0.5, "image_std": 0.5, "do_image_splitting": true,
        "size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}, "image_seq_len": 169,
        "image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>",
    })
}

#[derive(Deserialize)]
struct Idefics3 {
    /// Every picture is first scaled up or down to this size.
    size: LongestEdge,
    /// The side of a tile.
    max_image_size: LongestEdge,
    do_image_splitting: bool,
    /// The number of tokens in a tile.
    image_seq_len: NonZeroU16,
    image_token: String,
    fake_image_token: String,
    global_image_token: String,
}

#[derive(Deserialize)]
struct LongestEdge {
    longest_edge: NonZeroU16,
}

impl Processor for Idefics3 {
    fn tokens(&self) -> ImageTokens {
        ImageTokens {
            marker: self.image_token.clone(),
            template_text: self.image_token.clone(),
            placeholder: self.image_token.clone(),
            delimiters: [self.fake_image_token.clone(), self.fake_image_token.clone()],
        }
    }

    fn max_tile_tokens(&self) -> usize {
        self.image_seq_len.get().into()
    }

    fn layout(&self, picture: Size, is_low_detail: bool) -> Result<Layout, String> {
        let Self { image_token, fake_image_token, global_image_token, .. } = self;
        let side = u32::from(self.max_image_size.longest_edge.get());
        let tile = |crop| Tile { crop, size: Size::square(side), tokens: self.max_tile_tokens() };

        let scaled = self.scaled(picture);
        let mut layout = Layout { resizes: vec![scaled], tiles: Vec::new(), text: String::new() };
        if self.do_image_splitting && !is_low_detail {
            let longest = scaled.width.max(scaled.height).next_multiple_of(side);
            let tiled = with_longest_side(scaled, longest, |shortest| shortest.max(1).next_multiple_of(side));
            layout.resizes.push(tiled);
            if tiled.width > side || tiled.height > side {
                for row in 0..tiled.height / side {
                    for column in 0..tiled.width / side {
                        let crop = Crop { left: column * side, top: row * side, size: Size::square(side) };
                        layout.tiles.push(tile(Some(crop)));
                        layout.text += &format!("{fake_image_token}<row_{}_col_{}>{image_token}", row + 1, column + 1);
                    }
                    layout.text += "\n";
                }
                layout.text += "\n";
            }
        }
        layout.tiles.push(tile(None));
        layout.text += &format!("{fake_image_token}{global_image_token}{image_token}{fake_image_token}");
        Ok(layout)
    }
}

impl Idefics3 {
    fn scaled(&self, picture: Size) -> Size {
        let longest = self.size.longest_edge.get().into();
        let scaled = with_longest_side(picture, longest, |shortest| shortest.next_multiple_of(2));
        if scaled.width.max(scaled.height) > MAX_SIDE {
            with_longest_side(scaled, MAX_SIDE, |shortest| shortest)
        } else {
            scaled
        }
    }
}

/// A size of about the same shape. Its other side is rounded down, then given to `round`, and is never 0.
fn with_longest_side(size: Size, longest: u32, round: impl Fn(u32) -> u32) -> Size {
    let [width, height] = size.as_floats();
    let aspect_ratio = width / height;
    let other_side = |exact: f64| round(exact as u32).max(1);
    if width >= height {
        Size { width: longest, height: other_side(f64::from(longest) / aspect_ratio) }
    } else {
        Size { width: other_side(f64::from(longest) * aspect_ratio), height: longest }
    }
}
