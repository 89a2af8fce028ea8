use std::sync::Arc;

use hilt_harmony::{Marker, Parser};
use hilt_protocol::reply::Part;

use crate::{FIRST_CONTROL, encode, encoding, golden};

fn parse(ids: &[u32]) -> Vec<Part> {
    let (mut parser, mut parts) =
        (Parser::new(encoding(), Arc::new(["f".into(), "get_weather".into()].into())), Vec::new());
    ids.iter().for_each(|&id| parser.push(id, &mut parts));
    parser.flush(&mut parts);
    parts
}

fn text(text: &str) -> Part {
    Part::Text(text.into())
}

fn thought(text: &str) -> Part {
    Part::Reasoning(text.into())
}

fn call(name: &str, arguments: &str) -> Part {
    Part::ToolCall { name: name.into(), arguments: arguments.into() }
}

/// `S`, `C`, `T`, `M` and `E` in brackets stand for start, channel, constrain, message and end.
fn tokens(reply: &str) -> Vec<u32> {
    let markers = ["[S]", "[C]", "[T]", "[M]", "[E]"].into_iter().zip(Marker::ALL);
    encode(&markers.fold(reply.to_owned(), |reply, (short, marker)| reply.replace(short, marker.spelling())))
}

#[test]
fn sound_and_garbled_replies() {
    let long = "word\n".repeat(100);
    for (reply, expected) in [
        ("[C]analysis[M]Hm.[E][S]assistant[C]final[M]Hi 🦜<|return|>", vec![thought("Hm."), text("Hi 🦜")]),
        ("[C]commentary to=functions.f [T]json[M]{}<|call|>", vec![call("f", "{}")]),
        (" to=functions.f[C]commentary json[M]{}<|call|>", vec![call("f", "{}")]),
        ("[C]analysis to=f code[M]{}", vec![call("f", "{}")]),
        ("[C]commentary[M]Wait.[E][S]assistant[C]final[M]Done.", vec![text("Wait.\nDone.")]),
        // No header, or no message marker.
        ("Plain\n\ntext to=f", vec![text("Plain\n\ntext to=f")]),
        (&long, vec![text(&long)]),
        ("[C]analysis[M]a[E][S]assistant[C]final Hello there<|return|>", vec![thought("a"), text("Hello there")]),
        ("[C]commentary to=functions.f [T]json{\"a\": 1}<|call|>", vec![call("f", "{\"a\": 1}")]),
        // No start, no end, or two starts.
        ("[C]analysis[M]a[E][C]final[M]b", vec![thought("a"), text("b")]),
        ("[C]analysis[M]a[E]assistant[C]final[M]b", vec![thought("a"), text("b")]),
        ("[C]analysis[M]a[S]assistant[C]final[M]b", vec![thought("a"), text("b")]),
        ("[C]analysis[M]a[C]final[M]b", vec![thought("a"), text("b")]),
        ("[S][S]assistant[S]assistant[C]final[M]b", vec![text("b")]),
        // Junk in the header.
        ("[C][M]b", vec![text("b")]),
        ("[C]comment??[M]a", vec![thought("a")]),
        ("[C]??[C]final?[M]b", vec![text("b")]),
        ("[C]final [T]json[M]{}", vec![text("{}")]),
        ("[C]commentary to=functions.f[C]commentary[M]{}", vec![call("f", "{}")]),
        (" to=functions.f[C]commentary to=functions.g to=[M]{}", vec![call("f", "{}")]),
        // A call that nobody can answer, and a result that the model made up.
        ("[C]commentary to=browser.search[M]{}<|call|>", vec![thought("{}")]),
        ("[C]final[M]b<|return|>[S]functions.f to=assistant[C]commentary[M]1[E]", vec![text("b"), thought("1")]),
        ("[C]final[M]b<|endoftext|>[M]c[E]<|return|>[E]", vec![text("bc")]),
    ] {
        assert_eq!(parse(&tokens(reply)), expected, "{reply}");
    }
}

#[test]
fn a_reply_cut_anywhere_gives_the_start_of_the_whole() {
    let reply = "[C]analysis[M]Think on.[E][S]assistant[C]commentary[M]Wait.[E]\
                 [S]assistant to=functions.f[C]commentary json[M]{}<|call|>\
                 [S]assistant[C]commentary to=functions.get_weather [T]json[M]{\"a\":1}<|call|>";
    // Real tokens, and a token for each character.
    let spelled = tokens(reply).into_iter().flat_map(|id| match id {
        FIRST_CONTROL.. => vec![id],
        _ => crate::decode(&[id]).chars().flat_map(|character| encode(&character.to_string())).collect(),
    });
    for ids in [tokens(reply), spelled.collect()] {
        let flat = |parts: Vec<Part>| format!("{parts:?}").trim_end_matches(['"', ')', ']', '}', ' ']).to_owned();
        let whole = parse(&ids);
        assert_eq!(whole, [thought("Think on."), text("Wait."), call("f", "{}"), call("get_weather", "{\"a\":1}")]);
        for end in 0..ids.len() {
            let cut = flat(parse(&ids[..end]));
            assert!(flat(whole.clone()).starts_with(&cut), "{cut}");
        }
    }
}

#[test]
fn no_tokens_fail_the_parser_or_leak_a_control_token() {
    let words =
        ["assistant", "analysis", "final", "commentary", " to=", "functions.f", " json", " ", "x", "🦜", "user"];
    let mut pieces: Vec<Vec<u32>> = words.map(encode).into();
    pieces.extend((FIRST_CONTROL..200_020).chain([u32::MAX, encode("🦜")[0]]).map(|id| vec![id]));
    pieces.extend(Marker::ALL.repeat(2).into_iter().map(|marker| vec![encoding().id(marker)]));
    pieces.push(tokens("[C]commentary to=functions.f"));
    let (mut rng, mut calls) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..400 {
        let ids: Vec<u32> = (0..rng.usize(..60)).flat_map(|_| rng.choice(&pieces).unwrap().clone()).collect();
        for end in 0..=ids.len() {
            for part in parse(&ids[..end]) {
                assert!(!format!("{part:?}").contains("<|"), "{ids:?} gave {part:?}");
                // Arguments follow their call at once, so they have been folded into it.
                assert!(!matches!(part, Part::Arguments(_)), "{ids:?}");
                calls += usize::from(matches!(part, Part::ToolCall { .. }));
            }
        }
    }
    assert!(calls > 100);
}

#[test]
fn what_is_held_back_is_bounded() {
    // Nothing is read twice but a header, so this is what makes the parser linear.
    for piece in ["a", "[C]x y", " to=f a", "[T]ab"] {
        let (mut parser, mut parts) = (Parser::new(encoding(), Arc::default()), Vec::new());
        tokens(piece).repeat(5000).into_iter().for_each(|id| parser.push(id, &mut parts));
        let mut rest = Vec::new();
        parser.flush(&mut rest);
        assert!(!parts.is_empty() && format!("{rest:?}").len() < 300, "{piece}");
    }
}

#[test]
#[ignore = "needs HILT_PUBLIC_DATA"]
fn golden_replies() {
    let ids = |name| golden(name).split_whitespace().map(|id| id.parse().unwrap()).collect::<Vec<u32>>();
    let answer = ids("simple_reasoning_response");
    assert!(matches!(&parse(&answer)[..], [Part::Reasoning(_), Part::Text(text)] if text == "2 + 2 = 4."));

    let (mut parser, mut parts) = (Parser::new(encoding(), Arc::new(["lookup_weather".into()].into())), Vec::new());
    ids("simple_tool_call").into_iter().for_each(|id| parser.push(id, &mut parts));
    assert_eq!(parts[1..], [call("lookup_weather", "{\"location\": \"Tokyo\"}")]);
}
