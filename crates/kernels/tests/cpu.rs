//! The CPU device against the reference and against itself, on every instruction set that the processor has.

use fastrand::Rng;
use hilt_kernels::check::{self, Trial};
use hilt_kernels::*;

fn cpu(isa: Isa, threads: usize) -> Cpu {
    Cpu::new(isa, threads.try_into().unwrap()).unwrap()
}

fn random_trial(rng: &mut Rng) -> Trial {
    let kv = rng.usize(1..3);
    let sequences = rng.usize(1..4);
    let (format, granule) = rng.choice([(Format::Mxfp4, MXFP4_BLOCK), (Format::Float(Dtype::Bf16), 1)]).unwrap();
    Trial {
        hidden: rng.usize(1..150).next_multiple_of(granule),
        intermediate: rng.usize(1..150).next_multiple_of(granule),
        window: rng.choice([None, None, Some(1), Some(20), Some(128), Some(300)]).unwrap(),
        sinks: rng.bool(),
        experts: (Routing { top_k: rng.usize(1..=3), normalize: rng.bool() }, format),
        vocab: rng.usize(2..200),
        heads: Heads { query: kv * rng.usize(1..5), kv, dim: rng.choice([2, 16, 40, 64, 128]).unwrap() },
        weights: rng.choice([Dtype::Bf16, Dtype::F16, Dtype::F32]).unwrap(),
        kv: rng.choice([Dtype::F16, Dtype::F32]).unwrap(),
        steps: (0..3)
            .map(|_| (0..sequences).map(|_| rng.choice([1, 1, 2, 5, 13, 40, 130]).unwrap()).collect())
            .collect(),
    }
}

#[test]
fn ragged_shapes_match_the_reference() {
    let mut rng = Rng::with_seed(11);
    for _ in 0..30 {
        let trial = random_trial(&mut rng);
        for isa in Isa::available() {
            let outcome = trial.check(&mut cpu(isa, rng.usize(1..4)));
            outcome.unwrap_or_else(|error| panic!("{}: {error} in {trial:?}", isa.name()));
        }
    }
}

#[test]
fn wide_rows_and_long_contexts_match_the_reference() {
    let heads = Heads { query: 3, kv: 1, dim: 64 };
    let steps = vec![vec![30], vec![520], vec![1], vec![2]];
    let experts = (Routing { top_k: 2, normalize: true }, Format::Mxfp4);
    let (weights, kv) = (Dtype::Bf16, Dtype::F32);
    for (intermediate, window) in [(2112, None), (32, Some(270))] {
        let steps = steps.clone();
        let trial =
            Trial { hidden: 32, intermediate, vocab: 70, heads, weights, kv, window, sinks: true, experts, steps };
        for isa in Isa::available() {
            trial.check(&mut cpu(isa, 2)).unwrap();
        }
    }
}

#[test]
fn the_start_up_check_passes() {
    for isa in Isa::available() {
        check::quick(&mut cpu(isa, 2), Dtype::F16).unwrap();
    }
}

#[test]
fn a_token_does_not_depend_on_its_company() {
    const LEN: usize = 600;
    let mut rng = Rng::with_seed(5);
    for isa in Isa::available() {
        for _ in 0..6 {
            let alone = Trial { steps: vec![vec![LEN]], ..random_trial(&mut rng) };
            let expected = alone.run(&mut cpu(isa, 1)).unwrap().remove(0);

            let (mut steps, mut left) = (Vec::new(), LEN);
            while left > 0 {
                let len = rng.choice([1, 1, 1, 2, 3, 17, 90]).unwrap().min(left);
                steps.push(vec![len, rng.choice([0, 0, 1, 20]).unwrap()]);
                left -= len;
            }
            let crowded = Trial { steps, ..alone };
            let got = crowded.run(&mut cpu(isa, 3)).unwrap().remove(0);
            let differs = got.iter().zip(&expected).position(|(got, expected)| got != expected);
            assert_eq!((got.len(), differs), (LEN, None), "{}: {crowded:?}", isa.name());
        }
    }
}

const HEADS: Heads = Heads { query: 1, kv: 1, dim: 2 };

/// Token `t` embeds as row `t` of `rows`.
fn table<D: Device>(device: &mut D, rows: &[[f32; 6]]) -> D::Matrix {
    let bytes = Dtype::F32.encode(rows.as_flattened());
    let read = |first: usize, out: &mut [u8]| {
        out.copy_from_slice(&bytes[first * 24..][..out.len()]);
        Ok(())
    };
    let source = MatrixSource {
        format: Format::Float(Dtype::F32),
        rows: rows.len(),
        inputs: 6,
        read: &read,
        bias: None,
        gate: None,
    };
    device.load_matrix(&source).unwrap()
}

fn one_token(token: Input, start: usize, block: u32) -> Batch {
    let picks = vec![Pick { row: 0, select: Select::Draw(Draw::GREEDY), logprobs: None }];
    Batch { tokens: vec![token], sequences: vec![Sequence { start, len: 1, blocks: vec![block] }], picks }
}

fn picks_feed_the_next_step(mut device: impl Device) {
    // Each row has its largest product with the next one.
    let table = table(&mut device, &[[1., 0., 0., 0., 0., 0.], [2., 3., 0., 0., 0., 0.], [0., 9., 0., 0., 0., 0.]]);
    let mut x = device.alloc_buffer(1, 6).unwrap();
    for input in [Input::Token(0), Input::Picked(0)] {
        device.begin(one_token(input, 0, 0));
        device.embed(&table, &mut x);
        device.submit(&x, &table);
    }
    let mut next = || device.wait().map(|picked| picked[0].as_ref().unwrap().token);
    assert_eq!((next().unwrap(), next().unwrap()), (1, 2));
    assert!(next().is_err());
}

#[test]
fn a_step_can_be_submitted_before_the_last_is_read() {
    picks_feed_the_next_step(Reference::default());
    picks_feed_the_next_step(cpu(Isa::available()[0], 1));
}

fn blocks_move_between_pools(mut device: impl Device) {
    // Zero queries weigh all positions equally, so attention gives the mean of the values.
    let table = table(&mut device, &[[0., 0., 1., 1., 2., 4.], [0., 0., 1., 1., 6., 8.]]);
    let layout = KvLayout { layers: 1, heads: HEADS, blocks: 3, tokens_per_block: 64, dtype: Dtype::F16 };
    let mut pools = [device.alloc_kv(layout).unwrap(), device.alloc_kv(layout).unwrap()];
    let frequencies = device.load_vector(&[1.0]).unwrap();
    let [mut qkv, mut angles, mut out] = [6, 2, 2].map(|width| device.alloc_buffer(1, width).unwrap());
    for step in 0..2 {
        device.begin(one_token(Input::Token(step as u32), step, step as u32 + 1));
        device.embed(&table, &mut qkv);
        device.rope_angles(&frequencies, 1.0, &mut angles);
        device.rope_and_store(&mut qkv, &angles, &mut pools[step], 0);
        device.attention(&qkv, &pools[step], 0, &AttentionOptions::PLAIN, &mut out);
        let bytes = device.export_block(&pools[0], 1).unwrap();
        assert!(device.import_block(&mut pools[1], 2, &bytes[1..]).is_err());
        device.import_block(&mut pools[1], 2, &bytes).unwrap();
    }
    assert_eq!(device.read(&out).unwrap(), [4.0, 6.0]);
}

#[test]
fn an_exported_block_continues_in_another_pool() {
    blocks_move_between_pools(Reference::default());
    blocks_move_between_pools(cpu(Isa::available()[0], 1));
}
