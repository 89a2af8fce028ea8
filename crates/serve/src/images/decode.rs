//! From the bytes of a file to an upright picture in RGB.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbImage};

use super::layout::Size;

/// The limit on width and height. Resizing handles one dimension at a time, so a very long side would take more memory
/// than the pixel count suggests.
const MAX_SIDE: u32 = 32_768;
/// The largest pixel format: RGBA with 16 bits per channel.
const MAX_BYTES_PER_PIXEL: usize = 8;
/// A PNG's metadata is decompressed when its header is read. This ratio keeps a small file from causing a lot of work.
const METADATA_BYTES_PER_FILE_BYTE: usize = 4;
/// Extra memory for a decoder's own buffers.
const SPARE_BYTES: usize = 2 << 20;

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

/// Decodes an image. For an animation, this returns the first frame.
pub(super) fn decode(file: &[u8], max_pixels: usize) -> Result<RgbImage, DecodeError> {
    let mut decoder = open(file, max_pixels)?;
    if is_truncated_jpeg(file) {
        return Err(DecodeError::Invalid("the image is damaged (the JPEG file is cut short)".into()));
    }
    let orientation = decoder.orientation()?;
    let mut picture = DynamicImage::from(on_white(DynamicImage::from_decoder(decoder)?));
    picture.apply_orientation(orientation);
    Ok(picture.into_rgb8())
}

/// Opens a decoder. The format is detected from the file's first bytes, since clients often declare the wrong one.
fn open(file: &[u8], max_pixels: usize) -> Result<impl ImageDecoder, DecodeError> {
    let mut reader = ImageReader::with_format(Cursor::new(file), image::guess_format(file)?);
    reader.limits(memory_limit(file.len() * METADATA_BYTES_PER_FILE_BYTE));
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    let size = Size { width, height };
    if size.pixels() > max_pixels {
        return Err(DecodeError::TooManyPixels(size));
    }
    if size.pixels() == 0 || width.max(height) > MAX_SIDE {
        let cause = format!("the image is {width} by {height} pixels, and each side must be from 1 to {MAX_SIDE}");
        return Err(DecodeError::Invalid(cause));
    }
    // A GIF's frame may claim to be far larger than the picture.
    decoder.set_limits(memory_limit(size.pixels() * MAX_BYTES_PER_PIXEL))?;
    Ok(decoder)
}

fn memory_limit(bytes: usize) -> Limits {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some((bytes + SPARE_BYTES) as u64);
    limits
}

/// Whether a JPEG file lacks the marker that ends it. The decoder would fill the rest of the picture with grey, and report nothing.
fn is_truncated_jpeg(file: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xDA;
    const END_OF_IMAGE: [u8; 2] = [0xFF, 0xD9];
    if image::guess_format(file).ok() != Some(ImageFormat::Jpeg) {
        return false;
    }
    // The segments before the first scan are skipped, since one may hold a thumbnail with an end of its own.
    let mut rest = &file[2..];
    while let [0xFF, marker, high, low, ..] = *rest
        && marker != START_OF_SCAN
    {
        let is_padding = marker == 0xFF;
        let length = if is_padding { 1 } else { 2 + usize::from(u16::from_be_bytes([high, low])) };
        rest = rest.get(length..).unwrap_or_default();
    }
    !rest.windows(2).any(|pair| pair == END_OF_IMAGE)
}

/// Composites an image onto white. Transparent pixels are often black underneath, which would hide black text or lines.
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
