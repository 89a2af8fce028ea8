//! Fuzz targets for the reply parsers: properties that must hold for any model output.
//!
//! Each input byte is a token. Values below 128 are that byte, and those from 128 up select the pieces below.

use std::sync::{Arc, LazyLock};

use hilt_protocol::conversation::{Conversation, ResponseFormat, Tool, ToolChoice};
use hilt_protocol::reply::Part;
use serde::de::IgnoredAny;
use serde_json::json;

use super::markup::{CallSyntax, Markup, ThinkTags, Thinking};
use super::{ChatFormat, Ending, HarmonyFormat, MakeParser};
use crate::text::Tokenizer;
use crate::text::fuzz::byte_tokenizer;

const HARMONY_MARKERS: usize = 7;
#[rustfmt::skip]
const PIECES: [&str; 98] = [
    "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>", "assistant",
    "analysis", "commentary", "final", " to=", "functions.", "json", "f", "g",
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]",
    "<function=", "</function>", "<parameter=", "</parameter>", ">", "\n", " ", "{\"name\": \"f\"",
    ", \"arguments\": ", ", \"parameters\": ", "\"name\": ", "{", "}", "[", "]", "\"",
    "\\", ",", "{\"a\": 1}", "<function=f>", "<parameter=a>", "<parameter=n>", "\u{1f980}", "\u{a0}",
    "<|tool_call>", "<tool_call|>", "<|\"|>", "call:", ":", "a:", "<|channel>", "<channel|>",
    "thought", "<|turn>", "model\n", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<arg_key>n</arg_key>",
    "<minimax:tool_call>", "</minimax:tool_call>", "<invoke name=", "</invoke>", "<parameter name=", "<|tool_call|>",
    "<|/tool_call|>", "functools[",
    "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>",
    "function", "```", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>", "<|tool_call_end|>", ":0", "<|tool_call_start|>", "f(", "(", ")", "a=", "'", "'''",
    "True", "\\u", "d83e", "\\x", "<TOOLCALL>", "</TOOLCALL>",
];

/// The start of a call, for each syntax whose calls random pieces would seldom open.
const CALL_STARTS: [(&CallSyntax, &str); 9] = [
    (&CallSyntax::DEEPSEEK_V3, "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>"),
    (&CallSyntax::DEEPSEEK_V31, "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>"),
    (&CallSyntax::KIMI_K2, "<|tool_calls_section_begin|><|tool_call_begin|>functions."),
    (&CallSyntax::LFM2, "<|tool_call_start|>[f("),
    (&CallSyntax::QWEN3_CODER, "<tool_call>\n<function=f>\n<parameter=a>"),
    (&CallSyntax::GLM45, "<tool_call>f\n<arg_key>a</arg_key>"),
    (&CallSyntax::GLM47, "<tool_call>f<arg_key>"),
    (&CallSyntax::MINIMAX_M2, "<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"a\">"),
    (&CallSyntax::GEMMA4, "<|tool_call>call:f{"),
];

/// Token `b` is the byte `b`, and token `256 + i` is piece `i`.
static TOKENIZER: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| byte_tokenizer(&PIECES, HARMONY_MARKERS));

fn tokens(input: &[u8]) -> Vec<u32> {
    let is_piece = |byte: u8| (128..128 + PIECES.len()).contains(&byte.into());
    input.iter().map(|&byte| u32::from(byte) + if is_piece(byte) { 128 } else { 0 }).collect()
}

fn conversation() -> Conversation {
    let parameters = json!({"properties": {"a": {"type": "string"}, "n": {"type": "integer"}}});
    let tool =
        Tool { name: "f".into(), description: None, parameters: Some(parameters), strict: false, input_grammar: None };
    let mut conversation = Conversation::new(Vec::new());
    conversation.tools.push(tool);
    conversation
}

/// Parses `tokens` as a stream and merges the parts. Asserts that arguments directly follow the call they belong to.
fn parse(make: &MakeParser, tokens: &[u32], ending: Ending) -> Vec<Part> {
    let mut parser = make(false);
    let mut whole = Vec::new();
    for token in tokens.iter().map(Some).chain([None]) {
        let mut parts = Vec::new();
        match token {
            Some(&token) => parser.push(token, &mut parts),
            None => parser.flush(ending, &mut parts),
        }
        for part in parts {
            part.append_to(&mut whole);
        }
    }
    assert!(!whole.iter().any(|part| matches!(part, Part::Arguments(_))), "{whole:?}");
    whole
}

/// Checks that no marker leaks into a part, only declared tools are called, and a valid message parses after any
/// garbage.
pub fn harmony(input: &[u8]) {
    let format = HarmonyFormat::new(Arc::clone(&TOKENIZER), false).expect("it has the markers");
    let sound = tokens(&[132, 128, 135, 129, 138, 131, b'o', b'k']);
    let parts = parse(&format.parser(&conversation(), &[]), &[tokens(input), sound].concat(), Ending::Finished);

    assert!(matches!(parts.last(), Some(Part::Text(text)) if text.ends_with("ok")), "{parts:?}");
    assert!(parts.iter().all(|part| !matches!(part, Part::ToolCall { name, .. } if name != "f")), "{parts:?}");
    let shown = format!("{parts:?}");
    assert!(input.contains(&b'|') || PIECES[..HARMONY_MARKERS].iter().all(|marker| !shown.contains(marker)), "{shown}");
}

/// The markup and the conversation that an input's first two bytes stand for.
fn setting(syntax: u8, mode: u8) -> (Markup, Conversation) {
    let syntax = CallSyntax::ALL[usize::from(syntax) % CallSyntax::ALL.len()];
    let mut conversation = conversation();
    conversation.response_format = (mode & 1 == 1).then_some(ResponseFormat::JsonObject);
    conversation.tool_choice = if mode & 2 == 2 { ToolChoice::Required } else { ToolChoice::Auto };
    let usual_tags = if *syntax == CallSyntax::GEMMA4 { ThinkTags::GEMMA4 } else { ThinkTags::THINK };
    let markup = Markup {
        turn_header: syntax.turn_header.filter(|_| mode & 8 == 8),
        thinking: [Thinking::Never, Thinking::Closed, Thinking::Optional, Thinking::Open][usize::from(mode >> 4) % 4],
        think_tags: syntax.think_tags.unwrap_or(usual_tags),
        syntax: Some(syntax),
    };
    (markup, conversation)
}

/// In every syntax the parts do not depend on how the text is cut into tokens, and a call has a name. Arguments that
/// Hilt rewrites as JSON are valid JSON, unless the reply was cut short.
pub fn tool_calls(input: &[u8]) {
    let [syntax, mode, input @ ..] = input else { return };
    let (markup, conversation) = setting(*syntax, *mode);
    let make = markup.parser(&conversation, Arc::clone(&TOKENIZER));
    let ending = if mode & 4 == 4 { Ending::Finished } else { Ending::CutShort };
    // Random pieces seldom open a call, so half of the inputs start inside one.
    let start = markup.syntax.and_then(|syntax| CALL_STARTS.iter().find(|(own, _)| *own == syntax));
    let start = start.filter(|_| mode & 64 == 64).map_or("", |(_, start)| start);
    let tokens = Vec::from_iter(start.bytes().map(u32::from).chain(tokens(input)));

    let bytes = tokens.iter().flat_map(|&token| TOKENIZER.vocabulary().bytes(token));
    let text = Vec::from_iter(bytes.copied());
    let shown = format!("{:?}: {:?}", markup.syntax, String::from_utf8_lossy(&text));
    let parts = parse(&make, &tokens, ending);
    assert_eq!(parts, parse(&make, &Vec::from_iter(text.iter().map(|&byte| byte.into())), ending), "{shown}");
    assert!(parts.iter().all(|part| !matches!(part, Part::ToolCall { name, .. } if name.is_empty())), "{shown}");

    // Any later call may be in JSON, which is passed on as it is.
    if let Some(Part::ToolCall { arguments, .. }) = parts.first()
        && !start.is_empty()
        && markup.syntax.is_some_and(CallSyntax::rewrites_arguments)
        && ending == Ending::Finished
        && markup.thinking != Thinking::Open
    {
        assert!(serde_json::from_str::<IgnoredAny>(arguments).is_ok(), "{shown}: {arguments}");
    }
}
