//! The API key, and requests that browsers make for other sites' pages.

use hilt_testkit::{TestServer, settings};
use reqwest::Method;
use serde_json::json;

use crate::command_line::{launch, serve};
use crate::disaggregation::{context_only, generation_only, worker_config};
use crate::health::PROBE;
use crate::support::{BATCHES, CHAT, COMPLETIONS, MESSAGES, chat, llama_with_yaml, prompt};

const KEY: &str = "sk-0123456789";

async fn status(server: &TestServer, method: Method, path: &str, headers: &[(&str, &str)]) -> u16 {
    let request = server.request(method, path).body(chat(json!({"max_tokens": 1})).to_string());
    server.send(headers.iter().fold(request, |request, &(name, value)| request.header(name, value))).await.0
}

#[tokio::test]
async fn the_key_guards_every_route_but_the_probes_the_metrics_and_the_pages() {
    let (server, _) = TestServer::fake(&["--api-key", KEY]).await;
    let mut open = Vec::new();
    for (path, item) in server.get("/openapi.json").await.1["paths"].as_object().unwrap() {
        for method in item.as_object().unwrap().keys() {
            let method = method.to_uppercase().parse().unwrap();
            if status(&server, method, &path.replace("{id}", "1").replace("{name}", "tensorrt_llm"), &[]).await != 401 {
                open.push(path.clone());
            }
        }
    }
    open.sort();
    let expected = "/_internal/kv/{id} /health /health_generate /metrics /openapi.json /prometheus/metrics /v2/health/live /v2/health/ready";
    assert_eq!(open.join(" "), expected);
    for page in ["/", "/console/console.js", "/docs", "/docs/swagger-ui.css"] {
        assert_eq!(status(&server, Method::GET, page, &[]).await, 200, "{page}");
    }
    assert_eq!(server.post(CHAT, &chat(json!({}))).await.1["error"]["code"], "invalid_api_key");
    assert_eq!(server.post(MESSAGES, &chat(json!({}))).await.1["error"]["type"], "authentication_error");
}

#[tokio::test]
async fn it_is_taken_whole_from_either_header() {
    let (server, fake) = TestServer::fake(&["--api-key", KEY]).await;
    let [bearer, lower, basic, longer] =
        ["Bearer {}", "bearer  {}", "Basic {}", "Bearer {}0"].map(|form| form.replace("{}", KEY));
    for (headers, expected) in [
        (&[("authorization", &*bearer)][..], 200),
        (&[("authorization", &lower)], 200),
        (&[("x-api-key", KEY), ("authorization", "Bearer unused")], 200),
        (&[("authorization", &basic)], 401),
        (&[("authorization", &longer)], 401),
        (&[("authorization", KEY)], 401),
        (&[("x-api-key", &KEY[..12])], 401),
        (&[("x-api-key", "")], 401),
    ] {
        assert_eq!(status(&server, Method::POST, CHAT, headers).await, expected, "{headers:?}");
    }
    assert_eq!(fake.requests().len(), 3);
}

#[tokio::test]
async fn workers_with_an_api_key_still_hand_kv_to_each_other() {
    let server = llama_with_yaml(
        &format!("{}kv_cache_config: {{enable_block_reuse: false}}", worker_config()),
        &["--api-key", KEY],
    )
    .await;
    let post = async |body| server.send(server.request(Method::POST, COMPLETIONS).bearer_auth(KEY).json(&body)).await.1;
    let body = json!({"prompt": prompt(1, 40), "max_tokens": 1});
    let reply = post(generation_only(&body, &post(context_only(&body)).await)).await;
    assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], 32);
}

#[tokio::test]
async fn a_key_from_the_environment_is_asked_for_and_stays_out_of_the_log() {
    let server =
        launch(serve(&["--backend", "fake", "--log-level", "trace"]).env("HILT_API_KEY", format!("{KEY}\n"))).unwrap();
    let body = json!({"messages": [{"role": "user", "content": "a private matter"}]});
    for (key, status) in [(KEY, 200), ("sk-wrong", 401)] {
        assert_eq!(server.post(CHAT, &body).bearer_auth(key).send().await.unwrap().status(), status);
    }
    let log = server.log();
    assert!(!log.is_empty() && !log.contains("sk-") && !log.contains("private matter"), "{log}");
    let error = launch(serve(&["--backend", "fake"]).env("HILT_API_KEY", "")).err().unwrap();
    assert!(error.contains("not be empty"), "{error}");
}

#[tokio::test]
async fn another_sites_page_gets_no_work_done() {
    let (server, fake) = TestServer::fake(&[]).await;
    let (own, named) = (format!("http://{}", server.address()), format!("localhost:{}", server.address().port()));
    for headers in [
        &[("origin", "https://other.example"), ("content-type", "text/plain")][..],
        &[("origin", "null")],
        &[("origin", "http://127.0.0.1:1")],
        // Its name has been pointed at this machine.
        &[("origin", "http://other.example:8000"), ("host", "other.example:8000")],
    ] {
        assert_eq!(status(&server, Method::POST, CHAT, headers).await, 403, "{headers:?}");
    }
    for kind in ["image", "document"] {
        let headers = [("sec-fetch-site", "cross-site"), ("sec-fetch-dest", kind)];
        assert_eq!(status(&server, Method::GET, PROBE, &headers).await, 403);
        assert_eq!(status(&server, Method::GET, "/v1/models", &headers).await == 200, kind == "document");
    }
    for path in [PROBE, BATCHES] {
        assert_eq!(status(&server, Method::GET, path, &[("host", "other.example:8000")]).await, 403);
    }
    assert!(fake.requests().is_empty());

    // Its own pages may, and so may a proxy's clients that are not browsers.
    let by_name = format!("http://{named}");
    for headers in [
        &[("origin", &*own)][..],
        &[("origin", &by_name), ("host", &named)],
        &[("origin", "https://proxy.example"), ("sec-fetch-site", "same-origin")],
        &[("host", "proxy.example")],
    ] {
        assert_eq!(status(&server, Method::POST, CHAT, headers).await, 200, "{headers:?}");
    }
}

#[tokio::test]
async fn an_allowed_origin_passes_its_preflight_without_the_key_and_can_read_errors() {
    let (server, _) = TestServer::fake(&["--api-key", KEY, "--allowed-origin", "HTTPS://App.example:443/"]).await;
    let ask = async |method, origin: &str, key: &str| {
        let request = server
            .request(method, CHAT)
            .header("origin", origin)
            .bearer_auth(key)
            .json(&chat(json!({"max_tokens": 1})));
        let request = request
            .header("access-control-request-method", "POST")
            .header("access-control-request-headers", "authorization");
        let reply = request.send().await.unwrap();
        (
            reply.status().as_u16(),
            reply.headers().get("access-control-allow-origin").is_some_and(|allowed| allowed == origin),
        )
    };
    let (app, other) = ("https://app.example", "https://other.example");
    assert_eq!(ask(Method::OPTIONS, app, "none").await, (200, true));
    assert_eq!([ask(Method::POST, app, KEY).await, ask(Method::POST, app, "wrong").await], [(200, true), (401, true)]);
    assert_eq!(
        [ask(Method::OPTIONS, other, KEY).await, ask(Method::POST, other, KEY).await],
        [(200, false), (403, false)]
    );

    for origin in ["app.example", "https://app.example/chat", "https://*.example"] {
        assert!(
            settings(&["--allowed-origin", origin]).unwrap_err().to_string().contains("must be `*`, or like"),
            "{origin}"
        );
    }
}
