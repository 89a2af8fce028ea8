//! Fuzz targets: properties that each parser must satisfy for any input. `cargo xtask fuzz` searches for a
//! counterexample, and the tests run seeded inputs.

pub use crate::format::fuzz::{harmony, tool_calls};
pub use crate::grammar::fuzz::grammars;
pub use crate::text::fuzz::stop_strings;
pub use crate::text::gguf::fuzz::gguf_files;
pub use crate::transfer::fuzz::kv_handoff;

#[cfg(test)]
mod tests {
    use super::*;

    fn try_seeded(target: fn(&[u8]), runs: usize, byte: fn(&mut fastrand::Rng) -> u8) {
        let mut rng = fastrand::Rng::with_seed(10);
        for _ in 0..runs {
            target(&Vec::from_iter((0..rng.usize(..40)).map(|_| byte(&mut rng))));
        }
    }

    #[test]
    fn replies() {
        try_seeded(harmony, 3000, |rng| if rng.bool() { rng.u8(128..176) } else { rng.u8(..) });
        try_seeded(tool_calls, 40_000, |rng| if rng.bool() { rng.u8(144..226) } else { rng.u8(..) });
    }

    #[test]
    fn stops() {
        try_seeded(stop_strings, 3000, |rng| rng.u8(..));
    }

    #[test]
    fn tickets_and_blocks() {
        try_seeded(kv_handoff, 300, |rng| rng.u8(..));
    }

    #[test]
    fn damaged_gguf_files() {
        try_seeded(gguf_files, 600, |rng| if rng.bool() { rng.u8(..4) } else { rng.u8(..) });
    }

    #[test]
    fn ebnf_and_lark() {
        try_seeded(grammars, 1000, |rng| rng.choice(*b"ab \n\"/\\|()[]{}*+?~.,-^1").unwrap());
    }
}
