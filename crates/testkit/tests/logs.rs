//! The line that each request leaves in the log, and its id.

use serde_json::{Value, json};

use crate::command_line::{launch, serve};
use crate::support::{CHAT, MESSAGES, chat};

const PRIVATE: &str = "a private matter";

#[tokio::test]
async fn each_request_has_one_line_under_the_id_of_its_reply_and_nothing_private() {
    let server = launch(&mut serve(&["--backend", "fake", "--log-format", "json"])).unwrap();
    let said = json!({"messages": [{"role": "user", "content": PRIVATE}], "max_tokens": 3, "stream": true});
    let mut ids = Vec::new();
    for request in [
        server.post(MESSAGES, &said).header("x-request-id", "from-a-proxy"),
        server.post(CHAT, &chat(json!({"temperature": PRIVATE}))).header("x-request-id", "not \"plain\""),
        server.post(CHAT, &chat(json!({"chat_template_kwargs": {PRIVATE: 1}}))),
        server.post(&format!("/nowhere?key={PRIVATE}"), &said),
    ] {
        let response = request.send().await.unwrap();
        assert_eq!(response.headers()["x-request-id"], response.headers()["request-id"]);
        ids.push(response.headers()["x-request-id"].to_str().unwrap().to_owned());
        response.text().await.unwrap();
    }
    assert!(ids[0] == "from-a-proxy" && ids[1].starts_with("req_"), "{ids:?}");

    let log = server.log();
    assert!(!log.contains("private"), "{log}");
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let summary = ids.iter().map(|id| {
        let [line] = &lines.iter().filter(|line| line["id"] == *id).collect::<Vec<_>>()[..] else {
            panic!("{id}: {log}")
        };
        json!(["message", "status", "output_tokens", "finish", "param"].map(|key| &line[key]))
    });
    let expected = json!([
        ["POST /v1/messages", 200, 3, "length", null],
        ["POST /v1/chat/completions", 400, null, null, "temperature"],
        ["POST /v1/chat/completions", 400, null, null, "chat_template_kwargs"],
        ["POST /nowhere", 404, null, null, null],
    ]);
    assert_eq!(summary.collect::<Value>(), expected);
}

#[tokio::test]
async fn a_log_that_nobody_reads_holds_up_no_request() {
    let server = launch(&mut serve(&["--backend", "fake"])).unwrap();
    let request = server.post(&"/nowhere".repeat(25), &json!({})).timeout(std::time::Duration::from_secs(100));
    // Twice what a pipe holds.
    for _ in 0..450 {
        assert_eq!(request.try_clone().unwrap().send().await.unwrap().status(), 404);
    }
}

#[test]
fn start_up_warns_of_an_open_server_and_keeps_a_databases_password() {
    // The folder is missing, so it fails once it has opened its port, and serves nobody.
    let log = |host, key: &[&str]| launch(serve(&["/no/such/folder", "--host", host]).args(key)).err().unwrap();
    let warns = |log: String| log.contains("anyone who can reach");
    assert!(warns(log("0.0.0.0", &[])) && !warns(log("0.0.0.0", &["--api-key", "k"])) && !warns(log("127.0.0.1", &[])));

    let folder = tempfile::tempdir().unwrap();
    let nobody = format!("postgres://me:hunter2@localhost/hilt?host={}&password=a@hunter2", folder.path().display());
    for url in [&nobody, "postgres://me:hunter2@:port/hilt", "mysql://me:hunter2@db"] {
        let log = launch(&mut serve(&["--backend", "fake", "--log-level", "trace", "--store", url])).err().unwrap();
        assert!(log.contains("postgres://") && !log.contains("hunter2"), "{log}");
    }
}
