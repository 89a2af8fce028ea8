//! Tells small prompts from large ones before any work is done on them.

use serde_json::Value;

use crate::pipeline::Prompt;

/// The templating cost of a message or a JSON value beyond its text, in equivalent bytes of text.
const BYTES_PER_MESSAGE: usize = 256;
const BYTES_PER_VALUE: usize = 16;
/// An image counts for little, since only its header is read at this stage.
const BYTES_PER_IMAGE: usize = 4 << 10;

/// About how many bytes of text the prompts come to. It stops counting soon after `enough`, so it is always quick.
pub(crate) fn estimate_bytes(prompts: &[Prompt], enough: usize) -> usize {
    let mut count = ByteCounter { bytes: 0, enough };
    for prompt in prompts {
        count.add_prompt(prompt);
    }
    count.bytes
}

struct ByteCounter {
    bytes: usize,
    enough: usize,
}

impl ByteCounter {
    /// Adds to the count. Returns `None` once the count is high enough to stop.
    fn add(&mut self, bytes: usize) -> Option<()> {
        self.bytes += bytes;
        (self.bytes <= self.enough).then_some(())
    }

    fn add_prompt(&mut self, prompt: &Prompt) -> Option<()> {
        let conversation = match prompt {
            Prompt::Text { text, .. } => return self.add(text.len()),
            Prompt::Tokens(tokens) => return self.add(tokens.len()),
            Prompt::Chat { conversation, .. } | Prompt::Rendered { conversation, .. } => conversation,
        };
        for message in &conversation.messages {
            self.add(BYTES_PER_MESSAGE + message.content.len())?;
            self.add(
                [&message.name, &message.reasoning, &message.tool_call_id].into_iter().flatten().map(String::len).sum(),
            )?;
            self.add(BYTES_PER_IMAGE * message.images.len())?;
            for call in &message.tool_calls {
                self.add(BYTES_PER_MESSAGE + call.id.len() + call.name.len() + call.arguments.len())?;
            }
        }
        for tool in &conversation.tools {
            self.add(BYTES_PER_MESSAGE + tool.description.as_ref().map_or(0, String::len))?;
        }
        let schemas = conversation.tools.iter().filter_map(|tool| tool.parameters.as_ref());
        for value in schemas.chain(conversation.documents.iter().flatten()).chain(conversation.template_kwargs.values())
        {
            self.add_value(value)?;
        }
        match &conversation.response_format {
            Some(hilt_protocol::conversation::ResponseFormat::JsonSchema { schema, .. }) => self.add_value(schema),
            _ => Some(()),
        }
    }

    fn add_value(&mut self, value: &Value) -> Option<()> {
        self.add(BYTES_PER_VALUE + value.as_str().map_or(0, str::len))?;
        for item in value.as_array().into_iter().flatten() {
            self.add_value(item)?;
        }
        for (key, item) in value.as_object().into_iter().flatten() {
            self.add(key.len())?;
            self.add_value(item)?;
        }
        Some(())
    }
}
