//! `response_format`.

use hilt_testkit::{TestServer, tiny_model};
use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, allows, chat, completion, llama, with};

#[tokio::test]
async fn each_kind_of_format_allows_what_it_says_and_no_more() {
    let (server, fake) = TestServer::fake(&[]).await;
    let schema = json!({"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]});
    let loosened = with(schema.clone(), json!({"x-guidance": {"whitespace_flexible": true}}));
    let endless = [format!("{{\"a\":{}1}}", " ".repeat(40)), format!("{{\"a\":{}1}}", "\n".repeat(40))];
    let (good, bad) = (
        ["{\"a\":1}", "{\n    \"a\": -20\n}"],
        ["{}", "{\"a\":\"1\"}", "{\"a\":1} ", " {\"a\":1}", &endless[0], &endless[1]],
    );
    let ebnf = r#"
        root ::= term (sign term)*  # Recursive, unlike the last two.
        term ::= number-1 | "(" root ")"
        sign ::= ( | " ") [-+^\x2f]
        number-1 ::= [1-9] [0-9]{0,2} | "\u00e9" [^\]a-z]
    "#;
    let cases: [(Value, &[&str], &[&str]); 8] = [
        (json!({"type": "json_object"}), &good, &["[]", "1", "{", &endless[0]]),
        (json!({"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}), &good, &bad),
        (json!({"type": "json_schema", "json_schema": schema}), &good, &bad),
        (json!({"type": "json", "schema": loosened}), &good, &bad),
        (json!({"type": "json", "schema": {"const": "<|im_end|>"}}), &["\"<|im_end|>\""], &["\"\""]),
        (json!({"type": "regex", "regex": r"\d+/é?"}), &["12/", "1/é"], &["", "12", "1/éé"]),
        (json!({"type": "lark", "lark": "start: \"a\" start? \"b\""}), &["ab", "aabb"], &["aab"]),
        (json!({"type": "ebnf", "ebnf": ebnf}), &["1", "(12 +3)/100^éZ"], &["(1", "1000", "1,2", "éa", "é]"]),
    ];
    for (format, good, bad) in cases {
        let body = chat(json!({"response_format": format}));
        for (replies, expected) in [(good, true), (bad, false)] {
            for reply in replies {
                assert_eq!(allows(&server, &fake, &body, reply).await, expected, "{reply:?} for {format}");
            }
        }
    }
}

#[tokio::test]
async fn a_random_model_writes_valid_json_whatever_else_is_asked() {
    let schema = json!({"type": "array", "items": {"enum": [true, "é", 12]}, "minItems": 2, "maxItems": 3});
    let format = json!({"response_format": {"type": "json", "schema": schema}, "n": 4, "max_tokens": 150, "seed": 1});
    // This one has more logits than tokens.
    let server = TestServer::cpu(&tiny_model("qwen3"), &[]).await.unwrap();
    for extra in [
        json!({}),
        json!({"temperature": 0}),
        json!({"min_tokens": 140}),
        json!({"ignore_eos": true}),
        json!({"top_k": 1, "logit_bias": {"999": 100}}),
    ] {
        let options = with(format.clone(), extra);
        for (path, body, pointer) in
            [(CHAT, chat(options.clone()), "/message/content"), (COMPLETIONS, completion(options), "/text")]
        {
            for choice in server.ok(path, &body).await["choices"].as_array().unwrap() {
                let items: Vec<Value> =
                    serde_json::from_str(choice.pointer(pointer).unwrap().as_str().unwrap()).unwrap();
                assert!((2..=3).contains(&items.len()), "{choice}");
                assert!(
                    items.iter().all(|item| schema["items"]["enum"].as_array().unwrap().contains(item)),
                    "{choice}"
                );
            }
        }
    }
}

#[tokio::test]
async fn a_guided_reply_and_its_neighbours_are_as_they_would_be_alone() {
    let server = llama(&["--max-batch-size", "4"]).await;
    let formats = [json!(null), json!({"type": "json_object"}), json!({"type": "regex", "regex": "[a-z ]+"})];
    let ask = async |seed: usize| {
        let body = completion(json!({"response_format": formats[seed % 3], "seed": seed, "max_tokens": 40}));
        server.ok(COMPLETIONS, &body).await["choices"].take()
    };
    for (seed, crowded) in futures_util::future::join_all((0..9).map(&ask)).await.into_iter().enumerate() {
        assert_eq!(ask(seed).await, crowded);
    }
}

#[tokio::test]
async fn a_monstrous_grammar_is_refused_or_served_and_the_server_lives() {
    let server = llama(&[]).await;
    let nested = |inner: &str| format!("{}{inner}{}", "(".repeat(50_000), ")".repeat(50_000));
    let mut chain = json!({"$ref": "#/$defs/0", "$defs": {"9000": {"type": "null"}}});
    (0..9000).for_each(|link| {
        chain["$defs"][link.to_string()] = json!({"items": {"$ref": format!("#/$defs/{}", link + 1)}})
    });
    let terminals: String = (0..20_000).map(|link| format!("T{link}: \"a\" T{}\n", link + 1)).collect();
    let aliases: serde_json::Map<_, _> =
        (0..15_000).map(|link| (link.to_string(), json!({"$ref": format!("#/{}", link + 1)}))).collect();
    for format in [
        json!({"type": "json", "schema": with(aliases.into(), json!({"$ref": "#/0", "15000": {"type": "null"}}))}),
        json!({"type": "regex", "regex": nested("a")}),
        json!({"type": "regex", "regex": "((a{1000}){1000}){1000}"}),
        json!({"type": "lark", "lark": format!("start: {}", nested("\"a\""))}),
        json!({"type": "lark", "lark": format!("start: T0\n{terminals}T20000: \"b\"")}),
        json!({"type": "ebnf", "ebnf": format!("root ::= {}", nested("\"a\""))}),
        json!({"type": "json", "schema": chain}),
        json!({"type": "json", "schema": {"$ref": "#"}}),
        json!({"type": "json", "schema": {"type": "array", "minItems": 1_000_000_000}}),
        json!({"type": "json", "schema": {"const": "a".repeat(1 << 20)}}),
    ] {
        println!("{:.80}", format.to_string());
        let (status, reply) =
            server.post(COMPLETIONS, &completion(json!({"response_format": format, "max_tokens": 2}))).await;
        assert!(status == 200 || status == 400, "{reply}");
    }
}
