//! Python's `str` and `repr`.

use std::borrow::Cow;
use std::fmt::Write;

use minijinja::Value;
use minijinja::value::ValueKind;

use crate::text::ESCAPE;

/// The `string` filter.
pub(super) fn string(value: &Value) -> Value {
    if value.kind() == ValueKind::String { value.clone() } else { to_str(value).into_owned().into() }
}

pub(super) fn to_str(value: &Value) -> Cow<'_, str> {
    if let Some(text) = value.as_str() {
        return text.into();
    }
    repr(value).into()
}

pub(super) fn repr(value: &Value) -> String {
    let mut text = String::new();
    write_repr(value, &mut text);
    text
}

fn write_repr(value: &Value, out: &mut String) {
    match value.kind() {
        ValueKind::String => write_quoted(value.as_str().unwrap_or_default(), out),
        ValueKind::Number if !value.is_integer() => *out += &float_repr(value.clone().try_into().unwrap_or(f64::NAN)),
        ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => write_container(value, out),
        _ => *out += &value.to_string(),
    }
}

fn write_container(value: &Value, out: &mut String) {
    let (open, close) = match value.kind() {
        ValueKind::Map => ("{", "}"),
        _ if value.is_tuple() && value.len() == Some(1) => ("(", ",)"),
        _ if value.is_tuple() => ("(", ")"),
        _ => ("[", "]"),
    };
    *out += open;
    for (index, item) in value.try_iter().into_iter().flatten().enumerate() {
        if index > 0 {
            *out += ", ";
        }
        write_repr(&item, out);
        if value.kind() == ValueKind::Map {
            *out += ": ";
            write_repr(&value.get_item(&item).unwrap_or_default(), out);
        }
    }
    *out += close;
}

fn write_quoted(text: &str, out: &mut String) {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.push(quote);
    for character in text.chars() {
        let code = u32::from(character);
        _ = match character {
            '\\' | '\n' | '\r' | '\t' => write!(out, "{}", character.escape_default()),
            _ if character == quote => write!(out, "\\{quote}"),
            // Keep the escape characters intact, so that an escaped marker stays escaped.
            _ if is_printable(character) || ESCAPE.contains(character) => out.write_char(character),
            ..='\u{ff}' => write!(out, "\\x{code:02x}"),
            '\u{100}'..='\u{ffff}' => write!(out, "\\u{code:04x}"),
            _ => write!(out, "\\U{code:08x}"),
        };
    }
    out.push(quote);
}

pub(super) fn is_printable(character: char) -> bool {
    if character.is_ascii() {
        return !character.is_ascii_control();
    }
    // Rust leaves the same characters unescaped as Python, as long as they do not start the string.
    format!(" {character}").escape_debug().count() == 2
}

/// Python writes an exponent outside 1e-4 to 1e16, as Rust's `Debug` does, but signs it and pads it.
pub(super) fn float_repr(float: f64) -> String {
    let text = format!("{float:?}").to_lowercase();
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
