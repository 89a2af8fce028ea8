//! Picking a token the obvious way, by sorting the whole vocabulary.

use super::arithmetic::{ranked, softmax};
use crate::{Draw, Pick, Picked, Select};

pub(crate) fn pick(logits: Vec<f32>, pick: &Pick) -> Option<Picked> {
    if !pick.is_valid(logits.len()) || !logits.iter().all(|logit| logit.is_finite()) {
        return None;
    }
    let token = match &pick.select {
        Select::Given(token) => *token as usize,
        Select::Draw(settings) => draw(logits.clone(), settings)?,
    };
    let probabilities = softmax(&logits.iter().map(|&logit| f64::from(logit)).collect::<Vec<_>>());
    let logprob = |token: usize| probabilities[token].ln() as f32;
    let top = ranked(&logits).into_iter().take(pick.logprobs.unwrap_or(0));
    Some(Picked {
        token: token as u32,
        logprob: pick.logprobs.map(|_| logprob(token)),
        top: top.map(|token| (token as u32, logprob(token))).collect(),
    })
}

fn draw(mut logits: Vec<f32>, draw: &Draw) -> Option<usize> {
    for adjustment in &draw.adjustments {
        adjustment.apply(&mut logits);
    }
    let mut kept = ranked(&logits);
    kept.retain(|&token| logits[token].is_finite() && draw.mask.as_ref().is_none_or(|mask| mask.allows(token as u32)));
    let best = *kept.first()?;
    if draw.temperature == 0.0 {
        return Some(best);
    }
    let weight = |token: usize| (f64::from(logits[token] - logits[best]) / f64::from(draw.temperature)).exp();
    let total = |tokens: &[usize]| tokens.iter().map(|&token| weight(token)).sum::<f64>();
    // The index at which the running total of `tokens` passes `share` of the whole.
    let passes = |tokens: &[usize], share: f64| {
        let goal = share * total(tokens);
        let mut sum = 0.0;
        let index = tokens.iter().position(|&token| {
            sum += weight(token);
            sum > goal
        });
        index.unwrap_or(tokens.len() - 1)
    };

    if draw.top_k > 0 {
        kept.truncate(draw.top_k);
    }
    kept.truncate(passes(&kept, f64::from(draw.top_p)) + 1);
    kept.retain(|&token| weight(token) >= f64::from(draw.min_p));
    kept.sort_unstable();
    Some(kept[passes(&kept, draw.noise)])
}
