//! Hilt's development commands: `cargo xtask serve`, `test` and `ci`.

mod layering;

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, bail, ensure};

const USAGE: &str = "\
Usage: cargo xtask COMMAND

  serve [ARGS]  Build and run `hilt serve ARGS`
  test [ARGS]   Run the tests that need no GPU and no download; ARGS go to `cargo test`
  ci            Check formatting, lints and layering";

fn main() -> anyhow::Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    match args.as_slice() {
        ["serve", args @ ..] => serve(args),
        ["test", args @ ..] => run(cargo(&["test", "--workspace", "--locked"]).args(args)),
        ["ci"] => {
            run(&mut cargo(&["fmt", "--all", "--check"]))?;
            run(&mut cargo(&["clippy", "--workspace", "--all-targets", "--locked", "--", "--deny", "warnings"]))?;
            layering::check()
        }
        _ => bail!("no such command\n\n{USAGE}"),
    }
}

/// Replaces this process with the server, so that signals reach it.
fn serve(args: &[&str]) -> anyhow::Result<()> {
    let is_fake = args.contains(&"--backend=fake") || args.windows(2).any(|pair| pair == ["--backend", "fake"]);
    // The fake runs no model, so the quicker build will do.
    let binary: &[&str] = if is_fake { &["--bin", "hilt-dev"] } else { &["--bin", "hilt", "--release"] };
    Err(cargo(&["run", "--locked"]).args(binary).args(["--", "serve"]).args(args).exec()).context("could not run cargo")
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// A cargo command on the workspace. It runs in the caller's folder, where their relative paths start.
fn cargo(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.arg(args[0]).arg("--manifest-path").arg(workspace().join("Cargo.toml")).args(&args[1..]);
    // Build scripts watch these variables, which describe xtask: passed on, they would cause rebuilds.
    let own = std::env::vars_os().map(|(name, _)| name).filter(|name| {
        name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    });
    own.for_each(|name| _ = command.env_remove(name));
    command
}

fn run(command: &mut Command) -> anyhow::Result<()> {
    let name = command.get_args().next().unwrap_or_default().display().to_string();
    ensure!(command.status().context("could not run cargo")?.success(), "cargo {name} failed");
    Ok(())
}
