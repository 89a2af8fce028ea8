//! The `hilt` binary.

fn main() -> std::process::ExitCode {
    hilt_serve::run(hilt_serve::Registry::builtin())
}
