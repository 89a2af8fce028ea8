//! Lets several engines share one processor or one GPU, by taking turns.
//!
//! This is weighted fair queuing. Each engine has a virtual time, which grows by the time that it holds the turn,
//! divided by the weight of its most urgent request. The engine with the lowest virtual time goes next. So engines with
//! equal priorities get equal shares of the time however long their steps are, and a low priority gets less but never
//! starves.

use std::fmt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::{Class, Request};

/// The weight doubles this many times from priority 0 to priority 1.
const DOUBLINGS: f32 = 8.0;
/// An engine that has waited this long goes next, whatever its weight.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// An engine that has held the turn this long may have hung, so it loses the turn. That is longer than any planned step.
const LONGEST_TURN: Duration = Duration::from_secs(5);
/// How often a waiting engine checks for `LONGEST_WAIT` and `LONGEST_TURN`, since no notification signals them.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A shared time-slicing scheduler. Engines that are given clones of the same `Turns` never compute at the same time.
#[derive(Clone, Default)]
pub struct Turns(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    holder: Option<Claim>,
    waiting: Vec<Claim>,
    /// The least virtual time of any engine that had work, when the turn was last taken.
    virtual_now: f64,
    seats: u64,
}

#[derive(Clone, Copy)]
struct Claim {
    seat: u64,
    virtual_time: f64,
    /// When the engine began to wait for the turn, or to hold it.
    since: Instant,
}

impl State {
    /// The seat that may take the turn now, if any may.
    fn next_seat(&self) -> Option<u64> {
        if self.holder.is_some_and(|holder| holder.since.elapsed() < LONGEST_TURN) {
            return None;
        }
        let overdue = self.waiting.iter().find(|claim| claim.since.elapsed() >= LONGEST_WAIT);
        let furthest_behind = self.waiting.iter().min_by(|a, b| a.virtual_time.total_cmp(&b.virtual_time));
        overdue.or(furthest_behind).map(|claim| claim.seat)
    }
}

impl Turns {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PartialEq for Turns {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Turns {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Turns")
    }
}

/// A request's weight in the sharing of device time. The default priority has weight 1.
pub(crate) fn weight(class: Class, priority: f32) -> f32 {
    let priority = match class {
        Class::Probe => 1.0,
        Class::Interactive => priority,
        Class::Background => 0.0,
    };
    (DOUBLINGS * (priority - Request::DEFAULT_PRIORITY)).exp2()
}

/// One engine's handle for taking turns. Dropping it gives up the turn.
pub(crate) struct Seat {
    turns: Turns,
    id: u64,
    virtual_time: f64,
    /// The weight of its latest turn.
    weight: f32,
    /// When the current turn began. It is set while the engine has work.
    turn: Option<Instant>,
}

impl Seat {
    /// If `turns` is `None`, the engine has the device to itself and never waits.
    pub(crate) fn new(turns: Option<Turns>) -> Self {
        let turns = turns.unwrap_or_default();
        let id = {
            let mut state = turns.state();
            state.seats += 1;
            state.seats
        };
        Self { turns, id, virtual_time: 0.0, weight: 1.0, turn: None }
    }

    /// Waits for the turn. If this engine already holds it, it first yields to any engine with a lower virtual time.
    pub(crate) fn take_turn(&mut self, weight: f32) {
        let turns = self.turns.clone();
        let mut state = turns.state();
        self.end_turn(&mut state);
        self.set_weight(weight, state.virtual_now);
        let claim = Claim { seat: self.id, virtual_time: self.virtual_time, since: Instant::now() };
        state.waiting.push(claim);
        if state.next_seat() != Some(self.id) {
            turns.0.changed.notify_all();
        }
        while state.next_seat() != Some(self.id) {
            state = turns.0.changed.wait_timeout(state, POLL_INTERVAL).unwrap_or_else(PoisonError::into_inner).0;
        }
        let now = Instant::now();
        // If this engine goes first only because it is overdue, drop its lead in virtual time, which would otherwise
        // grow without bound.
        self.virtual_time = state.waiting.iter().map(|waiting| waiting.virtual_time).fold(f64::INFINITY, f64::min);
        state.waiting.retain(|waiting| waiting.seat != self.id);
        state.holder = Some(Claim { since: now, ..claim });
        state.virtual_now = self.virtual_time;
        self.turn = Some(now);
    }

    /// Sets the weight for the next turn, and adjusts the virtual time. Idle time earns no credit. If the weight rises,
    /// the previous turn is recharged at the higher weight, so that an urgent request does not pay for a less urgent
    /// one's turn.
    fn set_weight(&mut self, weight: f32, virtual_now: f64) {
        let lead = (self.virtual_time - virtual_now).max(0.0);
        self.virtual_time = virtual_now + lead * f64::from((self.weight / weight).min(1.0));
        self.weight = weight;
    }

    /// Gives up the turn, since it has no more work.
    pub(crate) fn leave(&mut self) {
        let turns = self.turns.clone();
        if self.end_turn(&mut turns.state()) {
            turns.0.changed.notify_all();
        }
    }

    /// Ends the current turn. Returns false if the engine held none.
    fn end_turn(&mut self, state: &mut State) -> bool {
        let Some(since) = self.turn.take() else { return false };
        // A turn that kept nobody waiting costs nothing.
        if !state.waiting.is_empty() {
            self.virtual_time += since.elapsed().as_secs_f64() / f64::from(self.weight);
        }
        state.holder.take_if(|holder| holder.seat == self.id);
        true
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.leave();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    fn claim(seat: u64, virtual_time: f64, age: Duration) -> Claim {
        Claim { seat, virtual_time, since: Instant::now() - age }
    }

    #[test]
    fn the_engine_that_is_furthest_behind_goes_next_unless_another_is_overdue() {
        let mut state =
            State { waiting: vec![claim(1, 9.0, Duration::ZERO), claim(2, 3.0, Duration::ZERO)], ..State::default() };
        assert_eq!(state.next_seat(), Some(2));
        state.waiting[0] = claim(1, 9.0, LONGEST_WAIT);
        assert_eq!(state.next_seat(), Some(1));
    }

    #[test]
    fn an_engine_that_hangs_loses_the_turn() {
        let mut state = State { waiting: vec![claim(1, 0.0, Duration::ZERO)], ..State::default() };
        state.holder = Some(claim(2, 0.0, Duration::ZERO));
        assert_eq!(state.next_seat(), None);
        state.holder = Some(claim(2, 0.0, LONGEST_TURN));
        assert_eq!(state.next_seat(), Some(1));
    }

    /// A seat that has had a turn of 100 seconds at this weight, while so many others waited.
    fn after_a_turn(weight: f32, others: u64) -> Seat {
        let mut seat = Seat::new(None);
        seat.turns.state().waiting.extend((0..others).map(|other| claim(100 + other, 0.0, Duration::ZERO)));
        seat.weight = weight;
        seat.turn = Some(Instant::now() - Duration::from_secs(100));
        seat.leave();
        seat
    }

    fn doublings(seat: &Seat) -> f64 {
        (seat.virtual_time / 100.0).log2().round()
    }

    #[test]
    fn a_turn_costs_more_at_a_lower_priority_and_nothing_if_nobody_waits() {
        let cost = |class, priority| doublings(&after_a_turn(weight(class, priority), 1));
        assert_eq!([0.0, 0.5, 0.75].map(|priority| cost(Class::Interactive, priority)), [4.0, 0.0, -2.0]);
        assert_eq!([Class::Background, Class::Probe].map(|class| cost(class, 0.5)), [4.0, -4.0]);
        assert_eq!(after_a_turn(1.0, 0).virtual_time, 0.0);
    }

    #[test]
    fn an_urgent_request_does_not_pay_for_the_turn_of_a_background_one() {
        let mut seat = after_a_turn(weight(Class::Background, 0.5), 1);
        seat.set_weight(weight(Class::Interactive, 1.0), 0.0);
        assert_eq!(doublings(&seat), -4.0);
    }

    #[test]
    fn no_two_engines_compute_at_once() {
        let turns = Turns::default();
        let computing = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            for index in 0..3 {
                let (mut seat, computing) = (Seat::new(Some(turns.clone())), &computing);
                scope.spawn(move || {
                    for step in 0..300 {
                        seat.take_turn(1.0);
                        assert_eq!(computing.fetch_add(1, Ordering::SeqCst), 0);
                        std::thread::yield_now();
                        computing.fetch_sub(1, Ordering::SeqCst);
                        if step % 7 == index {
                            seat.leave();
                        }
                    }
                });
            }
        });
    }
}
