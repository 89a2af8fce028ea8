//! Sliding-window groups, beside a full one.

use super::bench::{AMPLE, Bench, Setup, prompt};
use crate::Request;
use crate::engine::cache::CacheKind;

/// The window is two blocks long.
fn hybrid(max_batch_size: usize, max_num_tokens: usize, blocks: usize) -> Bench {
    let groups = vec![CacheKind::SlidingWindow(8), CacheKind::Full];
    Bench::with(Setup { groups, ..Setup::new(max_batch_size, max_num_tokens, blocks) })
}

#[test]
fn a_window_holds_only_its_own_length_and_the_step() {
    let mut bench = hybrid(1, 16, 100);
    bench.add(prompt(0, 320), 60);
    for step in 1..=20 {
        bench.step(AMPLE);
        assert!(bench.held_blocks() <= 4 * step + 2 + 4);
    }
    for length in 321..379_usize {
        bench.step(AMPLE);
        assert!((2..=3).contains(&(bench.held_blocks() - length.div_ceil(4))));
    }
}

#[test]
fn what_windows_give_back_admits_more_sequences() {
    // Without windows, 100 blocks for each group would hold two of these.
    let mut bench = hybrid(8, 8, 100);
    for name in 0..4 {
        bench.add(prompt(1000 * name, 160), 4);
    }
    bench.step(AMPLE);
    assert_eq!(bench.status().running, 4);
    bench.drain(AMPLE);
    assert_eq!(bench.status().preemptions, 0);
}

#[test]
fn a_prefix_is_reused_even_where_its_window_has_been_given_back() {
    let mut bench = hybrid(1, 8, 100);
    for len in [100, 100, 41] {
        bench.add(prompt(0, len), 5);
    }
    bench.drain(AMPLE);
    assert_eq!(bench.cached_tokens(), [0, 96, 40]);
}

#[test]
fn a_hit_needs_only_the_window_at_its_end() {
    // The other prompt evicts the first one's oldest blocks, which are those that its window gave back.
    let mut bench = hybrid(1, 8, 30);
    for request in [prompt(0, 101), prompt(1000, 60), prompt(0, 101), prompt(0, 41)] {
        bench.add(request, 1);
    }
    bench.drain(AMPLE);
    assert_eq!(bench.cached_tokens(), [0, 0, 100, 0]);
}

#[test]
fn a_prefix_that_had_to_be_computed_again_can_be_reused_again() {
    let mut bench = hybrid(1, 8, 30);
    for request in [prompt(0, 101), prompt(1000, 60), prompt(0, 41), prompt(2000, 72), prompt(0, 41)] {
        bench.add(request, 1);
    }
    bench.drain(AMPLE);
    assert_eq!(bench.cached_tokens(), [0, 0, 0, 0, 40]);
}

#[test]
fn an_import_takes_only_the_window_at_its_end() {
    let mut bench = hybrid(1, 8, 30);
    let request = prompt(0, 101);
    let imported_kv = bench.export(&request, 25);
    bench.add(Request { imported_kv, ..request }, 1);
    bench.drain(AMPLE);
    assert_eq!(bench.imported_blocks, 25 + 2);
    assert_eq!(bench.computed_tokens, 1);
}

#[test]
fn a_prefix_that_is_in_use_stays_reusable_through_preemptions() {
    let mut bench = hybrid(4, 16, 60);
    for tail in 0..4 {
        bench.add(Request::new(Vec::from_iter((0..160).chain([1000 + tail]))), 76);
    }
    while bench.status().preemptions == 0 {
        bench.step(AMPLE);
    }
    bench.add(prompt(0, 161), 1);
    bench.drain(AMPLE);
    // Sequences may have to redo their own output, but never the 160 tokens that they share.
    assert!(bench.computed_tokens < 160 + 4 * 76 + 160, "{}", bench.computed_tokens);
    assert!(bench.ended.contains(&(4, 160)));
}
