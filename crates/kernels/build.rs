//! With the `cuda` feature, compiles the kernels to PTX.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cuda")]
    cuda::compile();
}

#[cfg(feature = "cuda")]
mod cuda {
    use std::path::PathBuf;
    use std::process::Command;

    /// Here the shared definitions become C++. In `src/cuda/mod.rs` they become Rust.
    macro_rules! shared {
        ($($(#[$doc:meta])* const $constant:ident: u32 = $value:expr;)*
         ---
         $($(#[$about:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $kind:ty,)* })*) => {
            concat!(
                $("constexpr u32 ", stringify!($constant), " = ", stringify!($value), ";\n",)*
                $("struct ", stringify!($name), " {\n", $(stringify!($kind), " ", stringify!($field), ";\n",)* "};\n",)*
            )
        };
    }

    pub(super) fn compile() {
        let variable =
            |name: &str| PathBuf::from(std::env::var_os(name).unwrap_or_else(|| panic!("{name} is not set")));
        let (out, nvcc) = (variable("OUT_DIR"), variable("HILT_CUDA_BIN").join("nvcc"));
        assert!(nvcc.exists(), "{} is missing; run `cargo xtask cuda setup`", nvcc.display());
        println!("cargo::rerun-if-env-changed=HILT_CUDA_BIN");
        println!("cargo::rerun-if-changed=src/cuda/kernels");
        std::fs::write(out.join("shared.cuh"), include!("src/cuda/shared.rs")).expect("OUT_DIR is writable");

        let common = [
            "attention",
            "by_head",
            "columns",
            "convolution",
            "encoded",
            "experts",
            "latent",
            "pick",
            "recurrence",
            "rows",
        ];
        let targets = [("80", &["ampere/gemm", "ampere/mxfp4"][..]), ("90a", &["hopper/gemm"])];
        let modules =
            targets.iter().flat_map(|(target, own)| own.iter().chain(&common).map(move |name| (target, name)));
        let start = |(target, name): (_, &&'static str)| {
            let mut command = Command::new(&nvcc);
            command.args(["-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-ptx"]);
            command
                .args([&format!("-arch=compute_{target}"), "--Werror", "all-warnings", "-I"])
                .arg(&out)
                .arg("-isystem")
                .arg(variable("DEP_CUTLASS_INCLUDE"));
            let ptx = out.join(format!("{}.{target}.ptx", name.rsplit('/').next().unwrap_or(name)));
            command.arg(format!("src/cuda/kernels/{name}.cu")).arg("-o").arg(ptx);
            (*name, command.spawn().expect("nvcc starts"))
        };
        let jobs: Vec<_> = modules.map(start).collect();
        for (name, mut job) in jobs {
            assert!(job.wait().is_ok_and(|status| status.success()), "nvcc failed on {name}.cu");
        }
    }
}
