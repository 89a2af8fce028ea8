//! Chat's `tools`, `tool_choice` and `tool_calls`.

use std::collections::HashSet;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::ApiError;
use crate::conversation::{Conversation, Tool, ToolCall, ToolChoice};
use crate::json::read_at;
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
#[serde(untagged, remote = "Self")]
pub enum ChatToolChoice {
    /// Any of the tools.
    Mode(ToolMode),
    /// One call of this function.
    Named {
        /// The function.
        function: FunctionName,
    },
    /// Only some of the tools. The prompt still describes all, so that it stays cached.
    Allowed {
        /// Which.
        allowed_tools: AllowedTools,
    },
}

impl<'de> Deserialize<'de> for ChatToolChoice {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let given = Value::deserialize(source)?;
        // An untagged enum would take a mode only in lower case.
        let mode = read_at("", &given).map(Self::Mode);
        mode.or_else(|_| Self::deserialize(&given)).map_err(|_| {
            D::Error::custom(
                r#"expected `none`, `auto`, `required`, {"type": "function", "function": {"name": "..."}} or {"type": "allowed_tools", "allowed_tools": {"mode": "...", "tools": [...]}}"#,
            )
        })
    }
}

/// The tools that the assistant may call.
#[derive(Debug, Deserialize, ToSchema)]
pub struct AllowedTools {
    /// Whether it must call one of them. Default `auto`.
    pub mode: Option<ToolMode>,
    /// Some of the request's functions.
    pub tools: Vec<AllowedTool>,
}

/// A tool that the assistant may call.
#[derive(Debug, Deserialize, ToSchema)]
pub struct AllowedTool {
    /// The function.
    pub function: FunctionName,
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
        let Tool { name, parameters, .. } = &tool;
        let param = format!("{path}.name");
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
        let parameters = parameters.map(Value::Object);
        let strict = strict == Some(true);
        Self { name, description, parameters, strict, input_grammar: None }
    }
}

pub(super) fn to_tool_list(tools: Vec<ChatTool>) -> Result<Vec<Tool>, ApiError> {
    let mut list = ToolList::default();
    for (index, tool) in tools.into_iter().enumerate() {
        list.add(tool.function.into(), &format!("tools[{index}].function"), "parameters")?;
    }
    Ok(list.tools)
}

/// Sets which of the conversation's tools the assistant may or must call.
pub(crate) fn apply_tool_choice(
    choice: Option<ChatToolChoice>,
    conversation: &mut Conversation,
) -> Result<(), ApiError> {
    let declared: HashSet<&str> = conversation.tools.iter().map(|tool| tool.name.as_str()).collect();
    let check =
        |name: &str| require("tool_choice", declared.contains(name), format_args!("`{name}` is not among `tools`"));
    let mode = match choice {
        None => ToolMode::Auto,
        Some(ChatToolChoice::Mode(mode)) => mode,
        Some(ChatToolChoice::Named { function: FunctionName { name } }) => {
            check(&name)?;
            conversation.tool_choice = ToolChoice::Named(name);
            return Ok(());
        }
        Some(ChatToolChoice::Allowed { allowed_tools: AllowedTools { mode, tools } }) => {
            tools.iter().try_for_each(|tool| check(&tool.function.name))?;
            conversation.allowed_tools = Some(tools.into_iter().map(|tool| tool.function.name).collect());
            mode.unwrap_or(ToolMode::Auto)
        }
    };
    conversation.tool_choice = match mode {
        ToolMode::None => ToolChoice::None,
        ToolMode::Auto => ToolChoice::Auto,
        ToolMode::Required => {
            require("tool_choice", !declared.is_empty(), "a call cannot be required without `tools`")?;
            let allows_any = conversation.allowed_tools.as_ref().is_none_or(|allowed| !allowed.is_empty());
            require("tool_choice", allows_any, "a call cannot be required when none of `tools` is allowed")?;
            ToolChoice::Required
        }
    };
    Ok(())
}

/// Whether the model itself may call a tool with these `allowed_callers`. The other callers are hosted tools.
pub(crate) fn is_called_directly(allowed_callers: Option<&[String]>) -> bool {
    allowed_callers.is_none_or(|callers| callers.is_empty() || callers.iter().any(|caller| caller == "direct"))
}
