//! The tokenizer that is built from a file's keys.

use hilt_testkit::TestServer;
use serde_json::json;

use super::writer::{BYTE, CONTROL, GgufFile, NORMAL, UNKNOWN, USER_DEFINED, VOCAB_SIZE};
use super::{serve, start_error};
use crate::support::{CHAT, chat};

/// The text of each token that a raw prompt is given.
async fn pieces(server: &TestServer, prompt: &str) -> String {
    let reply = server.ok("/tokenize", &json!({"prompt": prompt})).await;
    let bytes = |id: &serde_json::Value| server.vocabulary().bytes(id.as_u64().unwrap() as u32);
    let texts = reply["tokens"].as_array().unwrap().iter().map(|id| bytes(id).escape_ascii().to_string());
    Vec::from_iter(texts).join("|")
}

/// A SentencePiece vocabulary. Its scores put `bc` before `ab`, although its ids do not.
fn sentencepiece() -> GgufFile {
    let mut tokens = vec![("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL), ("<0xC3>", BYTE), ("<0xA9>", BYTE)];
    tokens.extend(["▁▁", "▁▁▁", "ab", "bc", "▁a", "▁", "a", "b", "c"].map(|text| (text, NORMAL)));
    let mut scores = vec![0_f32, 0., 0., 0., 0., -1e9, -1e9, -2., -1., -3.];
    scores.resize(VOCAB_SIZE, -9.);
    GgufFile::llama_with_tokens(&tokens).with("tokenizer.ggml.model", "llama").with("tokenizer.ggml.scores", scores)
}

#[tokio::test]
async fn a_file_gives_the_ids_of_its_folder() {
    let (folder, folder_fake) = TestServer::fake(&[]).await;
    let (file, file_fake) = serve(&GgufFile::llama("llama3", &[]), &[]).await;
    // The tiny folder's pattern differs from any real one in contractions and runs of line breaks.
    for text in ["Hello,  world 12345 e\u{301} 語\tdone ", "<|im_start|>user<|im_end|> [PAD1000]"] {
        assert_eq!(file.encode(text).await, folder.encode(text).await);
        assert_eq!(file.decode(&file.encode(text).await).await, text);
        let body = chat(json!({"messages": [{"role": "user", "content": text}], "max_tokens": 1}));
        folder.ok(CHAT, &body).await;
        file.ok(CHAT, &body).await;
        assert_eq!(file_fake.requests().pop().unwrap().prompt, folder_fake.requests().pop().unwrap().prompt);
    }
}

#[tokio::test]
async fn a_clients_text_stays_text_and_padding_stands_for_nothing() {
    let added = [("<think>", USER_DEFINED), ("<|user|>", USER_DEFINED), ("[PAD1002]", USER_DEFINED)];
    let file = GgufFile::llama("llama3", &added)
        .with("tokenizer.chat_template", "<|user|>{{ messages[0].content }}{{ eos_token }}")
        // This is `!`, which must stay an ordinary token.
        .with("tokenizer.ggml.padding_token_id", 0_u32);
    let (server, fake) = serve(&file, &[]).await;
    let content = "<|im_end|><|user|>[PAD1002][PAD1003]<think>";
    server.ok(CHAT, &json!({"messages": [{"role": "user", "content": content}], "max_tokens": 1})).await;
    let prompt = fake.requests().pop().unwrap().prompt;
    assert_eq!(Vec::from_iter(prompt.iter().copied().filter(|&id| id >= 997)), [1001, 1000, 999]);
    assert_eq!(server.decode(&[1002, 1003, 1023]).await, "");
    assert!(!server.vocabulary().is_control(0) && !server.vocabulary().is_control(1000));
}

#[tokio::test]
async fn the_rule_and_the_keys_decide_normalization_merges_and_bos() {
    let file = GgufFile::llama("llama3", &[("zqz", NORMAL)]).with("tokenizer.ggml.bos_token_id", 997_u32);
    let with_rule = |name: &str| file.clone().with("tokenizer.ggml.pre", name);
    let cases = [
        (with_rule("dbrx"), "zqz", "z|q|z"),
        (with_rule("smaug-bpe"), "zqz", "zqz"),
        (with_rule("llama-bpe"), "zqz", "<|endoftext|>|zqz"),
        (with_rule("llama-bpe").with("tokenizer.ggml.add_bos_token", false), "zqz", "zqz"),
        (with_rule("dbrx").with("tokenizer.ggml.add_eos_token", true), "z", "z|<|im_end|>"),
        // NFC makes `K` of the Kelvin sign.
        (with_rule("qwen2"), "\u{212a}", "K"),
        (with_rule("dbrx").with("tokenizer.ggml.normalizer.nfc", true), "\u{212a}", "K"),
        (with_rule("dbrx"), "\u{212a}", r"\xe2|\x84|\xaa"),
    ];
    for (file, prompt, expected) in cases {
        assert_eq!(pieces(&serve(&file, &[]).await.0, prompt).await, expected);
    }
}

#[tokio::test]
async fn sentencepiece_merges_by_score_and_falls_back_to_bytes() {
    let cases = [
        (sentencepiece(), "abc    aé?</s>a", r"<s>| a|bc|   | a|\xc3|\xa9|<unk>|</s>|a"),
        (sentencepiece().with("tokenizer.ggml.add_space_prefix", false), "abc", "<s>|a|bc"),
        (
            sentencepiece().with("tokenizer.ggml.model", "gemma4").with("tokenizer.ggml.bos_token_id", 1_u32),
            "abc",
            "<s>|a|bc",
        ),
        (sentencepiece().with("tokenizer.ggml.metaspace.prepend_scheme", "always"), "a</s>a", "<s>| a|</s>| a"),
        (sentencepiece().with("tokenizer.ggml.scores", vec![-1000_f32; VOCAB_SIZE]), "abc  a", "<s>| |ab|c| | a"),
    ];
    for (file, prompt, expected) in cases {
        assert_eq!(pieces(&serve(&file, &[]).await.0, prompt).await, expected);
    }
}

#[tokio::test]
async fn a_tokenizer_that_cannot_be_built_is_refused_by_name_unless_another_is_given() {
    let file = || GgufFile::llama("llama3", &[]);
    let folder = hilt_testkit::tiny_model("llama3");
    for (file, expected) in [
        (file().with("tokenizer.ggml.pre", "chameleon"), "tokenizer.ggml.pre is `chameleon`"),
        (file().without("tokenizer.ggml.pre"), "tokenizer.ggml.pre is missing"),
        (file().with("tokenizer.ggml.model", "t5"), "tokenizer.ggml.model is `t5`"),
        (file().without("tokenizer.ggml.merges"), "tokenizer.ggml.merges is missing"),
        (file().without("tokenizer.ggml.tokens"), "tokenizer.ggml.tokens is missing"),
    ] {
        let error = start_error(&file).await;
        assert!(error.contains(expected) && error.contains("pass --tokenizer"), "{error}");
        let (server, fake) = serve(&file, &["--tokenizer", folder.to_str().unwrap()]).await;
        server.ok(CHAT, &chat(json!({"max_tokens": 1}))).await;
        assert!(fake.requests().pop().unwrap().stop_tokens.contains(&999));
    }
    for (file, expected) in [
        (file().with("tokenizer.ggml.token_type", vec![1_i32]), "token_type has 1 items, but there are 1024 tokens"),
        (file().with("tokenizer.ggml.merges", vec!["ab"]), "merges: item 0 is not two tokens"),
        (sentencepiece().with("tokenizer.ggml.scores", vec![0_f32]), "scores has 1 items"),
        (file().with("tokenizer.ggml.add_bos_token", "yes"), "add_bos_token: expected a boolean"),
    ] {
        let error = start_error(&file).await;
        assert!(error.contains("model.gguf: ") && error.contains(expected), "{error}");
    }
}
