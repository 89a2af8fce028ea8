//! A model of step time as a function of the number of rows, measured on this model and device.

use std::time::Duration;

/// A step counts as short if it has at most this many rows beyond one per sequence. Reading the weights dominates its
/// time.
pub(super) const FEW_ROWS: usize = 8;
/// A time is trusted once it is the minimum of this many measurements. A single step may have been delayed, and a model
/// that seems slow may never be run again to correct that.
const STEPS_TO_TRUST: usize = 4;

/// A step must read the weights, and it must do each row's arithmetic. The two overlap, but not wholly.
///
/// Each of the two costs is taken to be 0 until it has been measured often enough.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StepCost {
    short_step: LeastTime,
    per_row: LeastTime,
}

/// The minimum of several timings, since noise only ever makes a timing longer.
#[derive(Clone, Copy, Debug, Default)]
struct LeastTime {
    seconds: f64,
    count: usize,
}

impl LeastTime {
    fn observe(&mut self, seconds: f64) {
        self.seconds = if self.count == 0 { seconds } else { self.seconds.min(seconds) };
        self.count += 1;
    }

    fn trusted(self) -> f64 {
        if self.count >= STEPS_TO_TRUST { self.seconds } else { 0.0 }
    }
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
        self.per_row.observe(seconds / rows as f64);
        if rows <= sequences + FEW_ROWS {
            self.short_step.observe(seconds);
        }
    }

    /// The seconds that a step takes.
    pub(crate) fn seconds(self, rows: usize) -> f64 {
        self.short_step.trusted().hypot(self.per_row() * rows as f64)
    }

    /// The time of the shortest step.
    pub(crate) fn short_step(self) -> Duration {
        Duration::from_secs_f64(self.short_step.trusted())
    }

    /// About how many rows a step can have before their arithmetic takes longer than reading the weights.
    pub(crate) fn free_rows(self) -> f64 {
        if self.per_row() > 0.0 { self.short_step.trusted() / self.per_row() } else { 0.0 }
    }

    /// The seconds that a row takes in a full step.
    pub(crate) fn per_row(self) -> f64 {
        self.per_row.trusted()
    }
}
