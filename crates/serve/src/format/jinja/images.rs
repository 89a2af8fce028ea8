//! Gives a template a conversation's images, and then writes them out as the model's processor does.
//!
//! As in `transformers`, a message with images has a list of parts, and the template writes a marker for each `image` part. Many
//! templates refuse or drop such a part outside the user's turns. There the image's tag stays in the text, and Hilt writes the marker.

use hilt_protocol::ApiError;
use serde_json::{Map, Value, json};

use crate::format::ImageSlots;

/// The messages whose images the template is given as parts.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PartsIn {
    AllRoles,
    UserTurns,
    NoRole,
}

/// One strategy for passing images to a template.
#[derive(Clone, Copy)]
pub(super) struct TemplateImages<'a> {
    pub(super) slots: &'a ImageSlots<'a>,
    pub(super) parts_in: PartsIn,
}

impl TemplateImages<'_> {
    /// Turns the text of messages into lists of parts, cut at the tags.
    pub(super) fn split_into_parts(self, variables: &mut Map<String, Value>) {
        for message in variables.get_mut("messages").and_then(Value::as_array_mut).into_iter().flatten() {
            let takes_parts = self.parts_in == PartsIn::AllRoles
                || (self.parts_in == PartsIn::UserTurns && message["role"] == "user");
            if let Some(parts) = message["content"].as_str().filter(|_| takes_parts).and_then(|text| self.parts(text)) {
                message["content"] = parts;
            }
        }
    }

    /// `None` for a text that has no images.
    fn parts(self, text: &str) -> Option<Value> {
        let text_part = |text: &str| (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
        let mut parts = Vec::new();
        let mut copied = 0;
        for (tag, _) in self.slots.tags_in(text) {
            parts.extend(text_part(&text[copied..tag.start]));
            parts.push(json!({"type": "image"}));
            copied = tag.end;
        }
        (copied > 0).then(|| parts.into_iter().chain(text_part(&text[copied..])).collect())
    }
}

/// Replaces each image marker and tag in a rendered prompt with that image's text. Also returns the image indexes in
/// prompt order. Fails if any image is missing from the prompt.
pub(super) fn write_out(text: &str, slots: &ImageSlots<'_>) -> Result<(String, Vec<usize>), ApiError> {
    let marker = slots.tokens.marker.as_str();
    let tags = slots.tags_in(text);
    let mut is_tagged = vec![false; slots.images.len()];
    for &(_, index) in &tags {
        is_tagged[index] = true;
    }
    // The other images went to the template as parts. A client's own copy of the marker is escaped, so it is not found.
    let as_parts: Vec<usize> = (0..slots.images.len()).filter(|&index| !is_tagged[index]).collect();
    let markers: Vec<usize> = text.match_indices(marker).map(|(start, _)| start).collect();
    if markers.len() != as_parts.len() {
        return Err(match as_parts.first() {
            Some(&index) => {
                ApiError::invalid(&slots.images[index].param, "the model's chat template leaves this image out")
            }
            None => ApiError::invalid("messages", format!("the model's chat template writes `{marker}` for no image")),
        });
    }

    let for_markers =
        markers.into_iter().zip(as_parts).map(|(start, index)| (start..start + marker.len(), index, marker));
    let for_tags = tags.into_iter().map(|(tag, index)| (tag, index, slots.tokens.template_text.as_str()));
    let mut places: Vec<_> = for_markers.chain(for_tags).collect();
    places.sort_by_key(|(place, ..)| place.start);

    let mut written = String::with_capacity(text.len());
    let mut copied = 0;
    for (place, index, with_marker) in &places {
        written += &text[copied..place.start];
        written += &with_marker.replacen(marker, slots.images[*index].text(), 1);
        copied = place.end;
    }
    written += &text[copied..];
    Ok((written, places.into_iter().map(|(_, index, _)| index).collect()))
}
