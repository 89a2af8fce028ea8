//! Reading a header's fields without trusting their lengths.

use std::io::{Read, Seek};

/// The largest vocabularies make headers of about 20 MB. The limit keeps a damaged length in a large file from
/// allocating gigabytes.
const MAX_HEADER_BYTES: u64 = 256 << 20;
/// The longest key or tensor name. llama.cpp allows 64 bytes for a tensor's name.
const MAX_NAME_BYTES: u64 = 1024;

/// A little-endian reader that knows how much of the file is left.
pub(super) struct Reader<R> {
    source: R,
    position: u64,
    file_len: u64,
}

impl<R: Read + Seek> Reader<R> {
    /// `source` stands at the start of a file of `file_len` bytes.
    pub(super) fn new(source: R, file_len: u64) -> Self {
        Self { source, position: 0, file_len }
    }

    pub(super) fn position(&self) -> u64 {
        self.position
    }

    pub(super) fn file_len(&self) -> u64 {
        self.file_len
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N], String> {
        self.advance(N as u64)?;
        let mut bytes = [0; N];
        self.source.read_exact(&mut bytes).map_err(|error| error.to_string())?;
        Ok(bytes)
    }

    pub(super) fn u32(&mut self) -> Result<u32, String> {
        self.array().map(u32::from_le_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64, String> {
        self.array().map(u64::from_le_bytes)
    }

    pub(super) fn bytes(&mut self, len: u64) -> Result<Vec<u8>, String> {
        self.advance(len)?;
        let mut bytes = vec![0; len as usize];
        self.source.read_exact(&mut bytes).map_err(|error| error.to_string())?;
        Ok(bytes)
    }

    /// Reads a key, or a tensor's name.
    pub(super) fn name(&mut self) -> Result<String, String> {
        let len = self.u64()?;
        if len > MAX_NAME_BYTES {
            return Err(format!("its name has {len} bytes, and the limit is {MAX_NAME_BYTES}"));
        }
        String::from_utf8(self.bytes(len)?).map_err(|_| "its name is not valid UTF-8".into())
    }

    /// Reads `count` strings as they are stored, each behind its length.
    pub(super) fn raw_strings(&mut self, count: usize) -> Result<Vec<u8>, String> {
        // They are measured first, so that exactly their size is allocated.
        let start = self.position;
        for _ in 0..count {
            let len = self.u64()?;
            self.advance(len)?;
            self.source.seek_relative(len as i64).map_err(|error| error.to_string())?;
        }
        let len = self.position - start;
        self.source.seek_relative(-(len as i64)).map_err(|error| error.to_string())?;
        self.position = start;
        self.bytes(len)
    }

    /// Accounts for the next `len` bytes. If this succeeds, `len` fits in a `usize` and in an `i64`.
    fn advance(&mut self, len: u64) -> Result<(), String> {
        let end = self.position.saturating_add(len);
        if end > self.file_len {
            return Err(format!(
                "the header goes on past the file's {} bytes; the file is truncated or damaged",
                self.file_len
            ));
        }
        if end > MAX_HEADER_BYTES {
            return Err(format!("the header is larger than the limit of {} MiB", MAX_HEADER_BYTES >> 20));
        }
        self.position = end;
        Ok(())
    }
}
