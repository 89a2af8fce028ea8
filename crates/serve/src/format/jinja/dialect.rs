//! A chat template's quirks: which inputs it accepts, and how it renders tools.

use super::call_ids::CallIndex;
use crate::format::markup::CallSyntax;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Dialect {
    pub(super) has_system_role: bool,
    /// Whether the template drops a message's text unless it is a list of parts, as SmolVLM's first template does.
    pub(super) wants_parts: bool,
    /// Whether the template rejects or drops system turns when there are several.
    pub(super) wants_one_system_turn: bool,
    pub(super) has_developer_role: bool,
    /// Whether the template ignores `tools` and reads bare functions from `xml_tools`, as SmolLM3's first template
    /// does.
    pub(super) wants_xml_tools: bool,
    /// Whether the template ignores `tools` and reads them as a string from the system message, as Phi-4-mini's does.
    pub(super) wants_system_tools: bool,
    /// Whether the template describes the tools in the prompt.
    pub(super) describes_tools: bool,
    /// Whether the template renders at least the tools' names.
    pub(super) names_tools: bool,
    /// Whether the template renders past tool calls at all.
    pub(super) writes_calls: bool,
    /// The syntax of the calls that the template renders, if Hilt can parse it. If the template renders no calls, this
    /// is the model's own syntax, if known.
    pub(super) syntax: Option<&'static CallSyntax>,
    /// Set if Hilt writes past calls into the assistant's text, in this syntax.
    pub(super) calls_in_text: Option<&'static CallSyntax>,
    /// Set if Hilt describes the tools in the system message, and asks for calls of this syntax.
    pub(super) tools_in_text: Option<&'static CallSyntax>,
    /// Whether the template expects a call's arguments as a string rather than an object.
    pub(super) wants_text_arguments: bool,
    /// Whether the template requires call ids of nine letters and digits, as Mistral's do.
    pub(super) wants_short_ids: bool,
    /// Set if the template requires call ids of the form `functions.NAME:INDEX`, as Kimi's do.
    pub(super) call_index: Option<CallIndex>,
    /// Whether the template rejects or drops a second call in the same turn.
    pub(super) wants_single_calls: bool,
    /// Whether the template rejects a user turn directly after a tool result.
    pub(super) wants_reply_to_results: bool,
    /// Whether the template rejects an assistant turn that has neither text nor calls.
    pub(super) wants_text_in_replies: bool,
    /// Whether the template reads reasoning only from a `thinking` chunk in the content, as Ministral 3 Reasoning's
    /// does.
    pub(super) wants_thinking_chunks: bool,
    /// Whether the template renders the answer directly after `</think>`, with no line break.
    pub(super) has_unspaced_reasoning: bool,
}
