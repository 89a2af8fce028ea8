//! What `hilt check --timings` times: the card's ceilings, single kernels, and whole models through the engine.

use std::time::{Duration, Instant};

use hilt_kernels::{
    Cuda, CudaOptions, Device, DeviceError, Gate, GemmTime, Heads, Quantization, RecurrentHeads, TileTable,
    TimedWeights,
};

use super::{Timing, Timings};
use crate::model::{Cost, ModelConfig, Preset};
use crate::{Engine, EngineConfig, Event, Executor, FinishReason, Metrics, Request, Sampling, StartError, StepTime};

/// The share of the GPU's free memory that a model's KV may take.
const MEMORY_FRACTION: f64 = 0.9;

/// The tensor cores multiply FP8 this many times as fast as bf16.
const FP8_SPEEDUP: f64 = 2.0;
/// The formats that Llama's GEMMs are timed in besides bf16. Together they cover every Hopper kernel except MXFP4's.
const FORMATS: [(&str, TimedWeights); 6] = [
    ("fp8", TimedWeights::Rounded(Quantization::Fp8)),
    ("block fp8", TimedWeights::Named("FP8 in blocks")),
    ("int8", TimedWeights::Rounded(Quantization::Int8)),
    ("int4", TimedWeights::Rounded(Quantization::Int4)),
    ("gptq", TimedWeights::Named("GPTQ")),
    ("nvfp4", TimedWeights::Named("NVFP4")),
];

struct Sizes {
    models: [(Preset, ModelConfig); 2],
    /// The counts of heads of recurrent layers and latent attention are divided by this.
    head_divisor: usize,
    /// The side of the square GEMM that measures the peak rate.
    side: usize,
    /// The bytes that a kernel's repeated runs cycle through, and that the copy moves: many times the L2 cache.
    spread: usize,
    /// The duration of one round of repeated kernel runs.
    span: Duration,
    gemm_rows: &'static [usize],
    /// The row counts to time for the quantized formats.
    quantized_rows: &'static [usize],
    /// The length of one long context, which is timed together with a full batch of short ones.
    long_context: usize,
    batches: [usize; 3],
    prompt: usize,
    /// The tokens that each sequence decodes.
    steps: usize,
}

impl Sizes {
    fn real() -> Self {
        Self {
            models: Preset::ALL.map(|preset| (preset, preset.config())),
            head_divisor: 1,
            side: 8192,
            spread: 400 << 20,
            span: Duration::from_millis(10),
            gemm_rows: &[1, 32, 256, 512, 1000, 8192],
            quantized_rows: &[1, 32, 512, 8192],
            long_context: 32_000,
            batches: [1, 32, 256],
            prompt: 1000,
            steps: 48,
        }
    }

    fn tiny() -> Self {
        Self {
            models: Preset::ALL.map(|preset| (preset, preset.scaled_down(2, 64))),
            head_divisor: 128,
            side: 128,
            spread: 1 << 16,
            span: Duration::ZERO,
            gemm_rows: &[1, 70],
            quantized_rows: &[1],
            long_context: 200,
            batches: [1, 2, 3],
            prompt: 40,
            steps: 8,
        }
    }

    /// The workloads that each mixer is timed on. Each is a name and `[sequences, new tokens each, total tokens each]`.
    fn mixer_work(&self, prompts: usize) -> impl Iterator<Item = (String, [usize; 3])> {
        let decoding = self.batches.map(|batch| (format!("decode {batch}"), [batch, 1, self.prompt]));
        decoding.into_iter().chain([(format!("prefill {prompts}"), [prompts, self.prompt, self.prompt])])
    }
}

/// Times the first GPU, at real sizes or at `tiny` ones. It must not be called on an async runtime.
pub fn time_cuda(tiny: bool, options: CudaOptions) -> Result<Timings, StartError> {
    time_tuned_cuda(tiny, options, &TileTable::default())
}

/// Like `time_cuda`, with the tile shapes from `table`.
pub fn time_tuned_cuda(tiny: bool, options: CudaOptions, table: &TileTable) -> Result<Timings, StartError> {
    let open =
        |memory_fraction| Cuda::with_options(memory_fraction, options).map(|gpu| gpu.with_tile_table(table.clone()));
    let sizes = if tiny { Sizes::tiny() } else { Sizes::real() };
    let Sizes { side, spread, span, .. } = sizes;
    let mut gpu = open(0.0)?;
    let copy = gpu.time_copy(2 * spread, span)?;
    let square = gpu.time_gemm((side, side, None), &[side], 1, span)?[0];
    let fastest = square.cublas.unwrap_or(Duration::MAX).min(square.hilt);
    if square.cublas.is_none() {
        tracing::warn!("cuBLAS is not timed, since libcublas.so is not on the library path");
    }
    let mut timings = Timings {
        device: gpu.describe(),
        bytes_per_second: 4.0 * spread as f64 / copy.as_secs_f64(),
        flops_per_second: Cost::linear(side, side * side).flops / fastest.as_secs_f64(),
        timings: Vec::new(),
    };
    timings.add_gemm(format!("square GEMM of {side}"), Cost::linear(side, side * side), square);
    for (preset, model) in &sizes.models {
        time_layers(&mut gpu, (preset.name(), model), &sizes, &mut timings)?;
        time_attention(&mut gpu, (preset.name(), model.heads), &sizes, &mut timings)?;
    }
    time_recurrent_layers(&mut gpu, &sizes, &mut timings)?;
    time_latent_attention(&mut gpu, &sizes, &mut timings)?;
    drop(gpu);

    let runtime = tokio::runtime::Builder::new_current_thread().build().map_err(DeviceError::from)?;
    let [llama, gpt_oss] = &sizes.models;
    for ((preset, model), quantization, suffix) in [
        (llama, Quantization::None, ""),
        (llama, Quantization::Fp8, " in fp8"),
        (llama, Quantization::Int4, " in int4"),
        (gpt_oss, Quantization::None, ""),
    ] {
        let name = format!("{}{suffix}", preset.name());
        let most = sizes.batches[2];
        let context = (sizes.prompt + sizes.steps).next_multiple_of(32);
        let pool = (most + 1) * context;
        let config = EngineConfig {
            quantization,
            kv_fp8: quantization == Quantization::Fp8,
            kv_max_tokens: Some(pool),
            max_seq_len: Some(pool.min(model.context)),
            ..EngineConfig::for_gpu()
        };
        match Engine::with_random_weights(open(MEMORY_FRACTION)?, model, &config) {
            Err(StartError::Device(cause @ DeviceError::OutOfDeviceMemory { .. })) => {
                tracing::warn!("{name} is not timed: {cause}");
            }
            engine => {
                let engine = engine?;
                runtime.block_on(time_model(&engine, (&name, model, &config), &sizes, &mut timings))?;
                engine.shut_down();
            }
        }
    }
    Ok(timings)
}

fn time_layers(
    gpu: &mut Cuda,
    (name, model): (&str, &ModelConfig),
    sizes: &Sizes,
    timings: &mut Timings,
) -> Result<(), DeviceError> {
    let ModelConfig { hidden, intermediate, heads, .. } = *model;
    let mut layers = vec![("qkv", (hidden, heads.qkv_width(), None)), ("o", (heads.query * heads.dim, hidden, None))];
    let mut formats = vec![(name.to_owned(), TimedWeights::BF16, sizes.gemm_rows)];
    if let Some(experts) = model.spec().first_experts() {
        let shape = [hidden, intermediate, experts.count, experts.routing.top_k];
        let times = gpu.time_experts(TimedWeights::Mxfp4, shape, sizes.gemm_rows, sizes.span)?;
        for (&rows, time) in sizes.gemm_rows.iter().zip(times) {
            timings.add(format!("{name} experts, {rows} rows"), Cost::experts(experts, rows, hidden), time);
        }
    } else {
        layers.push(("gate_up", (hidden, 2 * intermediate, Some(Gate::SwiGlu))));
        layers.push(("down", (intermediate, hidden, None)));
        formats.extend(FORMATS.map(|(format, weights)| (format!("{name} in {format}"), weights, sizes.quantized_rows)));
    }
    for (name, weights, counts) in formats {
        let storage = weights.storage();
        let is_fp8 = weights != TimedWeights::BF16 && !storage.is_integer();
        for &(layer, shape @ (inputs, outputs, _)) in &layers {
            for (&rows, time) in counts.iter().zip(gpu.time_linear(weights, shape, counts, sizes.spread, sizes.span)?) {
                let flops = Cost::linear(rows, inputs * outputs).flops / if is_fp8 { FP8_SPEEDUP } else { 1.0 };
                let cost = Cost { bytes: (outputs * storage.packed_row_bytes(inputs)) as f64, flops };
                timings.add_gemm(format!("{name} {layer}, {rows} rows"), cost, time);
            }
        }
    }
    Ok(())
}

fn time_attention(
    gpu: &mut Cuda,
    (name, heads): (&str, Heads),
    sizes: &Sizes,
    timings: &mut Timings,
) -> Result<(), DeviceError> {
    let even = sizes.mixer_work(8).map(|(work, [sequences, new, context])| (work, new, vec![context; sequences]));
    let mut work: Vec<_> = even.collect();
    let long_prompt = sizes.long_context / 4;
    work.push((format!("prefill 1 of {long_prompt}"), long_prompt, vec![long_prompt]));
    let mut uneven = vec![sizes.prompt / 10; sizes.batches[2] - 1];
    uneven.push(sizes.long_context);
    work.push((format!("decode {}, one long", uneven.len()), 1, uneven));
    for (is_fp8, kind) in [(false, ""), (true, " on fp8")] {
        for (work, new, contexts) in &work {
            let time = gpu.time_paged_attention((heads, is_fp8), *new, contexts, sizes.spread, sizes.span)?;
            let mut cost: Cost = contexts.iter().map(|&context| Cost::attention(heads, [1, *new, context], None)).sum();
            if is_fp8 {
                cost.bytes /= 2.0;
            }
            timings.add(format!("{name} attention{kind}, {work}"), cost, time);
        }
    }
    Ok(())
}

/// Times the recurrent layers. A prompt is timed alone, since that gives a recurrence the fewest thread blocks.
fn time_recurrent_layers(gpu: &mut Cuda, sizes: &Sizes, timings: &mut Timings) -> Result<(), DeviceError> {
    for (name, is_delta, [key, value], value_dim) in
        [("deltanet", true, [16_usize, 32], 128), ("mamba-2", false, [8, 64], 64)]
    {
        let [key, value] = [key, value].map(|heads| heads.div_ceil(sizes.head_divisor));
        let heads = RecurrentHeads { key, value, key_dim: 128, value_dim, is_tiled: false };
        for (work, [sequences, new, _]) in sizes.mixer_work(1) {
            let [convolution, recurrence] =
                gpu.time_recurrent_layer((heads, is_delta), [sequences, new], sizes.spread, sizes.span)?;
            // Each reads and writes its states in f32, and its rows in bf16. Its arithmetic is not on the tensor cores.
            let cost = |state_len: usize, row_widths: usize| Cost {
                bytes: (sequences * (2 * state_len * size_of::<f32>() + 2 * new * row_widths)) as f64,
                flops: 0.0,
            };
            let channels = heads.qkv_width();
            timings.add(format!("{name} convolution, {work}"), cost(3 * channels, 2 * channels), convolution);
            let recurrence_cost = cost(heads.state_len(), channels + heads.value_width());
            timings.add(format!("{name} recurrence, {work}"), recurrence_cost, recurrence);
        }
    }
    Ok(())
}

fn time_latent_attention(gpu: &mut Cuda, sizes: &Sizes, timings: &mut Timings) -> Result<(), DeviceError> {
    const LATENT: usize = 512;
    for query in [20_usize, 128] {
        let heads = Heads { query: query.div_ceil(sizes.head_divisor), kv: 1, dim: LATENT + 64 };
        for (work, shape @ [sequences, new, context]) in sizes.mixer_work(1) {
            let contexts = vec![context; sequences];
            let time = gpu.time_latent_attention((heads, LATENT), new, &contexts, sizes.spread, sizes.span)?;
            // The cache has keys and no values. Scores take the whole key, and the sums only its latent.
            let bytes = Cost::attention(heads, shape, None).bytes / 2.0;
            let flops = Cost::attention(Heads { dim: (heads.dim + LATENT) / 2, ..heads }, shape, None).flops;
            timings.add(format!("latent attention of {query} heads, {work}"), Cost { bytes, flops }, time);
        }
    }
    Ok(())
}

async fn time_model(
    engine: &Engine,
    (name, model, config): (&str, &ModelConfig, &EngineConfig),
    sizes: &Sizes,
    timings: &mut Timings,
) -> Result<(), DeviceError> {
    let &Sizes { prompt, steps, .. } = sizes;
    let step_cost = |shape: [usize; 3]| {
        let cost = Cost::step(model, shape);
        if config.quantization == Quantization::None {
            return cost;
        }
        let attention = Cost::all_attention(model, shape);
        let kv_bytes = if config.kv_fp8 { attention.bytes / 2.0 } else { attention.bytes };
        let speedup = if config.quantization == Quantization::Fp8 { FP8_SPEEDUP } else { 1.0 };
        Cost {
            bytes: engine.weight_totals().bytes + kv_bytes,
            flops: attention.flops + (cost.flops - attention.flops) / speedup,
        }
    };
    let mut rng = fastrand::Rng::with_seed(1);
    let mut prompts = |count: usize| -> Vec<Vec<u32>> {
        (0..count).map(|_| (0..prompt).map(|_| rng.u32(..model.vocab as u32)).collect()).collect()
    };
    // The first launch of each kernel loads it.
    generate(engine, &prompts(1), 2).await?;
    let status = engine.status();
    for batch in sizes.batches {
        if batch * (prompt + steps).div_ceil(status.tokens_per_block) > status.kv_blocks_total {
            tracing::warn!("{name} is not timed with {batch} sequences, since their KV does not fit");
            continue;
        }
        let prompts = prompts(batch);
        let started = Instant::now();
        generate(engine, &prompts, 1).await?;
        let cost = step_cost([batch, prompt, prompt]);
        let time = started.elapsed();
        timings.add_model(format!("{name} prefill {batch} of {prompt}"), cost, time, batch * prompt);

        // The prompts are now cached. The first and last steps are left out, since not all sequences are in them.
        let last = generate(engine, &prompts, steps).await?;
        let time = (last[steps * 3 / 4].span.end - last[steps / 4].span.end) / (steps / 2) as u32;
        let cost = step_cost([batch, 1, prompt + steps / 2]);
        timings.add_model(format!("{name} decode {batch} after {prompt}"), cost, time, batch);
    }
    Ok(())
}

/// Continues all the prompts greedily and at once, and gives the steps that the last took part in.
async fn generate(engine: &Engine, prompts: &[Vec<u32>], max_tokens: usize) -> Result<Vec<StepTime>, DeviceError> {
    let mut generations = Vec::new();
    let mut steps = Vec::new();
    for prompt in prompts {
        let sampling = Sampling { temperature: 0.0, ..Sampling::default() };
        let request = Request { max_tokens, sampling, return_perf_metrics: true, ..Request::new(&prompt[..]) };
        generations.push(engine.generate(request).await.map_err(|refusal| DeviceError::Fault(refusal.to_string()))?);
    }
    for mut generation in generations {
        while let Some(event) = generation.next().await {
            match event {
                Event::Finished(FinishReason::Length, Metrics { perf: Some(perf), .. }) => steps = perf.steps,
                Event::Finished(reason, _) => {
                    return Err(DeviceError::Fault(format!("a timed request ended early: {reason:?}")));
                }
                _ => {}
            }
        }
    }
    Ok(steps)
}

impl Timings {
    fn add(&mut self, name: String, Cost { bytes, flops }: Cost, time: Duration) -> &mut Timing {
        let least = (bytes / self.bytes_per_second).max(flops / self.flops_per_second);
        let seconds = time.as_secs_f64();
        let microseconds = 1e6 * seconds;
        let share_of_ceiling = least / seconds;
        self.timings.push_mut(Timing {
            name,
            microseconds,
            bytes,
            flops,
            share_of_ceiling,
            cublas_microseconds: None,
            tokens_per_second: None,
        })
    }

    fn add_gemm(&mut self, name: String, cost: Cost, time: GemmTime) {
        self.add(name, cost, time.hilt).cublas_microseconds = time.cublas.map(|time| 1e6 * time.as_secs_f64());
    }

    fn add_model(&mut self, name: String, cost: Cost, time: Duration, tokens: usize) {
        self.add(name, cost, time).tokens_per_second = Some(tokens as f64 / time.as_secs_f64());
    }
}
