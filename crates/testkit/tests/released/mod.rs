//! Promises to the users of a release that its own tests do not cover. `cargo xtask released` runs those too.

mod device;
mod listings;
mod shapes;
mod store;

use std::path::{Path, PathBuf};

/// The folder of each release.
fn releases() -> Vec<PathBuf> {
    let entries = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("released")).unwrap();
    let folders: Vec<_> =
        entries.map(|entry| entry.unwrap().path()).filter(|path| path.join("api.txt").exists()).collect();
    assert!(!folders.is_empty());
    folders
}
