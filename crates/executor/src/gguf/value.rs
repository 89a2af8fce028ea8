//! The value of one key, kept as the file's bytes.

use std::fmt;
use std::io::{Read, Seek};

use super::reader::Reader;

/// The longest arrays are the merges of large vocabularies, with about half a million items.
const MAX_ARRAY_ITEMS: u64 = 1 << 22;
/// The type id that announces an array. The type of its items follows.
const ARRAY_ID: u32 = 9;

/// A scalar, or an array of scalars of one type.
pub(super) struct Value {
    pub(super) item_type: ItemType,
    /// The number of items, or `None` for a scalar.
    pub(super) array_len: Option<usize>,
    /// The items one after another. A string is preceded by its length, as a `u64`.
    bytes: Vec<u8>,
}

/// The type of a scalar. Numeric variants carry their size in bytes.
#[derive(Clone, Copy)]
pub(super) enum ItemType {
    Unsigned(usize),
    Signed(usize),
    Float(usize),
    Boolean,
    String,
}

/// One decoded scalar.
#[derive(Clone, Copy)]
pub(super) enum Item<'a> {
    Integer(i128),
    F32(f32),
    F64(f64),
    Boolean(bool),
    String(&'a [u8]),
}

impl Value {
    pub(super) fn parse(reader: &mut Reader<impl Read + Seek>) -> Result<Self, String> {
        let mut type_id = reader.u32()?;
        let mut array_len = None;
        if type_id == ARRAY_ID {
            type_id = reader.u32()?;
            let len = reader.u64()?;
            if len > MAX_ARRAY_ITEMS {
                return Err(format!("it has {len} items, and the limit is {MAX_ARRAY_ITEMS}"));
            }
            array_len = Some(len as usize);
        }
        let item_type = ItemType::from_id(type_id)?;
        let count = array_len.unwrap_or(1);
        let bytes = match item_type.size() {
            Some(size) => reader.bytes((count * size) as u64)?,
            None => reader.raw_strings(count)?,
        };
        Ok(Self { item_type, array_len, bytes })
    }

    /// Decodes the items in order. A scalar has one.
    pub(super) fn items(&self) -> impl Iterator<Item = Item<'_>> {
        let mut rest = self.bytes.as_slice();
        std::iter::from_fn(move || {
            let size = match self.item_type.size() {
                Some(size) => size,
                None => usize::try_from(unsigned(rest.split_off(..size_of::<u64>())?)).ok()?,
            };
            Some(self.item_type.decode(rest.split_off(..size)?))
        })
    }
}

/// Describes the value's type, for an error message.
impl fmt::Display for Value {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (one, many) = match self.item_type {
            ItemType::Unsigned(_) | ItemType::Signed(_) => ("an integer", "integers"),
            ItemType::Float(_) => ("a float", "floats"),
            ItemType::Boolean => ("a boolean", "booleans"),
            ItemType::String => ("a string", "strings"),
        };
        if self.array_len.is_some() { write!(out, "an array of {many}") } else { out.write_str(one) }
    }
}

impl ItemType {
    fn from_id(id: u32) -> Result<Self, String> {
        Ok(match id {
            0 => Self::Unsigned(1),
            1 => Self::Signed(1),
            2 => Self::Unsigned(2),
            3 => Self::Signed(2),
            4 => Self::Unsigned(4),
            5 => Self::Signed(4),
            6 => Self::Float(4),
            7 => Self::Boolean,
            8 => Self::String,
            // llama.cpp refuses these too, so no model has one.
            ARRAY_ID => return Err("it is an array of arrays, which is not supported".into()),
            10 => Self::Unsigned(8),
            11 => Self::Signed(8),
            12 => Self::Float(8),
            _ => return Err(format!("its type has the unknown id {id}")),
        })
    }

    /// The bytes of one item. Strings have no fixed size.
    fn size(self) -> Option<usize> {
        match self {
            Self::Unsigned(size) | Self::Signed(size) | Self::Float(size) => Some(size),
            Self::Boolean => Some(1),
            Self::String => None,
        }
    }

    fn decode(self, bytes: &[u8]) -> Item<'_> {
        match self {
            Self::Unsigned(_) => Item::Integer(unsigned(bytes).into()),
            Self::Signed(size) => {
                // Shifting the top bit up and back extends the sign.
                let unused_bits = 64 - 8 * size;
                Item::Integer(((unsigned(bytes) << unused_bits).cast_signed() >> unused_bits).into())
            }
            Self::Float(4) => Item::F32(f32::from_bits(unsigned(bytes) as u32)),
            Self::Float(_) => Item::F64(f64::from_bits(unsigned(bytes))),
            Self::Boolean => Item::Boolean(unsigned(bytes) != 0),
            Self::String => Item::String(bytes),
        }
    }
}

/// A little-endian number of up to eight bytes.
fn unsigned(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}
