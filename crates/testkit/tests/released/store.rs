//! The stores that the released servers wrote, as `released/record_store.py` had them do.

use std::path::Path;

use hilt_testkit::{FakeGenerator, TestServer};
use serde_json::{Value, json};

use super::releases;
use crate::batches::results;
use crate::database::{Database, on_both, poll};
use crate::support::{BATCHES, RESPONSES, last_prompt, read_json};

on_both!(
    every_response_and_batch_reads_as_it_did,
    a_conversation_continues_with_its_own_history,
    work_that_a_killed_release_left_is_finished_and_none_is_done_twice,
);

/// Today's server, on a copy of a release's store.
struct Upgraded {
    server: TestServer,
    fake: FakeGenerator,
    /// What the release answered.
    recording: Value,
    _database: Database,
}

/// A server takes over unfinished work only if it was for the server's own `model_name`.
async fn upgrade(release: &Path, like: &Database, model_name: &str) -> Upgraded {
    let database = like.another().await;
    database.restore(&release.join("store")).await;
    let replies = if database.url.starts_with("sqlite") { "replies.json" } else { "replies.postgres.json" };
    let args = ["--served-model-name", model_name, "--max-seq-len", "1024"];
    let (server, fake) = database.serve("max_age_s: 3e9, lease_s: 4", &args).await;
    Upgraded { server, fake, recording: read_json(&release.join(replies)), _database: database }
}

/// Today's reply may have gained fields, but must have every released one with the same value.
fn assert_keeps(today: &Value, released: &Value, place: &str) {
    match (today, released) {
        (Value::Object(today), Value::Object(released)) => {
            for (key, value) in released {
                let kept = today.get(key).unwrap_or_else(|| panic!("{place} has lost `{key}`"));
                assert_keeps(kept, value, &format!("{place}.{key}"));
            }
        }
        (Value::Array(today), Value::Array(released)) => {
            assert_eq!(today.len(), released.len(), "the length of {place}");
            for (index, (kept, value)) in today.iter().zip(released).enumerate() {
                assert_keeps(kept, value, &format!("{place}[{index}]"));
            }
        }
        _ => assert_eq!(today, released, "{place}"),
    }
}

async fn every_response_and_batch_reads_as_it_did(database: Database) {
    for release in releases() {
        let upgraded = upgrade(&release, &database, "other").await;
        for (path, released) in upgraded.recording["replies"].as_object().unwrap() {
            let (status, mut body) = upgraded.server.get(path).await;
            if path.ends_with("/results") {
                let lines = body.as_str().unwrap().lines();
                body = lines.map(|line| serde_json::from_str::<Value>(line).unwrap()).collect();
            }
            assert_keeps(&json!({"status": status, "body": body}), released, path);
        }
        let page = upgraded.server.get(BATCHES).await.1;
        let statuses: Value =
            page["data"].as_array().unwrap().iter().map(|batch| batch["processing_status"].clone()).collect();
        assert_eq!(statuses, json!(["ended", "in_progress", "ended"]));
    }
}

async fn a_conversation_continues_with_its_own_history(database: Database) {
    let cases = [
        ("resp_second", &["Turn one: é, 世界.", "Reply one.", "Turn two.", "Reply two."][..], "A branch."),
        ("resp_branch", &["Turn one: é, 世界.", "Reply one.", "A branch.", "Reply on the branch."], "Turn two."),
        ("resp_tools", &["Is it raining?", "Oslo", "Drizzle.", "Reply to a tool."], "Turn one"),
    ];
    for release in releases() {
        let upgraded = upgrade(&release, &database, "other").await;
        for (previous, history, foreign_turn) in cases {
            let body = json!({"input": "Next.", "previous_response_id": previous, "max_output_tokens": 1});
            upgraded.server.ok(RESPONSES, &body).await;
            let prompt = last_prompt(&upgraded.server, &upgraded.fake).await;
            let positions: Vec<_> = history.iter().map(|text| prompt.find(text).expect(text)).collect();
            assert!(positions.is_sorted() && !prompt.contains(foreign_turn), "{prompt}");
        }
    }
}

async fn work_that_a_killed_release_left_is_finished_and_none_is_done_twice(database: Database) {
    for release in releases() {
        let upgraded = upgrade(&release, &database, "released").await;
        let recorded = &upgraded.recording["unfinished_batch"];
        let batch = json!({"id": recorded["id"], "request_counts": {"processing": recorded["items"]}});
        assert_eq!(results(&upgraded.server, &batch).await.0, json!({"succeeded": recorded["items"]}));

        let read = async || upgraded.server.get("/v1/responses/resp_unfinished").await.1;
        let response = poll(read, |response| response["status"] != "in_progress").await;
        // It was asked with `ignore_eos`, so it fills the context.
        assert_eq!(response["usage"]["total_tokens"], 1024, "{response}");
        assert_eq!(upgraded.fake.requests().len() as u64, recorded["items_left"].as_u64().unwrap() + 1);
    }
}
