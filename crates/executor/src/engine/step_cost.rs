//! What a step of some number of rows takes, as measured on this model and this device.

use std::time::Duration;

/// A step with at most this many rows beyond one for each sequence is short. Its time is mostly that of the weights.
pub(super) const FEW_ROWS: usize = 8;
/// The time of short steps is trusted after this many. A single one may have been held up, and a model that seems slow may
/// never be run again to show otherwise.
const SHORT_STEPS_TO_TRUST: usize = 4;

/// A step must read the weights, and it must do each row's arithmetic. The two overlap, but not wholly.
///
/// Noise only ever adds time, so each is the least that has been seen. Until then it is taken to be 0.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StepCost {
    /// The seconds of the shortest of the short steps.
    shortest: Option<f64>,
    short_steps: usize,
    /// The fewest seconds that a step has taken for each of its rows.
    per_row: Option<f64>,
}

/// How large a step is.
#[derive(Clone, Copy)]
pub(crate) struct StepSize {
    pub(crate) sequences: usize,
    pub(crate) rows: usize,
}

impl StepCost {
    pub(crate) fn observe(&mut self, StepSize { sequences, rows }: StepSize, elapsed: Duration) {
        let seconds = elapsed.as_secs_f64().max(1e-9);
        let least = |known: Option<f64>, new: f64| Some(known.map_or(new, |known| known.min(new)));
        self.per_row = least(self.per_row, seconds / rows as f64);
        if rows <= sequences + FEW_ROWS {
            self.shortest = least(self.shortest, seconds);
            self.short_steps += 1;
        }
    }

    /// The seconds that a step takes.
    pub(crate) fn seconds(self, rows: usize) -> f64 {
        self.reading_weights().hypot(self.per_row() * rows as f64)
    }

    /// About how many rows a step can have before their arithmetic takes longer than reading the weights.
    pub(crate) fn free_rows(self) -> f64 {
        self.per_row.map_or(0.0, |per_row| self.reading_weights() / per_row)
    }

    /// The seconds that a row takes in a full step.
    pub(crate) fn per_row(self) -> f64 {
        self.per_row.unwrap_or(0.0)
    }

    fn reading_weights(self) -> f64 {
        self.shortest.filter(|_| self.short_steps >= SHORT_STEPS_TO_TRUST).unwrap_or(0.0)
    }
}
