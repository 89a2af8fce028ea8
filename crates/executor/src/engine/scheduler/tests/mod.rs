mod adapters_and_images;
mod bench;
mod fairness;
mod states;
mod windows;

use fastrand::Rng;

use self::bench::{AMPLE, BLOCK, Bench, Setup, adapter, image, probe, prompt};
use super::*;
use crate::engine::cache::CacheKind;
use crate::{Class, Image, Tenant};

const MAX_IMAGE_TOKENS: usize = 9;

/// They have few places and two pictures, so that prompts often differ in nothing but a picture.
fn random_images(rng: &mut Rng, prompt_len: usize) -> Vec<Image> {
    let places = [2..2 + MAX_IMAGE_TOKENS, 11..12, 16..24, 30..35];
    let mut images = Vec::new();
    for tokens in places.into_iter().filter(|tokens| tokens.end <= prompt_len) {
        if rng.u8(..4) > 0 {
            images.push(image(tokens, rng.u8(..2)));
        }
    }
    images
}

#[test]
fn under_random_load_every_sequence_reads_its_own_kv_and_state_and_ends_once() {
    let mut preemptions = 0;
    let mut accepted_tokens = 0;
    let mut imported_blocks = 0;
    let mut encoded_images = 0;
    for seed in 0..600 {
        let mut rng = Rng::with_seed(seed);
        let max_batch_size = rng.usize(1..7);
        let blocks = rng.usize(3..20);
        let has_adapters = seed % 3 == 0;
        let has_images = seed % 7 < 3;
        let keeps_images_whole = seed % 7 == 0;
        let room_for_an_image = if keeps_images_whole { MAX_IMAGE_TOKENS } else { 0 };
        let max_num_tokens = max_batch_size + room_for_an_image + rng.usize(0..20);
        let policy = rng
            .choice([QueuePolicy::Fcfs, priority(None, true), priority(Some(9), true), priority(Some(9), false)])
            .unwrap();
        let reuse_blocks = seed % 5 != 0;
        let mut window = || CacheKind::SlidingWindow(rng.usize(1..14));
        let groups = match seed / 2 % 4 {
            0 => vec![CacheKind::Full],
            1 => vec![window()],
            2 => vec![window(), CacheKind::Full],
            _ => vec![CacheKind::Full, window(), window()],
        };
        let snapshots = (seed >= 300).then(|| rng.choice([0, 2, 40]).unwrap());
        let mut bench = Bench::with(Setup {
            max_batch_size,
            max_num_tokens,
            blocks,
            groups,
            reuse_blocks,
            policy,
            snapshots,
            keeps_images_whole,
        });
        bench.drafter = (seed % 2 == 0).then(|| rng.fork());
        for _ in 0..60 {
            for _ in 0..rng.usize(0..4) / 2 * rng.usize(1..3) {
                let len = rng.usize(1..blocks * BLOCK);
                // Mostly zeros, so that prompts share prefixes.
                let mut request = Request::new(Vec::from_iter((0..len).map(|_| u32::from(rng.u8(..12) == 0))));
                request.cache_salt = (rng.u8(..4) == 0).then(|| "salt".into());
                request.prompt_logprobs = (rng.u8(..6) == 0).then_some(0);
                request.priority = rng.choice([0.0, 0.5, 1.0]).unwrap();
                request.class =
                    rng.choice([Class::Probe, Class::Interactive, Class::Interactive, Class::Background]).unwrap();
                if seed % 4 == 1 {
                    let (name, weight) = rng.choice([("a", 1.0), ("b", 2.0), ("c", 0.1)]).unwrap();
                    request.tenant = Tenant::new(name, weight);
                }
                request.export_kv = rng.u8(..8) == 0;
                if has_adapters && rng.u8(..4) > 0 {
                    request.adapter = adapter(rng.u8(..4));
                }
                if has_images {
                    request.images = random_images(&mut rng, len);
                }
                if rng.u8(..5) == 0 {
                    request.imported_kv = bench.export(&request, rng.usize(0..=(len - 1) / BLOCK));
                }
                bench.add(request, rng.usize(1..=blocks * BLOCK - len));
            }
            if rng.u8(..4) == 0 {
                bench.add(probe(), rng.usize(1..=2));
            }
            bench.paused = rng.bool().then(|| rng.usize(0..=bench.added));
            let cancelled = rng.usize(0..100);
            bench.end(|sequence| sequence.state.name == cancelled);
            if !bench.scheduler.is_idle() {
                bench.step(Budget { work: rng.f64() * 30.0, attention_cost: 0.01, least_prefill: BLOCK });
            }
        }
        bench.paused = None;
        bench.drain(AMPLE);
        let mut names: Vec<_> = bench.ended.iter().map(|ended| ended.0).collect();
        names.sort_unstable();
        assert_eq!(names, Vec::from_iter(0..bench.added), "seed {seed}");
        preemptions += bench.scheduler.preemptions;
        accepted_tokens += bench.accepted_tokens;
        imported_blocks += bench.imported_blocks;
        encoded_images += bench.encoded_images;
    }
    assert!(encoded_images > 1000, "too few images were encoded to test that");
    assert!(imported_blocks > 1000, "too few blocks were imported to test that");
    assert!(accepted_tokens > 1000, "too few drafts were right to test them");
    assert!(preemptions > 100, "the pools are too roomy to test preemption");
}

#[test]
fn requests_arriving_together_compute_their_prefix_once() {
    for max_num_tokens in [8, 13, 1000] {
        let mut bench = Bench::new(8, max_num_tokens, 200);
        for tail in 0..5 {
            bench.add(Request::new(Vec::from_iter((0..40).chain([100 + tail; 2]))), 1);
        }
        bench.drain(AMPLE);
        assert_eq!(bench.computed_tokens, 40 + 5 * 2);
        assert_eq!(bench.ended.iter().map(|ended| ended.1).sum::<usize>(), 4 * 40);
    }
}

#[test]
fn the_cache_serves_only_equal_salts_and_never_prompt_scores() {
    let mut bench = Bench::new(1, 100, 100);
    let salted = |salt: &str| Request { cache_salt: Some(salt.into()), ..prompt(0, 16) };
    let scored = Request { prompt_logprobs: Some(0), ..prompt(0, 16) };
    for request in [prompt(0, 16), salted("a"), salted("b"), salted("a"), prompt(0, 16), scored] {
        bench.add(request, 1);
    }
    bench.drain(AMPLE);
    assert_eq!(bench.ended, [(0, 0), (1, 0), (2, 0), (3, 12), (4, 12), (5, 0)]);
}

#[test]
fn the_least_recently_used_prefix_is_evicted() {
    let mut bench = Bench::new(1, 100, 5);
    for first in [0, 100, 0, 200, 0, 100] {
        bench.add(prompt(first, 9), 1);
    }
    bench.drain(AMPLE);
    assert_eq!(bench.cached_tokens(), [0, 0, 8, 0, 8, 0]);
}

#[test]
fn a_long_prompt_neither_blocks_short_ones_nor_starves() {
    let mut bench = Bench::new(8, 8, 200);
    bench.add(prompt(0, 400), 1);
    bench.add(prompt(1000, 6), 1);
    bench.step(AMPLE);
    bench.step(AMPLE);
    assert!(bench.has_ended(1));
    for round in 0..100 {
        bench.add(prompt(2000 + 10 * round, 8), 1);
        bench.step(AMPLE);
    }
    assert!(bench.has_ended(0));
}

#[test]
fn a_prompt_that_needs_the_whole_pool_is_passed_but_not_for_ever() {
    let mut bench = Bench::new(4, 100, 10);
    bench.add(prompt(0, 4), 4);
    bench.add(prompt(100, 39), 1);
    for round in 0..15 {
        bench.add(prompt(1000 + 10 * round, 4), 3);
        bench.step(AMPLE);
    }
    assert!(bench.has_ended(1));
    assert_eq!(bench.ended[0].0, 2);
}

#[test]
fn deep_context_makes_chunks_shorter() {
    let mut bench = Bench::new(1, 1000, 500);
    bench.add(prompt(0, 1900), 1);
    let budget = Budget { work: 200.0, attention_cost: 0.001, least_prefill: BLOCK };
    let chunks: Vec<_> = (0..12).map(|_| bench.scheduler.schedule(budget, |_| true).remove(0).positions).collect();
    assert!(chunks.iter().all(|chunk| (180.0..=205.0).contains(&budget.cost(chunk))), "{chunks:?}");
}

/// A step takes a second here.
fn priority(max_wait_steps: Option<u64>, displaces: bool) -> QueuePolicy {
    QueuePolicy::Priority { max_wait: max_wait_steps.map(Duration::from_secs), displaces }
}

fn under(policy: QueuePolicy, max_batch_size: usize, blocks: usize) -> Bench {
    Bench::with(Setup { policy, ..Setup::new(max_batch_size, 100, blocks) })
}

/// The order in which requests of these priorities end, when the first has had a step before the others arrive.
fn order(mut bench: Bench, priorities: &[f32]) -> Vec<usize> {
    for (name, &priority) in (0..).zip(priorities) {
        bench.add(Request { priority, ..prompt(100 * name, 9) }, 3);
        if name == 0 {
            bench.step(AMPLE);
        }
    }
    bench.drain(AMPLE);
    bench.ended.iter().map(|ended| ended.0).collect()
}

#[test]
fn higher_goes_first_and_displaces_for_a_slot_or_for_blocks() {
    let priorities = [0.2, -0.0, 0.9, 0.2, 0.9, 0.0];
    for (slots, blocks) in [(1, 100), (4, 4)] {
        assert_eq!(order(under(QueuePolicy::Fcfs, slots, blocks), &priorities), [0, 1, 2, 3, 4, 5]);
        assert_eq!(order(under(priority(None, false), slots, blocks), &priorities), [0, 2, 4, 3, 1, 5]);
        assert_eq!(order(under(priority(None, true), slots, blocks), &priorities), [2, 4, 0, 3, 1, 5]);
        assert_eq!(order(under(priority(None, true), slots, blocks), &[0.5; 3]), [0, 1, 2]);
    }
}

#[test]
fn nothing_is_displaced_in_vain() {
    let mut bench = under(priority(None, true), 4, 6);
    bench.add(Request { priority: 1.0, ..prompt(0, 13) }, 3);
    bench.add(Request { priority: 0.0, ..prompt(100, 1) }, 3);
    bench.step(AMPLE);
    bench.add(Request { priority: 1.0, ..prompt(200, 13) }, 3);
    bench.drain(AMPLE);
    assert_eq!(bench.scheduler.preemptions, 0);
}

#[test]
fn under_a_flood_a_low_priority_starves_unless_it_ages() {
    for (max_wait, expected) in [(None, false), (Some(5), true)] {
        let mut bench = under(priority(max_wait, true), 2, 8);
        bench.add(Request { priority: 0.0, ..prompt(0, 20) }, 10);
        for step in 1..40 {
            bench.add(Request { priority: 1.0, ..prompt(100 * step, 9) }, 2);
            bench.step(AMPLE);
        }
        assert_eq!(bench.has_ended(0), expected);
    }
}

#[test]
fn under_a_random_flood_nothing_starves_if_it_ages() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let slots = rng.usize(1..5);
        let blocks = rng.usize(3..10);
        let mut bench = under(priority(Some(rng.u64(1..10)), rng.bool()), slots, blocks);
        let mut add = |bench: &mut Bench, priority: f32| {
            let len = rng.usize(1..blocks * BLOCK);
            let request = Request { priority, ..prompt(100 * bench.added as u32, len as u32) };
            bench.add(request, rng.usize(1..=blocks * BLOCK - len));
        };
        for index in 0..10 {
            add(&mut bench, index as f32 / 20.0);
        }
        // More than it can serve, and all of it more urgent.
        while !(0..10).all(|name| bench.has_ended(name)) {
            assert!(bench.added < 1000, "seed {seed}: only {:?} have ended", bench.ended);
            add(&mut bench, 1.0);
            bench.step(AMPLE);
        }
    }
}

#[test]
fn a_probe_ends_in_one_step_with_every_slot_block_and_row_taken() {
    let mut bench = Bench::new(2, 2, 4);
    for name in 0..5 {
        bench.add(prompt(100 * name, 1), 7);
    }
    let nothing = Budget { work: 0.0, attention_cost: 0.0, least_prefill: BLOCK };
    for _ in 0..5 {
        bench.step(nothing);
    }
    assert!(
        bench.scheduler.cache.available_blocks() == 0 && bench.scheduler.running.len() == 2 && bench.ended.is_empty()
    );
    let counts = bench.status().kv;
    bench.add(probe(), 1);
    bench.step(nothing);
    assert!(bench.has_ended(5));
    assert_eq!((bench.scheduler.preemptions, bench.status().kv), (0, counts));
}

#[test]
fn prompts_sit_out_a_probes_step_but_endless_probes_do_not_starve_them() {
    let mut bench = Bench::new(1, 8, 100);
    bench.add(prompt(100, 40), 1);
    for step in 1..=10 {
        bench.add(probe(), 1);
        bench.step(AMPLE);
        assert_eq!(bench.computed_tokens, 2 * step + 8 * (step / 2));
    }
    assert!(bench.has_ended(0));
}

#[test]
fn background_work_gives_up_its_slots_blocks_and_rows_under_any_policy() {
    let background = |first| Request { class: Class::Background, priority: 1.0, ..prompt(first, 9) };
    for policy in [QueuePolicy::Fcfs, priority(Some(1), true), priority(Some(1), false)] {
        for (slots, blocks) in [(8, 1000), (100, 40)] {
            let mut bench = under(policy, slots, blocks);
            for name in 0..30 {
                bench.add(background(100 * name), 20);
            }
            for _ in 0..3 {
                bench.step(AMPLE);
            }
            bench.add(Request { priority: 0.0, ..prompt(9000, 9) }, 3);
            for most_rows in [9, 3, 3] {
                let before = bench.computed_tokens;
                bench.step(AMPLE);
                assert!(bench.computed_tokens - before <= most_rows);
            }
            assert_eq!(bench.ended, [(30, 0)], "{policy:?}");
            bench.drain(AMPLE);
        }
    }
}

#[test]
fn a_request_with_a_slot_and_no_rows_ages_too() {
    for (max_wait, expected) in [(None, false), (Some(5), true)] {
        let mut bench = under(priority(max_wait, true), 8, 1000);
        bench.add(Request { priority: 0.0, ..prompt(0, 3) }, 1);
        for step in 1..20 {
            // Each takes a whole step.
            bench.add(Request { priority: 1.0, ..prompt(1000 * step, 100) }, 1);
            bench.step(AMPLE);
        }
        assert_eq!(bench.has_ended(0), expected);
    }
}

#[test]
fn an_aged_request_in_the_queue_does_not_stop_displacement() {
    let mut bench = under(priority(Some(2), true), 1, 100);
    for name in 0..2 {
        bench.add(Request { priority: 0.0, ..prompt(100 * name, 5) }, 30);
    }
    for _ in 0..4 {
        bench.step(AMPLE);
    }
    bench.add(Request { priority: 1.0, ..prompt(900, 5) }, 1);
    bench.drain(AMPLE);
    assert_eq!(bench.ended.iter().map(|ended| ended.0).collect::<Vec<_>>(), [2, 1, 0]);
}
