//! Running cargo and other programs, and the folders that they work in.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};

pub(crate) fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub(crate) fn target_folder() -> anyhow::Result<PathBuf> {
    Ok(std::env::current_exe()?.ancestors().nth(2).context("xtask is in the target folder's `debug`")?.into())
}

/// A cargo command on the workspace. It runs in the caller's folder, where their relative paths start.
pub(crate) fn cargo(args: &[&str]) -> Command {
    cargo_in(workspace(), args)
}

/// Like `cargo`, for the workspace whose manifest is in `root`.
pub(crate) fn cargo_in(root: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.arg(args[0]).arg("--manifest-path").arg(root.join("Cargo.toml")).args(&args[1..]);
    // These variables describe xtask itself. Build scripts watch them, so passing them on would cause rebuilds.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            command.env_remove(name);
        }
    }
    command
}

/// Runs a command to its end, and fails if it does.
pub(crate) fn run(command: &mut Command) -> anyhow::Result<()> {
    let program = command.get_program().display().to_string();
    let first_argument = command.get_args().next().unwrap_or_default().display().to_string();
    let status = command.status().with_context(|| format!("could not run {program}"))?;
    ensure!(status.success(), "{program} {first_argument} failed");
    Ok(())
}

/// Runs the command, and gives what it printed.
pub(crate) fn output(command: &mut Command) -> anyhow::Result<String> {
    let output = command.output().with_context(|| format!("could not run {}", command.get_program().display()))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
