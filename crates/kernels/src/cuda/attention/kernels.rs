//! The kernels of attention for each width of head and type of cache, and the sizes of their launches.

use half::bf16;

use crate::Heads;
use crate::cuda::driver::{ATTENTION_SHARED_BYTES, Grid, Target};
use crate::cuda::kv::padded_dim;
use crate::cuda::{DECODE_ROWS, HEAD_SLICE, PAGE, STAGE_ELEMENTS};

/// A kernel's names for bf16 and then for FP8, each for padded heads of 64 to 512 elements.
macro_rules! names {
    ($stem:literal) => {
        [names!($stem, ""), names!($stem, "_fp8")]
    };
    ($stem:literal, $kind:literal) => {
        [
            concat!($stem, $kind, "_64"),
            concat!($stem, $kind, "_128"),
            concat!($stem, $kind, "_256"),
            concat!($stem, $kind, "_512"),
        ]
    };
}

/// One kernel, and the query rows of its tasks.
pub(super) struct Kernel {
    pub(super) name: &'static str,
    pub(super) rows: usize,
    threads: usize,
    shared_bytes: usize,
}

impl Kernel {
    pub(super) fn grid(&self, blocks: usize) -> Grid {
        Grid([blocks, 1, 1], self.threads as u32, self.shared_bytes as u32)
    }
}

/// The attention kernels for one kind of layer.
#[derive(Clone, Copy)]
pub(super) struct Kernels {
    padded_dim: usize,
    is_fp8: bool,
}

impl Kernels {
    pub(super) fn new(heads: Heads, is_fp8: bool) -> Self {
        Self { padded_dim: padded_dim(heads), is_fp8 }
    }

    pub(super) fn decode(self) -> Kernel {
        self.on_mma(names!("attention_decode"), DECODE_ROWS as usize)
    }

    /// A block has room for the registers of eight warps.
    pub(super) fn prefill(self) -> Kernel {
        self.on_mma(names!("attention_prefill"), if self.padded_dim <= 256 { 64 } else { 32 })
    }

    /// `Shape` in `hopper/attention_tiles.cuh` describes it. A multiprocessor has one block.
    pub(super) fn hopper_prefill(self) -> Kernel {
        let rows = if self.padded_dim <= 256 { 128 } else { 64 };
        Kernel {
            name: self.name(names!("wgmma_attention")),
            rows,
            threads: 384,
            shared_bytes: Target::Hopper.shared_bytes(),
        }
    }

    /// `Shape` in `attention/mma.cuh` describes it.
    fn on_mma(self, names: [[&'static str; 4]; 2], rows: usize) -> Kernel {
        let slices = self.padded_dim.div_ceil(HEAD_SLICE as usize);
        let positions = (STAGE_ELEMENTS as usize / self.padded_dim).min(PAGE as usize);
        let head_bytes = self.padded_dim * if self.is_fp8 { 1 } else { size_of::<bf16>() };
        let stage_bytes = 2 * positions * (head_bytes + 16);
        let score_bytes = if slices > 1 { slices * rows * positions * size_of::<f32>() } else { 0 };
        let shared_bytes = 2 * stage_bytes + score_bytes;
        assert!(shared_bytes <= ATTENTION_SHARED_BYTES);
        Kernel { name: self.name(names), rows, threads: 32 * slices * rows / DECODE_ROWS as usize, shared_bytes }
    }

    fn name(self, names: [[&'static str; 4]; 2]) -> &'static str {
        names[usize::from(self.is_fp8)][(self.padded_dim / 64).ilog2() as usize]
    }
}
