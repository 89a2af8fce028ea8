//! Responses in the store, on both kinds of database.

use hilt_serve::Registry;
use hilt_testkit::{Step, TestServer, eventually};
use reqwest::Method;
use serde_json::{Value, json};

use crate::database::{Database, on_both, poll};
use crate::support::{RESPONSES, last_prompt, with, with_yaml};

on_both!(
    any_turn_can_be_read_continued_listed_and_deleted,
    a_chain_takes_room_in_proportion_to_its_length,
    a_background_response_is_polled_or_cancelled_from_any_replica,
    nothing_is_stored_against_the_wishes_of_the_client_or_the_operator,
    old_conversations_go_whole_by_age_and_by_size,
    a_deleted_responses_name_does_not_join_two_conversations,
    a_server_that_is_late_with_a_lease_does_not_run_its_own_response_again,
);

pub(crate) fn path(response: &Value) -> String {
    format!("{RESPONSES}/{}", response["id"].as_str().unwrap())
}

pub(crate) async fn say(server: &TestServer, input: &str, previous: &Value) -> Value {
    server.ok(RESPONSES, &json!({"input": input, "max_output_tokens": 2, "previous_response_id": previous["id"]})).await
}

async fn any_turn_can_be_read_continued_listed_and_deleted(database: Database) {
    let (server, fake) = database.serve("", &[]).await;
    fake.script([Step::Emit(server.encode("ok").await), Step::Eos]);
    let events = server.stream(RESPONSES, &json!({"input": "one\0", "instructions": "Once."})).await.collect().await;
    let first = events.last().unwrap()["response"].clone();
    assert_eq!(server.get(&path(&first)).await, (200, first.clone()));

    let second = say(&server, "two", &first).await;
    let third = say(&server, "three", &second).await;
    assert!(
        last_prompt(&server, &fake)
            .await
            .contains("one\0<|im_end|>\n<|im_start|>assistant\nok<|im_end|>\n<|im_start|>user\ntwo")
    );
    say(&server, "other", &first).await;
    let branch = last_prompt(&server, &fake).await;
    assert!(branch.contains("one") && branch.contains("other") && !branch.contains("two") && !branch.contains("Once"));

    let reference = json!({"input": [{"type": "item_reference", "id": first["output"][0]["id"]}, {"role": "user", "content": "x"}]});
    server.ok(RESPONSES, &reference).await;
    assert!(last_prompt(&server, &fake).await.contains("assistant\nok"));

    let list = async |query: &str| server.get(&format!("{}/input_items?{query}", path(&third))).await.1;
    let texts = |page: &Value| {
        page["data"].as_array().unwrap().iter().map(|item| item["content"][0]["text"].clone()).collect::<Value>()
    };
    let page = list("limit=3").await;
    assert_eq!((texts(&page), &page["has_more"]), (json!(["three", "ok", "two"]), &json!(true)));
    let page = list(&format!("after={}", page["last_id"].as_str().unwrap())).await;
    assert_eq!((texts(&page), &page["has_more"]), (json!(["ok", "one\0"]), &json!(false)));
    assert_eq!(texts(&list("order=asc&limit=1").await), json!(["one\0"]));
    assert_eq!(list("limit=0").await["error"]["param"], "limit");

    let delete = async |response: &Value| server.send(server.request(Method::DELETE, &path(response))).await;
    assert_eq!(delete(&first).await, (200, json!({"id": first["id"], "object": "response", "deleted": true})));
    assert_eq!(
        (delete(&first).await.0, server.get(&path(&first)).await.0, server.get(&path(&third)).await.0),
        (404, 404, 200)
    );
    assert_eq!(server.post(RESPONSES, &reference).await.0, 404);
    let (status, reply) = server.post(RESPONSES, &json!({"input": "x", "previous_response_id": third["id"]})).await;
    assert!(status == 404 && reply.to_string().contains("was deleted"), "{reply}");
    for id in ["%00", "%FF", "resp_none"] {
        assert_eq!(server.get(&format!("{RESPONSES}/{id}")).await.0, 404);
    }

    let named = json!({"input": "x", "request_id": "resp_mine"});
    assert_eq!(
        (server.ok(RESPONSES, &named).await["id"].take(), server.post(RESPONSES, &named).await.0),
        (json!("resp_mine"), 400)
    );
    let sizes = ["conversations", "responses"].map(|table| format!("SELECT SUM(size) FROM {table}"));
    assert_eq!(database.number(&sizes[0]).await, database.number(&sizes[1]).await);
}

async fn a_chain_takes_room_in_proportion_to_its_length(database: Database) {
    let (server, _) = database.serve("", &[]).await;
    let (mut last, mut sizes) = (Value::Null, Vec::new());
    for _ in 0..2 {
        for _ in 0..20 {
            last = say(&server, &"word ".repeat(20), &last).await;
        }
        sizes.push(database.number("SELECT SUM(LENGTH(input) + LENGTH(body)) FROM responses").await as f64);
    }
    assert!((sizes[1] / sizes[0] - 2.0).abs() < 0.05, "{sizes:?}");
}

async fn a_background_response_is_polled_or_cancelled_from_any_replica(database: Database) {
    let ((server, fake), (other, idle)) =
        tokio::join!(database.serve("lease_s: 4", &[]), database.serve("lease_s: 4", &[]));
    fake.script([Step::Hang, Step::Emit(server.encode("ok").await), Step::Eos]);
    let body = json!({"input": "Hi", "background": true});
    let accepted = server.ok(RESPONSES, &body).await;
    assert_eq!((&accepted["status"], &other.get(&path(&accepted)).await.1), (&json!("in_progress"), &accepted));
    assert_eq!(other.post(RESPONSES, &json!({"input": "x", "previous_response_id": accepted["id"]})).await.0, 400);
    fake.resume();
    let done = poll(async || other.get(&path(&accepted)).await.1, |response| response["status"] == "completed").await;
    assert_eq!(done["output"][0]["content"][0]["text"], "ok");
    assert_eq!(other.ok(&format!("{}/cancel", path(&done)), &json!({})).await, done);

    // A stream's client may leave, and the response goes on.
    let created = server.stream(RESPONSES, &body).await.next().await.unwrap()["response"].take();
    assert_eq!(other.get(&path(&created)).await.1["status"], "in_progress");
    assert_eq!(other.ok(&format!("{}/cancel", path(&created)), &json!({})).await["status"], "cancelled");
    eventually("it is aborted", || server.status().running == 0).await;
    assert_eq!(server.get(&path(&created)).await.1["status"], "cancelled");
    assert!(idle.requests().is_empty());

    // One that stays hears of it, even if the model ends before the next look at the store.
    let mut stream = server.stream(RESPONSES, &body).await;
    let created = stream.next().await.unwrap()["response"].take();
    other.ok(&format!("{}/cancel", path(&created)), &json!({})).await;
    fake.resume();
    assert_eq!(stream.collect().await.last().unwrap()["response"]["status"], "cancelled");

    let plain = other.ok(RESPONSES, &json!({"input": "x", "max_output_tokens": 1})).await;
    assert_eq!(other.post(&format!("{}/cancel", path(&plain)), &json!({})).await.0, 400);
}

async fn nothing_is_stored_against_the_wishes_of_the_client_or_the_operator(database: Database) {
    let body = json!({"input": "Hi", "max_output_tokens": 1});
    let (server, _) = database.serve("", &[]).await;
    server.ok(RESPONSES, &with(body.clone(), json!({"store": false}))).await;
    // It would take over the background response below.
    drop(server);

    let mut settings = database.settings("", &[]);
    settings.environment.disable_response_store = true;
    let (server, _) = TestServer::fake_with(settings, Registry::builtin()).await;
    assert_eq!(server.ok(RESPONSES, &body).await["store"], false);
    for extra in [json!({"background": true}), json!({"previous_response_id": "resp_1"})] {
        assert_eq!(server.post(RESPONSES, &with(body.clone(), extra)).await.0, 400);
    }
    assert_eq!(database.number("SELECT COUNT(*) FROM responses").await, 0);

    // Nor does it take over what another server left.
    let (gone, stuck) = database.serve("lease_s: 0.1", &[]).await;
    stuck.script([Step::Hang]);
    let left = gone.ok(RESPONSES, &with(body, json!({"background": true}))).await;
    let mut settings = database.settings("lease_s: 0.1", &[]);
    settings.environment.disable_response_store = true;
    let (server, _) = TestServer::fake_with(settings, Registry::builtin()).await;
    assert_eq!(server.get(&path(&left)).await.0, 200);
    drop(gone);
    for _ in 0..30 {
        database.execute("UPDATE responses SET leased_until = 0 WHERE leased_until IS NOT NULL").await;
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    assert_eq!(server.get(&path(&left)).await.1["status"], "in_progress");
}

#[tokio::test]
async fn a_deleted_responses_text_leaves_the_file() {
    let database = Database::sqlite();
    let (server, _) = database.serve("", &[]).await;
    let has_text = async || {
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)").await;
        String::from_utf8_lossy(&std::fs::read(database.folder.path().join("store.db")).unwrap()).contains("secret")
    };
    let padded = json!([{"role": "user", "content": "Hi", "id": "secret".repeat(3000)}]);
    let response = server.ok(RESPONSES, &json!({"input": padded, "max_output_tokens": 1})).await;
    assert!(has_text().await);
    server.send(server.request(Method::DELETE, &path(&response))).await;
    assert!(!has_text().await);
}

async fn old_conversations_go_whole_by_age_and_by_size(database: Database) {
    let (server, _) = database.serve("max_size_mib: 0.02", &[]).await;
    let status = async |response: &Value| json!(server.get(&path(response)).await.0);
    let (root, idle) = (say(&server, "kept", &Value::Null).await, say(&server, "idle", &Value::Null).await);
    let idle_too = say(&server, "idle", &idle).await;
    for _ in 0..6 {
        say(&server, "again", &root).await;
        say(&server, &"word ".repeat(600), &Value::Null).await;
    }
    poll(async || status(&idle).await, |status| status == 404).await;
    assert_eq!((status(&idle_too).await, status(&root).await), (json!(404), json!(200)));
    let size = async || json!(database.number("SELECT SUM(LENGTH(input) + LENGTH(body)) FROM responses").await);
    poll(size, |size| size.as_f64().unwrap() <= 0.02 * 1.05 * 1048576.0).await;

    let _short_lived = database.serve("max_age_s: 0.1", &[]).await;
    poll(size, |size| size == 0).await;
}

async fn a_deleted_responses_name_does_not_join_two_conversations(database: Database) {
    let (server, _) = database.serve("", &[]).await;
    let named = |input: &str| json!({"input": input, "max_output_tokens": 1, "request_id": "resp_name"});
    let first = server.ok(RESPONSES, &named("mine")).await;
    let second = say(&server, "two", &first).await;
    server.send(server.request(Method::DELETE, &path(&first))).await;
    server.ok(RESPONSES, &named("somebody else's")).await;
    let (status, reply) = server.post(RESPONSES, &json!({"input": "x", "previous_response_id": second["id"]})).await;
    assert!(status == 404 && reply.to_string().contains("was deleted"), "{reply}");
}

async fn a_server_that_is_late_with_a_lease_does_not_run_its_own_response_again(database: Database) {
    let (server, fake) = database.serve("lease_s: 0.1", &[]).await;
    fake.script([Step::Hang]);
    server.ok(RESPONSES, &json!({"input": "Hi", "background": true})).await;
    for _ in 0..20 {
        database.execute("UPDATE responses SET leased_until = 0").await;
        poll(async || json!(database.number("SELECT leased_until FROM responses").await), |until| until != 0).await;
    }
    assert_eq!(fake.requests().len(), 1);
}

#[tokio::test]
async fn slow_readers_of_a_large_response_are_bounded() {
    let database = Database::sqlite();
    let settings = with_yaml("limits_config: {max_buffered_mib: 40}", &["--store", &database.url]).unwrap();
    let (server, _) = TestServer::fake_with(settings, Registry::builtin()).await;
    let response = path(&say(&server, "Hi", &Value::Null).await);
    // This is more than the sockets' buffers hold.
    database.execute("UPDATE responses SET body = printf('%.*c', 30000000, '1')").await;
    let unread = server.request(Method::GET, &response).send().await.unwrap();
    assert_eq!(server.get(&response).await.0, 429);
    assert_eq!(unread.bytes().await.unwrap().len(), 30_000_000);
    let status = async || json!(server.request(Method::GET, &response).send().await.unwrap().status().as_u16());
    poll(status, |status| status == 200).await;
}
