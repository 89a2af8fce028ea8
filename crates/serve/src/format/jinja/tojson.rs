//! The `tojson` filter of `transformers`, which is Python's `json.dumps`. The built-in one escapes HTML.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::{Number, Value};

use crate::text::ESCAPE;

pub(super) fn tojson(value: &minijinja::Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| " ".repeat(width.min(64)));
    let separators = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => {
            given.try_into().map_err(|_| Error::new(ErrorKind::InvalidOperation, "separators must be a pair"))?
        }
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let style = Style {
        indent,
        separators,
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false),
    };
    options.assert_all_used()?;
    let value =
        serde_json::to_value(value).map_err(|error| Error::new(ErrorKind::BadSerialization, error.to_string()))?;
    let mut json = String::new();
    style.write(&value, 0, &mut json);
    Ok(json)
}

/// `json.dumps` with `ensure_ascii=False`.
pub(super) fn dumps(value: &Value) -> String {
    let mut json = String::new();
    Style { indent: None, separators: [", ".into(), ": ".into()], sort_keys: false, ensure_ascii: false }
        .write(value, 0, &mut json);
    json
}

struct Style {
    indent: Option<String>,
    /// Between items, and after a key.
    separators: [String; 2],
    sort_keys: bool,
    ensure_ascii: bool,
}

impl Style {
    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        let (brackets, mut items): (_, Vec<_>) = match value {
            Value::Array(items) => (['[', ']'], items.iter().map(|item| (None, item)).collect()),
            Value::Object(entries) => (['{', '}'], entries.iter().map(|(key, item)| (Some(key), item)).collect()),
            Value::String(text) => return self.write_string(text, out),
            Value::Number(number) => return out.push_str(&python_number(number)),
            other => return out.push_str(&other.to_string()),
        };
        if self.sort_keys {
            items.sort_by_key(|item| item.0);
        }
        let new_line = |depth, out: &mut String| {
            out.extend(self.indent.iter().map(|indent| format!("\n{}", indent.repeat(depth))))
        };
        out.push(brackets[0]);
        for (index, (key, item)) in items.iter().enumerate() {
            out.push_str(if index > 0 { &self.separators[0] } else { "" });
            new_line(depth + 1, out);
            if let Some(key) = key {
                self.write_string(key, out);
                out.push_str(&self.separators[1]);
            }
            self.write(item, depth + 1, out);
        }
        if !items.is_empty() {
            new_line(depth, out);
        }
        out.push(brackets[1]);
    }

    fn write_string(&self, text: &str, out: &mut String) {
        for character in Value::from(text).to_string().chars() {
            // An escaped control token must stay marked.
            if !self.ensure_ascii || character < '\x7f' || ESCAPE.contains(character) {
                out.push(character);
            } else {
                character.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(out, "\\u{unit:04x}"));
            }
        }
    }
}

/// Python writes an exponent outside 1e-4 to 1e16, as Rust's `Debug` does, but signs it and pads it.
fn python_number(number: &Number) -> String {
    let Some(float) = number.as_f64().filter(|_| number.is_f64()) else { return number.to_string() };
    let text = format!("{float:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
