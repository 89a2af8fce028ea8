//! The cache file for tile shapes that were tuned on a GPU.

use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use anyhow::Context;
use hilt_executor::kernels::{Cuda, TileTable};

use crate::config::Environment;

/// There is a file for each kind of card, so machines may share a cache.
fn path(gpu: &Cuda, environment: &Environment) -> Option<PathBuf> {
    let (name, multiprocessors) = gpu.card();
    let words: Vec<_> =
        name.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let file = format!("{}-{multiprocessors}.json", words.join("-").to_lowercase());
    Some(environment.cache_home.as_ref()?.join("hilt/tiles").join(file))
}

/// Loads the GPU's tuned tile shapes. An unreadable file is not an error: the shapes are then estimated, which is only
/// slower.
pub(super) fn load(gpu: &Cuda, environment: &Environment) -> TileTable {
    let Some(path) = path(gpu, environment) else { return TileTable::default() };
    let table = match std::fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return TileTable::default(),
        read => read.map_err(anyhow::Error::from).and_then(|bytes| Ok(serde_json::from_slice::<TileTable>(&bytes)?)),
    };
    match &table {
        Ok(table) => tracing::info!("{} tuned tile shapes from {}", table.entries(), path.display()),
        Err(cause) => tracing::warn!("the tile shapes in {} are not used: {cause}", path.display()),
    }
    table.unwrap_or_default()
}

/// Replaces the file atomically, since a server may be reading it.
pub(super) fn save(table: &TileTable, gpu: &Cuda, environment: &Environment) -> anyhow::Result<()> {
    let path = path(gpu, environment).context("there is no folder for the tile shapes: set XDG_CACHE_HOME or HOME")?;
    let write = || {
        let folder = path.parent().expect("the file is in a folder");
        std::fs::create_dir_all(folder)?;
        let unfinished = path.with_extension(format!("{}.tmp", std::process::id()));
        std::fs::File::create(&unfinished)?.write_all(&serde_json::to_vec_pretty(table)?)?;
        std::fs::rename(unfinished, &path)
    };
    write().with_context(|| format!("could not write {}", path.display()))?;
    tracing::info!("{} tuned tile shapes are in {}", table.entries(), path.display());
    Ok(())
}
