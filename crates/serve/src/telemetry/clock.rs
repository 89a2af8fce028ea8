//! Converts `Instant`s to timestamps that are meaningful outside this process.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use rustix::time::{ClockId, clock_gettime};

/// The reading of the system's monotonic clock at that instant, which processes on one host share.
pub(crate) fn monotonic(instant: Instant) -> Duration {
    // An `Instant` wraps that clock's reading but does not expose it. Using a single anchor keeps the differences
    // between results exact.
    static ANCHOR: LazyLock<(Instant, Duration)> =
        LazyLock::new(|| (Instant::now(), clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()));
    let (anchor, reading) = *ANCHOR;
    (reading + instant.saturating_duration_since(anchor)).saturating_sub(anchor.saturating_duration_since(instant))
}

/// The time of day at an instant in the past.
pub(super) fn wall_clock(instant: Instant) -> SystemTime {
    SystemTime::now() - instant.elapsed()
}
