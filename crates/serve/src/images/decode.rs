//! From the bytes of a file to an upright picture in RGB.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits, RgbImage};

use super::layout::Size;

/// One side is resized before the other, so a side that is much longer would take more memory than the pixels suggest.
const MAX_SIDE: u32 = 32_768;
/// RGBA with 16 bits in each channel.
const MAX_BYTES_PER_PIXEL: u64 = 8;
/// For a decoder's own buffers and the file's metadata.
const SPARE_BYTES: u64 = 32 << 20;

/// Why a file cannot be used.
pub(super) enum DecodeError {
    TooManyPixels(Size),
    Invalid(String),
}

impl From<ImageError> for DecodeError {
    fn from(error: ImageError) -> Self {
        Self::Invalid(match error {
            ImageError::Unsupported(cause) => format!("the image must be a PNG, JPEG, WebP or GIF file ({cause})"),
            ImageError::Limits(cause) => format!("the image is too large to decode ({cause})"),
            cause => format!("the image is damaged ({cause})"),
        })
    }
}

/// The size of the picture once it is upright. Only the file's header is read.
pub(super) fn read_size(file: &[u8], max_pixels: usize) -> Result<Size, DecodeError> {
    let mut decoder = open(file, max_pixels)?;
    let (width, height) = decoder.dimensions();
    Ok(match decoder.orientation()? {
        Orientation::Rotate90 | Orientation::Rotate270 | Orientation::Rotate90FlipH | Orientation::Rotate270FlipH => {
            Size { width: height, height: width }
        }
        _ => Size { width, height },
    })
}

/// Of an animation, this gives the first frame.
pub(super) fn decode(file: &[u8], max_pixels: usize) -> Result<RgbImage, DecodeError> {
    let mut decoder = open(file, max_pixels)?;
    let orientation = decoder.orientation()?;
    let mut picture = DynamicImage::from(on_white(DynamicImage::from_decoder(decoder)?));
    picture.apply_orientation(orientation);
    Ok(picture.into_rgb8())
}

/// The format is told by the file's first bytes, since clients often name the wrong one.
fn open(file: &[u8], max_pixels: usize) -> Result<impl ImageDecoder, DecodeError> {
    let mut reader = ImageReader::with_format(Cursor::new(file), image::guess_format(file)?);
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(max_pixels as u64 * MAX_BYTES_PER_PIXEL + SPARE_BYTES);
    reader.limits(limits);
    let decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    let size = Size { width, height };
    if size.pixels() > max_pixels {
        return Err(DecodeError::TooManyPixels(size));
    }
    if size.pixels() == 0 || width.max(height) > MAX_SIDE {
        let cause = format!("the image is {width} by {height} pixels, and each side must be from 1 to {MAX_SIDE}");
        return Err(DecodeError::Invalid(cause));
    }
    Ok(decoder)
}

/// Transparent pixels are often black underneath, which would hide black text or lines on them.
fn on_white(picture: DynamicImage) -> RgbImage {
    if !picture.has_alpha() {
        return picture.into_rgb8();
    }
    let picture = picture.into_rgba8();
    let mut opaque = RgbImage::new(picture.width(), picture.height());
    for (target, source) in opaque.as_chunks_mut::<3>().0.iter_mut().zip(picture.as_chunks::<4>().0) {
        let [red, green, blue, alpha] = source.map(u16::from);
        *target = [red, green, blue].map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
    }
    opaque
}
