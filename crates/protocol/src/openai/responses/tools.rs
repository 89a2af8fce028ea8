//! Responses' kinds of tool, all of which a model sees as functions.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::ApiError;
use crate::conversation::{Conversation, InputGrammar, Tool};
use crate::json::{read_at, replace_lone_surrogates};
use crate::openai::tools::{
    ChatToolChoice, FunctionDefinition, FunctionName, ToolList, apply_tool_choice, is_called_directly,
};

/// A request's tools.
#[derive(Default)]
pub struct Toolbox {
    list: ToolList,
    callees: HashMap<String, Callee>,
    /// The entries of `tools` that were not skipped, in the form that a response echoes.
    pub(super) accepted: Vec<Value>,
}

/// A tool as the client knows it.
#[derive(Clone, Debug)]
pub struct Callee {
    /// The tool's name within its namespace.
    pub name: String,
    /// The tool's namespace.
    pub namespace: Option<String>,
    /// Whether this is a custom tool, which takes plain text.
    pub is_custom: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "a tool")]
struct Kind {
    r#type: String,
    allowed_callers: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Namespace {
    name: String,
    description: Option<String>,
    tools: Vec<Value>,
}

#[derive(Deserialize)]
struct Custom {
    name: String,
    description: Option<String>,
    format: Option<CustomFormat>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum CustomFormat {
    Text,
    Grammar { syntax: Syntax, definition: String },
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Syntax {
    Lark,
    Regex,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Choice {
    #[serde(alias = "custom")]
    Function {
        name: String,
        namespace: Option<String>,
    },
    AllowedTools {
        mode: Option<Value>,
        tools: Vec<Value>,
    },
}

pub(super) fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace.filter(|namespace| !namespace.is_empty()).map_or(name.into(), |namespace| format!("{namespace}.{name}"))
}

impl Toolbox {
    pub(super) fn new(tools: &[Value]) -> Result<Self, ApiError> {
        let mut toolbox = Self::default();
        for (index, tool) in tools.iter().enumerate() {
            if let Some(required) = toolbox.add(tool, &format!("tools[{index}]"), None, false)? {
                let mut tool = tool.clone();
                for (key, value) in required {
                    tool[key] = tool.get(key).cloned().unwrap_or(value);
                }
                toolbox.accepted.push(tool);
            }
        }
        Ok(toolbox)
    }

    /// Adds the tools that an input item brings. It may repeat one.
    pub(super) fn extend(&mut self, tools: &Value, path: &str) -> Result<(), ApiError> {
        let tools = tools.as_array().into_iter().flatten().enumerate();
        for (index, tool) in tools {
            self.add(tool, &format!("{path}[{index}]"), None, true)?;
        }
        Ok(())
    }

    /// Adds a tool. Unless the tool is skipped, returns the default fields that a response lists for its type.
    fn add(
        &mut self,
        tool: &Value,
        path: &str,
        namespace: Option<&str>,
        may_repeat: bool,
    ) -> Result<Option<Vec<(&'static str, Value)>>, ApiError> {
        let Kind { r#type: kind, allowed_callers } = read_at(path, tool)?;
        if !is_called_directly(allowed_callers.as_deref()) {
            return Ok(None);
        }
        let (mut converted, required): (Tool, _) = match kind.as_str() {
            "function" => (
                read_at::<FunctionDefinition>(path, tool)?.into(),
                vec![("parameters", Value::Null), ("strict", false.into())],
            ),
            "custom" => (read_at::<Custom>(path, tool)?.into(), Vec::new()),
            "namespace" if namespace.is_none() => {
                let Namespace { name, description, tools } = read_at(path, tool)?;
                let first = self.list.tools.len();
                for (index, tool) in tools.iter().enumerate() {
                    self.add(tool, &format!("{path}.tools[{index}]"), Some(&name), may_repeat)?;
                }
                // The model sees only functions, so the namespace's description goes on its first tool. Repeating it on
                // each tool would make the prompt larger than the request.
                if let Some(about) = description.filter(|about| !about.is_empty())
                    && let Some(tool) = self.list.tools.get_mut(first)
                {
                    let own = tool.description.take().unwrap_or_default();
                    tool.description = Some(format!("About the `{name}.` tools: {about}\n{own}").trim_end().into());
                }
                return Ok(Some(vec![("description", "".into())]));
            }
            _ => return Ok(None),
        };
        let name = full_name(namespace, &converted.name);
        if !(may_repeat && self.list.has(&name)) {
            let own = std::mem::replace(&mut converted.name, name.clone());
            self.list.add(converted, path, "parameters")?;
            self.callees
                .insert(name, Callee { name: own, namespace: namespace.map(Into::into), is_custom: kind == "custom" });
        }
        Ok(Some(required))
    }

    /// Gives the conversation its tools, and says which of them the model may call.
    pub(super) fn choose(&mut self, choice: Option<&Value>, conversation: &mut Conversation) -> Result<(), ApiError> {
        conversation.tools = std::mem::take(&mut self.list.tools);
        let mode = |mode: &Value| read_at("tool_choice", mode).map(ChatToolChoice::Mode);
        let choice = match choice {
            None => None,
            Some(given @ Value::String(_)) => Some(mode(given)?),
            Some(given) => match read_at("tool_choice", given)? {
                Choice::Function { name, namespace } => {
                    let name = full_name(namespace.as_deref(), &name);
                    Some(ChatToolChoice::Named { function: FunctionName { name } })
                }
                Choice::AllowedTools { mode: given, tools } => {
                    conversation.allowed_tools = Some(self.named_by(&tools)?);
                    given.as_ref().map(mode).transpose()?
                }
            },
        };
        apply_tool_choice(choice, conversation)
    }

    /// The tools that the entries of `allowed_tools` stand for. An entry for a hosted tool stands for none.
    fn named_by(&self, entries: &[Value]) -> Result<HashSet<String>, ApiError> {
        // Maps an entry's namespace and name to its tools. A bare name matches a whole namespace, or the tools of that
        // name in any namespace.
        let mut meanings = HashMap::<(Option<&str>, &str), Vec<&String>>::new();
        for (full_name, Callee { name, namespace, .. }) in &self.callees {
            meanings.entry((None, name)).or_default().push(full_name);
            if let Some(namespace) = namespace {
                meanings.entry((None, namespace)).or_default().push(full_name);
                meanings.entry((Some(namespace), name)).or_default().push(full_name);
            }
        }
        let mut allowed = HashSet::new();
        for entry in entries {
            let is_hosted =
                entry["type"].as_str().is_some_and(|kind| !["function", "custom", "namespace"].contains(&kind));
            if is_hosted {
                continue;
            }
            let name = entry["name"].as_str().ok_or_else(|| ApiError::missing("tool_choice.tools.name"))?;
            let tools = meanings.get_mut(&(entry["namespace"].as_str(), name));
            let tools =
                tools.ok_or_else(|| ApiError::invalid("tool_choice", format!("`{name}` is not among `tools`")))?;
            // Drain the list, so that a repeated entry costs nothing more.
            allowed.extend(tools.drain(..).cloned());
        }
        Ok(allowed)
    }

    /// The tool that the model means by this name. One that was never declared is taken for a function.
    pub fn callee(&self, name: &str) -> Callee {
        self.callees.get(name).cloned().unwrap_or_else(|| Callee {
            name: name.into(),
            namespace: None,
            is_custom: false,
        })
    }
}

impl Callee {
    /// Extracts the text from a custom tool's arguments, even if they are truncated or are the bare text rather than
    /// JSON.
    pub fn input(arguments: &str) -> String {
        let read = |text: &str| Some(serde_json::from_str::<Value>(text).ok()?[Tool::INPUT].as_str()?.to_owned());
        let arguments = replace_lone_surrogates(arguments);
        let endings = ["", "}", "\"}", "\\\"}"];
        endings.iter().find_map(|ending| read(&format!("{arguments}{ending}"))).unwrap_or_else(|| arguments.into())
    }
}

impl From<Custom> for Tool {
    fn from(Custom { name, description, format }: Custom) -> Self {
        let (about, input_grammar) = match format {
            None | Some(CustomFormat::Text) => ("Plain text.".into(), None),
            Some(CustomFormat::Grammar { syntax: Syntax::Lark, definition }) => {
                (format!("Text in this Lark grammar:\n{definition}"), Some(InputGrammar::Lark(definition)))
            }
            Some(CustomFormat::Grammar { syntax: Syntax::Regex, definition }) => {
                (format!("Text that matches {definition}"), Some(InputGrammar::Regex(definition)))
            }
        };
        let properties = json!({Self::INPUT: {"type": "string", "description": about}});
        let parameters = Some(json!({"type": "object", "properties": properties, "required": [Self::INPUT]}));
        Self { name, description, parameters, strict: input_grammar.is_some(), input_grammar }
    }
}
