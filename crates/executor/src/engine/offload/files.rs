//! The folder of the disk cache, which has a file for each entry.
//!
//! A file is named after its key. It holds the entry's bytes, and then a CRC-32 of its name and those bytes. It is written under
//! another name and then renamed, and is never synced: one that a crash has torn fails its checksum, and is a miss.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::engine::cache::{BlockHash, BlockKey};

const EXTENSION: &str = ".kv";
const UNFINISHED: &str = ".part";
const CHECKSUM_BYTES: usize = 4;
/// File sizes are rounded up to a multiple of this, as on most file systems.
const SECTOR_BYTES: u64 = 4096;

pub(super) struct CacheFolder(PathBuf);

/// An entry that an earlier process has left.
pub(super) struct Found {
    pub(super) key: BlockKey,
    pub(super) file_bytes: u64,
    last_used: SystemTime,
}

/// What an entry of this length takes of the disk.
pub(super) fn file_bytes(len: usize) -> u64 {
    ((len + CHECKSUM_BYTES) as u64).next_multiple_of(SECTOR_BYTES)
}

impl CacheFolder {
    /// Makes the folder if need be, and lists its entries, least recently used first. Files of any other name are left alone.
    pub(super) fn open(path: &Path) -> io::Result<(Self, Vec<Found>)> {
        // KV says much about the prompts that it came from, so only this user may read it.
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let mut found = Vec::new();
        for file in fs::read_dir(path)? {
            let file = file?;
            let Some((key, rest)) = file.file_name().to_str().and_then(parse_name) else { continue };
            if rest.ends_with(UNFINISHED) {
                let _ = fs::remove_file(file.path());
            } else if let ("", Ok(metadata)) = (rest.as_str(), file.metadata()) {
                let file_bytes = metadata.len().next_multiple_of(SECTOR_BYTES);
                found.push(Found { key, file_bytes, last_used: metadata.modified()? });
            }
        }
        found.sort_by_key(|entry| entry.last_used);
        Ok((Self(path.into()), found))
    }

    /// Reads an entry, which must have `len` bytes.
    pub(super) fn read(&self, key: BlockKey, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len + CHECKSUM_BYTES + 1);
        File::open(self.path(key))?.take((len + CHECKSUM_BYTES + 1) as u64).read_to_end(&mut bytes)?;
        let stored_checksum = bytes.split_off(len.min(bytes.len()));
        if stored_checksum != checksum(key, &bytes) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it is damaged"));
        }
        Ok(bytes)
    }

    pub(super) fn write(&self, key: BlockKey, bytes: &[u8]) -> io::Result<()> {
        let unfinished = self.0.join(format!("{}.{}{UNFINISHED}", name(key), std::process::id()));
        let write = || {
            let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&unfinished)?;
            file.write_all(bytes)?;
            file.write_all(&checksum(key, bytes))?;
            // Set the time explicitly: the OS's own timestamps are too coarse to keep the order of one sequence's
            // blocks.
            file.set_modified(SystemTime::now())?;
            fs::rename(&unfinished, self.path(key))
        };
        write().inspect_err(|_| drop(fs::remove_file(&unfinished)))
    }

    /// Marks an entry as just used, for the next process.
    pub(super) fn touch(&self, key: BlockKey) -> io::Result<()> {
        File::open(self.path(key))?.set_modified(SystemTime::now())
    }

    pub(super) fn remove(&self, key: BlockKey) {
        // Ignore errors: the file may be gone already, and nothing more can be done about one that cannot be removed.
        let _ = fs::remove_file(self.path(key));
    }

    pub(super) fn path(&self, key: BlockKey) -> PathBuf {
        self.0.join(name(key))
    }
}

fn name(key: BlockKey) -> String {
    format!("{}-{:08x}{EXTENSION}", hex::encode(key.hash.0), key.group)
}

/// The key that a file's name begins with, and the rest of the name.
fn parse_name(file_name: &str) -> Option<(BlockKey, String)> {
    let (hash_digits, rest) = file_name.split_once('-')?;
    let (group_digits, _) = rest.split_once(EXTENSION)?;
    let mut hash = [0; 32];
    hex::decode_to_slice(hash_digits, &mut hash).ok()?;
    let key = BlockKey { hash: BlockHash(hash), group: u32::from_str_radix(group_digits, 16).ok()? };
    Some((key, file_name.strip_prefix(&name(key))?.into()))
}

fn checksum(key: BlockKey, bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(name(key).as_bytes());
    hasher.update(bytes);
    hasher.finalize().to_le_bytes()
}
