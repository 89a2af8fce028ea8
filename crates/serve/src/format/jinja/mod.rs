//! The chat format of models that bring a Jinja template.

mod dialect;
mod emulation;
mod messages;
mod template;
mod tojson;

use std::borrow::Cow;
use std::sync::Arc;

use hilt_protocol::ApiError;
use hilt_protocol::conversation::{Conversation, ReasoningEffort, Role};
use serde_json::{Map, Value, json};

use self::dialect::Dialect;
use self::template::Template;
use super::markup::{CallSyntax, Markup, ThinkTags, Thinking};
use super::{ChatFormat, CheckLength, MakeParser};
use crate::config::{ReasoningParser, Settings, ToolParser};
use crate::grammar::GrammarBuilder;
use crate::text::Tokenizer;

/// Clients send these to every model, so they pass whether or not the template reads them.
pub(super) const COMMON_KWARGS: [&str; 5] =
    ["enable_thinking", "thinking", "reasoning_effort", "documents", "add_generation_prompt"];

type Escape = for<'a> fn(&Tokenizer, &'a str) -> Cow<'a, str>;

pub(crate) struct JinjaFormat {
    template: Template,
    /// `bos_token`, `eos_token` and their kind.
    named_tokens: Map<String, Value>,
    tokenizer: Arc<Tokenizer>,
    dialect: Dialect,
    /// How calls are read, if they are.
    syntax: Option<CallSyntax>,
    /// Whether Hilt writes tools, calls and results, because the template cannot.
    emulates_tools: bool,
    /// What to expect after a prompt that neither opens nor closes the reasoning.
    thinking: Thinking,
    think_tags: ThinkTags,
    allow_unused_kwargs: bool,
}

impl JinjaFormat {
    pub(crate) fn new(
        source: &str,
        named_tokens: Map<String, Value>,
        tokenizer: Arc<Tokenizer>,
        settings: &Settings,
    ) -> Result<Self, String> {
        let template = Template::new(source, settings.limits.max_template_steps)
            .map_err(|cause| format!("the chat template is broken: {cause}"))?;
        let dialect = Dialect::probe(&template, source, &named_tokens);
        let asked = match settings.tool_parser {
            ToolParser::Auto | ToolParser::None => None,
            ToolParser::Hermes => Some(CallSyntax::Hermes),
            ToolParser::Qwen3Coder => Some(CallSyntax::Qwen3Coder),
            ToolParser::Llama3 => Some(CallSyntax::Llama3),
            ToolParser::Mistral if dialect.syntax == Some(CallSyntax::MistralArgs) => dialect.syntax,
            ToolParser::Mistral => Some(CallSyntax::MistralList),
        };
        let (syntax, emulates_tools) = match (asked.or(dialect.syntax), asked) {
            _ if settings.tool_parser == ToolParser::None => (None, false),
            (Some(syntax), _) if dialect.describes_tools => (Some(syntax), false),
            (_, None | Some(CallSyntax::Hermes)) => (Some(CallSyntax::Hermes), true),
            _ => {
                return Err(
                    "this template tells the model of no tools, so --tool-parser needs a --chat-template that does"
                        .into(),
                );
            }
        };
        // A tag that is a control token would be dropped from the reply, so it counts even if the template lacks it.
        let is_known = |tag: &str| source.contains(tag) || tokenizer.control_id(tag).is_some();
        let found_tags = ThinkTags::ALL.into_iter().find(|tags| is_known(tags.open) || is_known(tags.close));
        let think_tags = match settings.reasoning_parser {
            ReasoningParser::Auto => found_tags.unwrap_or(ThinkTags::THINK),
            ReasoningParser::Mistral => ThinkTags::MISTRAL,
            _ => ThinkTags::THINK,
        };
        let thinking = match settings.reasoning_parser {
            ReasoningParser::Auto if found_tags.is_some() => Thinking::Optional,
            ReasoningParser::Auto | ReasoningParser::None => Thinking::Never,
            ReasoningParser::Think | ReasoningParser::Mistral => Thinking::Optional,
            ReasoningParser::DeepseekR1 => Thinking::Open,
        };
        tracing::info!(
            "chat format: a Jinja template; tool calls: {}{}; reasoning: {}",
            syntax.map_or("not parsed".into(), |syntax| format!("{syntax:?}")),
            if emulates_tools { ", described by Hilt" } else { "" },
            if thinking == Thinking::Never { "none" } else { think_tags.open },
        );
        let allow_unused_kwargs = settings.environment.allow_unused_template_kwargs;
        Ok(Self {
            template,
            named_tokens,
            tokenizer,
            dialect,
            syntax,
            emulates_tools,
            thinking,
            think_tags,
            allow_unused_kwargs,
        })
    }

    fn markup(&self, conversation: &Conversation, prompt: &[u32]) -> Markup {
        let vocabulary = self.tokenizer.vocabulary();
        let tail = prompt[prompt.len().saturating_sub(2 * self.think_tags.close.len())..]
            .iter()
            .flat_map(|&id| vocabulary.bytes(id));
        let tail: Vec<u8> = tail.copied().collect();
        let ends_with = |marker: &str| tail.trim_ascii_end().ends_with(marker.as_bytes());
        let thinking = match self.thinking {
            Thinking::Optional | Thinking::Open if ends_with(self.think_tags.close) => Thinking::Never,
            Thinking::Optional if ends_with(self.think_tags.open) => Thinking::Open,
            thinking => thinking,
        };
        Markup { thinking, think_tags: self.think_tags, syntax: self.syntax.filter(|_| !conversation.tools.is_empty()) }
    }

    fn variables(&self, conversation: &Conversation) -> Result<Map<String, Value>, ApiError> {
        let Conversation { messages, tools, documents, .. } = conversation;
        if documents.as_ref().is_some_and(|documents| !documents.is_empty()) && !self.template.reads("documents") {
            return Err(ApiError::invalid("documents", "the model's chat template never reads them"));
        }
        let messages = &messages::with_one_system_turn(messages, self.dialect);
        let mentions_tools = !tools.is_empty()
            || messages.iter().any(|message| message.role == Role::Tool || !message.tool_calls.is_empty());
        let mut variables = match self.emulates_tools && mentions_tools {
            true => messages::variables(
                &emulation::flatten(messages, tools, self.dialect.has_system_role),
                &[],
                self.dialect,
            ),
            false => messages::variables(messages, tools, self.dialect),
        };
        variables.extend(conversation.documents.as_ref().map(|documents| ("documents".into(), json!(documents))));
        variables.extend(conversation.reasoning_effort.map(|effort| ("reasoning_effort".into(), json!(effort))));
        if conversation.reasoning_effort == Some(ReasoningEffort::None) {
            variables.insert("enable_thinking".into(), false.into());
        }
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
        Ok(variables)
    }

    /// `variables` are all the client's.
    fn render_escaped(&self, mut variables: Map<String, Value>, escape: Escape) -> Result<String, ApiError> {
        variables.values_mut().for_each(|value| self.escape(value, escape));
        variables.extend(self.named_tokens.clone());
        self.template.render(&variables).map_err(|error| {
            if error.kind() == minijinja::ErrorKind::OutOfFuel {
                let cause = "the model's chat template takes too long over them; send fewer";
                return ApiError::invalid("messages", cause).past("max_template_steps");
            }
            let cause = error.detail().map_or_else(|| error.to_string(), str::to_owned);
            ApiError::invalid("messages", format!("the model's chat template refused them: {cause}"))
        })
    }

    fn escape(&self, value: &mut Value, escape: Escape) {
        match value {
            Value::String(text) => *text = escape(&self.tokenizer, text).into_owned(),
            Value::Array(items) => items.iter_mut().for_each(|item| self.escape(item, escape)),
            Value::Object(entries) => {
                entries.values_mut().for_each(|item| self.escape(item, escape));
                *entries = std::mem::take(entries)
                    .into_iter()
                    .map(|(key, item)| (escape(&self.tokenizer, &key).into(), item))
                    .collect();
            }
            _ => {}
        }
    }
}

impl ChatFormat for JinjaFormat {
    fn render(&self, conversation: &Conversation, check_length: CheckLength<'_>) -> Result<Vec<u32>, ApiError> {
        let variables = self.variables(conversation)?;
        let mut text = self.render_escaped(variables.clone(), Tokenizer::escape)?;
        check_length(&[&text])?;
        // Templates cut, join and wrap a client's strings, which could make a control token out of harmless pieces.
        let guarded = self.render_escaped(variables, Tokenizer::escape_all)?;
        if !self.tokenizer.controls_in(&text).eq(self.tokenizer.controls_in(&guarded)) {
            text = guarded;
        }
        if self.syntax.is_some() && conversation.tools.iter().any(|tool| !text.contains(&tool.name)) {
            return Err(ApiError::invalid("tools", "the model's chat template leaves them out of this conversation"));
        }
        self.tokenizer.encode(&text)
    }

    fn parser(&self, conversation: &Conversation, prompt: &[u32]) -> MakeParser {
        self.markup(conversation, prompt).parser(conversation, Arc::clone(&self.tokenizer))
    }

    fn grammar(
        &self,
        conversation: &Conversation,
        prompt: &[u32],
        builder: &mut GrammarBuilder<'_>,
    ) -> Result<String, ApiError> {
        if self.syntax.is_none() && conversation.tool_choice.is_forced() {
            return Err(ApiError::invalid(
                "tool_choice",
                "a call cannot be forced on a server with `--tool-parser none`",
            ));
        }
        Ok(self.markup(conversation, prompt).grammar(conversation, builder))
    }

    fn end_of_reasoning(&self) -> Option<Arc<[u32]>> {
        self.tokenizer.encode(self.think_tags.close).ok().filter(|_| self.thinking != Thinking::Never).map(Into::into)
    }
}
