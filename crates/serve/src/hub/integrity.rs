//! Telling a model's file from an error page, or from a damaged copy.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use hilt_executor::gguf;
use hilt_executor::model::{check_safetensors, read_json, read_text};
use serde::de::IgnoredAny;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::text::files::TIKTOKEN_FILE;

/// The hub's ETag for a file in Git LFS is its SHA-256.
pub(super) const SHA256_DIGITS: usize = 64;
/// The hub's ETag for any other file is its Git object id.
const SHA1_DIGITS: usize = 40;

/// Whether an ETag has the form of one of the hub's hashes.
pub(super) fn looks_like_hash(etag: &str) -> bool {
    [SHA1_DIGITS, SHA256_DIGITS].contains(&etag.len()) && etag.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether `etag` is the hash of the file at `path`.
pub(super) fn has_hash(path: &Path, etag: &str) -> io::Result<bool> {
    let file = File::open(path)?;
    let hash = match etag.len() {
        SHA256_DIGITS => hash(Sha256::new(), file)?,
        SHA1_DIGITS => hash(Sha1::new_with_prefix(format!("blob {}\0", file.metadata()?.len())), file)?,
        _ => return Ok(false),
    };
    Ok(hash.eq_ignore_ascii_case(etag))
}

fn hash(mut digest: impl Digest, file: File) -> io::Result<String> {
    let mut reader = BufReader::with_capacity(1 << 20, file);
    loop {
        let bytes = reader.fill_buf()?;
        if bytes.is_empty() {
            return Ok(digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect());
        }
        digest.update(bytes);
        let len = bytes.len();
        reader.consume(len);
    }
}

/// Whether a cached file can be used.
///
/// A well-formed file is accepted without its hash. Hashing would take minutes at each start, and would undo the edits
/// that people make in the cache, such as adding YaRN to `config.json`. A malformed file is accepted only if its hash
/// shows that the hub has the same.
pub(super) fn is_usable(path: &Path, name: &str) -> bool {
    let is_named_by_its_hash = || {
        let blob = path.canonicalize().ok()?;
        has_hash(&blob, blob.file_name()?.to_str()?).ok()
    };
    is_well_formed(path, name) || is_named_by_its_hash() == Some(true)
}

/// Whether `path` holds a whole file of the kind that `name` says.
pub(super) fn is_well_formed(path: &Path, name: &str) -> bool {
    match Path::new(name).extension().and_then(|extension| extension.to_str()) {
        Some("safetensors") => check_safetensors(path).is_ok(),
        Some("json") => read_json(path).is_ok_and(|keys| !is_error_object(&keys)),
        Some("jinja") => read_text(path).is_ok_and(|text| is_template(&text)),
        _ if name == TIKTOKEN_FILE => read_text(path).is_ok_and(|text| is_list_of_ranks(&text)),
        _ if gguf::strip_extension(name).is_some() => gguf::check_part(path).is_ok(),
        _ => path.is_file(),
    }
}

/// Servers and gateways put an error under one of these keys, and no file of a model has them.
fn is_error_object(keys: &BTreeMap<String, IgnoredAny>) -> bool {
    const ERROR_KEYS: [&str; 9] =
        ["error", "errors", "error_code", "message", "msg", "detail", "code", "status", "statuscode"];
    keys.keys().any(|key| ERROR_KEYS.contains(&key.to_ascii_lowercase().as_str()))
}

/// The first line of a `tiktoken.model` has a token and the rank 0.
fn is_list_of_ranks(text: &str) -> bool {
    text.split_whitespace().nth(1) == Some("0")
}

fn is_template(text: &str) -> bool {
    let start = text.trim_start().to_ascii_lowercase();
    let is_page = ["<!doctype", "<html", "<head", "<body", "<?xml"].iter().any(|tag| start.starts_with(tag));
    !is_page && (text.contains("{{") || text.contains("{%"))
}
