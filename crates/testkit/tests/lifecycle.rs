//! Loading and draining, as a router and a kubelet see them.

use std::path::Path;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use axum::body::Body;
use futures_util::FutureExt;
use hilt_executor::Executor;
use hilt_serve::config::Settings;
use hilt_serve::{Backend, Registry};
use hilt_testkit::{FakeBackend, Step, TestServer, eventually, settings, tiny_model};
use serde_json::{Value, json};
use utoipa_axum::router::OpenApiRouter;

use crate::database::{Database, on_both, poll};
use crate::health::PROBE;
use crate::support::{BATCHES, CHAT, MESSAGES, RESPONSES, chat, fake_with_yaml, llama, prompt};

on_both!(
    what_a_shutdown_cuts_off_is_finished_by_another_replica,
    a_drain_finishes_stored_work_that_any_replica_continues
);

/// Loads only once it has been let.
struct Slow(Arc<Barrier>);

impl Backend for Slow {
    fn name(&self) -> &str {
        "slow"
    }

    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        self.0.wait();
        FakeBackend.start(folder, settings)
    }
}

#[tokio::test]
async fn the_port_answers_503_until_the_model_has_loaded() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut settings = settings(&[tiny_model("llama3").to_str().unwrap(), "--backend", "slow"]).unwrap();
    settings.port = port;
    let barrier = Arc::new(Barrier::new(2));
    let registry = Registry::builtin().with_backend(Slow(Arc::clone(&barrier)));
    let (client, url) = (reqwest::Client::builder().no_proxy().build().unwrap(), format!("http://127.0.0.1:{port}"));
    let health =
        async || json!(client.get(format!("{url}/health")).send().await.ok().map(|reply| reply.status().as_u16()));
    let meanwhile = async {
        assert_eq!(poll(health, |status| !status.is_null()).await, 503);
        let refusal = client.post(format!("{url}{MESSAGES}")).send().await.unwrap();
        assert_eq!(refusal.status(), 503);
        assert!(refusal.json::<Value>().await.unwrap()["error"]["message"].as_str().unwrap().contains("loading"));
        let page = client.get(&url).send().await.unwrap();
        assert!(page.status() == 200 && page.text().await.unwrap().contains("<title>"));
        let status = async || client.get(format!("{url}/console/status")).send().await.unwrap().json().await.unwrap();
        let status = poll(status, |status| !status["progress"].is_null()).await;
        assert_eq!((&status["state"], &status["progress"]["name"]), (&json!("loading"), &json!("llama3")));
        tokio::task::spawn_blocking(move || barrier.wait()).await.unwrap();
    };
    let (server, ()) = tokio::join!(TestServer::start(&settings, &registry), meanwhile);
    assert_eq!((server.unwrap().get(PROBE).await.0, health().await), (200, json!(200)));
}

async fn until_unhealthy(server: &TestServer) {
    poll(async || json!(server.get("/health").await.0), |status| status == 503).await;
}

#[tokio::test]
async fn health_fails_first_while_work_is_still_accepted() {
    let (server, _) = fake_with_yaml("serve_drain_delay_s: 1000").await;
    server.terminate();
    until_unhealthy(&server).await;
    assert_eq!(server.get("/console/status").await.1["state"], "stopping");
    server.ok(CHAT, &chat(json!({"max_tokens": 2}))).await;
    for (path, status) in [(PROBE, 200), ("/v2/health/live", 200), ("/v2/health/ready", 400)] {
        assert_eq!(server.get(path).await.0, status, "{path}");
    }
}

#[tokio::test]
async fn then_streams_drain_while_new_work_is_refused_and_probes_pass() {
    let (mut server, fake) = fake_with_yaml("").await;
    fake.script([Step::Hang, Step::Emit(server.encode("ok").await), Step::Eos]);
    let stream = server.stream(CHAT, &chat(json!({}))).await;
    fake.script([]);
    server.terminate();
    poll(async || json!(server.post(CHAT, &chat(json!({"max_tokens": 1}))).await.0), |status| status == 503).await;
    for (path, status) in [("/health", 503), (PROBE, 200), ("/metrics", 200)] {
        assert_eq!(server.get(path).await.0, status, "{path}");
    }
    fake.resume();
    assert_eq!(crate::support::joined(&stream.collect().await, 0, "/delta/content"), "ok");
    server.exit().await.unwrap();
}

#[tokio::test]
async fn at_the_deadline_the_rest_end_with_an_error_and_the_exit_is_clean() {
    let (mut server, fake) = fake_with_yaml("serve_graceful_shutdown_timeout_s: 0").await;
    fake.script([Step::Hang]);
    let mut streams = Vec::new();
    for (path, body) in [
        (CHAT, chat(json!({}))),
        (RESPONSES, json!({"input": "Hi", "store": false})),
        (MESSAGES, chat(json!({"max_tokens": 9}))),
    ] {
        streams.push(server.stream(path, &body).await);
    }
    let terminate = async {
        eventually("all are running", || server.status().running == 4).await;
        server.terminate();
    };
    let body = chat(json!({}));
    let ((status, _), ()) = tokio::join!(server.post(CHAT, &body), terminate);
    assert_eq!(status, 503);
    for stream in streams {
        let events = Value::from(stream.collect().await).to_string();
        assert!(events.contains("shut down before the reply ended"), "{events}");
    }
    server.exit().await.unwrap();
}

/// Starts a background response and a batch of three that hang, and gives their paths.
async fn start_stored_work(server: &TestServer) -> [String; 2] {
    let requests: Vec<_> =
        (0..3).map(|id| json!({"custom_id": id.to_string(), "params": chat(json!({"max_tokens": 2}))})).collect();
    let response = server.ok(RESPONSES, &json!({"input": "Hi", "background": true, "max_output_tokens": 2})).await;
    let batch = server.ok(BATCHES, &json!({"requests": requests})).await;
    eventually("it has them all", || server.status().running == 4).await;
    [(RESPONSES, response), (BATCHES, batch)].map(|(path, made)| format!("{path}/{}", made["id"].as_str().unwrap()))
}

async fn assert_ended(server: &TestServer, [response, batch]: &[String; 2]) {
    let ended = poll(async || server.get(response).await.1, |response| response["status"] != "in_progress").await;
    assert_eq!(ended["status"], "incomplete");
    let ended = poll(async || server.get(batch).await.1, |batch| batch["processing_status"] == "ended").await;
    assert_eq!(ended["request_counts"]["succeeded"], 3);
}

async fn what_a_shutdown_cuts_off_is_finished_by_another_replica(database: Database) {
    let mut settings = database.settings("lease_s: 1", &[]);
    settings.shutdown_timeout = Some(Duration::ZERO);
    let (mut leaving, fake) = TestServer::fake_with(settings, Registry::builtin()).await;
    fake.script([Step::Hang]);
    let paths = start_stored_work(&leaving).await;
    leaving.terminate();
    leaving.exit().await.unwrap();
    let (other, fake) = database.serve("lease_s: 1", &[]).await;
    assert_ended(&other, &paths).await;
    assert_eq!(fake.requests().len(), 4);
}

async fn a_drain_finishes_stored_work_that_any_replica_continues(database: Database) {
    let (mut leaving, fake) = database.serve("lease_s: 1000", &[]).await;
    fake.script([Step::Hang]);
    let paths = start_stored_work(&leaving).await;
    leaving.terminate();
    until_unhealthy(&leaving).await;
    (0..4).for_each(|_| fake.resume());
    leaving.exit().await.unwrap();

    let (other, fake) = database.serve("lease_s: 1", &[]).await;
    assert_ended(&other, &paths).await;
    assert!(fake.requests().is_empty());
    let id = paths[0].rsplit('/').next();
    other.ok(RESPONSES, &json!({"input": "More", "previous_response_id": id, "max_output_tokens": 1})).await;
    assert!(crate::support::last_prompt(&other, &fake).await.contains("Hi"));
}

#[tokio::test]
async fn what_holds_up_a_drain_can_be_cancelled() {
    let database = Database::sqlite();
    let (mut server, fake) = database.serve("lease_s: 1", &[]).await;
    fake.script([Step::Hang]);
    let response = server.ok(RESPONSES, &json!({"input": "Hi", "background": true})).await;
    server.terminate();
    poll(async || json!(server.post("/tokenize", &chat(json!({}))).await.0), |status| status == 503).await;
    server.ok(&format!("{RESPONSES}/{}/cancel", response["id"].as_str().unwrap()), &json!({})).await;
    server.exit().await.unwrap();
}

#[tokio::test]
async fn a_slow_download_is_not_cut_short_without_a_deadline() {
    let route = || {
        // Longer than connections get to close once a deadline has passed.
        let late = || tokio::time::sleep(Duration::from_secs(3)).map(|()| Ok::<_, std::io::Error>("all of it"));
        OpenApiRouter::new().route("/slow", axum::routing::get(async move || Body::from_stream(late().into_stream())))
    };
    let (mut server, _) = TestServer::fake_with(settings(&[]).unwrap(), Registry::builtin().with_route(route)).await;
    let started = std::time::Instant::now();
    let download = server.request(reqwest::Method::GET, "/slow").send().await.unwrap();
    server.terminate();
    server.exit().await.unwrap();
    assert!(started.elapsed() >= Duration::from_secs(3));
    assert_eq!(download.text().await.unwrap(), "all of it");
}

#[tokio::test]
async fn routers_find_their_gauges_under_vllms_names() {
    let server = llama(&["--max-batch-size", "1", "--max-seq-len", "4096"]).await;
    let body = json!({"prompt": prompt(1, 100), "n": 3, "ignore_eos": true});
    let _stream = server.stream("/v1/completions", &body).await;
    eventually("one runs", || server.status().kv_blocks_used > 0).await;
    let text = server.get("/metrics").await.1;
    let line = |name: &str| {
        text.as_str().unwrap().lines().find(|line| line.starts_with(&format!("vllm:{name}{{"))).expect(name)
    };
    let value = |name| line(name).rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    assert_eq!([value("num_requests_running"), value("num_requests_waiting")], [1.0, 2.0]);
    assert!(value("kv_cache_usage_perc") > 0.0 && value("kv_cache_usage_perc") <= 0.25);
    assert!(line("cache_config_info").contains(r#"block_size="32",num_gpu_blocks="512""#));
}
