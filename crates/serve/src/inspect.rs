//! `hilt inspect`: whether a model loads, and what it will take, from its config alone.

use std::fmt::Write as _;
use std::io::Write as _;
use std::path::Path;

use anyhow::{Context, ensure};
use hilt_executor::gguf::{Gguf, is_gguf};
use hilt_executor::kernels::Quantization;
use hilt_executor::{EngineConfig, Sizing, Task};
use indicatif::{BinaryBytes, HumanCount};

use crate::backends::{FreeMemory, check_cpu_settings};
use crate::config::{Environment, ServeFlags, Settings};
use crate::hub;
use crate::images::has_vision_encoder;
use crate::models::{DEFAULT_BUDGET_SHARE, LEAST_KV_TOKENS};
use crate::registry::Registry;
use crate::text::gguf::check_supported;

/// The table has a column for each of these lengths that is shorter than the context, and one for the whole context.
const SEQUENCE_LENGTHS: [usize; 3] = [2048, 8192, 32768];

/// The memory that the model would be given.
struct Memory {
    /// On all its GPUs together, if it has several.
    bytes: usize,
    /// Says where that figure comes from.
    source: String,
}

pub(crate) async fn run(flags: ServeFlags, registry: &Registry) -> anyhow::Result<()> {
    let mut models = Settings::resolve(flags, Environment::read())?.of_each_model()?;
    ensure!(models.len() == 1, "`hilt inspect` takes one model, and {} were given", models.len());
    let settings = models.remove(0);
    let is_cuda_named = settings.backend == "cuda";
    // A GPU machine can be planned for from a build that has no CUDA.
    let backend =
        if is_cuda_named { registry.backend("cuda").ok() } else { Some(registry.backend(&settings.backend)?) };
    let free = tokio::task::block_in_place(|| backend?.free_memory(&settings));
    let is_on_gpu = is_cuda_named || free.is_some_and(|free| free.is_on_gpu);
    if !is_on_gpu {
        check_cpu_settings(&settings).context("this report would be for the CPU; for a GPU, pass --backend cuda")?;
    }
    let config = if is_on_gpu { &settings.gpu_engine } else { &settings.engine };

    let files = hub::locate_config(&settings).await?;
    let sizing = read_sizing(&files.path, config, &settings).map_err(|error| files.explain(error));
    let sizing = sizing.with_context(|| format!("{} does not load", files.name))?;
    // The ranks of a model on the CPU share one memory.
    let memory = available_memory(&settings, free, if is_on_gpu { config.tp_size } else { 1 });

    let device = if is_on_gpu { "a GPU" } else { "the CPU" };
    let mut text = format!("{} loads on {device}, as far as its config shows.\n\n", files.name);
    write_summary(&mut text, &sizing, memory.as_ref())?;
    let has_fp8_row = is_on_gpu || config.quantization == Quantization::Fp8;
    write_table(&mut text, &sizing, memory.as_ref(), has_fp8_row)?;
    if sizing.task() == Task::Generate {
        write_limits(&mut text, config)?;
    }
    if !is_gguf(&files.path) && has_vision_encoder(&files.path)? {
        text += "The model also has a vision encoder, which these figures leave out.\n";
    }
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

fn read_sizing(path: &Path, config: &EngineConfig, settings: &Settings) -> anyhow::Result<Sizing> {
    let sizing = Sizing::read(path, config)?;
    if is_gguf(path) && settings.tokenizer.is_none() {
        check_supported(&Gguf::open(path)?.metadata).map_err(anyhow::Error::msg)?;
    }
    Ok(sizing)
}

fn available_memory(settings: &Settings, free: Option<FreeMemory>, devices: usize) -> Option<Memory> {
    let (bytes, mut source) = match settings.memory_budget {
        Some(budget) => (budget, "from --memory-budget-gib".to_owned()),
        None => {
            let free = free?;
            let place = if free.is_on_gpu { "the GPU" } else { "this machine" };
            let share = 100.0 * DEFAULT_BUDGET_SHARE;
            let source = format!("{share:.0}% of the {} that {place} has free", size(free.bytes));
            ((free.bytes as f64 * DEFAULT_BUDGET_SHARE) as usize, source)
        }
    };
    if devices > 1 {
        source += &format!(", on each of {devices} GPUs");
    }
    Some(Memory { bytes: bytes.saturating_mul(devices), source })
}

fn write_summary(text: &mut String, sizing: &Sizing, memory: Option<&Memory>) -> std::fmt::Result {
    let mut row = |name: &str, value: String| writeln!(text, "  {name:20}{value}");
    let task = match sizing.task() {
        Task::Generate => "text generation",
        Task::Rerank => "reranking",
        _ => "embeddings",
    };
    row("Task", task.into())?;
    let mut parameters = count(sizing.parameters());
    if sizing.active_parameters() < sizing.parameters() {
        parameters += &format!(", of which {} are active for each token", count(sizing.active_parameters()));
    }
    row("Parameters", parameters)?;
    row("Context", format!("{} tokens", HumanCount(sizing.context() as u64)))?;
    if sizing.kv_per_token() > 0 {
        let mut kv = size(sizing.kv_per_token());
        if let Some(window) = sizing.sliding_window() {
            let later = sizing.sequence_bytes(window + 1) - sizing.sequence_bytes(window);
            kv += &format!(", and {} past the sliding window of {} tokens", size(later), HumanCount(window as u64));
        }
        row("KV for each token", kv)?;
    }
    if sizing.state_bytes() > 0 {
        row("Recurrent state", format!("{} for each sequence", size(sizing.state_bytes())))?;
    }
    row("Activations", size(sizing.activation_bytes()))?;
    match memory {
        Some(Memory { bytes, source }) => row("Memory available", format!("{} ({source})", size(*bytes))),
        None => row("Memory available", "not known; give it with --memory-budget-gib".into()),
    }
}

/// A row for each precision, with the size of the weights and what fits beside them.
fn write_table(text: &mut String, sizing: &Sizing, memory: Option<&Memory>, has_fp8_row: bool) -> std::fmt::Result {
    let mut lengths = Vec::new();
    if sizing.task() == Task::Generate && memory.is_some() {
        lengths.extend(SEQUENCE_LENGTHS.into_iter().filter(|&length| length < sizing.context()));
        lengths.push(sizing.context());
        write!(text, "\n  {:32}   Sequences that fit, by their length in tokens", "")?;
    }
    write!(text, "\n  {:20}{:>12}", "--quantization", "Weights")?;
    for &length in &lengths {
        write!(text, " {:>11}", HumanCount(length as u64).to_string())?;
    }
    for (name, quantization) in precisions(sizing, has_fp8_row) {
        let weight_bytes = sizing.weight_bytes(quantization);
        write!(text, "\n  {name:20}{:>12}", size(weight_bytes))?;
        let Some(memory) = memory else { continue };
        let left = memory.bytes.checked_sub(weight_bytes + sizing.activation_bytes());
        let least_cache = sizing.sequence_bytes(sizing.context().min(LEAST_KV_TOKENS));
        let Some(left) = left.filter(|&left| left >= least_cache) else {
            write!(text, "   does not fit")?;
            continue;
        };
        if lengths.is_empty() {
            write!(text, "   fits")?;
        }
        for &length in &lengths {
            write!(text, " {:>11}", HumanCount((left / sizing.sequence_bytes(length)) as u64).to_string())?;
        }
    }
    writeln!(text)
}

fn precisions(sizing: &Sizing, has_fp8_row: bool) -> Vec<(String, Quantization)> {
    if let Some(method) = sizing.stored_quantization() {
        return vec![(format!("none ({method})"), Quantization::None)];
    }
    let mut precisions = vec![("none", Quantization::None), ("int8", Quantization::Int8), ("int4", Quantization::Int4)];
    if has_fp8_row {
        precisions.insert(1, ("fp8", Quantization::Fp8));
    }
    precisions.into_iter().map(|(name, quantization)| (name.into(), quantization)).collect()
}

/// The settings that would keep a server from running as many sequences as its memory has room for.
fn write_limits(text: &mut String, config: &EngineConfig) -> std::fmt::Result {
    writeln!(text, "\nAt most {} sequences run at once; --max-batch-size changes that.", config.max_batch_size)?;
    match config.kv_max_tokens {
        Some(tokens) => writeln!(text, "The KV cache is limited to {tokens} tokens by kv_cache_config.max_tokens."),
        None if config.kv_fills_memory => Ok(()),
        None => writeln!(
            text,
            "On the CPU the KV cache holds up to four whole contexts; kv_cache_config.max_tokens changes that."
        ),
    }
}

fn size(bytes: usize) -> String {
    BinaryBytes(bytes as u64).to_string()
}

fn count(parameters: usize) -> String {
    match parameters as f64 {
        count @ 1e9.. => format!("{:.1} billion", count / 1e9),
        count @ 1e6.. => format!("{:.0} million", count / 1e6),
        _ => HumanCount(parameters as u64).to_string(),
    }
}
