//! Responses' kinds of tool, all of which a model sees as functions.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::ApiError;
use crate::conversation::{InputGrammar, Tool, ToolChoice};
use crate::json::read_at;
use crate::openai::tools::{ChatToolChoice, FunctionDefinition, FunctionName, ToolList, lower_choice};

/// A request's tools.
#[derive(Default)]
pub struct Toolbox {
    list: ToolList,
    callees: HashMap<String, Callee>,
    /// Those of `tools` that were not skipped, as a response gives them back.
    pub(super) accepted: Vec<Value>,
}

/// A tool as the client knows it.
#[derive(Clone, Debug)]
pub struct Callee {
    /// Its name within its namespace.
    pub name: String,
    /// Its namespace.
    pub namespace: Option<String>,
    /// Whether it takes plain text.
    pub is_custom: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "a tool")]
struct Kind {
    r#type: String,
}

#[derive(Deserialize)]
struct Namespace {
    name: String,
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
        mode: Value,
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
                required.into_iter().for_each(|(key, value)| tool[key] = tool.get(key).cloned().unwrap_or(value));
                toolbox.accepted.push(tool);
            }
        }
        Ok(toolbox)
    }

    /// Adds the tools that an input item brings. It may repeat one.
    pub(super) fn extend(&mut self, tools: &Value, path: &str) -> Result<(), ApiError> {
        let mut tools = tools.as_array().into_iter().flatten().enumerate();
        tools.try_for_each(|(index, tool)| self.add(tool, &format!("{path}[{index}]"), None, true).map(drop))
    }

    /// Unless the tool is skipped, gives the keys that its kind has in a response, with their defaults.
    fn add(
        &mut self,
        tool: &Value,
        path: &str,
        namespace: Option<&str>,
        may_repeat: bool,
    ) -> Result<Option<Vec<(&'static str, Value)>>, ApiError> {
        let kind = read_at::<Kind>(path, tool)?.r#type;
        let (mut lowered, required): (Tool, _) = match kind.as_str() {
            "function" => (
                read_at::<FunctionDefinition>(path, tool)?.into(),
                vec![("parameters", Value::Null), ("strict", false.into())],
            ),
            "custom" => (read_at::<Custom>(path, tool)?.into(), Vec::new()),
            "namespace" if namespace.is_none() => {
                let Namespace { name, tools } = read_at(path, tool)?;
                for (index, tool) in tools.iter().enumerate() {
                    self.add(tool, &format!("{path}.tools[{index}]"), Some(&name), may_repeat)?;
                }
                return Ok(Some(vec![("description", "".into())]));
            }
            _ => return Ok(None),
        };
        let name = full_name(namespace, &lowered.name);
        if !(may_repeat && self.list.has(&name)) {
            let own = std::mem::replace(&mut lowered.name, name.clone());
            self.list.add(lowered, path, "parameters")?;
            self.callees
                .insert(name, Callee { name: own, namespace: namespace.map(Into::into), is_custom: kind == "custom" });
        }
        Ok(Some(required))
    }

    /// Takes out the tools that the model is told of, and says which it may call.
    pub(super) fn choose(&mut self, choice: Option<&Value>) -> Result<(Vec<Tool>, ToolChoice), ApiError> {
        let mut tools = std::mem::take(&mut self.list.tools);
        let mode = |mode: &Value| read_at("tool_choice", mode).map(ChatToolChoice::Mode);
        let choice = match choice {
            None => None,
            Some(given @ Value::String(_)) => Some(mode(given)?),
            Some(given) => Some(match read_at("tool_choice", given)? {
                Choice::Function { name, namespace } => {
                    ChatToolChoice::Named { function: FunctionName { name: full_name(namespace.as_deref(), &name) } }
                }
                Choice::AllowedTools { mode: given, tools: allowed } => {
                    let entries: HashSet<_> = allowed
                        .iter()
                        .filter_map(|entry| Some((entry["namespace"].as_str(), entry["name"].as_str()?)))
                        .collect();
                    tools.retain(|tool| {
                        let Callee { name, namespace, .. } = &self.callees[&tool.name];
                        // A bare name stands for a whole namespace, or for the tools of that name in any.
                        let mut bare = namespace.iter().chain([name]).map(|name| (None, name.as_str()));
                        bare.any(|entry| entries.contains(&entry)) || entries.contains(&(namespace.as_deref(), name))
                    });
                    mode(&given)?
                }
            }),
        };
        let choice = lower_choice(choice, &tools)?;
        Ok((tools, choice))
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
    /// The text in a custom tool's arguments, even if they were cut short or are that text itself.
    pub fn input(arguments: &str) -> String {
        let read = |text: &str| Some(serde_json::from_str::<Value>(text).ok()?[Tool::INPUT].as_str()?.to_owned());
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
