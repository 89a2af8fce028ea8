//! What a template can be given, and what it writes about tools.

use super::call_ids::CallIndex;
use crate::format::markup::CallSyntax;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Dialect {
    pub(super) has_system_role: bool,
    /// Whether it drops a message's text unless that is in a list of parts, as SmolVLM's first template does.
    pub(super) wants_parts: bool,
    /// Whether it refuses or drops system turns when there are several.
    pub(super) wants_one_system_turn: bool,
    pub(super) has_developer_role: bool,
    /// Whether it ignores `tools`, and reads bare functions from `xml_tools`, as SmolLM3's first template does.
    pub(super) wants_xml_tools: bool,
    /// Whether it ignores `tools`, and reads them as a string from the system message, as Phi-4-mini's does.
    pub(super) wants_system_tools: bool,
    /// Whether it tells the model of the tools.
    pub(super) describes_tools: bool,
    /// Whether it gives at least their names.
    pub(super) names_tools: bool,
    /// Whether it writes past calls at all.
    pub(super) writes_calls: bool,
    /// How it writes them, if in a way that Hilt can read. If it writes none, how the model does, if that is known.
    pub(super) syntax: Option<&'static CallSyntax>,
    /// Set if Hilt writes past calls into the assistant's text, in this syntax.
    pub(super) calls_in_text: Option<&'static CallSyntax>,
    /// Set if Hilt describes the tools in the system message, and asks for calls of this syntax.
    pub(super) tools_in_text: Option<&'static CallSyntax>,
    /// Whether it wants arguments as a string, and not as an object.
    pub(super) wants_text_arguments: bool,
    /// Whether it wants call ids of nine letters and digits, as Mistral's do.
    pub(super) wants_short_ids: bool,
    /// Set if it wants call ids of the form `functions.NAME:INDEX`, as Kimi's do.
    pub(super) call_index: Option<CallIndex>,
    /// Whether it refuses or drops a turn's second call.
    pub(super) wants_single_calls: bool,
    /// Whether it refuses a user's turn straight after a tool's result.
    pub(super) wants_reply_to_results: bool,
    /// Whether it refuses a turn of the assistant's that has neither text nor calls.
    pub(super) wants_text_in_replies: bool,
    /// Whether it reads reasoning only from a `thinking` chunk in the content, as Ministral 3 Reasoning's does.
    pub(super) wants_thinking_chunks: bool,
    /// Whether it writes an answer straight after `</think>`, with no line break.
    pub(super) has_unspaced_reasoning: bool,
}
