//! The files beside `tokenizer.json`. `e2e/test_tokenizers.py` compares far more with `transformers` itself.

use hilt_testkit::TestServer;
use serde_json::json;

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
fn llama2(config: serde_json::Value) -> Folder {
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
