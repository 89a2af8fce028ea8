//! Builds whole turns from the separate items and blocks that the Responses and Messages APIs have.

use std::collections::HashMap;

use crate::ApiError;
use crate::content::MixedContent;
use crate::conversation::{Message, Role, ToolCall};

/// A list of turns. Consecutive messages with the same role are merged, since many templates require roles to
/// alternate.
#[derive(Default)]
pub(crate) struct Turns {
    pub(crate) messages: Vec<Message>,
    /// The function of each call so far, or `None` if the call was skipped.
    functions: HashMap<String, Option<String>>,
    /// Whether the next text goes on from the last, and so starts no paragraph.
    continues: bool,
}

impl Turns {
    pub(crate) fn add_text(&mut self, role: Role, text: &str) {
        self.add_content(role, text.to_owned().into());
    }

    pub(crate) fn add_content(&mut self, role: Role, content: MixedContent) {
        let separator = self.take_separator();
        let turn = self.turn(role);
        if !turn.content.is_empty() && !content.text.is_empty() {
            turn.content += separator;
        }
        turn.push_content_of(Message::with_images(role, content));
    }

    pub(crate) fn add_reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            let separator = self.take_separator();
            append(self.turn(Role::Assistant).reasoning.get_or_insert_default(), separator, text);
        }
    }

    pub(crate) fn continue_last(&mut self) {
        self.continues = true;
    }

    fn take_separator(&mut self) -> &'static str {
        if std::mem::take(&mut self.continues) { "" } else { "\n\n" }
    }

    pub(crate) fn add_call(&mut self, call: ToolCall) {
        self.functions.insert(call.id.clone(), Some(call.name_for_results()));
        self.turn(Role::Assistant).tool_calls.push(call);
    }

    /// Leaves out a hosted tool's call, and so its result too.
    pub(crate) fn skip_call(&mut self, id: &str) {
        self.functions.entry(id.into()).or_default();
    }

    /// Adds a tool result. `param` is the path of its id in the request.
    pub(crate) fn add_result(&mut self, id: String, content: MixedContent, param: &str) -> Result<(), ApiError> {
        let name = self.functions.get(&id).cloned();
        let name = name.ok_or_else(|| ApiError::invalid(param, format!("no earlier tool call has the id `{id}`")))?;
        if name.is_some() {
            self.messages.push(Message { name, tool_call_id: Some(id), ..Message::with_images(Role::Tool, content) });
        }
        Ok(())
    }

    fn turn(&mut self, role: Role) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != role) {
            self.messages.push(Message::new(role, ""));
        }
        self.messages.last_mut().expect("there is one now")
    }
}

fn append(text: &mut String, separator: &str, more: &str) {
    *text += if text.is_empty() || more.is_empty() { "" } else { separator };
    *text += more;
}
