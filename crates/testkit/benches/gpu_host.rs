//! The host's share of a decoding step of 256 sequences: scheduling it, preparing it, and handing out its tokens.
//!
//! `cargo xtask bench gpu_host` runs it, with the simulator posing as an H100 whose kernels take no time. The models have
//! the real count of layers, and so of launches, but are narrow.

use std::time::Duration;

use anyhow::Context;
use futures_util::future::try_join_all;
use hilt_executor::kernels::Cuda;
use hilt_executor::model::Preset;
use hilt_executor::{Engine, EngineConfig, Executor, Request};
use hilt_testkit::{conformance::Outcome, updated};

const SEQUENCES: usize = 256;
const PROMPT: usize = 1000;
const STEPS: usize = 1000;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    hilt_cuda_sim::install().map_err(anyhow::Error::msg)?;
    println!("{:14}{:>10}{:>10}{:>10}", "µs a step", "median", "mean", "p99");
    for preset in Preset::ALL {
        let (model, mut rng) = (preset.scaled_down(usize::MAX, 16), fastrand::Rng::with_seed(1));
        let config = updated!(EngineConfig { kv_max_tokens: Some(SEQUENCES * 2048), ..EngineConfig::for_gpu() });
        let engine = Engine::with_random_weights(Cuda::new(0.9)?, &model, &config)?;
        let mut generations = Vec::new();
        for index in 0..SEQUENCES {
            let prompt: Vec<u32> = (0..PROMPT).map(|_| rng.u32(..model.vocab as u32)).collect();
            let request = updated!(Request {
                max_tokens: STEPS,
                return_perf_metrics: index == SEQUENCES - 1,
                ..Request::new(prompt)
            });
            generations.push(engine.generate(request).await?);
        }
        let last =
            try_join_all(generations.into_iter().map(Outcome::read)).await?.pop().context("there are sequences")?;
        // Towards the end the earlier sequences have finished.
        let steps = &last.metrics.perf.context("it was asked for")?.steps[10..STEPS - 50];
        let mut times: Vec<Duration> = steps.windows(2).map(|pair| pair[1].span.end - pair[0].span.end).collect();
        times.sort();
        let mean = times.iter().sum::<Duration>() / times.len() as u32;
        let [median, mean, slow] =
            [times[times.len() / 2], mean, times[times.len() * 99 / 100]].map(|time| time.as_micros());
        println!("{:14}{median:>10}{mean:>10}{slow:>10}", preset.name());
    }
    Ok(())
}
