//! What must hold of the reply parsers, whatever a model writes.
//!
//! An input's bytes are token ids: the 256 bytes, except that those from 128 up stand for the pieces below.

use std::sync::{Arc, LazyLock};

use hilt_protocol::conversation::{Conversation, ResponseFormat, Tool, ToolChoice};
use hilt_protocol::reply::Part;
use serde_json::json;

use super::markup::{CallSyntax, Markup, ThinkTags, Thinking};
use super::{ChatFormat, Ending, HarmonyFormat, MakeParser};
use crate::text::Tokenizer;
use crate::text::fuzz::byte_tokenizer;

const HARMONY_MARKERS: usize = 7;
#[rustfmt::skip]
const PIECES: [&str; 48] = [
    "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>", "assistant",
    "analysis", "commentary", "final", " to=", "functions.", "json", "f", "g",
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]",
    "<function=", "</function>", "<parameter=", "</parameter>", ">", "\n", " ", "{\"name\": \"f\"",
    ", \"arguments\": ", ", \"parameters\": ", "\"name\": ", "{", "}", "[", "]", "\"",
    "\\", ",", "{\"a\": 1}", "<function=f>", "<parameter=a>", "<parameter=n>", "\u{1f980}", "\u{a0}",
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

/// The parts as they would be streamed, folded. Arguments must continue a call, and nothing may come between.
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

/// No marker reaches a part, only declared tools are called, and a sound message is read after any garbage.
pub fn harmony(input: &[u8]) {
    let format = HarmonyFormat::new(Arc::clone(&TOKENIZER), false).expect("it has the markers");
    let sound = tokens(&[132, 128, 135, 129, 138, 131, b'o', b'k']);
    let parts = parse(&format.parser(&conversation(), &[]), &[tokens(input), sound].concat(), Ending::Finished);

    assert!(matches!(parts.last(), Some(Part::Text(text)) if text.ends_with("ok")), "{parts:?}");
    assert!(parts.iter().all(|part| !matches!(part, Part::ToolCall { name, .. } if name != "f")), "{parts:?}");
    let shown = format!("{parts:?}");
    assert!(input.contains(&b'|') || PIECES[..HARMONY_MARKERS].iter().all(|marker| !shown.contains(marker)), "{shown}");
}

/// In every syntax the parts do not depend on how the text is cut into tokens, and a call has a name.
pub fn tool_calls(input: &[u8]) {
    use CallSyntax::{Hermes, Llama3, MistralArgs, MistralList, Qwen3Coder};
    let Some((&mode, input)) = input.split_first() else { return };
    let mode = usize::from(mode);
    let mut conversation = conversation();
    let syntax = Some([Hermes, Qwen3Coder, Llama3, MistralList, MistralArgs][mode % 5]);
    let thinking = [Thinking::Never, Thinking::Optional, Thinking::Open][mode % 3];
    conversation.response_format = (mode & 1 == 1).then_some(ResponseFormat::JsonObject);
    conversation.tool_choice = if mode & 2 == 2 { ToolChoice::Required } else { ToolChoice::Auto };
    let make = Markup { thinking, think_tags: ThinkTags::THINK, syntax }.parser(&conversation, Arc::clone(&TOKENIZER));

    let ending = if mode & 4 == 4 { Ending::Finished } else { Ending::CutShort };
    let tokens = tokens(input);
    let bytes = tokens.iter().flat_map(|&token| TOKENIZER.vocabulary().bytes(token));
    let parts = parse(&make, &tokens, ending);
    let text = Vec::from_iter(bytes.copied());
    let shown = String::from_utf8_lossy(&text);
    assert_eq!(
        parts,
        parse(&make, &Vec::from_iter(text.iter().map(|&byte| byte.into())), ending),
        "{syntax:?}: {shown:?}"
    );
    assert!(
        parts.iter().all(|part| !matches!(part, Part::ToolCall { name, .. } if name.is_empty())),
        "{shown:?}: {parts:?}"
    );
}
