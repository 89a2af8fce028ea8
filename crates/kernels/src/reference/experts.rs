//! The reference's mixture of experts.

use super::arithmetic::{ranked, relu_squared, sigmoid};
use super::matrix::Matrix;
use crate::{Expert, Router, Routing, Scoring, SigmoidScoring};

/// The reference's experts of one layer.
pub struct Experts {
    pub(super) experts: Vec<Expert<Matrix>>,
    /// The layer-wide index of this rank's first expert. Other ranks may have the rest.
    pub(super) first: usize,
    pub(super) routing: Routing,
    pub(super) router: Router,
    pub(super) has_relu_squared: bool,
}

impl Experts {
    /// Adds to `out` the weighted outputs of the experts that a row's `scores` choose.
    pub(super) fn mix(&self, x: &[f32], scores: &[f32], out: &mut [f32]) {
        let chosen = match &self.router.scoring {
            Scoring::Softmax => self.routing.choose(scores),
            Scoring::Sigmoid(scoring) => choose_by_sigmoid(self.routing, scoring, scores),
        };
        for (index, weight) in chosen {
            let Some(Expert { gate_up, down }) = index.checked_sub(self.first).and_then(|own| self.experts.get(own))
            else {
                continue;
            };
            let mut inner = gate_up.apply(x);
            if self.has_relu_squared {
                relu_squared(&mut inner);
            }
            for (out, y) in out.iter_mut().zip(down.apply(&inner)) {
                *out += weight * self.router.expert_scales[index] * y;
            }
        }
    }
}

/// The chosen experts and their weights, best first.
fn choose_by_sigmoid(routing: Routing, scoring: &SigmoidScoring, scores: &[f32]) -> Vec<(usize, f32)> {
    let weights: Vec<f32> = scores.iter().map(|&score| sigmoid(score.into()) as f32).collect();
    let biased: Vec<f32> = weights.iter().zip(&scoring.selection_bias).map(|(weight, bias)| weight + bias).collect();

    let group_len = scores.len() / scoring.groups;
    let sum_of_best_two = |group: &[f32]| ranked(group).into_iter().take(2).map(|index| group[index]).sum();
    let group_scores: Vec<f32> = biased.chunks(group_len).map(sum_of_best_two).collect();
    let best_groups = &ranked(&group_scores)[..scoring.top_groups];

    let mut chosen = ranked(&biased);
    chosen.retain(|expert| best_groups.contains(&(expert / group_len)));
    chosen.truncate(routing.top_k);
    let total: f32 = chosen.iter().map(|&expert| weights[expert]).sum();
    let divisor = if routing.normalize { total + SigmoidScoring::LEAST_TOTAL } else { 1.0 };
    chosen.into_iter().map(|expert| (expert, weights[expert] / divisor)).collect()
}
