//! The release archive.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::cuda;
use crate::process::{cargo, output, run, target_folder, workspace};

/// Writes `target/dist/hilt-VERSION-ARCH-linux[-cuda].tar.gz`, and its checksum beside it.
pub(crate) fn dist(with_cuda: bool) -> anyhow::Result<()> {
    let mut selection = vec!["--locked", "--package", "hilt-serve"];
    if with_cuda {
        cuda::setup()?;
        selection.extend(["--features", "cuda"]);
    }
    run(cargo(&["build", "--release"]).args(&selection))?;

    let flavour = if with_cuda { "-cuda" } else { "" };
    let name = format!("hilt-{}-{}-linux{flavour}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
    let dist = target_folder()?.join("dist");
    let archive = format!("{name}.tar.gz");
    let folder = dist.join(&name);
    if folder.exists() {
        std::fs::remove_dir_all(&folder)?;
    }
    std::fs::create_dir_all(&folder)?;
    run(Command::new("strip").arg(target_folder()?.join("release/hilt")).arg("-o").arg(folder.join("hilt")))?;
    run(Command::new("cp")
        .current_dir(workspace())
        .args(["-R", "README.md", "LICENSE", "docs", "deploy"])
        .arg(&folder))?;
    std::fs::write(folder.join("THIRD-PARTY.txt"), notices(&selection)?)?;

    run(Command::new("tar").current_dir(&dist).args([
        "--owner=0",
        "--group=0",
        "--sort=name",
        "-czf",
        &archive,
        &name,
    ]))?;
    std::fs::write(
        dist.join(format!("{archive}.sha256")),
        output(Command::new("sha256sum").current_dir(&dist).arg(&archive))?,
    )?;
    println!("{}", dist.join(archive).display());
    Ok(())
}

/// The licences of the crates and scripts in the binary, each distinct text once.
fn notices(selection: &[&str]) -> anyhow::Result<String> {
    let tree = output(cargo(&["tree", "--edges", "normal,no-proc-macro", "--prefix", "none"]).args(selection))?;
    let metadata: Value = serde_json::from_str(&output(&mut cargo(&[
        "metadata",
        "--locked",
        "--all-features",
        "--format-version",
        "1",
    ]))?)?;
    let mut list = String::from("Swagger UI, copyright SmartBear Software Inc.: Apache-2.0\n");
    let mut texts = BTreeMap::<String, Vec<String>>::new();
    for package in metadata["packages"].as_array().into_iter().flatten().filter(|package| package["source"].is_string())
    {
        let field = |key: &str| package[key].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        if !tree.lines().any(|line| line.trim_end_matches(" (*)") == name) {
            continue;
        }
        writeln!(list, "{name}: {}", field("license"))?;
        for file in std::fs::read_dir(Path::new(field("manifest_path")).with_file_name(""))? {
            let file = file?;
            let title = file.file_name().to_string_lossy().to_uppercase();
            if ["LICEN", "NOTICE", "COPYING"].iter().any(|start| title.starts_with(start)) && file.path().is_file() {
                texts
                    .entry(String::from_utf8_lossy(&std::fs::read(file.path())?).into())
                    .or_default()
                    .push(name.clone());
            }
        }
    }
    // The console's JavaScript libraries are in the binary too.
    for file in std::fs::read_dir(workspace().join("crates/serve/src/routes/pages/vendor"))? {
        let file = file?;
        if let Some(name) = file.file_name().to_string_lossy().strip_suffix(".LICENSE") {
            writeln!(list, "{name}, in the console: see its licence below")?;
            texts.entry(std::fs::read_to_string(file.path())?).or_default().push(name.into());
        }
    }
    Ok(texts.into_iter().fold(list, |all, (text, names)| format!("{all}\n==== {}\n\n{text}", names.join(", "))))
}
