//! The tokenizer against the `tokenizers` crate's own pipeline, which takes a text whole.

use std::cell::Cell;

use serde_json::{Map, Value, json};

use super::{TextLimits, Tokenizer, long_words};

const MARKER: &str = "<|m|>";
const FRAGMENTS: [&str; 24] = [
    " ", "  ", "\n", "\r\n", "\t", "a", "aa", "b", "ab", "A", "'s", "1", "234", ".", "é", "e\u{301}", "ﬁ", "語", "▁",
    "\u{4}", MARKER, "<l>", "<r>", "word",
];

/// A BPE model with random merges over the characters that the fragments come to.
fn model(alphabet: &str, byte_fallback: bool, rng: &mut fastrand::Rng) -> Value {
    let mut texts: Vec<String> = alphabet.chars().map(String::from).collect();
    let mut merges = Vec::new();
    // Runs of one character make long tokens, as they do in real vocabularies.
    let mut pairs: Vec<(String, String)> = Vec::new();
    for text in &texts[..2] {
        pairs.extend([1, 2, 4, 8].map(|count| (text.repeat(count), text.repeat(count))));
    }
    for round in 0..200 {
        let mut pick = || texts[rng.usize(..texts.len())].clone();
        let (left, right) = pairs.get(round).cloned().unwrap_or_else(|| (pick(), pick()));
        let merged = format!("{left}{right}");
        if !texts.contains(&merged) {
            texts.push(merged);
            merges.push([left, right]);
        }
    }
    texts.extend((0..256).filter(|_| byte_fallback).map(|byte| format!("<0x{byte:02X}>")));
    let vocab: Map<String, Value> = texts.into_iter().zip(0..).map(|(text, id)| (text, json!(id))).collect();
    json!({"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": byte_fallback})
}

fn file(normalizer: Value, pre_tokenizer: Value, normalized: bool) -> String {
    let is_byte_level = pre_tokenizer.to_string().contains("ByteLevel");
    let alphabet = if is_byte_level { "ĠaĊčĉbA's1234.<|m>Ã©" } else { "▁a\nbA's1234.<|m>éfi" };
    let token = |content: &str, flag: &str| {
        let mut token = json!({
            "id": 0, "content": content, "normalized": normalized,
            "special": false, "single_word": false, "lstrip": false, "rstrip": false,
        });
        token[flag] = true.into();
        token
    };
    let file = json!({
        "added_tokens": [token(MARKER, "special"), token("<l>", "lstrip"), token("<r>", "rstrip"), token("word", "single_word")],
        "normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "decoder": {"type": "ByteFallback"},
        "model": model(alphabet, !is_byte_level, &mut fastrand::Rng::with_seed(1)),
    });
    file.to_string()
}

fn byte_level(use_regex: bool, add_prefix_space: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex})
}

fn llama3_words() -> Value {
    let pattern = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    json!({"type": "Sequence", "pretokenizers": [split, byte_level(false, false)]})
}

fn llama2_normalizer() -> Value {
    let spaces = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]})
}

fn bert_normalizer() -> Value {
    json!({"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true})
}

fn random_text(rng: &mut fastrand::Rng, longest_run: usize) -> String {
    let mut text = String::new();
    for _ in 0..rng.usize(..30) {
        let count = if rng.u8(..8) == 0 { rng.usize(..longest_run) } else { 1 };
        text += &FRAGMENTS[rng.usize(..FRAGMENTS.len())].repeat(count);
    }
    text
}

#[test]
fn every_kind_of_pipeline_gives_the_librarys_ids() {
    let metaspace = |scheme: &str, split: bool| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split});
    let before_bytes = |first: Value| json!({"type": "Sequence", "pretokenizers": [first, byte_level(true, false)]});
    let pipelines = [
        (json!({"type": "NFC"}), llama3_words()),
        (json!({"type": "NFD"}), byte_level(true, true)),
        (Value::Null, before_bytes(json!({"type": "Digits", "individual_digits": true}))),
        (Value::Null, before_bytes(json!({"type": "Punctuation", "behavior": "Contiguous"}))),
        (llama2_normalizer(), Value::Null),
        (Value::Null, metaspace("first", false)),
        (json!({"type": "NFKC"}), metaspace("always", true)),
        (Value::Null, metaspace("never", true)),
        (bert_normalizer(), json!({"type": "BertPreTokenizer"})),
        (
            Value::Null,
            json!({"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace("always", true)]}),
        ),
    ];
    let mut rng = fastrand::Rng::with_seed(2);
    for (normalizer, pre_tokenizer) in pipelines {
        for normalized in [false, true] {
            let file = file(normalizer.clone(), pre_tokenizer.clone(), normalized);
            let library: tokenizers::Tokenizer = file.parse().unwrap();
            let tokenizer = Tokenizer::from_json(&file).unwrap();
            for _ in 0..40 {
                let text = random_text(&mut rng, 150);
                let expected = library.encode_fast(text.as_str(), false).unwrap();
                assert_eq!(
                    tokenizer.encode(&text).unwrap(),
                    expected.get_ids(),
                    "{normalizer} {pre_tokenizer} {text:?}"
                );
            }
        }
    }
}

#[test]
fn a_text_that_is_normalized_in_windows_gives_the_librarys_ids() {
    let file = file(bert_normalizer(), json!({"type": "BertPreTokenizer"}), false);
    let library: tokenizers::Tokenizer = file.parse().unwrap();
    let text = ["Ab, e\u{301}¿語 $".repeat(3000), "語é".repeat(9000)].concat();
    let expected = library.encode_fast(text.as_str(), false).unwrap();
    assert_eq!(Tokenizer::from_json(&file).unwrap().encode(&text).unwrap(), expected.get_ids());
}

#[test]
fn windows_that_agree_give_the_ids_of_the_whole_word() {
    use tokenizers::Model;
    let mut rng = fastrand::Rng::with_seed(3);
    let mut outcomes = [0; 2];
    for round in 0..40 {
        let model: tokenizers::ModelWrapper = serde_json::from_value(model("▁abé", round % 2 == 0, &mut rng)).unwrap();
        for window_bytes in [12, 24, 200] {
            let word = random_text(&mut rng, 150).replace(' ', "▁");
            let mut ids = Vec::new();
            let agreed = long_words::tokenize::<tokenizers::Error>(&model, &word, window_bytes, |text, tokens| {
                assert!(text.len() <= window_bytes);
                ids.extend(tokens.iter().map(|token| token.id));
                Ok(())
            });
            let agreed = agreed.unwrap();
            let whole: Vec<u32> = model.tokenize(&word).unwrap().iter().map(|token| token.id).collect();
            assert!(!agreed || ids == whole, "{word:?} in windows of {window_bytes}");
            outcomes[usize::from(agreed)] += 1;
        }
    }
    assert!(outcomes.iter().all(|&count| count > 10), "{outcomes:?}");
}

#[test]
fn words_longer_than_a_window_give_the_librarys_ids() {
    let text = format!("a\n{}\n{}\u{4}{} b", " ".repeat(20_001), "a".repeat(17_003), "語.".repeat(5000));
    for file in [file(Value::Null, llama3_words(), false), file(llama2_normalizer(), Value::Null, false)] {
        let library: tokenizers::Tokenizer = file.parse().unwrap();
        let ids = Tokenizer::from_json(&file).unwrap().encode(&text).unwrap();
        assert!(ids == library.encode_fast(text.as_str(), false).unwrap().get_ids());
    }
}

#[test]
fn text_after_a_million_spaces_is_still_cut_into_words() {
    let mut lengths = Vec::new();
    let text = format!("{}a b", " ".repeat(1_100_000));
    let mut visit = |word: &str| -> tokenizers::Result<()> {
        lengths.push(word.chars().count());
        Ok(())
    };
    super::pre_tokenizer::PreTokenizer::new(&llama3_words()).unwrap().split(&text, true, &mut visit).unwrap();
    assert_eq!(lengths, [1_099_999, 2, 2]);
}

#[test]
fn tokenizing_stops_within_a_window_of_the_limit_or_of_the_client_leaving() {
    let tokenizer = Tokenizer::from_json(&file(Value::Null, llama3_words(), false)).unwrap();
    for text in [" ".repeat(400_000), "a b ".repeat(100_000), MARKER.repeat(100_000)] {
        let mut ids = Vec::new();
        let few_tokens = TextLimits { max_tokens: 100, ..TextLimits::NONE };
        tokenizer.encode_into(&text, tokenizer.control_tokens(), &few_tokens, &mut ids).unwrap();
        assert!((101..2000).contains(&ids.len()), "{}", ids.len());

        let mut ids = Vec::new();
        let checks = Cell::new(0);
        let leaving = TextLimits { is_cancelled: &|| checks.replace(checks.get() + 1) == 2, ..TextLimits::NONE };
        assert!(tokenizer.encode_into(&text, tokenizer.control_tokens(), &leaving, &mut ids).is_err());
        assert!((1..2000).contains(&ids.len()), "{}", ids.len());
    }
}

#[test]
fn a_normalizer_neither_makes_nor_breaks_a_marker() {
    for (normalizer, disguised) in [("NFKC", "＜|m|＞"), ("NFKC", "＜|m|＞\u{fdd1}"), ("Lowercase", "<|M|>")] {
        let tokenizer = Tokenizer::from_json(&file(json!({"type": normalizer}), llama3_words(), true)).unwrap();
        let marker = tokenizer.control_id(MARKER).unwrap();
        // U+0338 would join the `>` before it.
        for typed in [disguised, MARKER, "\u{338}"] {
            let ids = tokenizer.encode(&format!("{MARKER}{}", tokenizer.escape(typed))).unwrap();
            assert!(ids[0] == marker && !ids[1..].contains(&marker), "{typed}: {ids:?}");
        }
    }
}

#[test]
fn an_escaped_marker_is_not_reached_by_merging_and_may_be_one_character() {
    let token = |content: &str| json!({"id": 0, "content": content, "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false});
    let vocab = json!({"<": 0, "s": 1, ">": 2, "<s": 3, "<s>": 4, "<0xC2>": 5, "<0xA7>": 6});
    let file = json!({
        "added_tokens": [token("<s>"), token("§")], "decoder": {"type": "ByteFallback"},
        "model": {"type": "BPE", "vocab": vocab, "merges": [["<", "s"], ["<s", ">"]], "byte_fallback": true},
    });
    let tokenizer = Tokenizer::from_json(&file.to_string()).unwrap();
    assert_eq!(tokenizer.encode("<s>§").unwrap(), [4, 7]);
    assert_eq!(tokenizer.encode(&tokenizer.escape("<s>§")).unwrap(), [0, 1, 2, 5, 6]);
}
