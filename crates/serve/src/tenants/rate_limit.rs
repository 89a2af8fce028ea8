//! Per-minute rate limits, as token buckets. A bucket holds one minute's allowance and refills at a steady rate.
//!
//! A reply's length is unknown when its request is admitted, so unlike the usual token bucket, this one can go into
//! debt.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use hilt_protocol::{ApiError, ErrorKind};

const MINUTE: Duration = Duration::from_secs(60);

/// A token bucket that stores only its usage and is passed its limit on each call, so a changed limit applies
/// immediately.
#[derive(Default)]
pub(super) struct TokenBucket {
    used: f64,
    /// When `used` was last updated.
    updated: Option<Instant>,
}

/// What is left of one limit.
#[derive(Debug, PartialEq)]
pub(crate) struct Allowance {
    pub(crate) limit: u64,
    pub(crate) remaining: u64,
    /// How long until the bucket is full again.
    pub(crate) reset: Duration,
}

/// A refusal, and how long until the same request would be let in.
pub(crate) struct RateLimited {
    pub(crate) error: ApiError,
    pub(crate) wait: Duration,
}

impl RateLimited {
    /// `unit` is `requests` or `tokens`.
    pub(super) fn new(tenant: &str, unit: &str, limit: NonZeroU64, wait: Duration) -> Self {
        let seconds = (wait.as_secs_f64() * 10.0).ceil() / 10.0;
        let cause =
            format!("the tenant `{tenant}` is at its limit of {limit} {unit} per minute; try again in {seconds}s");
        Self { error: ApiError::new(ErrorKind::Overloaded, cause), wait }
    }
}

impl TokenBucket {
    /// Takes `amount`, or returns how long until that is possible. Taking 0 requires room for 1, and taking more than
    /// the bucket's capacity requires a full bucket.
    pub(super) fn take(&mut self, amount: usize, limit: NonZeroU64, now: Instant) -> Result<(), Duration> {
        self.refill(limit, now);
        let needed = (amount as u64).clamp(1, limit.get());
        let lacking = self.used - (limit.get() - needed) as f64;
        if lacking > 0.0 {
            return Err(time_to_refill(lacking, limit));
        }
        self.used += amount as f64;
        Ok(())
    }

    /// Takes `amount`, even into debt.
    pub(super) fn charge(&mut self, amount: usize, limit: NonZeroU64, now: Instant) {
        self.refill(limit, now);
        self.used += amount as f64;
    }

    pub(super) fn allowance(&mut self, limit: NonZeroU64, now: Instant) -> Allowance {
        self.refill(limit, now);
        let remaining = limit.get().saturating_sub(self.used.ceil() as u64);
        Allowance { limit: limit.get(), remaining, reset: time_to_refill(self.used, limit) }
    }

    fn refill(&mut self, limit: NonZeroU64, now: Instant) {
        let last = self.updated.unwrap_or(now);
        let minutes = now.saturating_duration_since(last).div_duration_f64(MINUTE);
        self.used = (self.used - minutes * limit.get() as f64).max(0.0);
        self.updated = Some(last.max(now));
    }
}

/// The time to refill `amount`, rounded up to a millisecond so that a client that waits this long is admitted.
fn time_to_refill(amount: f64, limit: NonZeroU64) -> Duration {
    let millis = amount * MINUTE.as_millis() as f64 / limit.get() as f64;
    Duration::from_millis(millis.ceil() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: NonZeroU64 = NonZeroU64::new(120).unwrap();

    #[test]
    fn a_minutes_worth_can_be_taken_at_once_and_comes_back_evenly() {
        let (mut bucket, start) = (TokenBucket::default(), Instant::now());
        let after = |seconds| start + Duration::from_secs(seconds);
        assert_eq!(bucket.take(120, LIMIT, start), Ok(()));
        assert_eq!(bucket.take(30, LIMIT, start), Err(Duration::from_secs(15)));
        assert_eq!(bucket.take(30, LIMIT, after(15)), Ok(()));
        let allowance = Allowance { limit: 120, remaining: 60, reset: Duration::from_secs(30) };
        assert_eq!(bucket.allowance(LIMIT, after(45)), allowance);
        assert_eq!(bucket.allowance(LIMIT, after(9000)).remaining, 120);
    }

    #[test]
    fn more_than_the_limit_needs_a_full_bucket_and_leaves_a_debt() {
        let (mut bucket, start) = (TokenBucket::default(), Instant::now());
        bucket.charge(30, LIMIT, start);
        assert_eq!(bucket.take(239, LIMIT, start), Err(Duration::from_secs(15)));
        let later = start + Duration::from_secs(15);
        assert_eq!(bucket.take(239, LIMIT, later), Ok(()));
        assert_eq!(bucket.take(0, LIMIT, later), Err(MINUTE));
    }
}
