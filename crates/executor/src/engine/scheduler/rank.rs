//! The order in which requests are served.

use std::cmp::Reverse;
use std::time::Duration;

use crate::{Class, Request};

/// How the queue is ordered, within each [`Class`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueuePolicy {
    /// By arrival. Priorities are ignored.
    #[default]
    Fcfs,
    /// By priority, and then by arrival.
    Priority {
        /// A request that has waited this long in all goes before every priority, and is never displaced.
        max_wait: Option<Duration>,
        /// Whether a request that finds no slot or no blocks takes those of lower priorities.
        displaces: bool,
    },
}

/// Lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub(super) standing: (Class, Urgency),
    pub(super) arrival: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Urgency {
    Aged,
    /// The bits of a float that is not negative, which order as it does.
    Priority(Reverse<u32>),
}

impl Rank {
    pub(super) fn new(request: &Request, arrival: u64, policy: QueuePolicy) -> Self {
        let counts = policy != QueuePolicy::Fcfs && request.priority > 0.0;
        let priority = if counts { request.priority.to_bits() } else { 0 };
        Self { standing: (request.class, Urgency::Priority(Reverse(priority))), arrival }
    }

    pub(super) fn is_probe(self) -> bool {
        self.standing.0 == Class::Probe
    }

    pub(super) fn is_aged(self) -> bool {
        self.standing.1 == Urgency::Aged
    }

    pub(super) fn is_background(self) -> bool {
        self.standing.0 == Class::Background
    }

    /// Background work yields under any policy. Ageing earns the next slot, and not another's. Nor does a probe cost
    /// anyone their work.
    pub(super) fn may_displace(self, other: Self, policy: QueuePolicy) -> bool {
        let outranks = matches!(policy, QueuePolicy::Priority { displaces: true, .. })
            && self.standing < other.standing
            && !(self.is_aged() || other.is_aged());
        !self.is_probe() && (outranks || (other.is_background() && !self.is_background()))
    }
}
