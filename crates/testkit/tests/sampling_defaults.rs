//! The model's own sampling defaults, from `generation_config.json`.

use std::sync::Arc;

use axum::extract::State;
use hilt_executor::Sampling;
use hilt_serve::http::openai::{self, OpenAiError};
use hilt_serve::pipeline::Prompt;
use hilt_serve::{AppState, Registry};
use hilt_testkit::{FakeGenerator, TestServer, settings};
use serde_json::{Value, json};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::batches;
use crate::database::Database;
use crate::support::{BATCHES, CHAT, COMPLETIONS, Folder, MESSAGES, RESPONSES, chat, completion, with};

const TRITON: &str = "/v2/models/tensorrt_llm/generate";

fn model(keys: Value) -> Folder {
    let folder = Folder::of("llama3");
    folder.set("generation_config.json", keys);
    folder
}

fn tuned() -> Folder {
    model(json!({
        "do_sample": true, "temperature": 0.6, "top_p": "0.95", "top_k": 20.0, "min_p": 0.25,
        "repetition_penalty": 1.5, "max_new_tokens": 1, "frequency_penalty": null,
    }))
}

/// The temperature, `top_p`, `top_k`, `min_p` and repetition penalty of the latest request.
fn used(fake: &FakeGenerator) -> (f32, f32, usize, f32, f32) {
    let Sampling { temperature, top_p, top_k, min_p, repetition_penalty, .. } = fake.requests().pop().unwrap().sampling;
    (temperature, top_p, top_k, min_p, repetition_penalty)
}

fn requests(extra: &Value) -> [(&'static str, Value); 5] {
    let bodies = [
        (CHAT, chat(json!({}))),
        (COMPLETIONS, completion(json!({}))),
        (RESPONSES, json!({"input": "Hi", "store": false})),
        (MESSAGES, chat(json!({}))),
        (TRITON, json!({"text_input": "Hi"})),
    ];
    bodies.map(|(path, body)| (path, with(with(body, json!({"max_tokens": 2})), extra.clone())))
}

#[tokio::test]
async fn they_apply_on_every_api_where_the_request_is_silent() {
    let folder = tuned();
    let database = Database::sqlite();
    let (server, fake) = database.serve("", &[folder.arg()]).await;
    let neutral = json!({"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1});
    for (extra, expected) in [
        (json!({}), (0.6, 0.95, 20, 0.25, 1.5)),
        (json!({"temperature": 0, "top_p": null}), (0.0, 0.95, 20, 0.25, 1.5)),
        (neutral, (1.0, 1.0, 0, 0.0, 1.0)),
    ] {
        for (path, body) in requests(&extra) {
            server.ok(path, &body).await;
            assert_eq!(used(&fake), expected, "{path} {extra}");
        }
    }

    let batch = json!({"requests": [{"custom_id": "item-0", "params": chat(json!({"max_tokens": 2}))}]});
    batches::results(&server, &server.ok(BATCHES, &batch).await).await;
    assert_eq!(used(&fake), (0.6, 0.95, 20, 0.25, 1.5));
    let response = server.ok(RESPONSES, &json!({"input": "Hi", "max_output_tokens": 2})).await;
    assert_eq!([&response["temperature"], &response["top_p"]], [0.6, 0.95]);
}

#[tokio::test]
async fn the_flag_turns_them_off() {
    let folder = tuned();
    for name in ["trtllm", "vllm"] {
        let (server, fake) = TestServer::fake(&[folder.arg(), "--generation-config", name]).await;
        for (path, body) in requests(&json!({})) {
            server.ok(path, &body).await;
            assert_eq!(used(&fake), (if path == TRITON { 0.0 } else { 1.0 }, 1.0, 0, 0.0, 1.0), "{path}");
        }
    }
}

#[tokio::test]
async fn a_model_that_does_not_sample_is_greedy_until_a_request_asks_to() {
    let folder = model(json!({"do_sample": false, "temperature": 0.5}));
    let (server, fake) = TestServer::fake(&[folder.arg()]).await;
    for (extra, temperature) in [
        (json!({}), 0.0),
        (json!({"repetition_penalty": 1.5}), 0.0),
        (json!({"top_k": 5}), 0.5),
        (json!({"temperature": 1}), 1.0),
    ] {
        for (path, body) in requests(&extra) {
            server.ok(path, &body).await;
            assert_eq!(used(&fake).0, temperature, "{path} {extra}");
        }
    }
}

#[tokio::test]
async fn a_value_out_of_range_stops_the_start_and_names_the_way_out() {
    let folder = model(json!({"top_p": 1.5}));
    let error = format!("{:#}", TestServer::cpu(folder.path(), &[]).await.err().unwrap());
    assert!(
        error.contains("generation_config.json: top_p: ") && error.contains("--generation-config trtllm"),
        "{error}"
    );
    TestServer::cpu(folder.path(), &["--generation-config", "trtllm"]).await.unwrap();
}

/// Continue a text with a `top_k` of the route's own.
#[utoipa::path(post, path = "/mine", request_body = String, responses((status = 200)))]
async fn mine(State(state): State<Arc<AppState>>, text: String) -> Result<(), OpenAiError> {
    let mut job = openai::job(vec![Prompt::Text { text, add_special_tokens: true }], &Default::default());
    job.max_tokens = Some(1);
    job.sampling.top_k = 3;
    state.pipeline.submit(job).await?.collect().await?;
    Ok(())
}

#[tokio::test]
async fn a_plugins_job_gets_them_except_where_the_plugin_has_chosen() {
    let folder = tuned();
    let registry = Registry::builtin().with_route(|| OpenApiRouter::new().routes(routes!(mine)));
    let (server, fake) = TestServer::fake_with(settings(&[folder.arg()]).unwrap(), registry).await;
    server.ok("/mine", &json!("Hi")).await;
    assert_eq!(used(&fake), (0.6, 0.95, 3, 0.25, 1.5));
}
