//! Decides which inputs a step computes. Like the scheduler of generation, it has no tensors and no I/O.
//!
//! The most urgent requests go first, and a step includes no less urgent work, which would only make it longer. Among
//! equally urgent requests, the least served tenant goes first. Within a tenant, steps alternate between first come,
//! first served and shortest first. So a large request neither blocks a short query nor starves.

use std::collections::HashSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::fair_share::{AccountId, FairShares};
use crate::{Class, PoolingInput, PoolingRequest, Timeline, turns};

/// A request, with what has been computed of it. `T` is where its answer goes.
pub(super) struct Pending<T> {
    pub(super) answer_to: T,
    pub(super) request: PoolingRequest,
    /// The vectors of the inputs computed so far, in order.
    pub(super) vectors: Vec<Vec<f32>>,
    pub(super) timeline: Timeline,
    /// The total tokens of the inputs not yet computed.
    tokens_left: usize,
    /// The tenant's fair-share account. It is set when the request joins the queue.
    account: Option<AccountId>,
}

impl<T> Pending<T> {
    pub(super) fn new(request: PoolingRequest, answer_to: T) -> Self {
        let tokens_left = request.inputs.iter().map(|input| input.tokens.len()).sum();
        Self {
            answer_to,
            request,
            vectors: Vec::new(),
            timeline: Timeline::new(Instant::now()),
            tokens_left,
            account: None,
        }
    }

    pub(super) fn inputs_left(&self) -> &[PoolingInput] {
        &self.request.inputs[self.vectors.len()..]
    }

    fn account(&self) -> AccountId {
        self.account.expect("it is in the queue")
    }

    pub(super) fn turn_weight(&self) -> f32 {
        turns::weight(self.request.class, self.request.priority)
    }

    /// Takes the vectors of its next inputs.
    pub(super) fn add_vectors(&mut self, vectors: impl Iterator<Item = Vec<f32>>) {
        for vector in vectors {
            self.tokens_left -= self.inputs_left()[0].tokens.len();
            self.vectors.push(vector);
        }
    }

    /// Lower goes first. A request that has waited for `max_wait` goes before every priority.
    fn urgency(&self, max_wait: Option<Duration>) -> (Class, f32) {
        let PoolingRequest { class, priority, .. } = self.request;
        let is_overdue =
            class == Class::Interactive && max_wait.is_some_and(|wait| self.timeline.arrival.elapsed() >= wait);
        (class, if is_overdue { f32::NEG_INFINITY } else { -priority })
    }
}

/// The most that a step may hold. It always holds one input, however long that is.
#[derive(Clone, Copy)]
pub(super) struct StepSize {
    pub(super) inputs: usize,
    pub(super) tokens: usize,
}

/// Some inputs of the request at an index of the queue.
#[derive(Debug, PartialEq)]
pub(super) struct Part {
    pub(super) request: usize,
    pub(super) inputs: Range<usize>,
}

pub(super) struct Queue<T> {
    /// The requests that have inputs left, in order of arrival. Only `add` and `remove` may change the list.
    pub(super) requests: Vec<Pending<T>>,
    /// A level is a class, and the bits of a priority.
    shares: FairShares<(Class, u32)>,
    max_wait: Option<Duration>,
    is_turn_of_shortest: bool,
}

impl<T> Queue<T> {
    pub(super) fn new(max_wait: Option<Duration>) -> Self {
        Self { requests: Vec::new(), shares: FairShares::new(), max_wait, is_turn_of_shortest: false }
    }

    pub(super) fn add(&mut self, mut pending: Pending<T>) {
        let PoolingRequest { tenant, class, priority, .. } = &pending.request;
        pending.account = Some(self.shares.join(tenant, (*class, priority.abs().to_bits())));
        self.requests.push(pending);
    }

    /// Takes out the requests that `has_ended` picks.
    pub(super) fn remove(&mut self, has_ended: impl Fn(&Pending<T>) -> bool) -> Vec<Pending<T>> {
        let removed: Vec<_> = self.requests.extract_if(.., |pending| has_ended(pending)).collect();
        for pending in &removed {
            self.shares.leave(pending.account());
        }
        removed
    }

    /// All that is left to compute.
    pub(super) fn size(&self) -> StepSize {
        StepSize {
            inputs: self.requests.iter().map(|pending| pending.inputs_left().len()).sum(),
            tokens: self.requests.iter().map(|pending| pending.tokens_left).sum(),
        }
    }

    /// Plans a step. It is empty only if the queue is.
    pub(super) fn plan(&mut self, mut room: StepSize) -> Vec<Part> {
        self.shares.update(|_, requests| requests > 0);
        let order = self.order();
        self.is_turn_of_shortest ^= true;

        let mut parts = Vec::new();
        for request in order {
            let pending = &self.requests[request];
            let first = pending.vectors.len();
            let mut inputs = first..first;
            for input in pending.inputs_left() {
                let is_first_of_step = parts.is_empty() && inputs.is_empty();
                if !is_first_of_step && (room.inputs == 0 || input.tokens.len() > room.tokens) {
                    break;
                }
                room = StepSize { inputs: room.inputs - 1, tokens: room.tokens.saturating_sub(input.tokens.len()) };
                self.shares.charge(pending.account(), input.tokens.len());
                inputs.end += 1;
            }
            if !inputs.is_empty() {
                parts.push(Part { request, inputs });
            }
        }
        parts
    }

    /// The indices of the requests that the next step may take inputs from, in the order that it does.
    fn order(&self) -> Vec<usize> {
        let urgencies: Vec<_> = self.requests.iter().map(|pending| pending.urgency(self.max_wait)).collect();
        let most_urgent = urgencies.iter().copied().reduce(|a, b| if b < a { b } else { a });
        // An overdue request brings along all the requests of its priority level. Otherwise one tenant's old backlog
        // would shut out the others.
        let level = |index: usize| self.shares.level(self.requests[index].account());
        let is_urgent = |&index: &usize| Some(urgencies[index]) == most_urgent;
        let urgent_levels: HashSet<_> = (0..urgencies.len()).filter(is_urgent).map(level).collect();
        let mut order: Vec<usize> =
            (0..urgencies.len()).filter(|&index| urgent_levels.contains(&level(index))).collect();

        if self.is_turn_of_shortest {
            order.sort_by_key(|&index| self.requests[index].tokens_left);
        }
        if self.shares.has_several_tenants() {
            let service = |index: usize| self.shares.service_after(self.requests[index].account(), 0);
            order.sort_by(|&one, &other| service(one).total_cmp(&service(other)));
        }
        order
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOM: StepSize = StepSize { inputs: 4, tokens: 100 };

    /// Each request is its priority and the lengths of its inputs.
    fn queue(max_wait: Option<Duration>, requests: &[(f32, &[usize])]) -> Queue<()> {
        let mut queue = Queue::new(max_wait);
        for &(priority, lens) in requests {
            let inputs = lens.iter().map(|&len| PoolingInput::new(vec![0; len])).collect();
            queue.add(Pending::new(PoolingRequest { priority, ..PoolingRequest::new(inputs) }, ()));
        }
        queue
    }

    fn part(request: usize, inputs: Range<usize>) -> Part {
        Part { request, inputs }
    }

    #[test]
    fn a_step_joins_requests_up_to_its_tokens_and_its_inputs() {
        let requests: [(f32, &[usize]); 4] = [(0.5, &[60, 30, 30]), (0.5, &[11]), (0.5, &[4, 4, 1]), (0.5, &[1])];
        assert_eq!(queue(None, &requests).plan(ROOM), [part(0, 0..2), part(2, 0..2)]);
    }

    #[test]
    fn an_input_that_is_longer_than_a_step_has_one_to_itself() {
        assert_eq!(queue(None, &[(0.5, &[500, 1]), (0.5, &[1])]).plan(ROOM), [part(0, 0..1)]);
    }

    #[test]
    fn a_query_waits_one_step_at_most_behind_a_large_request() {
        let mut queue = queue(None, &[(0.5, &[100; 50]), (0.5, &[7])]);
        assert_eq!(queue.plan(ROOM), [part(0, 0..1)]);
        queue.requests[0].add_vectors([Vec::new()].into_iter());
        assert_eq!(queue.plan(ROOM), [part(1, 0..1)]);
        assert_eq!(queue.plan(ROOM), [part(0, 1..2)]);
    }

    #[test]
    fn tenants_get_tokens_in_proportion_to_their_weights() {
        let mut queue = Queue::new(None);
        for (name, weight, requests) in [("light", 1.0, 20), ("heavy", 2.0, 1)] {
            for _ in 0..requests {
                let request = PoolingRequest::new(vec![PoolingInput::new(vec![0; 25]); 1000]);
                queue.add(Pending::new(PoolingRequest { tenant: crate::Tenant::new(name, weight), ..request }, ()));
            }
        }
        for _ in 0..90 {
            for Part { request, inputs } in queue.plan(ROOM) {
                queue.requests[request].add_vectors(inputs.map(|_| Vec::new()));
            }
        }
        assert_eq!(queue.requests[20].vectors.len(), 60 * ROOM.inputs);
    }

    #[test]
    fn a_higher_priority_goes_first_and_alone_unless_the_others_are_overdue() {
        let requests: [(f32, &[usize]); 2] = [(0.1, &[5]), (0.9, &[5])];
        assert_eq!(queue(None, &requests).plan(ROOM), [part(1, 0..1)]);
        assert_eq!(queue(Some(Duration::ZERO), &requests).plan(ROOM), [part(0, 0..1), part(1, 0..1)]);
    }
}
