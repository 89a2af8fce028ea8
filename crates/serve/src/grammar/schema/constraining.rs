//! Distinguishes schemas that constrain a value from those that only annotate it or combine other schemas.

use serde_json::Value;

/// The keywords that limit a value by themselves. All others are annotations, or only combine schemas.
#[rustfmt::skip]
const CONSTRAINING: [&str; 32] = [
    "type", "const", "enum",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
    "minLength", "maxLength", "pattern", "format",
    "items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems",
    "properties", "patternProperties", "additionalProperties", "propertyNames", "required", "minProperties",
    "maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties",
    "not", "if",
];
pub(super) const DYNAMIC_REFERENCES: [&str; 2] = ["$dynamicRef", "$recursiveRef"];

pub(super) fn constrains(schema: &Value) -> bool {
    let is_constraining = |key: &str| CONSTRAINING.contains(&key) || DYNAMIC_REFERENCES.contains(&key);
    schema.as_object().is_some_and(|keywords| keywords.keys().any(|key| is_constraining(key)))
}
