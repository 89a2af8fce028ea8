//! The store under crashes, faults and other versions.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use hilt_serve::Registry;
use hilt_testkit::{TestServer, settings, tiny_model};
use serde_json::{Value, json};

use crate::batches::{batch_of, results};
use crate::command_line::{Running, launch, serve};
use crate::database::{Database, administer, on_both, poll};
use crate::stored_responses::path;
use crate::support::{BATCHES, CHAT, RESPONSES, chat, last_prompt};

on_both!(
    what_was_acknowledged_survives_a_kill,
    a_newer_format_is_refused_untouched,
    format_1_opens_whole,
    format_2_opens_whole,
    format_3_opens_whole,
    an_upgrade_from_format_1_corrects_sizes_and_sets_room_aside
);

async fn post(server: &Running, path: &str, body: &Value) -> (u16, Value) {
    let response = server.post(path, body).send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap())
}

async fn what_was_acknowledged_survives_a_kill(database: Database) {
    let (config, model) = (database.folder.path().join("hilt.yaml"), tiny_model("llama3"));
    std::fs::write(&config, "store_config: {lease_s: 0.5}").unwrap();
    let args =
        [model.to_str().unwrap(), "--backend", "cpu", "--store", &database.url, "--config", config.to_str().unwrap()];
    let doomed = launch(&mut serve(&args)).unwrap();
    let batch = post(&doomed, BATCHES, &batch_of(2000)).await.1;
    let done = async || json!(database.number("SELECT succeeded FROM batches").await);
    poll(done, |done| done != 0).await;
    let endless = post(&doomed, RESPONSES, &json!({"input": "Hi", "background": true, "ignore_eos": true})).await.1;
    let response = post(&doomed, RESPONSES, &json!({"input": "Hi", "max_output_tokens": 2})).await.1;
    drop(doomed);

    // A commit that was on its way may still land.
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    let done = done().await.as_u64().unwrap() as usize;
    assert!(done < 2000, "it was killed too late to show anything");
    let (server, fake) = database.serve("lease_s: 4", &["--max-seq-len", "40"]).await;
    assert_eq!(server.get(&path(&response)).await, (200, response.clone()));
    assert_eq!(results(&server, &batch).await.0, json!({"succeeded": 2000}));
    let resumed =
        poll(async || server.get(&path(&endless)).await.1, |response| response["status"] != "in_progress").await;
    assert_eq!((&resumed["usage"]["total_tokens"], &resumed["created_at"]), (&json!(40), &endless["created_at"]));
    assert_eq!(fake.requests().len(), 2000 - done + 1);
}

async fn a_newer_format_is_refused_untouched(database: Database) {
    assert!(launch(&mut serve(&["--backend", "fake", "--store", &database.url])).unwrap().terminate());
    let newer = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time)
        SELECT 99, description, success, checksum, 0 FROM _sqlx_migrations WHERE version = 1; DROP TABLE workers";
    database.execute(newer).await;
    let bytes = || std::fs::read(database.folder.path().join("store.db")).ok();
    let before = bytes();
    let error = launch(&mut serve(&["--backend", "fake", "--store", &database.url])).err().unwrap();
    assert!(error.contains("it has format 99, from a newer Hilt"), "{error}");
    assert!(bytes() == before && database.number("SELECT COUNT(*) FROM _sqlx_migrations").await == 4);
}

async fn restore(database: &Database, format: u32) {
    let fixture = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/stores/{format}"));
    database.restore(&fixture).await;
}

async fn an_upgrade_from_format_1_corrects_sizes_and_sets_room_aside(database: Database) {
    restore(&database, 1).await;
    let params = r#"{"max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}"#;
    let more = format!(
        r#"INSERT INTO batches (id, model, size, created_at, expires_at, canceled_at, ended_at, processing, canceled) VALUES
            ('msgbatch_canceled', 'other', 5000, 1, 2, 1, 9000000000000, 0, 1),
            ('msgbatch_open', 'other', 70, 1, 9000000000000, NULL, NULL, 1, 0);
        INSERT INTO batch_items (batch_id, ordinal, custom_id, params, result) VALUES
            ('msgbatch_canceled', 0, 'item-0', NULL, '{{"type":"canceled"}}'),
            ('msgbatch_open', 0, 'item-0', '{params}', NULL)"#
    );
    database.execute(&more).await;
    // Servers that start together take turns to migrate.
    let _replicas = futures_util::future::join_all((0..3).map(|_| database.serve("max_age_s: 3e9", &[]))).await;
    assert_eq!(database.number("SELECT size FROM batches WHERE id = 'msgbatch_canceled'").await, 25);
    assert_eq!(database.number("SELECT reserved FROM batch_quota").await, 70);

    // A server of format 1 that is still running deletes batches without giving their room back.
    database.execute("UPDATE batch_quota SET reserved = reserved + 1000").await;
    let (server, _) = database.serve("max_age_s: 3e9", &["--served-model-name", "other"]).await;
    let open = json!({"id": "msgbatch_open", "request_counts": {"processing": 1}});
    assert_eq!(results(&server, &open).await.0, json!({"succeeded": 1}));
    poll(async || json!(database.number("SELECT reserved FROM batch_quota").await), |reserved| reserved == 0).await;
}

async fn format_1_opens_whole(database: Database) {
    opens_whole(&database, 1).await;
}

async fn format_2_opens_whole(database: Database) {
    opens_whole(&database, 2).await;
}

/// It also has a tenant's conversation, files, batch, stream and usage.
async fn format_3_opens_whole(database: Database) {
    opens_whole(&database, 3).await;
    let file = format!("store_config: {{max_age_s: 3e9}}\ntenants: [{}]", crate::tenants::tenant("a", json!({})));
    let settings = crate::support::with_yaml(&file, &["--store", &database.url]).unwrap();
    let (server, _) = TestServer::fake_with(settings, Registry::builtin()).await;
    let client = crate::tenants::Client { server: &server, tenant: "a" };

    let response = client.get("/v1/responses/resp_streamed").await.1;
    let events = client.get("/v1/responses/resp_streamed?stream=true").await.1;
    assert!(events.as_str().unwrap().contains("event: response.completed"), "{events}");
    let items =
        client.get(&format!("/v1/conversations/{}/items", response["conversation"]["id"].as_str().unwrap())).await.1;
    assert_eq!(items["data"][0], response["output"][0]);

    let batch = client.get("/v1/batches").await.1["data"][0].take();
    let results = crate::files::download(client, &batch["output_file_id"]).await;
    assert_eq!(serde_json::from_slice::<Value>(&results).unwrap()["custom_id"], "item-0");
    assert_eq!(client.get("/v1/usage?start_date=2027-01-01").await.1["data"][0]["requests"], 2);
}

async fn opens_whole(database: &Database, format: u32) {
    restore(database, format).await;
    let (server, fake) = database.serve("max_age_s: 3e9", &[]).await;
    let text = "This is the fake backend. No model ran.";
    assert_eq!(server.get("/v1/responses/resp_second").await.1["output"][0]["content"][0]["text"], text);
    server
        .ok(RESPONSES, &json!({"input": "three", "previous_response_id": "resp_second", "max_output_tokens": 1}))
        .await;
    let prompt = last_prompt(&server, &fake).await;
    assert!(prompt.contains("one") && prompt.contains("two") && prompt.matches(text).count() == 2, "{prompt}");

    let mut batch = server.get(BATCHES).await.1["data"][0].take();
    batch["request_counts"]["processing"] = 2.into();
    let (counts, lines) = results(&server, &batch).await;
    assert_eq!(
        (counts, &lines[0]["message"]["content"][0]["text"]),
        (json!({"succeeded": 1, "errored": 1}), &json!(text))
    );
}

#[tokio::test]
async fn the_default_is_a_private_file_and_chat_does_without_it() {
    let home = tempfile::tempdir().unwrap();
    let data = home.path().join("données 100%?");
    let server = launch(serve(&["--backend", "fake"]).env("XDG_DATA_HOME", &data)).unwrap();
    assert_eq!(post(&server, RESPONSES, &json!({"input": "Hi"})).await.0, 200);
    let mode = |name: &str| data.join(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(["hilt", "hilt/store.db", "hilt/store.db-wal"].map(mode), [0o700, 0o600, 0o600]);

    std::fs::create_dir_all(home.path().join("hilt")).unwrap();
    std::fs::write(home.path().join("hilt/store.db"), "not a database, but long enough to be read as one").unwrap();
    let server = launch(serve(&["--backend", "fake"]).env("XDG_DATA_HOME", home.path())).unwrap();
    let (status, reply) = post(&server, RESPONSES, &json!({"input": "Hi"})).await;
    assert!(status == 503 && reply.to_string().contains("not a database"), "{reply}");
    assert_eq!(post(&server, CHAT, &chat(json!({}))).await.0, 200);
}

#[tokio::test]
async fn a_full_disk_fails_what_needs_it_and_loses_nothing() {
    let database = Database::sqlite();
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"ulimit -f 1000; exec "$@""#, "sh", env!("CARGO_BIN_EXE_hilt-dev"), "serve"]);
    let full = launch(limited.args(["--port", "0", "--backend", "fake", "--store", &database.url])).unwrap();
    let (body, mut kept) = (json!({"input": "Hi", "metadata": {"a": "a".repeat(50_000)}}), Vec::new());
    let (status, reply) = loop {
        match post(&full, RESPONSES, &body).await {
            (200, response) if kept.len() < 100 => kept.push(response),
            refusal => break refusal,
        }
    };
    assert!(
        status == 503 && reply["error"]["message"].as_str().unwrap().starts_with("the store has failed"),
        "{reply}"
    );
    let stream = full.post(RESPONSES, &crate::support::with(body, json!({"stream": true}))).send().await.unwrap();
    assert_eq!(hilt_testkit::EventStream::from(stream).collect().await.pop().unwrap()["type"], "response.failed");
    assert_eq!(post(&full, BATCHES, &batch_of(2000)).await.0, 503);
    assert_eq!(post(&full, CHAT, &chat(json!({}))).await.0, 200);
    drop(full);

    let (server, _) = database.serve("", &[]).await;
    assert!(!kept.is_empty());
    for response in kept {
        assert_eq!(server.get(&path(&response)).await.0, 200);
    }
}

#[tokio::test]
async fn a_log_and_a_metrics_file_at_the_size_limit_stop_nothing() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("hilt.yaml"), "perf_metrics_output_dir: metrics").unwrap();
    // The log is past the limit from its first line on.
    std::fs::write(folder.path().join("log"), [b'\n'; 10_000]).unwrap();
    let mut limited = Command::new("sh");
    limited.env_clear().current_dir(&folder);
    limited.args(["-c", r#"ulimit -f 8; exec "$@" 2>>log"#, "sh", env!("CARGO_BIN_EXE_hilt-dev"), "serve"]);
    let mut server = launch(limited.args(["--port", "0", "--backend", "fake", "--config", "hilt.yaml"])).unwrap();
    for _ in 0..40 {
        assert_eq!(post(&server, CHAT, &chat(json!({"max_tokens": 1}))).await.0, 200);
    }
    assert!(server.terminate());

    let file = std::fs::read_dir(folder.path().join("metrics")).unwrap().next().unwrap().unwrap();
    let records = std::fs::read_to_string(file.path()).unwrap();
    assert!((1..40).contains(&records.lines().count()), "{records}");
    assert!(records.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{records}");
}

#[tokio::test]
#[ignore = "needs .ci/postgres"]
async fn a_dead_postgres_fails_what_needs_it_until_it_is_back() {
    let database = Database::postgres().await;
    let (server, fake) = database.serve("lease_s: 1", &[]).await;
    fake.script([hilt_testkit::Step::Hang]);
    let batch = server.ok(BATCHES, &batch_of(3)).await;
    hilt_testkit::eventually("they run", || server.status().running == 3).await;
    fake.script([]);

    let name = database.name();
    administer(&format!("ALTER DATABASE {name} ALLOW_CONNECTIONS false")).await;
    administer(&format!("SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE datname = '{name}'")).await;
    let body = json!({"input": "Hi", "max_output_tokens": 1});
    assert_eq!((server.post(RESPONSES, &body).await.0, server.get(BATCHES).await.0), (503, 503));
    server.ok(CHAT, &chat(json!({"max_tokens": 1}))).await;
    hilt_testkit::eventually("the worker has given its items up", || server.status().running == 0).await;

    administer(&format!("ALTER DATABASE {name} ALLOW_CONNECTIONS true")).await;
    server.ok(RESPONSES, &body).await;
    assert_eq!(results(&server, &batch).await.0, json!({"succeeded": 3}));
}

#[tokio::test]
async fn a_store_that_was_asked_for_stops_the_start_and_keeps_its_password() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let settings = settings(&["--store", &format!("postgres://me:secret@{closed}/db?password=secret")]).unwrap();
    let error = format!("{:#}", TestServer::start(&settings, &Registry::builtin()).await.err().unwrap());
    assert!(error.contains(&format!("postgres://{closed}/db cannot be opened")), "{error}");
    assert!(!format!("{error} {settings:?}").contains("secret"));
}
