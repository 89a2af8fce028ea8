//! Reads an input file of OpenAI's Batch API, a line at a time. It blocks, and holds one line and a digest of each `custom_id`.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use hilt_protocol::ApiError;
use hilt_protocol::openai::batches::{BatchError, RequestLine};
use sha2::{Digest, Sha256};

use crate::config::LimitSettings;
use crate::http;

/// An iterator over the non-blank lines of an input file.
pub(crate) struct InputReader<R> {
    text: BufReader<DecodeReaderBytes<R, Vec<u8>>>,
    /// The routes that a line may target. If there is only one, a line need not name it.
    routes: Vec<String>,
    limits: LimitSettings,
    /// The lines read so far.
    count: usize,
    /// The line that each `custom_id` is on.
    lines_by_id: HashMap<[u8; 32], usize>,
}

pub(crate) struct InputLine {
    /// The line number, starting at 1.
    pub(crate) number: usize,
    pub(crate) custom_id: String,
    pub(crate) url: String,
    pub(crate) body: Box<str>,
}

pub(crate) enum InputFault {
    /// An error in one line. Later lines can still be read.
    Line(BatchError),
    Read(io::Error),
}

impl<R: Read> InputReader<R> {
    pub(crate) fn new(file: R, routes: Vec<String>, limits: LimitSettings) -> Self {
        // Pass invalid UTF-8 through unchanged, so that its line is rejected rather than silently altered.
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        Self { text: BufReader::new(decoded), routes, limits, count: 0, lines_by_id: HashMap::new() }
    }

    /// Reads the next line, or returns `None` at the end of the file. An overlong line is truncated just past the
    /// limit, so that the caller can detect it.
    fn read_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        self.text.by_ref().take(self.limits.max_body_bytes as u64 + 1).read_until(b'\n', &mut line)?;
        if line.len() > self.limits.max_body_bytes && !line.ends_with(b"\n") {
            self.text.skip_until(b'\n')?;
        }
        self.count += 1;
        Ok(Some(line).filter(|line| !line.is_empty()))
    }

    fn check(&mut self, text: &[u8]) -> Result<InputLine, BatchError> {
        let number = self.count;
        let fault = |code: &str, error: ApiError| BatchError {
            code: code.into(),
            message: error.message,
            param: error.param,
            line: Some(number),
        };
        if text.len() > self.limits.max_body_bytes {
            let cause = format!("the line is above {} MiB", self.limits.max_body_bytes >> 20);
            return Err(fault("line_too_large", ApiError::internal(cause).past("max_body_mib")));
        }
        let RequestLine { custom_id, url, body, .. } =
            http::parse(text.trim_ascii_end(), &self.limits).map_err(|error| {
                if error.param.is_some() {
                    return fault("invalid_request", error);
                }
                // The parser's error calls its input "the body", but here the input was a single line of a file.
                let message =
                    error.message.replacen("the body", "the line", 1).replace(" at line 1 column ", " at column ");
                fault("invalid_json_line", ApiError { message, ..error })
            })?;
        let url = match (url, &self.routes[..]) {
            (Some(url), routes) if routes.contains(&url) => url,
            (None, [only]) => only.clone(),
            (_, routes) => {
                return Err(fault("invalid_url", ApiError::invalid("url", format!("must be {}", routes.join(" or ")))));
            }
        };
        let first_line = *self.lines_by_id.entry(Sha256::digest(&custom_id).into()).or_insert(number);
        if first_line != number {
            let error = ApiError::invalid("custom_id", format!("`{custom_id}` is on line {first_line} too"));
            return Err(fault("duplicate_custom_id", error));
        }
        Ok(InputLine { number, custom_id, url, body: body.into() })
    }
}

impl<R: Read> Iterator for InputReader<R> {
    type Item = Result<InputLine, InputFault>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.read_line().transpose()? {
                Ok(text) if text.len() <= self.limits.max_body_bytes && text.trim_ascii().is_empty() => {}
                Ok(text) => return Some(self.check(&text).map_err(InputFault::Line)),
                Err(cause) => return Some(Err(InputFault::Read(cause))),
            }
        }
    }
}

/// Formats an error with its line number, for printing to a terminal.
pub(crate) fn describe(BatchError { line, message, .. }: &BatchError) -> String {
    line.map_or_else(|| message.clone(), |line| format!("line {line}: {message}"))
}
