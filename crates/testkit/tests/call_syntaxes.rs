//! The ways in which models write calls, for the tests of tools.

use hilt_testkit::{FakeGenerator, TestServer};
use serde_json::Value;

use crate::support::Folder;

/// A model's way with calls. `NAME` and `ARGS` stand for a call's name and arguments.
pub(crate) struct Syntax {
    pub(crate) template: &'static str,
    arguments: Arguments,
    control_tokens: &'static [&'static str],
    /// `weather` for Oslo, then that and `ping`.
    pub(crate) replies: [&'static str; 2],
}

/// What `ARGS` stands for.
#[derive(Clone, Copy)]
enum Arguments {
    Json,
    /// This for each argument, where `KEY` and `VALUE` stand for its name and its value.
    Each(&'static str),
    /// Gemma 4's object.
    BareKeys,
    /// Python's keyword arguments.
    Python,
}

pub(crate) const HERMES: Syntax = Syntax {
    arguments: Arguments::Json,
    template: "<tool_call>\n{\"name\": \"NAME\", \"arguments\": ARGS}\n</tool_call>",
    control_tokens: &[],
    replies: [
        "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>",
        "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>\n\
         <tool_call>\n{\"name\": \"ping\", \"arguments\": {}}\n</tool_call>",
    ],
};
const HERMES_CONTROL: Syntax = Syntax { control_tokens: &["<tool_call>", "</tool_call>"], ..HERMES };
pub(crate) const CODER: Syntax = Syntax {
    template: "<tool_call>\n<function=NAME>\nARGS</function>\n</tool_call>",
    arguments: Arguments::Each("<parameter=KEY>\nVALUE\n</parameter>\n"),
    control_tokens: &[],
    replies: [
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>\n\
         <tool_call>\n<function=ping>\n</function>\n</tool_call>",
    ],
};
pub(crate) const LLAMA: Syntax = Syntax {
    template: r#"{"name": "NAME", "parameters": ARGS}"#,
    arguments: Arguments::Json,
    control_tokens: &["<|python_tag|>"],
    replies: [
        r#"{"name": "weather", "parameters": {"city": "Oslo"}}"#,
        r#"<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}; {"name": "ping", "parameters": {}}"#,
    ],
};
pub(crate) const MISTRAL_LIST: Syntax = Syntax {
    template: r#"[TOOL_CALLS][{"name": "NAME", "arguments": ARGS}]"#,
    arguments: Arguments::Json,
    control_tokens: &["[TOOL_CALLS]"],
    replies: [
        r#"[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}]"#,
        r#"[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}, {"name": "ping", "arguments": {}}]"#,
    ],
};
pub(crate) const MISTRAL_ARGS: Syntax = Syntax {
    template: "[TOOL_CALLS]NAME[ARGS]ARGS",
    arguments: Arguments::Json,
    control_tokens: &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    replies: [
        r#"[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}"#,
        r#"[TOOL_CALLS]weather[CALL_ID]abcdefgh1[ARGS]{"city": "Oslo"}[TOOL_CALLS]ping[ARGS]{}"#,
    ],
};
pub(crate) const GLM45: Syntax = Syntax {
    template: "<tool_call>NAME\nARGS</tool_call>",
    arguments: Arguments::Each("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n"),
    control_tokens: &[],
    replies: [
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>",
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>\n\
         <tool_call>ping\n</tool_call>",
    ],
};
pub(crate) const GLM47: Syntax = Syntax {
    template: "<tool_call>NAMEARGS</tool_call>",
    arguments: Arguments::Each("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"),
    control_tokens: &[],
    replies: [
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>",
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call><tool_call>ping</tool_call>",
    ],
};
const GLM_TAGS: &[&str] = &["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"];
const GLM45_CONTROL: Syntax = Syntax { control_tokens: GLM_TAGS, ..GLM45 };
const GLM47_CONTROL: Syntax = Syntax { control_tokens: GLM_TAGS, ..GLM47 };
pub(crate) const MINIMAX: Syntax = Syntax {
    template: "<minimax:tool_call>\n<invoke name=\"NAME\">\nARGS</invoke>\n</minimax:tool_call>",
    arguments: Arguments::Each("<parameter name=\"KEY\">VALUE</parameter>\n"),
    control_tokens: &[],
    replies: [
        "<minimax:tool_call>\n<invoke name=\"weather\">\n<parameter name=\"city\">Oslo</parameter>\n</invoke>\n\
         </minimax:tool_call>",
        "<minimax:tool_call>\n<invoke name=\"weather\">\n<parameter name=\"city\">Oslo</parameter>\n</invoke>\n\
         <invoke name=\"ping\">\n</invoke>\n</minimax:tool_call>",
    ],
};
const MINIMAX_CONTROL: Syntax =
    Syntax { control_tokens: &["<minimax:tool_call>", "</minimax:tool_call>", "</invoke>", "</parameter>"], ..MINIMAX };
pub(crate) const GEMMA: Syntax = Syntax {
    template: "<|tool_call>call:NAMEARGS<tool_call|>",
    arguments: Arguments::BareKeys,
    control_tokens: &["<|tool_call>", "<tool_call|>", "<|\"|>", "<|channel>", "<channel|>", "<|turn>", "<turn|>"],
    replies: [
        r#"<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>"#,
        r#"<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_call>call:ping{}<tool_call|>"#,
    ],
};
const GEMMA_SPELLED: Syntax = Syntax { control_tokens: &[], ..GEMMA };
pub(crate) const PHI: Syntax = Syntax {
    template: r#"<|tool_call|>[{"name": "NAME", "arguments": ARGS}]<|/tool_call|>"#,
    arguments: Arguments::Json,
    control_tokens: &["<|tool_call|>", "<|/tool_call|>"],
    replies: [
        r#"<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]<|/tool_call|>"#,
        "<|tool_call|>[{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}, \
         {\"name\": \"ping\", \"arguments\": {}}]<|/tool_call|>",
    ],
};
const PHI_SPELLED: Syntax = Syntax { control_tokens: &[], ..PHI };
const NEMOTRON: Syntax = Syntax {
    template: r#"<TOOLCALL>[{"name": "NAME", "arguments": ARGS}]</TOOLCALL>"#,
    arguments: Arguments::Json,
    control_tokens: &[],
    replies: [
        r#"<TOOLCALL>[{"name": "weather", "arguments": {"city": "Oslo"}}]</TOOLCALL>"#,
        r#"<TOOLCALL>[{"name": "weather", "arguments": {"city": "Oslo"}}, {"name": "ping", "arguments": {}}]</TOOLCALL>"#,
    ],
};
pub(crate) const DEEPSEEK_MARKERS: &[&str] = &[
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
];
pub(crate) const DEEPSEEK_V3: Syntax = Syntax {
    template: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n\
               ```json\nARGS\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    arguments: Arguments::Json,
    control_tokens: DEEPSEEK_MARKERS,
    replies: [
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n\
         ```json\n{\"city\": \"Oslo\"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n\
         ```json\n{\"city\": \"Oslo\"}\n```<｜tool▁call▁end｜>\n\
         <｜tool▁call▁begin｜>function<｜tool▁sep｜>ping\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ],
};
const DEEPSEEK_V3_SPELLED: Syntax = Syntax { control_tokens: &[], ..DEEPSEEK_V3 };
pub(crate) const DEEPSEEK_V31: Syntax = Syntax {
    template: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGS<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    arguments: Arguments::Json,
    control_tokens: DEEPSEEK_MARKERS,
    replies: [
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{\"city\": \"Oslo\"}<｜tool▁call▁end｜>\
         <｜tool▁calls▁end｜>",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{\"city\": \"Oslo\"}<｜tool▁call▁end｜>\
         <｜tool▁call▁begin｜>ping<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ],
};
pub(crate) const KIMI: Syntax = Syntax {
    template: "<|tool_calls_section_begin|><|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>\
               ARGS<|tool_call_end|><|tool_calls_section_end|>",
    arguments: Arguments::Json,
    control_tokens: &[
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
    ],
    replies: [
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>\
         {\"city\": \"Oslo\"}<|tool_call_end|><|tool_calls_section_end|>",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:9<|tool_call_argument_begin|>\
         {\"city\": \"Oslo\"}<|tool_call_end|><|tool_call_begin|>functions.ping:10<|tool_call_argument_begin|>\
         {}<|tool_call_end|><|tool_calls_section_end|>",
    ],
};
const KIMI_SPELLED: Syntax = Syntax { control_tokens: &[], ..KIMI };
pub(crate) const LFM2: Syntax = Syntax {
    template: "<|tool_call_start|>[NAME(ARGS)]<|tool_call_end|>",
    arguments: Arguments::Python,
    control_tokens: &["<|tool_call_start|>", "<|tool_call_end|>"],
    replies: [
        "<|tool_call_start|>[weather(city='Oslo')]<|tool_call_end|>",
        "<|tool_call_start|>[weather(city=\"Oslo\"), ping()]<|tool_call_end|>",
    ],
};
const LFM2_SPELLED: Syntax = Syntax { control_tokens: &[], ..LFM2 };
pub(crate) const ALL: [Syntax; 24] = [
    HERMES,
    HERMES_CONTROL,
    CODER,
    LLAMA,
    MISTRAL_LIST,
    MISTRAL_ARGS,
    GLM45,
    GLM45_CONTROL,
    GLM47,
    GLM47_CONTROL,
    MINIMAX,
    MINIMAX_CONTROL,
    GEMMA,
    GEMMA_SPELLED,
    PHI,
    PHI_SPELLED,
    NEMOTRON,
    DEEPSEEK_V3,
    DEEPSEEK_V3_SPELLED,
    DEEPSEEK_V31,
    KIMI,
    KIMI_SPELLED,
    LFM2,
    LFM2_SPELLED,
];

impl Syntax {
    /// A server that finds the syntax out from its template.
    pub(crate) async fn serve(&self) -> (TestServer, FakeGenerator) {
        self.serve_with_ending("").await
    }

    /// The same, with more at the end of the template.
    pub(crate) async fn serve_with_ending(&self, ending: &str) -> (TestServer, FakeGenerator) {
        let arguments = match self.arguments {
            Arguments::Json | Arguments::BareKeys | Arguments::Python => "{{ c.function.arguments | tojson }}".into(),
            Arguments::Each(argument) => {
                let argument = argument.replace("KEY", "{{ k }}").replace("VALUE", "{{ v }}");
                format!("{{% for k, v in c.function.arguments.items() %}}{argument}{{% endfor %}}")
            }
        };
        let call = self.filled("{{ c.function.name }}", &arguments);
        let folder = Folder::of("llama3");
        folder.add_control_tokens(self.control_tokens);
        let start =
            "{{ tools | default([]) | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}";
        folder.write("chat_template.jinja", format!("{start}{call}{{% endfor %}}{{% endfor %}}{ending}"));
        TestServer::fake(&[folder.arg()]).await
    }

    /// A call, as the model would write it.
    pub(crate) fn call(&self, name: &str, arguments: &Value) -> String {
        let bare = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
        let members = arguments.as_object().unwrap().iter();
        let arguments = match self.arguments {
            Arguments::Json => arguments.to_string(),
            Arguments::Each(argument) => {
                members.map(|(key, value)| argument.replace("KEY", key).replace("VALUE", &bare(value))).collect()
            }
            Arguments::BareKeys => with_bare_keys(arguments),
            Arguments::Python => {
                Vec::from_iter(members.map(|(key, value)| format!("{key}={}", in_python(value)))).join(", ")
            }
        };
        self.filled(name, &arguments)
    }

    fn filled(&self, name: &str, arguments: &str) -> String {
        let (before, after) = self.template.rsplit_once("ARGS").unwrap();
        format!("{}{arguments}{after}", before.replace("NAME", name))
    }
}

fn in_python(value: &Value) -> String {
    match value {
        Value::String(text) => format!("'{}'", text.replace('\\', r"\\").replace('\'', r"\'").replace('\n', r"\n")),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(in_python)).join(", ")),
        Value::Object(members) => {
            let members = members.iter().map(|(key, value)| format!("'{key}': {}", in_python(value)));
            format!("{{{}}}", Vec::from_iter(members).join(", "))
        }
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Number(number) => number.to_string(),
    }
}

fn with_bare_keys(value: &Value) -> String {
    match value {
        Value::String(text) => format!("<|\"|>{text}<|\"|>"),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(with_bare_keys)).join(",")),
        Value::Object(members) => {
            let members = members.iter().map(|(key, value)| format!("{key}:{}", with_bare_keys(value)));
            format!("{{{}}}", Vec::from_iter(members).join(","))
        }
        scalar => scalar.to_string(),
    }
}
