//! The chat format of models that bring a Jinja template.

mod call_ids;
mod dialect;
mod emulation;
mod escaping;
mod images;
mod markers;
mod messages;
mod named;
mod pair;
mod past_calls;
mod prefill;
mod probe;
mod python;
mod reasoning;
mod system_tools;
mod template;
mod tool_guide;
mod tool_search;
mod tool_support;

use std::sync::Arc;

use hilt_protocol::ApiError;
use hilt_protocol::conversation::{Conversation, Message, ReasoningEffort, Role, Tool};
use serde_json::{Map, Value, json};

use self::dialect::Dialect;
use self::escaping::{Escape, Escaper};
use self::images::{PartsIn, TemplateImages};
pub(crate) use self::pair::PairTemplate;
use self::prefill::Tag;
use self::probe::{PROBE_DESCRIPTION, Prober, probe_tool};
use self::template::Template;
use self::tool_support::ToolSupport;
use super::continuation::{self, Continuation};
use super::markup::{CallSyntax, Markup, ThinkTags, Thinking};
use super::{ChatFormat, ImageSlots, MakeParser};
use crate::config::Settings;
use crate::grammar::GrammarBuilder;
use crate::text::{ESCAPE, Markers, TextLimits, Tokenizer};

/// Template kwargs that clients send to every model, so they are accepted even if the template never reads them.
pub(super) const COMMON_KWARGS: [&str; 5] =
    ["enable_thinking", "thinking", "reasoning_effort", "documents", "add_generation_prompt"];

/// How many trailing prompt tokens are searched for the final marker, which may take one token per byte.
const TAIL_TOKENS: usize = 32;

/// What all the templates of a model share.
pub(crate) struct TemplateModel {
    pub(crate) tokenizer: Arc<Tokenizer>,
    /// Named special tokens, such as `bos_token` and `eos_token`.
    pub(crate) named_tokens: Map<String, Value>,
    /// The tokens that the model's files name as markers, special or not.
    pub(crate) declared_markers: Vec<String>,
    /// The source text of all the model's templates.
    pub(crate) sources: String,
}

/// Which requests a template is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TemplateRole {
    Only,
    /// Requests without tools, when the model also has a `tool_use` template.
    Default,
    /// Requests with tools.
    ToolUse,
}

pub(crate) struct JinjaFormat {
    template: Template,
    /// Named special tokens, such as `bos_token` and `eos_token`.
    named_tokens: Map<String, Value>,
    tokenizer: Arc<Tokenizer>,
    markers: Markers,
    role: TemplateRole,
    dialect: Dialect,
    /// The syntax that tool calls are parsed in, or `None` if they are not parsed.
    syntax: Option<&'static CallSyntax>,
    tool_support: ToolSupport,
    /// What to expect after a prompt that neither opens nor closes the reasoning.
    thinking: Thinking,
    think_tags: ThinkTags,
    allow_unused_kwargs: bool,
}

impl JinjaFormat {
    pub(crate) fn new(
        source: &str,
        role: TemplateRole,
        model: &TemplateModel,
        settings: &Settings,
    ) -> Result<Self, String> {
        let template = Template::new(source, settings.limits.max_template_steps)
            .map_err(|cause| format!("the chat template is broken: {cause}"))?;
        let prober =
            Prober { template: &template, role, named_tokens: &model.named_tokens, tokenizer: &model.tokenizer };
        let probed = prober.dialect(source);
        let (syntax, tool_support) = tool_support::choose(settings.tool_parser, probed, role)?;
        let dialect = tool_support::adapt(probed, syntax);

        let written = prober.sample(probed) + &prober.sample(dialect) + &model.sources;
        let markers =
            model.tokenizer.markers(|token| markers::is_turn_marker(token, &written, &model.declared_markers));
        let markers = markers.map_err(|cause| cause.to_string())?;

        let (think_tags, thinking) =
            reasoning::choose(settings.reasoning_parser, source, &model.tokenizer, dialect, syntax);
        let written_by_hilt = match tool_support {
            ToolSupport::Native if dialect.tools_in_text.is_some() => ", described by Hilt",
            ToolSupport::Native if dialect.calls_in_text.is_none() => "",
            ToolSupport::Native | ToolSupport::DescriptionsOnly => ", with past calls written by Hilt",
            ToolSupport::Emulated => ", described by Hilt",
        };
        tracing::info!(
            "chat format: a Jinja template; tool calls: {}{written_by_hilt}; reasoning: {}",
            syntax.map_or("not parsed", |syntax| syntax.name),
            if thinking == Thinking::Never { "none" } else { think_tags.open },
        );
        let allow_unused_kwargs = settings.environment.allow_unused_template_kwargs;
        let named_tokens = model.named_tokens.clone();
        let tokenizer = Arc::clone(&model.tokenizer);
        Ok(Self {
            template,
            named_tokens,
            tokenizer,
            markers,
            role,
            dialect,
            syntax,
            tool_support,
            thinking,
            think_tags,
            allow_unused_kwargs,
        })
    }

    /// The tokens that end the model's turn after its tool calls. The model's files do not always list them as EOS.
    pub(crate) fn eos_tokens(&self) -> impl Iterator<Item = u32> {
        let texts = self.syntax.iter().flat_map(|syntax| syntax.stop_tokens);
        texts.filter_map(|text| self.tokenizer.token_id(text))
    }

    fn markup(&self, conversation: &Conversation, prompt: &[u32]) -> Markup {
        let vocabulary = self.tokenizer.vocabulary();
        let tail = prompt[prompt.len().saturating_sub(TAIL_TOKENS)..].iter().flat_map(|&id| vocabulary.bytes(id));
        let tail: Vec<u8> = tail.copied().collect();
        let ends_with = |marker: &str| tail.trim_ascii_end().ends_with(marker.as_bytes());
        let thinking = match self.thinking {
            Thinking::Optional | Thinking::Open if ends_with(self.think_tags.close) => Thinking::Closed,
            Thinking::Optional if ends_with(&self.think_tags.opening()) => Thinking::Open,
            thinking => thinking,
        };
        let thinking = match Continuation::of(conversation) {
            None => thinking,
            Some(continued) if self.unfinished_reasoning(continued).is_some() => Thinking::Open,
            Some(_) => Thinking::Never,
        };
        Markup {
            turn_header: self
                .dialect
                .syntax
                .and_then(|syntax| syntax.turn_header)
                .filter(|header| ends_with(header.turn_end)),
            thinking,
            think_tags: self.think_tags,
            syntax: self.syntax.filter(|_| !conversation.tools.is_empty()),
        }
    }

    /// The reasoning so far, if the reply continues it.
    fn unfinished_reasoning<'a>(&self, continued: Continuation<'a>) -> Option<&'a str> {
        match continued {
            _ if self.thinking == Thinking::Never => None,
            Continuation::Reasoning(reasoning) => Some(reasoning),
            Continuation::Text(message) => {
                prefill::open_reasoning(message, &self.think_tags.opening(), self.think_tags.close)
            }
        }
    }

    /// Whether the template, which usually describes tools, has left them out of `text`. A system message can make it do
    /// so, as SmolLM3's `/system_override` does, and so can a template's variables.
    fn has_dropped_tools(
        &self,
        text: &str,
        conversation: &Conversation,
        messages: &[Message],
        limits: &TextLimits<'_>,
    ) -> Result<bool, ApiError> {
        let tools = &conversation.tools;
        let relies_on_template =
            self.syntax.is_some() && self.tool_support != ToolSupport::Emulated && self.dialect.describes_tools;
        if tools.is_empty() || !relies_on_template || tool_search::surely_describes(text, tools, messages) {
            return Ok(false);
        }
        // The search was inconclusive, so render the same instructions with a tool that is easy to find.
        let instructions = messages.first().filter(|first| messages::instructs(first));
        let history: Vec<_> = instructions.cloned().into_iter().chain([Message::new(Role::User, "text")]).collect();
        let mut variables = self.variables(conversation, &history, &[probe_tool()], self.tool_support)?;
        messages::wrap_in_parts(&mut variables, self.dialect);
        variables.extend(self.named_tokens.clone());
        let probed = self.template.render(&variables, limits.max_bytes, limits);
        Ok(probed.is_ok_and(|text| !text.contains(PROBE_DESCRIPTION)))
    }

    /// `messages` and `tools` stand in for the conversation's own.
    fn variables(
        &self,
        conversation: &Conversation,
        messages: &[Message],
        tools: &[Tool],
        tool_support: ToolSupport,
    ) -> Result<Map<String, Value>, ApiError> {
        let documents = &conversation.documents;
        if documents.as_ref().is_some_and(|documents| !documents.is_empty()) && !self.template.reads("documents") {
            return Err(ApiError::invalid("documents", "the model's chat template never reads them"));
        }
        let mentions_tools = !tools.is_empty()
            || messages.iter().any(|message| message.role == Role::Tool || !message.tool_calls.is_empty());
        let mut variables = if tool_support == ToolSupport::Native || !mentions_tools {
            messages::variables(messages, tools, self.dialect)
        } else {
            let template_describes_tools = tool_support == ToolSupport::DescriptionsOnly;
            // A template that is only for tools may fail without them, so it gets them even if it does not show them.
            let template_gets_tools = template_describes_tools || self.role == TemplateRole::ToolUse;
            let to_describe = if template_describes_tools { &[] } else { tools };
            let flat = emulation::flatten(messages, to_describe, self.dialect.has_system_role);
            messages::variables(&flat, if template_gets_tools { tools } else { &[] }, self.dialect)
        };
        variables.extend(conversation.documents.as_ref().map(|documents| ("documents".into(), json!(documents))));
        variables.extend(conversation.reasoning_effort.map(|effort| ("reasoning_effort".into(), json!(effort))));
        if let Some(effort) = conversation.reasoning_effort {
            variables.insert("enable_thinking".into(), (effort != ReasoningEffort::None).into());
        }
        variables.insert("add_generation_prompt".into(), conversation.add_generation_prompt.into());
        for (name, value) in &conversation.template_kwargs {
            let param = format!("chat_template_kwargs.{name}");
            let holds_tools =
                name == "tools" || (name == "xml_tools" && self.dialect.wants_xml_tools && !tools.is_empty());
            if name == "messages" || holds_tools || self.named_tokens.contains_key(name) {
                return Err(ApiError::invalid(&param, "this variable is the server's to set"));
            }
            if !(self.allow_unused_kwargs || self.template.reads(name) || COMMON_KWARGS.contains(&name.as_str())) {
                return Err(ApiError::invalid(&param, "the model's chat template never reads this variable"));
            }
            variables.insert(name.clone(), value.clone());
        }
        // The templates of DeepSeek V3.1 and Kimi K2.5 use another name for `enable_thinking`.
        if let Some(is_on) = variables.get("enable_thinking").cloned()
            && !self.template.reads("enable_thinking")
        {
            variables.entry("thinking").or_insert(is_on);
        }
        if conversation.continue_final_message {
            variables.insert("add_generation_prompt".into(), false.into());
        }
        Ok(variables)
    }

    /// The prompt's text, with the markers that the client wrote escaped.
    fn text(
        &self,
        conversation: &Conversation,
        images: Option<TemplateImages<'_>>,
        limits: &TextLimits<'_>,
    ) -> Result<String, ApiError> {
        let render = |messages: &[Message]| self.render_messages(conversation, messages, images, limits);
        let messages = &conversation.messages;
        let tag = Tag::new();
        let up_to_end_of_text = || {
            let cause = "the model's chat template leaves out the end of the last one, so it cannot be continued";
            tag.cut(render(&tag.after_text(messages))?).ok_or_else(|| ApiError::invalid("messages", cause))
        };
        match Continuation::of(conversation) {
            None => render(messages),
            Some(Continuation::Reasoning(reasoning)) if self.thinking != Thinking::Never => {
                match tag.cut(render(&tag.after_reasoning(messages))?) {
                    Some(text) => Ok(text),
                    // Many templates write no reasoning in history.
                    None => {
                        let text = up_to_end_of_text()?;
                        limits.check_bytes(text.len() + reasoning.len())?;
                        Ok(format!("{text}{}\n{}", self.think_tags.opening(), self.markers.escape(reasoning)))
                    }
                }
            }
            Some(_) => up_to_end_of_text(),
        }
    }

    fn render_messages(
        &self,
        conversation: &Conversation,
        messages: &[Message],
        images: Option<TemplateImages<'_>>,
        limits: &TextLimits<'_>,
    ) -> Result<String, ApiError> {
        let messages = &messages::with_one_system_turn(messages, self.dialect);
        let render = |tool_support: ToolSupport| {
            limits.check_cancelled()?;
            let variables = self.variables(conversation, messages, &conversation.tools, tool_support)?;
            self.render_escaped(variables, images, limits)
        };
        let text = render(self.tool_support)?;
        if !self.has_dropped_tools(&text, conversation, messages, limits)? {
            return Ok(text);
        }
        // Hilt describes the tools itself, and it can ask only for Hermes calls.
        if self.syntax != Some(&CallSyntax::HERMES) {
            return Err(tools_left_out());
        }
        render(ToolSupport::Emulated)
    }

    /// Renders the template so that no string in `variables` can be tokenized as a marker.
    fn render_escaped(
        &self,
        variables: Map<String, Value>,
        images: Option<TemplateImages<'_>>,
        limits: &TextLimits<'_>,
    ) -> Result<String, ApiError> {
        let escaper = Escaper { markers: &self.markers, limits };
        let render = |mut variables: Map<String, Value>, escape: Escape, max_bytes: usize| {
            for value in variables.values_mut() {
                escaper.escape_value(value, escape)?;
            }
            messages::write_markup(&mut variables, self.dialect);
            if let Some(images) = images {
                images.split_into_parts(&mut variables);
            }
            messages::wrap_in_parts(&mut variables, self.dialect);
            variables.extend(self.named_tokens.clone());
            self.template.render(&variables, max_bytes, limits)
        };
        if !escaper.check_openers(&variables)? {
            // Both ways of escaping give the same strings, so a second rendering would give the same text.
            return render(variables, Markers::escape, limits.max_bytes);
        }
        let text = render(variables.clone(), Markers::escape, limits.max_bytes)?;
        // Templates cut, join and wrap a client's strings, which could make a marker out of harmless pieces. In the
        // second rendering, every byte may have an escape after it.
        let guarded = render(variables, Markers::escape_all, limits.max_bytes.saturating_mul(1 + ESCAPE.len()))?;
        Ok(if self.markers.spelled_in(&text).eq(self.markers.spelled_in(&guarded)) { text } else { guarded })
    }

    fn tokenize(&self, text: &str, tools: &[Tool], limits: &TextLimits<'_>) -> Result<Vec<u32>, ApiError> {
        if self.syntax.is_some() && !tools.is_empty() && !tool_search::names_every_tool(text, tools) {
            return Err(tools_left_out());
        }
        let mut ids = Vec::new();
        self.tokenizer.encode_into(text, &self.markers, limits, &mut ids)?;
        Ok(ids)
    }
}

fn tools_left_out() -> ApiError {
    ApiError::invalid("tools", "the model's chat template leaves them out of this conversation")
}

impl ChatFormat for JinjaFormat {
    fn render(&self, conversation: &Conversation, limits: &TextLimits<'_>) -> Result<Vec<u32>, ApiError> {
        self.tokenize(&self.text(conversation, None, limits)?, &conversation.tools, limits)
    }

    fn render_with_images(
        &self,
        conversation: &Conversation,
        slots: &ImageSlots<'_>,
        limits: &TextLimits<'_>,
    ) -> Result<(Vec<u32>, Vec<usize>), ApiError> {
        let render = |parts_in: PartsIn| {
            let text = self.text(conversation, Some(TemplateImages { slots, parts_in }), limits)?;
            images::write_out(&text, slots)
        };
        let (text, order) =
            render(PartsIn::AllRoles).or_else(|_| render(PartsIn::UserTurns)).or_else(|_| render(PartsIn::NoRole))?;
        Ok((self.tokenize(&text, &conversation.tools, limits)?, order))
    }

    fn parser(&self, conversation: &Conversation, prompt: &[u32]) -> MakeParser {
        let parser = self.markup(conversation, prompt).parser(conversation, Arc::clone(&self.tokenizer));
        let has_begun = |continued| self.unfinished_reasoning(continued).is_none_or(|text| !text.trim().is_empty());
        if !Continuation::of(conversation).is_some_and(has_begun) {
            return parser;
        }
        // Feed the parser a word first, so that it keeps the leading space of the reply's first token.
        continuation::after_reading(parser, self.tokenizer.encode("a").unwrap_or_default())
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
        if Continuation::of(conversation).is_some_and(|continued| self.unfinished_reasoning(continued).is_none()) {
            continuation::check_text_may_go_on(conversation)?;
        }
        Ok(self.markup(conversation, prompt).grammar(conversation, builder))
    }

    fn end_of_reasoning(&self) -> Option<Arc<[u32]>> {
        self.tokenizer.encode(self.think_tags.close).ok().filter(|_| self.thinking != Thinking::Never).map(Into::into)
    }
}
