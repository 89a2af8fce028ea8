//! The `hilt` binary.

/// Token text is allocated on one thread and freed on another, which causes locking in the system allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    hilt_serve::run(hilt_serve::Registry::builtin())
}
