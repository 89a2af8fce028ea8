//! `response_format`.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::ApiError;
use crate::conversation::ResponseFormat;

/// What the text of the reply must match. Each type but the first two has a companion field.
#[derive(Debug, Deserialize, ToSchema)]
pub struct FormatSpec {
    /// The kind of constraint.
    pub r#type: FormatType,
    /// For `json_schema`: `{"name", "description", "schema"}`, or a bare schema. It is always enforced.
    #[schema(value_type = Option<Object>)]
    pub json_schema: Option<Value>,
    /// For `json`: a schema.
    #[schema(value_type = Option<Object>)]
    pub schema: Option<Value>,
    /// For `regex`: a pattern for the whole text.
    pub regex: Option<String>,
    /// For `ebnf`: a grammar with a `root` rule, as llama.cpp and XGrammar take it.
    pub ebnf: Option<String>,
    /// For `lark`: a grammar with a `start` rule, as llguidance takes it.
    pub lark: Option<String>,
}

/// The kind of constraint.
#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum FormatType {
    Text,
    JsonObject,
    JsonSchema,
    Json,
    Regex,
    Ebnf,
    Lark,
}

impl FormatSpec {
    /// The constraint, of which plain text has none.
    pub fn lower(spec: Option<Self>) -> Result<Option<ResponseFormat>, ApiError> {
        let Some(spec) = spec else { return Ok(None) };
        let missing = |field: &str| ApiError::missing(&format!("response_format.{field}"));
        let bare = |schema| ResponseFormat::JsonSchema { name: None, description: None, schema };
        Ok(Some(match spec.r#type {
            FormatType::Text => return Ok(None),
            FormatType::JsonObject => ResponseFormat::JsonObject,
            FormatType::JsonSchema => {
                let mut given = spec.json_schema.ok_or_else(|| missing("json_schema"))?;
                let text = |key: &str| given.get(key).and_then(Value::as_str).map(str::to_owned);
                let (name, description) = (text("name"), text("description"));
                // A wrapper that lacks its schema would read as a bare one that allows anything.
                let is_wrapper = |key: &String| ["name", "description", "strict", "schema"].contains(&key.as_str());
                match given.get_mut("schema").map(Value::take) {
                    Some(schema) if !schema.is_null() => ResponseFormat::JsonSchema { name, description, schema },
                    _ if given.as_object().is_some_and(|keys| keys.keys().all(is_wrapper)) => {
                        return Err(missing("json_schema.schema"));
                    }
                    _ => bare(given),
                }
            }
            FormatType::Json => bare(spec.schema.ok_or_else(|| missing("schema"))?),
            FormatType::Regex => ResponseFormat::Regex(spec.regex.ok_or_else(|| missing("regex"))?),
            FormatType::Ebnf => ResponseFormat::Ebnf(spec.ebnf.ok_or_else(|| missing("ebnf"))?),
            FormatType::Lark => ResponseFormat::Lark(spec.lark.ok_or_else(|| missing("lark"))?),
        }))
    }
}
