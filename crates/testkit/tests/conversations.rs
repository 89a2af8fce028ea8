//! The Conversations API, and counting the tokens of a response's input.

use hilt_testkit::{Step, TestServer, eventually};
use serde_json::{Value, json};

use crate::database::{Database, on_both, poll};
use crate::support::{CONVERSATIONS, RESPONSES, last_prompt, with};
use crate::tenants::Client;

on_both!(
    items_are_added_listed_and_deleted,
    items_can_be_deleted_while_they_are_paged_through,
    responses_read_from_a_conversation_and_add_to_it,
    only_a_turn_that_ends_well_is_added_and_only_once,
);

const INPUT_TOKENS: &str = "/v1/responses/input_tokens";

fn path(conversation: &Value) -> String {
    format!("{CONVERSATIONS}/{}", conversation["id"].as_str().unwrap())
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

fn texts(page: &Value) -> Vec<&str> {
    page["data"].as_array().unwrap().iter().map(|item| item["content"][0]["text"].as_str().unwrap()).collect()
}

async fn all_items(server: &TestServer, conversation: &Value) -> Value {
    server.get(&format!("{}/items?order=asc&limit=100", path(conversation))).await.1
}

async fn items_are_added_listed_and_deleted(database: Database) {
    let (server, _) = database.serve("", &[]).await;
    let client = Client::of(&server);
    let conversation = server.ok(CONVERSATIONS, &json!({"items": [user("one\0")], "metadata": {"a": "b"}})).await;
    assert_eq!(server.get(&path(&conversation)).await.1, conversation);
    assert_eq!(server.ok(&path(&conversation), &json!({"metadata": {"c": "d"}})).await["metadata"], json!({"c": "d"}));

    let items = format!("{}/items", path(&conversation));
    let named = |text| with(user(text), json!({"id": "same"}));
    let added = server.ok(&items, &json!({"items": [named("two"), named("three")]})).await;
    assert!(added["first_id"] == "same" && added["last_id"] != "same", "{added}");
    assert_eq!(server.get(&format!("{items}/same")).await.1, added["data"][0]);

    let page = server.get(&format!("{items}?limit=2")).await.1;
    assert_eq!((texts(&page), &page["has_more"]), (vec!["three", "two"], &json!(true)));
    let page = server.get(&format!("{items}?after=same")).await.1;
    assert_eq!((texts(&page), &page["has_more"]), (vec!["one\0"], &json!(false)));

    for (item, param) in [(json!({"role": "nobody", "content": ""}), "items[1].role"), (json!("Hi"), "items[1]")] {
        let (status, reply) = server.post(&items, &json!({"items": [user("lost"), item]})).await;
        assert_eq!((status, &reply["error"]["param"]), (400, &json!(param)));
    }
    assert_eq!(client.delete(&format!("{items}/same")).await.1["id"], conversation["id"]);
    assert_eq!(server.get(&format!("{items}/same")).await.0, 404);
    assert_eq!(texts(&all_items(&server, &conversation).await), ["one\0", "three"]);
    let drift = "SELECT (SELECT size FROM conversations) - (SELECT SUM(size) FROM conversation_items)";
    assert_eq!(database.number(drift).await, 256 + r#"{"c":"d"}"#.len() as i64);

    assert_eq!(client.delete(&path(&conversation)).await.1["object"], "conversation.deleted");
    assert_eq!((server.get(&path(&conversation)).await.0, server.get(&items).await.0), (404, 404));
    assert_eq!(database.number("SELECT COUNT(*) FROM conversation_items").await, 0);
    assert_eq!(server.send(server.request(reqwest::Method::POST, CONVERSATIONS)).await.0, 200, "it needs no body");
}

async fn responses_read_from_a_conversation_and_add_to_it(database: Database) {
    let (server, fake) = database.serve("", &[]).await;
    fake.script([Step::Emit(server.encode("ok").await), Step::Eos]);
    let conversation = server.ok(CONVERSATIONS, &json!({"items": [user("one")]})).await;
    let id = &conversation["id"];
    let first = server.ok(RESPONSES, &json!({"conversation": id})).await;
    assert_eq!(first["conversation"], json!({"id": id}));
    let events = server.stream(RESPONSES, &json!({"conversation": {"id": id}, "input": "two"})).await.collect().await;
    let second = &events.last().unwrap()["response"];

    let third = json!({"conversation": id, "input": "three", "store": false});
    let count = server.ok(INPUT_TOKENS, &third).await;
    assert_eq!(count["input_tokens"], server.ok(RESPONSES, &third).await["usage"]["input_tokens"]);
    assert_eq!(last_prompt(&server, &fake).await.matches("ok<|im_end|>").count(), 2);
    let items = all_items(&server, &conversation).await;
    assert_eq!(texts(&items), ["one", "ok", "two", "ok", "three", "ok"]);
    assert_eq!(items["data"][1], first["output"][0]);

    // A branch from one of its responses has what came before that one, and nothing later.
    server.ok(RESPONSES, &json!({"previous_response_id": second["id"], "input": "branch"})).await;
    let prompt = last_prompt(&server, &fake).await;
    assert!(prompt.contains("one") && prompt.matches("two").count() == 1 && !prompt.contains("three"), "{prompt}");
    let given = server.get(&format!("{}/input_items?order=asc", crate::stored_responses::path(second))).await.1;
    assert_eq!(texts(&given), ["one", "ok", "two"]);

    for (extra, expected) in
        [(json!({"previous_response_id": first["id"]}), 400), (json!({"conversation": "conv_none"}), 404)]
    {
        let (status, reply) = server.post(RESPONSES, &with(third.clone(), extra)).await;
        assert_eq!((status, &reply["error"]["param"]), (expected, &json!("conversation")));
    }
}

async fn only_a_turn_that_ends_well_is_added_and_only_once(database: Database) {
    let (doomed, fake) = database.serve("lease_s: 0.5", &[]).await;
    let conversation = doomed.ok(CONVERSATIONS, &json!({})).await;
    let turn = |input: &str| json!({"conversation": conversation["id"], "input": input});
    fake.script([Step::Fail("planted".into())]);
    assert_eq!(doomed.post(RESPONSES, &turn("failed")).await.0, 500);
    fake.script([Step::Hang]);
    let response =
        doomed.ok(RESPONSES, &with(turn("taken over"), json!({"background": true, "max_output_tokens": 1}))).await;
    eventually("it runs", || doomed.status().running == 1).await;
    assert_eq!(all_items(&doomed, &conversation).await["data"], json!([]));
    drop(doomed);

    let (server, _) = database.serve("lease_s: 0.5", &[]).await;
    let path = crate::stored_responses::path(&response);
    poll(async || server.get(&path).await.1, |response| response["status"] == "incomplete").await;
    let items = all_items(&server, &conversation).await;
    assert_eq!((texts(&items)[0], texts(&items).len()), ("taken over", 2));
}

#[tokio::test]
async fn the_count_of_input_tokens_is_that_of_the_response_even_when_it_is_truncated() {
    let (server, fake) = TestServer::fake(&["--max-seq-len", "400"]).await;
    let turns: Vec<_> = (0..60)
        .flat_map(|_| [user("A question?"), json!({"role": "assistant", "content": "Yes."})])
        .chain([user("Last.")])
        .collect();
    let bodies = [
        json!({"input": "Hi", "instructions": "Be brief.", "tools": [{"type": "function", "name": "ping"}]}),
        json!({"input": turns, "truncation": "auto"}),
    ];
    for body in bodies {
        let body = with(body, json!({"store": false, "max_output_tokens": 1}));
        let count = server.ok(INPUT_TOKENS, &body).await;
        server.ok(RESPONSES, &body).await;
        assert_eq!(
            count,
            json!({"object": "response.input_tokens", "input_tokens": fake.requests().pop().unwrap().prompt.len()})
        );
    }
    assert!(server.ok(INPUT_TOKENS, &json!({"input": turns})).await["input_tokens"].as_u64() > Some(400));
}

async fn items_can_be_deleted_while_they_are_paged_through(database: Database) {
    let (server, fake) = database.serve("", &[]).await;
    let client = Client::of(&server);
    let item = |id: &str| json!({"id": id, "role": "user", "content": format!("Text {id}")});
    let conversation = client.ok("/v1/conversations", &json!({"items": [item("a"), item("b"), item("c")]})).await;
    let items = format!("{}/items", path(&conversation));
    for status in [200, 404] {
        assert_eq!(client.delete(&format!("{items}/b")).await.0, status);
    }
    assert_eq!(client.get(&format!("{items}/b")).await.0, 404);
    assert_eq!(client.get(&format!("{items}?order=asc&after=b")).await.1["first_id"], "c");
    client.ok(RESPONSES, &json!({"conversation": conversation["id"], "input": "Hi", "max_output_tokens": 1})).await;
    let prompt = last_prompt(&server, &fake).await;
    assert!(prompt.contains("Text a") && !prompt.contains("Text b"), "{prompt}");

    // The id is free again.
    client.ok(&items, &json!({"items": [item("b")]})).await;
    assert_eq!(client.get(&items).await.1["first_id"], "b");
}
