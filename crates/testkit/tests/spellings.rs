//! Requests as clients really spell them: `null` for absent, numbers in quotes, and any content type.

use reqwest::Method;
use serde_json::{Map, Value, json};

use crate::database::Database;
use crate::messages::asking;
use crate::support::{BATCHES, CHAT, COMPLETIONS, MESSAGES, RESPONSES, chat, completion, last_prompt, saying, with};

/// The name of every property anywhere in a schema.
fn names(schema: &Value, found: &mut Map<String, Value>) {
    found.extend(schema["properties"].as_object().into_iter().flatten().map(|(name, _)| (name.clone(), Value::Null)));
    let inner = schema.as_object().into_iter().flat_map(Map::values).chain(schema.as_array().into_iter().flatten());
    inner.for_each(|inner| names(inner, found));
}

/// Gives every object all the keys that it lacks, as null. Schemas and arguments are the client's own data.
fn pad(value: &mut Value, nulls: &Map<String, Value>) {
    if let Some(items) = value.as_array_mut() {
        items.iter_mut().for_each(|item| pad(item, nulls));
    } else if let Some(fields) = value.as_object_mut().filter(|fields| !fields.is_empty()) {
        fields.values_mut().for_each(|field| pad(field, nulls));
        nulls.keys().for_each(|name| _ = fields.entry(name).or_insert(Value::Null));
    }
}

#[tokio::test]
async fn a_request_padded_with_nulls_and_sent_as_a_form_gives_the_same_work() {
    let database = Database::sqlite();
    let (server, fake) = database.serve("", &[]).await;
    let mut nulls = Map::new();
    names(&server.get("/openapi.json").await.1["components"], &mut nulls);
    assert!(nulls.len() > 150);

    let (user, text) = (json!({"role": "user", "content": "Hi"}), json!([{"type": "text", "text": "Hi"}]));
    let (call, function) = (json!({"name": "f", "arguments": "{}"}), json!({"name": "f"}));
    for (path, mut body) in [
        (COMPLETIONS, completion(json!({"stream": true, "stream_options": {"include_usage": true}}))),
        ("/v2/models/tensorrt_llm/generate", json!({"text_input": "Hi", "parameters": {"top_k": 3}})),
        (
            CHAT,
            chat(json!({"response_format": {"type": "text"}, "tools": [{"function": function}], "messages": [
                user, {"role": "assistant", "tool_calls": [{"id": "a", "function": call}]},
                {"role": "tool", "tool_call_id": "a", "content": text},
            ]})),
        ),
        (
            MESSAGES,
            asking(json!({"system": text, "tools": [function], "tool_choice": {"type": "auto"}, "messages": [
                user, {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]},
            ]})),
        ),
        (
            RESPONSES,
            json!({"max_output_tokens": 1, "reasoning": {"effort": "low"}, "text": {"format": {"type": "text"}},
                "tools": [{"type": "function", "name": "f"}, {"type": "custom", "name": "g"}], "input": [
                user, {"type": "reasoning"}, {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "Hi"}]},
            ]}),
        ),
    ] {
        (body["seed"], body["max_tokens"]) = (1.into(), 1.into());
        server.ok(path, &body).await;
        pad(&mut body, &nulls);
        // This is the type that `curl -d` sends.
        let request = server.request(Method::POST, path).header("content-type", "application/x-www-form-urlencoded");
        let (status, reply) = server.send(request.body(format!("\u{feff}{body:#}").replace('\n', "\r\n"))).await;
        assert_eq!(status, 200, "{path}: {reply}");
        let [.., clean, padded] = &fake.requests()[..] else { panic!("{path} did not generate") };
        assert_eq!(clean, padded, "{path}");
    }
}

#[tokio::test]
async fn numbers_and_booleans_may_be_in_quotes_and_whole_numbers_may_have_a_point() {
    let (server, fake) = hilt_testkit::TestServer::fake(&[]).await;
    let clean = json!({"prompt": "é \"10.0\"", "max_tokens": 10, "seed": -7, "top_p": 0.5, "ignore_eos": true, "stop_token_ids": [20]});
    let quoted =
        json!({"max_tokens": "10", "seed": "-7", "top_p": "0.5", "ignore_eos": "true", "stop_token_ids": ["20"]});
    let pointed = json!({"max_tokens": 10.0, "seed": -7.0, "stop_token_ids": ["20.00"]});
    server.ok(COMPLETIONS, &clean).await;
    for body in [quoted, pointed].map(|spelled| with(clean.clone(), spelled)) {
        for text in [format!("{body}"), format!("{body:#}")] {
            let (status, reply) = server.send(server.request(Method::POST, COMPLETIONS).body(text)).await;
            assert_eq!((status, fake.requests().last()), (200, fake.requests().first()), "{reply}");
        }
    }
    let typed = r#"{"prompt": "é \"10.0\"", "max_tokens": 1E+1, "seed": -7e0, "top_p": " .5 ", "ignore_eos": "True",
        "stop_token_ids": ["+2_0"], "n": 100e-2, "stream": "NO", "echo": "off"}"#;
    let (status, reply) = server.send(server.request(Method::POST, COMPLETIONS).body(typed)).await;
    assert_eq!((status, fake.requests().last()), (200, fake.requests().first()), "{reply}");
    server.ok(COMPLETIONS, &completion(json!({"seed": "18446744073709551615.0", "max_tokens": 0}))).await;
    assert_eq!(fake.requests().pop().unwrap().sampling.seed, u64::MAX);

    for wrong in [json!(10.5), json!(1e20), json!("1,\"n\":2"), json!("1e"), json!("true"), json!("")] {
        let reply = server.post(COMPLETIONS, &completion(json!({"max_tokens": wrong}))).await.1;
        assert!(reply["error"]["message"].as_str().unwrap().ends_with("expected a whole number, 0 or more"), "{reply}");
    }
}

#[tokio::test]
async fn any_number_of_values_may_be_respelled() {
    let (server, fake) = saying("ok").await;
    let biases: Map<String, Value> = (0..900).map(|token| (token.to_string(), "1".into())).collect();
    let body = json!({"prompt": vec![5.0; 5000], "stop_token_ids": vec!["7e0"; 1000], "logit_bias": biases});
    server.ok(COMPLETIONS, &body).await;
    let request = fake.requests().pop().unwrap();
    assert_eq!((&request.prompt[..], &request.stop_tokens[..1000]), (&[5; 5000][..], &[7; 1000][..]));
    assert_eq!(request.sampling.logit_bias.len(), 900);
    assert_eq!(server.ok("/detokenize", &json!({"tokens": vec!["32"; 100_000]})).await["prompt"], "A".repeat(100_000));
}

#[tokio::test]
async fn words_may_be_in_any_case_and_text_that_looks_like_a_number_stays_text() {
    let (server, fake) = saying("a 12 b").await;
    let body = json!({
        "messages": [{"role": "User", "content": "1e3"}], "reasoning_effort": "HIGH", "tool_choice": "None",
        "response_format": {"type": "TEXT"}, "stop": "12",
    });
    assert_eq!(server.ok(CHAT, &body).await["choices"][0]["message"]["content"], "a ");
    assert!(last_prompt(&server, &fake).await.contains("user\n1e3<"));
}

#[tokio::test]
async fn half_an_emoji_is_the_replacement_character_wherever_it_is() {
    let database = Database::sqlite();
    let (server, fake) = database.serve("", &[]).await;
    // `HALF` stands for the escape in the body, and `INNER` for the same inside JSON that is inside a string.
    let user = json!({"role": "user", "content": "a HALF b"});
    let call = json!({"name": "f", "arguments": r#"{"text": "c INNER d"}"#});
    let message = asking(json!({"messages": [user], "metadata": {"HALF": "HALF"}}));
    for (path, body) in [
        (COMPLETIONS, json!({"prompt": "a HALF b", "HALF": 1})),
        ("/v2/models/tensorrt_llm/generate", json!({"text_input": "a HALF b"})),
        (CHAT, json!({"messages": [user, {"role": "assistant", "tool_calls": [{"id": "a", "function": call}]}, user]})),
        (
            RESPONSES,
            json!({"input": [user, with(call.clone(), json!({"type": "function_call", "call_id": "a"})), user]}),
        ),
        (MESSAGES, message.clone()),
        (BATCHES, json!({"requests": [{"custom_id": "item-0", "params": message}]})),
    ] {
        let text = with(body, json!({"max_tokens": 1})).to_string();
        let sent = text.replace("HALF", r"\ud83d").replace("INNER", r"\\ude00");
        let (status, reply) = server.send(server.request(Method::POST, path).body(sent)).await;
        assert_eq!(status, 200, "{path}: {reply}");
        if path == BATCHES {
            assert_eq!(crate::batches::results(&server, &reply).await.0, json!({"succeeded": 1}));
        }
        let prompt = last_prompt(&server, &fake).await;
        assert!(prompt.contains("a \u{fffd} b"), "{path}: {prompt}");
        assert_eq!(prompt.contains("{\"text\": \"c \u{fffd} d\"}"), text.contains("INNER"), "{path}: {prompt}");
    }
}
