//! `null` means absent, in every field that the OpenAPI document gives a request.

use reqwest::Method;
use serde_json::{Map, Value, json};

use crate::database::Database;
use crate::messages::asking;
use crate::support::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, chat, completion};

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
