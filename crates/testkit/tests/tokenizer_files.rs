//! The files beside `tokenizer.json`, and Kimi's `tiktoken.model` in its place.
//!
//! `e2e/test_tokenizers.py` compares far more with `transformers` itself, and `e2e/test_tiktoken.py` with `tiktoken`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hilt_testkit::TestServer;
use serde_json::{Value, json};

use crate::command_line::{launch, serve};
use crate::support::{Folder, parsed};

#[tokio::test]
async fn tokens_that_only_other_files_list_are_tokens() {
    let listed = json!({"1000": {"content": "<|a|>", "special": true}, "1001": {"content": "<b>", "lstrip": true}});
    let older = Folder::of("llama3");
    older.write("added_tokens.json", json!({"<b>": 1001, "<|a|>": 1000}).to_string());
    older.write("special_tokens_map.json", json!({"additional_special_tokens": ["<|a|>", "<|c|>"]}).to_string());
    let newer = Folder::of("llama3");
    newer.set(
        "tokenizer_config.json",
        json!({"added_tokens_decoder": listed, "extra_special_tokens": {"c_token": "<|c|>"}}),
    );

    for (folder, text) in [(older, "<|a|><b><|c|>"), (newer, "<|a|>  <b><|c|>")] {
        folder.set("config.json", json!({"vocab_size": 1024}));
        let (server, _) = TestServer::fake(&[folder.arg()]).await;
        assert_eq!(server.encode(text).await, [1000, 1001, 1002]);
        assert_eq!([1000, 1001, 1002].map(|id| server.vocabulary().is_control(id)), [true, false, true]);
    }
}

/// Spells `a` and spaces, with the normalizer of Llama 2's file.
fn llama2(config: Value) -> Folder {
    let folder = Folder::of("llama3");
    let spaces = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let file = json!({
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]},
        "decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        "model": {"type": "BPE", "vocab": {"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4, "▁a": 5}, "merges": [["▁", "a"]]},
    });
    folder.write("tokenizer.json", file.to_string());
    let base =
        json!({"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "chat_template": "{{ messages[-1].content }}"});
    folder.write("tokenizer_config.json", crate::support::with(base, config).to_string());
    folder
}

#[tokio::test]
async fn llamas_class_decides_where_a_space_is_put_in_front() {
    for (config, expected) in [
        (json!({}), &[5, 1, 4, 1, 5][..]),
        (json!({"legacy": true}), &[5, 1, 5, 1, 5]),
        (json!({"add_prefix_space": false}), &[4, 1, 4, 1, 5]),
        (json!({"tokenizer_class": "PreTrainedTokenizerFast"}), &[5, 1, 5, 1, 3, 5]),
    ] {
        let folder = llama2(config.clone());
        let (server, _) = TestServer::fake(&[folder.arg()]).await;
        assert_eq!(server.encode("a<s>a<s> a").await, expected, "{config}");
    }
}

#[tokio::test]
async fn a_continued_reply_keeps_the_space_that_a_new_one_loses() {
    let folder = llama2(json!({}));
    let (server, fake) = TestServer::fake(&[folder.arg()]).await;
    for (continues, expected) in [(false, "a"), (true, " a")] {
        let body = json!({"messages": [{"role": "assistant", "content": "a"}], "continue_final_message": continues});
        assert_eq!(parsed(&server, &fake, "a", &body).await["content"], expected);
    }
}

/// A `tiktoken.model` with every byte, and then `ab`, `bc` and `abc`.
pub(crate) fn tiktoken_file() -> String {
    let tokens = (0..=u8::MAX).map(|byte| vec![byte]).chain(["ab", "bc", "abc"].map(Vec::from));
    tokens.enumerate().map(|(rank, token)| format!("{} {rank}\n", BASE64_STANDARD.encode(token))).collect()
}

/// The `tokenizer_config.json` that goes with it. As in Kimi's, the ids of the added tokens have gaps.
pub(crate) fn tiktoken_config() -> Value {
    let added = json!({"259": {"content": "[EOS]", "special": true}, "262": {"content": "<think>", "special": false}});
    json!({"tokenizer_class": "TikTokenTokenizer", "eos_token": "[EOS]", "added_tokens_decoder": added})
}

fn kimi(file: &str, config: &Value) -> Folder {
    let folder = Folder::of("llama3");
    folder.remove("tokenizer.json");
    folder.write("tiktoken.model", file);
    folder.write("tokenizer_config.json", config.to_string());
    folder
}

#[tokio::test]
async fn a_tiktoken_file_merges_by_rank_and_its_added_tokens_keep_their_ids() {
    let folder = kimi(&tiktoken_file(), &tiktoken_config());
    let (server, _) = TestServer::fake(&[folder.arg()]).await;
    let text = "abcbc é<think>[EOS]<|reserved_token_260|>";
    let ids = server.encode(text).await;
    assert_eq!(ids, [258, 257, 32, 0xc3, 0xa9, 262, 259, 260]);
    assert_eq!(server.decode(&ids).await, text);
    assert_eq!([259, 260, 262].map(|id| server.vocabulary().is_control(id)), [true, true, false]);
}

#[test]
fn a_tiktoken_file_that_is_damaged_or_has_an_unknown_class_is_refused() {
    let file = tiktoken_file();
    for (file, config, cause) in [
        (file.clone(), json!({"tokenizer_class": "QWenTokenizer"}), "the rule for words is unknown"),
        (format!("{file}<html>"), tiktoken_config(), "line 260 is not a token"),
        (format!("{file}eHk= 4000000000"), tiktoken_config(), "go wrong at 259"),
        (format!("{file}YWI= 259"), tiktoken_config(), "listed twice"),
        (file.replace("AA== 0", "eHk= 0"), tiktoken_config(), "the byte 0 has no token"),
    ] {
        let folder = kimi(&file, &config);
        let log = launch(&mut serve(&[folder.arg(), "--backend", "fake"])).map(drop).unwrap_err();
        assert!(log.contains("tiktoken.model") && log.contains(cause), "{log}");
    }
}
