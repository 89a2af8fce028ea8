//! A file's keys and their values.

use std::collections::BTreeMap;
use std::io::{Read, Seek};

use serde_json::{Number, Value as Json};

use super::reader::Reader;
use super::value::{Item, ItemType, Value};

/// Models have fewer than a hundred keys.
const MAX_KEYS: u64 = 1 << 16;
/// This limit is above the length of per-layer arrays, and below that of per-token arrays.
const MAX_JSON_ITEMS: usize = 1024;

/// A file's settings. Each getter gives `None` for an absent key, and an error that names the key for a wrong type.
pub struct Metadata {
    values: BTreeMap<String, Value>,
}

impl Metadata {
    pub(super) fn parse(reader: &mut Reader<impl Read + Seek>, key_count: u64) -> Result<Self, String> {
        if key_count > MAX_KEYS {
            return Err(format!("the header declares {key_count} keys, and the limit is {MAX_KEYS}"));
        }
        let mut values = BTreeMap::new();
        for number in 1..=key_count {
            let key = reader.name().map_err(|cause| format!("key {number} of {key_count}: {cause}"))?;
            let value = Value::parse(reader).map_err(|cause| format!("{key}: {cause}"))?;
            if values.contains_key(&key) {
                return Err(format!("{key}: the header has this key twice"));
            }
            values.insert(key, value);
        }
        Ok(Self { values })
    }

    /// All the keys, in alphabetical order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// A string.
    pub fn string(&self, key: &str) -> Result<Option<&str>, String> {
        self.scalar(key, "a string in UTF-8", as_string)
    }

    /// An integer of any width that is not negative.
    pub fn integer(&self, key: &str) -> Result<Option<u64>, String> {
        self.scalar(key, "an integer that is not negative", as_integer)
    }

    /// A number of any type.
    pub fn float(&self, key: &str) -> Result<Option<f32>, String> {
        self.scalar(key, "a number", as_float)
    }

    /// A boolean.
    pub fn boolean(&self, key: &str) -> Result<Option<bool>, String> {
        self.scalar(key, "a boolean", as_boolean)
    }

    /// An array of strings.
    pub fn strings(&self, key: &str) -> Result<Option<Vec<&str>>, String> {
        self.array(key, "a string in UTF-8", as_string)
    }

    /// An array of integers that are not negative.
    pub fn integers(&self, key: &str) -> Result<Option<Vec<u64>>, String> {
        self.array(key, "an integer that is not negative", as_integer)
    }

    /// An array of numbers.
    pub fn floats(&self, key: &str) -> Result<Option<Vec<f32>>, String> {
        self.array(key, "a number", as_float)
    }

    /// The length of an array, without decoding it. Any other value has none.
    pub fn array_len(&self, key: &str) -> Option<usize> {
        self.values.get(key)?.array_len
    }

    /// A scalar, or an array of at most 1,024 numbers or booleans. Any other value gives `None`.
    pub fn json(&self, key: &str) -> Option<Json> {
        let value = self.values.get(key)?;
        let mut items = value.items().map(as_json);
        match (value.array_len, value.item_type) {
            (None, _) => items.next(),
            (Some(_), ItemType::String) => None,
            (Some(len), _) => (len <= MAX_JSON_ITEMS).then(|| items.collect()),
        }
    }

    fn scalar<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        convert: fn(Item<'a>) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let Some(value) = self.values.get(key) else { return Ok(None) };
        let item = value.items().next().filter(|_| value.array_len.is_none());
        item.and_then(convert).map(Some).ok_or_else(|| format!("{key}: expected {expected}, but found {value}"))
    }

    fn array<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        convert: fn(Item<'a>) -> Option<T>,
    ) -> Result<Option<Vec<T>>, String> {
        let Some(value) = self.values.get(key) else { return Ok(None) };
        if value.array_len.is_none() {
            return Err(format!("{key}: expected an array, but found {value}"));
        }
        let convert = |(index, item)| convert(item).ok_or_else(|| format!("{key}: item {index} is not {expected}"));
        value.items().enumerate().map(convert).collect::<Result<_, _>>().map(Some)
    }
}

fn as_string(item: Item<'_>) -> Option<&str> {
    let Item::String(bytes) = item else { return None };
    str::from_utf8(bytes).ok()
}

fn as_integer(item: Item<'_>) -> Option<u64> {
    let Item::Integer(integer) = item else { return None };
    integer.try_into().ok()
}

fn as_float(item: Item<'_>) -> Option<f32> {
    match item {
        Item::F32(float) => Some(float),
        Item::F64(float) => Some(float as f32),
        Item::Integer(integer) => Some(integer as f32),
        Item::Boolean(_) | Item::String(_) => None,
    }
}

fn as_boolean(item: Item<'_>) -> Option<bool> {
    let Item::Boolean(boolean) = item else { return None };
    Some(boolean)
}

fn as_json(item: Item<'_>) -> Json {
    // JSON has no number for what is not finite. Hilt's readers of JSON accept a string there.
    let number = |float: f64| Number::from_f64(float).map_or_else(|| float.to_string().into(), Json::Number);
    match item {
        Item::Integer(integer) => Number::from_i128(integer).map_or(Json::Null, Json::Number),
        // The shortest decimal is what the model's own config said: 1e-5, and not 9.99999974e-6.
        Item::F32(float) => number(float.to_string().parse().unwrap_or(float.into())),
        Item::F64(float) => number(float),
        Item::Boolean(boolean) => boolean.into(),
        Item::String(bytes) => String::from_utf8_lossy(bytes).into(),
    }
}
