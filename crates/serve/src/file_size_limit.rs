//! Keeps the process alive when a write exceeds `ulimit -f`.

use std::io;

use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

/// Makes a write past the limit fail as it would on a full disk. By default it kills the process, with SIGXFSZ.
///
/// Tokio installs a handler only from inside a runtime, and then leaves it for the life of the process.
pub(crate) fn ignore_signal() -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let _inside = runtime.enter();
    signal(SignalKind::from_raw(Signal::XFSZ.as_raw())).map(drop)
}
