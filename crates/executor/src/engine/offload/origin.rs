//! Fingerprints everything that affects a block's bytes besides its tokens and salt, so that stale KV is never read
//! from disk.

use std::fs::File;
use std::io::{self, Read};

use sha2::{Digest, Sha256};

use crate::engine::cache::BlockHash;
use crate::error::StartError;
use crate::model::{Checkpoint, ModelSpec, VisionSpec};

/// What a model computes, and with which weights.
#[derive(Clone, Copy)]
pub(in crate::engine) struct ModelFiles<'a> {
    pub(in crate::engine) decoder: (&'a ModelSpec, &'a Checkpoint),
    pub(in crate::engine) vision: Option<(&'a VisionSpec, &'a Checkpoint)>,
}

/// `runner` describes the device's arithmetic and the format of its KV.
///
/// The fingerprint covers every byte of the weights, since a fine-tune may change only a few. It covers the executable
/// too, since any new build may round differently.
pub(super) fn origin(files: ModelFiles<'_>, runner: &str) -> Result<BlockHash, StartError> {
    let program = program_checksum().map_err(|error| {
        StartError::Config(format!("disk_cache needs to read the running program, but could not: {error}"))
    })?;
    let (model, checkpoint) = files.decoder;
    let mut digest = Sha256::new_with_prefix(format!("{program:08x} {runner} {model:?}"));
    digest.update(checkpoint.checksums()?);
    if let Some((spec, checkpoint)) = files.vision {
        digest.update(format!("{spec:?}"));
        digest.update(checkpoint.checksums()?);
    }
    Ok(BlockHash(digest.finalize().into()))
}

fn program_checksum() -> io::Result<u32> {
    let mut program = File::open(std::env::current_exe()?)?;
    let mut hasher = crc32fast::Hasher::new();
    let mut chunk = vec![0; 1 << 20];
    loop {
        match program.read(&mut chunk)? {
            0 => return Ok(hasher.finalize()),
            len => hasher.update(&chunk[..len]),
        }
    }
}
