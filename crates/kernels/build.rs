//! With the `cuda` feature, compiles the kernels to PTX, and Hopper's on to machine code.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cuda")]
    cuda::compile();
}

#[cfg(feature = "cuda")]
mod cuda {
    use std::path::{Path, PathBuf};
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
            "adapters",
            "attention/bidirectional",
            "attention/decode",
            "attention/merge",
            "attention/prefill",
            "by_head",
            "columns",
            "convolution",
            "encoded",
            "encoder",
            "experts",
            "latent",
            "pick",
            "ranks",
            "recurrence",
            "rows",
            "vision",
        ];
        let hopper = [
            "hopper/attention",
            "hopper/embed",
            "hopper/gemm_floats",
            "hopper/gemm_fp4",
            "hopper/gemm_integers",
            "hopper/reorder",
        ];
        let targets = [("80", &["ampere/gemm", "ampere/mxfp4"][..]), ("90a", &hopper)];
        let headers = [out.clone(), variable("DEP_CUTLASS_INCLUDE")];
        std::thread::scope(|scope| {
            for (target, own) in targets {
                for name in own.iter().chain(&common) {
                    let (nvcc, headers, out) = (&nvcc, &headers, &out);
                    scope.spawn(move || compile_module(nvcc, headers, name, target, out));
                }
            }
        });
    }

    /// `headers` are the folders of the shared definitions and of CUTLASS.
    fn compile_module(nvcc: &Path, [shared, cutlass]: &[PathBuf; 2], name: &str, target: &str, out: &Path) {
        let ptx = out.join(format!("{}.{target}.ptx", name.rsplit('/').next().unwrap_or(name)));
        let mut command = Command::new(nvcc);
        command.args(["-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-ptx"]);
        command.args([&format!("-arch=compute_{target}"), "--Werror", "all-warnings"]);
        command.arg("-I").arg(shared).arg("-isystem").arg(cutlass);
        command.arg(format!("src/cuda/kernels/{name}.cu")).arg("-o").arg(&ptx);
        assert!(command.status().is_ok_and(|status| status.success()), "nvcc failed on {name}.cu");

        if target == "90a" {
            let mut command = Command::new(nvcc.with_file_name("ptxas"));
            command.arg("-arch=sm_90a").arg(&ptx).arg("-o").arg(ptx.with_extension("cubin"));
            assert!(command.status().is_ok_and(|status| status.success()), "ptxas failed on {name}.cu");
        }
    }
}
