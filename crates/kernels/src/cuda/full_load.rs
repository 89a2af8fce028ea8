//! Shapes that fill this card, for the checks that small shapes cannot make.
//!
//! A persistent block of Hopper's takes a second tile only when there are more tiles than blocks, and reuses a stage of
//! its pipeline only when it has more steps than stages. Blocks race each other only when many run at once.

use super::Cuda;
use super::gemm::hopper::{TILE_OUTPUTS, blocks_per_multiprocessor};
use crate::check::{Finding, WideLayer};
use crate::{DeviceError, Dtype, Format};

/// Rows for each matrix: few enough for the narrow kernels of both architectures, and too many for them.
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
        // Two tiles of this many inputs have over twice as many steps as the format's deepest pipeline has stages.
        for (format, hidden) in [(Format::Float(Dtype::Bf16), 512), (Format::Mxfp4, 1024)] {
            for rows in [NARROW_ROWS, WIDE_ROWS] {
                let is_narrow = rows == NARROW_ROWS;
                let blocks = self.gpu.multiprocessors * blocks_per_multiprocessor(is_narrow, format == Format::Mxfp4);
                // Each block gets two whole tiles, and what is left over is shared out. A gate takes two rows an output.
                let intermediate = (2 * blocks + 1) * TILE_OUTPUTS / 2;
                let dense = WideLayer { format, hidden, intermediate, experts: None, rows, is_decoding: is_narrow };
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
