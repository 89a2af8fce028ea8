//! Checks the kernels at shapes that fill the GPU, to find faults that small shapes cannot expose.
//!
//! A persistent block on Hopper takes a second tile only when there are more tiles than blocks, and reuses a pipeline
//! stage only when it has more steps than stages. Races between blocks show only when many run at once.

use super::gemm::TILE_OUTPUTS;
use super::{Cuda, Target};
use crate::check::{Finding, WideLayer};
use crate::{DeviceError, Dtype, Format, Quantization};

/// Row counts for each matrix: one small enough for the narrow kernels of both architectures, and one too large for
/// them.
const NARROW_ROWS: usize = 13;
const WIDE_ROWS: usize = 70;
const EXPERTS: usize = 3;

impl Cuda {
    /// Compares the GEMMs with the reference at shapes that give every multiprocessor several tiles, and take each
    /// block round its pipeline at least twice.
    pub fn check_at_full_load(&mut self) -> Result<Vec<Finding>, DeviceError> {
        self.full_load_cases().iter().map(|case| case.measure(self)).collect()
    }

    pub(super) fn full_load_cases(&self) -> Vec<WideLayer> {
        let mut cases = Vec::new();
        let bf16 = Format::Float(Dtype::Bf16);
        // Two tiles of this many inputs have over twice as many steps as the format's deepest pipeline has stages.
        let mut formats = vec![(bf16, Quantization::None, 512), (Format::Mxfp4, Quantization::None, 1280)];
        // The FP8 pipeline has warps that the others lack. All packed formats share the pipeline of MXFP4.
        if self.gpu.target == Target::Hopper {
            formats.push((bf16, Quantization::Fp8, 1536));
        }
        for (format, quantization, hidden) in formats {
            for rows in [NARROW_ROWS, WIDE_ROWS] {
                let is_narrow = rows == NARROW_ROWS;
                // Narrow MXFP4 has two blocks on a multiprocessor, and gated FP8 has tiles of twice the outputs.
                let is_doubled = (is_narrow && format == Format::Mxfp4) || quantization == Quantization::Fp8;
                let tiles = self.gpu.multiprocessors * if is_doubled { 2 } else { 1 };
                // Each block gets two whole tiles, and what is left over is shared out. A gate takes two rows an output.
                let intermediate = (2 * tiles + 1) * TILE_OUTPUTS / 2;
                let dense = WideLayer {
                    format,
                    quantization,
                    hidden,
                    intermediate,
                    experts: None,
                    rows,
                    is_decoding: is_narrow,
                };
                cases.push(dense);
                // Experts run the same kernels over a table of tiles, so one format will do. Their tiles are sized for
                // twice the rows that an expert has on average.
                if format == Format::Mxfp4 {
                    let rows = if is_narrow { rows } else { EXPERTS * rows / 2 };
                    let intermediate = intermediate.div_ceil(EXPERTS);
                    cases.push(WideLayer { experts: Some(EXPERTS), intermediate, rows, ..dense });
                }
            }
        }
        cases
    }
}
