//! Reading request bodies so that an error names the field at fault.

mod lenient;
mod shape;
mod surrogates;

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;
use serde_json::Value;

use self::lenient::Lenient;
pub(crate) use self::lenient::signed_or_unsigned;
pub use self::shape::Shape;
pub(crate) use self::surrogates::replace_lone_surrogates;
use crate::{ApiError, ErrorKind};

/// A request body that is known to be a JSON object.
pub struct Body<'a> {
    text: Cow<'a, str>,
    /// Where each key and its value are in the text, in order.
    entries: Vec<(Range<usize>, Range<usize>)>,
    /// Where each field's value is in the text.
    fields: HashMap<String, Range<usize>>,
}

/// A request that can be read from a body.
pub trait FromBody: Sized {
    /// Roughly the memory that each JSON value of the body takes for as long as the request is being answered.
    #[doc(hidden)]
    const BYTES_PER_VALUE: usize = 256;

    /// Reads and validates the request.
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError>;
}

/// A request whose own type has no `model`, with the model that its body names.
#[doc(hidden)]
pub struct WithModel<T> {
    pub model: Option<String>,
    pub request: T,
}

impl<T: FromBody> FromBody for WithModel<T> {
    const BYTES_PER_VALUE: usize = T::BYTES_PER_VALUE;

    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        // A `model` that is not a string is treated as absent.
        Ok(Self { model: body.field("model").unwrap_or_default(), request: T::from_body(body)? })
    }
}

impl<'a> Body<'a> {
    /// Checks the syntax. A byte-order mark is skipped, and half of a surrogate pair is read as U+FFFD.
    pub fn new(bytes: &'a [u8]) -> Result<Self, ApiError> {
        let text = replace_lone_surrogates(utf8(bytes)?);
        let not_json = |cause| ApiError::new(ErrorKind::Invalid, format!("the body is not a JSON object: {cause}"));
        let place = |Lenient(part): Lenient<'_>| {
            let start = part.as_ptr().addr() - text.as_ptr().addr();
            start..start + part.len()
        };
        let mut entries = Vec::new();
        let mut fields = HashMap::new();
        for (key, value) in Lenient(&text).entries().map_err(not_json)? {
            entries.push((place(key), place(value)));
            fields.insert(serde_json::from_str(key.0).map_err(not_json)?, place(value));
        }
        Ok(Self { text, entries, fields })
    }

    /// Whether the field is there and not null.
    pub fn has(&self, name: &str) -> bool {
        self.value(name).is_some()
    }

    /// Reads the fields that `T` knows. Numbers and booleans may be in quotes, and words may be in any case.
    ///
    /// To share fields between requests, read two types from one body. `#[serde(flatten)]` would lose the
    /// path to a bad value.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        let entries = self.entries.iter().map(|(key, value)| (self.part(key), self.part(value)));
        serde_path_to_error::deserialize(MapDeserializer::new(entries)).map_err(|error| explain("", &error))
    }

    /// Reads one field.
    pub(crate) fn field<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, ApiError> {
        self.value(name).map(|Lenient(json)| read_text(name, json)).transpose()
    }

    /// The body as it came, less any byte-order mark and any half of a surrogate pair.
    pub fn text(&self) -> String {
        self.text.to_string()
    }

    /// Rejects each listed field with its paired reason, unless its value has no effect: null, false, zero or empty.
    pub fn refuse(&self, unsupported: &[(&str, &str)]) -> Result<(), ApiError> {
        match unsupported.iter().find(|(name, _)| self.asks_for_more_than(name, &["0"])) {
            Some((name, reason)) => Err(ApiError::invalid(name, reason)),
            None => Ok(()),
        }
    }

    /// Whether the field has a value that is not null, empty or one of `neutral`, where false is 0 and true is 1.
    pub(crate) fn asks_for_more_than(&self, name: &str, neutral: &[&str]) -> bool {
        let Some(value) = self.value(name) else { return false };
        if value.0.starts_with(['[', '{']) {
            return value.0[1..].trim_start().len() > 1;
        }
        let word = match value.boolean().map(f64::from).or_else(|| value.number()) {
            Some(number) => Some(number.to_string()),
            None => value.word(),
        };
        word.is_none_or(|word| !word.is_empty() && !neutral.contains(&word.as_str()))
    }

    fn value(&self, name: &str) -> Option<Lenient<'_>> {
        self.fields.get(name).map(|place| self.part(place)).filter(|value| value.0 != "null")
    }

    fn part(&self, place: &Range<usize>) -> Lenient<'_> {
        Lenient(&self.text[place.clone()])
    }
}

/// JSON is UTF-8. PowerShell's `>` and Notepad's "Unicode" write UTF-16, which the error names.
fn utf8(bytes: &[u8]) -> Result<&str, ApiError> {
    let encoding = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, ..] | [_, 0, 0, 0, ..] => "UTF-32",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, _, ..] | [_, 0, ..] => "UTF-16",
        _ => {
            let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
            let not_utf8 = |cause| ApiError::new(ErrorKind::Invalid, format!("the body is not UTF-8: {cause}"));
            return str::from_utf8(bytes).map_err(not_utf8);
        }
    };
    Err(ApiError::new(ErrorKind::Invalid, format!("the body is in {encoding}; send it as UTF-8")))
}

/// Reads a value that was found at `path` in a request.
pub(crate) fn read_at<T: DeserializeOwned>(path: &str, value: &Value) -> Result<T, ApiError> {
    read_text(path, &value.to_string())
}

/// Like `read_at`, for a value that is still JSON text.
pub(crate) fn read_text<T: DeserializeOwned>(path: &str, json: &str) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(Lenient(json)).map_err(|error| explain(path, &error))
}

/// Rewords serde's description of an expected type, if that type is a number or a boolean.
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
    let path = join(root, &error.path().to_string());
    let inner = error.inner();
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
