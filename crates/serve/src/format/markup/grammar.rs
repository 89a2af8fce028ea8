//! The replies that a conversation allows, in a template model's markup.

use hilt_protocol::conversation::{Conversation, Tool};

use super::xml::{ARGUMENT_TAGS, FUNCTION};
use super::{ARGS, CALL_ID, CallSyntax, Markup, TOOL_CALL_END, Thinking};
use crate::grammar::{GrammarBuilder, TEXT, literal};

/// How a call of Llama 3's starts when it has no marker.
const BARE_CALL: &str = r#"/\s*\{\s*"(name|type)"/"#;
/// No reply holds more calls than this, and llguidance counts repetitions in 31 bits.
const MAX_COUNTED_CALLS: usize = 1 << 20;

impl Markup {
    pub(crate) fn grammar(self, conversation: &Conversation, builder: &mut GrammarBuilder<'_>) -> String {
        let mut answers = Vec::new();
        // The text that may come before a call.
        let mut preamble = None;
        match &conversation.response_format {
            _ if conversation.tool_choice.is_forced() => {}
            Some(format) => answers.push(builder.response_format(format)),
            None => {
                // Text may not hold what the parser would take for markup.
                let think = literal(self.think_tags.open);
                let starts = [
                    (self.thinking == Thinking::Optional, think.as_str()),
                    (self.syntax == Some(CallSyntax::Llama3), BARE_CALL),
                ];
                let starts: Vec<_> =
                    starts.into_iter().filter_map(|(applies, start)| applies.then_some(start)).collect();
                let text = builder.text_without(self.syntax.map_or(&[], CallSyntax::wrappers), &starts);
                preamble = Some(text.clone());
                answers.push(text);
            }
        }
        let syntax = self.syntax.filter(|_| conversation.callable_tools().next().is_some());
        let calls = syntax.map(|syntax| Calls::new(syntax, conversation, builder));
        if let Some(calls) = &calls {
            answers.push(calls.as_answer(conversation, preamble.as_deref(), builder));
        }
        let answer = builder.choice(answers);
        if self.thinking == Thinking::Never {
            return answer;
        }

        let closed = format!("{} {} {answer}", builder.until(TEXT, self.think_tags.close, ""), self.think_tags.gap);
        let mut reasoning = vec![closed.clone()];
        // A model may go straight from reasoning to its calls. They are only drafts if it then closes the reasoning. A
        // budget could force that close in the middle of a call, so it rules this out.
        if let Some(calls) = calls.filter(|calls| calls.syntax != CallSyntax::Llama3 && !builder.has_thinking_budget) {
            reasoning.push(format!("{} ({closed})?", calls.after(TEXT, builder)));
        }
        let reasoning = builder.choice(reasoning);
        match self.thinking {
            Thinking::Optional => format!("{} {reasoning} | {answer}", builder.marker(self.think_tags.open)),
            _ => reasoning,
        }
    }
}

/// One call or several.
struct Calls {
    syntax: CallSyntax,
    /// The text between the first marker and the first call.
    lead_in: &'static str,
    /// All that comes after that.
    rest: String,
    /// The same after Qwen3-Coder's `<function=`, for a model that leaves the outer tags out.
    untagged_rest: Option<String>,
}

impl Calls {
    fn new(syntax: CallSyntax, conversation: &Conversation, builder: &mut GrammarBuilder<'_>) -> Self {
        let options: Vec<_> =
            conversation.callable_tools().map(|tool| call(syntax, conversation, tool, builder)).collect();
        let call = builder.choice(options);
        let opener = syntax.wrappers()[0];
        let more = |call: String| match conversation.call_limit() {
            Some(0 | 1) => String::new(),
            Some(limit) if limit <= MAX_COUNTED_CALLS => format!("({call}){{0,{}}}", limit - 1),
            _ => format!("({call})*"),
        };
        let line = literal("\n");
        let mut untagged_rest = None;
        let (lead_in, rest) = match syntax {
            CallSyntax::Hermes | CallSyntax::Qwen3Coder => {
                let lead_in = if syntax == CallSyntax::Hermes { "\n" } else { "\n<function=" };
                let close = format!("{line} {}", builder.marker(TOOL_CALL_END));
                let later = more(format!("{} {call} {close}", builder.until(&line, opener, lead_in)));
                untagged_rest = (syntax == CallSyntax::Qwen3Coder).then(|| format!("{call} ({close} {later})?"));
                (lead_in, format!("{call} {close} {later}"))
            }
            CallSyntax::Llama3 => ("", call),
            CallSyntax::MistralList => ("[", format!(r#"{call} {} "]""#, more(format!(r#"", " {call}"#)))),
            CallSyntax::MistralArgs => {
                let next = builder.until(&literal(""), opener, "");
                ("", format!("{call} {}", more(format!("{next} {call}"))))
            }
        };
        Self { syntax, lead_in, rest: builder.choice([rest]), untagged_rest }
    }

    /// The calls, after the terminal `text`.
    fn after(&self, text: &str, builder: &mut GrammarBuilder<'_>) -> String {
        format!("{} {}", builder.until(text, self.syntax.wrappers()[0], self.lead_in), self.rest)
    }

    fn as_answer(
        &self,
        conversation: &Conversation,
        preamble: Option<&str>,
        builder: &mut GrammarBuilder<'_>,
    ) -> String {
        if self.syntax != CallSyntax::Llama3 {
            let tagged = self.after(preamble.unwrap_or(&literal("")), builder);
            let Some((text, rest)) = preamble.zip(self.untagged_rest.as_ref()) else { return tagged };
            return format!("{tagged} | {} {rest}", builder.until(text, FUNCTION, ""));
        }
        // Only its marker tells a call from an answer in JSON.
        let is_optional = if conversation.response_format.is_some() { "" } else { "?" };
        format!("{}{is_optional} {}", builder.marker(self.syntax.wrappers()[0]), self.rest)
    }
}

fn call(syntax: CallSyntax, conversation: &Conversation, tool: &Tool, builder: &mut GrammarBuilder<'_>) -> String {
    let name = &tool.name;
    let tags = (syntax == CallSyntax::Qwen3Coder).then_some(ARGUMENT_TAGS);
    let arguments = builder.arguments(conversation, tool, tags);
    match syntax {
        CallSyntax::Qwen3Coder => format!("{} {arguments}", literal(&format!("{name}>\n"))),
        CallSyntax::MistralArgs => {
            let id = format!("({} /[a-zA-Z0-9]{{9}}/)?", builder.marker(CALL_ID));
            format!("{} {id} {} {arguments}", literal(name), builder.marker(ARGS))
        }
        CallSyntax::Hermes | CallSyntax::Llama3 | CallSyntax::MistralList => {
            let key = if syntax == CallSyntax::Llama3 { "parameters" } else { "arguments" };
            let start = format!(r#""name": "{name}", "{key}": "#);
            let mut starts = vec![literal(&format!("{{{start}"))];
            if syntax == CallSyntax::Llama3 {
                starts.push(literal(&format!(r#"{{"type": "function", {start}"#)));
            }
            format!(r#"({}) {arguments} "}}""#, starts.join(" | "))
        }
    }
}
