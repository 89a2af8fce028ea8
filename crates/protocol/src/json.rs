//! Reading request bodies so that an error names the field at fault.

use std::borrow::Cow;
use std::collections::HashMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

pub use crate::shape::Shape;
use crate::{ApiError, ErrorKind};

/// Each costs another pass over the body.
const MAX_RESPELLED: usize = 12;

/// A request body that is known to be a JSON object.
pub struct Body<'a> {
    bytes: &'a [u8],
    fields: HashMap<String, &'a RawValue>,
}

/// A request that can be read from a body.
pub trait FromBody: Sized {
    /// Reads and validates the request.
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError>;
}

impl<'a> Body<'a> {
    /// Checks the syntax. A byte-order mark is skipped.
    pub fn new(bytes: &'a [u8]) -> Result<Self, ApiError> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let fields = serde_json::from_slice(bytes)
            .map_err(|error| ApiError::new(ErrorKind::Invalid, format!("the body is not a JSON object: {error}")))?;
        Ok(Self { bytes, fields })
    }

    /// Whether the field is there and not null.
    pub fn has(&self, name: &str) -> bool {
        self.fields.get(name).is_some_and(|value| value.get() != "null")
    }

    /// Reads the fields that `T` knows.
    ///
    /// To share fields between requests, read two types from one body. `#[serde(flatten)]` would lose the
    /// path to a bad value.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        let (mut bytes, mut respelled) = (Cow::Borrowed(self.bytes), 0);
        loop {
            match serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(&bytes)) {
                Ok(request) => return Ok(request),
                Err(error) if respelled < MAX_RESPELLED && respell(&mut bytes, error.inner()).is_some() => {
                    respelled += 1
                }
                Err(error) => return Err(explain("", &error)),
            }
        }
    }

    /// The body as it came, less any byte-order mark.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(self.bytes).into()
    }

    /// Refuses each listed field, with the reason beside it, unless its value asks for nothing: null,
    /// false, zero or empty.
    pub fn refuse(&self, unsupported: &[(&str, &str)]) -> Result<(), ApiError> {
        let asks_for_nothing = |value: &RawValue| {
            let bare: String = value.get().chars().filter(|c| !c.is_whitespace()).take(8).collect();
            ["null", "false", "0", "0.0", "[]", "{}"].contains(&bare.as_str()) || value.get() == "\"\""
        };
        match unsupported.iter().find(|(name, _)| self.fields.get(*name).is_some_and(|value| !asks_for_nothing(value)))
        {
            Some((name, reason)) => Err(ApiError::invalid(name, reason)),
            None => Ok(()),
        }
    }
}

/// Reads a value that was found at `path` in a request.
pub(crate) fn read_at<'a, T: Deserialize<'a>>(path: &str, value: &'a Value) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(value).map_err(|error| explain(path, &error))
}

/// Python's servers take `"12"` and `12.0` for 12, and `"true"` for true, so clients send them. If that is the fault,
/// this blanks the quotes or the fraction, which end where the error is.
fn respell(bytes: &mut Cow<'_, [u8]>, error: &serde_json::Error) -> Option<()> {
    let cause = error.to_string();
    let (found, expected) = cause.strip_prefix("invalid type: ")?.rsplit_once(", expected ")?;
    in_plain_words(expected.split(" at line").next()?)?;
    let line: usize =
        bytes.split_inclusive(|&byte| byte == b'\n').take(error.line().checked_sub(1)?).map(<[u8]>::len).sum();
    let end = line + error.column();
    let before = bytes.get(..end)?;
    if let Some(quoted) = found.strip_prefix("string ").filter(|quoted| before.ends_with(quoted.as_bytes())) {
        serde_json::from_str::<Value>(quoted.trim_matches('"'))
            .ok()
            .filter(|bare| bare.is_number() || bare.is_boolean())?;
        (bytes.to_mut()[end - quoted.len()], bytes.to_mut()[end - 1]) = (b' ', b' ');
    } else {
        let point = before.iter().rposition(|&byte| byte != b'0').filter(|&at| before[at] == b'.')?;
        bytes.to_mut()[point..end].fill(b' ');
    }
    Some(())
}

/// What serde says that it expected, if that is a number or a boolean.
fn in_plain_words(expected: &str) -> Option<&'static str> {
    match expected {
        "usize" | "u32" | "u64" => Some("a whole number, 0 or more"),
        "i64" | "i128" => Some("a whole number"),
        "f32" | "f64" => Some("a number"),
        "a boolean" => Some("true or false"),
        _ => None,
    }
}

fn explain(root: &str, error: &serde_path_to_error::Error<serde_json::Error>) -> ApiError {
    let join = |outer: &str, inner: &str| match (outer, inner) {
        (path, ".") | ("", path) => path.to_owned(),
        _ => format!("{outer}{}{inner}", if inner.starts_with('[') { "" } else { "." }),
    };
    let (path, inner) = (join(root, &error.path().to_string()), error.inner());
    let cause = inner.to_string();
    let cause = cause.trim_end_matches(&format!(" at line {} column {}", inner.line(), inner.column()));
    let plain = cause.rsplit_once(", expected ").and_then(|(found, expected)| Some((found, in_plain_words(expected)?)));
    match (cause.strip_prefix("missing field `").map(|field| field.trim_end_matches('`')), plain) {
        (Some(field), _) => ApiError::missing(&join(&path, field)),
        _ if path.is_empty() => ApiError::new(ErrorKind::Invalid, cause),
        (_, Some((found, expected))) => ApiError::invalid(&path, format!("{found}, expected {expected}")),
        _ => ApiError::invalid(&path, cause),
    }
}
