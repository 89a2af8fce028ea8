//! What every generating route must hand to the executor, in every format and mode.

use std::collections::BTreeSet;

use hilt_executor::Class;
use hilt_serve::Registry;
use hilt_testkit::{TestServer, tiny_model};
use reqwest::Method;
use reqwest::header::DATE;
use serde_json::{Value, json};

use crate::database::Database;
use crate::support::{BATCHES, CHAT, COMPLETIONS, MESSAGES, RESPONSES, chat, completion, with, with_yaml};
use crate::{batches, messages};

struct Row {
    /// As the OpenAPI document has it.
    path: &'static str,
    /// None for a GET.
    body: Option<Value>,
}

/// A route that streams when asked has a row for each way.
fn generating() -> Vec<Row> {
    let post = |path, body| Row { path, body: Some(body) };
    vec![
        post(CHAT, chat(json!({}))),
        post(CHAT, chat(json!({"stream": true}))),
        post(COMPLETIONS, completion(json!({}))),
        post(COMPLETIONS, completion(json!({"stream": true}))),
        post("/v2/models/{name}/generate", json!({"text_input": "Hi"})),
        post("/v2/models/{name}/generate_stream", json!({"text_input": "Hi"})),
        post(RESPONSES, json!({"input": "Hi"})),
        post(RESPONSES, json!({"input": "Hi", "stream": true})),
        post(MESSAGES, messages::asking(json!({}))),
        post(MESSAGES, messages::asking(json!({"stream": true}))),
        post(BATCHES, messages::asking(json!({}))),
        Row { path: "/health_generate", body: None },
    ]
}

/// Each of these is called, to see that it is so.
fn not_generating() -> Vec<Row> {
    let gets = "/health /metrics /openapi.json /prometheus/metrics /v1/models /v2 /v2/health/live /v2/health/ready \
                /v2/models/{name} /v2/models/{name}/config /v2/models/{name}/ready /version /v1/messages/batches \
                /v1/batches /v1/files /v1/usage /tokenizer_info";
    let posts = [
        ("/tokenize", chat(json!({}))),
        ("/v1/messages/count_tokens", chat(json!({}))),
        ("/v1/responses/input_tokens", json!({"input": "Hi"})),
        ("/v1/conversations", json!({})),
        ("/detokenize", json!({"tokens": [1]})),
    ];
    let posts = posts.map(|(path, body)| Row { path, body: Some(body) });
    gets.split(' ').map(|path| Row { path, body: None }).chain(posts).collect()
}

/// These act on what an id names, or need another kind of model or key, and have tests of their own.
const TESTED_APART: [(&str, &str); 33] = [
    ("/admin/usage", "GET"),
    ("/v1/files", "POST"),
    ("/v1/files/{id}", "GET"),
    ("/v1/files/{id}", "DELETE"),
    ("/v1/files/{id}/content", "GET"),
    ("/v1/batches", "POST"),
    ("/v1/batches/{id}", "GET"),
    ("/v1/batches/{id}/cancel", "POST"),
    ("/v1/conversations/{id}", "GET"),
    ("/v1/conversations/{id}", "POST"),
    ("/v1/conversations/{id}", "DELETE"),
    ("/v1/conversations/{id}/items", "GET"),
    ("/v1/conversations/{id}/items", "POST"),
    ("/v1/conversations/{id}/items/{item_id}", "GET"),
    ("/v1/conversations/{id}/items/{item_id}", "DELETE"),
    ("/admin/models/load", "POST"),
    ("/admin/models/unload", "POST"),
    ("/v1/load_lora_adapter", "POST"),
    ("/v1/unload_lora_adapter", "POST"),
    ("/embed", "POST"),
    ("/v1/embeddings", "POST"),
    ("/v1/rerank", "POST"),
    ("/v1/score", "POST"),
    ("/v1/models/{id}", "GET"),
    ("/_internal/kv/{id}", "POST"),
    ("/v1/responses/{id}", "GET"),
    ("/v1/responses/{id}", "DELETE"),
    ("/v1/responses/{id}/cancel", "POST"),
    ("/v1/responses/{id}/input_items", "GET"),
    ("/v1/messages/batches/{id}", "GET"),
    ("/v1/messages/batches/{id}", "DELETE"),
    ("/v1/messages/batches/{id}/cancel", "POST"),
    ("/v1/messages/batches/{id}/results", "GET"),
];

impl Row {
    fn method(&self) -> Method {
        if self.body.is_some() { Method::POST } else { Method::GET }
    }

    /// The whole response, without what differs from one to the next.
    async fn call(&self, server: &TestServer, extra: Value) -> String {
        if let (BATCHES, Some(params)) = (self.path, &self.body) {
            let body = json!({"requests": [{"custom_id": "item-0", "params": with(params.clone(), extra)}]});
            return batches::results(server, &server.ok(BATCHES, &body).await).await.0.to_string();
        }
        let request = server.request(self.method(), &self.path.replace("{name}", "tensorrt_llm"));
        let request = self.body.iter().fold(request, |request, body| request.json(&with(body.clone(), extra.clone())));
        let response =
            request.header("X-TRTLLM-return-metrics", "1").header("x-request-id", "same").send().await.unwrap();
        assert_eq!(response.status(), 200, "{}", self.path);
        let headers: Vec<_> = response.headers().clone().into_iter().filter(|(name, _)| *name != Some(DATE)).collect();
        let text = format!("{headers:?}\n{}", response.text().await.unwrap());
        text.split(',')
            .filter(|field| !["id\":", "\"created", "\"completed_at"].iter().any(|key| field.contains(key)))
            .collect()
    }
}

#[tokio::test]
async fn every_route_has_a_row() {
    let database = Database::sqlite();
    let (server, fake) = database.serve("", &[]).await;
    let document = server.get("/openapi.json").await.1;
    let paths = document["paths"].as_object().unwrap().iter();
    let served: BTreeSet<_> = paths
        .flat_map(|(path, item)| {
            item.as_object().unwrap().keys().map(move |method| (path.as_str(), method.to_uppercase()))
        })
        .collect();
    let rows = generating().into_iter().chain(not_generating());
    assert_eq!(
        served,
        rows.map(|row| (row.path, row.method().to_string()))
            .chain(TESTED_APART.map(|(path, method)| (path, method.into())))
            .collect()
    );

    for row in not_generating() {
        row.call(&server, json!({})).await;
    }
    assert!(fake.requests().is_empty());
}

#[tokio::test]
async fn the_example_that_swagger_ui_offers_for_each_body_is_served() {
    let database = Database::sqlite();
    let (server, _) = database.serve("", &[]).await;
    let document = server.get("/openapi.json").await.1;
    for Row { path, .. } in generating().into_iter().chain(not_generating()).filter(|row| row.body.is_some()) {
        let example = &document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["example"];
        server.ok(&path.replace("{name}", "tensorrt_llm"), example).await;
    }
}

#[tokio::test]
async fn each_calls_the_executor_once_with_its_priority_salt_and_metrics_flag() {
    for model in ["llama3", "parrot"] {
        let mut responses = Vec::new();
        for (variable, is_measured) in [(None, false), (Some(""), false), (Some("/tmp/kv"), true)] {
            let variables = |name: &str| variable.filter(|_| name == "TRTLLM_KVCACHE_TIME_OUTPUT_PATH").map(Into::into);
            let database = Database::sqlite();
            let mut settings = database.settings("", &[tiny_model(model).to_str().unwrap()]);
            settings.environment = hilt_serve::config::Environment::from_variables(variables);
            let (server, fake) = TestServer::fake_with(settings, Registry::builtin()).await;

            let mut texts = Vec::new();
            for (index, row) in generating().iter().enumerate() {
                texts.push(row.call(&server, json!({"max_tokens": 3, "priority": 0.75, "cache_salt": "s"})).await);
                let context = format!("{model} {} {:?} with {variable:?}", row.path, row.body);
                let [request] = &fake.requests()[index..] else { panic!("not called once: {context}") };
                let expected = match row.body {
                    Some(_) if row.path == BATCHES => (Class::Background, 0.75, Some("s"), is_measured),
                    Some(_) => (Class::Interactive, 0.75, Some("s"), is_measured),
                    None => (Class::Probe, 0.5, None, is_measured),
                };
                let got = (request.class, request.priority, request.cache_salt.as_deref(), request.return_perf_metrics);
                assert_eq!(got, expected, "{context}");
            }
            responses.push(texts);
        }
        assert!(responses.iter().all(|texts| *texts == responses[0]), "{responses:#?}");
    }
}

#[tokio::test]
async fn each_is_measured_counted_and_timed_when_the_server_collects() {
    let folder = tempfile::tempdir().unwrap();
    let to_file = format!("perf_metrics_output_dir: {}", folder.path().display());
    for (yaml, gives_timings) in [("return_perf_metrics: true", true), (&to_file, false)] {
        let database = Database::sqlite();
        let (server, fake) =
            TestServer::fake_with(with_yaml(yaml, &["--store", &database.url]).unwrap(), Registry::builtin()).await;
        let mut jobs = 0.0;
        for row in generating() {
            let text = row.call(&server, json!({"max_tokens": 3})).await;
            assert!(fake.requests().pop().unwrap().return_perf_metrics, "{}", row.path);
            assert_eq!(
                text.contains("server_ttft;dur="),
                gives_timings && row.body.is_some() && row.path != BATCHES,
                "{text}"
            );
            jobs += f64::from(row.body.is_some());
            assert_eq!(crate::support::series(&server, "request_success_total", "").await, jobs, "{}", row.path);
        }
    }
}
