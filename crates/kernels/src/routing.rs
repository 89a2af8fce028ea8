//! How a token's experts are chosen and weighed.

use crate::DeviceError;

/// Routing by a softmax of the router's scores. A [`Router`] describes the other kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Routing {
    /// A token goes to this many of the best-scored experts. Ties go to the lower index.
    pub top_k: usize,
    /// Whether the weights are a softmax over the chosen experts alone, rather than over all.
    pub normalize: bool,
}

impl Routing {
    /// The chosen experts and their weights, best first.
    pub(crate) fn choose(self, scores: &[f32]) -> Vec<(usize, f32)> {
        let mut ranked: Vec<(usize, f32)> = scores.iter().copied().enumerate().collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let best = ranked[0].1;
        let weigh = |score: f32| (score - best).exp();
        let rivals = if self.normalize { self.top_k } else { scores.len() };
        let total: f32 = ranked[..rivals].iter().map(|&(_, score)| weigh(score)).sum();
        ranked[..self.top_k].iter().map(|&(expert, score)| (expert, weigh(score) / total)).collect()
    }
}

/// What a layer of experts does beyond its [`Routing`].
#[derive(Clone, Debug, PartialEq)]
pub struct Router {
    /// How the router's scores become choices and weights.
    pub scoring: Scoring,
    /// For each expert, what its weight is multiplied by at the end.
    pub expert_scales: Vec<f32>,
}

/// How a router's scores become choices and weights.
#[derive(Clone, Debug, PartialEq)]
pub enum Scoring {
    /// As [`Routing`] describes.
    Softmax,
    /// An expert's weight is the sigmoid of its score. [`Routing::normalize`] makes the chosen weights add up to 1.
    Sigmoid(SigmoidScoring),
}

/// How experts are chosen when their weights are sigmoids, as in DeepSeek-V3 and the models that follow it.
#[derive(Clone, Debug, PartialEq)]
pub struct SigmoidScoring {
    /// For each expert, what is added to its weight to rank it. It never enters the weight itself.
    pub selection_bias: Vec<f32>,
    /// The experts are in this many equal groups of neighbours.
    pub groups: usize,
    /// Experts are chosen only from this many groups. A group is ranked by the sum of its best two.
    pub top_groups: usize,
}

impl SigmoidScoring {
    /// Added to the total of the chosen weights, which may all have underflowed.
    pub(crate) const LEAST_TOTAL: f32 = 1e-20;
}

impl Router {
    /// The router of experts that have only a [`Routing`].
    pub(crate) fn softmax(experts: usize) -> Self {
        Self { scoring: Scoring::Softmax, expert_scales: vec![1.0; experts] }
    }

    /// Refuses a router that does not fit this many experts, or could not choose `top_k` of them.
    pub(crate) fn check(&self, experts: usize, routing: Routing) -> Result<(), DeviceError> {
        let scoring_fits = match &self.scoring {
            Scoring::Softmax => true,
            Scoring::Sigmoid(SigmoidScoring { selection_bias, groups, top_groups }) => {
                selection_bias.len() == experts
                    && experts.is_multiple_of(*groups)
                    && (1..=*groups).contains(top_groups)
                    && (top_groups == groups || experts / groups >= 2)
                    && experts / groups * top_groups >= routing.top_k
            }
        };
        if scoring_fits && self.expert_scales.len() == experts {
            return Ok(());
        }
        Err(DeviceError::Unsupported(format!("the router cannot choose {} of {experts} experts", routing.top_k)))
    }
}
