//! Cuts and scales a picture as its layout says.

use std::sync::Arc;

use anyhow::Context;
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{ResizeAlg, ResizeOptions, Resizer};
use hilt_executor::Pixels;
use image::RgbImage;

use super::layout::{Crop, Layout, Size};
use super::processor_config::PixelFormat;

/// The pixels of each of the layout's tiles. `picture` has the size that the layout was made for.
pub(super) fn cut_tiles(
    mut picture: RgbImage,
    layout: &Layout,
    format: PixelFormat,
) -> anyhow::Result<Vec<Arc<Pixels>>> {
    for &size in &layout.resizes {
        picture = resize(&picture, size, format.resampling)?;
    }
    let mut tiles = Vec::new();
    for tile in &layout.tiles {
        let part = tile.crop.map(|crop| cut(&picture, crop)).transpose()?;
        let rgb = resize(part.as_ref().unwrap_or(&picture), tile.size, format.resampling)?.into_raw();
        let pixels = Pixels::new(tile.size.width as usize, tile.size.height as usize, rgb, format.normalization);
        tiles.push(Arc::new(pixels.context("a tile is empty")?));
    }
    Ok(tiles)
}

fn cut(picture: &RgbImage, Crop { left, top, size }: Crop) -> anyhow::Result<RgbImage> {
    let rows = picture.chunks_exact(3 * picture.width() as usize).skip(top as usize).take(size.height as usize);
    let columns = 3 * left as usize..3 * (left + size.width) as usize;
    let parts: Vec<&[u8]> = rows.filter_map(|row| row.get(columns.clone())).collect();
    RgbImage::from_raw(size.width, size.height, parts.concat()).context("a tile lies outside the picture")
}

/// Resizes the width first and rounds to bytes in between, as torchvision and Pillow do. The resizer's own order would
/// give visibly different values at sharp corners.
fn resize(picture: &RgbImage, size: Size, resampling: ResizeAlg) -> anyhow::Result<RgbImage> {
    let with_new_width = resample(picture, Size { width: size.width, height: picture.height() }, resampling)?;
    resample(&with_new_width, size, resampling)
}

fn resample(picture: &RgbImage, size: Size, resampling: ResizeAlg) -> anyhow::Result<RgbImage> {
    let mut resized = RgbImage::new(size.width, size.height);
    let source = TypedImageRef::<U8x3>::from_buffer(picture.width(), picture.height(), picture)?;
    let mut target = TypedImage::<U8x3>::from_buffer(size.width, size.height, &mut resized)?;
    Resizer::new().resize_typed(&source, &mut target, &ResizeOptions::new().resize_alg(resampling))?;
    Ok(resized)
}
