//! The GPU bundle: a folder that checks and times Hilt on a machine with no Rust and no network.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::ensure;

use crate::cuda;
use crate::process::{cargo, run, target_folder, workspace};

/// The size limit, small enough to upload to any borrowed GPU machine.
const MAX_BYTES: u64 = 60_000_000;

/// Writes `target/gpu-bundle`.
pub(crate) fn bundle() -> anyhow::Result<()> {
    cuda::setup()?;
    run(&mut cargo(&["build", "--locked", "--release", "--bin", "hilt", "--features", "cuda"]))?;
    let folder = target_folder()?.join("gpu-bundle");
    write_scripts_and_models(&folder)?;
    run(Command::new("strip").arg(target_folder()?.join("release/hilt")).arg("-o").arg(folder.join("hilt")))?;
    run(Command::new("gzip").arg(folder.join("hilt")))?;

    let bytes = size(&folder)?;
    ensure!(bytes < MAX_BYTES, "the bundle has {bytes} bytes, and must have under {MAX_BYTES}");
    println!(
        "{} has {:.1} MB. Copy it to the GPU's machine, and see `./run --help`.",
        folder.display(),
        bytes as f64 / 1e6
    );
    Ok(())
}

/// Runs the bundle's script at tiny sizes, with a `hilt` that uses the simulator as a small Hopper GPU.
pub(crate) fn test(args: &[&str]) -> anyhow::Result<()> {
    cuda::setup()?;
    // This builds `hilt-dev` exactly as `cuda test` does, so neither has to build it again.
    run(&mut cargo(&["test", "--workspace", "--locked", "--features", "cuda", "--test", "server", "--no-run"]))?;
    let folder = target_folder()?.join("gpu-bundle-simulated");
    write_scripts_and_models(&folder)?;
    write_shell_script(&folder.join("hilt"), r#"exec "$(dirname "$0")/../debug/hilt-dev" --simulate "$@""#)?;
    run(Command::new(folder.join("run"))
        .current_dir(&folder)
        .arg("--tiny")
        .args(args)
        .env("HILT_CUDA_SIM", "capability=90,multiprocessors=1"))
}

/// Recreates the folder with everything except the `hilt` binary.
fn write_scripts_and_models(folder: &Path) -> anyhow::Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder.join("benches"))?;
    let testkit = workspace().join("crates/testkit");
    for file in fs::read_dir(testkit.join("benches"))? {
        let file = file?;
        let name = file.file_name().to_string_lossy().into_owned();
        let is_gpu_script = name.starts_with("gpu_") && name.ends_with(".py");
        if is_gpu_script || ["random_model.py", "server.py"].contains(&&*name) {
            fs::copy(file.path(), folder.join("benches").join(name))?;
        }
    }
    run(Command::new("cp").arg("-R").arg(testkit.join("models")).arg(folder))?;
    let lines = [
        r#"folder=$(dirname "$0")"#,
        r#"[ -e "$folder/hilt" ] || gunzip "$folder/hilt.gz" || exit"#,
        r#"exec python3 "$folder/benches/gpu_bundle.py" "$@""#,
    ];
    write_shell_script(&folder.join("run"), &lines.join("\n"))
}

fn write_shell_script(file: &Path, text: &str) -> anyhow::Result<()> {
    fs::write(file, format!("#!/bin/sh\n{text}\n"))?;
    Ok(fs::set_permissions(file, fs::Permissions::from_mode(0o755))?)
}

/// The bytes of a file, or of all the files under a folder.
fn size(path: &Path) -> anyhow::Result<u64> {
    if !path.is_dir() {
        return Ok(path.metadata()?.len());
    }
    fs::read_dir(path)?.map(|entry| size(&entry?.path())).sum()
}
