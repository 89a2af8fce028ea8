//! From a row of logits to a token, without sorting the vocabulary.

use std::cmp::Ordering;

use super::logits::{Candidate, Logits};
use super::simd::Simd;
use crate::{Draw, Pick, Picked, Select};

/// Picks from the first `vocab` of `logits`, which it uses as scratch.
pub(super) fn pick<S: Simd>(mut logits: Logits<'_, S>, vocab: usize, pick: &Pick) -> Option<Picked> {
    if !pick.is_valid(vocab) {
        return None;
    }
    // For this pass the padding must be finite, and must not change its block's maximum.
    let last = logits.values[vocab - 1];
    logits.values[vocab..].fill(last);
    let maxima = logits.finite_maxima();
    if maxima.iter().any(|max| max.is_nan()) {
        return None;
    }
    logits.values[vocab..].fill(f32::NEG_INFINITY);

    let Some(top) = pick.logprobs else {
        let token = select(&mut logits, &maxima, &pick.select)?;
        return Some(Picked { token, logprob: None, top: Vec::new() });
    };
    // Compute logprobs from the model's original logits, before sampling overwrites them.
    let max = largest(&maxima);
    let log_total = (total(&logits.sum_weights::<false>(max, 1.0)) as f32).ln();
    let logprob = |logit: f32| logit - max - log_total;
    let top = best(&logits, &maxima, top).into_iter().map(|(token, logit)| (token, logprob(logit))).collect();
    let original = (!is_read_only(&pick.select)).then(|| logits.values.to_vec());
    let token = select(&mut logits, &maxima, &pick.select)?;
    let logit = original.as_deref().unwrap_or(logits.values)[token as usize];
    Some(Picked { token, logprob: Some(logprob(logit)), top })
}

/// Whether selecting leaves the logits as they are.
fn is_read_only(select: &Select) -> bool {
    match select {
        Select::Given(_) => true,
        Select::Draw(draw) => draw.temperature == 0.0 && !bans_or_adjusts(draw),
    }
}

fn bans_or_adjusts(draw: &Draw) -> bool {
    draw.mask.is_some() || !draw.adjustments.is_empty()
}

/// `maxima` has the largest logit of each block.
fn select<S: Simd>(logits: &mut Logits<'_, S>, maxima: &[f32], select: &Select) -> Option<u32> {
    match select {
        Select::Given(token) => Some(*token),
        Select::Draw(settings) if bans_or_adjusts(settings) => {
            settings.adjustments.iter().for_each(|adjustment| adjustment.apply(logits.values));
            let maxima = logits.masked_maxima(settings.mask.as_ref());
            draw(logits, &maxima, settings)
        }
        Select::Draw(settings) => draw(logits, maxima, settings),
    }
}

/// `None` if every token is banned.
fn draw<S: Simd>(logits: &mut Logits<'_, S>, maxima: &[f32], draw: &Draw) -> Option<u32> {
    let max = largest(maxima);
    if max == f32::NEG_INFINITY {
        return None;
    }
    if draw.temperature == 0.0 {
        let block = maxima.iter().position(|&own| own == max)?;
        return logits.block(block).find(|&(_, logit)| logit == max).map(|(token, _)| token);
    }

    // Find the top `k` now, before the logits are overwritten with weights, which sort in the same order.
    let top_k = (draw.top_k > 0).then(|| best(logits, maxima, draw.top_k));
    let sums = logits.sum_weights::<true>(max, draw.temperature);
    let (mut kept, total) = match top_k {
        Some(top_k) => {
            let kept: Vec<_> = top_k.iter().map(|&(token, _)| (token, logits.values[token as usize])).collect();
            let total = total_weight(&kept);
            (kept, total)
        }
        None if draw.top_p >= 1.0 && draw.min_p == 0.0 => return Some(draw_from_all(logits, &sums, draw.noise)),
        None => {
            // The tokens whose weight is below this floor sum to less than what `top_p` cuts off, so none of them can
            // be kept.
            let floor = ((1.0 - draw.top_p) * total(&sums) as f32 / logits.values.len() as f32).min(1.0);
            (logits.at_least(floor.max(draw.min_p)), total(&sums))
        }
    };
    if draw.top_p < 1.0 {
        // The top `k` are already sorted by logit. Their weights cannot be used for that, since a high temperature may
        // make them equal.
        if draw.top_k == 0 {
            kept.sort_unstable_by(likelier_first);
        }
        kept.truncate(passes(&kept, f64::from(draw.top_p) * total) + 1);
    }
    kept.retain(|&(_, weight)| weight >= draw.min_p);
    kept.sort_unstable_by_key(|&(token, _)| token);
    Some(choose(kept.into_iter(), draw.noise).0)
}

/// Draws a block by its sum of weights, and then a token of that block.
fn draw_from_all<S: Simd>(weights: &Logits<'_, S>, sums: &[f32], noise: f64) -> u32 {
    let (block, noise_left) = choose((0..).zip(sums.iter().copied()), noise);
    choose(weights.block(block as usize), noise_left).0
}

/// Samples by inverting the cumulative weights at `noise`. The total weight must be above 0. Also returns the
/// fractional position within the chosen candidate's own weight.
fn choose(candidates: impl Iterator<Item = Candidate>, noise: f64) -> (u32, f64) {
    let candidates: Vec<_> = candidates.filter(|&(_, weight)| weight > 0.0).collect();
    let goal = noise * total_weight(&candidates);
    let index = passes(&candidates, goal);
    let (chosen, weight) = candidates[index];
    (chosen, (goal - total_weight(&candidates[..index])) / f64::from(weight))
}

fn largest(values: &[f32]) -> f32 {
    values.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

fn total(sums: &[f32]) -> f64 {
    sums.iter().copied().map(f64::from).sum()
}

fn total_weight(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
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

/// The `count` largest logits that are not banned, in order. A rising threshold skips most blocks on their `maxima`
/// alone.
fn best<S: Simd>(logits: &Logits<'_, S>, maxima: &[f32], count: usize) -> Vec<Candidate> {
    let count = count.min(logits.values.len());
    if count == 0 {
        return Vec::new();
    }
    let mut kept = Vec::new();
    let mut bar = f32::NEG_INFINITY;
    for (block, &max) in maxima.iter().enumerate() {
        if max <= bar {
            continue;
        }
        for (token, logit) in logits.block(block) {
            if logit > bar {
                kept.push((token, logit));
                if kept.len() == 2 * count {
                    bar = kept.select_nth_unstable_by(count - 1, likelier_first).1.1;
                    kept.truncate(count);
                }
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
    use crate::cpu::pool::Pool;
    use crate::cpu::simd::with_simd;
    use crate::{Adjustment, Isa, TokenMask};

    fn run_on(pool: Option<&Pool>, isa: Isa, logits: &[f32], request: &Pick) -> Option<Picked> {
        let values = &mut logits.to_vec();
        values.resize(logits.len().next_multiple_of(Buffer::ALIGN), 0.0);
        with_simd!(isa, |simd| pick(Logits { simd, values, pool }, logits.len(), request))
    }

    fn run(isa: Isa, logits: &[f32], request: &Pick) -> Option<Picked> {
        run_on(None, isa, logits, request)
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
        for vocab in [1, 31, 1024, 1025, 5000] {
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
    fn a_row_of_many_blocks_gives_the_references_token_and_the_same_bits_on_any_threads() {
        let mut rng = fastrand::Rng::with_seed(2);
        let pool = Pool::new(3).unwrap();
        for _ in 0..200 {
            let vocab = rng.usize(1000..6000);
            let logits: Vec<f32> = (0..vocab).map(|_| 12.0 * rng.f32() * rng.f32()).collect();
            let mask = TokenMask((0..rng.usize(1..200)).map(|_| rng.u32(1..)).collect());
            let draw = Draw {
                mask: rng.bool().then_some(mask),
                temperature: rng.choice([0.0, 0.5, 1.0]).unwrap(),
                top_k: rng.choice([0, 0, 1, 40]).unwrap(),
                top_p: rng.choice([1.0, 1.0, 0.5]).unwrap(),
                min_p: rng.choice([0.0, 0.0, 0.1]).unwrap(),
                noise: rng.f64(),
                ..Draw::GREEDY
            };
            let request = Pick { logprobs: Some(3), ..drawing(draw) };
            let expected = crate::reference::pick(logits.clone(), &request).unwrap();
            for isa in Isa::available() {
                let alone = run(isa, &logits, &request).unwrap();
                assert_eq!(alone.token, expected.token, "{request:?}");
                assert!((alone.logprob.unwrap() - expected.logprob.unwrap()).abs() < 1e-4);
                assert!(alone.top.iter().map(|top| top.0).eq(expected.top.iter().map(|top| top.0)));
                assert_eq!(run_on(Some(&pool), isa, &logits, &request).unwrap(), alone);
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
