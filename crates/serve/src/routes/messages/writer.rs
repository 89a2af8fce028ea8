//! Builds a message from a reply, and emits a streaming event for each change.

use std::sync::Arc;

use hilt_protocol::ApiError;
use hilt_protocol::anthropic::{ContentBlock, Message, MessageStopReason, MessageUsage};
use hilt_protocol::tool_input::ObjectPieces;
use serde_json::{Value, json};

use crate::pipeline::{Delta, Finish, Part, Reply};
use crate::state::AppState;
use crate::store::new_id;

/// A placeholder, since clients drop a thinking block that has no signature.
const SIGNATURE: &str = "dW5zaWduZWQ=";

pub(super) struct EventWriter {
    reply: Reply,
    /// Keeps the model loaded until the message has ended.
    _state: Arc<AppState>,
    /// The message so far. Its last content block stays open until the message ends.
    message: Message,
    has_started: bool,
    /// The open tool call's arguments.
    arguments: ObjectPieces,
    events: Vec<Value>,
}

impl EventWriter {
    pub(super) fn new(reply: Reply, state: Arc<AppState>) -> Self {
        let message = Message {
            id: new_id("msg"),
            r#type: "message",
            role: "assistant",
            model: state.model_name.clone(),
            content: Vec::new(),
            stop_reason: None,
            stop_sequence: None,
            usage: MessageUsage::default(),
        };
        Self {
            reply,
            _state: state,
            message,
            has_started: false,
            arguments: ObjectPieces::default(),
            events: Vec::new(),
        }
    }

    /// The events of the next delta, or `None` after the last of them or an error.
    pub(super) async fn next(&mut self) -> Option<Result<Vec<Value>, ApiError>> {
        let delta = self.reply.next().await?;
        Some(delta.map(|delta| self.push(delta)))
    }

    pub(super) async fn into_message(mut self) -> Result<Message, ApiError> {
        while self.next().await.transpose()?.is_some() {}
        Ok(self.message)
    }

    fn push(&mut self, delta: Delta) -> Vec<Value> {
        let usage = self.reply.usage();
        self.message.usage = MessageUsage {
            input_tokens: usage.prompt_tokens - usage.cached_tokens,
            cache_read_input_tokens: usage.cached_tokens,
            cache_creation_input_tokens: 0,
            output_tokens: usage.completion_tokens,
        };
        // This event waits for the first delta, since only then is it known how much of the prompt was cached.
        if !self.has_started {
            self.has_started = true;
            self.events.push(json!({"type": "message_start", "message": self.message}));
        }
        for part in delta.parts {
            self.append(part);
        }
        if let Some(finish) = delta.finish {
            self.end(finish);
        }
        std::mem::take(&mut self.events)
    }

    fn append(&mut self, part: Part) {
        match (self.message.content.last_mut(), part) {
            (Some(ContentBlock::Text { text }), Part::Text(more)) => {
                *text += &more;
                self.emit_delta(json!({"type": "text_delta", "text": more}));
            }
            (Some(ContentBlock::Thinking { thinking, .. }), Part::Reasoning(more)) => {
                *thinking += &more;
                self.emit_delta(json!({"type": "thinking_delta", "thinking": more}));
            }
            (Some(ContentBlock::ToolUse { .. }), Part::Arguments(more)) => {
                let piece = self.arguments.push(&more).to_owned();
                self.emit_input(&piece);
            }
            (_, Part::Arguments(_)) => {}
            (_, Part::ToolCall { name, arguments }) => {
                self.begin(ContentBlock::ToolUse { id: new_id("toolu"), name, input: json!({}) });
                self.append(Part::Arguments(arguments));
            }
            (_, part @ Part::Text(_)) => {
                self.begin(ContentBlock::Text { text: String::new() });
                self.append(part);
            }
            (_, part @ Part::Reasoning(_)) => {
                self.begin(ContentBlock::Thinking { thinking: String::new(), signature: "" });
                self.append(part);
            }
        }
    }

    fn begin(&mut self, block: ContentBlock) {
        self.close();
        self.events
            .push(json!({"type": "content_block_start", "index": self.message.content.len(), "content_block": block}));
        self.message.content.push(block);
    }

    fn close(&mut self) {
        match self.message.content.last_mut() {
            None => return,
            Some(ContentBlock::Text { .. }) => {}
            Some(ContentBlock::Thinking { signature, .. }) => {
                *signature = SIGNATURE;
                self.emit_delta(json!({"type": "signature_delta", "signature": SIGNATURE}));
            }
            Some(ContentBlock::ToolUse { input, .. }) => {
                let last_piece;
                (last_piece, *input) = std::mem::take(&mut self.arguments).finish();
                self.emit_input(&last_piece);
            }
        }
        self.events.push(json!({"type": "content_block_stop", "index": self.message.content.len() - 1}));
    }

    fn end(&mut self, finish: Finish) {
        if self.message.content.is_empty() {
            self.begin(ContentBlock::Text { text: String::new() });
        }
        self.close();
        let (reason, sequence) = match finish {
            Finish::Eos | Finish::StopToken(_) => (MessageStopReason::EndTurn, None),
            Finish::ToolCalls => (MessageStopReason::ToolUse, None),
            Finish::StopString(stop) => (MessageStopReason::StopSequence, Some(stop)),
            Finish::Length => (MessageStopReason::MaxTokens, None),
        };
        let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
        self.message.stop_reason = Some(reason);
        self.message.stop_sequence = sequence;
        self.events.push(json!({"type": "message_delta", "delta": delta, "usage": self.message.usage}));
        self.events.push(json!({"type": "message_stop"}));
    }

    fn emit_input(&mut self, piece: &str) {
        if !piece.is_empty() {
            self.emit_delta(json!({"type": "input_json_delta", "partial_json": piece}));
        }
    }

    fn emit_delta(&mut self, delta: Value) {
        self.events
            .push(json!({"type": "content_block_delta", "index": self.message.content.len() - 1, "delta": delta}));
    }
}
