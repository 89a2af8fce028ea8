//! The parts of a vision encoder's spec. Each names the modules that it is stored in.

use std::num::NonZeroU16;

use hilt_kernels::BidirectionalAttention;
use serde::Deserialize;

/// Turns a patch's pixels into its hidden state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct EmbeddingSpec {
    pub(crate) module: &'static str,
    pub(crate) kind: EmbeddingKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum EmbeddingKind {
    /// A convolution whose stride is its size. With `frames` it is over video, and an image is that many equal frames.
    Convolution { frames: Option<usize> },
    /// A linear layer with no bias, over `[row][column][channel]`. An input `x` becomes `2x - 1` first.
    Centered,
    /// A linear layer over the same order, with layer norms before it, after it, and after the position has been added.
    Normed,
}

/// A table of what is added to a patch for its place in the image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PositionsSpec {
    pub(crate) tensor: &'static str,
    pub(crate) kind: PositionsKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PositionsKind {
    /// An entry for each patch of a square, which is the only size of image that the encoder takes.
    Grid { side: usize },
    /// Like `Grid`, but stretched over an image of any size by bilinear interpolation with aligned corners.
    InterpolatedGrid { side: usize },
    /// An entry for each column and one for each row, which are added. They are stored as `[axis][index]` or as `[index][axis]`.
    ByAxis { len: usize, is_axis_outermost: bool },
}

/// The transformer's blocks, which are all alike.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct BlocksSpec {
    /// The name of the module list that holds the blocks.
    pub(crate) module: &'static str,
    pub(crate) count: usize,
    pub(crate) attention: BidirectionalAttention,
    pub(crate) intermediate: usize,
    pub(crate) rope: Option<AxialRope>,
    pub(crate) kind: BlockKind,
}

impl BlocksSpec {
    pub(super) fn check(&self) -> Result<(), String> {
        const MAX_DIM: usize = BidirectionalAttention::MAX_DIM;
        match self.attention.dim {
            dim @ 8..=MAX_DIM if dim.is_multiple_of(8) => Ok(()),
            dim => Err(format!(
                "in vision_config, heads of {dim} are not supported; supported: multiples of 8 up to {MAX_DIM}"
            )),
        }
    }
}

/// A rope in which half of each head turns with a patch's row, and half with its column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AxialRope {
    pub(crate) theta: f32,
    pub(crate) is_column_first: bool,
}

/// The `rope_parameters` of a `vision_config`.
#[derive(Deserialize)]
pub(super) struct RopeKeys {
    pub(super) rope_theta: Option<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BlockKind {
    /// The original vision transformer's: layer norms before each branch, biases, and an MLP with no gate.
    Vit { names: &'static VitNames, activation: Gelu },
    /// RMS norms on both sides of each branch and on each head, and a gated MLP. Each linear layer may clip its input and its output.
    Gemma4 { is_clipped: bool },
}

/// The modules of a [`BlockKind::Vit`].
#[derive(Debug, PartialEq)]
pub(crate) struct VitNames {
    pub(crate) attention_norm: &'static str,
    /// One fused module, or three.
    pub(crate) qkv: &'static [&'static str],
    pub(crate) attention_output: &'static str,
    pub(crate) mlp_norm: &'static str,
    pub(crate) mlp_input: &'static str,
    pub(crate) mlp_output: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub(crate) enum Gelu {
    #[serde(rename = "gelu")]
    Exact,
    #[serde(rename = "gelu_pytorch_tanh", alias = "gelu_new")]
    Tanh,
}

/// Turns each square of patches into one of the decoder's embeddings.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ProjectorSpec {
    /// The patches side by side go through a linear layer with no bias. This is also called a pixel shuffle.
    Linear { module: &'static str },
    /// The concatenated patches go through an MLP, preceded by a layer norm if `has_norm` is set.
    Mlp { module: String, has_norm: bool },
    /// The mean of the patches goes through an RMS norm and a matrix, as in Gemma 3.
    Gemma3 { module: &'static str },
    /// Gemma 4's variant of `Gemma3`. The mean is multiplied by `scale`, and then standardized with the statistics in
    /// the named module, if there is one.
    Gemma4 { module: &'static str, scale: f32, statistics: Option<&'static str> },
}

/// A size from a `vision_config`. Those have 16 bits, so that no product of a few of them overflows.
pub(super) fn size(key: NonZeroU16) -> usize {
    key.get().into()
}

/// Attention in which `heads` share a width of `hidden`.
pub(super) fn attention_over(hidden: usize, heads: NonZeroU16) -> Result<BidirectionalAttention, String> {
    let heads = size(heads);
    if !hidden.is_multiple_of(heads) {
        return Err(format!("in vision_config, hidden_size ({hidden}) does not divide into {heads} heads"));
    }
    Ok(BidirectionalAttention { heads, dim: hidden / heads, radius: None })
}
