//! The syntaxes in which models write a call's arguments, shared by the grammar and the reply parser.

use serde::Serialize;

/// How a call's arguments are written.
#[derive(Clone, Copy, Serialize)]
pub(crate) enum ArgumentSyntax {
    /// As a JSON object.
    Json,
    /// Each between tags. A string is written bare, and any other value as JSON.
    Tags(&'static ArgumentTags),
    /// As a JSON object whose keys are bare. A string stands between two of this marker, and has no escapes.
    BareKeys { quote: &'static str },
    /// As Python's keyword arguments, with the parentheses around them.
    Python,
}

/// An argument is written as `{open}{quote}name{quote}{name_end}`, any `value_open`, its value, and `close`.
#[derive(Serialize)]
pub(crate) struct ArgumentTags {
    pub(crate) open: &'static str,
    /// What stands on both sides of a name. It may be empty.
    pub(crate) quote: &'static str,
    pub(crate) name_end: &'static str,
    pub(crate) value_open: Option<&'static str>,
    pub(crate) close: &'static str,
    /// What follows each `close`, and comes before each `value_open`. It is a line break, or empty.
    pub(crate) gap: &'static str,
    /// A line break and `close`, if a value stands on lines of its own. The line breaks are not part of it.
    pub(crate) close_on_new_line: Option<&'static str>,
    /// What follows the last argument, if anything but the call's own closing marker does.
    pub(crate) end: Option<&'static str>,
    /// The reply parser treats `close` as the end of the value if one of these follows it, after any whitespace.
    pub(crate) after_close: &'static [&'static str],
    /// The text that appears when a model starts the next value without closing the previous one. It ends in `open`.
    pub(crate) abrupt_open: &'static str,
    /// The text that appears when a model ends the call without closing its last value.
    pub(crate) abrupt_end: Option<&'static str>,
}

impl ArgumentSyntax {
    /// The markers that a tokenizer may have as control tokens.
    pub(crate) fn markers(self) -> Vec<&'static str> {
        match self {
            Self::Json | Self::Python => Vec::new(),
            Self::Tags(tags) => {
                [tags.open, tags.name_end, tags.close].into_iter().chain(tags.value_open).chain(tags.end).collect()
            }
            Self::BareKeys { quote } => vec![quote],
        }
    }
}
