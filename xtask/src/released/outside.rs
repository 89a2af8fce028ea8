//! A release's examples, test support and integration tests, as one package that depends on today's crates.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use serde_json::Value;

use super::extract;
use crate::process::{cargo_in, output, run, target_folder, workspace};

/// The only released package that is kept. All others are replaced by the current crates.
const TESTKIT: &str = "hilt-testkit";
/// The simulator package, which tests the CUDA kernels and is not part of the API.
const SIMULATOR: &str = "hilt-cuda-sim";

/// Today's workspace, by symbolic links, with the released code as one more member.
///
/// Cargo identifies a build by its path inside the workspace, its features and its profile. All three are the same
/// here as in the real workspace, so with one target folder only the released code has to be compiled.
pub(super) struct OutsideWorkspace {
    root: PathBuf,
    /// The prefix for each released target's name, so that it does not overwrite the current binary of the same name.
    prefix: String,
    examples: Vec<String>,
    tests: Vec<String>,
}

impl OutsideWorkspace {
    /// Writes it afresh in `target/released/COMMIT`.
    pub(super) fn create(commit: &str) -> anyhow::Result<Self> {
        let root = target_folder()?.join("released").join(commit);
        if root.exists() {
            fs::remove_dir_all(&root)?;
        }
        let source = root.join("released");
        extract(commit, &source)?;
        let metadata = output(&mut cargo_in(&source, &["metadata", "--no-deps", "--format-version", "1"]))?;
        let metadata: Value = serde_json::from_str(&metadata)?;
        let packages: Vec<&Value> = list(&metadata["packages"]).filter(|each| each["name"] != SIMULATOR).collect();
        // Remove the release's root manifest, which cargo would treat as the released package's workspace root.
        fs::remove_file(source.join("Cargo.toml"))?;

        let mut outside = Self { root, prefix: format!("released_{commit}_"), examples: Vec::new(), tests: Vec::new() };
        let testkit = source.join("crates/testkit");
        fs::write(testkit.join("Cargo.toml"), outside.package_manifest(&packages)?)?;
        outside.rename_snapshots(&testkit.join("tests/snapshots"))?;
        outside.link_to_todays_workspace()?;
        Ok(outside)
    }

    /// Builds the examples and the tests.
    pub(super) fn build(&self) -> anyhow::Result<()> {
        let mut command = self.cargo("build")?;
        command.args(self.examples.iter().flat_map(|name| ["--example", name]));
        command.args(self.tests.iter().flat_map(|name| ["--test", name]));
        run(&mut command)
    }

    /// Runs every test but those in `skipped`.
    pub(super) fn test(&self, skipped: &[String], args: &[&str]) -> anyhow::Result<()> {
        let listing = output(self.cargo_test()?.arg("--list"))?;
        for name in skipped {
            let exists = listing.lines().any(|line| line.strip_suffix(": test") == Some(name));
            ensure!(exists, "{name} is listed as skipped, but the release has no such test");
        }
        let mut command = self.cargo_test()?;
        command.arg("--exact").args(skipped.iter().flat_map(|name| ["--skip", name])).args(args);
        run(&mut command)
    }

    fn cargo(&self, subcommand: &str) -> anyhow::Result<Command> {
        let target = target_folder()?;
        // `--workspace` gives the dependencies the features that they have in today's workspace.
        let mut command = cargo_in(&self.root, &[subcommand, "--workspace"]);
        command.env("CARGO_TARGET_DIR", &target);
        // The released tests ask for this program by its old name.
        command.env("CARGO_BIN_EXE_hilt-dev", target.join(format!("debug/{}hilt-dev", self.prefix)));
        Ok(command)
    }

    /// Further arguments go to the test programs.
    fn cargo_test(&self) -> anyhow::Result<Command> {
        let mut command = self.cargo("test")?;
        command.args(self.tests.iter().flat_map(|name| ["--test", name]));
        command.args(["--no-fail-fast", "--"]);
        // A released snapshot is never rewritten.
        command.env("INSTA_UPDATE", "no");
        Ok(command)
    }

    /// The released testkit's manifest, with the examples and tests of all the released packages as its own.
    fn package_manifest(&mut self, packages: &[&Value]) -> anyhow::Result<String> {
        let testkit = packages.iter().find(|package| package["name"] == TESTKIT).context("it has no testkit")?;
        let mut manifest = format!(
            "[package]\n\
             name = \"{prefix}testkit\"\n\
             edition = {edition}\n\
             version.workspace = true\n\
             autobins = false\n\
             autotests = false\n\
             autobenches = false\n\n\
             [lints.rust]\n\
             warnings = \"allow\"\n\n\
             [lib]\n\
             name = \"hilt_testkit\"\n",
            prefix = self.prefix,
            edition = testkit["edition"],
        );
        for package in packages {
            for target in list(&package["targets"]) {
                let kind = text(&target["kind"][0]);
                let name = format!("{}{}", self.prefix, text(&target["name"]));
                match kind {
                    "example" => self.examples.push(name.clone()),
                    "test" => self.tests.push(name.clone()),
                    "bin" if package["name"] == TESTKIT => {}
                    _ => continue,
                }
                writeln!(manifest, "\n[[{kind}]]\nname = \"{name}\"\npath = {}", target["src_path"])?;
            }
        }
        writeln!(manifest, "\n[dependencies]")?;
        for (name, requirement) in dependencies(packages) {
            writeln!(manifest, "{name} = {requirement}")?;
        }
        Ok(manifest)
    }

    /// A snapshot's file starts with the name of its test target.
    fn rename_snapshots(&self, folder: &Path) -> anyhow::Result<()> {
        let files: Vec<_> = fs::read_dir(folder)?.collect::<Result<_, _>>()?;
        for file in files {
            fs::rename(file.path(), folder.join(format!("{}{}", self.prefix, file.file_name().display())))?;
        }
        Ok(())
    }

    fn link_to_todays_workspace(&self) -> anyhow::Result<()> {
        let manifest = fs::read_to_string(workspace().join("Cargo.toml"))?;
        let (before, after) = manifest.split_once("\nmembers = [").context("Cargo.toml has no `members = [`")?;
        fs::write(self.root.join("Cargo.toml"), format!("{before}\nmembers = [\"released/crates/testkit\", {after}"))?;
        // Cargo adds the new member to this copy, and keeps every version in it.
        fs::copy(workspace().join("Cargo.lock"), self.root.join("Cargo.lock"))?;
        for folder in ["crates", "xtask"] {
            symlink(workspace().join(folder), self.root.join(folder))?;
        }
        Ok(())
    }
}

/// What the released examples and tests may import, as TOML values by name: today's Hilt crates, and the other
/// crates in the versions that the release asked for.
fn dependencies<'a>(packages: &[&'a Value]) -> BTreeMap<&'a str, String> {
    let mut dependencies = BTreeMap::new();
    for package in packages {
        for dependency in list(&package["dependencies"]).filter(|dependency| dependency["optional"] == false) {
            let name = text(&dependency["name"]);
            if dependency["path"].is_string() {
                dependencies.insert(name, "{ workspace = true }".to_owned());
            } else if package["name"] == TESTKIT || dependency["kind"] == "dev" {
                let requirement = format!(
                    "{{ version = {}, default-features = {}, features = {} }}",
                    dependency["req"], dependency["uses_default_features"], dependency["features"]
                );
                dependencies.insert(name, requirement);
            }
        }
    }
    dependencies
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
