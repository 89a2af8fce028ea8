//! Test support: a fake executor, a server on a loopback port, and the suite that any executor must pass.

mod backend;
pub mod conformance;
mod fake;
mod server;
#[cfg(feature = "cuda")]
#[doc(hidden)]
pub mod traffic;

use std::path::PathBuf;
use std::time::Duration;

pub use backend::FakeBackend;
pub use fake::{FakeGenerator, Step};
pub use server::{EventStream, TestServer, settings};

/// A timeout that only a hang can reach, however loaded the machine is.
const HANG: Duration = Duration::from_secs(120);

/// Struct update syntax for `#[non_exhaustive]` structs, which forbid it:
/// `updated!(Request { max_tokens: 1, ..base })`.
#[macro_export]
macro_rules! updated {
    ($kind:ident { $($field:ident $(: $value:expr)?,)* ..$base:expr }) => {{
        $($(let $field = $value;)?)*
        let mut updated: $kind = $base;
        $(updated.$field = $field;)*
        updated
    }};
}

/// The folder of one of the checkpoints in `models/`, which have random weights and reference outputs.
pub fn tiny_model(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "models", name].iter().collect()
}

/// Waits for something that another thread is about to bring about.
///
/// # Panics
/// If it never happens.
pub async fn eventually(what: &str, holds: impl Fn() -> bool) {
    let poll = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    assert!(tokio::time::timeout(HANG, poll).await.is_ok(), "it never happened that {what}");
}
