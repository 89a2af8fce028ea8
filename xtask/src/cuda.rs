//! The CUDA toolchain, and the checks that need it.

use std::process::Command;

use anyhow::Context;

use crate::{cargo, run, workspace};

/// NVIDIA's own wheels. All are pinned: a newer NVVM writes PTX that this `ptxas` refuses.
const PACKAGES: [&str; 7] = [
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cutlass==4.2.0.0",
    "nvidia-cuda-nvdisasm==13.2.86",
];

/// Installs the toolchain where `.cargo/config.toml` expects it, unless it is there.
pub(crate) fn setup() -> anyhow::Result<()> {
    let (folder, wanted) = (workspace().join(".cuda"), PACKAGES.join("\n"));
    let receipt = folder.join("installed.txt");
    if std::fs::read_to_string(&receipt).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    eprintln!("Installing the CUDA toolchain (about 110 MB) into {}", folder.display());
    if folder.exists() {
        std::fs::remove_dir_all(&folder)?;
    }
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps", "--no-compile"]);
    run(pip.args(["--only-binary", ":all:", "--target"]).arg(&folder).args(PACKAGES))
        .context("the toolchain is installed with Python's pip")?;
    Ok(std::fs::write(receipt, wanted)?)
}

/// Lints the CUDA code, and runs its tests on the simulator.
pub(crate) fn test(args: &[&str]) -> anyhow::Result<()> {
    setup()?;
    let everything = ["--workspace", "--locked", "--features", "cuda"];
    run(cargo(&["clippy", "--all-targets"]).args(everything).args(["--", "--deny", "warnings"]))?;
    run(cargo(&["test", "--test", "server"]).args(everything).args(["--", "cuda"]).args(args))
}

pub(crate) fn has_gpu() -> bool {
    Command::new("nvidia-smi")
        .arg("--list-gpus")
        .output()
        .is_ok_and(|output| output.status.success() && output.stdout.starts_with(b"GPU"))
}
