//! Times linear layers and experts, in each format that has a kernel of its own.

use std::time::Duration;

use fastrand::Rng;

use super::{NO_HEADS, compare};
use crate::check::{self, outputs_by_height};
use crate::cuda::driver::{Array, Cublas};
use crate::cuda::gemm::Weights;
use crate::cuda::matrix::{Matrix, Shape};
use crate::cuda::{Buffer, Cuda};
use crate::quantize::Quantizer;
use crate::{
    Device, DeviceError, Dtype, EncodedSource, Expert, Format, Gate, MatrixPart, MatrixSource, Quantization, Reference,
    Routing, Storage,
};

/// How long one GEMM takes.
#[derive(Clone, Copy, Debug)]
pub struct GemmTime {
    /// The time with Hilt's kernels, including the bias and the gate.
    pub hilt: Duration,
    /// The time with cuBLAS, which applies no bias or gate. It is set if cuBLAS can be loaded and the weights are bf16.
    pub cublas: Option<Duration>,
}

/// A format of weights to be timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TimedWeights {
    /// bf16 weights after this `--quantization`.
    Rounded(Quantization),
    /// gpt-oss's experts.
    Mxfp4,
    /// The encoding that has this name in [`check::encodings`].
    Named(&'static str),
}

impl TimedWeights {
    /// Plain bf16.
    pub const BF16: Self = Self::Rounded(Quantization::None);

    /// Loads a layer of these inputs, rows and gate, with random weights.
    pub fn load_random<D: Device>(self, device: &mut D, sizes: Sizes) -> Result<D::Matrix, DeviceError> {
        RandomLayer::new(self, sizes).load(device, 1)
    }

    /// How its rows are handed over.
    pub fn storage(self) -> Storage {
        match self {
            Self::Rounded(quantization) => Storage::Plain(Format::Float(Dtype::Bf16)).quantized(quantization),
            Self::Mxfp4 => Storage::Plain(Format::Mxfp4),
            Self::Named(name) => {
                let found = check::encodings().into_iter().find(|(known, _)| *known == name);
                Storage::Encoded(found.expect("an encoding has that name").1)
            }
        }
    }
}

/// A layer's inputs, its rows, and its gate.
type Sizes = (usize, usize, Option<Gate>);

/// A layer of any size on the host, whose rows repeat a few random ones.
struct RandomLayer {
    sizes: Sizes,
    storage: Storage,
    rows: Vec<u8>,
}

impl RandomLayer {
    /// A prime, so that bands differ.
    const DIFFERENT_ROWS: usize = 251;

    fn new(weights: TimedWeights, sizes @ (inputs, ..): Sizes) -> Self {
        let rng = &mut Rng::with_seed(2);
        let storage = weights.storage();
        let rows = match (weights, storage) {
            (TimedWeights::Named(_), Storage::Encoded(encoding)) => {
                check::random_rows(rng, &encoding, Self::DIFFERENT_ROWS, inputs, 2.0 / (inputs as f32).sqrt())
            }
            (TimedWeights::Rounded(quantization), _) => {
                let bf16 = Format::Float(Dtype::Bf16);
                let rows = check::random_weights(rng, bf16, Self::DIFFERENT_ROWS, inputs);
                let quantizer = Quantizer::of(Storage::Plain(bf16), quantization);
                quantizer.map(|quantizer| quantizer.encode(&rows, inputs)).unwrap_or(rows)
            }
            _ => check::random_weights(rng, Format::Mxfp4, Self::DIFFERENT_ROWS, inputs),
        };
        Self { sizes, storage, rows }
    }

    fn outputs(&self) -> usize {
        let (_, rows, gate) = self.sizes;
        if gate.is_some() { rows / 2 } else { rows }
    }

    /// Loads the layer that has every `step`th of its outputs.
    fn load<D: Device>(&self, device: &mut D, step: usize) -> Result<D::Matrix, DeviceError> {
        let (inputs, _, gate) = self.sizes;
        let kept = self.outputs().div_ceil(step);
        let row_bytes = self.storage.row_bytes(inputs);
        let read = |first: usize, out: &mut [u8]| {
            for (row, out) in (first..).zip(out.chunks_mut(row_bytes)) {
                let original = row / kept * self.outputs() + row % kept * step;
                out.copy_from_slice(&self.rows[original % Self::DIFFERENT_ROWS * row_bytes..][..row_bytes]);
            }
            Ok(())
        };
        let rows = if gate.is_some() { 2 * kept } else { kept };
        let quantization = Quantization::None;
        if let Storage::Plain(format) = self.storage {
            return device.load_matrix(&MatrixSource {
                format,
                rows,
                inputs,
                read: &read,
                bias: None,
                gate,
                quantization,
            });
        }
        let part = MatrixPart { storage: self.storage, rows, read: &read, column_order: None };
        device.load_encoded_matrix(&EncodedSource { parts: &[part], inputs, bias: None, gate, quantization })
    }

    /// Every `step`th output for one row of inputs, by the reference.
    fn expected(&self, gpu: &Cuda, x: &[f32], step: usize) -> Result<Vec<f32>, DeviceError> {
        let reference = &mut Reference::rounding_like(gpu);
        let matrix = self.load(reference, step)?;
        outputs_by_height(reference, &matrix, [self.outputs().div_ceil(step), x.len()], false, x, &[1])
    }
}

/// The rows that a timed GEMM reads.
pub(super) struct Inputs {
    pub(super) x: Buffer,
    /// If set, they come from a norm of these rows, with these weights.
    norm: Option<(Buffer, Array<f32>)>,
}

impl Cuda {
    /// [`time_linear`](Self::time_linear) in bf16.
    pub fn time_gemm(
        &mut self,
        sizes: Sizes,
        counts: &[usize],
        spread: usize,
        span: Duration,
    ) -> Result<Vec<GemmTime>, DeviceError> {
        self.time_linear(TimedWeights::BF16, sizes, counts, spread, span)
    }

    /// Times a linear layer of these inputs, rows and gate, for each count of rows. It cycles through copies of the
    /// layer, `spread` bytes in all, so that the L2 cache does not hold the weights.
    pub fn time_linear(
        &mut self,
        weights: TimedWeights,
        sizes @ (inputs, matrix_rows, _): Sizes,
        counts: &[usize],
        spread: usize,
        span: Duration,
    ) -> Result<Vec<GemmTime>, DeviceError> {
        const SAMPLES: usize = 64;
        let layer = RandomLayer::new(weights, sizes);
        let matrix = layer.load(self, 1)?;
        let matrices = self.copies_of(&matrix, spread)?;
        let most = counts.iter().copied().max().unwrap_or(1);
        self.begin_timed_step(NO_HEADS, most, &[most])?;
        let given = self.random_inputs(most, matrix.shape)?;
        let x = &given.x;
        let out = Buffer::new(&self.gpu, most, layer.outputs())?;
        let their_out = self.gpu.alloc(most * matrix_rows)?;

        let cublas = Cublas::open(&self.gpu).filter(|_| weights == TimedWeights::BF16);
        let time = |&rows: &usize| {
            let mut own = |cuda: &mut Self, turn: usize| cuda.multiply_turn(&given, rows, &matrices, turn, &out);
            own(self, 0)?;
            let step = (layer.outputs() / SAMPLES) | 1;
            for row in [0, rows - 1] {
                let got = Vec::from_iter(self.read_row(&out, row)?.into_iter().step_by(step));
                let x = self.read_row(x, row)?;
                let what = format!("row {row} of a GEMM of {rows} by {inputs} by {matrix_rows} in {weights:?}");
                compare(&what, &got, &layer.expected(self, &x, step)?)?;
            }
            let Some(cublas) = &cublas else {
                return self.race([&mut own], span).map(|[hilt]| GemmTime { hilt, cublas: None });
            };
            // cuBLAS reads the same random numbers, as a row-major matrix.
            let mut theirs = |_: &mut Self, turn: usize| {
                let weights = matrices[turn % matrices.len()].data.ptr.cast();
                cublas.gemm([x.data.ptr, weights, their_out.ptr], [rows, matrix_rows, inputs])
            };
            self.race([&mut own, &mut theirs], span).map(|[hilt, cublas]| GemmTime { hilt, cublas: Some(cublas) })
        };
        counts.iter().map(time).collect()
    }

    /// A layer of `count` gated experts with its routing, for each count of rows. Rows choose their experts evenly.
    pub fn time_experts(
        &mut self,
        weights: TimedWeights,
        [hidden, intermediate, count, top_k]: [usize; 4],
        counts: &[usize],
        span: Duration,
    ) -> Result<Vec<Duration>, DeviceError> {
        let gate_up = RandomLayer::new(weights, (hidden, 2 * intermediate, Some(Gate::SwiGlu)));
        let down = RandomLayer::new(weights, (intermediate, hidden, None));
        // All the experts are copies of one, so a row gets the same result whichever it chooses.
        let first = Expert { gate_up: gate_up.load(self, 1)?, down: down.load(self, 1)? };
        let experts = (0..count).map(|_| self.copy_of_expert(&first)).collect::<Result<_, _>>()?;
        let experts = self.group_experts(experts, Routing { top_k, normalize: true })?;

        let most = counts.iter().copied().max().unwrap_or(1);
        let x = self.random_buffer(most, hidden)?;
        let scores = self.random_buffer(most, count)?;
        let first_row = self.read_row(&x, 0)?;
        let expected = down.expected(self, &gate_up.expected(self, &first_row, 1)?, 1)?;
        let time = |&rows: &usize| {
            self.begin_timed_step(NO_HEADS, rows, &[rows])?;
            let out = Buffer::new(&self.gpu, rows, hidden)?;
            self.mix(&x, &scores, &experts, &out);
            compare(&format!("experts with {rows} rows"), &self.read_row(&out, 0)?, &expected)?;
            let mut mix = |cuda: &mut Self, _| {
                cuda.mix(&x, &scores, &experts, &out);
                Ok(())
            };
            self.race([&mut mix], span).map(|[time]| time)
        };
        counts.iter().map(time).collect()
    }

    /// Random inputs for a timed GEMM. An FP8 layer with more outputs than inputs gets them through a norm, as it would
    /// in a model. A norm gives each FP8 row one scale, which makes the GEMM faster than a scale for each group does.
    pub(super) fn random_inputs(&mut self, rows: usize, shape: Shape) -> Result<Inputs, DeviceError> {
        let mut norm = None;
        if shape.is_fp8() && shape.outputs > shape.inputs {
            norm = Some((self.random_buffer(rows, shape.inputs)?, self.load_vector(&vec![1.0; shape.inputs])?));
        }
        Ok(Inputs { x: self.random_buffer(rows, shape.inputs)?, norm })
    }

    /// Enough copies of `matrix` to take `spread` bytes.
    pub(super) fn copies_of(&self, matrix: &Matrix, spread: usize) -> Result<Vec<Matrix>, DeviceError> {
        const MOST_COPIES: usize = 64;
        (0..spread.div_ceil(matrix.data.len()).min(MOST_COPIES)).map(|_| matrix.duplicate(&self.gpu)).collect()
    }

    pub(super) fn copy_of_expert(&self, expert: &Expert<Matrix>) -> Result<Expert<Matrix>, DeviceError> {
        Ok(Expert { gate_up: expert.gate_up.duplicate(&self.gpu)?, down: expert.down.duplicate(&self.gpu)? })
    }

    /// Queues one turn of a GEMM. Only turn 0 rounds its inputs to FP8, since in a model the kernel before it does that.
    pub(super) fn multiply_turn(
        &mut self,
        inputs: &Inputs,
        rows: usize,
        matrices: &[Matrix],
        turn: usize,
        out: &Buffer,
    ) -> Result<(), DeviceError> {
        let matrix = &matrices[turn % matrices.len()];
        self.step.fp8_turn = 0;
        if let Some((before_norm, weight)) = &inputs.norm {
            self.norm_rows(before_norm, weight, 0.0, &inputs.x);
        }
        self.gemm((inputs.x.data.ptr, rows), Weights::Dense(matrix), 0, out.data.ptr.cast());
        if matrix.shape.is_fp8() && turn > 0 {
            let launches = self.queue().launches();
            launches.remove(launches.len() - 2);
        }
        Ok(())
    }
}
