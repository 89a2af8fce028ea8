//! A deserializer that reads numbers, booleans and words as people write them.
//!
//! Python's servers take `"12"`, `12.0` and `1.2e1` for 12, and `"True"` for true, so clients send them. The type that
//! is being read decides: a string stays a string wherever a string is allowed.

use std::fmt;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Deserialize, Deserializer, IntoDeserializer, MapAccess, Visitor};
use serde_json::Error;
use serde_json::de::StrRead;
use serde_json::value::RawValue;

/// No number, boolean or name of a variant is longer than this.
const MAX_WORD_BYTES: usize = 400;

/// The text of one valid JSON value, with no whitespace around it.
///
/// Each level of the type that is read scans its part of the text once. A `serde_json::Value` counts as one level
/// however deep it is, so the time is linear in the text.
#[derive(Clone, Copy)]
pub(super) struct Lenient<'de>(pub(super) &'de str);

impl<'de> Lenient<'de> {
    /// A short scalar without its quotes, in lower case.
    pub(super) fn word(self) -> Option<String> {
        if self.0.len() > MAX_WORD_BYTES || self.0.starts_with(['[', '{']) {
            return None;
        }
        let text = match self.0.starts_with('"') {
            true => serde_json::from_str(self.0).ok()?,
            false => self.0.to_owned(),
        };
        Some(text.trim().to_ascii_lowercase())
    }

    pub(super) fn number(self) -> Option<f64> {
        let number: f64 = self.word()?.replace('_', "").parse().ok()?;
        number.is_finite().then_some(number)
    }

    fn whole_number(self) -> Option<i128> {
        // Try parsing as an integer first, since a float cannot represent every 64-bit integer.
        if let Ok(number) = self.0.parse() {
            return Some(number);
        }
        let word = self.word()?;
        let digits = match word.split_once('.') {
            Some((digits, fraction)) if fraction.bytes().all(|digit| digit == b'0') => digits,
            _ => &word,
        };
        let from_float = || self.number().filter(|number| number.fract() == 0.0).map(|number| number as i128);
        digits.parse().ok().or_else(from_float)
    }

    pub(super) fn boolean(self) -> Option<bool> {
        match self.word()?.as_str() {
            "true" | "yes" | "on" => Some(true),
            "false" | "no" | "off" => Some(false),
            _ => None,
        }
    }

    /// An object's keys and values, in order.
    pub(super) fn entries(self) -> Result<Vec<(Self, Self)>, Error> {
        let mut reader = self.strict();
        let entries = reader.deserialize_map(EntryVisitor)?;
        reader.end()?;
        Ok(entries)
    }

    /// serde_json's standard deserializer. It handles every value that needs no lenient parsing, so its error messages
    /// are the ones reported.
    fn strict(self) -> serde_json::Deserializer<StrRead<'de>> {
        serde_json::Deserializer::from_str(self.0)
    }
}

/// Reads a signed or unsigned number of 64 bits from any deserializer. A plain `i128` would do for [`Lenient`], but
/// serde cannot read one under `#[serde(flatten)]`.
pub(crate) fn signed_or_unsigned<'de, D: Deserializer<'de>>(source: D) -> Result<Option<i128>, D::Error> {
    let text = serde_json::Value::deserialize(source)?.to_string();
    Deserialize::deserialize(Lenient(&text)).map_err(serde::de::Error::custom)
}

struct EntryVisitor;

impl<'de> Visitor<'de> for EntryVisitor {
    type Value = Vec<(Lenient<'de>, Lenient<'de>)>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            entries.push((Lenient(key.get()), Lenient(value.get())));
        }
        Ok(entries)
    }
}

impl<'de> IntoDeserializer<'de, Error> for Lenient<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! whole_numbers {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            match self.whole_number().map(|number| (u64::try_from(number), i64::try_from(number))) {
                Some((Ok(unsigned), _)) => visitor.visit_u64(unsigned),
                Some((_, Ok(signed))) => visitor.visit_i64(signed),
                _ => self.strict().deserialize_i64(visitor),
            }
        }
    )*};
}

macro_rules! strictly {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.strict().$method(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for Lenient<'de> {
    type Error = Error;

    whole_numbers!(deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128);
    whole_numbers!(deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128);
    strictly!(deserialize_any deserialize_char deserialize_str deserialize_string deserialize_identifier);
    strictly!(deserialize_bytes deserialize_byte_buf deserialize_unit);

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.boolean() {
            Some(boolean) => visitor.visit_bool(boolean),
            None => self.strict().deserialize_bool(visitor),
        }
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_f64(visitor)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.number() {
            Some(number) => visitor.visit_f64(number),
            None => self.strict().deserialize_f64(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0 == "null" { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if !self.0.starts_with('[') {
            return self.strict().deserialize_seq(visitor);
        }
        let items: Vec<&RawValue> = serde_json::from_str(self.0)?;
        SeqDeserializer::new(items.into_iter().map(|item| Lenient(item.get()))).deserialize_any(visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if !self.0.starts_with('{') {
            return self.strict().deserialize_map(visitor);
        }
        visitor.visit_map(MapDeserializer::new(self.entries()?.into_iter()))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let word = self.word().filter(|_| self.0.starts_with('"')).unwrap_or_default();
        let is_exact = variants.contains(&self.0.trim_matches('"'));
        match variants.iter().find(|variant| !is_exact && variant.eq_ignore_ascii_case(&word)) {
            Some(variant) => visitor.visit_enum(variant.into_deserializer()),
            None => self.strict().deserialize_enum(name, variants, visitor),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    /// This is also how serde_json reads a `RawValue`.
    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value, Error> {
        self.strict().deserialize_newtype_struct(name, visitor)
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _name: &'static str, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_unit(visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _len: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _len: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_seq(visitor)
    }
}
