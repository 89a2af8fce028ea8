//! A model's templates by name. `transformers` takes `tool_use` for a request that has tools, and else `default`.

use std::sync::Arc;

use hilt_protocol::ApiError;
use hilt_protocol::conversation::Conversation;

use super::JinjaFormat;
use super::tool_support::ToolSupport;
use crate::format::{ChatFormat, ImageSlots, MakeParser};
use crate::grammar::GrammarBuilder;
use crate::text::TextLimits;

pub(super) struct NamedTemplates {
    pub(super) default: Option<JinjaFormat>,
    pub(super) tool_use: JinjaFormat,
}

impl NamedTemplates {
    fn pick(&self, conversation: &Conversation) -> &JinjaFormat {
        self.default.as_ref().filter(|_| conversation.tools.is_empty()).unwrap_or(&self.tool_use)
    }

    fn pick_for_prompt(&self, conversation: &Conversation) -> Result<&JinjaFormat, ApiError> {
        if self.default.is_none() && conversation.tools.is_empty() {
            return Err(ApiError::invalid("tools", "this model has only a `tool_use` chat template, which needs some"));
        }
        Ok(self.pick(conversation))
    }
}

impl ChatFormat for NamedTemplates {
    fn render(&self, conversation: &Conversation, limits: &TextLimits<'_>) -> Result<Vec<u32>, ApiError> {
        self.pick_for_prompt(conversation)?.render(conversation, limits)
    }

    fn render_with_images(
        &self,
        conversation: &Conversation,
        slots: &ImageSlots<'_>,
        limits: &TextLimits<'_>,
    ) -> Result<(Vec<u32>, Vec<usize>), ApiError> {
        self.pick_for_prompt(conversation)?.render_with_images(conversation, slots, limits)
    }

    fn parser(&self, conversation: &Conversation, prompt: &[u32]) -> MakeParser {
        self.pick(conversation).parser(conversation, prompt)
    }

    fn grammar(
        &self,
        conversation: &Conversation,
        prompt: &[u32],
        builder: &mut GrammarBuilder<'_>,
    ) -> Result<String, ApiError> {
        self.pick(conversation).grammar(conversation, prompt, builder)
    }

    fn end_of_reasoning(&self) -> Option<Arc<[u32]>> {
        self.tool_use.end_of_reasoning().or_else(|| self.default.as_ref()?.end_of_reasoning())
    }
}

impl JinjaFormat {
    /// The format of a model that has this `tool_use` template, and perhaps a default one.
    pub(crate) fn for_tools_beside(self, default: Option<Self>) -> Box<dyn ChatFormat> {
        match default {
            // Hilt cannot parse the calls of the `tool_use` template. With the default template, it can prompt for a
            // syntax that it parses.
            Some(default) if self.tool_support != ToolSupport::Native && self.dialect.writes_calls => {
                tracing::warn!("the `tool_use` template writes calls in an unknown way, so it is not used");
                Box::new(default)
            }
            default => Box::new(NamedTemplates { default, tool_use: self }),
        }
    }
}
