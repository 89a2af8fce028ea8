//! How an image of a given size is resized and tiled. This is known before any pixel is decoded.

/// In pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Size {
    pub(super) width: u32,
    pub(super) height: u32,
}

impl Size {
    pub(super) fn square(side: u32) -> Self {
        Self { width: side, height: side }
    }

    pub(super) fn pixels(self) -> usize {
        self.width as usize * self.height as usize
    }

    /// The width and the height, for the arithmetic that `transformers` does in floats.
    pub(super) fn as_floats(self) -> [f64; 2] {
        [self.width.into(), self.height.into()]
    }
}

/// A part of a picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Crop {
    pub(super) left: u32,
    pub(super) top: u32,
    pub(super) size: Size,
}

/// One input to the vision encoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tile {
    /// The region to crop. `None` means the whole picture.
    pub(super) crop: Option<Crop>,
    /// The size that the region is resized to.
    pub(super) size: Size,
    /// How many placeholder tokens it fills.
    pub(super) tokens: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Layout {
    /// The whole picture is resized to each of these in turn, before the tiles are cut from it.
    pub(super) resizes: Vec<Size>,
    pub(super) tiles: Vec<Tile>,
    /// The text that represents the picture in a prompt. It contains one placeholder token for each tile.
    pub(super) text: String,
}

impl Layout {
    /// The whole picture as one tile.
    pub(super) fn whole(size: Size, tokens: usize, text: String) -> Self {
        Self { resizes: Vec::new(), tiles: vec![Tile { crop: None, size, tokens }], text }
    }

    pub(super) fn placeholder_tokens(&self) -> usize {
        self.tiles.iter().map(|tile| tile.tokens).sum()
    }
}
