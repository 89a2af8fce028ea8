//! The rule for `hilt-kernels` alone: neither another device nor the device check may depend on a tuned device.

use super::imports::{Import, top_level};

const TUNED: [&str; 2] = ["cpu", "cuda"];
/// The modules that tuned devices are validated against.
const NEUTRAL: [&str; 2] = ["reference", "check"];

pub(super) fn check(imports: &[Import]) -> Vec<String> {
    let mut faults = Vec::new();
    for import in imports {
        let from = top_level(&import.from);
        let to = top_level(&import.to);
        let is_restricted = TUNED.contains(&from) || NEUTRAL.contains(&from);
        if is_restricted && TUNED.contains(&to) && from != to && !import.is_in_tests {
            faults.push(format!("{import}, but `{from}` may not import `{to}`"));
        }
    }
    faults
}

#[cfg(test)]
mod tests {
    use super::super::imports::{example_crate, find};
    use super::*;

    #[test]
    fn an_import_of_a_tuned_device_is_found() {
        for (path, text, faults) in [
            ("cuda/gemm.rs", "use crate::cpu::Pool;", 1),
            ("cpu/pool.rs", "use crate::cuda::Cuda;", 1),
            ("reference/mod.rs", "use crate::Cpu;", 1),
            ("check/linear.rs", "use crate::cuda::Cuda;", 1),
            ("check/linear.rs", "mod tests { use crate::Cpu; }", 0),
            ("cpu/pool.rs", "use crate::{check, cpu::Isa};", 0),
        ] {
            let root = ("lib.rs", "pub use cpu::Cpu;");
            let files = example_crate(&[root, ("cpu/mod.rs", ""), ("cuda/mod.rs", ""), (path, text)]);
            assert_eq!(check(&find(&files).unwrap()).len(), faults, "{path}: {text}");
        }
    }
}
