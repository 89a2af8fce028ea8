//! Compares a device with the [`crate::Reference`].
//!
//! Servers run [`quick`] at start-up, since some kernels meet their hardware first at a user's site. `hilt check`
//! runs [`survey`], and tests run a [`Trial`] over many shapes.

mod adapters;
mod attention;
mod collectives;
mod draws;
mod encoded;
mod encoder;
mod encodings;
mod fp8_inputs;
mod latent;
mod optional;
mod plumbing;
mod quantized;
mod recurrent;
mod trial;
mod vision;
#[cfg(feature = "cuda")]
mod wide_layer;

use fastrand::Rng;

pub use self::adapters::{adapters, mixed_adapters};
pub use self::attention::{fp8_kv, integer_kv};
pub use self::collectives::collectives;
pub use self::draws::draws;
pub use self::encoded::encoded;
pub use self::encoder::{encoder, encoders};
#[doc(hidden)]
pub use self::encodings::{encodings, random_rows};
pub use self::fp8_inputs::fp8_inputs;
pub use self::latent::{LatentShape, latent};
pub use self::optional::optional;
pub use self::plumbing::plumbing;
#[cfg(feature = "cuda")]
pub(crate) use self::quantized::outputs_by_height;
pub use self::quantized::quantized;
pub use self::recurrent::recurrent;
pub use self::trial::{Trace, Trial};
pub use self::vision::vision;
#[cfg(feature = "cuda")]
pub(crate) use self::wide_layer::WideLayer;
use crate::weights::MXFP4_BLOCK_BYTES;
use crate::{
    Device, DeviceError, Dtype, Format, Heads, KvIntegers, MatrixSource, Operation, Picked, Quantization,
    RecurrentHeads, Routing,
};

/// One width that is a multiple of the vector load size, and one that is not.
const OPTIONAL_WIDTHS: [usize; 2] = [40, 18];

/// A device failed a check.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckError {
    /// It gave other numbers than the reference.
    #[error("{0}")]
    Mismatch(String),
    /// It could not run.
    #[error(transparent)]
    Device(#[from] DeviceError),
}

/// How far one operation was from the reference.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    /// The operation.
    pub name: String,
    /// Its error, which is infinite where there was NaN.
    pub error: f32,
    /// The error that rounding can explain.
    pub tolerance: f32,
}

impl Finding {
    /// Fails if the error is too large.
    pub fn check(&self) -> Result<(), CheckError> {
        let Self { name, error, tolerance } = self;
        if error <= tolerance {
            Ok(())
        } else {
            Err(CheckError::Mismatch(format!("{name} is off by {error}, above {tolerance}")))
        }
    }
}

/// The start-up check: all the arithmetic, in a prefill and in a decoding step, in a few milliseconds.
pub fn quick<D: Device>(device: &mut D, kv: Dtype) -> Result<(), CheckError> {
    let small = Trial::small(kv);
    let routing = Routing { top_k: 2, normalize: true };
    let like_gpt_oss = Trial { window: Some(5), sinks: true, experts: (routing, Format::Mxfp4), ..small.clone() };
    let others = [Dtype::F16, Dtype::F32].map(|weights| Trial {
        weights,
        experts: (routing, Format::Float(weights)),
        ..small.clone()
    });
    [like_gpt_oss].iter().chain(&others).try_for_each(|trial| trial.check(device))
}

/// The start-up check for a device that chooses its kernels by shape. It exercises every kernel, in under a second.
pub fn every_kernel<D: Device>(device: &mut D, kv: Dtype) -> Result<(), CheckError> {
    quick(device, kv)?;
    plumbing(device, kv)?;
    large_trials(kv).iter().try_for_each(|trial| trial.check(device))?;
    wide_trials(device, kv).iter().try_for_each(|trial| trial.check(device))?;
    for width in OPTIONAL_WIDTHS {
        optional(device, kv, width)?.iter().try_for_each(Finding::check)?;
        vision(device, kv, width)?.iter().try_for_each(Finding::check)?;
    }
    mixed_adapters(device)?.iter().try_for_each(Finding::check)?;
    mixers(device, kv)?.iter().try_for_each(Finding::check)?;
    encoders(device)?.iter().try_for_each(Finding::check)?;
    encoded(device, [9, 72], &[2, 70])?.iter().try_for_each(Finding::check)?;
    for dim in head_widths(device) {
        fp8_kv(device, kv, dim, 64)?.iter().try_for_each(Finding::check)?;
    }
    fp8_inputs(device, kv, 64, &[70, 1])?.iter().try_for_each(Finding::check)?;
    draws(device, 1, 300)?.iter().try_for_each(Finding::check)
}

/// The largest error of each operation, over many more shapes.
pub fn survey<D: Device>(device: &mut D, kv: Dtype) -> Result<Vec<Finding>, DeviceError> {
    let small = Trial::small(kv);
    let mut trials: Vec<_> = (0..4).map(|seed| Trial::random(seed, kv)).collect();
    trials.extend(large_trials(kv));
    trials.extend(wide_trials(device, kv));
    // Every row goes to every expert, so these trials exercise each tile width.
    trials.extend([Format::Mxfp4, Format::Float(Dtype::Bf16)].map(|format| Trial {
        experts: (Routing { top_k: 3, normalize: true }, format),
        window: Some(8),
        steps: [7, 13, 30, 50, 90, 120, 180, 280].map(|rows| vec![rows]).into(),
        ..small.clone()
    }));
    // Work that is split many ways, over inputs and over positions.
    let heads = Heads { query: 1, kv: 1, dim: 16 };
    let steps = vec![vec![2100], vec![1], vec![1]];
    trials.extend([
        Trial { intermediate: 4160, ..small.clone() },
        Trial { hidden: 8, intermediate: 8, vocab: 9, heads, steps, ..small },
    ]);
    let mut findings = Vec::new();
    for trial in trials {
        findings.extend(trial.measure(device)?);
    }
    for width in OPTIONAL_WIDTHS {
        findings.extend(optional(device, kv, width)?);
        findings.extend(vision(device, kv, width)?);
    }
    findings.extend(mixed_adapters(device)?);
    findings.extend(adapters(device, [600, 300], &[(40, Some(0)), (1, Some(1)), (17, None)])?);
    findings.extend(mixers(device, kv)?);
    findings.extend(encoders(device)?);
    // These are the shapes of Qwen3.5's heads and of DeepSeek's latent.
    let heads = RecurrentHeads { key: 1, value: 2, key_dim: 128, value_dim: 128, is_tiled: false };
    findings.extend(recurrent(device, kv, heads, 70)?);
    findings.extend(latent(device, kv, LatentShape { heads: 5, latent: 512, rope: 64, prompt: 70 })?);
    findings.extend(draws(device, 2, 9000)?);
    findings.extend(encoded(device, [70, 544], &[1, 2, 3, 4, 5, 35])?);
    for dim in head_widths(device) {
        findings.extend(fp8_kv(device, kv, dim, 448)?);
        findings.extend(fp8_inputs(device, kv, dim, &[140, 1, 20])?);
    }
    if device.rounding().multiplies_in_fp8 {
        findings.extend(quantized(device, 70, 544)?);
        findings.extend(encoded(device, [9, 300], &[12, 60, 90, 120, 180, 280])?);
    }
    for integers in [KvIntegers::Int16, KvIntegers::Int8] {
        findings.extend(integer_kv(device, integers)?);
    }
    Ok(merge(findings))
}

/// One head width for each attention kernel that a device is likely to have.
fn head_widths<D: Device>(device: &D) -> Vec<usize> {
    if device.supports(Operation::WideHeads) { vec![64, 128, 256, 512] } else { vec![64, 128] }
}

/// Recurrent layers and latent attention, at small and ragged shapes.
pub fn mixers<D: Device>(device: &mut D, kv: Dtype) -> Result<Vec<Finding>, DeviceError> {
    let heads = RecurrentHeads { key: 2, value: 4, key_dim: 9, value_dim: 34, is_tiled: true };
    let mut findings = recurrent(device, kv, heads, 6)?;
    findings.extend(latent(device, kv, LatentShape { heads: 3, latent: 40, rope: 6, prompt: 35 })?);
    Ok(findings)
}

/// Prompts for the large tiles, then rows wide enough and contexts long enough to be split.
fn large_trials(kv: Dtype) -> [Trial; 2] {
    [(64, Format::Mxfp4), (128, Format::Float(Dtype::Bf16))].map(|(dim, format)| {
        let small = Trial::small(kv);
        let steps = vec![vec![260, 3], vec![1, 2]];
        let heads = Heads { query: 3, kv: 1, dim };
        let experts = (small.experts.0, format);
        Trial { intermediate: 544, heads, experts, sinks: true, steps, ..small }
    })
}

/// Heads that are wider than most, in a prefill and then in a context long enough to be split.
fn wide_trials<D: Device>(device: &D, kv: Dtype) -> Vec<Trial> {
    if !device.supports(Operation::WideHeads) {
        return Vec::new();
    }
    let trial = |dim| Trial {
        hidden: 16,
        intermediate: 16,
        heads: Heads { query: 2, kv: 1, dim },
        steps: vec![vec![66], vec![1]],
        ..Trial::small(kv)
    };
    vec![trial(256), trial(512)]
}

/// The results of the oldest step. Their number is checked, since comparing too few with the reference's would miss
/// faults.
fn results<D: Device>(device: &mut D, picks: usize) -> Result<Vec<Option<Picked>>, DeviceError> {
    let results = device.wait()?;
    match results.len() == picks {
        true => Ok(results),
        false => Err(DeviceError::Fault(format!("it gave {} results for {picks} picks", results.len()))),
    }
}

/// A matrix of these rows.
fn exact_matrix<D: Device>(device: &mut D, values: &[f32], inputs: usize) -> Result<D::Matrix, DeviceError> {
    let read = |first: usize, out: &mut [u8]| {
        out.copy_from_slice(&Dtype::F32.encode(&values[first * inputs..][..out.len() / size_of::<f32>()]));
        Ok(())
    };
    let format = Format::Float(Dtype::F32);
    let rows = values.len() / inputs;
    device.load_matrix(&MatrixSource {
        format,
        rows,
        inputs,
        read: &read,
        bias: None,
        gate: None,
        quantization: Quantization::None,
    })
}

/// Rows of weights whose sums with inputs near 1 are near 1.
pub(crate) fn random_weights(rng: &mut Rng, format: Format, rows: usize, inputs: usize) -> Vec<u8> {
    match format {
        Format::Float(dtype) => dtype.encode(&random(rng, rows * inputs, 2.0 / (inputs as f32).sqrt())),
        Format::Mxfp4 => random_mxfp4(rng, rows * format.row_bytes(inputs)),
    }
}

/// Values between `-limit` and `limit`.
fn random(rng: &mut Rng, len: usize, limit: f32) -> Vec<f32> {
    (0..len).map(|_| (2.0 * rng.f32() - 1.0) * limit).collect()
}

/// Blocks with any codes, and scales that keep sums near 1.
fn random_mxfp4(rng: &mut Rng, bytes: usize) -> Vec<u8> {
    (0..bytes).map(|at| if at % MXFP4_BLOCK_BYTES == 0 { rng.u8(120..124) } else { rng.u8(..) }).collect()
}

/// The worst finding of each name, in the order that names first come.
fn merge(findings: impl IntoIterator<Item = Finding>) -> Vec<Finding> {
    let mut worst: Vec<Finding> = Vec::new();
    for finding in findings {
        match worst.iter_mut().find(|known| known.name == finding.name) {
            Some(known) => known.error = known.error.max(finding.error),
            None => worst.push(finding),
        }
    }
    worst
}

/// The largest difference: absolute for small values, and relative for large ones.
pub(crate) fn deviation(got: &[f32], expected: &[f32]) -> f32 {
    let errors = got.iter().zip(expected).map(|(got, expected)| (got - expected).abs() / (1.0 + expected.abs()));
    let start = if got.len() == expected.len() { 0.0 } else { f32::INFINITY };
    errors.fold(start, |worst, error| if error.is_nan() { f32::INFINITY } else { worst.max(error) })
}
