//! The replies that a conversation allows, in a template model's markup.

use hilt_protocol::ApiError;
use hilt_protocol::conversation::{Conversation, Tool};
use serde_json::{Value, json};

use super::think::GAP;
use super::xml::{FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END, is_bare_string};
use super::{ARGS, CALL_ID, CallSyntax, Markup, THINK, THINK_END, TOOL_CALL_END, Thinking};
use crate::grammar::{GrammarBuilder, Origin, TEXT, literal};

/// How a call of Llama 3's starts when it has no marker.
const BARE_CALL: &str = r#"/\s*\{\s*"(name|type)"/"#;

impl Markup {
    pub(crate) fn grammar(
        self,
        conversation: &Conversation,
        builder: &mut GrammarBuilder<'_>,
    ) -> Result<String, ApiError> {
        let mut answers = Vec::new();
        let mut preamble = None;
        match &conversation.response_format {
            _ if conversation.tool_choice.is_forced() => {}
            Some(format) => answers.push(builder.response_format(format)?),
            None => {
                // Text may not hold what the parser would take for markup.
                let think = literal(THINK);
                let starts = [
                    (self.thinking == Thinking::Optional, think.as_str()),
                    (self.syntax == Some(CallSyntax::Llama3), BARE_CALL),
                ];
                let starts: Vec<_> =
                    starts.into_iter().filter_map(|(applies, start)| applies.then_some(start)).collect();
                let text = builder.text_without(self.syntax.map_or(&[], CallSyntax::wrappers), &starts);
                preamble = Some(text.clone());
                answers.push(text);
            }
        }
        if let Some(syntax) = self.syntax.filter(|_| conversation.callable_tools().next().is_some()) {
            answers.push(calls(syntax, conversation, preamble.as_deref(), builder)?);
        }

        let reasoning = format!("{} {}", builder.until(TEXT, THINK_END), literal(GAP));
        let answer = builder.choice(answers);
        Ok(match self.thinking {
            Thinking::Never => answer,
            Thinking::Optional => format!("({} {reasoning})? {answer}", builder.marker(THINK)),
            Thinking::Open => format!("{reasoning} {answer}"),
        })
    }
}

/// One call or several, after the terminal `preamble` if there is one.
fn calls(
    syntax: CallSyntax,
    conversation: &Conversation,
    preamble: Option<&str>,
    builder: &mut GrammarBuilder<'_>,
) -> Result<String, ApiError> {
    let options = conversation.callable_tools().map(|tool| call(syntax, conversation, tool, builder));
    let options = options.collect::<Result<Vec<_>, _>>()?;
    let call = builder.choice(options);

    let opener = syntax.wrappers()[0];
    let (open, close, line) = (builder.marker(opener), builder.marker(TOOL_CALL_END), literal("\n"));
    let first = preamble.map_or_else(|| open.clone(), |text| builder.until(text, opener));
    let more = |call: String| match conversation.call_limit() {
        None => format!("({call})*"),
        Some(0 | 1) => String::new(),
        Some(limit) => format!("({call}){{0,{}}}", (limit - 1).min(1 << 20)),
    };
    Ok(match syntax {
        CallSyntax::Hermes | CallSyntax::Qwen3Coder => {
            let rest = format!("{line} {call} {line} {close}");
            format!("{first} {rest} {}", more(format!("{line} {open} {rest}")))
        }
        // Only its marker tells a call from an answer in JSON.
        CallSyntax::Llama3 if conversation.response_format.is_some() => format!("{open} {call}"),
        CallSyntax::Llama3 => format!("{open}? {call}"),
        CallSyntax::MistralList => format!(r#"{first} "[" {call} {} "]""#, more(format!(r#"", " {call}"#))),
        CallSyntax::MistralArgs => format!("{first} {call} {}", more(format!("{open} {call}"))),
    })
}

fn call(
    syntax: CallSyntax,
    conversation: &Conversation,
    tool: &Tool,
    builder: &mut GrammarBuilder<'_>,
) -> Result<String, ApiError> {
    let name = &tool.name;
    if syntax == CallSyntax::Qwen3Coder {
        let parameters = xml_parameters(conversation, tool, builder)?;
        return Ok(format!("{} {parameters} {}", literal(&format!("{FUNCTION}{name}>\n")), literal(FUNCTION_END)));
    }
    let arguments = builder.arguments(conversation, tool)?;
    if syntax == CallSyntax::MistralArgs {
        let id = format!("({} /[a-zA-Z0-9]{{9}}/)?", builder.marker(CALL_ID));
        return Ok(format!("{} {id} {} {arguments}", literal(name), builder.marker(ARGS)));
    }
    let key = if syntax == CallSyntax::Llama3 { "parameters" } else { "arguments" };
    Ok(format!(r#"{} {arguments} "}}""#, literal(&format!(r#"{{"name": "{name}", "{key}": "#))))
}

fn xml_parameters(
    conversation: &Conversation,
    tool: &Tool,
    builder: &mut GrammarBuilder<'_>,
) -> Result<String, ApiError> {
    if let Some(input) = builder.tool_input(conversation, tool, &format!("\n{PARAMETER_END}"))? {
        return Ok(format!(r#"{} {input} "\n""#, literal(&format!("{PARAMETER}{}>\n", Tool::INPUT))));
    }
    let root = tool.parameters.as_ref().unwrap_or(&Value::Null);
    let origin = Origin::tool(conversation, &tool.name, json!({}));
    let required = root["required"].as_array().map_or(&[][..], Vec::as_slice);
    let understood = [
        "type",
        "properties",
        "required",
        "additionalProperties",
        "title",
        "description",
        "$schema",
        "$defs",
        "definitions",
    ];
    let is_a_list = root.as_object().into_iter().flatten().all(|(key, _)| understood.contains(&key.as_str()))
        && required.iter().all(|name| name.as_str().is_some_and(|name| root["properties"].get(name).is_some()));
    // Each value has a schema of its own, from which only the definitions can be reached.
    let text = root.to_string();
    let count = |start: &str| text.matches(&format!(r#""$ref":"{start}"#)).count();
    let has_plain_keys = root["properties"].as_object().into_iter().flatten().all(|(key, _)| !key.contains('>'));
    let is_plain = is_a_list && has_plain_keys && count("") == count("#/$defs/") + count("#/definitions/");
    if !is_plain {
        origin
            .refuse("this model writes arguments one by one, so a strict schema must be a plain list of properties")?;
    }
    if !tool.strict && !root.is_null() && (!is_plain || root.get("properties").is_none()) {
        let value = builder.until(TEXT, PARAMETER_END);
        return Ok(format!(r#"({} /[^>\n]+>\n/ {value} "\n")*"#, literal(PARAMETER)));
    }

    let mut parameters = Vec::new();
    for (key, schema) in root["properties"].as_object().into_iter().flatten() {
        let end = literal(&format!("\n{PARAMETER_END}"));
        let listed: Vec<_> = schema["enum"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let value = if !is_bare_string(schema) {
            // References start from the root, so it comes along.
            let schema = json!({"allOf": [schema], "$defs": root["$defs"], "definitions": root["definitions"]});
            let schema = schema.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
            let schema = Value::Object(schema.map(|(key, value)| (key.clone(), value.clone())).collect());
            format!("{} {end}", builder.json(schema, origin.clone()))
        } else if listed.is_empty() {
            builder.until(TEXT, PARAMETER_END)
        } else {
            builder.choice(listed.iter().map(|text| literal(&format!("{text}\n{PARAMETER_END}"))))
        };
        let optional = if required.iter().any(|name| name == key) { "" } else { "?" };
        parameters.push(format!("({} {value} {}){optional}", literal(&format!("{PARAMETER}{key}>\n")), literal("\n")));
    }
    Ok(parameters.join(" "))
}
