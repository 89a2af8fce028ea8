//! Escapes the markers in every string that a template is given.

use std::borrow::Cow;

use hilt_protocol::ApiError;
use serde_json::{Map, Value};

use crate::text::{ESCAPE, Markers, TextLimits};

/// Escapes may add at most this multiple of the prompt's byte limit. Real text needs far less.
const MAX_GROWTH: usize = 4;

pub(super) type Escape = for<'a> fn(&Markers, &'a str) -> Cow<'a, str>;

pub(super) struct Escaper<'a> {
    pub(super) markers: &'a Markers,
    pub(super) limits: &'a TextLimits<'a>,
}

impl Escaper<'_> {
    /// Returns whether any string contains a character that markers start with, and fails if there are too many to
    /// escape. The limit on the template's output does not bound this work, since a template need not render every
    /// string.
    pub(super) fn check_openers(&self, variables: &Map<String, Value>) -> Result<bool, ApiError> {
        let max_openers = self.limits.max_bytes.saturating_mul(MAX_GROWTH) / ESCAPE.len();
        let mut openers = 0;
        let mut unread: Vec<&Value> = variables.values().collect();
        while let Some(value) = unread.pop() {
            self.limits.check_cancelled()?;
            match value {
                Value::String(text) => openers += self.markers.count_openers(text),
                Value::Array(items) => unread.extend(items),
                Value::Object(entries) => {
                    openers += entries.keys().map(|key| self.markers.count_openers(key)).sum::<usize>();
                    unread.extend(entries.values());
                }
                _ => {}
            }
            if openers > max_openers {
                return Err(self.limits.too_many_bytes());
            }
        }
        Ok(openers > 0)
    }

    pub(super) fn escape_value(&self, value: &mut Value, escape: Escape) -> Result<(), ApiError> {
        match value {
            Value::String(text) => self.escape_text(text, escape)?,
            Value::Array(items) => {
                for item in items {
                    self.escape_value(item, escape)?;
                }
            }
            Value::Object(entries) => {
                for (mut key, mut item) in std::mem::take(entries) {
                    self.escape_text(&mut key, escape)?;
                    self.escape_value(&mut item, escape)?;
                    entries.insert(key, item);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn escape_text(&self, text: &mut String, escape: Escape) -> Result<(), ApiError> {
        self.limits.check_cancelled()?;
        if let Cow::Owned(escaped) = escape(self.markers, text) {
            *text = escaped;
        }
        Ok(())
    }
}
