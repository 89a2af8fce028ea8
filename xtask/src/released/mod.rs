//! Checks backward compatibility: code that was written for a release must build and pass against the current crates.

mod api;
mod outside;
mod record;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use self::outside::OutsideWorkspace;
pub(crate) use self::record::record;
use crate::process::{cargo, output, run, workspace};

/// The released commits. To add one, list it here and run `cargo xtask released record COMMIT`.
const RELEASES: &[&str] = &["8de2500"];

/// Checks today's crates against every release. `test_args` go to the released tests.
pub(crate) fn check(test_args: &[&str]) -> anyhow::Result<()> {
    for commit in RELEASES {
        let store = records(commit).join("store.sqlite");
        ensure!(store.exists(), "{} is missing: run `cargo xtask released record {commit}`", store.display());
    }
    println!("Opening the stores of the releases, and serving on a device that has only the released methods");
    run(&mut cargo(&["test", "--workspace", "--locked", "--test", "server", "--", "released::"]))?;

    for commit in RELEASES {
        println!("Looking for every public item of {commit}");
        api::check(commit)?;

        if let Err(cause) = find_commit(commit) {
            println!("skipped the examples and tests of {commit}: {cause:#}");
            continue;
        }
        println!("Building the examples and tests of {commit} on today's crates");
        let outside = OutsideWorkspace::create(commit)?;
        outside.build().with_context(|| format!("code that was written for {commit} no longer builds"))?;
        outside.test(&skipped_tests(commit)?, test_args).with_context(|| {
            let list = records(commit).join("skipped_tests.txt");
            format!("a test of {commit} fails. If the change is meant, give the reason in {}", list.display())
        })?;
    }
    Ok(())
}

/// The folder with what is kept of a release in the repository.
fn records(commit: &str) -> PathBuf {
    workspace().join("crates/testkit/released").join(commit)
}

/// The names of the released tests that assert something that has since been changed on purpose.
fn skipped_tests(commit: &str) -> anyhow::Result<Vec<String>> {
    let file = records(commit).join("skipped_tests.txt");
    if !file.exists() {
        return Ok(Vec::new());
    }
    let mut names = Vec::new();
    for line in fs::read_to_string(&file)?.lines() {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (name, _reason) =
            line.trim().split_once(' ').with_context(|| format!("{} gives no reason for {line}", file.display()))?;
        names.push(name.to_owned());
    }
    Ok(names)
}

fn git(args: &[&str]) -> Command {
    let mut command = Command::new("git");
    command.current_dir(workspace()).args(args);
    command
}

fn find_commit(commit: &str) -> anyhow::Result<()> {
    ensure!(workspace().join(".git").exists(), "their source comes from git, and this folder is not a git checkout");
    output(&mut git(&["cat-file", "-e", &format!("{commit}^{{commit}}")]))
        .context("git cannot find the commit. If the clone is shallow, run `git fetch --unshallow`")?;
    Ok(())
}

/// Writes the files of `commit` into `folder`. They get the commit's time, so doing it again causes no rebuild.
fn extract(commit: &str, folder: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(folder)?;
    let mut archive = git(&["archive", commit]).stdout(Stdio::piped()).spawn().context("could not run git")?;
    let stream = archive.stdout.take().expect("it is piped");
    run(Command::new("tar").arg("-x").arg("-C").arg(folder).stdin(stream))?;
    ensure!(archive.wait()?.success(), "git archive failed");
    Ok(())
}
