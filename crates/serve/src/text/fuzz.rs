//! A fuzz target for stop string matching, and a tokenizer for other modules' fuzz targets and tests.

use std::sync::Arc;

use serde_json::{Map, json};

use super::{StopMatcher, Tokenizer};

/// Token `b` is the byte `b`, and token `256 + i` is `pieces[i]`. The first `control_tokens` pieces are control tokens.
pub(crate) fn byte_tokenizer(pieces: &[&str], control_tokens: usize) -> Arc<Tokenizer> {
    let bytes = (0..256).map(|byte| format!("<0x{byte:02X}>"));
    let texts = bytes.chain(pieces.iter().map(|&piece| piece.to_owned()));
    let vocab: Map<_, _> = texts.zip(0..).map(|(text, id)| (text, json!(id))).collect();
    let control_token = |index: usize| {
        json!({
            "id": 256 + index, "content": pieces[index], "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let file = json!({
        "added_tokens": Vec::from_iter((0..control_tokens).map(control_token)), "decoder": {"type": "ByteFallback"},
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
    });
    Arc::new(Tokenizer::from_json(&file.to_string()).expect("the file is valid"))
}

/// Checks that, however a text is split, the output is the text up to the first completed stop string.
pub fn stop_strings(input: &[u8]) {
    let Some((&mode, input)) = input.split_first() else { return };
    let spelled: String = input.iter().map(|byte| ['a', 'b', 'é', '🦀', '|'][usize::from(byte % 5)]).collect();
    let words: Vec<String> = spelled.split('|').map(Into::into).collect();
    let (stops, pieces) = words.split_at(words.len().min(1 + usize::from(mode % 3)));
    let stops = Vec::from_iter(stops.iter().filter(|stop| !stop.is_empty()).cloned());
    let keep_stop = mode & 1 == 1;

    let text = pieces.concat();
    let cut = (0..=text.len()).filter_map(|end| text.get(..end)).find_map(|prefix| {
        let before = stops.iter().filter_map(|stop| prefix.strip_suffix(stop.as_str())).min()?;
        Some(if keep_stop { prefix } else { before })
    });

    let mut matcher = StopMatcher::new(stops.clone().into(), keep_stop);
    let mut shown = String::new();
    let is_stopped = pieces.iter().any(|piece| {
        let (safe, stop) = matcher.push(piece, true);
        shown += &safe;
        stop.is_some()
    });
    shown += &matcher.flush();
    assert_eq!((shown.as_str(), is_stopped), (cut.unwrap_or(&text), cut.is_some()), "{stops:?} in {pieces:?}");
}
