//! A call's input is streamed while the model is still writing it.

use hilt_testkit::{Step, TestServer};
use serde_json::{Value, json};

use crate::support::{MESSAGES, RESPONSES, chat};

/// The input that has been streamed by when the model pauses after `start`, and all of it once the model has written `rest`.
async fn before_and_after(
    path: &str,
    body: &Value,
    pointer: &str,
    [start, rest]: [&str; 2],
) -> (String, String, Value) {
    let (server, fake) = TestServer::fake(&[]).await;
    let start = format!("<tool_call>\n{{\"name\": \"write\", \"arguments\": {start}");
    fake.script([
        Step::Emit(server.encode(&start).await),
        Step::Hang,
        Step::Emit(server.encode(rest).await),
        Step::Eos,
    ]);
    let mut stream = server.stream(path, body).await;
    let piece = |event: &Value| event.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned();
    let mut before = String::new();
    while !before.ends_with("first") {
        before += &piece(&stream.next().await.unwrap());
    }
    fake.resume();
    let mut events = stream.collect().await;
    (before.clone(), before + &events.iter().map(piece).collect::<String>(), events.pop().unwrap())
}

#[tokio::test]
async fn on_messages_the_pieces_join_into_an_object_even_if_the_call_is_cut_off() {
    let body = chat(json!({"max_tokens": 200, "tools": [{"name": "write", "input_schema": {"type": "object"}}]}));
    let start = r#"{"path": "a", "text": "the first"#;
    let cases = [
        (" and\\nthe last\"}}\n</tool_call>", json!({"path": "a", "text": "the first and\nthe last"})),
        (" and", json!({"path": "a", "text": null, "invalid_json": format!("{start} and")})),
    ];
    for (rest, input) in cases {
        let (before, whole, _) = before_and_after(MESSAGES, &body, "/delta/partial_json", [start, rest]).await;
        assert_eq!((before.as_str(), serde_json::from_str::<Value>(&whole).unwrap()), (start, input));
    }
}

#[tokio::test]
async fn a_custom_tools_text_comes_decoded() {
    let body = json!({"input": "Hi", "store": false, "tools": [{"type": "custom", "name": "write"}]});
    let written = [r#"{"input": "\"the\" first"#, "\\nand the last\"}}\n</tool_call>"];
    let (before, whole, last) = before_and_after(RESPONSES, &body, "/delta", written).await;
    assert_eq!((before.as_str(), whole.as_str()), ("\"the\" first", "\"the\" first\nand the last"));
    assert_eq!(last["response"]["output"][0]["input"], whole);
}
