//! The table of tool call syntaxes, shared by the parser, the grammar and the template probe.

use super::delimited::{CallMarkers, Layout};
use super::think::ThinkTags;
use crate::grammar::{ArgumentSyntax, ArgumentTags};

/// How a model writes its calls.
///
/// One call is written as `gap`, `open`, `before_name`, its body, `after_body` and `close`.
pub(crate) struct CallSyntax {
    /// The syntax's unique name, used in logs.
    pub(crate) name: &'static str,
    /// Substrings that identify this syntax in a template's rendering of a call to a function `f` with a string
    /// argument `a`.
    signs: &'static [&'static str],
    /// What may stand between the text before a call and `open`. It is a line break, or empty.
    pub(super) gap: &'static str,
    pub(crate) open: &'static str,
    /// The spellings of what stands between `open` and the function's name.
    pub(super) before_name: &'static [&'static str],
    pub(super) body: Body,
    pub(super) after_body: &'static str,
    pub(crate) close: Option<&'static str>,
    pub(super) grouping: Grouping,
    pub(super) bare_calls: BareCalls,
    /// The tokens that end the model's reply and pass the turn to a tool or the user.
    pub(crate) stop_tokens: &'static [&'static str],
    /// Overrides the reasoning tags, if this model puts unusual whitespace around them.
    pub(crate) think_tags: Option<ThinkTags>,
    /// Set if the template may end a prompt without opening the model's turn.
    pub(crate) turn_header: Option<TurnHeader>,
}

/// A call's name and its arguments.
#[derive(Clone, Copy)]
pub(super) enum Body {
    /// `f", "arguments": {...}}`, which is the rest of a JSON object.
    Json {
        arguments_key: &'static str,
        /// Whether an `id` may follow the arguments.
        has_id: bool,
    },
    /// `f[CALL_ID]123456789[ARGS]{...}`
    MarkedJson { id_marker: &'static str, arguments_marker: &'static str },
    /// The name, and then each argument between tags.
    Tags {
        /// The tag that holds the name, up to the name's quote. Without one, the name stands bare.
        function_tag: Option<&'static str>,
        tags: &'static ArgumentTags,
    },
    /// `f{a:<|"|>text<|"|>,b:1}`, where `quote` is the marker around strings.
    BareKeys { quote: &'static str },
    /// The name and a JSON object, between markers that each call has for itself.
    Delimited(&'static CallMarkers),
    /// `f(a='text', b=1)`
    Python,
}

/// How several calls are written.
#[derive(Clone, Copy)]
pub(super) enum Grouping {
    /// The model writes only one.
    Single,
    /// Each call has its own `open` and `close`.
    Separate,
    /// The calls share one `open` and `close`. This separator goes between one call's body and the next call's name.
    Shared(&'static str),
}

/// Whether a reply that starts with JSON and no `open` marker may be calls. It counts as calls if the JSON names a
/// declared function.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BareCalls {
    Never,
    /// The reply may be one bare call. This is the model's usual form, so it writes no text before a call.
    Object,
    /// The reply may be one bare call or a list of them. A list may also follow this prefix anywhere in the reply.
    List {
        prefix: &'static str,
    },
}

/// After a prompt that ends with `turn_end`, the model opens its own turn with `marker` and `role`.
#[derive(Clone, Copy)]
pub(crate) struct TurnHeader {
    pub(crate) turn_end: &'static str,
    pub(super) marker: &'static str,
    pub(super) role: &'static str,
}

impl CallSyntax {
    /// All syntaxes, in the order in which their `signs` are tried.
    pub(crate) const ALL: [&Self; 15] = [
        &Self::DEEPSEEK_V3,
        &Self::DEEPSEEK_V31,
        &Self::KIMI_K2,
        &Self::LFM2,
        &Self::NEMOTRON,
        &Self::QWEN3_CODER,
        &Self::MISTRAL_ARGS,
        &Self::MISTRAL_LIST,
        &Self::HERMES,
        &Self::GLM45,
        &Self::GLM47,
        &Self::MINIMAX_M2,
        &Self::GEMMA4,
        &Self::PHI4_MINI,
        &Self::LLAMA3,
    ];

    /// `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`
    pub(crate) const HERMES: Self = Self {
        name: "hermes",
        signs: &["<tool_call>\n{", "<tool_call>{"],
        gap: "\n",
        open: "<tool_call>",
        before_name: &["\n{\"name\": \""],
        body: Body::Json { arguments_key: "arguments", has_id: false },
        after_body: "\n",
        close: Some("</tool_call>"),
        grouping: Grouping::Separate,
        bare_calls: BareCalls::Never,
        stop_tokens: &[],
        think_tags: None,
        turn_header: None,
    };

    /// The base that most of the syntaxes below extend.
    const UNSPACED: Self = Self { gap: "", before_name: &[""], after_body: "", close: None, ..Self::HERMES };

    /// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`
    pub(crate) const QWEN3_CODER: Self = Self {
        name: "qwen3_coder",
        signs: &["<function="],
        before_name: &["\n<function="],
        body: Body::Tags { function_tag: Some("<function="), tags: &QWEN3_CODER_TAGS },
        ..Self::HERMES
    };

    /// `{"name": "f", "parameters": {...}}`, as the whole reply.
    pub(crate) const LLAMA3: Self = Self {
        name: "llama3",
        signs: &[r#"", "parameters": {"#],
        open: "<|python_tag|>",
        before_name: &[r#"{"name": ""#, r#"{"type": "function", "name": ""#],
        body: Body::Json { arguments_key: "parameters", has_id: false },
        grouping: Grouping::Single,
        bare_calls: BareCalls::Object,
        ..Self::UNSPACED
    };

    /// `[TOOL_CALLS][{"name": "f", "arguments": {...}}]`
    pub(crate) const MISTRAL_LIST: Self = Self {
        name: "mistral, as a list",
        signs: &["[TOOL_CALLS]"],
        open: "[TOOL_CALLS]",
        // Models with a SentencePiece tokenizer, such as Mixtral 8x22B, write the space.
        before_name: &[r#"[{"name": ""#, r#" [{"name": ""#],
        body: Body::Json { arguments_key: "arguments", has_id: true },
        after_body: "]",
        grouping: Grouping::Shared(r#", {"name": ""#),
        ..Self::UNSPACED
    };

    /// `[TOOL_CALLS]f[CALL_ID]123456789[ARGS]{...}`
    pub(crate) const MISTRAL_ARGS: Self = Self {
        name: "mistral, with [ARGS]",
        signs: &["[ARGS]"],
        open: "[TOOL_CALLS]",
        body: Body::MarkedJson { id_marker: "[CALL_ID]", arguments_marker: "[ARGS]" },
        ..Self::UNSPACED
    };

    /// `<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`
    pub(crate) const GLM47: Self = Self {
        name: "glm47",
        signs: &["<tool_call>f<arg_key>a</arg_key><arg_value>"],
        body: Body::Tags { function_tag: None, tags: &GLM47_TAGS },
        close: Some("</tool_call>"),
        stop_tokens: &["<|observation|>", "<|user|>"],
        think_tags: Some(ThinkTags::UNSPACED),
        ..Self::UNSPACED
    };

    /// Like `GLM47`, with a line break after the name and after each closing tag.
    pub(crate) const GLM45: Self = Self {
        name: "glm45",
        signs: &["<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>"],
        gap: "\n",
        body: Body::Tags { function_tag: None, tags: &GLM45_TAGS },
        think_tags: Some(ThinkTags { lead: "\n", ..ThinkTags::UNSPACED }),
        ..Self::GLM47
    };

    /// `<minimax:tool_call><invoke name="f"><parameter name="a">1</parameter></invoke></minimax:tool_call>`
    pub(crate) const MINIMAX_M2: Self = Self {
        name: "minimax_m2",
        signs: &["<minimax:tool_call>\n<invoke name=\"f\">"],
        open: "<minimax:tool_call>",
        before_name: &["\n<invoke name=\""],
        body: Body::Tags { function_tag: Some("<invoke name="), tags: &MINIMAX_M2_TAGS },
        close: Some("</minimax:tool_call>"),
        grouping: Grouping::Shared("\n<invoke name=\""),
        ..Self::HERMES
    };

    /// `<|tool_call>call:f{a:<|"|>text<|"|>}<tool_call|>`
    pub(crate) const GEMMA4: Self = Self {
        name: "gemma4",
        signs: &["<|tool_call>call:f{"],
        open: "<|tool_call>",
        before_name: &["call:"],
        body: Body::BareKeys { quote: "<|\"|>" },
        close: Some("<tool_call|>"),
        stop_tokens: &["<|tool_response>", "<turn|>"],
        // The template ends the turn after the results of calls that came with text, and opens no new one.
        turn_header: Some(TurnHeader { turn_end: "<turn|>", marker: "<|turn>", role: "model\n" }),
        ..Self::UNSPACED
    };

    /// `<|tool_call|>[{"name": "f", "arguments": {...}}]<|/tool_call|>`
    pub(crate) const PHI4_MINI: Self = Self {
        name: "phi4_mini_json",
        signs: &["<|tool_call|>[{"],
        open: "<|tool_call|>",
        before_name: &[r#"[{"name": ""#],
        body: Body::Json { arguments_key: "arguments", has_id: false },
        close: Some("<|/tool_call|>"),
        // The template that vLLM has for this model asks for the prefix.
        bare_calls: BareCalls::List { prefix: "functools[" },
        ..Self::MISTRAL_LIST
    };

    /// `<TOOLCALL>[{"name": "f", "arguments": {...}}]</TOOLCALL>`
    pub(crate) const NEMOTRON: Self = Self {
        name: "nemotron_json",
        signs: &["<TOOLCALL>[{"],
        gap: "\n",
        open: "<TOOLCALL>",
        close: Some("</TOOLCALL>"),
        bare_calls: BareCalls::Never,
        ..Self::PHI4_MINI
    };

    /// `<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{...}<｜tool▁call▁end｜><｜tool▁calls▁end｜>`
    pub(crate) const DEEPSEEK_V31: Self = Self {
        name: "deepseek_v31",
        signs: &["<｜tool▁call▁begin｜>f<｜tool▁sep｜>"],
        open: "<｜tool▁calls▁begin｜>",
        body: Body::Delimited(&DEEPSEEK_V31_MARKERS),
        close: Some("<｜tool▁calls▁end｜>"),
        grouping: Grouping::Shared(""),
        think_tags: Some(ThinkTags::UNSPACED),
        ..Self::UNSPACED
    };

    /// DeepSeek V3.1's markers around `function<｜tool▁sep｜>f`, with the arguments in a code block below it.
    pub(crate) const DEEPSEEK_V3: Self = Self {
        name: "deepseek_v3",
        signs: &["<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n"],
        body: Body::Delimited(&CallMarkers { layout: Layout::Fenced, ..DEEPSEEK_V31_MARKERS }),
        grouping: Grouping::Shared("\n"),
        ..Self::DEEPSEEK_V31
    };

    /// `<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{...}<|tool_call_end|>`, inside a section.
    pub(crate) const KIMI_K2: Self = Self {
        name: "kimi_k2",
        signs: &["<|tool_call_argument_begin|>"],
        open: "<|tool_calls_section_begin|>",
        body: Body::Delimited(&KIMI_K2_MARKERS),
        close: Some("<|tool_calls_section_end|>"),
        stop_tokens: &["<|im_end|>"],
        ..Self::DEEPSEEK_V31
    };

    /// `<|tool_call_start|>[f(a='text'), g()]<|tool_call_end|>`
    pub(crate) const LFM2: Self = Self {
        name: "lfm2",
        signs: &["<|tool_call_start|>[f("],
        open: "<|tool_call_start|>",
        before_name: &["["],
        body: Body::Python,
        after_body: "]",
        close: Some("<|tool_call_end|>"),
        grouping: Grouping::Shared(", "),
        think_tags: Some(ThinkTags::UNSPACED),
        ..Self::UNSPACED
    };
}

const DEEPSEEK_V31_MARKERS: CallMarkers = CallMarkers {
    open: "<｜tool▁call▁begin｜>",
    separator: "<｜tool▁sep｜>",
    close: "<｜tool▁call▁end｜>",
    layout: Layout::Name,
};

const KIMI_K2_MARKERS: CallMarkers = CallMarkers {
    open: "<|tool_call_begin|>",
    separator: "<|tool_call_argument_begin|>",
    close: "<|tool_call_end|>",
    layout: Layout::Id,
};

const QWEN3_CODER_TAGS: ArgumentTags = ArgumentTags {
    open: "<parameter=",
    quote: "",
    name_end: ">",
    value_open: None,
    close: "</parameter>",
    gap: "\n",
    close_on_new_line: Some("\n</parameter>"),
    end: Some("</function>"),
    after_close: &["<parameter=", "</function>", "</tool_call>"],
    abrupt_open: "\n<parameter=",
    abrupt_end: Some("\n</function>\n</tool_call>"),
};

const GLM47_TAGS: ArgumentTags = ArgumentTags {
    open: "<arg_key>",
    quote: "",
    name_end: "</arg_key>",
    value_open: Some("<arg_value>"),
    close: "</arg_value>",
    gap: "",
    close_on_new_line: None,
    end: None,
    after_close: &["<arg_key>", "</tool_call>"],
    abrupt_open: "<arg_key>",
    abrupt_end: None,
};

const GLM45_TAGS: ArgumentTags = ArgumentTags { gap: "\n", abrupt_open: "\n<arg_key>", ..GLM47_TAGS };

const MINIMAX_M2_TAGS: ArgumentTags = ArgumentTags {
    open: "<parameter name=",
    quote: "\"",
    close_on_new_line: None,
    end: Some("</invoke>"),
    after_close: &["<parameter name=", "</invoke>", "</minimax:tool_call>"],
    abrupt_open: "\n<parameter name=",
    abrupt_end: Some("\n</invoke>\n</minimax:tool_call>"),
    ..QWEN3_CODER_TAGS
};

impl CallSyntax {
    /// Identifies the syntax of a template's rendering of a call to the function `name` with a string argument `a`.
    pub(crate) fn of(call: &str, name: &str) -> Option<&'static Self> {
        let call = call.replace(name, "f");
        Self::ALL.into_iter().find(|syntax| syntax.signs.iter().any(|sign| call.contains(sign)))
    }

    /// The tag that holds a function's name. Models sometimes write it with no `open` before it.
    pub(super) fn function_tag(&self) -> Option<&'static str> {
        match self.body {
            Body::Tags { function_tag, .. } => function_tag,
            _ => None,
        }
    }

    /// The markers that each call has for itself, if it has any besides `open` and `close`.
    pub(super) fn call_markers(&self) -> Option<&'static CallMarkers> {
        match self.body {
            Body::Delimited(markers) => Some(markers),
            _ => None,
        }
    }

    /// Calls with these names and arguments, as the model writes them. Only a `Delimited` body can be written so.
    pub(crate) fn section<'a>(&self, calls: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
        let [before, between, after] = self.call_markers().map(CallMarkers::frame).unwrap_or_default();
        let calls = calls.into_iter().map(|(name, arguments)| format!("{before}{name}{between}{arguments}{after}"));
        let separator = if let Grouping::Shared(separator) = self.grouping { separator } else { "" };
        format!("{}{}{}", self.open, Vec::from_iter(calls).join(separator), self.close.unwrap_or_default())
    }

    /// The markers that a call can start with.
    pub(super) fn openers(&self) -> Vec<&'static str> {
        let list_prefix = match self.bare_calls {
            BareCalls::List { prefix } => Some(prefix),
            _ => None,
        };
        let own_open = self.call_markers().map(|markers| markers.open);
        [self.open].into_iter().chain(self.function_tag()).chain(own_open).chain(list_prefix).collect()
    }

    /// The markers that stand between text and calls.
    pub(super) fn wrappers(&self) -> Vec<&'static str> {
        let own_close = self.call_markers().map(|markers| markers.close);
        self.openers().into_iter().chain(own_close).chain(self.close).collect()
    }

    /// The body that the parser expects. It reads a JSON object in any syntax, so this lets it read both of Mistral's.
    pub(super) fn body_to_read(&self) -> Body {
        if *self == Self::MISTRAL_LIST { Self::MISTRAL_ARGS.body } else { self.body }
    }

    /// Whether the model writes arguments in another way than JSON, so that Hilt rewrites them.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn rewrites_arguments(&self) -> bool {
        !matches!(self.body.arguments(), ArgumentSyntax::Json)
    }

    /// All the markers that the parser looks for.
    pub(super) fn markers(&self) -> Vec<&'static str> {
        let inner = match self.body_to_read() {
            Body::MarkedJson { id_marker, arguments_marker } => vec![id_marker, arguments_marker],
            Body::Delimited(markers) => vec![markers.separator],
            body => body.arguments().markers(),
        };
        [self.wrappers(), inner].concat()
    }
}

impl Body {
    pub(super) fn arguments(self) -> ArgumentSyntax {
        match self {
            Self::Json { .. } | Self::MarkedJson { .. } | Self::Delimited(_) => ArgumentSyntax::Json,
            Self::Python => ArgumentSyntax::Python,
            Self::Tags { tags, .. } => ArgumentSyntax::Tags(tags),
            Self::BareKeys { quote } => ArgumentSyntax::BareKeys { quote },
        }
    }
}

impl PartialEq for CallSyntax {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl std::fmt::Debug for CallSyntax {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(self.name)
    }
}
