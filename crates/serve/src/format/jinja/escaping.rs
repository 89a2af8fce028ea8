//! Escapes the markers in every string that a template is given.

use std::borrow::Cow;

use hilt_protocol::ApiError;
use serde_json::Value;

use crate::text::{ESCAPE, Markers, TextLimits};

/// How many times the limit on a prompt's bytes the escapes may add. Real text needs a small part of that.
const MAX_GROWTH: usize = 4;

pub(super) type Escape = for<'a> fn(&Markers, &'a str) -> Cow<'a, str>;

/// A template need not write a string, so the limit on its output does not bound this work. This has its own.
pub(super) struct Escaper<'a> {
    markers: &'a Markers,
    escape: Escape,
    limits: &'a TextLimits<'a>,
    escapes_left: usize,
}

impl<'a> Escaper<'a> {
    pub(super) fn new(markers: &'a Markers, escape: Escape, limits: &'a TextLimits<'a>) -> Self {
        let escapes_left = limits.max_bytes.saturating_mul(MAX_GROWTH) / ESCAPE.len();
        Self { markers, escape, limits, escapes_left }
    }

    pub(super) fn escape_value(&mut self, value: &mut Value) -> Result<(), ApiError> {
        match value {
            Value::String(text) => self.escape_text(text)?,
            Value::Array(items) => items.iter_mut().try_for_each(|item| self.escape_value(item))?,
            Value::Object(entries) => {
                for (mut key, mut item) in std::mem::take(entries) {
                    self.escape_text(&mut key)?;
                    self.escape_value(&mut item)?;
                    entries.insert(key, item);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn escape_text(&mut self, text: &mut String) -> Result<(), ApiError> {
        self.limits.check_cancelled()?;
        let escapes = self.markers.count_openers(text);
        self.escapes_left = self.escapes_left.checked_sub(escapes).ok_or_else(|| self.limits.too_many_bytes())?;
        if let Cow::Owned(escaped) = (self.escape)(self.markers, text) {
            *text = escaped;
        }
        Ok(())
    }
}
