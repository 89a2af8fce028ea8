//! A lenient JSON parser, for files written by Python or by hand.
//!
//! Python writes `NaN` and `Infinity`, which JSON lacks. People write `1e3` or `"12"` where a whole number is wanted.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde::forward_to_deserialize_any;
use serde_json::{Error, Map, Value};

/// Above this, an `f64` does not hold every whole number.
const MAX_EXACT_INTEGER: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

/// Parses a document. An error names the line, or the key at fault.
pub(super) fn from_str<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let value = serde_json::from_slice(&quote_non_finite_numbers(text)).map_err(|error| error.to_string())?;
    from_value(value)
}

/// Reads the keys of an object that `T` has fields for. An error names the key at fault.
pub(crate) fn from_object<T: DeserializeOwned>(keys: &Map<String, Value>) -> Result<T, String> {
    from_value(keys.clone().into())
}

/// Converts a parsed document. An error names the key at fault.
pub(crate) fn from_value<T: DeserializeOwned>(value: Value) -> Result<T, String> {
    serde_path_to_error::deserialize(Lenient(value)).map_err(|error| error.to_string())
}

/// Puts `NaN`, `Infinity` and `-Infinity` in quotes, where they are not already in a string.
fn quote_non_finite_numbers(text: &str) -> Vec<u8> {
    const WORDS: [&[u8]; 3] = [b"NaN", b"Infinity", b"-Infinity"];
    let mut quoted = Vec::with_capacity(text.len());
    let mut rest = text.as_bytes();
    let mut in_string = false;
    while let Some(&byte) = rest.first() {
        if !in_string && let Some(word) = WORDS.iter().find(|word| rest.starts_with(word)) {
            quoted.push(b'"');
            quoted.extend_from_slice(word);
            quoted.push(b'"');
            rest = &rest[word.len()..];
            continue;
        }
        if byte == b'"' {
            in_string = !in_string;
        }
        // A backslash takes the next byte with it, which may be a quote.
        let len = if byte == b'\\' { rest.len().min(2) } else { 1 };
        quoted.extend_from_slice(&rest[..len]);
        rest = &rest[len..];
    }
    quoted
}

/// A value that converts to the type that is asked for, where its meaning is plain.
struct Lenient(Value);

impl Lenient {
    fn float(&self) -> Option<f64> {
        match &self.0 {
            Value::Number(number) => number.as_f64(),
            Value::String(text) => text.trim().parse().ok(),
            // This is how `transformers` 5 saves a number that is not finite.
            Value::Object(keys) => keys.get("__float__")?.as_str()?.parse().ok(),
            _ => None,
        }
    }

    fn integer(&self) -> Option<i64> {
        let is_exact_integer = |number: &f64| number.fract() == 0.0 && number.abs() < MAX_EXACT_INTEGER;
        self.float().filter(is_exact_integer).map(|number| number as i64)
    }

    fn boolean(&self) -> Option<bool> {
        match self.integer() {
            Some(0) => Some(false),
            Some(1) => Some(true),
            _ => self.0.as_str()?.trim().to_ascii_lowercase().parse().ok(),
        }
    }
}

/// Defines methods that try a conversion, and otherwise leave the error to `serde_json`.
macro_rules! convert {
    ($conversion:ident, $visit:ident: $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            match self.$conversion() {
                Some(value) => visitor.$visit(value),
                None => self.0.$method(visitor),
            }
        }
    )*};
}

impl<'de> Deserializer<'de> for Lenient {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        // An untagged enum does not say which type it wants, and a whole number will do for a float too.
        if self.0.is_f64()
            && let Some(integer) = self.integer()
        {
            return visitor.visit_i64(integer);
        }
        match self.0 {
            Value::Array(items) => SeqDeserializer::new(items.into_iter().map(Self)).deserialize_any(visitor),
            Value::Object(keys) => {
                let entries = keys.into_iter().map(|(key, value)| (Self(key.into()), Self(value)));
                MapDeserializer::new(entries).deserialize_any(visitor)
            }
            scalar => scalar.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    /// A token id on its own stands for a list of one.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.integer().is_some() {
            return SeqDeserializer::new(std::iter::once(self)).deserialize_any(visitor);
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.0.deserialize_enum(name, variants, visitor)
    }

    convert!(boolean, visit_bool: deserialize_bool);
    convert!(float, visit_f64: deserialize_f32 deserialize_f64);
    convert!(integer, visit_i64: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128);
    convert!(integer, visit_i64: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128);

    forward_to_deserialize_any! {
        char str string bytes byte_buf unit unit_struct tuple tuple_struct map struct identifier ignored_any
    }
}

impl IntoDeserializer<'_, Error> for Lenient {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn numbers_are_read_however_they_are_written() {
        assert_eq!(from_str(r#"[1e3, 1000.0, "1000", " 1e3 ", 1E+3]"#), Ok(vec![1000_u32; 5]));
        assert_eq!(from_str(r#"[2, "2", [2.0]]"#), Ok(vec![vec![2_u32]; 3]));
        assert_eq!(from_str("18446744073709551615"), Ok(u64::MAX));
        assert_eq!(from_str(r#"[true, "True", 1, "false", 0]"#), Ok(vec![true, true, true, false, false]));
        assert_eq!(from_str(r#"{"7": 2.0}"#), Ok(BTreeMap::from([(7_u32, 2_u8)])));
        let floats = r#"["1e-5", Infinity, -Infinity, {"__float__": "Infinity"}]"#;
        assert_eq!(from_str(floats), Ok(vec![1e-5, f64::INFINITY, f64::NEG_INFINITY, f64::INFINITY]));
        assert!(from_str::<f32>("NaN").unwrap().is_nan());
    }

    #[test]
    fn text_stays_text() {
        let texts = vec![r#"a " NaN"#.to_owned(), r"\".into(), "Infinity é".into(), "007".into()];
        assert_eq!(from_str(r#"["a \" NaN", "\\", "Infinity é", "007"]"#), Ok(texts));
    }

    #[test]
    fn a_number_is_never_rounded_or_guessed() {
        for number in ["1.5", "-1", "1e30", "NaN", "Infinity", r#""1,000""#, r#""""#, "true"] {
            let error = from_str::<BTreeMap<String, u32>>(&format!(r#"{{"size": {number}}}"#)).unwrap_err();
            assert!(error.starts_with("size: invalid"), "{number}: {error}");
        }
        assert!(from_str::<Value>("{} {}").unwrap_err().contains("trailing characters at line 1"));
    }
}
