//! How tenants share the slots and the rows.

use fastrand::Rng;

use super::bench::{AMPLE, BLOCK, Bench, Setup, prompt};
use super::priority;
use crate::engine::scheduler::{Budget, QueuePolicy};
use crate::{Request, Tenant};

/// A bench that knows whose each sequence is. No two prompts share a block.
struct SharedBench {
    bench: Bench,
    /// The tenant and the tokens of each sequence, by its name.
    sequences: Vec<(&'static str, usize)>,
}

impl SharedBench {
    fn new(slots: usize, policy: QueuePolicy) -> Self {
        Self { bench: Bench::with(Setup { policy, ..Setup::new(slots, 64, 4000) }), sequences: Vec::new() }
    }

    /// Gives the sequence's name.
    fn add(&mut self, (name, weight): (&'static str, f32), prompt_len: u32, output: usize) -> usize {
        let first_token = 1000 * self.sequences.len() as u32;
        self.bench.add(Request { tenant: Tenant::new(name, weight), ..prompt(first_token, prompt_len) }, output);
        self.sequences.push((name, prompt_len as usize + output));
        self.sequences.len() - 1
    }

    fn waiting(&self, tenant: &str) -> usize {
        self.bench.scheduler.waiting.iter().filter(|sequence| self.sequences[sequence.state.name].0 == tenant).count()
    }

    /// The tokens of the tenant's sequences that have ended, leaving out the first `skipped` of all that have.
    fn tokens(&self, tenant: &str, skipped: usize) -> f64 {
        let ended = self.bench.ended[skipped..].iter().map(|&(name, _)| self.sequences[name]);
        ended.filter(|&(own, _)| own == tenant).map(|(_, tokens)| tokens as f64).sum()
    }

    fn has_started(&self, name: usize) -> bool {
        self.bench.scheduler.waiting.iter().all(|sequence| sequence.state.name != name)
    }
}

#[test]
fn a_single_request_gets_the_next_slot_however_many_of_another_tenant_wait() {
    for policy in [QueuePolicy::Fcfs, priority(None, true), priority(Some(3), true)] {
        for (slots, weight) in [(1, 1.0), (4, 1.0), (4, 100.0)] {
            let mut shared = SharedBench::new(slots, policy);
            for index in 0..200 + slots {
                shared.add(("flood", weight), 8, 10 + index % 7);
            }
            for _ in 0..30 {
                shared.bench.step(AMPLE);
            }
            let single = shared.add(("single", 1.0), 8, 5);
            let ended = shared.bench.ended.len();
            while shared.bench.status().running == slots && shared.bench.ended.len() == ended {
                shared.bench.step(AMPLE);
            }
            shared.bench.step(AMPLE);
            assert!(shared.has_started(single), "{policy:?}, {slots} slots, a weight of {weight}");
            assert!(shared.waiting("flood") > 180);
        }
    }
}

#[test]
fn backlogged_tenants_get_tokens_in_proportion_to_their_weights_whatever_their_requests_are_like() {
    let few_rows = Budget { work: 12.0, attention_cost: 0.0, least_prefill: BLOCK };
    // The longest prompt and output of each tenant's requests.
    let shapes = [[(20, 20), (20, 20)], [(8, 60), (90, 4)], [(90, 4), (8, 8)]];
    for (seed, shape) in shapes.into_iter().enumerate() {
        for (budget, policy) in
            [(AMPLE, QueuePolicy::Fcfs), (few_rows, QueuePolicy::Fcfs), (AMPLE, priority(Some(3), true))]
        {
            let mut rng = Rng::with_seed(seed as u64);
            let mut shared = SharedBench::new(8, policy);
            for _ in 0..1500 {
                for (tenant, (prompt_len, output)) in [("heavy", 2.0), ("light", 1.0)].into_iter().zip(shape) {
                    while shared.waiting(tenant.0) < 10 {
                        shared.add(tenant, rng.u32(2..=prompt_len), rng.usize(2..=output));
                    }
                }
                shared.bench.step(budget);
            }
            let ratio = shared.tokens("heavy", 0) / shared.tokens("light", 0);
            assert!((1.85..2.15).contains(&ratio), "{ratio} for {shape:?} under {policy:?} and {budget:?}");
        }
    }
}

#[test]
fn the_share_of_a_tenant_with_nothing_waiting_goes_to_the_others_and_is_not_saved_up() {
    let mut shared = SharedBench::new(4, QueuePolicy::Fcfs);
    // This keeps the quiet tenant's account open.
    shared.add(("quiet", 1.0), 4, 900);
    for _ in 0..400 {
        shared.add(("busy", 1.0), 20, 5);
    }
    for _ in 0..300 {
        shared.bench.step(AMPLE);
    }
    assert_eq!(shared.bench.ended.len(), 3 * 300 / 5, "the busy tenant has had all the other slots");

    let ended = shared.bench.ended.len();
    for _ in 0..200 {
        shared.add(("quiet", 1.0), 20, 5);
    }
    for _ in 0..200 {
        shared.bench.step(AMPLE);
    }
    let ratio = shared.tokens("quiet", ended) / shared.tokens("busy", ended);
    assert!((0.6..1.1).contains(&ratio), "{ratio}");
}

#[test]
fn a_prompt_does_not_wait_for_those_of_another_tenant_that_have_slots() {
    let mut shared = SharedBench::new(16, QueuePolicy::Fcfs);
    let budget = Budget { work: 16.0, attention_cost: 0.0, least_prefill: BLOCK };
    for _ in 0..15 {
        shared.add(("flood", 1.0), 64, 1);
    }
    shared.bench.step(budget);
    // It is neither the first nor the shortest.
    let single = shared.add(("single", 1.0), 80, 1);
    for _ in 0..2 * 80 / 16 {
        shared.bench.step(budget);
    }
    assert!(shared.bench.has_ended(single));
}

#[test]
fn priority_goes_before_fairness() {
    let mut shared = SharedBench::new(1, priority(None, false));
    for first_token in [100, 200, 300] {
        let request = Request { tenant: Tenant::new("urgent", 1.0), priority: 0.9, ..prompt(first_token, 8) };
        shared.bench.add(request, 4);
    }
    shared.bench.add(Request { tenant: Tenant::new("ordinary", 100.0), ..prompt(400, 8) }, 4);
    shared.bench.drain(AMPLE);
    assert_eq!(Vec::from_iter(shared.bench.ended.iter().map(|ended| ended.0)), [0, 1, 2, 3]);
}
