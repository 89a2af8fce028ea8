//! The `hilt` binary.

/// A token's text is allocated on one thread and freed on another, which makes the system's allocator take locks.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    hilt_serve::run(hilt_serve::Registry::builtin())
}
