//! The log, on standard error.

use std::io::IsTerminal;

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::config::LogFormat;

/// The most log lines that may be buffered. A dedicated thread writes them, so a full pipe drops further lines rather
/// than blocking requests.
const MAX_PENDING: usize = 16_384;

/// Dropping the guard writes what is pending.
pub(crate) fn start(level: LevelFilter, format: LogFormat) -> WorkerGuard {
    // Log only errors from libraries, unless the level is debug or higher.
    let libraries = if level >= LevelFilter::DEBUG { LevelFilter::INFO } else { level.min(LevelFilter::ERROR) };
    let filter = Targets::new().with_target("hilt", level).with_default(libraries);
    let writer = NonBlockingBuilder::default().buffered_lines_limit(MAX_PENDING).thread_name("hilt-log");
    let (writer, guard) = writer.finish(std::io::stderr());
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed(),
    };
    // An embedding program may have set up its own logging.
    let _ = tracing_subscriber::registry().with(lines).with(filter).try_init();
    guard
}
