//! The markup in which template models write reasoning and tool calls.
//!
//! It is read as text, so a marker may be one control token, one ordinary token, or spelled out in several.

mod bare_keys;
mod call_reader;
mod calls;
mod delimited;
mod grammar;
mod json;
mod python;
mod python_string;
mod scanner;
mod syntax;
mod tagged_value;
mod tags;
mod think;

use std::collections::HashMap;
use std::sync::Arc;

use hilt_protocol::conversation::{Conversation, Tool};
use hilt_protocol::reply::Part;

use self::calls::CallParser;
pub(super) use self::delimited::indexed_id;
use self::scanner::Scanner;
pub(super) use self::syntax::CallSyntax;
use self::syntax::TurnHeader;
use self::think::ThinkParser;
pub(super) use self::think::{ThinkTags, Thinking};
use super::{Ending, MakeParser, ReplyParser};
use crate::text::{Detokenizer, Tokenizer};

/// The markup to expect in the replies to one prompt.
#[derive(Clone, Copy)]
pub(crate) struct Markup {
    /// Set if the prompt has left it to the model to open its turn.
    pub(super) turn_header: Option<TurnHeader>,
    pub(super) thinking: Thinking,
    pub(super) think_tags: ThinkTags,
    /// `None` if the conversation has no tools, or calls are not to be parsed.
    pub(super) syntax: Option<&'static CallSyntax>,
}

/// The tools that a reply may call, by name.
type Tools = Arc<HashMap<String, Tool>>;

impl Markup {
    /// Whether the model may open reasoning once its answer has begun.
    fn may_reopen_reasoning(self) -> bool {
        self.think_tags.may_reopen && self.thinking != Thinking::Never
    }

    pub(super) fn parser(self, conversation: &Conversation, tokenizer: Arc<Tokenizer>) -> MakeParser {
        let tools: Tools =
            Arc::new(conversation.callable_tools().map(|tool| (tool.name.clone(), tool.clone())).collect());
        let syntax = self.syntax.filter(|_| !tools.is_empty());
        let has_format = conversation.response_format.is_some();
        let is_forced = conversation.tool_choice.is_forced();
        // Text that must match a response format may contain anything, including reasoning tags.
        let may_reopen = self.may_reopen_reasoning() && !has_format;
        let mut markers = syntax.map(CallSyntax::markers).unwrap_or_default();
        if may_reopen || matches!(self.thinking, Thinking::Optional | Thinking::Open) {
            markers.extend([self.think_tags.open, self.think_tags.close]);
        }
        let markers: Arc<[u32]> = markers.into_iter().filter_map(|marker| tokenizer.control_id(marker)).collect();
        let call_openers = syntax.map(CallSyntax::openers).unwrap_or_default();
        Arc::new(move |skip_control_tokens| {
            Box::new(MarkupParser {
                tokenizer: Arc::clone(&tokenizer),
                detokenizer: Detokenizer::at_start(),
                skip_control_tokens,
                markers: Arc::clone(&markers),
                header: self.turn_header.map(|header| (header, String::new())),
                think: ThinkParser::new(self.thinking, self.think_tags, &call_openers),
                calls: syntax.map(|syntax| CallParser::new(syntax, Arc::clone(&tools), has_format, is_forced)),
                unsearched: may_reopen.then(Scanner::default),
            })
        })
    }
}

/// Detokenizes a reply, splits off the reasoning, and then extracts the tool calls.
struct MarkupParser {
    tokenizer: Arc<Tokenizer>,
    detokenizer: Detokenizer,
    skip_control_tokens: bool,
    /// Control tokens that are markup, and so never skipped.
    markers: Arc<[u32]>,
    /// The turn header that the reply may start with, and the text buffered until it is clear whether the header is
    /// there.
    header: Option<(TurnHeader, String)>,
    think: ThinkParser,
    calls: Option<CallParser>,
    /// If the model may reopen its reasoning, the tail of the answer that has not yet been searched for reasoning tags.
    unsearched: Option<Scanner>,
}

impl MarkupParser {
    fn is_skipped(&self, token: u32) -> bool {
        let opens_turn = |(header, _): &(TurnHeader, String)| self.tokenizer.control_id(header.marker) == Some(token);
        self.skip_control_tokens
            && self.tokenizer.vocabulary().is_control(token)
            && !self.markers.contains(&token)
            && !self.header.as_ref().is_some_and(opens_turn)
    }

    /// Strips the turn header. Returns the text that is now known not to be part of it.
    fn without_header(&mut self, text: String) -> String {
        let Some((header, held)) = self.header.take() else { return text };
        let text = held + &text;
        let whole = format!("{}{}", header.marker, header.role);
        if text.len() < whole.len() && whole.starts_with(&text) {
            self.header = Some((header, text));
            return String::new();
        }
        text.strip_prefix(&whole).or(text.strip_prefix(header.marker)).unwrap_or(&text).into()
    }

    /// Reads more of the reply, after its header.
    fn read(&mut self, text: &str, parts: &mut Vec<Part>) {
        let answer = self.think.push(text, parts);
        let Some(mut unsearched) = self.unsearched.take() else { return self.answer(answer, parts) };
        unsearched.push(&answer);
        let ThinkTags { open, close, .. } = self.think.tags();
        loop {
            let (answer, tag) = unsearched.until(&[open, close]);
            self.answer(answer, parts);
            let Some(tag) = tag else { break };
            // An argument may hold the tags. Anywhere else, a closing tag that closes nothing is dropped.
            if self.calls.as_ref().is_some_and(CallParser::is_in_call) {
                self.answer(tag.into(), parts);
            } else if tag == open {
                self.think.reopen();
                let answer = self.think.push(&unsearched.take_all(), parts);
                unsearched.push(&answer);
            }
        }
        self.unsearched = Some(unsearched);
    }

    /// Reads more of what is not reasoning.
    fn answer(&mut self, text: String, parts: &mut Vec<Part>) {
        match &mut self.calls {
            Some(calls) => calls.push(&text, parts),
            None => Part::Text(text).append_to(parts),
        }
    }
}

impl ReplyParser for MarkupParser {
    fn push(&mut self, token: u32, parts: &mut Vec<Part>) {
        if !self.is_skipped(token) {
            let text = self.detokenizer.push(self.tokenizer.vocabulary(), token);
            let text = self.without_header(text);
            self.read(&text, parts);
        }
    }

    fn flush(&mut self, ending: Ending, parts: &mut Vec<Part>) {
        // A reply that consists only of a partial header is dropped.
        let text = self.detokenizer.flush();
        let text = self.without_header(text);
        self.read(&text, parts);
        let mut answer = self.unsearched.as_mut().map(Scanner::take_all).unwrap_or_default();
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
