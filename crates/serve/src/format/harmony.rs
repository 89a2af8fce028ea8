//! The chat format of gpt-oss.

use std::collections::HashSet;
use std::sync::Arc;

use hilt_harmony::{Encoding, Marker, Parser, SystemMessage};
use hilt_protocol::ApiError;
use hilt_protocol::conversation::{Conversation, Role};
use hilt_protocol::reply::Part;

use super::continuation::{self, Continuation};
use super::jinja::COMMON_KWARGS;
use super::{ChatFormat, Ending, MakeParser, ReplyParser};
use crate::grammar::{ArgumentSyntax, GrammarBuilder, TEXT, literal};
use crate::text::{TextLimits, Tokenizer};

pub(crate) struct HarmonyFormat {
    tokenizer: Arc<Tokenizer>,
    encoding: Encoding,
    allow_unused_kwargs: bool,
}

impl HarmonyFormat {
    /// Fails with the first Harmony marker that the tokenizer lacks.
    pub(crate) fn new(tokenizer: Arc<Tokenizer>, allow_unused_kwargs: bool) -> Result<Self, Marker> {
        Ok(Self { encoding: Encoding::new(tokenizer.clone())?, tokenizer, allow_unused_kwargs })
    }

    /// The tokens that end a reply, whatever the model's files say.
    pub(crate) fn eos_tokens(&self) -> [u32; 2] {
        [Marker::Return, Marker::Call].map(|marker| self.encoding.id(marker))
    }

    /// The start rule for a reply that begins inside the last message.
    fn continued_grammar(
        &self,
        conversation: &Conversation,
        continued: Continuation<'_>,
        builder: &mut GrammarBuilder<'_>,
    ) -> Result<String, ApiError> {
        if let Continuation::Text(_) = continued {
            continuation::check_text_may_go_on(conversation)?;
            return Ok(TEXT.into());
        }
        // After its reasoning ends, the reply follows the grammar of a fresh reply.
        let mut afresh = conversation.clone();
        afresh.continue_final_message = false;
        let rest = self.grammar(&afresh, &[], builder)?;
        let [end, start] = [Marker::End, Marker::Start].map(|marker| builder.marker(marker.spelling()));
        Ok(format!(r#"{TEXT} {end} {start} "assistant" ({rest})"#))
    }
}

impl ChatFormat for HarmonyFormat {
    fn render(&self, conversation: &Conversation, limits: &TextLimits<'_>) -> Result<Vec<u32>, ApiError> {
        let mut system = SystemMessage::default();
        system.date = Some(chrono::Local::now().format("%Y-%m-%d").to_string());
        if conversation.documents.as_ref().is_some_and(|documents| !documents.is_empty()) {
            return Err(ApiError::invalid("documents", "Harmony has no place for them"));
        }
        if let Some(Continuation::Text(last)) = Continuation::of(conversation)
            && matches!(last.role, Role::System | Role::Developer)
        {
            return Err(ApiError::invalid("continue_final_message", "Harmony cannot continue instructions"));
        }
        let mut conversation = std::borrow::Cow::Borrowed(conversation);
        // Clients written for the model's Jinja template set these two through it.
        for (name, value) in &conversation.template_kwargs.clone() {
            let refuse =
                |cause: &dyn std::fmt::Display| ApiError::invalid(&format!("chat_template_kwargs.{name}"), cause);
            match name.as_str() {
                "model_identity" => {
                    system.identity = serde_json::from_value(value.clone()).map_err(|cause| refuse(&cause))?
                }
                "reasoning_effort" => {
                    conversation.to_mut().reasoning_effort =
                        serde_json::from_value(value.clone()).map_err(|cause| refuse(&cause))?;
                }
                name if self.allow_unused_kwargs || COMMON_KWARGS.contains(&name) => {}
                _ => return Err(refuse(&"Harmony reads only `model_identity` and `reasoning_effort`")),
            }
        }
        let prompt = hilt_harmony::render_within(&conversation, &system, limits.max_bytes);
        let prompt = prompt.ok_or_else(|| limits.too_many_bytes())?;
        let markers = self.tokenizer.control_tokens();
        self.encoding
            .encode_with(&prompt, |text, ids| self.tokenizer.encode_into(&markers.escape(text), markers, limits, ids))
    }

    fn parser(&self, conversation: &Conversation, _: &[u32]) -> MakeParser {
        let functions: Arc<HashSet<_>> =
            Arc::new(conversation.callable_tools().map(|tool| tool.name.clone()).collect());
        let encoding = self.encoding.clone();
        let parser: MakeParser = Arc::new(move |_| Box::new(Parser::new(encoding.clone(), Arc::clone(&functions))));
        let channel = match Continuation::of(conversation) {
            None => return parser,
            Some(Continuation::Text(_)) => "final",
            Some(Continuation::Reasoning(_)) => "analysis",
        };
        let header = format!("{}{channel}{}", Marker::Channel.spelling(), Marker::Message.spelling());
        continuation::after_reading(parser, self.tokenizer.encode(&header).unwrap_or_default())
    }

    fn grammar(
        &self,
        conversation: &Conversation,
        _: &[u32],
        builder: &mut GrammarBuilder<'_>,
    ) -> Result<String, ApiError> {
        if let Some(continued) = Continuation::of(conversation) {
            return self.continued_grammar(conversation, continued, builder);
        }
        let [start, channel, constrain, message, end, ..] = Marker::ALL.map(|marker| builder.marker(marker.spelling()));
        let aside = |name: &str| format!(r#"({channel} "{name}" {message} {TEXT} {end} {start} "assistant")?"#);
        let json = format!(r#"(" " {constrain} "json" | " json")?"#);

        let calls = conversation.callable_tools().map(|tool| {
            let to = literal(&format!(" to=functions.{}", tool.name));
            let arguments = builder.arguments(conversation, tool, ArgumentSyntax::Json);
            format!(r#"({channel} "commentary" {to} | {to} {channel} "commentary") {json} {message} {arguments}"#)
        });
        let calls = calls.collect::<Vec<_>>();
        let mut endings = Vec::new();
        if !calls.is_empty() {
            // A preamble is text, which a forced call or a format rules out.
            let is_free = conversation.response_format.is_none() && !conversation.tool_choice.is_forced();
            let preamble = if is_free { aside("commentary") } else { String::new() };
            endings.push(format!("{preamble} {}", builder.choice(calls)));
        }
        if !conversation.tool_choice.is_forced() {
            let text = conversation.response_format.as_ref().map(|format| builder.response_format(format));
            endings.push(format!(r#"{channel} "final" {json} {message} {}"#, text.as_deref().unwrap_or(TEXT)));
        }
        Ok(format!("{} {}", aside("analysis"), builder.choice(endings)))
    }

    fn end_of_reasoning(&self) -> Option<Arc<[u32]>> {
        Some([self.encoding.id(Marker::End)].into())
    }
}

impl ReplyParser for Parser {
    fn push(&mut self, token: u32, parts: &mut Vec<Part>) {
        self.push(token, parts);
    }

    fn flush(&mut self, _: Ending, parts: &mut Vec<Part>) {
        self.flush(parts);
    }

    fn is_reasoning(&self) -> bool {
        self.is_reasoning()
    }
}

impl hilt_harmony::Vocabulary for Tokenizer {
    fn control_id(&self, spelling: &str) -> Option<u32> {
        self.control_id(spelling)
    }

    fn text_bytes(&self, id: u32) -> &[u8] {
        if self.vocabulary().is_control(id) { &[] } else { self.vocabulary().bytes(id) }
    }

    fn encode_text(&self, text: &str) -> Result<Vec<u32>, ApiError> {
        self.encode(&self.escape(text))
    }
}
