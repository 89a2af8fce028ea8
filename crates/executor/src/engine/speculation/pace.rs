//! Decides whether drafts are worth giving up overlap for.
//!
//! A draft needs the sequence's newest token, so it cannot be made while that token is in flight. There are three
//! options: the host waits for the step and the device idles, the sequence skips the next step, or the sequence runs
//! ahead without a draft. Only a pipelined proposer avoids this cost, since its own steps keep the device busy
//! meanwhile.

/// The assumed device idle time when the host waits for a step, as a fraction of the step's time.
const IDLE_SHARE: f64 = 0.125;

/// The tokens that a sequence is expected to gain from its next draft. `None` if it cannot have one.
pub(crate) type Gain = Option<f64>;

/// How a proposer's work fits in with the model's steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Guessing {
    /// The proposer can draft for any sequence whose tokens are known, even while the model runs.
    Independent,
    /// The proposer can draft only after the host has waited for the model's step.
    AfterWaiting,
    /// The proposer starts right behind the model's step, and its last step is still in flight when the model's next is
    /// submitted.
    Pipelined,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    /// The step is waited for, and every sequence may have a draft in the next.
    Wait,
    /// The next step overlaps this one. Sequences that gain much from a draft skip that step, and the rest run ahead.
    SitOut,
    /// The next step overlaps this one, and every sequence runs ahead without a draft.
    RunAhead,
}

impl Pace {
    /// Chooses the pace for the sequences that a step is sampling tokens for. The device is left idle only if that
    /// benefits both most of the sequences and the batch as a whole. So a single request with drafts never costs the
    /// others their overlap.
    pub(crate) fn choose(gains: &[Gain], guessing: Guessing) -> Self {
        if guessing == Guessing::Pipelined {
            // Most sequences that cannot draft have grammars, and running ahead gives their masks more time.
            let can_half_draft = 2 * gains.iter().flatten().count() >= gains.len();
            let does_any_gain = gains.iter().flatten().any(|&gain| gain > 0.0);
            return if can_half_draft && does_any_gain { Self::Wait } else { Self::RunAhead };
        }
        // A lone sequence delays no others, and a wrong estimate of its gain could only cost it a draft.
        if let [Some(_)] = gains {
            return Self::Wait;
        }
        let overlapping = if guessing == Guessing::Independent { Self::SitOut } else { Self::RunAhead };
        let rate = |pace: Self| gains.iter().map(|&gain| pace.tokens_per_step(gain)).sum::<f64>();
        let gains_by_waiting = |gain: &&Gain| Self::Wait.tokens_per_step(**gain) > overlapping.tokens_per_step(**gain);
        let is_for_most = 2 * gains.iter().filter(gains_by_waiting).count() > gains.len();
        if is_for_most && rate(Self::Wait) > rate(overlapping) { Self::Wait } else { overlapping }
    }

    /// Whether a sequence is to be offered a draft in its next step.
    pub(crate) fn allows_draft(self, gain: Gain) -> bool {
        match self {
            Self::Wait => true,
            // The draft must gain more than the one token that the sequence loses by skipping a step.
            Self::SitOut => gain.is_some_and(|gain| gain > 1.0),
            Self::RunAhead => false,
        }
    }

    fn tokens_per_step(self, gain: Gain) -> f64 {
        let with_draft = 1.0 + gain.unwrap_or(0.0);
        match self {
            Self::Wait => with_draft / (1.0 + IDLE_SHARE),
            _ if self.allows_draft(gain) => with_draft / 2.0,
            _ => 1.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Guessing::*;
    use super::*;

    #[test]
    fn a_pipelined_proposer_guesses_if_any_sequence_gains_and_half_could() {
        assert_eq!(Pace::choose(&[None, Some(0.0), Some(0.1)], Pipelined), Pace::Wait);
        assert_eq!(Pace::choose(&[Some(0.0)], Pipelined), Pace::RunAhead);
        assert_eq!(Pace::choose(&[None, None, Some(3.0)], Pipelined), Pace::RunAhead);
    }

    #[test]
    fn a_step_is_waited_for_if_it_has_one_stream_or_most_gain_more_from_drafts_than_from_overlap() {
        assert_eq!(Pace::choose(&[Some(0.0)], Independent), Pace::Wait);
        assert_eq!(Pace::choose(&[Some(1.5); 64], Independent), Pace::Wait);
        assert_eq!(Pace::choose(&[Some(3.0), Some(0.5), None], Independent), Pace::Wait);
        for gains in [&[][..], &[None], &[Some(0.1); 2]] {
            assert_eq!(Pace::choose(gains, Independent), Pace::SitOut);
            assert!(!gains.iter().any(|&gain| Pace::SitOut.allows_draft(gain)));
        }
    }

    #[test]
    fn one_sequence_among_others_sits_out_for_its_draft_if_it_can() {
        for others in [1, 3, 31] {
            let gains = [vec![Some(3.0)], vec![Some(0.0); others]].concat();
            assert_eq!(
                [Independent, AfterWaiting].map(|guessing| Pace::choose(&gains, guessing)),
                [Pace::SitOut, Pace::RunAhead]
            );
        }
        assert_eq!([Pace::SitOut, Pace::RunAhead].map(|pace| pace.allows_draft(Some(3.0))), [true, false]);
    }
}
