//! Estimates the acceptance rate of draft tokens from the probability that the draft model gave them.

/// The number of bins that draft probabilities are sorted into.
const BINS: usize = 8;
/// The weight of the prior, as a number of guesses.
const PRIOR_WEIGHT: f64 = 4.0;
/// The acceptance rate that is assumed before any guess has been scored.
const PRIOR_RATE: f64 = 0.6;
/// Each count is multiplied by this after every step. So the rates follow the traffic, and a draft model that stopped
/// paying off is retried from time to time.
const DECAY: f64 = 0.995;

#[derive(Default)]
pub(super) struct Acceptance {
    by_confidence: [Tally; BINS],
    overall: Tally,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    right: f64,
    guesses: f64,
}

impl Tally {
    fn rate(self, prior: f64) -> f64 {
        (self.right + PRIOR_WEIGHT * prior) / (self.guesses + PRIOR_WEIGHT)
    }
}

impl Acceptance {
    /// The chance that a guess is right, before it is made.
    pub(super) fn overall(&self) -> f64 {
        self.overall.rate(PRIOR_RATE)
    }

    /// The chance that a guess is right, given that the draft model gave it the probability `confidence`.
    pub(super) fn given(&self, confidence: f64) -> f64 {
        let prior = confidence.max(self.overall());
        self.by_confidence[bin(confidence)].rate(prior)
    }

    pub(super) fn record(&mut self, confidence: f64, was_right: bool) {
        for tally in [&mut self.by_confidence[bin(confidence)], &mut self.overall] {
            tally.right += f64::from(u8::from(was_right));
            tally.guesses += 1.0;
        }
    }

    /// Decays the counts by one step.
    pub(super) fn decay(&mut self) {
        for tally in self.by_confidence.iter_mut().chain([&mut self.overall]) {
            tally.right *= DECAY;
            tally.guesses *= DECAY;
        }
    }
}

fn bin(confidence: f64) -> usize {
    ((confidence * BINS as f64) as usize).min(BINS - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_follow_what_happens_and_are_forgotten_in_time() {
        let mut acceptance = Acceptance::default();
        for _ in 0..100 {
            acceptance.record(0.95, true);
            for _ in 0..4 {
                acceptance.record(0.1, false);
            }
        }
        assert!(acceptance.given(1.0) > 0.95 && acceptance.given(0.05) < 0.01);
        assert!((acceptance.overall() - 0.2).abs() < 0.01);
        for _ in 0..2000 {
            acceptance.decay();
        }
        assert!((acceptance.overall() - PRIOR_RATE).abs() < 0.01);
    }
}
