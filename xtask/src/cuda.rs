//! The CUDA toolchain, and the checks that need it.

use std::path::Path;
use std::process::Command;

use anyhow::Context;

use crate::process::{cargo, run, workspace};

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
    let folder = workspace().join(".cuda");
    let wanted = PACKAGES.join("\n");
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
    agree_with_new_glibc(&folder.join("nvidia/cu13/include/crt"))?;
    Ok(std::fs::write(receipt, wanted)?)
}

/// glibc 2.42 declares `rsqrt` and `rsqrtf` as `noexcept`, which CUDA 13.0's own declarations contradict. A newer
/// toolchain would fix that, but needs a newer driver.
fn agree_with_new_glibc(headers: &Path) -> anyhow::Result<()> {
    for file in ["math_functions.h", "math_functions.hpp"].map(|name| headers.join(name)) {
        let mut header = std::fs::read_to_string(&file)?;
        for signature in [
            "rsqrt(double x)",
            "rsqrtf(float x)",
            "rsqrt(double a)",
            "rsqrtf(float a)",
            "rsqrt(const double a)",
            "rsqrtf(const float a)",
        ] {
            header = header.replace(&format!(" {signature}"), &format!(" {signature} noexcept(true)"));
        }
        std::fs::write(file, header)?;
    }
    Ok(())
}

/// Lints the CUDA code, and runs its tests on the simulator: as Ampere, and then as Hopper.
pub(crate) fn test(args: &[&str]) -> anyhow::Result<()> {
    setup()?;
    let everything = ["--workspace", "--locked", "--features", "cuda"];
    run(cargo(&["clippy", "--all-targets"]).args(everything).args(["--", "--deny", "warnings"]))?;
    let tests = |settings: &str, filter: &str| {
        run(cargo(&["test", "--test", "server"])
            .args(everything)
            .args(["--", filter])
            .args(args)
            .env("HILT_CUDA_SIM", settings))
    };
    tests("capability=80", "cuda")?;
    tests("capability=90", "cuda::")
}

/// Runs a benchmark with the simulator posing as an H100.
pub(crate) fn bench(name: &str) -> anyhow::Result<()> {
    setup()?;
    let settings =
        format!("capability=90,multiprocessors=132,memory_mib=81559,run_kernels={}", u8::from(name != "gpu_host"));
    run(cargo(&["bench", "--workspace", "--locked", "--features", "cuda", "--bench", name])
        .env("HILT_CUDA_SIM", settings))
}

pub(crate) fn has_gpu() -> bool {
    Command::new("nvidia-smi")
        .arg("--list-gpus")
        .output()
        .is_ok_and(|output| output.status.success() && output.stdout.starts_with(b"GPU"))
}
