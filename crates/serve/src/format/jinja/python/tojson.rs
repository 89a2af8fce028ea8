//! The `tojson` filter of `transformers`, which is Python's `json.dumps`. The built-in one escapes HTML.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, State};
use serde_json::Value;

use super::printing::float_repr;
use crate::text::ESCAPE;

/// The bytes of output per unit of fuel, as MiniJinja charges for its own JSON filter.
const BYTES_PER_STEP: u64 = 4;

pub(super) fn tojson(
    state: &State,
    value: &minijinja::Value,
    ensure_ascii: Option<bool>,
    indent: Option<minijinja::Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let indent = indent.or(options.get("indent")?).map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(64)),
    });
    let steps_left = state.fuel_levels().map_or(u64::MAX, |(_, left)| left);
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
        max_bytes: steps_left.saturating_mul(BYTES_PER_STEP),
    };
    options.assert_all_used()?;
    let value =
        serde_json::to_value(value).map_err(|error| Error::new(ErrorKind::BadSerialization, error.to_string()))?;
    let mut json = String::new();
    style.write(&value, 0, &mut json);
    state.consume_fuel((json.len() as u64).div_ceil(BYTES_PER_STEP))?;
    Ok(json)
}

/// `json.dumps` with `ensure_ascii=False`.
pub(crate) fn dumps(value: &Value) -> String {
    let separators = [", ".into(), ": ".into()];
    let style = Style { indent: None, separators, sort_keys: false, ensure_ascii: false, max_bytes: u64::MAX };
    let mut json = String::new();
    style.write(value, 0, &mut json);
    json
}

struct Style {
    indent: Option<String>,
    /// The separator between items, and the one after a key.
    separators: [String; 2],
    sort_keys: bool,
    ensure_ascii: bool,
    /// Writing stops past this, since indentation can make a deep value hundreds of times its size.
    max_bytes: u64,
}

impl Style {
    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        let (brackets, mut items): (_, Vec<_>) = match value {
            Value::Array(items) => (['[', ']'], items.iter().map(|item| (None, item)).collect()),
            Value::Object(entries) => (['{', '}'], entries.iter().map(|(key, item)| (Some(key), item)).collect()),
            Value::String(text) => return self.write_string(text, out),
            Value::Number(number) if number.is_f64() => {
                return out.push_str(&float_repr(number.as_f64().unwrap_or_default()));
            }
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
            if out.len() as u64 > self.max_bytes {
                return;
            }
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
            // Keep the escape characters intact, so that an escaped control token stays escaped.
            if !self.ensure_ascii || character < '\x7f' || ESCAPE.contains(character) {
                out.push(character);
            } else {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    _ = write!(out, "\\u{unit:04x}");
                }
            }
        }
    }
}
