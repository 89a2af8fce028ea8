//! Decides which syntax a model's tool calls have, and how much of the writing about tools its template does.

use super::TemplateRole;
use super::dialect::Dialect;
use crate::config::ToolParser;
use crate::format::markup::CallSyntax;

/// What the template writes about tools. Hilt writes the rest into plain turns, in the Hermes syntax.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ToolSupport {
    /// The template writes the tools' descriptions, past calls and their results.
    Native,
    /// The template describes the tools, but would drop past calls, or write them in a way that Hilt cannot parse.
    DescriptionsOnly,
    /// The template writes nothing about tools, or asks for calls that Hilt cannot parse.
    Emulated,
}

/// The syntax is `None` if calls are not to be parsed.
pub(super) fn choose(
    parser: ToolParser,
    dialect: Dialect,
    role: TemplateRole,
) -> Result<(Option<CallSyntax>, ToolSupport), String> {
    let asked = match parser {
        ToolParser::None => return Ok((None, ToolSupport::Native)),
        ToolParser::Auto => None,
        ToolParser::Hermes => Some(CallSyntax::Hermes),
        ToolParser::Qwen3Coder => Some(CallSyntax::Qwen3Coder),
        ToolParser::Llama3 => Some(CallSyntax::Llama3),
        ToolParser::Mistral if dialect.syntax == Some(CallSyntax::MistralArgs) => dialect.syntax,
        ToolParser::Mistral => Some(CallSyntax::MistralList),
    };
    let hermes = Some(CallSyntax::Hermes);
    let syntax = asked.or(dialect.syntax);
    let is_for_tools = role == TemplateRole::ToolUse && dialect.names_tools;
    let describes_tools = dialect.describes_tools || is_for_tools;
    let drops_hermes_calls = syntax == hermes && !dialect.writes_calls;
    if (describes_tools && drops_hermes_calls) || (is_for_tools && syntax.is_none()) {
        return Ok((hermes, ToolSupport::DescriptionsOnly));
    }
    if describes_tools && syntax.is_some() {
        return Ok((syntax, ToolSupport::Native));
    }
    // Beside a `tool_use` template, the parser that was asked for is meant for that one.
    if asked.is_none() || asked == hermes || role == TemplateRole::Default {
        return Ok((hermes, ToolSupport::Emulated));
    }
    Err("this template tells the model of no tools, so --tool-parser needs a --chat-template that does".into())
}
