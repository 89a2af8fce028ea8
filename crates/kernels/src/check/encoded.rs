//! The layers of quantized checkpoints: each encoding alone, and several in one layer.

use fastrand::Rng;

use super::encodings::{encodings, random_rows};
use super::quantized::{batch, harsh, outputs_by_height, start_steps, tolerance};
use super::{Finding, deviation, exact_matrix, merge, random, random_weights};
use crate::{
    Device, DeviceError, Dtype, EncodedSource, Expert, Format, Gate, MatrixPart, Operation, Quantization, ReadRows,
    Reference, Routing, Storage,
};

/// Checks layers of this shape, on steps with each of these numbers of rows. There are no findings for a device that
/// does not take encoded weights.
pub fn encoded<D: Device>(
    device: &mut D,
    [outputs, inputs]: [usize; 2],
    heights: &[usize],
) -> Result<Vec<Finding>, DeviceError> {
    if !device.supports(Operation::EncodedWeights) {
        return Ok(Vec::new());
    }
    let rng = &mut Rng::with_seed(10);
    let storages: Vec<_> = encodings().into_iter().map(|(name, encoding)| (name, Storage::Encoded(encoding))).collect();
    let named = |wanted: &str| storages.iter().find(|(name, _)| *name == wanted).expect("it is in the list").1;
    let [q2_k, q4_k, q6_k, nvfp4, awq, fp8] = ["Q2_K", "Q4_K", "Q6_K", "NVFP4", "AWQ", "FP8"].map(named);
    let [fp8_rows, fp8_blocks, gptq] = ["FP8 by row", "FP8 in blocks", "GPTQ"].map(named);
    let plain = Storage::Plain(Format::Float(Dtype::F16));

    let mut layers = Vec::new();
    for (name, storage) in storages {
        layers.push((name, Layer::random(rng, &[(storage, outputs)], inputs, None)));
    }
    let gate = Some(Gate::SwiGlu);
    let mixed = [(nvfp4, outputs), (plain, 3), (q6_k, outputs), (fp8, 1)];
    layers.extend([
        ("mixed encodings", Layer::random(rng, &mixed, inputs, None)),
        ("mixed encodings", Layer::random(rng, &[(q4_k, outputs), (q2_k, outputs)], inputs, gate)),
        ("Q4_K", Layer::random(rng, &[(q4_k, 2 * outputs)], inputs, gate)),
        ("GPTQ", Layer::random(rng, &[(gptq, 5), (gptq, outputs)], inputs, None)),
        ("FP8 in blocks", Layer::random(rng, &[(fp8_rows, outputs), (fp8_blocks, outputs)], inputs, gate)),
        ("columns out of order", Layer::random(rng, &[(awq, 5), (awq, outputs)], inputs, None).shuffled(rng)),
        ("columns out of order", Layer::random(rng, &[(gptq, outputs)], inputs, None).shuffled(rng)),
        ("mixed encodings", Layer::random(rng, &[(q2_k, 1), (awq, 2), (plain, 1)].repeat(3), inputs, None)),
    ]);

    let reference = &mut Reference::rounding_like(device);
    let x = harsh(rng, heights.iter().copied().max().unwrap_or(1), inputs, 1.0);
    let mut findings = Vec::new();
    for (name, layer) in &layers {
        let error = deviation(&layer.run(device, &x, heights)?, &layer.run(reference, &x, heights)?);
        findings.push(Finding { name: (*name).into(), error, tolerance: tolerance::<D>() });
    }

    let experts = [
        Expert {
            gate_up: Layer::random(rng, &[(awq, 2 * outputs)], inputs, gate).shuffled(rng),
            down: Layer::random(rng, &[(q6_k, inputs)], outputs, None),
        },
        Expert {
            gate_up: Layer::random(rng, &[(awq, 2 * outputs)], inputs, gate).shuffled(rng),
            down: Layer::random(rng, &[(fp8, inputs)], outputs, None),
        },
        Expert {
            gate_up: Layer::random(rng, &[(q4_k, outputs), (plain, outputs)], inputs, gate),
            down: Layer::random(rng, &[(fp8, inputs)], outputs, None),
        },
        Expert {
            gate_up: Layer::random(rng, &[(fp8_blocks, 2 * outputs)], inputs, gate),
            down: Layer::random(rng, &[(gptq, inputs)], outputs, None).shuffled(rng),
        },
    ];
    let scores = random(rng, x.len() / inputs * experts.len(), 1.0);
    let error = deviation(&mix(device, &experts, &x, &scores)?, &mix(reference, &experts, &x, &scores)?);
    // The tolerance is loose because the second layer's inputs are rounded, and a difference in the last bit can flip
    // that rounding.
    findings.push(Finding { name: "experts of mixed encodings".into(), error, tolerance: 2e-2 });
    Ok(merge(findings))
}

/// A linear layer on the host.
struct Layer {
    parts: Vec<Part>,
    inputs: usize,
    bias: Vec<f32>,
    gate: Option<Gate>,
}

struct Part {
    storage: Storage,
    rows: usize,
    bytes: Vec<u8>,
    column_order: Option<Vec<u32>>,
}

impl Layer {
    /// Each part is given by its storage and its rows.
    fn random(rng: &mut Rng, parts: &[(Storage, usize)], inputs: usize, gate: Option<Gate>) -> Self {
        let bias = random(rng, parts.iter().map(|&(_, rows)| rows).sum(), 1.0);
        let part = |&(storage, rows): &(Storage, usize)| {
            let bytes = match storage {
                Storage::Plain(format) => random_weights(rng, format, rows, inputs),
                Storage::Encoded(encoding) => random_rows(rng, &encoding, rows, inputs, 0.5 / (inputs as f32).sqrt()),
            };
            Part { storage, rows, bytes, column_order: None }
        };
        Self { parts: parts.iter().map(part).collect(), inputs, bias, gate }
    }

    /// Gives each part an order of columns of its own.
    fn shuffled(mut self, rng: &mut Rng) -> Self {
        for part in &mut self.parts {
            let order = part.column_order.insert((0..self.inputs as u32).collect());
            rng.shuffle(order);
        }
        self
    }

    fn load<D: Device>(&self, device: &mut D) -> Result<D::Matrix, DeviceError> {
        let readers: Vec<_> = self.parts.iter().map(Part::reader).collect();
        let parts: Vec<_> = self.parts.iter().zip(&readers).map(|(part, read)| part.source(read)).collect();
        let Self { inputs, gate, .. } = *self;
        let bias = Some(self.bias.as_slice());
        device.load_encoded_matrix(&EncodedSource {
            parts: &parts,
            inputs,
            bias,
            gate,
            quantization: Quantization::None,
        })
    }

    fn run<D: Device>(&self, device: &mut D, x: &[f32], heights: &[usize]) -> Result<Vec<f32>, DeviceError> {
        let matrix = self.load(device)?;
        let outputs = if self.gate.is_some() { self.bias.len() / 2 } else { self.bias.len() };
        outputs_by_height(device, &matrix, [outputs, self.inputs], self.gate.is_none(), x, heights)
    }
}

impl Part {
    fn reader(&self) -> impl Fn(usize, &mut [u8]) -> std::io::Result<()> + Sync {
        |first, out| {
            out.copy_from_slice(&self.bytes[first * (self.bytes.len() / self.rows)..][..out.len()]);
            Ok(())
        }
    }

    fn source<'a>(&'a self, read: &'a ReadRows<'a>) -> MatrixPart<'a> {
        MatrixPart { storage: self.storage, rows: self.rows, read, column_order: self.column_order.as_deref() }
    }
}

/// What the experts add to the rows of `x`.
fn mix<D: Device>(
    device: &mut D,
    experts: &[Expert<Layer>],
    x: &[f32],
    scores: &[f32],
) -> Result<Vec<f32>, DeviceError> {
    let inputs = experts[0].gate_up.inputs;
    let rows = x.len() / inputs;
    let tables = [exact_matrix(device, x, inputs)?, exact_matrix(device, scores, experts.len())?];
    let mut loaded = Vec::new();
    for Expert { gate_up, down } in experts {
        loaded.push(Expert { gate_up: gate_up.load(device)?, down: down.load(device)? });
    }
    let loaded = device.group_experts(loaded, Routing { top_k: 2, normalize: true })?;
    let mut x = device.alloc_buffer(rows, inputs)?;
    let mut out = device.alloc_buffer(rows, inputs)?;
    let mut scores = device.alloc_buffer(rows, experts.len())?;
    start_steps(device, rows)?;
    device.begin(batch(0..rows));
    device.embed(&tables[0], &mut x);
    device.embed(&tables[0], &mut out);
    device.embed(&tables[1], &mut scores);
    device.mix_experts(&x, &scores, &loaded, &mut out);
    device.read(&out)
}
