//! Hands libFuzzer's inputs to the function of `hilt_serve::fuzz` that `HILT_FUZZ_TARGET` names.

#![no_main]

use std::sync::LazyLock;

use hilt_serve::fuzz;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("HILT_FUZZ_TARGET").as_deref() {
    Ok("gguf_files") => fuzz::gguf_files,
    Ok("grammars") => fuzz::grammars,
    Ok("harmony") => fuzz::harmony,
    Ok("kv_handoff") => fuzz::kv_handoff,
    Ok("stop_strings") => fuzz::stop_strings,
    Ok("tool_calls") => fuzz::tool_calls,
    other => panic!("HILT_FUZZ_TARGET is {other:?}, which names no target"),
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
