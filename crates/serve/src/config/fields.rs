//! Lists a type's fields by asking its `Deserialize` implementation, so that no second list can fall out of step.

use std::cell::Cell;

use serde::de::value::{Error, MapDeserializer};
use serde::de::{DeserializeOwned, Deserializer, Error as _, IntoDeserializer, Visitor};

/// Every field of `T` and of the structs inside it, as a dotted path such as `kv_cache_config.dtype`.
pub(super) fn field_paths<T: DeserializeOwned>() -> Vec<String> {
    let mut paths = Vec::new();
    add_fields::<T>(&[], &mut paths);
    paths
}

fn add_fields<T: DeserializeOwned>(parent: &[&'static str], paths: &mut Vec<String>) {
    let fields = Cell::new([].as_slice());
    // Deserializing fails, since the probe has no values. By then the probe has recorded the field names.
    let _ = T::deserialize(FieldProbe { path: parent, fields: &fields });
    for &field in fields.get() {
        let path = [parent, &[field]].concat();
        paths.push(path.join("."));
        add_fields::<T>(&path, paths);
    }
}

/// A deserializer that walks down `path`. If a struct is there, it records that struct's field names.
struct FieldProbe<'a> {
    path: &'a [&'static str],
    fields: &'a Cell<&'static [&'static str]>,
}

impl<'de> Deserializer<'de> for FieldProbe<'_> {
    type Error = Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let [next, rest @ ..] = self.path else {
            self.fields.set(fields);
            return self.deserialize_any(visitor);
        };
        let entry = (*next, FieldProbe { path: rest, fields: self.fields });
        visitor.visit_map(MapDeserializer::new([entry].into_iter()))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_any<V: Visitor<'de>>(self, _visitor: V) -> Result<V::Value, Error> {
        Err(Error::custom("the probe has no values"))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct newtype_struct seq
        tuple tuple_struct map enum identifier ignored_any
    }
}

impl IntoDeserializer<'_> for FieldProbe<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[cfg(test)]
#[allow(dead_code, reason = "only the names of the fields are read")]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Deserialize)]
    struct File {
        port: u16,
        section: Option<Section>,
        #[serde(skip)]
        secret: String,
    }

    #[derive(Deserialize)]
    struct Section {
        #[serde(rename = "sizes")]
        list: Option<Vec<u8>>,
    }

    #[test]
    fn fields_are_listed_as_serde_reads_them() {
        assert_eq!(field_paths::<File>(), ["port", "section", "section.sizes"]);
    }
}
