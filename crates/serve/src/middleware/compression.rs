//! Request bodies in gzip or zstd.

use std::io::{self, Cursor, Read};

use axum::http::{HeaderMap, header};
use flate2::read::MultiGzDecoder;
use hilt_protocol::{ApiError, ErrorKind};

/// The value of `Accept-Encoding` in the response that rejects an unsupported encoding.
pub(super) const SUPPORTED: &str = "gzip, zstd";

/// 8 MiB, which is the most that RFC 9659 lets an HTTP client use. A frame's header could otherwise ask for 128 MiB.
const ZSTD_WINDOW_LOG: u32 = 23;
/// A decoding step ends at either of these limits. Input is limited too, since a body of empty blocks takes time but
/// produces no output.
const STEP_INPUT_BYTES: usize = 256 << 10;
const STEP_OUTPUT_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub(super) enum Encoding {
    Gzip,
    Zstd,
}

impl Encoding {
    /// What `Content-Encoding` says. `None` is a body that is not compressed.
    pub(super) fn of(headers: &HeaderMap) -> Result<Option<Self>, ApiError> {
        let values = headers.get_all(header::CONTENT_ENCODING).iter();
        let list = values.map(|value| String::from_utf8_lossy(value.as_bytes())).collect::<Vec<_>>().join(",");
        let list = list.to_ascii_lowercase();
        let names: Vec<&str> = list.split(',').map(str::trim).filter(|name| !["", "identity"].contains(name)).collect();
        match names[..] {
            [] => Ok(None),
            ["gzip" | "x-gzip"] => Ok(Some(Self::Gzip)),
            ["zstd"] => Ok(Some(Self::Zstd)),
            _ => {
                let cause = format!("the Content-Encoding `{list}` is not supported; use gzip, zstd or none");
                Err(ApiError::new(ErrorKind::UnsupportedEncoding, cause))
            }
        }
    }

    fn broken(self, cause: &io::Error) -> ApiError {
        let expected = match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd with a window of at most 8 MiB",
        };
        ApiError::new(ErrorKind::Invalid, format!("the body is not {expected}, as its Content-Encoding asks: {cause}"))
    }
}

/// Decodes a body in short steps. Between steps the caller checks the size, and other requests get the worker.
pub(super) struct Decoder {
    encoding: Encoding,
    reader: Box<dyn Read + Send>,
    pub(super) decoded: Vec<u8>,
    pub(super) is_done: bool,
}

impl Decoder {
    pub(super) fn new(encoding: Encoding, bytes: Vec<u8>) -> Result<Self, ApiError> {
        let source = PausingReader { bytes: Cursor::new(bytes), until_pause: STEP_INPUT_BYTES };
        let reader: Box<dyn Read + Send> = match encoding {
            Encoding::Gzip => Box::new(MultiGzDecoder::new(source)),
            Encoding::Zstd => {
                let mut reader = zstd::Decoder::new(source).map_err(|cause| encoding.broken(&cause))?;
                reader.window_log_max(ZSTD_WINDOW_LOG).map_err(|cause| encoding.broken(&cause))?;
                Box::new(reader)
            }
        };
        Ok(Self { encoding, reader, decoded: Vec::new(), is_done: false })
    }

    pub(super) fn step(mut self) -> Result<Self, ApiError> {
        match self.reader.by_ref().take(STEP_OUTPUT_BYTES).read_to_end(&mut self.decoded) {
            Ok(bytes) => self.is_done = (bytes as u64) < STEP_OUTPUT_BYTES,
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            Err(cause) => return Err(self.encoding.broken(&cause)),
        }
        Ok(self)
    }
}

/// A reader that returns `WouldBlock` once after each step's input. Both decoders resume from there on the next read.
struct PausingReader {
    bytes: Cursor<Vec<u8>>,
    until_pause: usize,
}

impl Read for PausingReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.until_pause == 0 {
            self.until_pause = STEP_INPUT_BYTES;
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let bytes = self.bytes.read(buffer)?;
        self.until_pause = self.until_pause.saturating_sub(bytes);
        Ok(bytes)
    }
}
