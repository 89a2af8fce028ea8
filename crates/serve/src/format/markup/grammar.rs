//! The replies that a conversation allows, in a template model's markup.

use hilt_protocol::conversation::{Conversation, Tool};
use hilt_protocol::openai::structural_tag::Format;

use super::delimited::{ID_PREFIX, Layout};
use super::syntax::{BareCalls, Body, Grouping};
use super::{CallSyntax, Markup, ThinkTags, Thinking};
use crate::grammar::{GrammarBuilder, TEXT, literal};

/// How a call starts when it has no marker, and how a list of calls does.
const BARE_CALL: &str = r#"/\s*\{\s*"(name|type)"/"#;
const BARE_CALL_OR_LIST: &str = r#"/\s*(\[\s*)?\{\s*"(name|type)"/"#;
/// Mistral's call ids.
const CALL_ID: &str = "/[a-zA-Z0-9]{9}/";
/// The index in Kimi's call ids. It is bounded, so that a model cannot stall in it.
const CALL_INDEX: &str = "/[0-9]{1,6}/";
/// A larger limit on calls is treated as no limit. No reply holds this many, and llguidance counts repetitions in 31
/// bits.
const MAX_COUNTED_CALLS: usize = 1 << 20;

impl Markup {
    pub(crate) fn grammar(self, conversation: &Conversation, builder: &mut GrammarBuilder<'_>) -> String {
        let reply = self.reasoning_and_answer(conversation, builder);
        match self.turn_header {
            Some(header) => format!("({} {})? ({reply})", builder.marker(header.marker), literal(header.role)),
            None => reply,
        }
    }

    fn reasoning_and_answer(self, conversation: &Conversation, builder: &mut GrammarBuilder<'_>) -> String {
        let ThinkTags { lead, open, label, close, gap, .. } = self.think_tags;
        let optional_lead = optional(lead, builder);
        let mut answers = Vec::new();
        // The text that may come before a call.
        let mut preamble = None;
        match &conversation.response_format {
            _ if conversation.tool_choice.is_forced() => {}
            Some(format) => answers.push(builder.response_format(format)),
            None => {
                let text = self.free_text(&optional_lead, builder);
                preamble = Some(text.clone());
                answers.push(text);
            }
        }
        // A structural tag also describes the calls. Allowing the usual call syntax as well would bypass its schemas.
        let is_tagged = !answers.is_empty() && conversation.response_format.as_ref().and_then(Format::of).is_some();
        let syntax = self.syntax.filter(|_| !is_tagged && conversation.callable_tools().next().is_some());
        let calls = syntax.map(|syntax| Calls::new(syntax, conversation, builder));
        if let Some(calls) = &calls {
            answers.extend(calls.as_answers(conversation, preamble.as_deref(), builder));
        }
        let answer = builder.choice(answers);
        match self.thinking {
            Thinking::Closed if !lead.is_empty() => return format!("{optional_lead} {answer}"),
            Thinking::Never | Thinking::Closed => return answer,
            Thinking::Optional | Thinking::Open => {}
        }

        let closed = format!("{} {gap} {answer}", builder.until(TEXT, close, ""));
        let mut reasoning = vec![closed.clone()];
        // A model may start its calls without closing its reasoning. If it closes the reasoning later, those calls were
        // only drafts. A thinking budget could force the close in the middle of a call, so this is not allowed with a
        // budget.
        let may_follow_text = |calls: &Calls| calls.syntax.bare_calls != BareCalls::Object;
        if let Some(calls) = calls.filter(|calls| may_follow_text(calls) && !builder.has_thinking_budget) {
            reasoning.push(format!("{} ({closed})?", calls.after(TEXT, builder)));
        }
        let reasoning = builder.choice(reasoning);
        if self.thinking == Thinking::Open {
            return reasoning;
        }
        let label_line = if label.is_empty() { String::new() } else { literal(&format!("{label}\n")) };
        format!("{} {reasoning} | {answer}", builder.until(&optional_lead, open, &label_line))
    }

    /// A terminal for text that holds nothing which the parser would take for markup.
    fn free_text(self, optional_lead: &str, builder: &mut GrammarBuilder<'_>) -> String {
        let think = format!("{optional_lead} {}", literal(self.think_tags.open));
        let mut starts = Vec::new();
        if self.thinking == Thinking::Optional {
            starts.push(think.as_str());
        }
        match self.syntax.map(|syntax| syntax.bare_calls) {
            Some(BareCalls::Object) => starts.push(BARE_CALL),
            Some(BareCalls::List { .. }) => starts.push(BARE_CALL_OR_LIST),
            Some(BareCalls::Never) | None => {}
        }
        let mut markers = self.syntax.map(CallSyntax::wrappers).unwrap_or_default();
        // Forbid reopening the reasoning, which would bypass a thinking budget.
        if self.may_reopen_reasoning() {
            markers.push(self.think_tags.open);
        }
        builder.text_without(&markers, &starts)
    }
}

/// A terminal for `text` or nothing.
fn optional(text: &str, builder: &mut GrammarBuilder<'_>) -> String {
    if text.is_empty() { literal("") } else { builder.one_of(&["", text]) }
}

/// One call or several.
struct Calls {
    syntax: &'static CallSyntax,
    /// A terminal for the text between the opening marker and a name.
    before_name: String,
    /// The expression for everything from the first function name on.
    rest: String,
    /// Like `rest`, for a model that omitted the opening marker and so may omit the closing one.
    unmarked_rest: String,
}

impl Calls {
    fn new(syntax: &'static CallSyntax, conversation: &Conversation, builder: &mut GrammarBuilder<'_>) -> Self {
        let bodies: Vec<_> =
            conversation.callable_tools().map(|tool| body(syntax.body, conversation, tool, builder)).collect();
        let body = builder.choice(bodies);
        let before_name = builder.one_of(syntax.before_name);
        let more = |call: String| match conversation.call_limit() {
            Some(0 | 1) => String::new(),
            Some(limit) if limit <= MAX_COUNTED_CALLS => format!("({call}){{0,{}}}", limit - 1),
            _ => format!("({call})*"),
        };
        let after_body = literal(syntax.after_body);
        let close = syntax.close.map(|close| builder.marker(close)).unwrap_or_default();
        // Lexemes are greedy, so a line break alone would lose to a separator that starts like it and the closing marker.
        let ending = syntax.close.map_or(after_body.clone(), |close| builder.marker_after(syntax.after_body, close));
        let (first_bodies, later_calls) = match syntax.grouping {
            Grouping::Single => (body, String::new()),
            Grouping::Separate => {
                let next = builder.until(&literal(syntax.gap), syntax.open, &before_name);
                let later_calls = more(format!("{next} {body} {ending}"));
                (body, later_calls)
            }
            // Allow an optional line break. Otherwise the prefix that the next call's marker shares with the closing
            // marker would be forced as small tokens, but the model only knows each marker as a single token.
            Grouping::Shared("") => {
                let line_break = optional("\n", builder);
                (format!("{body} {}", more(format!("{line_break} {body}"))), String::new())
            }
            Grouping::Shared(separator) => {
                (format!("{body} {}", more(format!("{} {body}", literal(separator)))), String::new())
            }
        };
        // Nemotron writes the gap after its last call too. That must not commit it to another call.
        let last_gap = optional(syntax.gap, builder);
        let rest = builder.choice([format!("{first_bodies} {ending} {later_calls} {last_gap}")]);
        let unmarked_rest = match syntax.bare_calls {
            BareCalls::List { .. } => format!("{first_bodies} {after_body} ({close})?"),
            _ => format!("{first_bodies} ({ending} {later_calls})?"),
        };
        Self { syntax, before_name, rest, unmarked_rest }
    }

    /// An expression for the terminal `text` followed by the calls.
    fn after(&self, text: &str, builder: &mut GrammarBuilder<'_>) -> String {
        format!("{} {}", builder.until(text, self.syntax.open, &self.before_name), self.rest)
    }

    /// The alternatives for an answer that consists of these calls. `preamble` is a terminal for any text that may come
    /// first.
    fn as_answers(
        &self,
        conversation: &Conversation,
        preamble: Option<&str>,
        builder: &mut GrammarBuilder<'_>,
    ) -> Vec<String> {
        let syntax = self.syntax;
        let gap = optional(syntax.gap, builder);
        let text_before = preamble.filter(|_| syntax.bare_calls != BareCalls::Object).unwrap_or(&gap);
        let mut answers = vec![self.after(text_before, builder)];
        // With a response format, only the opening marker distinguishes a call from a JSON answer.
        if syntax.bare_calls != BareCalls::Never && conversation.response_format.is_none() {
            answers.push(format!("{} {}", self.before_name, self.unmarked_rest));
        }
        let unmarked_start = match (syntax.body, syntax.bare_calls) {
            (Body::Tags { function_tag: Some(tag), tags }, _) => Some((tag, tags.quote)),
            (_, BareCalls::List { prefix }) => Some((prefix, r#"{"name": ""#)),
            _ => None,
        };
        if let Some((text, (marker, before_name))) = preamble.zip(unmarked_start) {
            answers.push(format!("{} {}", builder.until(text, marker, &literal(before_name)), self.unmarked_rest));
        }
        answers
    }
}

/// A call of `tool`, from its name to the end of its arguments. This includes any markers that it has for itself.
fn body(body: Body, conversation: &Conversation, tool: &Tool, builder: &mut GrammarBuilder<'_>) -> String {
    let name = &tool.name;
    let arguments = builder.arguments(conversation, tool, body.arguments());
    match body {
        Body::Json { arguments_key, has_id } => {
            let id = if has_id { format!(r#"({} {CALL_ID} "\"")?"#, literal(r#", "id": ""#)) } else { String::new() };
            format!(r#"{} {arguments} {id} "}}""#, literal(&format!(r#"{name}", "{arguments_key}": "#)))
        }
        Body::MarkedJson { id_marker, arguments_marker } => {
            let id = format!("({} {CALL_ID})?", builder.marker(id_marker));
            format!("{} {id} {} {arguments}", literal(name), builder.marker(arguments_marker))
        }
        Body::Tags { function_tag, tags } => {
            let tag_end = if function_tag.is_some() { format!("{}>", tags.quote) } else { String::new() };
            format!("{} {arguments}", literal(&format!("{name}{tag_end}{}", tags.gap)))
        }
        Body::BareKeys { .. } | Body::Python => format!("{} {arguments}", literal(name)),
        Body::Delimited(markers) => {
            // A name is one lexeme with its index, since another tool's name may go on from it with a colon.
            let head = match markers.layout {
                Layout::Id => builder.terminal(&format!("{} {CALL_INDEX}", literal(&format!("{ID_PREFIX}{name}:")))),
                Layout::Name | Layout::Fenced => literal(name),
            };
            let [before, between, after] = markers.frame().map(|text| builder.markup(&text, &markers.all()));
            format!("{before} {head} {between} {arguments} {after}")
        }
    }
}
