//! From a row of logits to a token, without sorting the vocabulary.

use std::cmp::Ordering;
use std::f32::consts::LOG2_E;

use super::simd::{Simd, vectorized};
use crate::{Draw, Pick, Picked, Select};

/// A token and its logit or weight.
type Candidate = (u32, f32);

/// Picks from the first `vocab` of `logits`, which is padded to whole vectors and is used as scratch.
pub(crate) fn pick<S: Simd>(simd: S, logits: &mut [f32], vocab: usize, pick: &Pick) -> Option<Picked> {
    if !pick.is_valid(vocab) {
        return None;
    }
    vectorized!(simd, {
        if let (Select::Draw(Draw { temperature: 0.0, mask: None, adjustments, .. }), None) =
            (&pick.select, pick.logprobs)
            && adjustments.is_empty()
        {
            let first = logits[0];
            logits[vocab..].fill(first);
            return Some(Picked { token: finite_argmax(simd, logits)?, logprob: None, top: Vec::new() });
        }

        // No early exit, so that the loop is vectorised.
        if logits[..vocab].iter().fold(false, |bad, logit| bad | !logit.is_finite()) {
            return None;
        }
        logits[vocab..].fill(f32::NEG_INFINITY);

        // Scores come from the logits as the model gave them, which a draw overwrites.
        let scored = pick.logprobs.map(|top| (logits.to_vec(), top));
        let token = match &pick.select {
            Select::Given(token) => *token,
            Select::Draw(settings) => draw(simd, logits, settings)?,
        };
        let Some((mut logits, top)) = scored else {
            return Some(Picked { token, logprob: None, top: Vec::new() });
        };

        let logit = logits[token as usize];
        let mut top = best(&logits[..vocab], top);
        let max = simd.max_of(&logits);
        let log_total = exponentiate(simd, &mut logits, max, 1.0).ln();
        top.iter_mut().for_each(|(_, logit)| *logit = *logit - max - log_total);
        Some(Picked { token, logprob: Some(logit - max - log_total), top })
    })
}

/// The first of the largest logits, or `None` if any is not finite. One thread picks while all the others wait, so the
/// commonest pick reads the logits only once.
#[inline(always)]
fn finite_argmax<S: Simd>(simd: S, logits: &[f32]) -> Option<u32> {
    const BLOCK: usize = 512;
    // A number less itself is 0, unless it is not finite.
    let mut faults = [simd.splat(0.0); 2];
    let (mut best_block, mut max) = (0, f32::NEG_INFINITY);
    for (index, block) in logits.chunks(BLOCK).enumerate() {
        let mut largest = [simd.splat(f32::NEG_INFINITY); 2];
        for pair in block.chunks_exact(2 * S::LANES) {
            for half in 0..2 {
                let values = simd.read(&pair[half * S::LANES..]);
                largest[half] = simd.max(largest[half], values);
                faults[half] = simd.add(faults[half], simd.sub(values, values));
            }
        }
        let largest = simd.reduce_max(simd.max(largest[0], largest[1]));
        if largest > max {
            (best_block, max) = (index, largest);
        }
    }
    if simd.reduce_sum(simd.add(faults[0], faults[1])).is_nan() {
        return None;
    }
    let first = best_block * BLOCK;
    logits[first..].iter().position(|&logit| logit == max).map(|offset| (first + offset) as u32)
}

#[inline(always)]
fn draw<S: Simd>(simd: S, logits: &mut [f32], draw: &Draw) -> Option<u32> {
    draw.adjustments.iter().for_each(|adjustment| adjustment.apply(logits));
    if let Some(mask) = &draw.mask {
        for (logits, word) in logits.chunks_mut(32).zip(mask.0.iter().chain(std::iter::repeat(&0))) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }
    let max = simd.max_of(logits);
    if max == f32::NEG_INFINITY {
        return None;
    }
    if draw.temperature == 0.0 {
        return logits.iter().position(|&logit| logit == max).map(|token| token as u32);
    }

    let mut total = exponentiate(simd, logits, max, draw.temperature);
    let weights = &*logits;
    let mut kept = if draw.top_k > 0 {
        let kept = best(weights, draw.top_k);
        total = kept.iter().map(|(_, weight)| weight).sum();
        kept
    } else {
        // Tokens lighter than this add up to less than what `top_p` cuts off, so none of them can stay.
        let floor = ((1.0 - draw.top_p) * total / weights.len() as f32).min(1.0);
        (0..).zip(weights.iter().copied()).filter(|&(_, weight)| weight >= floor.max(draw.min_p)).collect()
    };
    if draw.top_p < 1.0 {
        kept.sort_unstable_by(likelier_first);
        kept.truncate(passes(&kept, f64::from(draw.top_p) * f64::from(total)) + 1);
    }
    kept.retain(|&(_, weight)| weight >= draw.min_p && weight > 0.0);
    kept.sort_unstable_by_key(|&(token, _)| token);

    let total: f64 = kept.iter().map(|&(_, weight)| f64::from(weight)).sum();
    Some(kept[passes(&kept, draw.noise * total)].0)
}

/// Replaces logits with `exp((logit - max) / temperature)`, and gives their sum.
#[inline(always)]
fn exponentiate<S: Simd>(simd: S, logits: &mut [f32], max: f32, temperature: f32) -> f32 {
    // Finite and positive at any temperature, or the product could be `0 * inf`.
    let scale = simd.splat((LOG2_E / temperature).clamp(f32::MIN_POSITIVE, f32::MAX));
    let mut total = 0.0;
    // Summing in blocks keeps a long tail of small weights from being rounded away.
    for block in logits.chunks_mut(1024) {
        let mut sum = simd.splat(0.0);
        for logits in block.chunks_exact_mut(S::LANES) {
            let weights = simd.exp2(simd.mul(simd.sub(simd.read(logits), simd.splat(max)), scale));
            sum = simd.add(sum, weights);
            simd.write(logits, weights);
        }
        total += f64::from(simd.reduce_sum(sum));
    }
    total as f32
}

/// The index at which the running total of weights passes `goal`, or else the last.
fn passes(candidates: &[Candidate], goal: f64) -> usize {
    let mut sum = 0.0;
    let index = candidates.iter().position(|&(_, weight)| {
        sum += f64::from(weight);
        sum > goal
    });
    index.unwrap_or(candidates.len() - 1)
}

/// The `count` largest values, in order. Nearly all are dismissed by one comparison with a rising bar.
fn best(values: &[f32], count: usize) -> Vec<Candidate> {
    let count = count.min(values.len());
    if count == 0 {
        return Vec::new();
    }
    let mut kept = Vec::new();
    let mut bar = f32::NEG_INFINITY;
    for (token, &value) in (0..).zip(values) {
        if value > bar {
            kept.push((token, value));
            if kept.len() == 2 * count {
                bar = kept.select_nth_unstable_by(count - 1, likelier_first).1.1;
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(likelier_first);
    kept.truncate(count);
    kept
}

fn likelier_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::memory::Buffer;
    use crate::cpu::simd::with_simd;
    use crate::{Adjustment, Isa};

    fn run(isa: Isa, logits: &[f32], request: &Pick) -> Option<Picked> {
        let mut padded = logits.to_vec();
        padded.resize(logits.len().next_multiple_of(Buffer::ALIGN), 0.0);
        with_simd!(isa, |simd| pick(simd, &mut padded, logits.len(), request))
    }

    fn drawing(draw: Draw) -> Pick {
        Pick { row: 0, select: Select::Draw(draw), logprobs: None }
    }

    #[test]
    fn extreme_settings_still_draw_an_allowed_token() {
        let ban = Adjustment { token: 1, repetition_penalty: f32::MIN_POSITIVE, bias: f32::NEG_INFINITY };
        let inflate = Adjustment { token: 2, repetition_penalty: 1e-44, bias: 0.0 };
        for isa in Isa::available() {
            for temperature in [1e-45, 1.0, f32::MAX] {
                for noise in [0.0, 1.0 - f64::EPSILON] {
                    let draw = Draw { adjustments: vec![ban, inflate], temperature, noise, ..Draw::GREEDY };
                    let token = run(isa, &[0.0, 50.0, 9.0], &drawing(draw)).unwrap().token;
                    assert!(token == 0 || token == 2, "drew {token}");
                }
            }
        }
    }

    #[test]
    fn a_greedy_pick_takes_the_first_of_the_largest() {
        let mut rng = fastrand::Rng::with_seed(1);
        for vocab in [1, 31, 512, 513, 2000] {
            let mut logits: Vec<f32> = (0..vocab).map(|_| -f32::from(rng.u16(1..700))).collect();
            let max = logits.iter().copied().fold(f32::MIN, f32::max);
            logits[vocab - 1] = max;
            let expected = logits.iter().position(|&logit| logit == max).unwrap() as u32;
            for isa in Isa::available() {
                assert_eq!(run(isa, &logits, &drawing(Draw::GREEDY)).unwrap().token, expected);
                let broken = [&logits[1..], &[f32::NEG_INFINITY]].concat();
                assert_eq!(run(isa, &broken, &drawing(Draw::GREEDY)), None);
            }
        }
    }

    #[test]
    fn broken_logits_and_total_bans_give_no_token() {
        let ban = |token| Adjustment { token, repetition_penalty: 1.0, bias: f32::NEG_INFINITY };
        for isa in Isa::available() {
            assert_eq!(run(isa, &[0.0, f32::NAN], &drawing(Draw::GREEDY)), None);
            assert_eq!(
                run(isa, &[0.0, 1.0], &drawing(Draw { adjustments: vec![ban(0), ban(1)], ..Draw::GREEDY })),
                None
            );
        }
    }
}
