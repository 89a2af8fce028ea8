//! An event of a response's stream, as it is sent and as it is stored.

use axum::response::sse::Event;

pub(super) struct StreamEvent {
    pub(super) kind: String,
    pub(super) sequence_number: i64,
    /// JSON, on one line.
    pub(super) data: String,
}

impl StreamEvent {
    /// The type of the event that ends the stream of a response with this status. The API has none for one that was cancelled.
    pub(super) fn last_kind(status: &str) -> &'static str {
        match status {
            "completed" => "response.completed",
            "incomplete" => "response.incomplete",
            _ => "response.failed",
        }
    }

    pub(super) fn is_last(&self) -> bool {
        ["completed", "incomplete", "failed"].map(Self::last_kind).contains(&self.kind.as_str())
    }

    /// Appends the event to `lines` in its stored form.
    pub(super) fn write_line(&self, lines: &mut String) {
        lines.extend([&self.kind, " ", &self.data, "\n"]);
    }

    /// Reads stored events, of which the first has this number.
    pub(super) fn read_lines(lines: &str, first_sequence: i64) -> impl Iterator<Item = Self> {
        lines.lines().zip(first_sequence..).map(|(line, sequence_number)| {
            let (kind, data) = line.split_once(' ').unwrap_or_default();
            Self { kind: kind.into(), sequence_number, data: data.into() }
        })
    }
}

/// Events in the form that they are sent in.
pub(super) fn to_sse(events: Vec<StreamEvent>) -> Vec<Event> {
    events.into_iter().map(|event| Event::default().event(event.kind).data(event.data)).collect()
}
