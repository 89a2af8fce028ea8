//! What the readers of all call syntaxes have in common.

use hilt_protocol::reply::Part;
use serde_json::Value;

use super::Ending;
use super::scanner::Scanner;

/// Reads the inside of one call.
pub(super) trait CallReader: Send {
    /// Reads what it can. Gives `None` until the call is over, and then any text that turned out to be no call.
    fn read(&mut self, input: &mut Scanner, parts: &mut Vec<Part>) -> Option<String>;

    /// The reply has ended first. Appends what is left of the call, and gives any text that may well have been no call.
    fn end(&mut self, ending: Ending, input: &mut Scanner, parts: &mut Vec<Part>) -> String;
}

/// Appends more of the JSON of a call's arguments.
pub(super) fn write_arguments(json: &str, parts: &mut Vec<Part>) {
    Part::Arguments(json.into()).append_to(parts);
}

/// Appends more of a string among them, escaped and without quotes.
pub(super) fn write_string_piece(text: &str, parts: &mut Vec<Part>) {
    let quoted = Value::from(text).to_string();
    write_arguments(&quoted[1..quoted.len() - 1], parts);
}
