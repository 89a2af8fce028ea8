//! Records what only a build of the release itself can give: a store that it wrote, and the list of its public items.
//! Its listings of flags, routes and metrics are copied too.

use std::fs;
use std::process::Command;

use anyhow::ensure;

use super::{RELEASES, extract, find_commit, records};
use crate::process::{cargo_in, run, target_folder, workspace};

/// Builds `commit` with its own dependencies, and writes `crates/testkit/released/COMMIT`.
pub(crate) fn record(commit: &str) -> anyhow::Result<()> {
    ensure!(RELEASES.contains(&commit), "{commit} is not among the releases: {}", RELEASES.join(", "));
    find_commit(commit)?;
    let source = target_folder()?.join("released").join(format!("{commit}-build"));
    extract(commit, &source)?;

    // Use a separate target folder, since cargo would confuse the released crates with the current ones.
    let target = source.join("target");
    let build = ["build", "--workspace", "--locked", "--bin", "hilt-dev"];
    run(cargo_in(&source, &build).env("CARGO_TARGET_DIR", &target))?;
    let document = ["doc", "--workspace", "--locked", "--lib", "--no-deps"];
    run(cargo_in(&source, &document).env("CARGO_TARGET_DIR", &target))?;

    let folder = records(commit);
    fs::create_dir_all(&folder)?;
    for listing in ["command_line__help", "routes__table", "metrics__types"] {
        let file = format!("server__{listing}.snap");
        fs::copy(source.join("crates/testkit/tests/snapshots").join(&file), folder.join(&file))?;
    }
    let scripts = workspace().join("crates/testkit/released");
    let mut with_postgres = Command::new(workspace().join(".ci/postgres"));
    run(with_postgres
        .arg("python3")
        .arg(scripts.join("record_store.py"))
        .arg(target.join("debug/hilt-dev"))
        .arg(&folder))?;
    run(Command::new("python3").arg(scripts.join("record_api.py")).arg(target.join("doc")).arg(&folder))
}
