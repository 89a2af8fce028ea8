//! Sampling and scoring, on logits that every device computes exactly.

use fastrand::Rng;

use super::{Finding, deviation, exact_matrix, results};
use crate::{
    Adjustment, Batch, Device, DeviceError, Draw, Heads, Input, Pick, Picked, Select, Sequence, StepLimits, reference,
};

const PICKS: usize = 48;

/// Draws with random settings. The first finding counts those that gave other tokens than the reference.
pub fn draws<D: Device>(device: &mut D, seed: u64, vocab: usize) -> Result<[Finding; 2], DeviceError> {
    let rng = &mut Rng::with_seed(seed);
    // The logits are multiples of 0.25, so that there are ties. The output head has a single input, whose value is 1.
    let logits: Vec<f32> = (0..vocab).map(|_| (rng.i32(-40..20) + rng.i32(-40..0)) as f32 / 4.0).collect();
    let one = exact_matrix(device, &[1.0], 1)?;
    let head = exact_matrix(device, &logits, 1)?;
    let mut x = device.alloc_buffer(1, 1)?;
    device.reserve(StepLimits {
        rows: PICKS,
        sequences: 1,
        context: 1,
        heads: Heads { query: 1, kv: 1, dim: 2 },
        hidden: 1,
        vocab,
    })?;

    let picks: Vec<Pick> = (0..PICKS).map(|_| random_pick(rng, vocab as u32)).collect();
    let sequences = vec![Sequence { start: 0, len: 1, blocks: vec![0] }];
    device.begin(Batch { tokens: vec![Input::Token(0)], sequences, picks: picks.clone() });
    device.embed(&one, &mut x);
    device.submit(&x, &head);

    let tokens = |picked: &Option<Picked>| {
        picked.iter().flat_map(|picked| picked.top.iter().map(|top| top.0).chain([picked.token])).collect::<Vec<_>>()
    };
    let scores = |picked: &Option<Picked>| {
        picked.iter().flat_map(|picked| picked.top.iter().map(|top| top.1).chain(picked.logprob)).collect::<Vec<_>>()
    };
    let mut wrong = 0.0;
    let mut error = 0.0_f32;
    for (got, pick) in results(device, PICKS)?.iter().zip(&picks) {
        let expected = reference::pick(logits.clone(), pick);
        wrong += f32::from(tokens(got) != tokens(&expected));
        error = error.max(deviation(&scores(got), &scores(&expected)));
    }
    Ok([
        Finding { name: "draws".into(), error: wrong, tolerance: 0.0 },
        Finding { name: "logprobs".into(), error, tolerance: 1e-5 },
    ])
}

fn random_pick(rng: &mut Rng, vocab: u32) -> Pick {
    let mut one_of = |options: &[f32]| options[rng.usize(..options.len())];
    let settings = Draw {
        temperature: one_of(&[0.0, 0.6, 1.0, 1.9]),
        top_k: one_of(&[0.0, 0.0, 1.0, 7.0, 1000.0]) as usize,
        top_p: one_of(&[1.0, 1.0, 0.93, 0.31, 0.0]),
        min_p: one_of(&[0.0, 0.0, 0.1, 1.0]),
        ..Draw::GREEDY
    };
    let bias = one_of(&[0.0, 3.0, f32::NEG_INFINITY]);
    let every = one_of(&[1.0, 2.0, 40.0]) as usize;
    let draw = Draw {
        mask: rng.bool().then(|| (0..rng.u32(..=vocab + 40)).step_by(3).collect()),
        adjustments: (0..vocab)
            .step_by(every)
            .map(|token| Adjustment { token, repetition_penalty: 2.0, bias })
            .collect(),
        noise: rng.f64(),
        ..settings
    };
    Pick { row: 0, select: Select::Draw(draw), logprobs: [None, Some(0), Some(5)][rng.usize(..3)] }
}
