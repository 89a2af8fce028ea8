//! Batches of messages, on both kinds of database.

use hilt_executor::Class;
use hilt_testkit::{Step, TestServer, eventually};
use reqwest::Method;
use serde_json::{Value, json};

use crate::database::{Database, on_both, poll};
use crate::messages::asking;
use crate::stored_responses::say;
use crate::support::BATCHES;

on_both!(
    a_batch_runs_is_listed_and_is_deleted,
    cancelling_spares_what_runs_and_time_runs_out_for_the_rest,
    replicas_share_the_items_of_their_own_model,
    a_dead_replicas_items_go_to_another_and_a_late_result_is_dropped,
    unfinished_batches_are_bounded_and_never_dropped,
    a_worker_stops_the_items_that_another_has_taken,
    responses_are_stored_between_the_chunks_of_a_large_batch,
    a_batch_that_was_left_half_written_is_never_seen_and_is_removed,
);

pub(crate) fn batch_of(count: usize) -> Value {
    let item = |index| json!({"custom_id": format!("item-{index}"), "params": asking(json!({"max_tokens": 2, "seed": index}))});
    json!({"requests": (0..count).map(item).collect::<Vec<_>>()})
}

pub(crate) fn path(batch: &Value) -> String {
    format!("{BATCHES}/{}", batch["id"].as_str().unwrap())
}

/// Waits for the end, and gives the counts and the results. Each item must have one, in order.
pub(crate) async fn results(server: &TestServer, batch: &Value) -> (Value, Vec<Value>) {
    let mut ended =
        poll(async || server.get(&path(batch)).await.1, |batch| batch["processing_status"] == "ended").await;
    let text = server.request(Method::GET, ended["results_url"].as_str().unwrap()).send().await.unwrap().text().await;
    let lines: Vec<Value> = text.unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().enumerate().all(|(index, line)| line["custom_id"] == format!("item-{index}")));
    assert_eq!(batch["request_counts"]["processing"], lines.len());
    ended["request_counts"].as_object_mut().unwrap().retain(|_, count| count != 0);
    (ended["request_counts"].take(), lines.into_iter().map(|mut line| line["result"].take()).collect())
}

async fn a_batch_runs_is_listed_and_is_deleted(database: Database) {
    let (server, fake) = database.serve("", &[]).await;
    let mut body = batch_of(600);
    body["requests"][1]["params"]["messages"] = json!([]);
    body["requests"][2]["params"]["stream"] = true.into();
    let first = server.ok(BATCHES, &body).await;
    let (counts, lines) = results(&server, &first).await;
    assert_eq!(counts, json!({"succeeded": 599, "errored": 1}));
    assert_eq!((&lines[2]["type"], &lines[2]["message"]["usage"]["output_tokens"]), (&json!("succeeded"), &json!(2)));
    let error = json!({"type": "invalid_request_error", "message": "messages: must not be empty"});
    assert_eq!(lines[1], json!({"type": "errored", "error": {"type": "error", "error": error}}));
    assert!(fake.requests().len() == 599 && fake.requests().iter().all(|request| request.class == Class::Background));

    let mut ids = vec![first["id"].as_str().unwrap().to_owned()];
    for _ in 0..3 {
        tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        ids.push(server.ok(BATCHES, &batch_of(1)).await["id"].as_str().unwrap().into());
    }
    for (query, expected, has_more) in [
        ("limit=2".to_owned(), &[3, 2][..], true),
        (format!("after_id={}", ids[2]), &[1, 0], false),
        (format!("before_id={}&limit=2", ids[0]), &[2, 1], true),
    ] {
        let page = server.get(&format!("{BATCHES}?{query}")).await.1;
        let listed: Vec<_> =
            page["data"].as_array().unwrap().iter().map(|batch| batch["id"].as_str().unwrap()).collect();
        assert_eq!((listed, &page["has_more"]), (expected.iter().map(|&at| &*ids[at]).collect(), &json!(has_more)));
    }
    assert_eq!(server.send(server.request(Method::DELETE, &path(&first))).await.1["type"], "message_batch_deleted");
    assert_eq!(server.get(&path(&first)).await.1["error"]["type"], "not_found_error");
    assert_eq!(server.get(&format!("{BATCHES}?after_id={}", ids[0])).await.0, 400);
    assert_eq!(database.number("SELECT COUNT(*) FROM batch_items").await, 3);

    let item = |id: &str, params: Value| json!({"custom_id": id, "params": params});
    for requests in [
        json!([]),
        json!([item("a b", json!({}))]),
        json!([item("a", json!({})), item("a", json!({}))]),
        json!([item("a", json!(1))]),
    ] {
        assert_eq!(server.post(BATCHES, &json!({"requests": requests})).await.0, 400);
    }
}

async fn cancelling_spares_what_runs_and_time_runs_out_for_the_rest(database: Database) {
    let (server, fake) = database.serve("", &["--max-batch-size", "2"]).await;
    fake.script([Step::Emit(server.encode("I").await), Step::Hang]);
    let batch = server.ok(BATCHES, &batch_of(5)).await;
    eventually("two are running", || server.status().running == 2).await;
    assert_eq!(server.get(&format!("{}/results", path(&batch))).await.0, 400);
    assert_eq!(server.send(server.request(Method::DELETE, &path(&batch))).await.0, 400);
    let canceling = server.ok(&format!("{}/cancel", path(&batch)), &json!({})).await;
    assert_eq!(
        (&canceling["processing_status"], &canceling["request_counts"]["canceled"]),
        (&json!("canceling"), &json!(3))
    );
    (0..2).for_each(|_| fake.resume());
    let (counts, lines) = results(&server, &batch).await;
    assert_eq!((counts, &lines[4]), (json!({"succeeded": 2, "canceled": 3}), &json!({"type": "canceled"})));
    drop(server);

    // These two are with the engine, but have no token yet.
    let (server, fake) = database.serve("lease_s: 1", &["--max-batch-size", "2"]).await;
    fake.script([Step::Hang]);
    let batch = server.ok(BATCHES, &batch_of(5)).await;
    eventually("two are taken", || server.status().running == 2).await;
    server.ok(&format!("{}/cancel", path(&batch)), &json!({})).await;
    assert_eq!(results(&server, &batch).await.0, json!({"canceled": 5}));
    drop(server);

    let (server, fake) = database.serve("batch_expiry_s: 0.3, lease_s: 1", &["--max-batch-size", "2"]).await;
    fake.script([Step::Hang]);
    assert_eq!(results(&server, &server.ok(BATCHES, &batch_of(5)).await).await.0, json!({"expired": 5}));
    eventually("they are aborted", || server.status().running == 0).await;
}

async fn replicas_share_the_items_of_their_own_model(database: Database) {
    let serve =
        async |name| database.serve("lease_s: 8", &["--max-batch-size", "4", "--served-model-name", name]).await;
    let ((one, first), (two, second), (_stranger, third)) = tokio::join!(serve("a"), serve("a"), serve("b"));
    [&first, &second].iter().for_each(|fake| fake.script([Step::Hang]));
    let batch = one.ok(BATCHES, &batch_of(200)).await;
    eventually("both have work", || one.status().running == 4 && two.status().running == 4).await;
    for fake in [&first, &second] {
        fake.script([]);
        (0..4).for_each(|_| fake.resume());
    }
    assert_eq!(results(&two, &batch).await.0, json!({"succeeded": 200}));
    let mut seeds: Vec<_> =
        [first.requests(), second.requests()].concat().iter().map(|request| request.sampling.seed).collect();
    seeds.sort_unstable();
    assert_eq!((seeds, third.requests().len()), ((0..200).collect(), 0));
}

async fn a_dead_replicas_items_go_to_another_and_a_late_result_is_dropped(database: Database) {
    let (slow, stuck) = database.serve("lease_s: 1000", &["--max-batch-size", "3"]).await;
    stuck.script([Step::Hang, Step::Fail("late".into())]);
    let batch = slow.ok(BATCHES, &batch_of(3)).await;
    eventually("it has them", || slow.status().running == 3).await;
    let (other, heir) = database.serve("lease_s: 1", &[]).await;
    // As if it had been frozen for longer than its lease. A claim that is still under way may renew that.
    let freeze = async || {
        database.execute("UPDATE workers SET alive_until = 0").await;
        json!(heir.requests().len())
    };
    poll(freeze, |taken| taken != 0).await;
    let expected = results(&other, &batch).await;
    assert_eq!(expected.0, json!({"succeeded": 3}));
    drop(other);

    (0..3).for_each(|_| stuck.resume());
    eventually("it has ended them", || slow.status().running == 0).await;
    stuck.script([]);
    results(&slow, &slow.ok(BATCHES, &batch_of(1)).await).await;
    assert_eq!(results(&slow, &batch).await, expected);
}

async fn unfinished_batches_are_bounded_and_never_dropped(database: Database) {
    let (server, fake) = database.serve("max_size_mib: 0.03, max_age_s: 0.05", &[]).await;
    fake.script([Step::Hang]);
    let batch = server.ok(BATCHES, &batch_of(60)).await;
    let (status, reply) = server.post(BATCHES, &batch_of(60)).await;
    assert_eq!((status, &reply["error"]["type"]), (429, &json!("rate_limit_error")));
    assert_eq!(server.post(BATCHES, &batch_of(600)).await.0, 413);
    tokio::time::sleep(std::time::Duration::from_millis(300)).await;
    assert_eq!(server.get(&path(&batch)).await.0, 200);
    (0..60).for_each(|_| fake.resume());
    poll(async || json!(server.get(&path(&batch)).await.0), |status| status == 404).await;
}

async fn a_worker_stops_the_items_that_another_has_taken(database: Database) {
    let (server, fake) = database.serve("lease_s: 1", &[]).await;
    fake.script([Step::Emit(server.encode("I").await), Step::Hang]);
    let batch = server.ok(BATCHES, &batch_of(3)).await;
    eventually("they run", || server.status().running == 3).await;
    let take_two = "INSERT INTO workers (id, alive_until) VALUES ('heir', 9000000000000);
        UPDATE batch_items SET worker_id = 'heir' WHERE ordinal > 0";
    database.execute(take_two).await;
    eventually("two are stopped", || server.status().running == 1).await;
    assert_eq!(server.get(&path(&batch)).await.1["request_counts"]["processing"], 3);
    assert_eq!(fake.requests().len(), 3);
}

async fn responses_are_stored_between_the_chunks_of_a_large_batch(database: Database) {
    const ITEMS: usize = 30_000;
    let (server, _) = database.serve("", &[]).await;
    let is_partly_written =
        async || (1..ITEMS as i64).contains(&database.number("SELECT COUNT(*) FROM batch_items").await);
    let meanwhile = async {
        poll(async || json!(is_partly_written().await), |is_so| is_so == true).await;
        say(&server, "Hi", &Value::Null).await;
        assert_eq!(server.get(BATCHES).await.1["data"], json!([]));
        assert!(is_partly_written().await);
    };
    let body = batch_of(ITEMS);
    let (batch, ()) = tokio::join!(server.ok(BATCHES, &body), meanwhile);
    assert_eq!(server.get(BATCHES).await.1["first_id"], batch["id"]);
}

async fn a_batch_that_was_left_half_written_is_never_seen_and_is_removed(database: Database) {
    let (server, fake) = database.serve("lease_s: 0.2", &[]).await;
    let leftovers =
        "SELECT (SELECT COUNT(*) FROM batches) + (SELECT COUNT(*) FROM batch_items) + reserved FROM batch_quota";
    let until_removed = async || poll(async || json!(database.number(leftovers).await), |count| count == 0).await;

    // A write fails in its third chunk.
    database.execute("CREATE UNIQUE INDEX fault ON batch_items (batch_id) WHERE ordinal IN (0, 600)").await;
    assert_eq!(server.post(BATCHES, &batch_of(700)).await.0, 503);
    assert_eq!(server.get(BATCHES).await.1["data"], json!([]));
    until_removed().await;

    // Its server was killed.
    let half_written = "INSERT INTO batches (id, model, size, created_at, expires_at, processing)
            VALUES ('msgbatch_half', 'llama3', 9, 1, 9000000000000, 2);
        INSERT INTO hidden_batches (batch_id, purge_at) VALUES ('msgbatch_half', 1);
        INSERT INTO batch_items (batch_id, ordinal, custom_id, params) VALUES ('msgbatch_half', 0, 'a', '{}');
        INSERT INTO batch_reservations (batch_id, size) VALUES ('msgbatch_half', 99);
        UPDATE batch_quota SET reserved = 99";
    database.execute(half_written).await;
    assert_eq!(server.get(&format!("{BATCHES}/msgbatch_half")).await.0, 404);
    let _sweeper = database.serve("", &[]).await;
    until_removed().await;
    assert!(fake.requests().is_empty());
}

#[tokio::test]
async fn results_wait_for_a_store_that_cannot_take_them_and_their_items_do_not_run_again() {
    let database = Database::sqlite();
    let (server, fake) = database.serve("lease_s: 0.2", &[]).await;
    let fault = "CREATE TRIGGER fault BEFORE UPDATE OF result ON batch_items BEGIN SELECT RAISE(ABORT, 'full'); END";
    database.execute(fault).await;
    let batch = server.ok(BATCHES, &batch_of(1)).await;
    eventually("it has run", || fake.requests().len() == 1).await;
    let alive = "SELECT COUNT(*) FROM workers WHERE alive_until > unixepoch('subsec') * 1000 - 500";
    poll(async || json!(database.number(alive).await), |workers| workers == 0).await;
    database.execute("DROP TRIGGER fault").await;
    assert_eq!(results(&server, &batch).await.0, json!({"succeeded": 1}));
    assert_eq!(fake.requests().len(), 1);
}
