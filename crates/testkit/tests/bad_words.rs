//! `bad_words`, which no spelling in tokens gets around.

use hilt_testkit::{Step, TestServer};
use serde_json::json;

use crate::support::{COMPLETIONS, completion, llama};

#[tokio::test]
async fn a_mask_allows_exactly_the_tokens_that_complete_no_word() {
    let (server, fake) = TestServer::fake(&[]).await;
    let words = ["the", "aab", "e t", "é", "Q"];
    server.ok(COMPLETIONS, &completion(json!({"bad_words": words, "max_tokens": 0}))).await;
    let constraint = fake.requests().pop().unwrap().constraint.unwrap();
    let vocabulary = server.vocabulary();
    let has_word =
        |bytes: &[u8]| words.iter().any(|word| bytes.windows(word.len()).any(|part| part == word.as_bytes()));

    // The output is made of single bytes of the words, so that it keeps beginning them.
    let alphabet = words.concat().into_bytes();
    let letters: Vec<u32> =
        (0..997).filter(|&id| matches!(vocabulary.bytes(id), [byte] if alphabet.contains(byte))).collect();
    let mut rng = fastrand::Rng::with_seed(3);
    let mut guide = constraint.start();
    let mut output = Vec::new();
    let mut last = None;
    for _ in 0..200 {
        let mask = guide.next_mask(last).unwrap();
        let tail = &output[output.len().saturating_sub(3)..];
        for token in 0..997 {
            assert_eq!(mask.allows(token), !has_word(&[tail, vocabulary.bytes(token)].concat()), "{tail:?} {token}");
        }
        let allowed: Vec<u32> = letters.iter().copied().filter(|&token| mask.allows(token)).collect();
        last = rng.choice(allowed);
        output.extend(vocabulary.bytes(last.unwrap()));
    }
}

#[tokio::test]
async fn a_real_model_keeps_to_a_grammar_and_to_the_words_together() {
    let server = llama(&[]).await;
    let body = completion(json!({"regex": "[ab]{12}", "bad_words": ["aa", "bbb"], "n": 8, "seed": 1}));
    for choice in server.ok(COMPLETIONS, &body).await["choices"].as_array().unwrap() {
        let text = choice["text"].as_str().unwrap();
        assert!(text.len() == 12 && text.replace(['a', 'b'], "").is_empty(), "{text}");
        assert!(!text.contains("aa") && !text.contains("bbb"), "{text}");
    }
    let (status, reply) = server.post(COMPLETIONS, &completion(json!({"regex": "ab", "bad_words": "ab"}))).await;
    assert!(status == 400 && reply.to_string().contains("rules out every token"), "{reply}");
}

#[tokio::test]
async fn a_control_token_is_banned_only_by_its_whole_name() {
    let (server, fake) = TestServer::fake(&[]).await;
    fake.script([Step::Eos]);
    for (word, finish) in [("end", "stop"), ("<|im_end|>", "length")] {
        let reply = server.ok(COMPLETIONS, &completion(json!({"bad_words": [word], "max_tokens": 2}))).await;
        assert_eq!(reply["choices"][0]["finish_reason"], finish);
    }
}
