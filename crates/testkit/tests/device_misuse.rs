//! Bad batches and shapes through a device's safe API. Each is a panic or an error before any memory is touched.

use std::panic::{AssertUnwindSafe, catch_unwind};

use hilt_executor::kernels::*;

const HEADS: Heads = Heads { query: 1, kv: 1, dim: 2 };
const ROWS: usize = 40;
const VOCAB: usize = 3;

fn cpu() -> Cpu {
    Cpu::new(Isa::available()[0], 4.try_into().unwrap()).unwrap()
}

fn layout(dtype: Dtype) -> KvLayout {
    KvLayout { layers: 1, heads: HEADS, blocks: 2, tokens_per_block: 32, dtype }
}

fn load<D: Device>(device: &mut D, rows: usize, inputs: usize) -> Result<D::Matrix, DeviceError> {
    let read = |_: usize, out: &mut [u8]| {
        out.fill(0);
        Ok(())
    };
    let format = Format::Float(Dtype::Bf16);
    let quantization = Quantization::None;
    device.load_matrix(&MatrixSource { format, rows, inputs, read: &read, bias: None, gate: None, quantization })
}

fn batch(sequences: &[(usize, usize, &[u32])]) -> Batch {
    let sequence = |&(start, len, blocks): &(usize, usize, &[u32])| Sequence { start, len, blocks: blocks.into() };
    let rows = sequences.iter().fold(0_usize, |rows, sequence| rows.wrapping_add(sequence.1));
    Batch { tokens: vec![Input::Token(0); rows], sequences: sequences.iter().map(sequence).collect(), picks: vec![] }
}

/// Runs the batch through one layer's attention, and gives its picks or the message of its panic.
fn step<D: Device>(device: &mut D, kv: Dtype, batch: Batch, layer: usize) -> Result<Vec<Option<Picked>>, String> {
    let hidden = HEADS.qkv_width();
    let table = load(device, VOCAB, hidden).unwrap();
    let mut pool = device.alloc_kv(layout(kv)).unwrap();
    let mut qkv = device.alloc_buffer(ROWS, hidden).unwrap();
    let angles = device.alloc_buffer(ROWS, HEADS.dim).unwrap();
    let mut out = device.alloc_buffer(ROWS, HEADS.dim).unwrap();
    device.reserve(StepLimits { rows: 64, sequences: 64, context: 64, heads: HEADS, hidden, vocab: VOCAB }).unwrap();
    let run = || {
        device.begin(batch);
        device.embed(&table, &mut qkv);
        device.rope_and_store(&mut qkv, &angles, &mut pool, layer);
        device.attention(&qkv, &pool, layer, &AttentionOptions::PLAIN, &mut out);
        device.submit(&qkv, &table);
        device.wait().unwrap()
    };
    catch_unwind(AssertUnwindSafe(run)).map_err(|panic| {
        panic.downcast_ref::<String>().cloned().or(panic.downcast_ref::<&str>().map(|&text| text.into())).unwrap()
    })
}

pub(crate) fn assert_bad_batches_panic<D: Device>(mut device: D, kv: Dtype) {
    let good = || batch(&[(0, 20, &[0]), (0, 20, &[1])]);
    let stray_pick = Pick { row: ROWS, select: Select::Given(0), logprobs: None };
    for (batch, layer, cause) in [
        (batch(&[(0, 20, &[0]), (19, 20, &[0, 1])]), 0, "two rows of the batch write to KV slot 19"),
        (batch(&[(0, 33, &[1, 1])]), 0, "two rows of the batch write to KV slot 32"),
        (batch(&[(0, 1, &[2])]), 0, "block 2 is outside a pool of 2"),
        (batch(&[(32, 1, &[u32::MAX, 0])]), 0, "outside a pool of 2"),
        (batch(&[(0, 33, &[0])]), 0, "must cover its sequence's positions"),
        (batch(&[(usize::MAX, 2, &[0])]), 0, "must fit in 32 bits"),
        (batch(&[(0, usize::MAX, &[0]), (0, 2, &[1])]), 0, "must add up to the number of rows"),
        (Batch { picks: vec![stray_pick], ..good() }, 0, "which the batch lacks"),
        (good(), 1, "layer"),
        (good(), usize::MAX, "layer"),
        // The devices word these two differently.
        (Batch { tokens: vec![Input::Token(VOCAB as u32); ROWS], ..good() }, 0, ""),
        (batch(&[(0, ROWS + 1, &[0, 1])]), 0, ""),
    ] {
        let message = step(&mut device, kv, batch.clone(), layer).expect_err(&format!("{batch:?}"));
        assert!(message.contains(cause), "{message}");
    }
    step(&mut device, kv, good(), 0).unwrap();
}

pub(crate) fn assert_bad_picks_give_no_token<D: Device>(mut device: D, kv: Dtype) {
    let sampled = || Draw { temperature: 1.0, ..Draw::GREEDY };
    let adjusted = |token, repetition_penalty, bias| Draw {
        adjustments: vec![Adjustment { token, repetition_penalty, bias }],
        ..sampled()
    };
    let draws = [
        Draw { min_p: 1.5, ..sampled() },
        Draw { min_p: f32::NAN, ..sampled() },
        Draw { top_p: -1.0, ..sampled() },
        Draw { temperature: f32::NAN, ..sampled() },
        Draw { noise: f64::NAN, ..sampled() },
        adjusted(VOCAB as u32, 1.0, 0.0),
        adjusted(0, f32::NAN, 0.0),
        adjusted(0, 1.0, f32::INFINITY),
    ];
    let selects = draws.map(Select::Draw).into_iter().chain([Select::Given(VOCAB as u32), Select::Draw(sampled())]);
    let picks = selects.map(|select| Pick { row: 0, select, logprobs: Some(1) }).collect();
    let mut picked = step(&mut device, kv, Batch { picks, ..batch(&[(0, 1, &[0])]) }, 0).unwrap();
    assert_eq!(picked.pop().unwrap().unwrap().token, 0);
    assert_eq!(picked, vec![None; 9]);
}

/// Many of these sizes wrap round to small ones, which could be allocated.
pub(crate) fn assert_impossible_shapes_are_refused<D: Device>(mut device: D, kv: Dtype) {
    for (rows, width) in [(1 << 62, 64), (4, 1 << 62), (1, usize::MAX), (0, usize::MAX)] {
        assert!(device.alloc_buffer(rows, width).is_err(), "{rows} by {width}");
    }
    for (rows, inputs) in [(0, 8), (8, 0), (1 << 62, 64), (64, 1 << 62), (usize::MAX, 1)] {
        assert!(load(&mut device, rows, inputs).is_err(), "{rows} by {inputs}");
    }
    let heads = |query, kv, dim| Heads { query, kv, dim };
    for layout in [
        KvLayout { layers: 1 << 62, ..layout(kv) },
        KvLayout { layers: 0, ..layout(kv) },
        KvLayout { blocks: 1 << 62, ..layout(kv) },
        KvLayout { tokens_per_block: 0, ..layout(kv) },
        KvLayout { tokens_per_block: 33, ..layout(kv) },
        KvLayout { heads: heads(1, 0, 2), ..layout(kv) },
        KvLayout { heads: heads(3, 2, 2), ..layout(kv) },
        KvLayout { heads: heads(1, 1, 3), ..layout(kv) },
        KvLayout { heads: heads(1 << 63, 1, 2), ..layout(kv) },
    ] {
        assert!(device.alloc_kv(layout).is_err(), "{layout:?}");
    }
}

#[test]
fn a_bad_batch_panics_and_the_cpu_lives_on() {
    assert_bad_batches_panic(cpu(), Dtype::F16);
}

#[test]
fn a_bad_pick_gives_no_token_and_spares_the_others() {
    assert_bad_picks_give_no_token(cpu(), Dtype::F16);
    assert_bad_picks_give_no_token(Reference::default(), Dtype::F16);
}

#[test]
fn impossible_shapes_are_refused() {
    assert_impossible_shapes_are_refused(cpu(), Dtype::F16);
}
