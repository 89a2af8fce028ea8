//! `response_format`, and the other spellings of a constraint on the reply's text.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::structural_tag;
use crate::ApiError;
use crate::conversation::ResponseFormat;
use crate::json::{Body, read_at, replace_lone_surrogates};
use crate::validate::require;

/// What the text of the reply must match. Each type but the first two has a companion field.
#[derive(Debug, Deserialize, ToSchema)]
pub struct FormatSpec {
    /// The kind of constraint.
    pub r#type: FormatType,
    /// For `json_schema`: `{"name", "description", "schema", "strict"}`, or a bare schema.
    #[schema(value_type = Option<Object>)]
    pub json_schema: Option<Value>,
    /// For `json`: a schema. `json_object` and `json_schema` take one here too.
    #[schema(value_type = Option<Object>)]
    pub schema: Option<Value>,
    /// What the client calls `schema`.
    pub name: Option<String>,
    /// What `schema` is for.
    pub description: Option<String>,
    /// Whether a schema is refused if part of it cannot be enforced. By default that part is left out.
    pub strict: Option<bool>,
    /// For `regex`: a pattern for the whole text.
    pub regex: Option<String>,
    /// For `ebnf`: a grammar with a `root` rule, as llama.cpp and XGrammar take it.
    pub ebnf: Option<String>,
    /// For `lark`: a grammar with a `start` rule, as llguidance takes it.
    pub lark: Option<String>,
    /// For `structural_tag`: a format, as XGrammar takes it.
    #[schema(value_type = Option<Object>)]
    pub format: Option<Value>,
    /// For the older form of `structural_tag`: each has a `begin`, a `schema` and an `end`.
    #[schema(value_type = Option<Vec<Object>>)]
    pub structures: Option<Value>,
    /// With `structures`: the texts that start one.
    pub triggers: Option<Vec<String>>,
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
    StructuralTag,
}

/// A constraint on the reply's text, however the request spelled it.
#[derive(Clone, Debug, PartialEq)]
pub struct RequestedFormat {
    /// What the text must match.
    pub format: ResponseFormat,
    /// Whether a schema is refused if part of it cannot be enforced.
    pub is_strict: bool,
    /// The field that asked for it.
    pub param: &'static str,
}

/// OpenAI's wrapper around a schema.
#[derive(Deserialize)]
struct NamedSchema {
    name: Option<String>,
    description: Option<String>,
    schema: Option<Value>,
    strict: Option<bool>,
}

/// vLLM's `structured_outputs`.
#[derive(Default, Deserialize)]
struct StructuredOutputs {
    json: Option<Value>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    grammar: Option<String>,
    json_object: Option<bool>,
    disable_any_whitespace: Option<bool>,
    disable_additional_properties: Option<bool>,
    whitespace_pattern: Option<String>,
    structural_tag: Option<Value>,
}

/// Triton's `guided_decoding_guide_type`.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum GuideType {
    Json,
    JsonSchema,
    Regex,
    EbnfGrammar,
    StructuralTag,
}

impl FormatSpec {
    /// The requested constraint, or `None` for plain text. `param` is this field's path in the request.
    pub(crate) fn into_requested(self, param: &'static str) -> Result<Option<RequestedFormat>, ApiError> {
        let missing = |field: &str| ApiError::missing(&format!("{param}.{field}"));
        let mut is_strict = self.strict == Some(true);
        let format = match self.r#type {
            FormatType::Text => return Ok(None),
            FormatType::Regex => ResponseFormat::Regex(self.regex.ok_or_else(|| missing("regex"))?),
            FormatType::Ebnf => ResponseFormat::Ebnf(self.ebnf.ok_or_else(|| missing("ebnf"))?),
            FormatType::Lark => ResponseFormat::Lark(self.lark.ok_or_else(|| missing("lark"))?),
            FormatType::StructuralTag => {
                let tag = json!({"format": self.format, "structures": self.structures, "triggers": self.triggers});
                structural_tag::read(&tag, param)?
            }
            kind @ (FormatType::JsonObject | FormatType::JsonSchema | FormatType::Json) => {
                match (self.json_schema, self.schema, kind) {
                    (Some(given), _, _) => {
                        let (format, says_strict) = unwrap_schema(given, &format!("{param}.json_schema"))?;
                        is_strict |= says_strict;
                        format
                    }
                    (None, Some(schema), _) => {
                        ResponseFormat::JsonSchema { name: self.name, description: self.description, schema }
                    }
                    (None, None, FormatType::JsonObject) => ResponseFormat::JsonObject,
                    (None, None, FormatType::JsonSchema) if param == "response_format" => {
                        return Err(missing("json_schema"));
                    }
                    (None, None, _) => return Err(missing("schema")),
                }
            }
        };
        Ok(Some(RequestedFormat { format, is_strict, param }))
    }
}

impl RequestedFormat {
    /// Merges `response_format` and its vLLM, SGLang, llama.cpp and Triton equivalents into one constraint.
    pub(crate) fn read(response_format: Option<FormatSpec>, body: &Body<'_>) -> Result<Option<Self>, ApiError> {
        let structured: StructuredOutputs = body.field("structured_outputs")?.unwrap_or_default();
        structured.refuse_unsupported()?;
        let any_object = structured.json_object.filter(|&is_on| is_on).map(|_| ResponseFormat::JsonObject);

        let spellings = [
            response_format.map(|spec| spec.into_requested("response_format")).transpose()?.flatten(),
            Self::schema("json_schema", body.field("json_schema")?)?,
            Self::schema("guided_json", body.field("guided_json")?)?,
            Self::schema("structured_outputs.json", structured.json)?,
            Self::new("structured_outputs.json_object", any_object),
            Self::text("regex", body.field("regex")?, ResponseFormat::Regex),
            Self::text("guided_regex", body.field("guided_regex")?, ResponseFormat::Regex),
            Self::text("structured_outputs.regex", structured.regex, ResponseFormat::Regex),
            Self::new("guided_choice", body.field("guided_choice")?.and_then(one_of)),
            Self::new("structured_outputs.choice", structured.choice.and_then(one_of)),
            Self::text("ebnf", body.field("ebnf")?, ResponseFormat::Ebnf),
            Self::text("grammar", body.field("grammar")?, ebnf_or_lark),
            Self::text("guided_grammar", body.field("guided_grammar")?, ebnf_or_lark),
            Self::text("structured_outputs.grammar", structured.grammar, ebnf_or_lark),
            Self::structural_tag("structural_tag", body.field("structural_tag")?)?,
            Self::structural_tag("structured_outputs.structural_tag", structured.structural_tag)?,
            Self::triton_guide(body)?,
        ];
        spellings.into_iter().try_fold(None, Self::merge)
    }

    /// Two constraints are refused, unless they are equal or one only asks for JSON and the other gives its schema.
    pub(crate) fn merge(first: Option<Self>, second: Option<Self>) -> Result<Option<Self>, ApiError> {
        let (first, second) = match (first, second) {
            (Some(first), Some(second)) => (first, second),
            (first, second) => return Ok(first.or(second)),
        };
        match (&first.format, &second.format) {
            (ResponseFormat::JsonObject, ResponseFormat::JsonSchema { .. }) => Ok(Some(second)),
            (ResponseFormat::JsonSchema { .. }, ResponseFormat::JsonObject) => Ok(Some(first)),
            (one, other) if one == other => Ok(Some(if second.is_strict { second } else { first })),
            _ => Err(ApiError::invalid(second.param, format!("`{}` constrains the text too; send one", first.param))),
        }
    }

    fn new(param: &'static str, format: Option<ResponseFormat>) -> Option<Self> {
        format.map(|format| Self { format, is_strict: false, param })
    }

    /// Clients send an empty string to mean no constraint.
    fn text(param: &'static str, source: Option<String>, kind: fn(String) -> ResponseFormat) -> Option<Self> {
        Self::new(param, source.filter(|source| !source.is_empty()).map(kind))
    }

    /// The schema may be JSON inside a string.
    fn schema(param: &'static str, given: Option<Value>) -> Result<Option<Self>, ApiError> {
        let schema = match given {
            None => return Ok(None),
            Some(Value::String(text)) if text.is_empty() => return Ok(None),
            Some(Value::String(text)) => parse_string(&text, param, "a JSON schema")?,
            Some(schema) => schema,
        };
        if schema.get("schema").is_none() {
            return Ok(Self::new(param, Some(bare_schema(schema))));
        }
        let (format, is_strict) = unwrap_schema(schema, param)?;
        Ok(Some(Self { format, is_strict, param }))
    }

    /// The tag may be JSON inside a string.
    fn structural_tag(param: &'static str, given: Option<Value>) -> Result<Option<Self>, ApiError> {
        let tag = match given {
            None => return Ok(None),
            Some(Value::String(text)) if text.is_empty() => return Ok(None),
            Some(Value::Object(keys)) if keys.is_empty() => return Ok(None),
            Some(Value::String(text)) => parse_string(&text, param, "a structural tag")?,
            Some(tag) => tag,
        };
        Ok(Self::new(param, Some(structural_tag::read(&tag, param)?)))
    }

    fn triton_guide(body: &Body<'_>) -> Result<Option<Self>, ApiError> {
        const GUIDE: &str = "guided_decoding_guide";
        const TYPE: &str = "guided_decoding_guide_type";
        let guide = body.field::<String>(GUIDE)?.filter(|guide| !guide.is_empty());
        let kind = if body.asks_for_more_than(TYPE, &[]) { body.field(TYPE)? } else { None };
        match (kind, guide) {
            (None, None) => Ok(None),
            (None, Some(_)) => Err(ApiError::missing(TYPE)),
            (Some(GuideType::Json), None) => Ok(Self::new(TYPE, Some(ResponseFormat::JsonObject))),
            (Some(_), None) => Err(ApiError::missing(GUIDE)),
            (Some(GuideType::Json | GuideType::JsonSchema), guide) => Self::schema(GUIDE, guide.map(Value::String)),
            (Some(GuideType::Regex), guide) => Ok(Self::text(GUIDE, guide, ResponseFormat::Regex)),
            (Some(GuideType::EbnfGrammar), guide) => Ok(Self::text(GUIDE, guide, ResponseFormat::Ebnf)),
            (Some(GuideType::StructuralTag), guide) => Self::structural_tag(GUIDE, guide.map(Value::String)),
        }
    }
}

impl StructuredOutputs {
    fn refuse_unsupported(&self) -> Result<(), ApiError> {
        let whitespace = "the whitespace of JSON cannot be chosen";
        require("structured_outputs.disable_any_whitespace", self.disable_any_whitespace != Some(true), whitespace)?;
        require("structured_outputs.whitespace_pattern", self.whitespace_pattern.is_none(), whitespace)?;
        require(
            "structured_outputs.disable_additional_properties",
            self.disable_additional_properties != Some(true),
            "put `additionalProperties: false` in the schema",
        )
    }
}

fn bare_schema(schema: Value) -> ResponseFormat {
    ResponseFormat::JsonSchema { name: None, description: None, schema }
}

/// Parses JSON that was sent inside a string. The body's value limit counted it as one value, so it has its own size
/// limit.
fn parse_string(text: &str, param: &str, what: &str) -> Result<Value, ApiError> {
    const MAX_BYTES: usize = 4 << 20;
    require(param, text.len() <= MAX_BYTES, format_args!("as a string it must be at most {} MiB", MAX_BYTES >> 20))?;
    serde_json::from_str(&replace_lone_surrogates(text))
        .map_err(|cause| ApiError::invalid(param, format!("the string is not {what}: {cause}")))
}

/// Reads OpenAI's wrapper, or else a bare schema. Also gives whether the wrapper says `strict`.
fn unwrap_schema(given: Value, path: &str) -> Result<(ResponseFormat, bool), ApiError> {
    let given = match given {
        Value::String(text) => parse_string(&text, path, "a JSON schema")?,
        other => other,
    };
    // A wrapper that lacks its schema would read as a bare one that allows anything.
    let is_wrapper_key = |key: &String| ["name", "description", "strict", "schema"].contains(&key.as_str());
    let has_only_wrapper_keys = given.as_object().is_some_and(|object| object.keys().all(is_wrapper_key));
    if given["schema"].is_null() && !has_only_wrapper_keys {
        return Ok((bare_schema(given), false));
    }
    let NamedSchema { name, description, schema, strict } = read_at(path, &given)?;
    let schema = schema.ok_or_else(|| ApiError::missing(&format!("{path}.schema")))?;
    Ok((ResponseFormat::JsonSchema { name, description, schema }, strict == Some(true)))
}

/// vLLM and llama.cpp take both kinds of grammar in one field. Only EBNF starts a rule with a name and `::=`.
fn ebnf_or_lark(source: String) -> ResponseFormat {
    let is_name = |text: &str| text.trim().chars().all(|letter| letter.is_alphanumeric() || "_-".contains(letter));
    let is_ebnf = source.lines().any(|line| line.split_once("::=").is_some_and(|(name, _)| is_name(name)));
    if is_ebnf { ResponseFormat::Ebnf(source) } else { ResponseFormat::Lark(source) }
}

/// A regular expression that matches exactly these strings.
fn one_of(choices: Vec<String>) -> Option<ResponseFormat> {
    let mut pattern = String::new();
    for (index, choice) in choices.iter().enumerate() {
        if index > 0 {
            pattern.push('|');
        }
        for character in choice.chars() {
            if r"\.+*?()|[]{}^$#&-~".contains(character) {
                pattern.push('\\');
            }
            pattern.push(character);
        }
    }
    (!choices.is_empty()).then_some(ResponseFormat::Regex(pattern))
}
