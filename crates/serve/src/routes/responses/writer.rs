//! Builds a response from deltas, and emits a streaming event for each change.

use std::collections::BTreeMap;

use hilt_protocol::ApiError;
use hilt_protocol::openai::CompletionTokensDetails;
use hilt_protocol::openai::chat::ChatLogprob;
use hilt_protocol::openai::responses::{
    Callee, IncompleteDetails, InputTokensDetails, ItemPart, OutputItem, Response, ResponseError, ResponseUsage,
    Status, Toolbox,
};
use hilt_protocol::tool_input::TextPieces;
use serde::Serialize;
use serde_json::json;

use super::event::StreamEvent;
use super::history::item_id;
use crate::http::openai;
use crate::pipeline::{Delta, Finish, Part, Usage};
use crate::store;
use crate::text::Vocabulary;

/// Keep-alive events include only an outline of a response larger than this.
const MAX_REPEATED_BYTES: usize = 64 << 10;

pub(super) struct EventWriter {
    pub(super) response: Response,
    /// The events that have not been sent yet.
    pub(super) events: Vec<StreamEvent>,
    /// Whether the response is known to be above [`MAX_REPEATED_BYTES`].
    is_large: bool,
    sequence_number: i64,
    toolbox: Toolbox,
    open: Option<OpenItem>,
}

/// The optional fields of an event, of which each event type uses a few. They are borrowed, since a response or its
/// logprobs can be very large.
#[derive(Default, Serialize)]
struct EventFields<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    response: Option<&'a Response>,
    #[serde(skip_serializing_if = "Option::is_none")]
    part: Option<&'a ItemPart>,
    /// The key depends on the kind of event.
    #[serde(flatten)]
    text: BTreeMap<&'a str, &'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<&'a [ChatLogprob]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    item_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    item: Option<&'a OutputItem>,
}

#[derive(Serialize)]
struct NumberedEvent<'a, F> {
    #[serde(flatten)]
    fields: F,
    r#type: &'a str,
    sequence_number: i64,
}

/// The item that is being written. It joins the response's output when it is done.
struct OpenItem {
    id: String,
    kind: ItemKind,
    text: String,
    logprobs: Vec<ChatLogprob>,
    /// Set for the call of a custom tool, whose text the model writes inside JSON.
    custom_input: Option<TextPieces>,
}

enum ItemKind {
    Reasoning,
    Message,
    Call { call_id: String, callee: Callee },
}

impl OpenItem {
    /// The name of the events about its text, without `.delta` or `.done`, and the key of the text in the `.done`
    /// event.
    fn event_prefix(&self) -> (&'static str, &'static str) {
        match &self.kind {
            ItemKind::Reasoning => ("response.reasoning_text", "text"),
            ItemKind::Message => ("response.output_text", "text"),
            ItemKind::Call { callee, .. } if callee.is_custom => ("response.custom_tool_call_input", "input"),
            ItemKind::Call { .. } => ("response.function_call_arguments", "arguments"),
        }
    }

    fn part(&self) -> Option<ItemPart> {
        let text = self.text.clone();
        match self.kind {
            ItemKind::Reasoning => Some(ItemPart::ReasoningText { text }),
            ItemKind::Message => {
                Some(ItemPart::OutputText { text, annotations: Vec::new(), logprobs: self.logprobs.clone() })
            }
            ItemKind::Call { .. } => None,
        }
    }

    fn item(&self, status: Status) -> OutputItem {
        let id = self.id.clone();
        let content = self.part().into_iter().filter(|_| status != Status::InProgress).collect();
        match &self.kind {
            ItemKind::Reasoning => OutputItem::Reasoning { id, status, summary: Vec::new(), content },
            ItemKind::Message => OutputItem::Message { id, status, role: "assistant", content },
            ItemKind::Call { call_id, callee } => {
                let Callee { name, namespace, is_custom } = callee.clone();
                let call_id = call_id.clone();
                let text = self.text.clone();
                match is_custom {
                    true => OutputItem::CustomToolCall { id, status, call_id, name, namespace, input: text },
                    false => OutputItem::FunctionCall { id, status, call_id, name, namespace, arguments: text },
                }
            }
        }
    }
}

impl EventWriter {
    /// Creates a writer whose events are numbered from `sequence_number`.
    pub(super) fn new(response: Response, toolbox: Toolbox, sequence_number: i64) -> Self {
        let mut writer = Self { response, events: Vec::new(), is_large: false, sequence_number, toolbox, open: None };
        writer.emit_response("response.created");
        writer.emit_response("response.in_progress");
        writer
    }

    /// An event with the whole response in it.
    fn emit_response(&mut self, kind: &str) {
        let data = self.data(kind, EventFields { response: Some(&self.response), ..EventFields::default() });
        self.is_large |= data.len() > MAX_REPEATED_BYTES;
        self.queue(kind, data);
    }

    /// Emits a keep-alive event. Any number of these may be sent, so each is kept small.
    pub(super) fn keep_alive(&mut self) {
        const KIND: &str = "response.in_progress";
        if !self.is_large {
            return self.emit_response(KIND);
        }
        let outline = self.response.outline();
        self.emit(KIND, EventFields { response: Some(&outline), ..EventFields::default() });
    }

    pub(super) fn push(&mut self, delta: Delta, usage: Usage, vocabulary: &Vocabulary) {
        let mut logprobs = openai::logprobs(vocabulary, &delta.tokens);
        for part in delta.parts {
            let open = self.open.as_ref().map(|open| &open.kind);
            match part {
                Part::Reasoning(text) => {
                    if !matches!(open, Some(ItemKind::Reasoning)) {
                        self.begin("rs", ItemKind::Reasoning);
                    }
                    self.append(&text, Vec::new());
                }
                Part::Text(text) => {
                    if !matches!(open, Some(ItemKind::Message)) {
                        self.begin("msg", ItemKind::Message);
                    }
                    self.append(&text, std::mem::take(&mut logprobs));
                }
                Part::ToolCall { name, arguments } => {
                    let callee = self.toolbox.callee(&name);
                    self.begin(
                        if callee.is_custom { "ctc" } else { "fc" },
                        ItemKind::Call { call_id: store::new_id("call"), callee },
                    );
                    self.append(&arguments, Vec::new());
                }
                Part::Arguments(arguments) => self.append(&arguments, Vec::new()),
            }
        }
        if let Some(finish) = delta.finish {
            let is_cut = finish == Finish::Length;
            self.response.status = if is_cut { Status::Incomplete } else { Status::Completed };
            self.close(self.response.status);
            self.response.incomplete_details = is_cut.then_some(IncompleteDetails { reason: "max_output_tokens" });
            self.response.completed_at = (!is_cut).then(|| store::now() / 1000);
            self.response.usage = Some(ResponseUsage {
                input_tokens: usage.prompt_tokens,
                input_tokens_details: InputTokensDetails { cached_tokens: usage.cached_tokens, cache_write_tokens: 0 },
                output_tokens: usage.completion_tokens,
                output_tokens_details: CompletionTokensDetails { reasoning_tokens: usage.reasoning_tokens },
                total_tokens: usage.prompt_tokens + usage.completion_tokens,
            });
        }
    }

    pub(super) fn fail(&mut self, error: &ApiError) {
        self.close(Status::Incomplete);
        let code = if error.kind.status() >= 500 { "server_error" } else { "invalid_prompt" };
        self.emit("error", json!({"code": code, "message": error.message, "param": error.param}));
        self.response.error = Some(ResponseError { code, message: error.message.clone() });
        self.response.status = Status::Failed;
        self.response.completed_at = None;
        self.response.incomplete_details = None;
    }

    /// Emits the final event of a cancelled response. The API has no `response.cancelled` event.
    pub(super) fn cancel(&mut self) {
        self.close(Status::Incomplete);
        let Response { status, completed_at, incomplete_details, .. } = &mut self.response;
        *status = Status::Cancelled;
        *completed_at = None;
        *incomplete_details = None;
        self.emit_last_event();
    }

    /// The last event.
    pub(super) fn emit_last_event(&mut self) {
        self.emit_response(StreamEvent::last_kind(json!(self.response.status).as_str().unwrap_or_default()));
    }

    fn begin(&mut self, prefix: &str, kind: ItemKind) {
        self.close(Status::Completed);
        let index = self.response.output.len();
        let is_custom = matches!(&kind, ItemKind::Call { callee, .. } if callee.is_custom);
        let open = OpenItem {
            id: item_id(prefix, &self.response.id, index),
            kind,
            text: String::new(),
            logprobs: Vec::new(),
            custom_input: is_custom.then(TextPieces::default),
        };
        self.emit(
            "response.output_item.added",
            EventFields {
                output_index: Some(index),
                item: Some(&open.item(Status::InProgress)),
                ..EventFields::default()
            },
        );
        if let Some(part) = open.part() {
            self.emit_about(
                &open,
                "response.content_part.added",
                EventFields { part: Some(&part), ..EventFields::default() },
            );
        }
        self.open = Some(open);
    }

    fn append(&mut self, text: &str, logprobs: Vec<ChatLogprob>) {
        let Some(mut open) = self.open.take() else { return };
        let decoded = open.custom_input.as_mut().map(|input| input.push(text));
        let text = decoded.as_deref().unwrap_or(text);
        if !text.is_empty() {
            self.emit_text(&open, "delta", "delta", text, &logprobs);
        }
        open.text += text;
        open.logprobs.extend(logprobs);
        self.open = Some(open);
    }

    fn close(&mut self, status: Status) {
        let Some(mut open) = self.open.take() else { return };
        if let Some(rest) = open.custom_input.take().map(TextPieces::finish).filter(|rest| !rest.is_empty()) {
            self.emit_text(&open, "delta", "delta", &rest, &[]);
            open.text += &rest;
        }
        self.emit_text(&open, "done", open.event_prefix().1, &open.text, &open.logprobs);
        if let Some(part) = open.part() {
            self.emit_about(
                &open,
                "response.content_part.done",
                EventFields { part: Some(&part), ..EventFields::default() },
            );
        }
        let item = open.item(status);
        let output_index = Some(self.response.output.len());
        self.emit(
            "response.output_item.done",
            EventFields { output_index, item: Some(&item), ..EventFields::default() },
        );
        self.response.output.push(item);
    }

    fn emit_text(&mut self, open: &OpenItem, stage: &str, key: &str, text: &str, logprobs: &[ChatLogprob]) {
        let mut fields = EventFields { text: [(key, text)].into(), ..EventFields::default() };
        match &open.kind {
            ItemKind::Message => fields.logprobs = Some(logprobs),
            ItemKind::Call { callee, .. } if stage == "done" && !callee.is_custom => fields.name = Some(&callee.name),
            _ => {}
        }
        self.emit_about(open, &format!("{}.{stage}", open.event_prefix().0), fields);
    }

    fn emit_about<'a>(&mut self, open: &'a OpenItem, kind: &str, mut fields: EventFields<'a>) {
        fields.item_id = Some(&open.id);
        fields.output_index = Some(self.response.output.len());
        fields.content_index = (!matches!(open.kind, ItemKind::Call { .. })).then_some(0);
        self.emit(kind, fields);
    }

    fn emit(&mut self, kind: &str, fields: impl Serialize) {
        let data = self.data(kind, fields);
        self.queue(kind, data);
    }

    /// The JSON of the next event.
    fn data(&self, kind: &str, fields: impl Serialize) -> String {
        let event = NumberedEvent { fields, r#type: kind, sequence_number: self.sequence_number };
        serde_json::to_string(&event).expect("wire types are plain data")
    }

    fn queue(&mut self, kind: &str, data: String) {
        self.events.push(StreamEvent { kind: kind.into(), sequence_number: self.sequence_number, data });
        self.sequence_number += 1;
    }
}
