//! The start-up check of a set of kernels, in a child process and with a deadline.
//!
//! A wrong barrier hangs a kernel forever, and a fault breaks the CUDA context for the rest of its process. So kernels
//! first run in a process that can be killed, which leaves the caller's own process able to try other kernels.
//!
//! The child is the running executable, started again. That may be any program that links Hilt, so the child never
//! reaches its `main`: see [`child`]. It writes a line for each [`Report`], and the parent waits a bounded time for
//! each line.

mod child;

use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, fs, thread};

use super::{Cuda, CudaOptions, Target, driver};
use crate::check::{self, CheckError, Finding, LatentShape};
use crate::{Dtype, RecurrentHeads};

/// This names the running program even after its file has been replaced.
const THIS_PROGRAM: &str = "/proc/self/exe";
/// Set for the child alone. It holds the options to check.
const OPTIONS_VARIABLE: &str = "HILT_CUDA_PROBE";
/// The least time allowed for loading the kernels, which the driver compiles on first use.
const LOAD_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a killed child has to release the GPU. One that is stuck in the driver may never do so.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a set of kernels is not to be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProbeError {
    /// The kernels did not load, faulted, or gave wrong numbers.
    #[error("{0}")]
    Failed(String),
    /// The child made no progress, and was killed.
    #[error("the GPU hung: it gave no result for {} seconds, at {stage}", timeout.as_secs_f64())]
    Hung {
        /// What it was doing.
        stage: String,
        /// How long it was given.
        timeout: Duration,
    },
    /// The child could not start, or ended with no verdict.
    #[error("the process that checks them {0}")]
    Process(String),
    /// The kernels failed in the caller's own process, which may no longer be able to use the GPU.
    #[error(transparent)]
    InThisProcess(CheckError),
}

/// What the child tells its parent.
enum Report {
    Started(String),
    /// The GPU has delivered a result.
    Progress,
    Passed,
    Failed(String),
}

impl Report {
    const PREFIX: &str = "hilt-probe ";

    fn to_line(&self) -> String {
        let text = match self {
            Self::Started(stage) => format!("started {stage}"),
            Self::Progress => "progress".into(),
            Self::Passed => "passed".into(),
            Self::Failed(cause) => format!("failed {}", cause.replace('\n', " ")),
        };
        format!("{}{text}\n", Self::PREFIX)
    }

    /// `None` for a line that something else has written, such as a tool that watches the driver.
    fn from_line(line: &str) -> Option<Self> {
        let (_, text) = line.split_once(Self::PREFIX)?;
        match text.split_once(' ').unwrap_or((text, "")) {
            ("started", stage) => Some(Self::Started(stage.into())),
            ("progress", _) => Some(Self::Progress),
            ("passed", _) => Some(Self::Passed),
            ("failed", cause) => Some(Self::Failed(cause.into())),
            _ => None,
        }
    }
}

impl CudaOptions {
    fn to_variable(self) -> String {
        let target = self.target.map_or("best".into(), |target| format!("{target:?}"));
        format!("{target} {} {} {}", self.max_graph_batch, self.early_launch, self.deterministic)
    }

    fn from_variable(text: &str) -> Option<Self> {
        let mut words = text.split(' ');
        let target = match words.next()? {
            "best" => None,
            "Ampere" => Some(Target::Ampere),
            "Hopper" => Some(Target::Hopper),
            _ => return None,
        };
        Some(Self {
            target,
            max_graph_batch: words.next()?.parse().ok()?,
            early_launch: words.next()?.parse().ok()?,
            deterministic: words.next()?.parse().ok()?,
        })
    }
}

impl Cuda {
    /// Compares every kernel with the reference, at small shapes and at shapes that fill the card.
    ///
    /// It runs in a child process, which is killed if the GPU gives no result for `stall_timeout`. Options
    /// that have passed are not checked again. Where Hilt is in a shared library and not in the program itself, there
    /// is no child to start, and the check runs in this process with no deadline.
    pub fn probe(options: CudaOptions, stall_timeout: Duration) -> Result<(), ProbeError> {
        static PASSED: Mutex<Vec<CudaOptions>> = Mutex::new(Vec::new());
        let mut passed = PASSED.lock().unwrap_or_else(PoisonError::into_inner);
        if passed.contains(&options) {
            return Ok(());
        }
        if is_linked_into_program() {
            let mut child = spawn(options).map_err(|error| ProbeError::Process(format!("did not start: {error}")))?;
            let verdict = watch(&mut child, stall_timeout);
            let ending = kill(child);
            verdict.unwrap_or(Err(ProbeError::Process(ending)))?;
        } else {
            tracing::warn!("Hilt is not linked into this program, so the GPU is checked in it, with no deadline");
            run_checks(options, |_| {}, || {}).map_err(ProbeError::InThisProcess)?;
        }
        passed.push(options);
        Ok(())
    }
}

/// The check itself. `start` is told each stage before it begins.
fn run_checks(options: CudaOptions, start: fn(&str), on_progress: fn()) -> Result<(), CheckError> {
    let mut gpu = Cuda::with_options(0.0, options)?;
    gpu.on_progress = on_progress;
    start("the small shapes");
    check::every_kernel(&mut gpu, Dtype::Bf16)?;
    start("real heads of recurrent layers and latent attention");
    check_real_heads(&mut gpu)?;
    for case in gpu.full_load_cases() {
        start(&case.name());
        case.measure(&mut gpu)?.check()?;
    }
    Ok(())
}

/// Checks a head or two of each real size. The small shapes leave most of these kernels' registers at zero, and
/// exercise neither the convolution for aligned channels nor the recurrences for the longest keys.
fn check_real_heads(gpu: &mut Cuda) -> Result<(), CheckError> {
    // This prompt is long enough to be split.
    let mut findings = check::latent(gpu, Dtype::Bf16, LatentShape { heads: 1, latent: 512, rope: 64, prompt: 66 })?;
    for (key_dim, prompt) in [(128, 18), (256, 3)] {
        let heads = RecurrentHeads { key: 1, value: 1, key_dim, value_dim: 32, is_tiled: false };
        findings.extend(check::recurrent(gpu, Dtype::Bf16, heads, prompt)?);
    }
    findings.iter().try_for_each(Finding::check)
}

fn spawn(options: CudaOptions) -> io::Result<Child> {
    let mut command = Command::new(THIS_PROGRAM);
    command.arg0("hilt-cuda-probe").env(OPTIONS_VARIABLE, options.to_variable());
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    // The program may have loaded its driver from a path of its own, in code that the child never reaches.
    if let Some(driver) = driver::driver_address().and_then(file_mapped_at) {
        let mut preloaded = env::var_os("LD_PRELOAD").unwrap_or_default();
        preloaded.push(":");
        preloaded.push(driver);
        command.env("LD_PRELOAD", preloaded);
    }
    command.spawn()
}

/// The child's verdict, or `None` if it ended without one.
fn watch(child: &mut Child, stall_timeout: Duration) -> Option<Result<(), ProbeError>> {
    let output = BufReader::new(child.stdout.take()?);
    let (sender, reports) = mpsc::channel();
    thread::spawn(move || {
        let mut reports = output.lines().map_while(Result::ok).filter_map(|line| Report::from_line(&line));
        reports.try_for_each(|report| sender.send(report).ok())
    });

    let mut stage = "loading the kernels".to_owned();
    let mut timeout = LOAD_TIMEOUT.max(stall_timeout);
    loop {
        match reports.recv_timeout(timeout) {
            Ok(Report::Started(next)) => {
                stage = next;
                timeout = stall_timeout;
            }
            Ok(Report::Progress) => {}
            Ok(Report::Passed) => return Some(Ok(())),
            Ok(Report::Failed(cause)) => return Some(Err(ProbeError::Failed(cause))),
            Err(RecvTimeoutError::Timeout) => return Some(Err(ProbeError::Hung { stage, timeout })),
            Err(RecvTimeoutError::Disconnected) => return None,
        }
    }
}

/// Kills the child if it still runs, and waits until the GPU is free of it. Gives how it ended.
fn kill(mut child: Child) -> String {
    let _ = child.kill();
    let (sender, exit) = mpsc::channel();
    thread::spawn(move || sender.send(child.wait()));
    match exit.recv_timeout(EXIT_TIMEOUT) {
        Ok(Ok(status)) => format!("ended with {status}"),
        _ => "ended with no verdict".into(),
    }
}

/// Whether starting the program again would run the code in [`child`].
fn is_linked_into_program() -> bool {
    let program = fs::read_link(THIS_PROGRAM).ok();
    program.is_some() && program == file_mapped_at(child::run_if_asked as *const () as usize)
}

/// The file that this process has mapped at `address`.
fn file_mapped_at(address: usize) -> Option<PathBuf> {
    let maps = fs::read("/proc/self/maps").ok()?;
    // A line is `START-END PERMISSIONS OFFSET DEVICE INODE PATH`, and only the path has a slash.
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let path = &line[line.find('/')?..];
        range.contains(&address).then(|| path.into())
    })
}
