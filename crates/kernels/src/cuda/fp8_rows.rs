//! The inputs of GEMMs in FP8.
//!
//! Operations pass bf16 to each other, and do not know what comes next. But a step's launches are only recorded until
//! it is submitted. So an FP8 GEMM patches the previous launch, making that kernel round the GEMM's inputs to FP8 as it
//! writes them.

use half::bf16;

use super::driver::{Array, Gpu, Launch, Ptr};
use super::rows::by_eights;
use super::{Cuda, FP8_GROUP, Fp8Rows, Quantize};
use crate::{DeviceError, fp8};

const _: () = assert!(FP8_GROUP as usize == fp8::GROUP);

/// Room for activations in FP8.
pub(super) struct Fp8Buffer {
    codes: Array<u8>,
    scales: Array<f32>,
    rows: usize,
    stride: usize,
}

impl Fp8Buffer {
    pub(super) fn new(gpu: &Gpu, rows: usize, stride: usize) -> Result<Self, DeviceError> {
        let scales = gpu.alloc(stride.div_ceil(fp8::GROUP) * rows)?;
        Ok(Self { codes: gpu.alloc(rows * stride)?, scales, rows, stride })
    }

    /// As rows of this padded width, with a scale for each group of columns.
    pub(super) fn view(&self, stride: usize) -> Fp8Rows {
        assert!(stride <= self.stride);
        Fp8Rows {
            codes: self.codes.ptr,
            scales: self.scales.ptr,
            stride: stride as u32,
            scales_stride: self.rows as u32,
        }
    }
}

/// The FP8 buffers of dense layers. They alternate, since a gated layer reads one while it writes the other.
#[derive(Default)]
pub(super) struct Fp8Scratch {
    /// The most padded inputs of any matrix in FP8.
    widest: usize,
    buffers: Vec<Fp8Buffer>,
}

impl Cuda {
    /// Makes room for the inputs of a matrix of this padded width too, in steps within the current limits.
    pub(super) fn fit_fp8_scratch(&mut self, width: usize) -> Result<(), DeviceError> {
        let widest = self.fp8_scratch.widest.max(width);
        self.fp8_scratch.widest = widest;
        let rows = self.reserved.as_ref().map_or(0, |reserved| reserved.limits.rows);
        let fits =
            self.fp8_scratch.buffers.first().is_some_and(|buffer| buffer.rows >= rows && buffer.stride >= widest);
        if !fits && rows * widest > 0 {
            self.flush()?;
            self.fp8_scratch.buffers =
                (0..2).map(|_| Fp8Buffer::new(&self.gpu, rows, widest)).collect::<Result<_, _>>()?;
        }
        Ok(())
    }

    /// A buffer that the last kernel is not reading.
    pub(super) fn next_fp8_scratch(&mut self, stride: usize) -> Fp8Rows {
        self.step.fp8_turn ^= 1;
        self.fp8_scratch.buffers[self.step.fp8_turn].view(stride)
    }

    /// Arranges for the rows of `x` to be rounded into `to`, and returns their resulting layout.
    pub(super) fn round_to_fp8(&mut self, (x, rows): (Ptr<bf16>, usize), mut to: Fp8Rows) -> Fp8Rows {
        let writers = last_writers(self.queue().launches(), x);
        let Some(last) = writers.last().and_then(|launch| launch.output) else {
            return self.round_in_own_kernel((x, rows), to);
        };
        if last.has_row_scales {
            to.scales_stride = 0;
        }
        for launch in writers {
            launch.set(launch.output.expect("it is a writer").quantized_at, to);
        }
        to
    }

    pub(super) fn round_in_own_kernel(&mut self, (x, rows): (Ptr<bf16>, usize), to: Fp8Rows) -> Fp8Rows {
        self.launch("quantize", by_eights(rows, to.stride as usize), Quantize { x, quantized: to });
        to
    }

    /// If the last launch reads only a rounded copy of `x`, then the kernels before it need not write `x`.
    pub(super) fn leave_unwritten(&mut self, x: Ptr<bf16>) {
        let Some((_, earlier)) = self.queue().launches().split_last_mut() else { return };
        for launch in last_writers(earlier, x) {
            let output = launch.output.expect("it is a writer");
            let is_rounded = launch.get::<Fp8Rows>(output.quantized_at).codes != Ptr::NULL;
            if let Some(offset) = output.buffer_at.filter(|_| is_rounded) {
                launch.set(offset, Ptr::<bf16>::NULL);
            }
        }
    }
}

/// The trailing launches that write `x` and can round it to FP8. Attention has up to three.
fn last_writers(launches: &mut [Launch], x: Ptr<bf16>) -> &mut [Launch] {
    let writes_x = |launch: &&Launch| launch.output.is_some_and(|output| output.buffer == x);
    let first = launches.len() - launches.iter().rev().take_while(writes_x).count();
    &mut launches[first..]
}
