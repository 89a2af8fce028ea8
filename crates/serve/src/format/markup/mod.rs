//! The markup in which template models write reasoning and tool calls.
//!
//! It is read as text, so a marker may be one control token, one ordinary token, or spelled out in several.

mod call_reader;
mod calls;
mod grammar;
mod json;
mod scanner;
mod think;
mod xml;

use std::collections::HashMap;
use std::sync::Arc;

use hilt_protocol::conversation::{Conversation, Tool};
use hilt_protocol::reply::Part;

use self::calls::CallParser;
use self::think::ThinkParser;
pub(super) use self::think::{ThinkTags, Thinking};
use super::{Ending, MakeParser, ReplyParser};
use crate::text::{Detokenizer, Tokenizer};

/// How a model writes a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallSyntax {
    /// `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`
    Hermes,
    /// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`
    Qwen3Coder,
    /// `{"name": "f", "parameters": {...}}`, as the whole reply.
    Llama3,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {...}}]`
    MistralList,
    /// `[TOOL_CALLS]f[CALL_ID]123456789[ARGS]{...}`
    MistralArgs,
}

const TOOL_CALL: &str = "<tool_call>";
const TOOL_CALL_END: &str = "</tool_call>";
const PYTHON_TAG: &str = "<|python_tag|>";
const TOOL_CALLS: &str = "[TOOL_CALLS]";
const CALL_ID: &str = "[CALL_ID]";
const ARGS: &str = "[ARGS]";

impl CallSyntax {
    /// The syntax of a call that a template has written.
    pub(super) fn of(call: &str) -> Option<Self> {
        let signs = [
            (xml::FUNCTION, Self::Qwen3Coder),
            (ARGS, Self::MistralArgs),
            (TOOL_CALLS, Self::MistralList),
            ("<tool_call>\n{", Self::Hermes),
            ("<tool_call>{", Self::Hermes),
            ("\", \"parameters\": {", Self::Llama3),
        ];
        signs.into_iter().find(|(sign, _)| call.contains(sign)).map(|(_, syntax)| syntax)
    }

    /// The markers that stand between text and calls. The first opens a call.
    fn wrappers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes => &[TOOL_CALL, TOOL_CALL_END],
            // The model sometimes leaves the outer tags out.
            Self::Qwen3Coder => &[TOOL_CALL, TOOL_CALL_END, xml::FUNCTION],
            Self::Llama3 => &[PYTHON_TAG],
            Self::MistralList | Self::MistralArgs => &[TOOL_CALLS],
        }
    }

    /// Those of them that a call can start with.
    fn openers(self) -> Vec<&'static str> {
        self.wrappers().iter().copied().filter(|&marker| marker != TOOL_CALL_END).collect()
    }
}

/// The markup to expect in the replies to one prompt.
#[derive(Clone, Copy)]
pub(crate) struct Markup {
    pub(super) thinking: Thinking,
    pub(super) think_tags: ThinkTags,
    /// `None` if the conversation has no tools, or calls are not to be parsed.
    pub(super) syntax: Option<CallSyntax>,
}

/// The tools that a reply may call, by name.
type Tools = Arc<HashMap<String, Tool>>;

impl Markup {
    pub(super) fn parser(self, conversation: &Conversation, tokenizer: Arc<Tokenizer>) -> MakeParser {
        let tools: Tools =
            Arc::new(conversation.callable_tools().map(|tool| (tool.name.clone(), tool.clone())).collect());
        let syntax = self.syntax.filter(|_| !tools.is_empty());
        let has_format = conversation.response_format.is_some();
        let is_forced = conversation.tool_choice.is_forced();
        let mut markers = if self.thinking == Thinking::Never {
            Vec::new()
        } else {
            vec![self.think_tags.open, self.think_tags.close]
        };
        markers.extend(syntax.into_iter().flat_map(|syntax| [syntax.wrappers(), &[CALL_ID, ARGS]].concat()));
        let markers: Arc<[u32]> = markers.into_iter().filter_map(|marker| tokenizer.control_id(marker)).collect();
        let call_openers = syntax.map(CallSyntax::openers).unwrap_or_default();
        Arc::new(move |skip_control_tokens| {
            Box::new(MarkupParser {
                tokenizer: Arc::clone(&tokenizer),
                detokenizer: Detokenizer::at_start(),
                skip_control_tokens,
                markers: Arc::clone(&markers),
                think: ThinkParser::new(self.thinking, self.think_tags, &call_openers),
                calls: syntax.map(|syntax| CallParser::new(syntax, Arc::clone(&tools), has_format, is_forced)),
            })
        })
    }
}

/// Tokens become text, the reasoning is split off, and then the calls.
struct MarkupParser {
    tokenizer: Arc<Tokenizer>,
    detokenizer: Detokenizer,
    skip_control_tokens: bool,
    /// Control tokens that are markup, and so never skipped.
    markers: Arc<[u32]>,
    think: ThinkParser,
    calls: Option<CallParser>,
}

impl MarkupParser {
    fn answer(&mut self, text: String, parts: &mut Vec<Part>) {
        match &mut self.calls {
            Some(calls) => calls.push(&text, parts),
            None => Part::Text(text).append_to(parts),
        }
    }
}

impl ReplyParser for MarkupParser {
    fn push(&mut self, token: u32, parts: &mut Vec<Part>) {
        let vocabulary = self.tokenizer.vocabulary();
        if !(self.skip_control_tokens && vocabulary.is_control(token)) || self.markers.contains(&token) {
            let answer = self.think.push(&self.detokenizer.push(vocabulary, token), parts);
            self.answer(answer, parts);
        }
    }

    fn flush(&mut self, ending: Ending, parts: &mut Vec<Part>) {
        let mut answer = self.think.push(&self.detokenizer.flush(), parts);
        // Reasoning that was cut short might yet have closed, so a call in it is only a draft.
        let calls = self.calls.as_ref().filter(|_| ending == Ending::Finished);
        answer += &self.think.flush(|text| calls.is_some_and(|calls| calls.starts_with_call(text)), parts);
        self.answer(answer, parts);
        if let Some(calls) = &mut self.calls {
            calls.flush(ending, parts);
        }
    }

    fn is_reasoning(&self) -> bool {
        self.think.is_reasoning()
    }
}
