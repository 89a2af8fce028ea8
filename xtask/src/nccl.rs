//! Checks Hilt's bindings to NCCL against NVIDIA's own header.

use std::process::Command;

use crate::cuda;
use crate::process::{run, target_folder, workspace};

const PACKAGE: &str = "nvidia-nccl-cu13==2.32.7";

/// The C types that the bindings' aliases stand for.
const ALIASES: &str =
    "typedef int Int; typedef int* MutInt; typedef const int* ConstInt; typedef const char* ConstChar;
    typedef ncclComm_t* MutComm; typedef void* MutVoid; typedef const void* ConstVoid;";

pub(crate) fn check() -> anyhow::Result<()> {
    cuda::setup()?;
    let folder = target_folder()?.join("nccl");
    let headers = folder.join("nvidia/nccl/include");
    if !headers.exists() {
        let mut pip = Command::new("python3");
        pip.args([
            "-m",
            "pip",
            "install",
            "--quiet",
            "--disable-pip-version-check",
            "--no-deps",
            "--only-binary",
            ":all:",
        ]);
        run(pip.arg("--target").arg(&folder).arg(PACKAGE))?;
    }
    let bindings = std::fs::read_to_string(workspace().join("crates/kernels/src/cuda/driver/nccl_api.rs"))?;
    let claims: Vec<String> =
        bindings.split_once("nccl_api! {").unwrap_or_default().1.split(';').filter_map(claim).collect();
    anyhow::ensure!(claims.len() == bindings.matches(';').count(), "not every binding was understood");

    let source = folder.join("bindings.c");
    std::fs::write(&source, format!("#include <nccl.h>\n{ALIASES}\n{}\n", claims.join("\n")))?;
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-I"]).arg(headers).arg("-I").arg(workspace().join(".cuda/nvidia/cu13/include"));
    run(compiler.arg(source))?;
    eprintln!("All {} bindings agree with {PACKAGE}", claims.len());
    Ok(())
}

/// Generates C code that compiles only if the header agrees with this binding.
fn claim(binding: &str) -> Option<String> {
    if let Some((_, constant)) = binding.split_once("const ") {
        let (name, rest) = constant.split_once(':')?;
        let (_, value) = rest.split_once('=')?;
        return Some(format!("_Static_assert({name} == {value}, \"{name}\");"));
    }
    let (name, rest) = binding.split_once("fn ")?.1.split_once('(')?;
    let (parameters, output) = rest.split_once(") ->")?;
    let types: Vec<&str> = parameters.split(',').filter_map(|parameter| Some(parameter.split_once(':')?.1)).collect();
    let wanted = format!("{output} ({})", types.join(","));
    Some(format!("_Static_assert(__builtin_types_compatible_p(__typeof__({name}), {wanted}), \"{name}\");"))
}
