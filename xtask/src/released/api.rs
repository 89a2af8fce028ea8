//! Every item that a release's documentation showed must still be public, under the same path.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use serde_json::Value;

use super::records;
use crate::process::{cargo, output, run, target_folder};

/// Fails if a path in the release's `api.txt` is missing from today's crates, or is private there.
pub(super) fn check(commit: &str) -> anyhow::Result<()> {
    let list = records(commit).join("api.txt");
    let paths = fs::read_to_string(&list).with_context(|| format!("could not read {}", list.display()))?;
    let folder = target_folder()?.join("released").join(format!("{commit}-api"));
    fs::create_dir_all(&folder)?;
    let flags = compiler_flags(&folder)?;
    check_paths_exist(&paths, &folder, &flags).with_context(|| format!("a public item of {commit} is gone"))?;
    check_members_are_public(&paths, &folder, &flags)
}

/// Makes each path a link in a doc comment, and has rustdoc resolve them. Unlike a `use`, a link can name a method or
/// a field. Unlike a call, it needs no arguments or type parameters.
fn check_paths_exist(paths: &str, folder: &Path, flags: &[String]) -> anyhow::Result<()> {
    let mut source = String::new();
    for path in paths.lines() {
        writeln!(source, "//! [{path}]")?;
    }
    let file = folder.join("links.rs");
    fs::write(&file, source)?;
    run(Command::new("rustdoc").arg(file).args(flags).args(["--deny", "warnings"]))
}

/// A link also resolves to a private method or field, so rustc is asked about those. The code that names them does
/// not compile, since generic items lack their type parameters. Only the errors about privacy count.
fn check_members_are_public(paths: &str, folder: &Path, flags: &[String]) -> anyhow::Result<()> {
    // The error for this private field proves that rustc got as far as checking privacy.
    let mut source = String::from("const _: fn(&String) = |value| _ = &value.vec;\n");
    for path in paths.lines() {
        if let Some(function) = path.strip_prefix("fn@") {
            writeln!(source, "const _: fn() = || _ = {function};")?;
        } else if let Some((owner, field)) = path.strip_prefix("field@").and_then(|path| path.rsplit_once("::")) {
            writeln!(source, "const _: fn(&{owner}) = |value| _ = &value.r#{field};")?;
        }
    }
    let file = folder.join("members.rs");
    fs::write(&file, source)?;
    let mut rustc = Command::new("rustc");
    rustc.arg(file).args(flags).args(["--crate-type=lib", "--emit=metadata", "--error-format=short"]);
    let errors = String::from_utf8(rustc.output().context("could not run rustc")?.stderr)?;

    let is_about_privacy = |line: &&str| line.contains("error[E0616]") || line.contains("error[E0624]");
    let (planted, private): (Vec<&str>, Vec<&str>) =
        errors.lines().filter(is_about_privacy).partition(|line| line.contains("members.rs:1:"));
    ensure!(!planted.is_empty(), "rustc stopped before it checked privacy:\n{errors}");
    ensure!(private.is_empty(), "released methods or fields have become private:\n{}", private.join("\n"));
    Ok(())
}

/// The flags with which rustc and rustdoc find today's Hilt libraries, as the tests built them.
fn compiler_flags(out_folder: &Path) -> anyhow::Result<Vec<String>> {
    let mut flags = vec![
        "--edition=2024".to_owned(),
        format!("--out-dir={}", out_folder.display()),
        format!("-Ldependency={}", target_folder()?.join("debug/deps").display()),
    ];
    let mut build = cargo(&["build", "--workspace", "--locked", "--test", "server"]);
    build.args(["--message-format", "json-render-diagnostics"]).stderr(Stdio::inherit());
    for line in output(&mut build)?.lines() {
        let message: Value = serde_json::from_str(line)?;
        if let Some(name) = message["target"]["name"].as_str()
            && let Some(file) = message["filenames"][0].as_str()
            && name.starts_with("hilt_")
        {
            flags.push(format!("--extern={name}={file}"));
        }
    }
    Ok(flags)
}
