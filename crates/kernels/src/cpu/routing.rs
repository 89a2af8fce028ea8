//! Chooses a row's experts, without sorting them all where their weights are sigmoids.

use std::cmp::Ordering;

use super::activation::sigmoid;
use super::simd::{Simd, vectorized};
use crate::{Router, Routing, Scoring, SigmoidScoring};

/// An expert or a group of experts, and what it is ranked by.
type Candidate = (usize, f32);

/// The chosen experts and their weights, best first. `scores` is a row with its padding.
pub(super) fn choose<S: Simd>(simd: S, routing: Routing, router: &Router, scores: &[f32]) -> Vec<(usize, f32)> {
    let mut chosen = match &router.scoring {
        Scoring::Softmax => routing.choose(&scores[..router.expert_scales.len()]),
        Scoring::Sigmoid(scoring) => choose_by_sigmoid(simd, routing, scoring, scores),
    };
    for (expert, weight) in &mut chosen {
        *weight *= router.expert_scales[*expert];
    }
    chosen
}

fn choose_by_sigmoid<S: Simd>(
    simd: S,
    routing: Routing,
    scoring: &SigmoidScoring,
    scores: &[f32],
) -> Vec<(usize, f32)> {
    let mut weights = vec![0.0; scores.len()];
    let mut biased = scoring.selection_bias.clone();
    vectorized!(simd, {
        for (weights, scores) in weights.chunks_exact_mut(S::LANES).zip(scores.chunks_exact(S::LANES)) {
            simd.write(weights, sigmoid(simd, simd.read(scores)));
        }
        for (biased, weight) in biased.iter_mut().zip(&weights) {
            *biased += weight;
        }
    });

    let mut chosen = best(candidates(scoring, &biased), routing.top_k);
    let total: f32 = chosen.iter().map(|&(expert, _)| weights[expert]).sum();
    let divisor = if routing.normalize { total + SigmoidScoring::LEAST_TOTAL } else { 1.0 };
    for (expert, weight) in &mut chosen {
        *weight = weights[*expert] / divisor;
    }
    chosen
}

/// The experts of the best groups.
fn candidates(scoring: &SigmoidScoring, biased: &[f32]) -> Vec<Candidate> {
    let experts: Vec<Candidate> = biased.iter().copied().enumerate().collect();
    if scoring.top_groups == scoring.groups {
        return experts;
    }
    let groups: Vec<&[Candidate]> = experts.chunks(experts.len() / scoring.groups).collect();
    let sum_of_best_two = |group: &&[Candidate]| best(group.to_vec(), 2).iter().map(|&(_, biased)| biased).sum();
    let best_groups = best(groups.iter().map(sum_of_best_two).enumerate().collect(), scoring.top_groups);
    best_groups.into_iter().flat_map(|(group, _)| groups[group]).copied().collect()
}

/// The `count` best, in order.
fn best(mut candidates: Vec<Candidate>, count: usize) -> Vec<Candidate> {
    candidates.select_nth_unstable_by(count - 1, better_first);
    candidates.truncate(count);
    candidates.sort_unstable_by(better_first);
    candidates
}

fn better_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}
