//! What a step of some number of rows takes, as measured on this model and this device.

use std::time::Duration;

/// A step must read the weights, and it must do each row's arithmetic. The two overlap, but not wholly.
///
/// Noise only ever adds time, so both are the least that has been seen.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StepCost {
    /// The seconds of the shortest step, and the fewest that a step has taken for each of its rows.
    least: Option<(f64, f64)>,
}

impl StepCost {
    pub(crate) fn observe(&mut self, rows: usize, elapsed: Duration) {
        let seconds = elapsed.as_secs_f64().max(1e-9);
        let per_row = seconds / rows as f64;
        let (least_step, least_per_row) = self.least.unwrap_or((seconds, per_row));
        self.least = Some((least_step.min(seconds), least_per_row.min(per_row)));
    }

    /// The seconds that a step takes. It is 0 until one has been timed.
    pub(crate) fn seconds(self, rows: usize) -> f64 {
        self.least.map_or(0.0, |(step, per_row)| step.hypot(per_row * rows as f64))
    }

    /// About how many rows a step can have before their arithmetic takes longer than reading the weights.
    pub(crate) fn free_rows(self) -> usize {
        self.least.map_or(0, |(step, per_row)| (step / per_row) as usize)
    }

    /// The seconds that a row takes in a full step.
    pub(crate) fn per_row(self) -> f64 {
        self.least.map_or(0.0, |(_, per_row)| per_row)
    }
}
