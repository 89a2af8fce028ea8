//! Structural tags. The verdicts in `structural_tags.json` are XGrammar's too, which `e2e/test_structural_tags.py` checks.

use hilt_testkit::{Step, TestServer};
use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, allows, chat, tools, turn, with};

fn asking(tag: &Value) -> Value {
    chat(json!({"response_format": with(json!({"type": "structural_tag"}), tag.clone())}))
}

#[tokio::test]
async fn a_tag_allows_the_texts_that_it_describes_and_no_others() {
    let (server, fake) = TestServer::fake(&[]).await;
    let cases: Vec<Value> = serde_json::from_str(include_str!("structural_tags.json")).unwrap();
    for case in cases {
        for (key, is_allowed) in [("allows", true), ("refuses", false)] {
            for text in case[key].as_array().unwrap() {
                let verdict = allows(&server, &fake, &asking(&case["tag"]), text.as_str().unwrap()).await;
                assert_eq!(verdict, is_allowed, "{text} under {}", case["tag"]);
            }
        }
    }
}

#[tokio::test]
async fn every_spelling_constrains_a_raw_prompt() {
    let (server, _) = TestServer::fake(&[]).await;
    let tag = json!({"type": "structural_tag", "format": {"type": "const_string", "value": "fixed"}});
    for spelling in [
        json!({"response_format": tag}),
        json!({"structural_tag": tag.to_string()}),
        json!({"structured_outputs": {"structural_tag": tag.to_string()}}),
        json!({"guided_decoding_guide_type": "structural_tag", "guided_decoding_guide": tag.to_string()}),
    ] {
        assert_eq!(
            server.ok(COMPLETIONS, &with(json!({"prompt": "Hi"}), spelling)).await["choices"][0]["text"],
            "fixed"
        );
    }
}

#[tokio::test]
async fn a_control_token_in_a_marker_is_that_token() {
    let (server, fake) = TestServer::fake(&[]).await;
    let start = server.encode("<|im_start|>").await[0];
    for (trigger, begin) in
        [("<|im_start|>", "<|im_start|>f"), ("<|im_", "<|im_start|>f"), ("to<|im_start|>", "to<|im_start|>f")]
    {
        let tag = json!({"structures": [{"begin": begin, "schema": {"const": 4}, "end": ";"}], "triggers": [trigger]});
        let written = server.encode(&format!("Go {begin}4; on")).await;
        assert!(written.contains(&start));
        fake.script([Step::Emit(written), Step::Eos]);
        let body = with(asking(&tag), json!({"prompt": "Hi", "messages": null, "skip_special_tokens": false}));
        assert_eq!(server.ok(COMPLETIONS, &body).await["choices"][0]["text"], format!("Go {begin}4; on"));
    }
}

#[tokio::test]
async fn calls_in_a_tag_are_read_and_cannot_go_around_it() {
    let (server, fake) = TestServer::fake(&[]).await;
    let begin = "<tool_call>\n{\"name\": \"weather\", \"arguments\": ";
    let call = json!({"begin": begin, "schema": {"const": {"city": "Oslo"}}, "end": "}\n</tool_call>"});
    let body = with(asking(&json!({"structures": [call], "triggers": ["<tool_call>"]})), json!({"tools": tools()}));
    let calling = |city: &str| format!("{begin}{{\"city\": \"{city}\"}}}}\n</tool_call>");
    assert!(!allows(&server, &fake, &body, &calling("Rome")).await);
    fake.script([Step::Emit(server.encode(&calling("Oslo")).await), Step::Eos]);
    assert_eq!(turn(&server, &body).await["calls"], json!([["weather", r#"{"city": "Oslo"}"#]]));
}

#[tokio::test]
async fn what_cannot_be_enforced_is_refused_with_its_cause() {
    let (server, _) = TestServer::fake(&[]).await;
    let text = json!({"type": "any_text"});
    let doubling = (0..20)
        .fold(text.clone(), |content, _| json!({"type": "tag", "begin": "<", "content": content, "end": ["", ">"]}));
    let cases = [
        (json!({}), "response_format.format: this field is required"),
        (json!({"format": {"type": "any_tokens"}}), "unknown variant `any_tokens`"),
        (
            json!({"format": {"type": "json_schema", "json_schema": true, "style": "qwen_xml"}}),
            "the only `style` is `json`",
        ),
        (json!({"format": {"type": "sequence", "elements": [text, text]}}), "can follow free text"),
        (json!({"format": {"type": "star", "content": text}}), "cannot be repeated"),
        (json!({"format": {"type": "regex", "pattern": "("}}), "cannot be enforced"),
        (json!({"format": doubling}), "more than 4096 formats"),
        (json!({"structures": [{"begin": "<a>", "end": "</a>"}], "triggers": ["<b"]}), "exactly one of the triggers"),
    ];
    for (tag, cause) in cases {
        let (status, reply) = server.post(CHAT, &asking(&tag)).await;
        assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains(cause), "{reply}");
    }
}
