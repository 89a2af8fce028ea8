//! How much work a step is, and how it is shared between blocks of threads, by the simulator's counts.

use std::time::Duration;

use fastrand::Rng;
use hilt_executor::kernels::check::Trial;
use hilt_executor::kernels::{Dtype, Heads};
use hilt_testkit::traffic::{FORMATS, count_layer};

use super::gpu;

#[test]
fn one_long_context_gives_no_block_more_than_twice_the_mean() {
    let heads = Heads { query: 4, kv: 1, dim: 128 };
    for (is_fp8, kernel) in [(false, c"attention_decode_128"), (true, c"attention_decode_fp8_128")] {
        for short in [1, 32, 100] {
            let contexts = [vec![short; 255], vec![32_000]].concat();
            // This also compares the long sequence's output with the host's.
            gpu().time_paged_attention((heads, is_fp8), 1, &contexts, 1, Duration::ZERO).unwrap();
            let [busiest, mean] = hilt_cuda_sim::block_traffic(kernel).unwrap();
            println!(
                "{kernel:?} beside contexts of {short}: the busiest block moves {busiest} bytes, and the mean is {mean}"
            );
            assert!(mean > 0 && busiest <= 2 * mean);
        }
    }
}

/// A block of latent attention has a multiprocessor to itself, so what counts is that none outlasts an even share of the step.
#[test]
fn one_long_context_of_latents_is_shared_between_all_the_multiprocessors() {
    const LATENT: usize = 64;
    let heads = Heads { query: 4, kv: 1, dim: LATENT + 16 };
    let contexts = [vec![1; 255], vec![32_000]].concat();
    let mut gpu = gpu();
    gpu.time_latent_attention((heads, LATENT), 1, &contexts, 1, Duration::ZERO).unwrap();
    let [busiest, _] = hilt_cuda_sim::block_traffic(c"attention_latent").unwrap();
    let even_share = contexts.iter().sum::<usize>() * heads.dim * 2 / gpu.card().1;
    assert!((even_share / 2..3 * even_share / 2).contains(&(busiest as usize)), "{busiest} against {even_share}");
}

#[test]
fn contexts_of_any_lengths_are_cut_and_merged_as_the_reference_has_them() {
    let rng = &mut Rng::with_seed(5);
    for (query, window) in [(1, None), (5, None), (20, None), (2, Some(200))] {
        // One long context among short ones has more pieces than there are blocks. Some sequences then have a draft.
        let prompts = [vec![900], (0..20).map(|_| rng.usize(1..40)).collect()].concat();
        let with_drafts = (0..prompts.len()).map(|_| rng.usize(1..6)).collect();
        let steps = vec![prompts, vec![1; 21], with_drafts];
        let heads = Heads { query, kv: 1, dim: 16 };
        let trial = Trial {
            hidden: 8,
            intermediate: 8,
            vocab: 9,
            heads,
            window,
            sinks: true,
            steps,
            ..Trial::small(Dtype::Bf16)
        };
        trial.check(&mut gpu()).unwrap_or_else(|error| panic!("{error} in {trial:?}"));
    }
}

/// At this size the simulator's 16 multiprocessors have about as many weights each as an H100's have of the real layer.
#[test]
fn a_decoding_step_moves_little_more_than_its_least_bytes_in_each_format() {
    let mut wasteful = Vec::new();
    for (name, weights, is_fp8_kv) in FORMATS {
        let [bytes, least] = count_layer(weights, is_fp8_kv, 3, 256).unwrap();
        println!("{name}: {:.3} times the least", bytes / least);
        if !(1.0..=1.1).contains(&(bytes / least)) {
            wasteful.push(name);
        }
    }
    assert!(wasteful.is_empty(), "{wasteful:?}");
}
