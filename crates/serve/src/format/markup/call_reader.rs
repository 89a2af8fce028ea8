//! What the readers of all call syntaxes have in common.

use hilt_protocol::reply::Part;
use serde_json::Value;

use super::Ending;
use super::scanner::Scanner;

/// Reads the inside of one call.
pub(super) trait CallReader: Send {
    /// Consumes the available input. Returns `None` until the call ends, and then any text that turned out not to be a
    /// call.
    fn read(&mut self, input: &mut Scanner, parts: &mut Vec<Part>) -> Option<String>;

    /// Called when the reply ends mid-call. Appends the rest of the call, and returns any text that was probably not a
    /// call.
    fn end(&mut self, ending: Ending, input: &mut Scanner, parts: &mut Vec<Part>) -> String;
}

/// Appends more of the JSON of a call's arguments.
pub(super) fn write_arguments(json: &str, parts: &mut Vec<Part>) {
    Part::Arguments(json.into()).append_to(parts);
}

/// Appends a piece of a string argument, JSON-escaped and without quotes.
pub(super) fn write_string_piece(text: &str, parts: &mut Vec<Part>) {
    let quoted = Value::from(text).to_string();
    write_arguments(&quoted[1..quoted.len() - 1], parts);
}
