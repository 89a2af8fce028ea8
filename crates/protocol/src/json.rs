//! Reading request bodies so that an error names the field at fault.

use std::collections::HashMap;

use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::{ApiError, ErrorKind};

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
    pub fn read<T: Deserialize<'a>>(&self) -> Result<T, ApiError> {
        read_from("", &mut serde_json::Deserializer::from_slice(self.bytes))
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

/// What parsing a text would come to, found without parsing it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    /// How deep its arrays and objects are nested.
    pub depth: usize,
    /// How many values they hold, counting an empty one as holding one.
    pub values: usize,
}

impl Shape {
    /// Measures a text, which need not be valid.
    pub fn of(json: &[u8]) -> Self {
        let (mut shape, mut depth, mut in_string, mut bytes) = (Self::default(), 0_usize, false, json.iter());
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => in_string = !in_string,
                b'\\' => _ = bytes.next(),
                _ if in_string => {}
                b'[' | b'{' => {
                    depth += 1;
                    shape = Self { depth: shape.depth.max(depth), values: shape.values + 1 };
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' => shape.values += 1,
                _ => {}
            }
        }
        shape
    }
}

/// Reads a value that was found at `path` in a request.
pub(crate) fn read_at<'a, T: Deserialize<'a>>(path: &str, value: &'a Value) -> Result<T, ApiError> {
    read_from(path, value)
}

fn read_from<'a, T: Deserialize<'a>>(
    root: &str,
    source: impl Deserializer<'a, Error = serde_json::Error>,
) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(source).map_err(|error| {
        let join = |outer: &str, inner: &str| match (outer, inner) {
            (path, ".") | ("", path) => path.to_owned(),
            _ => format!("{outer}{}{inner}", if inner.starts_with('[') { "" } else { "." }),
        };
        let (path, inner) = (join(root, &error.path().to_string()), error.inner());
        let cause = inner.to_string();
        let cause = cause.trim_end_matches(&format!(" at line {} column {}", inner.line(), inner.column()));
        match cause.strip_prefix("missing field `").map(|field| field.trim_end_matches('`')) {
            Some(field) => ApiError::missing(&join(&path, field)),
            None if path.is_empty() => ApiError::new(ErrorKind::Invalid, cause),
            None => ApiError::invalid(&path, cause),
        }
    })
}
