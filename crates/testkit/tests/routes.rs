//! The route table, the small routes, and routes as plugins.

use std::sync::Arc;

use axum::extract::State;
use hilt_executor::Class;
use hilt_serve::http::openai::OpenAiError;
use hilt_serve::pipeline::{Job, Prompt};
use hilt_serve::{AppState, Registry};
use hilt_testkit::{Step, TestServer, settings};
use serde_json::json;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::support::{CHAT, chat, saying, snapshot};

#[tokio::test]
async fn the_route_table_and_the_openapi_document() {
    let (server, _) = TestServer::fake(&[]).await;
    let (_, document) = server.get("/openapi.json").await;
    let mut table = String::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            table += &format!("{:7}{path:40}{}\n", method.to_uppercase(), operation["summary"].as_str().unwrap());
        }
    }
    snapshot!("table", table);
    snapshot!("openapi", format!("{document:#}"));

    for reference in document.to_string().split(r##""$ref":"#"##).skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer} is referred to but not defined");
    }
}

#[tokio::test]
async fn the_small_routes() {
    let (server, _) = TestServer::fake(&[]).await;
    let mut text = String::new();
    for path in ["/v1/models", "/version", "/health", "/health_generate", "/nowhere", CHAT] {
        let (status, body) = server.get(path).await;
        text += &format!("GET {path}\n{status} {body}\n\n");
    }
    for (path, request) in [
        ("/tokenize", json!({"prompt": "Hi<|im_end|>"})),
        ("/tokenize", chat(json!({}))),
        ("/tokenize", json!({})),
        ("/detokenize", json!({"tokens": [39, 72, 999]})),
        ("/detokenize", json!({"tokens": [1000]})),
    ] {
        let (status, body) = server.post(path, &request).await;
        text += &format!("POST {path} {request}\n{status} {body}\n\n");
    }
    snapshot!("small", text);
}

#[tokio::test]
async fn tokenize_gives_the_ids_that_chat_uses() {
    let (server, fake) = saying("ok").await;
    let body = json!({"messages": [{"role": "user", "content": "naïve <|im_end|> 🦀"}]});
    server.ok(CHAT, &body).await;
    assert_eq!(server.ok("/tokenize", &body).await["tokens"], json!(*fake.requests()[0].prompt));
}

#[tokio::test]
async fn probes_notice_a_failing_and_a_dead_engine() {
    let (server, fake) = TestServer::fake(&[]).await;
    fake.script([Step::Fail("the device fell off the bus".into())]);
    let (status, body) = server.get("/health_generate").await;
    assert_eq!(status, 500);
    assert!(body.as_str().unwrap().contains("fell off the bus"), "{body}");
    assert_eq!((fake.requests()[0].class, fake.requests()[0].max_tokens), (Class::Probe, 1));

    fake.die("out of memory");
    assert_eq!(server.get("/health").await, (503, json!("The engine has stopped: out of memory")));
    assert_eq!(server.post(CHAT, &chat(json!({}))).await.0, 500);
}

#[tokio::test]
async fn the_served_name_is_in_replies_and_a_request_may_name_any_model() {
    let (server, _) = TestServer::fake(&["--served_model_name", "mine"]).await;
    assert_eq!(server.get("/v1/models").await.1["data"][0]["id"], "mine");
    assert_eq!(server.ok(CHAT, &chat(json!({"model": "gpt-4o", "max_tokens": 1}))).await["model"], "mine");
}

#[tokio::test]
async fn the_model_is_retrieved_by_its_name_in_either_apis_shape() {
    let (server, _) = TestServer::fake(&["--served-model-name", "org/my model"]).await;
    let as_anthropic = async |path: &str| {
        server.send(server.request(reqwest::Method::GET, path).header("anthropic-version", "2023-06-01")).await
    };
    for path in ["/v1/models/org/my%20model", "/v1/models/org%2Fmy%20model"] {
        let (status, model) = server.get(path).await;
        assert_eq!((status, &model["id"], &model["object"]), (200, &json!("org/my model"), &json!("model")));
        assert_eq!(as_anthropic(path).await.1["display_name"], "org/my model");
    }
    for path in ["/v1/models/org", "/v1/models/%FF"] {
        let (status, reply) = server.get(path).await;
        assert_eq!((status, &reply["error"]["param"]), (404, &json!("model")));
        assert_eq!(as_anthropic(path).await.1["error"]["type"], "not_found_error");
    }
    assert_eq!(as_anthropic("/v1/models").await.1["last_id"], "org/my model");
}

/// Continue a text in capitals.
#[utoipa::path(post, path = "/shout", request_body = String, responses((status = 200, body = String)))]
async fn shout(State(state): State<Arc<AppState>>, text: String) -> Result<String, OpenAiError> {
    let job = Job::new(vec![Prompt::Text { text, add_special_tokens: true }]);
    let (choices, _) = state.pipeline.submit(job).await?.collect().await?;
    Ok(choices[0].text().to_uppercase())
}

#[tokio::test]
async fn another_crate_can_add_a_route() {
    let registry = Registry::builtin().with_route(|| OpenApiRouter::new().routes(routes!(shout)));
    let (server, fake) = TestServer::fake_with(settings(&[]).unwrap(), registry).await;
    fake.script([Step::Emit(server.encode("hello").await), Step::Eos]);
    assert_eq!(server.post("/shout", &json!("x")).await, (200, json!("HELLO")));
    assert!(server.get("/openapi.json").await.1["paths"]["/shout"].is_object());
}

#[tokio::test]
async fn tokenizer_info_has_the_special_tokens_and_the_template() {
    let (server, _) = TestServer::fake(&["--max-seq-len", "100"]).await;
    let config = crate::support::read_json(&hilt_testkit::tiny_model("llama3").join("tokenizer_config.json"));
    let info = server.get("/tokenizer_info").await.1;
    assert!(info["eos_token"].is_string() && info["chat_template"].is_string());
    assert_eq!([&info["eos_token"], &info["chat_template"]], [&config["eos_token"], &config["chat_template"]]);
    assert_eq!(info["model_max_length"], 100);
}
