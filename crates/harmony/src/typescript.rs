//! A JSON schema, as the TypeScript-like type that gpt-oss was trained to read.
//!
//! The spelling, oddities included, is that of OpenAI's renderer. That one writes `any` for `anyOf` and `$ref`,
//! which Pydantic uses for every optional field and nested model; here they are spelled out.

use serde_json::Value;

/// References can expand exponentially, so none is followed once the text is this long.
const MAX_EXPANDED_BYTES: usize = 1 << 20;
/// No reference is followed when it is nested inside this many others.
const MAX_REFERENCE_DEPTH: usize = 8;
/// No reference is followed once this many values have been expanded. A large definition may print as one word and
/// still be slow to traverse.
const MAX_EXPANDED_VALUES: usize = 1 << 22;

/// What the schemas of one prompt may take together.
pub(crate) struct Budget {
    /// Writing is abandoned once the text is longer than this.
    max_bytes: usize,
    expanded_values: usize,
}

impl Budget {
    pub(crate) fn new(max_bytes: usize) -> Self {
        Self { max_bytes, expanded_values: 0 }
    }
}

pub(crate) fn write(schema: &Value, budget: &mut Budget, out: &mut String) {
    Writer { root: schema, following: Vec::new(), budget, out }.r#type(schema, "");
}

struct Writer<'a> {
    root: &'a Value,
    /// The references being spelled out. One that comes up again is recursive.
    following: Vec<&'a str>,
    budget: &'a mut Budget,
    out: &'a mut String,
}

impl<'a> Writer<'a> {
    fn is_full(&self) -> bool {
        self.out.len() > self.budget.max_bytes
    }

    fn r#type(&mut self, schema: &'a Value, indent: &str) {
        if let Some(variants) = schema["oneOf"].as_array() {
            for variant in variants {
                self.variant(variant, indent, variant["description"].as_str(), true);
            }
            return;
        }
        let names = strings(&schema["type"]).map(|name| if name == "integer" { "number" } else { name });
        let names: Vec<_> = names.collect();
        match schema["type"].as_str() {
            None if !names.is_empty() => *self.out += &names.join(" | "),
            None => self.untyped(schema, indent),
            Some("object") => self.object(schema, indent),
            Some("string") => {
                let literals: Vec<_> = strings(&schema["enum"]).map(|text| format!("\"{text}\"")).collect();
                *self.out += &if literals.is_empty() { "string".into() } else { literals.join(" | ") };
            }
            Some("number" | "integer") => *self.out += "number",
            Some("boolean") => *self.out += "boolean",
            Some("array") if schema.get("items").is_none() => *self.out += "Array<any>",
            Some("array") => {
                let is_union = schema["items"]["anyOf"].is_array();
                *self.out += if is_union { "(" } else { "" };
                self.r#type(&schema["items"], indent);
                *self.out += if is_union { ")[]" } else { "[]" };
            }
            Some(_) => *self.out += "any",
        }
    }

    fn untyped(&mut self, schema: &'a Value, indent: &str) {
        let has_room = self.following.len() < MAX_REFERENCE_DEPTH
            && self.out.len() < MAX_EXPANDED_BYTES
            && self.budget.expanded_values < MAX_EXPANDED_VALUES;
        if let Some(reference) =
            schema["$ref"].as_str().filter(|reference| has_room && !self.following.contains(reference))
            && let Some(target) = reference.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer))
        {
            self.budget.expanded_values += size(target);
            self.following.push(reference);
            self.r#type(target, indent);
            self.following.pop();
        } else if let Some(variants) = schema["anyOf"].as_array().filter(|variants| !variants.is_empty()) {
            for (index, variant) in variants.iter().enumerate() {
                *self.out += if index > 0 { " | " } else { "" };
                if variant["type"] == "null" { *self.out += "null" } else { self.r#type(variant, indent) }
            }
        } else {
            *self.out += "any";
        }
    }

    fn object(&mut self, schema: &'a Value, indent: &str) {
        self.comment(indent, schema["description"].as_str());
        *self.out += "{\n";
        let required: std::collections::HashSet<_> = strings(&schema["required"]).collect();
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            self.property(
                &format!("{name}{}", if required.contains(name.as_str()) { "" } else { "?" }),
                property,
                indent,
            );
        }
        *self.out += &format!("{indent}}}");
    }

    fn property(&mut self, label: &str, schema: &'a Value, indent: &str) {
        if self.is_full() {
            return;
        }
        let description = schema["description"].as_str();
        let variants = schema["oneOf"].as_array();
        if let Some(title) = schema["title"].as_str() {
            *self.out += &format!("{indent}// {title}\n{indent}//\n");
        }
        self.comment(indent, description.filter(|_| variants.is_none()));
        if schema["examples"].as_array().is_some_and(|examples| !examples.is_empty()) {
            self.comment(indent, Some("Examples:"));
            for example in strings(&schema["examples"]) {
                self.comment(indent, Some(&format!("- \"{example}\"")));
            }
        }
        let Some(variants) = variants else {
            *self.out += &format!("{indent}{label}: ");
            self.nullable(schema, &format!("{indent}    "));
            *self.out += &default(schema, false).map_or(",\n".into(), |default| format!(", // {default}\n"));
            return;
        };

        let above = description.filter(|&text| variants.first().is_none_or(|first| first["description"] != text));
        self.comment(indent, above);
        self.comment(indent, default(schema, false).as_deref());
        *self.out += &format!("{indent}{label}:");
        for (index, variant) in variants.iter().enumerate() {
            let own = variant["description"].as_str();
            self.variant(
                variant,
                indent,
                own.filter(|_| own != description && !(index == 0 && above.is_some())),
                false,
            );
        }
        *self.out += &format!("\n{indent},\n");
    }

    fn variant(&mut self, schema: &'a Value, indent: &str, description: Option<&str>, quotes_enums: bool) {
        if self.is_full() {
            return;
        }
        *self.out += &format!("\n{indent} | ");
        self.nullable(schema, &format!("{indent}   "));
        let notes: Vec<String> =
            description.map(str::to_owned).into_iter().chain(default(schema, quotes_enums)).collect();
        if !notes.is_empty() {
            *self.out += &format!(" // {}", notes.join(" "));
        }
    }

    fn nullable(&mut self, schema: &'a Value, indent: &str) {
        let start = self.out.len();
        self.r#type(schema, indent);
        if schema["nullable"] == true && !self.out[start..].contains("null") {
            *self.out += " | null";
        }
    }

    fn comment(&mut self, indent: &str, text: Option<&str>) {
        let text = text.filter(|_| !self.is_full());
        self.out.extend(text.map(|text| format!("{indent}// {text}\n")));
    }
}

/// How many values a schema has. A long string counts as several.
fn size(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(size).sum(),
        Value::Object(entries) => entries.values().map(size).sum(),
        Value::String(text) => text.len() / 16,
        _ => 0,
    }
}

fn default(schema: &Value, quotes_enums: bool) -> Option<String> {
    let is_enum = schema["enum"].as_array().is_some_and(|values| !values.is_empty());
    Some(match schema.get("default")? {
        Value::String(text) if !is_enum => format!("default: \"{text}\""),
        Value::String(text) if !quotes_enums => format!("default: {text}"),
        other => format!("default: {other}"),
    })
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}
