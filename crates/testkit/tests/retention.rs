//! What a sweep must not drop, and the room that batches take.

use hilt_testkit::{Step, TestServer, eventually};
use reqwest::Method;
use serde_json::{Value, json};

use crate::batches::{self, batch_of, results};
use crate::database::{Database, on_both, poll};
use crate::stored_responses::{path, say};
use crate::support::{BATCHES, RESPONSES, last_prompt};

on_both!(
    a_conversation_outlasts_sweeps_by_size_while_a_turn_runs,
    a_conversation_outlasts_its_age_and_a_lease_while_a_turn_runs,
    a_turn_whose_conversation_is_gone_is_not_acknowledged,
    a_background_response_ages_from_its_end,
    a_conversation_is_kept_or_refused_however_large,
    a_batch_whose_results_would_not_fit_is_refused,
    results_are_kept_until_they_have_been_read,
    results_that_outgrow_the_store_are_kept_and_so_are_conversations,
    a_canceled_or_expired_batch_gives_its_room_back,
);

const RESERVED: &str = "SELECT reserved FROM batch_quota";

async fn until_dropped(server: &TestServer, path: &str) {
    poll(async || json!(server.get(path).await.0), |status| status == 404).await;
}

/// Stores new conversations until the first of them has been swept, and so has everything older that may be.
async fn flood(server: &TestServer) {
    let first = path(&say(server, "first", &Value::Null).await);
    let add_one = async || {
        say(server, &"word ".repeat(600), &Value::Null).await;
        json!(server.get(&first).await.0)
    };
    poll(add_one, |status| status == 404).await;
}

/// Runs `meanwhile` in the middle of a conversation's second turn, and then checks that a third can follow.
async fn continue_across(database: &Database, config: &str, meanwhile: impl Future<Output = ()>) {
    let (server, fake) = database.serve(config, &[]).await;
    let first = say(&server, "one", &Value::Null).await;
    fake.script([Step::Hang]);
    let interrupt = async {
        eventually("the turn runs", || server.status().running == 1).await;
        meanwhile.await;
        fake.script([]);
        fake.resume();
    };
    let (second, ()) = tokio::join!(say(&server, "two", &first), interrupt);
    say(&server, "three", &second).await;
    let prompt = last_prompt(&server, &fake).await;
    assert!(["one", "two", "three"].iter().all(|text| prompt.contains(text)), "{prompt}");
    assert_eq!(database.number("SELECT COUNT(*) FROM running_turns").await, 0);
}

async fn a_conversation_outlasts_sweeps_by_size_while_a_turn_runs(database: Database) {
    let (other, _) = database.serve("max_size_mib: 0.05", &[]).await;
    continue_across(&database, "max_size_mib: 0.05", flood(&other)).await;
}

async fn a_conversation_outlasts_its_age_and_a_lease_while_a_turn_runs(database: Database) {
    let meanwhile = async {
        let leased_until = async || json!(database.number("SELECT leased_until FROM running_turns").await);
        let first_lease = leased_until().await;
        poll(leased_until, |until| *until != first_lease).await;
        let age = "INSERT INTO conversations (id, used_at, size) VALUES ('idle', 2, 0);
            UPDATE conversations SET used_at = 1 WHERE id <> 'idle'";
        database.execute(age).await;
        // A server sweeps when it starts.
        let _sweeper = database.serve("", &[]).await;
        let idle = async || json!(database.number("SELECT COUNT(*) FROM conversations WHERE id = 'idle'").await);
        poll(idle, |count| count == 0).await;
    };
    continue_across(&database, "lease_s: 6", meanwhile).await;
}

async fn a_turn_whose_conversation_is_gone_is_not_acknowledged(database: Database) {
    let (server, fake) = database.serve("", &[]).await;
    let first = say(&server, "one", &Value::Null).await;
    fake.script([Step::Hang]);
    let body = json!({"input": "two", "max_output_tokens": 1, "previous_response_id": first["id"]});
    let drop_it = async {
        eventually("the turn runs", || server.status().running == 1).await;
        database.execute("DELETE FROM responses; DELETE FROM conversations").await;
        fake.resume();
    };
    let ((status, reply), ()) = tokio::join!(server.post(RESPONSES, &body), drop_it);
    assert_eq!((status, &reply["error"]["param"]), (404, &json!("previous_response_id")), "{reply}");
}

async fn a_background_response_ages_from_its_end(database: Database) {
    let (server, fake) = database.serve("", &[]).await;
    fake.script([Step::Hang]);
    let response = server.ok(RESPONSES, &json!({"input": "Hi", "background": true, "max_output_tokens": 1})).await;
    database.execute("UPDATE conversations SET used_at = 1").await;
    fake.resume();
    poll(async || server.get(&path(&response)).await.1, |response| response["status"] == "incomplete").await;
    assert!(
        database.number("SELECT used_at FROM conversations").await >= response["created_at"].as_i64().unwrap() * 1000
    );
}

async fn a_conversation_is_kept_or_refused_however_large(database: Database) {
    let (server, _) = database.serve("max_size_mib: 3", &[]).await;
    let turn = |previous: &Value| {
        let image = json!({"type": "input_image", "image_url": "a".repeat(900_000)});
        json!({"input": [{"role": "user", "content": [image]}], "previous_response_id": previous["id"], "max_output_tokens": 1})
    };
    let mut last = Value::Null;
    for _ in 0..3 {
        last = server.ok(RESPONSES, &turn(&last)).await;
    }
    let (status, reply) = server.post(RESPONSES, &turn(&last)).await;
    assert!(status == 413 && reply.to_string().contains("max_size_mib"), "{reply}");

    // It is larger than a chunk, and still goes whole. The refused turn's lease need not be waited for.
    database.execute("DELETE FROM running_turns").await;
    let other = server.ok(RESPONSES, &turn(&Value::Null)).await;
    poll(async || json!(database.number("SELECT COUNT(*) FROM conversations").await), |count| count == 1).await;
    assert_eq!(database.number("SELECT COUNT(*) FROM responses").await, 1);
    assert_eq!(server.get(&path(&other)).await.0, 200);
}

async fn a_batch_whose_results_would_not_fit_is_refused(database: Database) {
    let (server, _) = database.serve("max_size_mib: 0.02", &[]).await;
    // Its params take a third of the store.
    let (status, reply) = server.post(BATCHES, &batch_of(70)).await;
    assert!(status == 413 && reply.to_string().contains("its results may take"), "{reply}");
    for max_tokens in [json!(8000), json!(8000.0), json!("8000"), json!(1e30)] {
        let mut body = batch_of(1);
        body["requests"][0]["params"]["max_tokens"] = max_tokens;
        assert_eq!(server.post(BATCHES, &body).await.0, 413, "{body}");
    }
    assert_eq!(database.number("SELECT COUNT(*) FROM batches").await, 0);
}

async fn results_are_kept_until_they_have_been_read(database: Database) {
    let (server, _) = database.serve("max_size_mib: 0.03", &[]).await;
    let batch = server.ok(BATCHES, &batch_of(60)).await;
    let batch_path = batches::path(&batch);
    poll(async || server.get(&batch_path).await.1, |batch| batch["processing_status"] == "ended").await;
    flood(&server).await;
    let (status, reply) = server.post(BATCHES, &batch_of(60)).await;
    assert!(status == 429 && reply.to_string().contains("unread"), "{reply}");

    assert_eq!(results(&server, &batch).await.0, json!({"succeeded": 60}));
    let next = server.ok(BATCHES, &batch_of(60)).await;
    flood(&server).await;
    until_dropped(&server, &batch_path).await;
    assert_eq!(results(&server, &next).await.0, json!({"succeeded": 60}));
}

async fn results_that_outgrow_the_store_are_kept_and_so_are_conversations(database: Database) {
    let (server, fake) = database.serve("max_size_mib: 0.1", &[]).await;
    let batch = server.ok(BATCHES, &batch_of(1)).await;
    poll(async || server.get(&batches::path(&batch)).await.1, |batch| batch["processing_status"] == "ended").await;
    database.execute("UPDATE batches SET size = 1000000").await;
    flood(&server).await;

    // The flood left a tenth of the store at most, and these two fit in that.
    let first = say(&server, "one", &Value::Null).await;
    say(&server, &"word ".repeat(1100), &Value::Null).await;
    let conversations = async || json!(database.number("SELECT SUM(size) FROM conversations").await);
    poll(conversations, |size| size.as_i64().unwrap() < 16_000).await;
    say(&server, "two", &first).await;
    assert!(last_prompt(&server, &fake).await.contains("one"));
    assert_eq!(results(&server, &batch).await.0, json!({"succeeded": 1}));
}

async fn a_canceled_or_expired_batch_gives_its_room_back(database: Database) {
    let mut body = batch_of(600);
    for item in body["requests"].as_array_mut().unwrap() {
        item["params"]["padding"] = "a".repeat(3000).into();
    }
    for (config, verdict) in [("lease_s: 1", "canceled"), ("lease_s: 1, batch_expiry_s: 0.3", "expired")] {
        let (server, fake) = database.serve(&format!("max_size_mib: 3, {config}"), &["--max-batch-size", "2"]).await;
        fake.script([Step::Hang]);
        let batch = batches::path(&server.ok(BATCHES, &body).await);
        if verdict == "canceled" {
            assert_eq!(server.post(BATCHES, &body).await.0, 429);
            server.ok(&format!("{batch}/cancel"), &json!({})).await;
        }
        poll(async || server.get(&batch).await.1, |batch| batch["request_counts"][verdict] == 600).await;
        let stored = database.number("SELECT SUM(LENGTH(custom_id) + LENGTH(result)) FROM batch_items").await;
        assert_eq!(database.number("SELECT size FROM batches").await, stored);
        assert_eq!(database.number(RESERVED).await, stored);
        assert_eq!(server.send(server.request(Method::DELETE, &batch)).await.0, 200);
        assert_eq!(database.number(RESERVED).await, 0);
    }
}
