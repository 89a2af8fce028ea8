//! `hilt run-batch`: runs an input file of OpenAI's Batch API with no server and no store.
//!
//! The output file is the only state. Each result is appended as soon as it is ready, so an interrupted run resumes
//! from that file.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use hilt_protocol::openai::batches::ENDPOINTS;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;

use crate::batches::{Dispatcher, InputFault, InputLine, InputReader, answer_line, describe};
use crate::config::{Environment, RunBatchFlags, Settings};
use crate::registry::Registry;
use crate::server;
use crate::state::AppState;
use crate::store::Store;
use crate::tenants::Tenant;

/// The routes accepted in addition to those of the Batch API. vLLM's `run-batch` accepts the first two.
const MORE_ROUTES: [&str; 3] = ["/v1/rerank", "/v1/score", "/v1/messages"];
const MAX_SHOWN_FAULTS: usize = 20;
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// Where there is no terminal for a bar, the progress is logged this often.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) async fn run(flags: RunBatchFlags, registry: &Registry) -> anyhow::Result<()> {
    let RunBatchFlags { input_file, output_file, serve } = flags;
    let mut settings = Settings::resolve(serve, Environment::read())?;
    settings.environment.disable_response_store = true;

    // Both files are checked before the model is loaded, which may take long.
    let ids = check_input(&input_file, &settings)?;
    let mut output = Output::open(output_file, &ids)?;
    if output.done.len() == ids.len() {
        tracing::info!(
            "nothing was run, since every custom_id has a result already; to run them again, name a new output file"
        );
    } else {
        let state = server::load(&settings, registry, Store::absent(&settings.store)).await?;
        let progress = Progress::new(output.done.len(), ids.len());
        let lines = read_input(&input_file, &settings)?;
        let stopped = run_lines(&state, lines, &mut output, progress).await;
        stopped.context("it has stopped; run the same command again to go on")?;
    }
    output.file.sync_all().with_context(|| output.write_error())?;
    let Output { path, done, failed, .. } = output;
    writeln!(std::io::stdout(), "{} has all {} results. {failed} of them are errors.", path.display(), done.len())?;
    Ok(())
}

fn read_input(path: &Path, settings: &Settings) -> anyhow::Result<InputReader<File>> {
    let metadata = path.metadata().with_context(|| format!("could not read {}", path.display()))?;
    ensure!(metadata.is_file(), "{} must be a plain file, since it is read twice", path.display());
    let file = File::open(path).with_context(|| format!("could not read {}", path.display()))?;
    Ok(InputReader::new(file, ENDPOINTS.into_iter().chain(MORE_ROUTES).map(String::from).collect(), settings.limits))
}

/// Gives every line's `custom_id`.
fn check_input(path: &Path, settings: &Settings) -> anyhow::Result<HashSet<String>> {
    let mut ids = HashSet::new();
    let mut faults = Vec::new();
    for line in read_input(path, settings)? {
        match line {
            Ok(line) => _ = ids.insert(line.custom_id),
            Err(InputFault::Line(fault)) => faults.push(describe(&fault)),
            Err(InputFault::Read(cause)) => bail!("could not read {}: {cause}", path.display()),
        }
        if faults.len() == MAX_SHOWN_FAULTS {
            faults.push("and perhaps more".into());
            break;
        }
    }
    ensure!(faults.is_empty(), "{} has faults, and nothing was run:\n  {}", path.display(), faults.join("\n  "));
    ensure!(!ids.is_empty(), "{} has no requests", path.display());
    Ok(ids)
}

async fn run_lines(
    state: &Arc<AppState>,
    lines: InputReader<File>,
    output: &mut Output,
    mut progress: Progress,
) -> anyhow::Result<()> {
    let dispatcher = Arc::new(Dispatcher::new(state, RETRY_DELAY));
    let run_line = |line: Result<InputLine, InputFault>| {
        let dispatcher = Arc::clone(&dispatcher);
        async move {
            let InputLine { custom_id, url, body, .. } = line.map_err(|_| anyhow!("the input file has changed"))?;
            let answer = dispatcher.submit(&Tenant::unlimited(), &url, String::from(body).into()).await.finish().await;
            anyhow::Ok((custom_id, answer))
        }
    };
    let done_before = output.done.clone();
    let left = lines.filter(|line| !line.as_ref().is_ok_and(|line| done_before.contains(&line.custom_id)));
    // Twice the slots, so that a request is tokenized and ready whenever one comes free.
    let slots: usize = state.models.entries().iter().map(|model| model.slots()).sum();
    let mut answers = stream::iter(left).map(run_line).buffer_unordered(2 * slots);
    while let Some((custom_id, answer)) = answers.try_next().await? {
        if answer.error.is_some()
            && let Some(cause) = state.models.entries().iter().find_map(|model| model.failure())
        {
            bail!("the engine has stopped: {cause}");
        }
        output.append(&answer_line(&custom_id, &answer))?;
        output.count(custom_id, answer.status);
        progress.advance();
    }
    Ok(())
}

struct Output {
    path: PathBuf,
    file: File,
    /// The `custom_id`s that already have a result in the file.
    done: HashSet<String>,
    failed: usize,
}

#[derive(Deserialize)]
struct WrittenLine {
    custom_id: String,
    response: WrittenResponse,
}

#[derive(Deserialize)]
struct WrittenResponse {
    status_code: u16,
}

impl Output {
    /// Opens the output file and reads the results of an earlier run. A file with any other content is rejected and
    /// left untouched.
    fn open(path: PathBuf, ids: &HashSet<String>) -> anyhow::Result<Self> {
        let name = path.display().to_string();
        let file = File::options().read(true).append(true).create(true).open(&path);
        let file = file.with_context(|| format!("could not write {name}"))?;
        ensure!(file.metadata()?.is_file(), "{name} must be a plain file, since a run goes on from it");
        if let Err(std::fs::TryLockError::WouldBlock) = file.try_lock() {
            bail!("another run is writing {name}");
        }
        let mut reader = BufReader::new(file.try_clone()?);
        let mut output = Self { path, file, done: HashSet::new(), failed: 0 };
        let mut whole_bytes = 0;
        for number in 1.. {
            let mut line = Vec::new();
            if reader.read_until(b'\n', &mut line).with_context(|| format!("could not read {name}"))? == 0 {
                break;
            }
            let is_ended = line.ends_with(b"\n");
            match serde_json::from_slice(&line) {
                Ok(WrittenLine { custom_id, response }) => {
                    ensure!(
                        ids.contains(&custom_id),
                        "{name} is for another input, which had `{custom_id}`; name a new file"
                    );
                    output.count(custom_id, response.status_code);
                    if !is_ended {
                        output.append("\n")?;
                        break;
                    }
                }
                Err(_) if line.trim_ascii().is_empty() => {}
                // The run was killed, or the disk filled, while this line was being written.
                Err(_) if !is_ended && is_start_of_result(&line) => output.file.set_len(whole_bytes)?,
                Err(_) => bail!("line {number} of {name} is not a result, so the file is left alone; name a new one"),
            }
            whole_bytes += line.len() as u64;
        }
        Ok(output)
    }

    fn append(&mut self, text: &str) -> anyhow::Result<()> {
        self.file.write_all(text.as_bytes()).with_context(|| self.write_error())
    }

    fn count(&mut self, custom_id: String, status: u16) {
        self.done.insert(custom_id);
        self.failed += usize::from(status != 200);
    }

    fn write_error(&self) -> String {
        format!("could not write {}", self.path.display())
    }
}

fn is_start_of_result(text: &[u8]) -> bool {
    const START: &[u8] = br#"{"id":"batch_req_"#;
    text.starts_with(START) || START.starts_with(text)
}

/// A bar on a terminal, and a line now and then in a log.
struct Progress {
    bar: ProgressBar,
    /// When the last line was logged. It is unset on a terminal.
    logged_at: Option<Instant>,
}

impl Progress {
    fn new(done: usize, total: usize) -> Self {
        if done > 0 {
            tracing::info!("going on from an earlier run, which did {done} of the {total} requests");
        }
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} requests, {elapsed} so far, {eta} left");
        let bar =
            ProgressBar::new(total as u64).with_style(style.expect("the template is valid")).with_position(done as u64);
        bar.reset_eta();
        bar.tick();
        Self { bar, logged_at: (!std::io::stderr().is_terminal()).then(Instant::now) }
    }

    fn advance(&mut self) {
        self.bar.inc(1);
        if let Some(logged_at) = self.logged_at.as_mut().filter(|logged_at| logged_at.elapsed() >= LOG_INTERVAL) {
            tracing::info!("{} of {} requests are done", self.bar.position(), self.bar.length().unwrap_or_default());
            *logged_at = Instant::now();
        }
    }
}
