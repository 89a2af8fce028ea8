//! Decides whether drafts are worth giving up overlap for.
//!
//! A draft is made from a sequence's newest token, so it cannot be made while that token is in flight. Either the step is waited
//! for and the device idles, or the sequence sits out the next step, or it runs ahead without a draft. Only a pipelined proposer
//! has no such price, since its own steps are in flight meanwhile.

/// The share of a step's time that the device is taken to idle for, when the step is waited for.
const IDLE_SHARE: f64 = 0.125;

/// The tokens that a sequence is expected to gain from its next draft. `None` if it cannot have one.
pub(crate) type Gain = Option<f64>;

/// How a proposer's work fits in with the model's steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Guessing {
    /// It can guess for any sequence whose tokens are known, also while the model runs.
    Independent,
    /// It can guess only after a step that was waited for.
    AfterWaiting,
    /// It starts guessing right behind the model's step, and its last step is in flight while the model's next is submitted.
    Pipelined,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    /// The step is waited for, and every sequence may have a draft in the next.
    Wait,
    /// The next step overlaps it. Those that gain much from a draft sit that step out, and the rest run ahead.
    SitOut,
    /// The next step overlaps it, and every sequence runs ahead.
    RunAhead,
}

impl Pace {
    /// The pace for the sequences that a step is drawing for. The device is left idle only if most of them gain by that, and so
    /// does the whole. So one request with drafts never takes overlap from the others.
    pub(crate) fn choose(gains: &[Gain], guessing: Guessing) -> Self {
        if guessing == Guessing::Pipelined {
            // Those that cannot draft mostly have grammars, whose masks get more time when they run ahead.
            let can_half_draft = 2 * gains.iter().flatten().count() >= gains.len();
            let does_any_gain = gains.iter().flatten().any(|&gain| gain > 0.0);
            return if can_half_draft && does_any_gain { Self::Wait } else { Self::RunAhead };
        }
        // A single stream has nobody to hold up, and an estimate could only cost it a draft.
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
            // The draft must make up for the token of the step that is missed.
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
