//! The CPU kernels on all cores, with SmolLM2-360M's shapes. An element is one floating-point or integer operation.
#![allow(missing_docs)]

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use fastrand::Rng;
use hilt_kernels::*;

const HIDDEN: usize = 960;
const INTERMEDIATE: usize = 2560;
const VOCAB: usize = 49_152;
const HEADS: Heads = Heads { query: 15, kv: 5, dim: 64 };
/// Enough that weights and keys come from memory, as they do in a model, and not from a cache.
const LAYERS: usize = 32;

type Matrix = <Cpu as Device>::Matrix;
type Buffer = <Cpu as Device>::Buffer;

/// With the default kernels, or those that `HILT_TEST_KERNELS` names.
fn cpu() -> Cpu {
    let only = std::env::var("HILT_TEST_KERNELS").ok();
    let isa = Isa::all().into_iter().find(|isa| only.as_ref().is_none_or(|name| name == isa.name()));
    Cpu::new(isa.expect("this processor has those kernels"), default_threads()).unwrap()
}

fn matrix(cpu: &mut Cpu, [rows, inputs]: [usize; 2], gate: Option<Gate>, quantization: Quantization) -> Matrix {
    let read = |first: usize, out: &mut [u8]| {
        let mut rng = Rng::with_seed(first as u64);
        let values: Vec<f32> = (0..out.len() / 2).map(|_| (rng.f32() - 0.5) / 8.0).collect();
        out.copy_from_slice(&Dtype::Bf16.encode(&values));
        Ok(())
    };
    let format = Format::Float(Dtype::Bf16);
    cpu.load_matrix(&MatrixSource { format, rows, inputs, read: &read, bias: None, gate, quantization }).unwrap()
}

/// `count` sequences of `len` new tokens from `start`, each with blocks of its own.
fn batch(count: usize, start: usize, len: usize) -> Batch {
    let blocks = (start + len).div_ceil(KvLayout::TOKEN_GRANULE) as u32;
    let sequence = |nth: u32| Sequence { start, len, blocks: (nth * blocks..(nth + 1) * blocks).collect() };
    let tokens = (0..count * len).map(|row| Input::Token(row as u32 % 64)).collect();
    Batch { tokens, sequences: (0..count as u32).map(sequence).collect(), picks: Vec::new() }
}

/// Begins a step, and gives random activations for it.
fn begin(cpu: &mut Cpu, batch: Batch, width: usize) -> Buffer {
    let table = matrix(cpu, [64, width], None, Quantization::None);
    let mut x = cpu.alloc_buffer(batch.tokens.len(), width).unwrap();
    cpu.begin(batch);
    cpu.embed(&table, &mut x);
    x
}

/// A matrix of a quantized checkpoint.
fn encoded_matrix(cpu: &mut Cpu, [rows, inputs]: [usize; 2], gate: Option<Gate>, encoding: Encoding) -> Matrix {
    // A few rows over and over are quick to make, and no kernel can tell.
    let pattern = check::random_rows(&mut Rng::with_seed(1), &encoding, 32, inputs, 0.06);
    let read = |_, out: &mut [u8]| {
        out.copy_from_slice(&pattern[..out.len()]);
        Ok(())
    };
    let parts = &[MatrixPart { storage: Storage::Encoded(encoding), rows, read: &read, column_order: None }];
    let quantization = Quantization::None;
    cpu.load_encoded_matrix(&EncodedSource { parts, inputs, bias: None, gate, quantization }).unwrap()
}

fn feed_forward(criterion: &mut Criterion) {
    type Load = Box<dyn Fn(&mut Cpu, [usize; 2], Option<Gate>) -> Matrix>;
    let mut kinds: Vec<(String, Load)> = Vec::new();
    for quantization in [Quantization::None, Quantization::Int8, Quantization::Int4] {
        kinds.push((
            format!("{quantization:?}"),
            Box::new(move |cpu, shape, gate| matrix(cpu, shape, gate, quantization)),
        ));
    }
    for (name, encoding) in check::encodings() {
        kinds.push((name.into(), Box::new(move |cpu, shape, gate| encoded_matrix(cpu, shape, gate, encoding))));
    }
    let mut group = criterion.benchmark_group("feed_forward");
    for (name, load) in kinds {
        let (cpu, mut layers) = (&mut cpu(), Vec::new());
        for rows in [1, 4, 8, 16, 256] {
            let x = begin(cpu, batch(1, 0, rows), HIDDEN);
            let (mut gated, mut y) =
                (cpu.alloc_buffer(rows, INTERMEDIATE).unwrap(), cpu.alloc_buffer(rows, HIDDEN).unwrap());
            group.throughput(Throughput::Elements((LAYERS * rows * 6 * HIDDEN * INTERMEDIATE) as u64));
            group.bench_function(BenchmarkId::new(&name, rows), |bencher| {
                layers.resize_with(LAYERS, || {
                    let gate_up = load(cpu, [2 * INTERMEDIATE, HIDDEN], Some(Gate::SwiGlu));
                    Expert { gate_up, down: load(cpu, [HIDDEN, INTERMEDIATE], None) }
                });
                bencher.iter(|| {
                    for Expert { gate_up, down } in &layers {
                        cpu.linear(&x, gate_up, Write::Replace, &mut gated);
                        cpu.linear(&gated, down, Write::Replace, &mut y);
                    }
                });
            });
        }
    }
}

fn attention(criterion: &mut Criterion) {
    let (mut group, cpu) = (criterion.benchmark_group("attention"), &mut cpu());
    let cases: [(_, usize, usize, usize); _] =
        [("decode", 1, 4096, 1), ("decode_16", 16, 100, 1), ("prefill", 1, 384, 256), ("late_prefill", 1, 3072, 128)];
    for (name, count, start, len) in cases {
        let tokens_per_block = KvLayout::TOKEN_GRANULE;
        let blocks = count * (start + len).div_ceil(tokens_per_block);
        let layout = KvLayout { layers: LAYERS, heads: HEADS, blocks, tokens_per_block, dtype: Dtype::F16 };
        let groups = KvGroups::new(vec![layout]).unwrap().with_integers(cpu.isa().fastest_kv());
        let mut kv = cpu.alloc_kv_groups(&groups).unwrap();
        let angles = begin(cpu, batch(count, 0, start + len), HEADS.dim);
        let mut qkv = begin(cpu, batch(count, 0, start + len), HEADS.qkv_width());
        (0..LAYERS).for_each(|layer| cpu.rope_and_store(&mut qkv, &angles, &mut kv, layer));

        let qkv = begin(cpu, batch(count, start, len), HEADS.qkv_width());
        let mut out = cpu.alloc_buffer(count * len, HIDDEN).unwrap();
        group.throughput(Throughput::Elements((LAYERS * count * len * (start + len / 2) * 4 * HIDDEN) as u64));
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                (0..LAYERS).for_each(|layer| cpu.attention(&qkv, &kv, layer, &AttentionOptions::PLAIN, &mut out))
            });
        });
    }
}

fn sampling(criterion: &mut Criterion) {
    let (mut group, cpu) = (criterion.benchmark_group("sampling"), &mut cpu());
    // So narrow that the logits cost little beside the draw.
    let head = matrix(cpu, [VOCAB, 1], None, Quantization::None);
    let warm = Draw { temperature: 1e-4, noise: 0.5, ..Draw::GREEDY };
    let cases = [
        ("greedy", Draw::GREEDY),
        ("top_k", Draw { top_k: 40, ..warm.clone() }),
        ("top_p", Draw { top_p: 0.9, ..warm }),
    ];
    for (name, draw) in cases {
        let picks = vec![Pick { row: 0, select: Select::Draw(draw), logprobs: None }];
        let x = begin(cpu, Batch { picks, ..batch(1, 0, 1) }, 1);
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                cpu.submit(&x, &head);
                cpu.wait().unwrap()
            });
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).warm_up_time(std::time::Duration::from_millis(300)).measurement_time(std::time::Duration::from_secs(2));
    targets = feed_forward, attention, sampling
}
criterion_main!(benches);
