//! Infers the type of an argument that a model wrote as bare text. Only the tool's schema can say whether `404` is a
//! string.

use serde_json::Value;

use super::Strictness;
use super::keywords::Types;
use super::object::PropertySchemas;
use super::resolve::Document;
use crate::grammar::work::WorkLimit;

/// The work limit for analyzing a schema, about ten milliseconds. It is low because this runs while a reply streams.
const MAX_STEPS: usize = 100_000;

/// The types and values that one argument may have.
pub(crate) struct ValueKinds {
    /// Any value of these types is allowed.
    types: Types,
    /// These specific values are allowed too.
    listed: Vec<Value>,
}

impl ValueKinds {
    /// The kinds of the argument `name`. If the schema does not say, it may be anything.
    pub(crate) fn of_argument(parameters: Option<&Value>, name: &str) -> Self {
        let work = WorkLimit::new(MAX_STEPS, &|| false);
        let known =
            parameters.and_then(|root| Self::read(&Document::new(root, Strictness::Advisory, &work), root, name).ok());
        let known = known.filter(|kinds| kinds.types != Types::NONE || !kinds.listed.is_empty());
        let is_plain_string = parameters.is_some_and(|root| root["properties"][name]["type"] == "string");
        known.unwrap_or(Self { types: if is_plain_string { Types::STRING } else { Types::ALL }, listed: Vec::new() })
    }

    fn read<'a>(document: &'a Document<'a>, root: &'a Value, name: &str) -> Result<Self, String> {
        let mut kinds = Self { types: Types::NONE, listed: Vec::new() };
        for object in document.alternatives(&[root])? {
            let schemas = PropertySchemas::read(document, &object.parts)?.for_name(name)?;
            // If the schema has several alternative sets of arguments, assume that the call uses one that declares this
            // argument.
            if schemas.is_empty() {
                continue;
            }
            for value in document.alternatives(&schemas)? {
                let types = document.types(&value.parts)?;
                match document.listed_values(&value.parts)? {
                    Some(values) => kinds.listed.extend(values.into_iter().cloned()),
                    None => kinds.types = kinds.types | types,
                }
            }
        }
        Ok(kinds)
    }

    /// Whether the argument is a string, whatever its text is.
    pub(crate) fn is_only_text(&self) -> bool {
        self.types | Types::STRING == Types::STRING && self.listed.iter().all(Value::is_string)
    }

    pub(crate) fn may_be_array_or_object(&self) -> bool {
        self.types.intersects(Types::ARRAY | Types::OBJECT)
            || self.listed.iter().any(|value| value.is_array() || value.is_object())
    }

    /// Converts the argument to JSON: the value that `text` parses as if the schema allows it, and otherwise a string.
    pub(crate) fn to_json(&self, text: &str) -> String {
        let as_string = Value::from(text);
        let spelled = match text.trim() {
            // Templates render past calls with Python's spellings, and the model imitates them.
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        let may_be_text = self.types.intersects(Types::STRING) || self.listed.iter().any(Value::is_string);
        let is_json = match serde_json::from_str::<Value>(spelled) {
            _ if self.listed.contains(&as_string) => false,
            Ok(_) if !may_be_text => true,
            // Strings are written bare, so quotes are part of the text.
            Ok(Value::String(_)) | Err(_) => false,
            Ok(value) => self.types.intersects(Types::of(&value)) || self.listed.contains(&value),
        };
        if is_json { spelled.into() } else { as_string.to_string() }
    }
}
