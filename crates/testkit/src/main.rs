//! The `hilt-dev` binary: `hilt`, plus the backends that only contributors need.

fn main() -> std::process::ExitCode {
    hilt_serve::run(hilt_serve::Registry::builtin().with_backend(hilt_testkit::FakeBackend))
}
