//! Decides a model's tool call syntax, and how much tool rendering is left to its template.

use super::dialect::Dialect;
use super::{TemplateRole, past_calls, tool_guide};
use crate::config::ToolParser;
use crate::format::markup::CallSyntax;

/// What the template writes about tools. Hilt writes the rest into plain turns, in the Hermes syntax.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ToolSupport {
    /// Tools, past calls and their results are in the model's own syntax. Hilt adds any part that the template lacks.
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
) -> Result<(Option<&'static CallSyntax>, ToolSupport), String> {
    // A name may stand for several syntaxes. The template picks among them, and the first is the default.
    let named: &[&CallSyntax] = match parser {
        ToolParser::None => return Ok((None, ToolSupport::Native)),
        ToolParser::Auto => &[],
        ToolParser::Hermes => &[&CallSyntax::HERMES],
        ToolParser::Qwen3Coder => &[&CallSyntax::QWEN3_CODER],
        ToolParser::Llama3 => &[&CallSyntax::LLAMA3],
        ToolParser::Mistral => &[&CallSyntax::MISTRAL_LIST, &CallSyntax::MISTRAL_ARGS],
        ToolParser::Gemma4 => &[&CallSyntax::GEMMA4],
        ToolParser::Glm45 => &[&CallSyntax::GLM45, &CallSyntax::GLM47],
        ToolParser::Glm47 => &[&CallSyntax::GLM47, &CallSyntax::GLM45],
        ToolParser::MinimaxM2 => &[&CallSyntax::MINIMAX_M2],
        ToolParser::Phi4MiniJson => &[&CallSyntax::PHI4_MINI],
        ToolParser::DeepseekV3 => &[&CallSyntax::DEEPSEEK_V3, &CallSyntax::DEEPSEEK_V31],
        ToolParser::DeepseekV31 => &[&CallSyntax::DEEPSEEK_V31, &CallSyntax::DEEPSEEK_V3],
        ToolParser::KimiK2 => &[&CallSyntax::KIMI_K2],
        ToolParser::Lfm2 => &[&CallSyntax::LFM2],
        ToolParser::NemotronJson => &[&CallSyntax::NEMOTRON],
    };
    let asked = dialect.syntax.filter(|found| named.contains(found)).or(named.first().copied());
    let hermes = Some(&CallSyntax::HERMES);
    let syntax = asked.or(dialect.syntax);
    // Hilt can write past calls for such a template only in Phi-4-mini's syntax, or else describe the tools itself.
    if dialect.wants_system_tools && asked == hermes {
        return Ok((hermes, ToolSupport::Emulated));
    }
    let is_for_tools = role == TemplateRole::ToolUse && dialect.names_tools;
    let describes_tools = dialect.describes_tools || is_for_tools;
    let drops_hermes_calls = syntax == hermes && !dialect.writes_calls;
    if (describes_tools && drops_hermes_calls) || (is_for_tools && syntax.is_none()) {
        return Ok((hermes, ToolSupport::DescriptionsOnly));
    }
    if syntax.is_some_and(|syntax| describes_tools || tool_guide::can_write(syntax)) {
        return Ok((syntax, ToolSupport::Native));
    }
    // If the model also has a `tool_use` template, the requested parser applies to that template instead.
    if asked.is_none() || asked == hermes || role == TemplateRole::Default {
        return Ok((hermes, ToolSupport::Emulated));
    }
    Err("this template tells the model of no tools, so --tool-parser needs a --chat-template that does".into())
}

/// Extends the dialect with the parts that Hilt must render on the template's behalf for this call syntax.
pub(super) fn adapt(dialect: Dialect, syntax: Option<&'static CallSyntax>) -> Dialect {
    // With no parser, the template gets what `transformers` would give it.
    let Some(syntax) = syntax else {
        return Dialect { wants_system_tools: false, calls_in_text: None, call_index: None, ..dialect };
    };
    let needs_calls = !dialect.writes_calls && past_calls::can_write(syntax);
    let needs_tools = !dialect.names_tools && tool_guide::can_write(syntax);
    Dialect {
        calls_in_text: dialect.calls_in_text.or(needs_calls.then_some(syntax)),
        tools_in_text: needs_tools.then_some(syntax),
        ..dialect
    }
}
