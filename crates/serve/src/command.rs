//! The process: arguments, signals and the exit code.

use std::ffi::OsString;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use hilt_executor::Task;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::level_filters::LevelFilter;

use crate::backends::{self, Backend};
use crate::config::{Cli, Command, CudaCheckFlags, Environment, LogFormat, ServeFlags, Settings, spell_out};
use crate::models::Entry;
use crate::registry::Registry;
use crate::server::Server;
use crate::state::AppState;
use crate::{bench, chat, file_size_limit, inspect, logging, run_batch};

/// Runs the command line with these executors and routes.
pub fn run(registry: Registry) -> ExitCode {
    run_with(std::env::args_os(), registry)
}

/// The same with these arguments, of which the first is the program's name.
pub fn run_with(args: impl IntoIterator<Item = OsString>, registry: Registry) -> ExitCode {
    let command = Cli::parse_from(args.into_iter().map(spell_out)).command;
    let (level, format) = match &command {
        Command::Serve(flags) | Command::Embeddings(flags) => (flags.log_level.into(), flags.log_format),
        Command::Bench(flags) => (flags.serve.log_level.into(), flags.serve.log_format),
        Command::RunBatch(flags) => (flags.serve.log_level.into(), flags.serve.log_format),
        Command::Chat(flags) => (quiet(flags.serve.log_level.into()), flags.serve.log_format),
        Command::Inspect(flags) => (quiet(flags.log_level.into()), flags.log_format),
        Command::Check { .. } | Command::Completions { .. } => (LevelFilter::INFO, LogFormat::Text),
    };
    // Before anything is logged, since the log may itself be a file at its limit.
    let handled = file_size_limit::ignore_signal();
    let log = logging::start(level, format);
    if let Err(error) = handled {
        tracing::warn!("a write past the file size limit will kill the process: {error}");
    }
    let outcome = match command {
        Command::Serve(flags) => serve(*flags, &registry),
        Command::Embeddings(flags) => serve(flags.for_embeddings(), &registry),
        Command::Bench(flags) => runtime().and_then(|runtime| runtime.block_on(bench::run(*flags, &registry))),
        Command::RunBatch(flags) => runtime().and_then(|runtime| runtime.block_on(run_batch::run(*flags, &registry))),
        Command::Chat(flags) => runtime().and_then(|runtime| chat::run(*flags, &registry, runtime)),
        Command::Inspect(flags) => runtime().and_then(|runtime| runtime.block_on(inspect::run(*flags, &registry))),
        Command::Completions { shell } => write_completions(shell),
        Command::Check { backend, timings, json, tiny, cuda } => {
            backend_to_check(&backend, cuda, &registry).and_then(|backend| {
                check(&*backend)?;
                if timings { write_timings(&*backend, tiny, &json) } else { Ok(()) }
            })
        }
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if format == LogFormat::Json {
        tracing::error!("{error:#}");
    } else {
        drop(log);
        eprintln!("error: {error:#}");
    }
    ExitCode::FAILURE
}

/// A command whose output is for a person leaves out the server's routine lines. `--log-level debug` brings them back.
fn quiet(level: LevelFilter) -> LevelFilter {
    if level == LevelFilter::INFO { LevelFilter::WARN } else { level }
}

fn write_completions(shell: Shell) -> anyhow::Result<()> {
    // `generate` would panic if it wrote to a closed pipe itself.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "hilt", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

fn runtime() -> anyhow::Result<tokio::runtime::Runtime> {
    tokio::runtime::Runtime::new().context("could not start the runtime")
}

fn serve(flags: ServeFlags, registry: &Registry) -> anyhow::Result<()> {
    let settings = Settings::resolve(flags, Environment::read())?;
    let runtime = runtime()?;
    let outcome = runtime.block_on(async {
        // Before the model loads, since a container's first process ignores a signal that it has no handler for.
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let hangup = signal(SignalKind::hangup())?;
        // Each signal gives the delay before draining. Ctrl-C has none, since no load balancer has to notice it.
        let mut next_signal = async || {
            tokio::select! {
                _ = terminate.recv() => settings.drain_delay,
                _ = interrupt.recv() => Duration::ZERO,
            }
        };
        let server = tokio::select! {
            server = Server::start(&settings, registry) => server?,
            _ = next_signal() => return Ok(()),
        };
        tokio::spawn(reload_tenants_on(hangup, Arc::downgrade(server.state())));
        announce(&server.state().models.entries(), server.address(), &settings);

        // The first signal drains, and a second does not wait for that.
        let (drain, draining) = tokio::sync::oneshot::channel();
        let watch_signals = async {
            let _ = drain.send(next_signal().await);
            tracing::info!("shutting down when the requests in flight have ended; signal again to stop now");
            next_signal().await
        };
        tokio::select! {
            served = server.serve(async { draining.await.unwrap_or_default() }) => served,
            _ = watch_signals => Ok(()),
        }
    });
    // A model may still be loading.
    runtime.shutdown_background();
    outcome
}

async fn reload_tenants_on(mut hangup: Signal, state: Weak<AppState>) {
    while let Some(state) = hangup.recv().await.and_then(|()| state.upgrade()) {
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || state.reload_tenants()).await {
            tracing::error!("the tenants were not reloaded, and the old ones stay in force: {error:#}");
        }
    }
}

fn backend_to_check(name: &str, mut cuda: CudaCheckFlags, registry: &Registry) -> anyhow::Result<Arc<dyn Backend>> {
    if cuda == CudaCheckFlags::default() {
        return registry.backend(name);
    }
    ensure!(
        matches!(name, "auto" | "cuda"),
        "--deterministic, --tune, --cuda-kernels, --no-cuda-graphs and --no-early-launch are for `--backend cuda`"
    );
    if let Some(Some(model)) = &mut cuda.tune {
        let settings = Settings::from_args([&*model], Environment::read())?;
        *model = runtime()?.block_on(crate::hub::locate(&settings, None))?.path;
    }
    backends::cuda_with(cuda)
}

fn check(backend: &dyn Backend) -> anyhow::Result<()> {
    let mut out = std::io::stdout();
    let mut failures = 0;
    for (device, findings) in backend.check()? {
        writeln!(out, "{device}\n  {:26}{:>10}{:>12}", "", "error", "tolerance")?;
        for finding in findings {
            let verdict = finding.check().map_or("FAILED", |()| "ok");
            writeln!(out, "  {:26}{:>10.6}{:>12.6}  {verdict}", finding.name, finding.error, finding.tolerance)?;
            failures += usize::from(finding.check().is_err());
        }
    }
    ensure!(failures == 0, "{failures} checks failed");
    Ok(())
}

fn write_timings(backend: &dyn Backend, tiny: bool, json: &Path) -> anyhow::Result<()> {
    let timings = backend.timings(tiny)?;
    write!(std::io::stdout(), "\n{timings}")?;
    let text = serde_json::to_string_pretty(&timings)? + "\n";
    std::fs::write(json, text).with_context(|| format!("could not write {}", json.display()))?;
    Ok(writeln!(std::io::stdout(), "These are in {} too.", json.display())?)
}

fn announce(models: &[Arc<Entry>], mut address: SocketAddr, settings: &Settings) {
    if address.ip().is_unspecified() {
        address.set_ip(IpAddr::V4(Ipv4Addr::LOCALHOST));
    }
    let names: Vec<_> = models.iter().map(|model| model.name.as_str()).collect();
    let scheme = if settings.tls.is_some() { "https" } else { "http" };
    let key = if settings.access.tenants.is_some() { r#" -H "Authorization: Bearer $HILT_API_KEY""# } else { "" };
    let examples = [
        (
            Task::Generate,
            "/v1/chat/completions",
            r#"{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}"#,
        ),
        (Task::Embed, "/v1/embeddings", r#"{"input": "Hello!"}"#),
        (Task::Rerank, "/v1/rerank", r#"{"query": "pets", "documents": ["A dog.", "A car."]}"#),
    ];
    let is_served = |task: Task| models.iter().any(|model| model.task == task);
    let mut text = format!("Hilt is ready: {} at {scheme}://{address}\n\n", names.join(", "));
    for (_, path, body) in examples.into_iter().filter(|&(task, ..)| is_served(task)) {
        text += &format!("  curl {scheme}://{address}{path}{key} -H 'Content-Type: application/json' -d '{body}'\n");
    }
    let advice = if is_served(Task::Generate) { "Chat in a browser at that address, and read" } else { "Read" };
    // A closed stdout is no reason to stop serving.
    let _ = writeln!(std::io::stdout(), "{text}\n{advice} the API under /docs.");
}
