//! The images of a request, as a vision encoder takes them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

/// An image in a prompt. A model that cuts its pictures into tiles has one for each tile.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Image {
    /// The positions of its placeholder tokens. The encoder's outputs take the place of their embeddings.
    pub tokens: Range<usize>,
    /// What the encoder sees.
    pub pixels: Arc<Pixels>,
}

impl Image {
    /// An image whose placeholder tokens are at the positions `tokens` of the prompt.
    pub fn new(tokens: Range<usize>, pixels: Arc<Pixels>) -> Self {
        Self { tokens, pixels }
    }
}

/// Turns a channel's byte into the encoder's input, as `byte * scale + offset`. The channels are red, green and blue.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Normalization {
    pub scale: [f32; 3],
    pub offset: [f32; 3],
}

/// A picture that has been resized for a model.
pub struct Pixels {
    width: usize,
    height: usize,
    rgb: Vec<u8>,
    normalization: Normalization,
    digest: [u8; 32],
}

impl Pixels {
    /// `rgb` is `[height, width, 3]`. This hashes the pixels, which takes a moment. Returns `None` if `rgb` is empty or
    /// has the wrong length.
    pub fn new(width: usize, height: usize, rgb: Vec<u8>, normalization: Normalization) -> Option<Self> {
        let len = width.checked_mul(height)?.checked_mul(3)?;
        if rgb.is_empty() || rgb.len() != len {
            return None;
        }
        let digest = Sha256::new()
            .chain_update((width as u64).to_le_bytes())
            .chain_update(bytemuck::cast_slice(&[normalization.scale, normalization.offset]))
            .chain_update(&rgb)
            .finalize();
        Some(Self { width, height, rgb, normalization, digest: digest.into() })
    }

    /// The pixels in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The rows.
    pub fn height(&self) -> usize {
        self.height
    }

    /// `[height, width, 3]`.
    pub fn rgb(&self) -> &[u8] {
        &self.rgb
    }

    /// What the bytes stand for.
    pub fn normalization(&self) -> Normalization {
        self.normalization
    }

    /// The SHA-256 of all the encoder's input, used as the image's cache key.
    pub fn digest(&self) -> [u8; 32] {
        self.digest
    }
}

impl PartialEq for Pixels {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl fmt::Debug for Pixels {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} by {} pixels", self.width, self.height)
    }
}
