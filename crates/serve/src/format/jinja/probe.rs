//! Detects a template's dialect by rendering small test conversations.

use hilt_protocol::conversation::{Message, Role, Tool, ToolCall};
use serde_json::{Map, Value, json};

use super::call_ids::CallIndex;
use super::dialect::Dialect;
use super::template::Template;
use super::{TemplateRole, messages, system_tools};
use crate::format::markup::{CallSyntax, indexed_id};
use crate::text::{TextLimits, Tokenizer};

/// The name of [`probe_tool`].
const PROBE_NAME: &str = "probe";
/// The description of [`probe_tool`].
pub(super) const PROBE_DESCRIPTION: &str = "PROBE_TOOL";

/// Runs a template on made-up conversations.
pub(super) struct Prober<'a> {
    pub(super) template: &'a Template,
    pub(super) role: TemplateRole,
    pub(super) named_tokens: &'a Map<String, Value>,
    pub(super) tokenizer: &'a Tokenizer,
}

impl Prober<'_> {
    /// Renders a conversation. Returns an empty string if the template rejects it.
    fn render(&self, dialect: Dialect, history: &[Message], tools: &[Tool]) -> String {
        // A `tool_use` template is never run without tools, and may fail if it is.
        let some_tools = [probe_tool()];
        let tools = if self.role == TemplateRole::ToolUse { &some_tools } else { tools };
        let mut variables = self.named_tokens.clone();
        variables.insert("add_generation_prompt".into(), true.into());
        variables.extend(messages::variables(history, tools, dialect));
        messages::write_markup(&mut variables, dialect);
        messages::wrap_in_parts(&mut variables, dialect);
        let limits = &TextLimits::NONE;
        self.template.render(&variables, limits.max_bytes, limits).unwrap_or_default()
    }

    /// What the template writes for turns of every role.
    pub(super) fn sample(&self, dialect: Dialect) -> String {
        let turn = |role: Role| vec![Message::new(role, "text")];
        let chat = [turn(Role::User), turn(Role::Assistant), turn(Role::User)].concat();
        let mut sample = self.render(dialect, &chat, &[]);
        for role in [Role::System, Role::Developer] {
            sample += &self.render(dialect, &[turn(role), turn(Role::User)].concat(), &[]);
        }
        sample + &self.render(dialect, &[turn(Role::User), exchange(1)].concat(), &[probe_tool()])
    }

    /// `source` is the template's text.
    pub(super) fn dialect(&self, source: &str) -> Dialect {
        let render = |dialect: Dialect, history: &[Message], tools: &[Tool]| self.render(dialect, history, tools);
        let user = Message::new(Role::User, "PROBE_USER");
        let tools = [probe_tool()];
        let renders_calls = |dialect: Dialect, count: usize| {
            let text = render(dialect, &[vec![user.clone()], exchange(count)].concat(), &tools);
            let (_, after_user) = text.rsplit_once("PROBE_USER")?;
            (after_user.matches("PROBE_ARGUMENT").count() == count).then(|| after_user.to_owned())
        };

        let first_turn = |dialect: Dialect| render(dialect, std::slice::from_ref(&user), &tools);
        let is_for_phi = source.contains(system_tools::MARKER);
        let keeps_text = |wants_parts: bool| {
            render(Dialect { wants_parts, ..Dialect::default() }, std::slice::from_ref(&user), &[])
                .contains("PROBE_USER")
        };
        let basic = Dialect { wants_parts: !keeps_text(false) && keeps_text(true), ..Dialect::default() };
        let places_for_tools = [
            basic,
            Dialect { wants_xml_tools: true, ..basic },
            Dialect {
                wants_system_tools: is_for_phi,
                calls_in_text: is_for_phi.then_some(&CallSyntax::PHI4_MINI),
                ..basic
            },
        ];
        let plain = places_for_tools.into_iter().find(|&dialect| first_turn(dialect).contains(PROBE_NAME));
        let plain = plain.unwrap_or(basic);
        let takes_reply = |text: &str| {
            let history = [user.clone(), Message::new(Role::Assistant, text), user.clone()];
            !render(plain, &history, &[]).is_empty()
        };
        let plain = Dialect { wants_text_in_replies: !takes_reply("") && takes_reply(" "), ..plain };
        let variants = [(false, false), (false, true), (true, false), (true, true)];
        let variants = variants.map(|(wants_text_arguments, wants_short_ids)| Dialect {
            wants_text_arguments,
            wants_short_ids,
            ..plain
        });
        let (dialect, call) =
            variants.into_iter().find_map(|variant| Some((variant, renders_calls(variant, 1)?))).unzip();
        let system = Message::new(Role::System, "PROBE_SYSTEM");
        let keeps_system = |history: &[&Message]| {
            let text = render(plain, &history.iter().copied().cloned().collect::<Vec<_>>(), &[]);
            text.matches("PROBE_SYSTEM").count()
                >= history.iter().filter(|message| message.role == Role::System).count()
        };
        let answer = Message::new(Role::Assistant, "answer");
        let takes_interruption = |dialect: Dialect| {
            let history = [vec![user.clone()], exchange(1), vec![Message::new(Role::User, "PROBE_LATER")]];
            render(dialect, &history.concat(), &tools).contains("PROBE_LATER")
        };
        let writes_reasoning = |wants_thinking_chunks: bool| {
            let mut reply = answer.clone();
            reply.reasoning = Some("PROBE_REASONING".into());
            let text = render(Dialect { wants_thinking_chunks, ..plain }, &[user.clone(), reply, user.clone()], &[]);
            // A template that does not know chunks may print their list, with its keys in quotes.
            text.contains("PROBE_REASONING") && !text.contains("'thinking'") && !text.contains("\"thinking\"")
        };
        let with_tools = first_turn(plain);
        let syntax = match &call {
            Some(call) => CallSyntax::of(call, PROBE_NAME),
            None => self.syntax_without_calls(source, &with_tools),
        };
        let mut reasoned = answer.clone();
        reasoned.reasoning = Some("reasoning".into());
        let is_for_kimi = syntax == Some(&CallSyntax::KIMI_K2);
        Dialect {
            call_index: dialect.filter(|_| is_for_kimi).map(|dialect| self.call_index(dialect)),
            has_unspaced_reasoning: render(plain, &[user.clone(), reasoned], &[]).contains("</think>answer"),
            wants_reply_to_results: dialect.is_some_and(|dialect| !takes_interruption(dialect)),
            wants_thinking_chunks: !writes_reasoning(false) && writes_reasoning(true),
            has_system_role: keeps_system(&[&system, &user]),
            wants_one_system_turn: !keeps_system(&[&system, &system, &user])
                || !keeps_system(&[&system, &user, &answer, &system, &user]),
            has_developer_role: source.contains("'developer'") || source.contains("\"developer\""),
            describes_tools: with_tools.contains(PROBE_DESCRIPTION),
            names_tools: with_tools.contains(PROBE_NAME),
            writes_calls: call.is_some(),
            syntax,
            wants_single_calls: dialect.is_some_and(|dialect| renders_calls(dialect, 2).is_none()),
            ..dialect.unwrap_or(plain)
        }
    }

    /// The call syntax of a model whose template renders no calls. It must be one that Hilt can render itself.
    ///
    /// `with_tools` is the template's output for a user turn and one tool.
    fn syntax_without_calls(&self, source: &str, with_tools: &str) -> Option<&'static CallSyntax> {
        let has_token = |syntax: &CallSyntax| self.tokenizer.token_id(syntax.open).is_some();
        if CallSyntax::of(with_tools, PROBE_NAME) == Some(&CallSyntax::HERMES) {
            Some(&CallSyntax::HERMES)
        } else if with_tools.contains(PROBE_DESCRIPTION) && has_token(&CallSyntax::LFM2) {
            Some(&CallSyntax::LFM2)
        } else {
            // DeepSeek V3's first template writes calls only for a turn whose content is `None`, and garbles most of
            // those. The distilled R1 models have much the same template, but their tokenizers lack its markers.
            let syntax = &CallSyntax::DEEPSEEK_V3;
            (source.contains(syntax.open) && has_token(syntax)).then_some(syntax)
        }
    }

    /// Detects how a Kimi template numbers its calls. It may ignore their ids and count them itself.
    fn call_index(&self, dialect: Dialect) -> CallIndex {
        let dialect = Dialect { call_index: Some(CallIndex::InConversation), ..dialect };
        let history = [vec![Message::new(Role::User, "text")], exchange(1), exchange(1)].concat();
        let text = self.render(dialect, &history, &[probe_tool()]);
        let mentions = |index: usize| text.matches(&indexed_id(PROBE_NAME, index)).count();
        if mentions(1) < mentions(0) { CallIndex::InTurn } else { CallIndex::InConversation }
    }
}

pub(super) fn probe_tool() -> Tool {
    let parameters =
        json!({"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]});
    Tool {
        name: PROBE_NAME.into(),
        description: Some(PROBE_DESCRIPTION.into()),
        parameters: Some(parameters),
        strict: false,
        input_grammar: None,
    }
}

/// A turn of `count` calls, and their results.
fn exchange(count: usize) -> Vec<Message> {
    let mut turn = Message::new(Role::Assistant, "");
    let mut results = Vec::new();
    for id in (0..count).map(|index| format!("a-long-probe-id-{index}")) {
        let mut result = Message::new(Role::Tool, "result");
        result.name = Some(PROBE_NAME.into());
        result.tool_call_id = Some(id.clone());
        results.push(result);
        turn.tool_calls.push(ToolCall { id, name: PROBE_NAME.into(), arguments: r#"{"a": "PROBE_ARGUMENT"}"#.into() });
    }
    [vec![turn], results].concat()
}
