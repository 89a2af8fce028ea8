//! The commands of `hilt`, and the flags that each has besides those of `hilt serve`.

use std::ffi::OsString;
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::PathBuf;

use clap::builder::{StringValueParser, TypedValueParser};
use clap::{Arg, Args, Parser, Subcommand};
use clap_complete::Shell;
use hilt_executor::benchmark::Workload;

use super::cli::{ServeFlags, WeightType};
use super::spelling::{backend_name, whole_number};

/// An LLM inference server.
#[derive(Debug, Parser)]
#[command(name = "hilt", bin_name = "hilt", version)]
pub(crate) struct Cli {
    /// What to do.
    #[command(subcommand)]
    pub(crate) command: Command,
}

/// Spells out vLLM's flags of two letters after one dash, which `clap` would read as two flags.
pub(crate) fn spell_out(argument: OsString) -> OsString {
    const FLAGS: [(&str, &str); 2] = [("-tp", "--tensor-parallel-size"), ("-ep", "--enable-expert-parallel")];
    let spelled_out = FLAGS.into_iter().find_map(|(short, long)| {
        let value = argument.to_str()?.strip_prefix(short).filter(|rest| rest.is_empty() || rest.starts_with('='))?;
        Some(format!("{long}{value}").into())
    });
    spelled_out.unwrap_or(argument)
}

/// The flags that are most often given for loading a model, which `hilt chat --url` does not do.
const LOADING_FLAGS: [&str; 7] =
    ["more_models", "config", "backend", "quantization", "chat_template", "tokenizer", "revision"];

/// Leaves a flag that only a listening server needs out of the help of a command that opens no port. The flag is still accepted.
fn hide_server_flag(flag: Arg) -> Arg {
    const SERVER_FLAGS: [&str; 11] = [
        "more_models",
        "host",
        "port",
        "api_key",
        "admin_key",
        "allowed_origins",
        "served_model_name",
        "strict_model_names",
        "store",
        "otlp_traces_endpoint",
        "triton_stream_deltas",
    ];
    let is_for_servers = SERVER_FLAGS.contains(&flag.get_id().as_str()) || flag.get_help_heading() == Some("TLS");
    if is_for_servers { flag.hide(true) } else { flag }
}

/// What to do.
#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Serve one model or several over HTTP.
    Serve(Box<ServeFlags>),
    /// Serve an embedding model, as `trtllm-serve embeddings` does. It is `serve` with `--task embed`.
    Embeddings(Box<ServeFlags>),
    /// Chat in the terminal, with a model that is loaded here or with a running server.
    #[command(mut_args = hide_server_flag)]
    #[command(mut_arg("api_key", |key| key.hide(false).help("The key of the server at --url. HILT_API_KEY sets it too")))]
    Chat(Box<ChatFlags>),
    /// Say whether a model loads, how much memory it takes, and how many sequences fit. It downloads no weights.
    #[command(mut_args = hide_server_flag)]
    Inspect(Box<ServeFlags>),
    /// Run a file of requests in the format of OpenAI's Batch API, with the flags of `serve`. It opens no port.
    RunBatch(Box<RunBatchFlags>),
    /// Time a model on this machine, with the flags of `serve`. It opens no port.
    Bench(Box<BenchFlags>),
    /// Compare this machine's kernels with the reference. It needs no model and no network.
    Check {
        /// The executor to check: auto, cpu or cuda
        #[arg(long, value_name = "NAME", default_value = "auto", value_parser = StringValueParser::new().map(backend_name))]
        backend: String,
        /// Then time the GPU's kernels and two models with random weights, against the card's own ceilings
        #[arg(long)]
        timings: bool,
        /// Where the timings are written
        #[arg(long, value_name = "FILE", default_value = "hilt-timings.json", requires = "timings")]
        json: PathBuf,
        /// Time tiny sizes, which shows only that the timings run
        #[arg(long, requires = "timings")]
        tiny: bool,
        #[command(flatten)]
        cuda: CudaCheckFlags,
    },
    /// Print the script that makes a shell complete hilt's commands and flags.
    Completions {
        /// The shell to write it for
        shell: Shell,
    },
}

/// The flags of `hilt chat`.
#[derive(Debug, Args)]
pub(crate) struct ChatFlags {
    /// Chat with the server at this address, and load nothing. MODEL is then one of that server's names
    #[arg(long, help_heading = "Chat", conflicts_with_all = LOADING_FLAGS)]
    pub(crate) url: Option<String>,
    /// The system prompt
    #[arg(long, value_name = "TEXT", help_heading = "Chat")]
    pub(crate) system: Option<String>,
    /// The sampling temperature [default: the model's own]
    #[arg(long, value_name = "T", help_heading = "Chat")]
    pub(crate) temperature: Option<f32>,
    /// The most tokens in a reply [default: as many as the context has room for]
    #[arg(long, value_name = "N", alias = "max_tokens", help_heading = "Chat", value_parser = whole_number::<NonZeroUsize>)]
    pub(crate) max_tokens: Option<NonZeroUsize>,
    #[command(flatten)]
    pub(crate) serve: ServeFlags,
}

/// The flags of `hilt run-batch`.
#[derive(Debug, Args)]
pub(crate) struct RunBatchFlags {
    /// The requests, one on each line
    #[arg(short, long, value_name = "IN.jsonl", alias = "input_file")]
    pub(crate) input_file: PathBuf,
    /// Where the results go, one on each line. Requests that already have a result there are not run again
    #[arg(short, long, value_name = "OUT.jsonl", alias = "output_file")]
    pub(crate) output_file: PathBuf,
    #[command(flatten)]
    pub(crate) serve: ServeFlags,
}

/// The flags of `hilt bench`.
#[derive(Debug, Args)]
pub(crate) struct BenchFlags {
    /// The workloads to run, with commas between them [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = Workload::ALL.map(|workload| workload.name))]
    pub(crate) only: Vec<String>,
    /// How many times each is run. Its speed is the median
    #[arg(long, value_name = "N", default_value = "1", value_parser = whole_number::<NonZeroU16>)]
    pub(crate) rounds: NonZeroU16,
    #[command(flatten)]
    pub(crate) serve: ServeFlags,
}

/// The flags of `hilt check` that are for a GPU.
#[derive(Debug, Default, PartialEq, Args)]
pub(crate) struct CudaCheckFlags {
    /// Check only these kernels, and in this process, where a sanitizer or a profiler can watch them
    #[arg(long, value_name = "NAME", value_parser = ["hopper", "ampere"], help_heading = "CUDA")]
    pub(crate) cuda_kernels: Option<String>,
    /// Launch kernels one by one, and never as a graph
    #[arg(long, help_heading = "CUDA")]
    pub(crate) no_cuda_graphs: bool,
    /// On Hopper, start no kernel before the last has ended
    #[arg(long, help_heading = "CUDA")]
    pub(crate) no_early_launch: bool,
    /// Check and time the kernels as `hilt serve --deterministic` runs them
    #[arg(long, help_heading = "CUDA")]
    pub(crate) deterministic: bool,
    /// Before the timings, find this card's fastest tile shapes, and keep them for `hilt serve`. They are for this model, named as for `hilt serve`, or else for those that are timed
    #[arg(long, value_name = "MODEL", requires = "timings", help_heading = "CUDA")]
    pub(crate) tune: Option<Option<PathBuf>>,
    /// What the tuned model's weights are rounded to as they load [default: none]
    #[arg(long, value_name = "TYPE", requires = "tune", help_heading = "CUDA", ignore_case = true)]
    pub(crate) quantization: Option<WeightType>,
}
