//! The probe's side in the child process.
//!
//! It runs as a constructor, before `main`, and ends the process itself. So it works in any program that links Hilt,
//! whatever that does with its arguments, and none of the program's own work is done twice.

use std::ffi::c_int;
use std::io::{self, Write};
use std::{env, panic, thread};

use super::{OPTIONS_VARIABLE, Report, run_checks};
use crate::CudaOptions;

// SAFETY: the loader calls each function in this section once, after the C library is ready. This one ignores the
// arguments, does not unwind, and needs nothing that `main` sets up.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = run_if_asked;

// SAFETY: this is the C library's declaration, and any status is valid.
unsafe extern "C" {
    /// Unlike `exit` it runs no handlers. The driver's would wait for a kernel that hangs.
    safe fn _exit(status: c_int) -> !;
}

pub(super) extern "C" fn run_if_asked() {
    let Some(options) = env::var(OPTIONS_VARIABLE).ok().and_then(|text| CudaOptions::from_variable(&text)) else {
        return;
    };
    panic::set_hook(Box::new(|panic| finish(&Report::Failed(panic.to_string()))));
    // The parent holds this pipe open. If the parent dies, a hung child must not keep the GPU busy.
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        _exit(1)
    });
    match run_checks(options, |stage| send(&Report::Started(stage.into())), || send(&Report::Progress)) {
        Ok(()) => finish(&Report::Passed),
        Err(cause) => finish(&Report::Failed(cause.to_string())),
    }
}

fn send(report: &Report) {
    // Standard output is flushed at each newline. A write fails only if the parent has gone.
    let _ = io::stdout().write_all(report.to_line().as_bytes());
}

fn finish(verdict: &Report) -> ! {
    send(verdict);
    _exit(matches!(verdict, Report::Failed(_)).into())
}
