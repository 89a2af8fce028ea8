//! Where a model with recurrent state can reuse a prefix. The bench checks every state that a step reads.

use super::bench::{AMPLE, BLOCK, Bench, Setup, prompt};
use crate::Request;

fn recurrent(max_batch_size: usize, max_num_tokens: usize, snapshots: usize) -> Bench {
    Bench::with(Setup { snapshots: Some(snapshots), ..Setup::new(max_batch_size, max_num_tokens, 2000) })
}

/// Runs one request to its end, and gives how many of its tokens were cached.
fn cached(bench: &mut Bench, tokens: &[u32], output: usize) -> usize {
    bench.add(Request::new(tokens.to_vec()), output);
    bench.drain(AMPLE);
    bench.cached_tokens().pop().unwrap()
}

/// The bench's model goes on from `tokens` like this.
fn extend_with_reply(tokens: &mut Vec<u32>, len: usize) {
    tokens.extend((tokens.len()..).take(len).map(|at| at as u32 % 2));
}

#[test]
fn a_turn_goes_on_from_the_last_block_of_the_reply_before_it_even_with_no_spare_slot() {
    for (has_drafts, snapshots) in [(false, 0), (true, 0), (true, 50)] {
        let mut bench = recurrent(1, 50, snapshots);
        bench.drafter = has_drafts.then(|| fastrand::Rng::with_seed(1));
        let mut tokens = Vec::new();
        for turn in 0..10 {
            // The last token of a reply is never computed.
            let computed = tokens.len().saturating_sub(1);
            tokens.extend(100..107 + turn as u32);
            assert_eq!(cached(&mut bench, &tokens, 21 + turn), computed / BLOCK * BLOCK, "turn {turn}");
            extend_with_reply(&mut tokens, 21 + turn);
        }
    }
}

#[test]
fn a_turn_that_drops_the_reply_and_the_prompts_last_tokens_goes_on_from_before_those() {
    let mut bench = recurrent(1, 1000, 8);
    let first = prompt(0, 401).prompt;
    cached(&mut bench, &first, 200);
    assert_eq!(cached(&mut bench, &[&first[..], &[999; 9]].concat(), 1), 400);
    assert_eq!(cached(&mut bench, &[&first[..397], &[999; 9]].concat(), 1), 384);
}

#[test]
fn a_long_prompt_has_few_snapshots_and_most_of_any_prefix_is_reused() {
    let mut bench = recurrent(1, 5000, 500);
    let first = prompt(0, 1100).prompt;
    cached(&mut bench, &first, 1);
    assert!(bench.status().state_snapshots < 30);
    for shared in [40, 333, 700, 1023] {
        let other = |tail: u32| [&first[..shared], &[tail; 30]].concat();
        assert!(cached(&mut bench, &other(5000), 1) >= shared * 4 / 5, "{shared}");
        // That request has left a snapshot where it branched off.
        assert_eq!(cached(&mut bench, &other(5001), 1), shared / BLOCK * BLOCK);
    }
}

#[test]
fn equal_requests_arriving_together_compute_their_prompt_once() {
    for max_num_tokens in [8, 13, 1000] {
        let mut bench = recurrent(8, max_num_tokens, 10);
        for _ in 0..5 {
            bench.add(prompt(0, 42), 1);
        }
        bench.drain(AMPLE);
        assert_eq!(bench.computed_tokens, 40 + 5 * 2, "{max_num_tokens}");
    }
}

#[test]
fn a_long_reply_does_not_push_out_the_snapshots_of_others() {
    let mut bench = recurrent(1, 100, 24);
    let first = prompt(0, 7).prompt;
    cached(&mut bench, &first, 1);
    // It passes the ends of 75 blocks.
    cached(&mut bench, &[500], 300);
    assert_eq!(cached(&mut bench, &first, 1), BLOCK);
    assert_eq!(bench.status().state_slots_used, 0);
}

#[test]
fn a_prefix_that_ends_within_a_reply_is_mostly_reused_though_the_pool_was_full() {
    let mut bench = recurrent(1, 100, 30);
    for first in 1..50 {
        cached(&mut bench, &prompt(1000 * first, 7).prompt, 1);
    }
    let mut tokens = vec![7; 5];
    cached(&mut bench, &tokens, 400);
    extend_with_reply(&mut tokens, 400);
    assert!(cached(&mut bench, &[&tokens[..300], &[9; 9]].concat(), 1) >= 300 * 4 / 5);
}

#[test]
fn a_reply_that_runs_on_past_its_stop_string_keeps_the_snapshot_before_that() {
    let mut bench = recurrent(1, 100, 30);
    let mut tokens = vec![7; 5];
    // It ends two tokens after a block, and its stop string came just before that block's end.
    cached(&mut bench, &tokens, 394);
    extend_with_reply(&mut tokens, 390);
    for first in 1..8 {
        cached(&mut bench, &prompt(1000 * first, 7).prompt, 1);
    }
    assert_eq!(cached(&mut bench, &[&tokens[..], &[9; 9]].concat(), 1), 392);
}

#[test]
fn every_exporter_has_its_state_however_few_slots_are_spare() {
    let mut bench = recurrent(4, 1000, 0);
    for first in 0..24 {
        bench.add(Request { export_kv: true, ..prompt(1000 * first, 50 + 3 * first) }, 2);
    }
    while !bench.scheduler.is_idle() {
        bench.step(AMPLE);
        for sequence in bench.scheduler.running.iter().filter(|sequence| sequence.computed >= sequence.prompt_len) {
            assert!(sequence.kv.state_at((sequence.prompt_len - 1) / BLOCK * BLOCK).is_some());
        }
    }
}

#[test]
fn a_sequence_whose_draft_is_in_flight_sits_out_and_keeps_it_unless_it_is_preempted() {
    for is_preempted in [false, true] {
        let mut bench = recurrent(1, 50, 8);
        bench.add(Request::new([100, 101, 102]), 20);
        let scheduler = &mut bench.scheduler;
        let mut chunks = scheduler.schedule(AMPLE, |_| true);
        let Ok(()) =
            scheduler.add_drafts::<std::convert::Infallible>(&mut chunks, AMPLE, |_| Ok(vec![vec![1, 0, 1].into()]));
        let id = scheduler.id(&chunks[0]);
        scheduler.running[0].begin_draw();
        if is_preempted {
            scheduler.preempt(0);
        }
        assert!(scheduler.schedule(AMPLE, |_| true).is_empty());

        // Two of the guesses were right.
        let sequence = scheduler.find(id).unwrap();
        sequence.end_draw();
        sequence.tokens.extend([1, 0, 0]);
        scheduler.commit_draft(id);
        let next = scheduler.schedule(AMPLE, |_| true).remove(0);
        assert_eq!(next.positions, if is_preempted { 0..6 } else { 5..6 });
        assert_eq!(scheduler.state_update(&next).unwrap().from.is_none(), is_preempted);
    }
}
