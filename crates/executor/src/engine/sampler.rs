//! Turns a request's sampling settings and history into a `Draw`, the parameters with which the device samples a token.

use std::collections::BTreeMap;

use hilt_kernels::{Adjustment, Draw};

use crate::{Request, Sampling};

/// Biases and penalties saturate here, so that their sum is never positive infinity or NaN, which no device can rank.
const MAX_BIAS: f32 = 1e30;

#[derive(Clone)]
pub(crate) struct Sampler {
    settings: Sampling,
    /// The tokens whose logits may need changing.
    history: BTreeMap<u32, History>,
}

#[derive(Clone, Default)]
struct History {
    bias: f32,
    in_prompt: bool,
    in_output: u32,
}

impl Sampler {
    pub(crate) fn new(request: &Request) -> Self {
        let settings = request.sampling.clone();
        let mut history = BTreeMap::<u32, History>::new();
        for &(token, bias) in &settings.logit_bias {
            let total = &mut history.entry(token).or_default().bias;
            *total = (*total + bias).min(MAX_BIAS);
        }
        if settings.repetition_penalty != 1.0 {
            for &token in &*request.prompt {
                history.entry(token).or_default().in_prompt = true;
            }
        }
        Self { settings, history }
    }

    /// Whether a draw depends on the tokens drawn before it.
    pub(crate) fn has_penalties(&self) -> bool {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        (repetition_penalty, presence_penalty, frequency_penalty) != (1.0, 0.0, 0.0)
    }

    pub(crate) fn is_greedy(&self) -> bool {
        self.settings.temperature == 0.0
    }

    pub(crate) fn record(&mut self, token: u32) {
        if self.has_penalties() {
            self.history.entry(token).or_default().in_output += 1;
        }
    }

    /// The sampling parameters for the token at `position`, excluding the tokens in `banned`. That list must be sorted
    /// and have no repeats.
    pub(crate) fn draw(&self, position: usize, banned: &[u32]) -> Draw {
        let Sampling { temperature, top_k, top_p, min_p, seed, choice, .. } = self.settings;
        let bans = banned.iter().map(|&token| Adjustment { token, repetition_penalty: 1.0, bias: f32::NEG_INFINITY });
        let allowed = self.history.iter().filter(|(token, _)| banned.binary_search(token).is_err());
        let adjustments = allowed.map(|(&token, history)| self.adjust(token, history)).chain(bans).collect();
        Draw { mask: None, adjustments, temperature, top_k, top_p, min_p, noise: noise(seed, choice, position) }
    }

    fn adjust(&self, token: u32, history: &History) -> Adjustment {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        let count = history.in_output as f32;
        let penalty = presence_penalty * count.min(1.0) + frequency_penalty * count;
        Adjustment {
            token,
            repetition_penalty: if history.in_prompt || count > 0.0 { repetition_penalty } else { 1.0 },
            bias: history.bias - penalty.clamp(-MAX_BIAS, MAX_BIAS),
        }
    }
}

/// A uniform random number in `[0, 1)`. The function is stateless, so batching and preemption cannot change it.
fn noise(seed: u64, choice: u32, position: usize) -> f64 {
    // One round of SplitMix64 for each input.
    let mix = |state: u64, input: u64| {
        let z = (state ^ input).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    };
    let bits = [seed, choice.into(), position as u64].into_iter().fold(0, mix);
    (bits >> 11) as f64 / (1_u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn penalties_count_the_output_and_repetition_the_prompt_too() {
        let sampling = Sampling {
            repetition_penalty: 1.5,
            presence_penalty: 0.5,
            frequency_penalty: 0.25,
            logit_bias: vec![(2, 10.0), (4, 3.0), (5, 1.0)],
            ..Sampling::default()
        };
        let mut sampler = Sampler::new(&Request { sampling, ..Request::new([1, 2]) });
        for token in [2, 3, 3] {
            sampler.record(token);
        }
        let adjustments = sampler.draw(5, &[5]).adjustments;
        let got: Vec<_> = adjustments.iter().map(|a| (a.token, a.repetition_penalty, a.bias)).collect();
        assert_eq!(got, [(1, 1.5, 0.0), (2, 1.5, 9.25), (3, 1.5, -1.0), (4, 1.0, 3.0), (5, 1.0, f32::NEG_INFINITY)]);
    }

    #[test]
    fn noise_is_uniform_along_each_input() {
        let along: [fn(u32) -> f64; 3] = [|i| noise(i.into(), 0, 0), |i| noise(0, i, 0), |i| noise(0, 0, i as usize)];
        for noise in along {
            let mut buckets = [0; 10];
            for i in 0..10_000 {
                buckets[(noise(i) * 10.0) as usize] += 1;
            }
            assert!(buckets.iter().all(|count| (900..1100).contains(count)), "{buckets:?}");
        }
    }
}
