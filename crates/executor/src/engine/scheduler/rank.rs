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
        /// A request that has waited this long in total is ranked above every priority, and is never displaced.
        max_wait: Option<Duration>,
        /// Whether a request that finds no free slot or blocks preempts requests of lower priority.
        displaces: bool,
    },
}

/// A class of work, and a priority within it.
pub(super) type Level = (Class, Urgency);

/// A sequence's position in the scheduling order. Lower ranks are served first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    class: Class,
    pub(super) urgency: Urgency,
    /// The tie-breaker within a level: the sequence's own arrival number, or that of another tenant's sequence which it
    /// was admitted ahead of.
    place: u64,
    pub(super) arrival: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Urgency {
    /// The sequence has waited for `max_wait`, and so is ranked above every priority.
    Aged,
    /// The bits of a non-negative float, which sort in the same order as the float.
    Priority(Reverse<u32>),
}

impl Rank {
    pub(super) fn new(request: &Request, arrival: u64, policy: QueuePolicy) -> Self {
        // Negative zero has different bits from zero, but must get the same rank.
        let has_priority = policy != QueuePolicy::Fcfs && request.priority > 0.0;
        let priority = if has_priority { request.priority.to_bits() } else { 0 };
        Self { class: request.class, urgency: Urgency::Priority(Reverse(priority)), place: arrival, arrival }
    }

    /// The rank without its order of arrival.
    pub(super) fn level(self) -> Level {
        (self.class, self.urgency)
    }

    /// Takes the queue position of `other`, which this sequence was admitted ahead of, so that its later arrival does
    /// not make it the first to be preempted.
    pub(super) fn take_place_of(&mut self, other: Self) {
        self.urgency = other.urgency;
        self.place = other.place;
    }

    pub(super) fn is_probe(self) -> bool {
        self.class == Class::Probe
    }

    pub(super) fn is_aged(self) -> bool {
        self.urgency == Urgency::Aged
    }

    pub(super) fn is_background(self) -> bool {
        self.class == Class::Background
    }

    /// Whether a waiting sequence of this rank may take the slot or the blocks of a running one.
    ///
    /// Background work can be preempted under any policy. An aged sequence gets the next free slot, but never one that
    /// is in use. A health probe never preempts.
    pub(super) fn may_preempt(self, other: Self, policy: QueuePolicy) -> bool {
        let outranks = matches!(policy, QueuePolicy::Priority { displaces: true, .. })
            && self.level() < other.level()
            && !(self.is_aged() || other.is_aged());
        !self.is_probe() && (outranks || (other.is_background() && !self.is_background()))
    }
}
