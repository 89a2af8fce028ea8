//! What a template can be given, found out by trying it on small conversations.

use hilt_protocol::ApiError;
use hilt_protocol::conversation::{Message, Role, Tool, ToolCall};
use serde_json::{Map, Value, json};

use super::template::Template;
use super::{TemplateRole, messages};
use crate::format::markup::CallSyntax;
use crate::text::TextLimits;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Dialect {
    pub(super) has_system_role: bool,
    /// Whether it refuses or drops system turns when there are several.
    pub(super) wants_one_system_turn: bool,
    pub(super) has_developer_role: bool,
    /// Whether it ignores `tools`, and reads bare functions from `xml_tools`, as SmolLM3's first template does.
    pub(super) wants_xml_tools: bool,
    /// Whether it tells the model of the tools.
    pub(super) describes_tools: bool,
    /// Whether it gives at least their names.
    pub(super) names_tools: bool,
    /// Whether it writes past calls at all.
    pub(super) writes_calls: bool,
    /// How it writes them, if in a way that Hilt can read. If it writes none, how it tells the model to write them.
    pub(super) syntax: Option<CallSyntax>,
    /// Whether it wants arguments as a string, and not as an object.
    pub(super) wants_text_arguments: bool,
    /// Whether it wants call ids of nine letters and digits, as Mistral's do.
    pub(super) wants_short_ids: bool,
    /// Whether it refuses or drops a turn's second call.
    pub(super) wants_single_calls: bool,
    /// Whether it refuses a user's turn straight after a tool's result.
    pub(super) wants_reply_to_results: bool,
}

/// Runs a template on made-up conversations.
pub(super) struct Prober<'a> {
    pub(super) template: &'a Template,
    pub(super) role: TemplateRole,
    pub(super) named_tokens: &'a Map<String, Value>,
}

impl Prober<'_> {
    /// Gives an empty text if the template refuses.
    fn render(&self, dialect: Dialect, history: &[Message], tools: &[Tool]) -> String {
        self.try_render(dialect, history, tools, &TextLimits::NONE).unwrap_or_default()
    }

    fn try_render(
        &self,
        dialect: Dialect,
        history: &[Message],
        tools: &[Tool],
        limits: &TextLimits<'_>,
    ) -> Result<String, ApiError> {
        // Such a template is never run without tools, and may well fail then.
        let some_tools = [probe_tool()];
        let tools = if self.role == TemplateRole::ToolUse { &some_tools } else { tools };
        let mut variables = self.named_tokens.clone();
        variables.insert("add_generation_prompt".into(), true.into());
        variables.extend(messages::variables(history, tools, dialect));
        self.template.render(&variables, limits.max_bytes, limits)
    }

    /// Whether the template leaves the tools out of a conversation that starts with these instructions. If it refuses
    /// them, the answer is no, and rendering the real conversation will give the error.
    pub(super) fn drops_tools_after(&self, instructions: &Message, dialect: Dialect, limits: &TextLimits<'_>) -> bool {
        let history = [instructions.clone(), Message::new(Role::User, "PROBE_USER")];
        self.try_render(dialect, &history, &[probe_tool()], limits).is_ok_and(|text| !text.contains("PROBE_TOOL"))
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
}

fn probe_tool() -> Tool {
    let parameters =
        json!({"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]});
    Tool {
        name: "probe".into(),
        description: Some("PROBE_TOOL".into()),
        parameters: Some(parameters),
        strict: false,
        input_grammar: None,
    }
}

impl Dialect {
    pub(super) fn probe(prober: &Prober<'_>, source: &str) -> Self {
        let render = |dialect: Self, history: &[Message], tools: &[Tool]| prober.render(dialect, history, tools);
        let user = Message::new(Role::User, "PROBE_USER");
        let tools = [probe_tool()];
        let renders_calls = |dialect: Self, count: usize| {
            let text = render(dialect, &[vec![user.clone()], exchange(count)].concat(), &tools);
            let (_, after_user) = text.rsplit_once("PROBE_USER")?;
            (after_user.matches("PROBE_ARGUMENT").count() == count).then(|| after_user.to_owned())
        };

        let first_turn = |dialect: Self| render(dialect, std::slice::from_ref(&user), &tools);
        let with_xml_tools = Self { wants_xml_tools: true, ..Self::default() };
        let wants_xml_tools =
            !first_turn(Self::default()).contains("probe") && first_turn(with_xml_tools).contains("probe");
        let plain = Self { wants_xml_tools, ..Self::default() };
        let variants = [(false, false), (false, true), (true, false), (true, true)];
        let variants = variants.map(|(wants_text_arguments, wants_short_ids)| Self {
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
        let takes_interruption = |dialect: Self| {
            let history = [vec![user.clone()], exchange(1), vec![Message::new(Role::User, "PROBE_LATER")]];
            render(dialect, &history.concat(), &tools).contains("PROBE_LATER")
        };
        let with_tools = first_turn(plain);
        let syntax = match &call {
            Some(call) => CallSyntax::of(call),
            // Hilt has to write the past calls, and it writes only this syntax.
            None => CallSyntax::of(&with_tools).filter(|&syntax| syntax == CallSyntax::Hermes),
        };
        Self {
            wants_reply_to_results: dialect.is_some_and(|dialect| !takes_interruption(dialect)),
            has_system_role: keeps_system(&[&system, &user]),
            wants_one_system_turn: !keeps_system(&[&system, &system, &user])
                || !keeps_system(&[&system, &user, &answer, &system, &user]),
            has_developer_role: source.contains("'developer'") || source.contains("\"developer\""),
            describes_tools: with_tools.contains("PROBE_TOOL"),
            names_tools: with_tools.contains("probe"),
            writes_calls: call.is_some(),
            syntax,
            wants_single_calls: dialect.is_some_and(|dialect| renders_calls(dialect, 2).is_none()),
            ..dialect.unwrap_or(plain)
        }
    }
}

/// A turn of `count` calls, and their results.
fn exchange(count: usize) -> Vec<Message> {
    let (mut turn, mut results) = (Message::new(Role::Assistant, ""), Vec::new());
    for id in (0..count).map(|index| format!("a-long-probe-id-{index}")) {
        let mut result = Message::new(Role::Tool, "result");
        (result.name, result.tool_call_id) = (Some("probe".into()), Some(id.clone()));
        results.push(result);
        turn.tool_calls.push(ToolCall { id, name: "probe".into(), arguments: r#"{"a": "PROBE_ARGUMENT"}"#.into() });
    }
    [vec![turn], results].concat()
}
