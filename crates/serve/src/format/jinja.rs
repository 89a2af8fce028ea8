//! The chat format of models that bring a Jinja template.

use std::sync::Arc;

use hilt_protocol::ApiError;
use hilt_protocol::conversation::{Conversation, Message, Role};
use serde_json::{Map, Value, json};

use super::template::Template;
use super::{ChatFormat, PlainParser, ReplyParser};
use crate::text::{Detokenizer, Tokenizer};

/// Clients send these to every model, so they pass whether or not the template reads them.
const COMMON_KWARGS: [&str; 5] =
    ["enable_thinking", "thinking", "reasoning_effort", "documents", "add_generation_prompt"];

pub(crate) struct JinjaFormat {
    template: Template,
    /// `bos_token`, `eos_token` and their kind.
    named_tokens: Map<String, Value>,
    tokenizer: Arc<Tokenizer>,
    knows_developer_role: bool,
    allow_unused_kwargs: bool,
}

impl JinjaFormat {
    pub(crate) fn new(
        source: &str,
        named_tokens: Map<String, Value>,
        tokenizer: Arc<Tokenizer>,
        allow_unused_kwargs: bool,
    ) -> Result<Self, minijinja::Error> {
        let knows_developer_role = source.contains("'developer'") || source.contains("\"developer\"");
        Ok(Self {
            template: Template::new(source)?,
            named_tokens,
            tokenizer,
            knows_developer_role,
            allow_unused_kwargs,
        })
    }

    fn variables(&self, conversation: &Conversation) -> Result<Map<String, Value>, ApiError> {
        let mut variables = conversation.template_options.clone();
        variables.insert("add_generation_prompt".into(), conversation.add_generation_prompt.into());
        for (name, value) in &conversation.template_kwargs {
            let param = format!("chat_template_kwargs.{name}");
            if name == "messages" || name == "tools" || self.named_tokens.contains_key(name) {
                return Err(ApiError::invalid(&param, "this variable is the server's to set"));
            }
            if !(self.allow_unused_kwargs || self.template.reads(name) || COMMON_KWARGS.contains(&name.as_str())) {
                return Err(ApiError::invalid(&param, "the model's chat template never reads this variable"));
            }
            variables.insert(name.clone(), value.clone());
        }
        variables
            .insert("messages".into(), conversation.messages.iter().map(|message| self.message(message)).collect());

        // Everything so far is the client's.
        variables.values_mut().for_each(|value| self.escape(value));
        variables.extend(self.named_tokens.clone());
        Ok(variables)
    }

    fn message(&self, message: &Message) -> Value {
        let role = match message.role {
            Role::Developer if self.knows_developer_role => "developer",
            Role::System | Role::Developer => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
        };
        let mut value = json!({"role": role, "content": message.content});
        if let Some(name) = &message.name {
            value["name"] = name.as_str().into();
        }
        value
    }

    fn escape(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.tokenizer.escape(text).into_owned(),
            Value::Array(items) => items.iter_mut().for_each(|item| self.escape(item)),
            Value::Object(entries) => {
                entries.values_mut().for_each(|item| self.escape(item));
                *entries = std::mem::take(entries)
                    .into_iter()
                    .map(|(key, item)| (self.tokenizer.escape(&key).into(), item))
                    .collect();
            }
            _ => {}
        }
    }
}

impl ChatFormat for JinjaFormat {
    fn render(
        &self,
        conversation: &Conversation,
        check_length: &dyn Fn(usize) -> Result<(), ApiError>,
    ) -> Result<Vec<u32>, ApiError> {
        let text = self.template.render(&self.variables(conversation)?).map_err(|error| {
            let cause = error.detail().map_or_else(|| error.to_string(), str::to_owned);
            ApiError::invalid("messages", format!("the model's chat template refused them: {cause}"))
        })?;
        check_length(text.len())?;
        self.tokenizer.encode(&text)
    }

    fn parser(&self, skip_control_tokens: bool) -> Box<dyn ReplyParser> {
        Box::new(PlainParser {
            tokenizer: Arc::clone(&self.tokenizer),
            detokenizer: Detokenizer::at_start(),
            skip_control_tokens,
        })
    }
}
