//! The parsers under cargo-fuzz.

use std::process::Command;

use anyhow::{Context, ensure};

use crate::process::{run, target_folder, workspace};

const TARGETS: [&str; 6] = ["gguf_files", "grammars", "harmony", "kv_handoff", "stop_strings", "tool_calls"];

/// Fuzzes each target in `names`, or else every target, for `seconds` each. The corpus is kept for the next run.
pub(crate) fn fuzz(seconds: &str, names: &[&str]) -> anyhow::Result<()> {
    let seconds: u32 = seconds.parse().context("the first argument is the seconds for each target")?;
    let project = workspace().join("crates/testkit/fuzz");
    let kept = target_folder()?.join("fuzz");
    // Copy the lock file, so that the fuzzer tests the dependency versions that are shipped.
    std::fs::copy(workspace().join("Cargo.lock"), project.join("Cargo.lock"))?;
    for name in if names.is_empty() { &TARGETS } else { names } {
        ensure!(TARGETS.contains(name), "there is no target `{name}`; there are: {}", TARGETS.join(", "));
        let corpus = kept.join("corpus").join(name);
        std::fs::create_dir_all(&corpus)?;
        let mut command = Command::new(env!("CARGO"));
        // The parsers have no unsafe code, and a sanitizer would need a nightly compiler.
        command.args(["fuzz", "run", "--sanitizer", "none", "--debug-assertions", "--codegen-units", "16"]);
        command.arg("--fuzz-dir").arg(&project).arg("--target-dir").arg(&kept).arg("parsers").arg(corpus);
        command.args([
            "--",
            &format!("-max_total_time={seconds}"),
            "-max_len=1024",
            "-timeout=10",
            "-verbosity=0",
            "-print_funcs=0",
            "-print_final_stats=1",
        ]);
        eprintln!("Fuzzing {name}");
        run(command.env("HILT_FUZZ_TARGET", name)).context("if cargo-fuzz is missing: cargo install cargo-fuzz")?;
    }
    Ok(())
}
