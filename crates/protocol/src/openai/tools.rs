//! Chat's `tools`, `tool_choice` and `tool_calls`.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::ApiError;
use crate::conversation::{Tool, ToolCall, ToolChoice};
use crate::validate::require;

/// The only kind of tool.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum ToolType {
    #[default]
    Function,
}

/// A tool that the assistant can call.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ChatTool {
    /// `function`.
    pub r#type: Option<ToolType>,
    /// The function.
    pub function: FunctionDefinition,
}

/// A function that the assistant can call.
#[derive(Debug, Deserialize, ToSchema)]
pub struct FunctionDefinition {
    /// Up to 128 ASCII letters, digits and `_-.:/`.
    pub name: String,
    /// What it does.
    pub description: Option<String>,
    /// A JSON schema of its arguments.
    #[schema(value_type = Option<Object>)]
    pub parameters: Option<Map<String, Value>>,
    /// Whether every call must match the schema.
    pub strict: Option<bool>,
}

/// Whether the assistant may or must call tools.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected `none`, `auto`, `required` or {\"type\": \"function\", \"function\": {\"name\": \"...\"}}"
)]
pub enum ChatToolChoice {
    /// Any of the tools.
    Mode(ToolMode),
    /// One call of this function.
    Named {
        /// The function.
        function: FunctionName,
    },
}

/// Whether the assistant may not, may or must call tools.
#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum ToolMode {
    None,
    Auto,
    Required,
}

/// One of the request's functions.
#[derive(Debug, Deserialize, ToSchema)]
pub struct FunctionName {
    /// Its name.
    pub name: String,
}

/// A call that the assistant made.
#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct ChatToolCall {
    /// What its result refers to it by.
    pub id: String,
    /// `function`.
    pub r#type: Option<ToolType>,
    /// The function and its arguments.
    pub function: FunctionCall,
}

/// A function and its arguments.
#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct FunctionCall {
    /// The function.
    pub name: String,
    /// A JSON object, as a string. In a request it may be the object itself.
    #[schema(value_type = String)]
    #[serde(default)]
    pub arguments: Value,
}

/// What is new in a streamed call. Only its first delta has the id, the type and the name.
#[derive(Debug, Serialize, ToSchema)]
pub struct ToolCallDelta {
    /// Which of the choice's calls this is.
    pub index: usize,
    /// What its result refers to it by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// `function`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub r#type: Option<ToolType>,
    /// The function and its arguments.
    pub function: FunctionDelta,
}

/// What is new in a streamed call's function.
#[derive(Debug, Serialize, ToSchema)]
pub struct FunctionDelta {
    /// The function.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// More of the arguments.
    pub arguments: String,
}

impl From<ChatToolCall> for ToolCall {
    fn from(ChatToolCall { id, function: FunctionCall { name, arguments }, .. }: ChatToolCall) -> Self {
        let arguments = match arguments {
            Value::String(text) => text,
            Value::Null => "{}".into(),
            object => object.to_string(),
        };
        Self { id, name, arguments }
    }
}

/// Tools as they are read, each checked against those before it.
#[derive(Default)]
pub(crate) struct ToolList {
    pub(crate) tools: Vec<Tool>,
    names: HashSet<String>,
}

impl ToolList {
    /// `path` is where the request has the tool, and `schema_key` is the key of its schema there.
    pub(crate) fn add(&mut self, tool: Tool, path: &str, schema_key: &str) -> Result<(), ApiError> {
        let (Tool { name, parameters, .. }, param) = (&tool, format!("{path}.name"));
        let is_valid = (1..=Tool::MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(Tool::is_name_character);
        require(
            &param,
            is_valid,
            format_args!("must be 1 to {} ASCII letters, digits and `_-.:/`", Tool::MAX_NAME_BYTES),
        )?;
        require(&param, self.names.insert(name.clone()), format_args!("`{name}` is declared twice"))?;
        let is_object = parameters.as_ref().and_then(|schema| schema.get("type")).is_none_or(|kind| {
            kind == "object" || kind.as_array().is_some_and(|kinds| kinds.contains(&"object".into()))
        });
        require(&format!("{path}.{schema_key}.type"), is_object, "must be `object`")?;
        self.tools.push(tool);
        Ok(())
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.names.contains(name)
    }
}

impl From<FunctionDefinition> for Tool {
    fn from(FunctionDefinition { name, description, parameters, strict }: FunctionDefinition) -> Self {
        let (parameters, strict) = (parameters.map(Value::Object), strict == Some(true));
        Self { name, description, parameters, strict, input_grammar: None }
    }
}

pub(super) fn lower_tools(tools: Vec<ChatTool>) -> Result<Vec<Tool>, ApiError> {
    let mut list = ToolList::default();
    for (index, tool) in tools.into_iter().enumerate() {
        list.add(tool.function.into(), &format!("tools[{index}].function"), "parameters")?;
    }
    Ok(list.tools)
}

pub(crate) fn lower_choice(choice: Option<ChatToolChoice>, tools: &[Tool]) -> Result<ToolChoice, ApiError> {
    match choice {
        None | Some(ChatToolChoice::Mode(ToolMode::Auto)) => Ok(ToolChoice::Auto),
        Some(ChatToolChoice::Mode(ToolMode::None)) => Ok(ToolChoice::None),
        Some(ChatToolChoice::Mode(ToolMode::Required)) => {
            require("tool_choice", !tools.is_empty(), "a call cannot be required without `tools`")
                .map(|()| ToolChoice::Required)
        }
        Some(ChatToolChoice::Named { function: FunctionName { name } }) => {
            let is_declared = tools.iter().any(|tool| tool.name == name);
            require("tool_choice", is_declared, format_args!("`{name}` is not among `tools`"))?;
            Ok(ToolChoice::Named(name))
        }
    }
}
