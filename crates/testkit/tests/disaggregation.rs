//! One worker prefills and another continues. These tests play the router; `e2e/test_router.py` has a real one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::future::join_all;
use hilt_serve::Registry;
use hilt_testkit::{TestServer, tiny_model};
use reqwest::Method;
use serde_json::{Value, json};

use crate::database::{Database, poll};
use crate::support::{
    CHAT, COMPLETIONS, Folder, MESSAGES, RESPONSES, joined, llama, llama_with_yaml, prompt, series, with, with_yaml,
};

const KEY: &str = "internal_request_auth_key: a key that is long enough";
const PARAMS: &str = "disaggregated_params";

fn config(transceiver: &str, rest: &str) -> String {
    format!("{KEY}\ncache_transceiver_config: {{backend: DEFAULT, {transceiver}}}\n{rest}")
}

async fn worker(transceiver: &str, rest: &str) -> TestServer {
    llama_with_yaml(&config(transceiver, rest), &["--server_role", "CONTEXT"]).await
}

fn completion(seed: u64, len: usize) -> Value {
    json!({"prompt": prompt(seed, len), "seed": seed, "max_tokens": 12, "ignore_eos": true, "logprobs": 1})
}

pub(crate) fn context_only(body: &Value) -> Value {
    with(body.clone(), json!({PARAMS: {"request_type": "context_only", "disagg_request_id": 77}}))
}

/// The request for the generation worker, made as trtllm-serve's orchestrator makes it.
pub(crate) fn generation_only(body: &Value, reply: &Value) -> Value {
    let params = reply.pointer("/choices/0").unwrap_or(reply)[PARAMS].clone();
    with(body.clone(), json!({PARAMS: with(params, json!({"request_type": "generation_only"}))}))
}

pub(crate) async fn prefill(context: &TestServer, path: &str, body: &Value) -> Value {
    generation_only(body, &context.ok(path, &context_only(body)).await)
}

fn cached(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

/// `cuda.rs` runs this too.
pub(crate) async fn assert_handoff_changes_nothing(context: &TestServer, generation: &TestServer, alone: &TestServer) {
    for (seed, len) in [(1, 1), (2, 32), (3, 33), (4, 64), (5, 150)] {
        // The second time, a single server has the same blocks cached.
        let body = completion(seed, len);
        alone.ok(COMPLETIONS, &body).await;
        let reply = generation.ok(COMPLETIONS, &prefill(context, COMPLETIONS, &body).await).await;
        assert_eq!(reply["choices"], alone.ok(COMPLETIONS, &body).await["choices"], "{len}");
        assert_eq!(cached(&reply) as usize, (len - 1) / 32 * 32);
    }
    assert_eq!(series(generation, "kv_transfer_recomputed_total", "").await, 0.0);
    assert_eq!(series(context, "kv_transfer_kept_bytes", "").await, 0.0);
}

pub(crate) fn worker_config() -> String {
    config("", "")
}

#[tokio::test]
async fn the_generation_worker_computes_one_block_and_gives_a_single_servers_reply() {
    let (context, generation, alone) = tokio::join!(worker("", ""), worker("", ""), llama(&[]));
    assert_handoff_changes_nothing(&context, &generation, &alone).await;
}

#[tokio::test]
async fn so_it_does_with_several_choices_no_prefix_cache_and_a_pool_that_runs_out() {
    let (context, alone) = tokio::join!(worker("", ""), llama(&[]));
    for reuse in [true, false] {
        let pool = format!("kv_cache_config: {{max_tokens: 288, enable_block_reuse: {reuse}}}\nmax_num_tokens: 20");
        let generation = worker("", &pool).await;
        let bodies: Vec<_> = (0..8)
            .map(|seed| with(completion(seed, 60 + 9 * seed as usize), json!({"n": 2, "max_tokens": 70})))
            .collect();
        let split = bodies
            .iter()
            .map(async |body| generation.ok(COMPLETIONS, &prefill(&context, COMPLETIONS, body).await).await);
        for (reply, body) in join_all(split).await.iter().zip(&bodies) {
            assert_eq!(reply["choices"], alone.ok(COMPLETIONS, body).await["choices"]);
            assert!(cached(reply) + 32 >= body["prompt"].as_array().unwrap().len() as u64);
        }
        assert!(generation.status().preemptions > 0 && generation.status().kv_blocks_used == 0);
    }
}

#[tokio::test]
async fn every_api_hands_off_in_both_spellings() {
    let (context, generation, alone) = tokio::join!(worker("", ""), worker("", ""), llama(&[]));
    let text = "Some words to fill a few blocks. ".repeat(9);
    let chat = json!({"messages": [{"role": "user", "content": text}], "max_tokens": 9});
    let apis = [
        (CHAT, chat.clone(), "/choices/0/message"),
        (COMPLETIONS, json!({"prompt": text, "max_tokens": 9}), "/choices/0/text"),
        (RESPONSES, json!({"input": text, "max_output_tokens": 9, "store": false}), "/output/0/content"),
        (MESSAGES, chat, "/content"),
    ];
    let mut received = 0.0;
    for ((path, body, text), is_vllm) in apis.iter().flat_map(|api| [(api, false), (api, true)]) {
        let body = with(body.clone(), json!({"seed": 3}));
        let second = match is_vllm {
            false => prefill(&context, path, &body).await,
            true => {
                let first = json!({"kv_transfer_params": {"do_remote_decode": true, "do_remote_prefill": false, "remote_host": null}});
                let mut reply = context.ok(path, &with(body.clone(), first)).await;
                with(body.clone(), json!({"kv_transfer_params": reply["kv_transfer_params"].take()}))
            }
        };
        let (reply, expected) = (generation.ok(path, &second).await, alone.ok(path, &body).await);
        assert_eq!(reply.pointer(text).unwrap(), expected.pointer(text).unwrap(), "{path}");
        let before = std::mem::replace(&mut received, series(&generation, "kv_transfer_bytes_total", "received").await);
        assert!(received > before, "{path}");
    }
}

#[tokio::test]
async fn the_context_reply_has_the_prompt_and_a_first_token_that_the_stream_starts_with() {
    let (context, generation) = tokio::join!(worker("", ""), worker("", ""));
    let body =
        json!({"prompt": prompt(1, 40), "max_tokens": 5, "detokenize": false, "temperature": 2, "ignore_eos": true});
    let reply = context.ok(COMPLETIONS, &context_only(&body)).await;
    let params = &reply["choices"][0][PARAMS];
    assert_eq!((&reply["prompt_token_ids"], &params["disagg_request_id"]), (&body["prompt"], &json!(77)));
    assert_eq!(
        (&reply["usage"]["completion_tokens"], &reply["choices"][0]["finish_reason"]),
        (&json!(1), &json!("length"))
    );
    let events = generation.stream(COMPLETIONS, &generation_only(&body, &reply)).await.collect().await;
    assert_eq!(events[0]["choices"][0]["token_ids"][0], params["first_gen_tokens"][0]);
    assert_eq!(joined(&events, 0, "/finish_reason"), "length");

    // This worker has no store, so a response that it tried to keep would fail.
    let first =
        context.ok(RESPONSES, &context_only(&json!({"input": "Hi", "background": true, "ignore_eos": true}))).await;
    assert_eq!((&first["store"], &first["status"]), (&json!(false), &json!("incomplete")));
}

/// A server that answers everything with these, and how many requests it has had.
async fn impostor(status: u16, location: String, body: Vec<u8>) -> (String, Arc<AtomicUsize>) {
    let (listener, calls) =
        (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<AtomicUsize>::default());
    let (address, counted) = (listener.local_addr().unwrap().to_string(), Arc::clone(&calls));
    let answer = async move || {
        counted.fetch_add(1, Ordering::Relaxed);
        (axum::http::StatusCode::from_u16(status).unwrap(), [("location", location)], body)
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    (address, calls)
}

#[tokio::test]
async fn nothing_unsigned_is_connected_to_or_given_kv() {
    let (address, calls) = impostor(200, String::new(), Vec::new()).await;
    let stranger = config(&format!("advertise_address: '{address}'"), "").replace("a key", "another key");
    let (stranger, context, generation) = tokio::join!(llama_with_yaml(&stranger, &[]), worker("", ""), worker("", ""));
    let body = completion(1, 100);
    let (host, port) = address.split_once(':').unwrap();
    for request in [
        prefill(&stranger, COMPLETIONS, &body).await,
        with(body.clone(), json!({PARAMS: {"request_type": "generation_only", "ctx_info_endpoint": address}})),
        with(
            body.clone(),
            json!({"kv_transfer_params": {"do_remote_prefill": true, "remote_host": host, "remote_port": port}}),
        ),
    ] {
        let (status, reply) = generation.post(COMPLETIONS, &request).await;
        assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains("is not signed"), "{reply}");
    }
    assert_eq!(calls.load(Ordering::Relaxed), 0);

    // A client sees the ticket, which is no proof.
    let second = prefill(&context, COMPLETIONS, &body).await;
    let claim = context.request(Method::POST, &format!("/_internal/kv/{}", second[PARAMS]["ctx_request_id"]));
    let with_ticket = claim
        .try_clone()
        .unwrap()
        .header("x-trtllm-disagg-auth", second[PARAMS]["encoded_opaque_state"].as_str().unwrap());
    assert_eq!([context.send(claim).await.0, context.send(with_ticket).await.0], [403; 2]);
    assert_eq!(cached(&generation.ok(COMPLETIONS, &second).await), 96);
}

#[tokio::test]
async fn another_model_precision_or_layout_is_refused() {
    let context = worker("", "").await;
    let second = prefill(&context, COMPLETIONS, &completion(1, 100)).await;
    let tuned = Folder::of("llama3");
    tuned.edit_weights(|tensors| {
        tensors
            .get_mut("model.layers.0.self_attn.k_proj.weight")
            .unwrap()
            .data
            .iter_mut()
            .step_by(2)
            .for_each(|byte| *byte ^= 1)
    });
    let (same, folder) = (tiny_model("llama3"), tuned.path());
    for (model, rest, cause) in [
        (folder, "", "model"),
        (&same, "quantization: int8", "precision"),
        (&same, "kv_cache_config: {dtype: f32}", "precision"),
        (&same, "kv_cache_config: {tokens_per_block: 64}", "block layout"),
    ] {
        let settings = with_yaml(&config("", rest), &[model.to_str().unwrap(), "--backend", "cpu"]).unwrap();
        let (status, reply) =
            TestServer::start(&settings, &Registry::builtin()).await.unwrap().post(COMPLETIONS, &second).await;
        assert!(
            status == 400 && reply["error"]["message"].as_str().unwrap().contains(&format!("worker's {cause} is")),
            "{reply}"
        );
    }
}

#[tokio::test]
async fn without_its_kv_a_prompt_is_computed_again_and_counted() {
    let (generation, alone) = tokio::join!(worker("", "kv_cache_config: {enable_block_reuse: false}"), llama(&[]));
    let body = completion(1, 100);
    let expected = alone.ok(COMPLETIONS, &body).await["choices"].take();
    let recomputes = async |request: &Value, reason: &str| {
        let before = series(&generation, "kv_transfer_recomputed_total", reason).await;
        let reply = generation.ok(COMPLETIONS, request).await;
        assert_eq!((&reply["choices"], cached(&reply)), (&expected, 0));
        assert_eq!(series(&generation, "kv_transfer_recomputed_total", reason).await, before + 1.0, "{reason}");
    };

    let mut context = worker("max_tokens_in_buffer: 100", "serve_graceful_shutdown_timeout_s: 0").await;
    let (pushed_out, second) =
        (prefill(&context, COMPLETIONS, &body).await, prefill(&context, COMPLETIONS, &body).await);
    recomputes(&pushed_out, "unavailable").await;
    assert_eq!(series(&context, "kv_transfer_unclaimed_total", "no_room").await, 1.0);
    recomputes(&with(second.clone(), json!({"cache_salt": "other"})), "other_prompt").await;
    assert_eq!(cached(&generation.ok(COMPLETIONS, &second).await), 96);
    recomputes(&second, "unavailable").await;
    let other = prefill(&context, COMPLETIONS, &completion(2, 100)).await;
    recomputes(&with(other, body.clone()), "other_prompt").await;

    let second = prefill(&context, COMPLETIONS, &body).await;
    context.terminate();
    context.exit().await.unwrap();
    recomputes(&second, "unavailable").await;

    let context = worker("kv_transfer_timeout_ms: 1", "").await;
    let second = prefill(&context, COMPLETIONS, &body).await;
    poll(async || json!(series(&context, "kv_transfer_unclaimed_total", "expired").await), |count| count == 1.0).await;
    assert_eq!(series(&context, "kv_transfer_kept_bytes", "").await, 0.0);
    recomputes(&second, "expired").await;

    // Something else has the context worker's address by now, and knows how much was to come.
    let len = series(&generation, "kv_transfer_bytes_total", "received").await as usize;
    let (elsewhere, redirected) = impostor(200, String::new(), Vec::new()).await;
    for (status, len) in [(200, len), (307, 0)] {
        let (address, _) = impostor(status, format!("http://{elsewhere}/"), vec![0; len]).await;
        let context = worker(&format!("advertise_address: '{address}'"), "").await;
        recomputes(&prefill(&context, COMPLETIONS, &body).await, "unavailable").await;
    }
    assert_eq!(redirected.load(Ordering::Relaxed), 0);

    generation.ok(COMPLETIONS, &with(second, json!({"echo": true}))).await;
    assert_eq!(series(&generation, "kv_transfer_recomputed_total", "scored").await, 1.0);
}

#[tokio::test]
async fn a_background_response_is_resumed_by_a_replica_that_takes_no_tickets() {
    let database = Database::sqlite();
    let rest = format!("store: '{}'\nstore_config: {{lease_s: 1}}\nserve_graceful_shutdown_timeout_s: 0", database.url);
    let mut first = worker("", &rest).await;
    let second = prefill(&first, RESPONSES, &json!({"input": "Hi", "background": true, "ignore_eos": true})).await;
    let path = format!("{RESPONSES}/{}", first.ok(RESPONSES, &second).await["id"].as_str().unwrap());
    first.terminate();
    first.exit().await.unwrap();
    let (other, _) = database.serve("lease_s: 1", &["--max-seq-len", "64"]).await;
    assert_eq!(
        poll(async || other.get(&path).await.1["status"].take(), |status| status != "in_progress").await,
        "incomplete"
    );
}

#[tokio::test]
async fn a_draining_context_worker_waits_until_its_kv_is_claimed() {
    let (mut context, generation) = tokio::join!(worker("", ""), worker("", ""));
    let second = prefill(&context, COMPLETIONS, &completion(1, 100)).await;
    context.terminate();
    poll(async || json!(context.post(COMPLETIONS, &completion(2, 3)).await.0), |status| status == 503).await;
    assert_eq!(cached(&generation.ok(COMPLETIONS, &second).await), 96);
    context.exit().await.unwrap();
}

#[tokio::test]
async fn what_cannot_be_handed_off_is_refused_unless_a_vllm_router_can_do_without() {
    let (context, plain) = tokio::join!(worker("", ""), llama(&[]));
    let (one, two) = (completion(1, 40), json!({"prompt": ["a", "b"], "max_tokens": 1}));
    for (server, body, cause) in [
        (&plain, context_only(&one), "no cache_transceiver_config"),
        (&context, context_only(&two), "only one prompt"),
        (&context, with(context_only(&one), json!({"stream": true})), "cannot be streamed"),
        (&context, with(one.clone(), json!({PARAMS: {"request_type": "both"}})), "request_type"),
        (
            &context,
            with(one.clone(), json!({PARAMS: {"encoded_opaque_state": "AA=="}})),
            "request_type: this field is required",
        ),
    ] {
        let (status, reply) = server.post(COMPLETIONS, &body).await;
        assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains(cause), "{reply}");
    }
    for (server, body) in [(&plain, one), (&context, two)] {
        let reply =
            server.ok(COMPLETIONS, &with(body, json!({"kv_transfer_params": {"do_remote_decode": true}}))).await;
        assert!(reply["kv_transfer_params"].is_null());
    }
    for (yaml, cause) in [
        ("cache_transceiver_config: {backend: NIXL}".into(), "needs internal_request_auth_key"),
        ("cache_transceiver_config: {}\ninternal_request_auth_key: short".into(), "at least 16 bytes"),
        (config("advertise_address: host", ""), "HOST:PORT"),
    ] {
        assert!(with_yaml(&yaml, &[]).unwrap_err().contains(cause), "{yaml}");
    }
    assert!(!format!("{:?}", with_yaml(&config("", ""), &[]).unwrap()).contains("long enough"));
}

#[tokio::test]
async fn a_transfer_is_in_the_headers_the_record_and_the_csv_files() {
    let (folder, model) = (tempfile::tempdir().unwrap(), tiny_model("llama3"));
    let start = async |name: &str| {
        let own = folder.path().join(name);
        let yaml = config("", &format!("return_perf_metrics: true\nperf_metrics_output_dir: {}", own.display()));
        let mut settings = with_yaml(&yaml, &[model.to_str().unwrap(), "--backend", "cpu"]).unwrap();
        settings.environment.kv_cache_time_output_path = Some(own);
        TestServer::start(&settings, &Registry::builtin()).await.unwrap()
    };
    let (mut context, mut generation) = tokio::join!(start("context"), start("generation"));
    let second = prefill(&context, COMPLETIONS, &completion(1, 100)).await;
    let request = generation.request(Method::POST, COMPLETIONS).json(&second).header("x-trtllm-return-metrics", "1");
    assert!(
        request.send().await.unwrap().headers()["server-timing"].to_str().unwrap().contains("server_kv_transfer;dur=")
    );
    let bytes = series(&generation, "kv_transfer_bytes_total", "received").await;
    assert!(bytes > 0.0 && bytes == series(&context, "kv_transfer_bytes_total", "sent").await);
    for worker in [&mut context, &mut generation] {
        worker.terminate();
        worker.exit().await.unwrap();
    }

    let read = |name: &str, ending: &str| {
        let mut files = std::fs::read_dir(folder.path().join(name)).unwrap().map(|file| file.unwrap().path());
        std::fs::read_to_string(files.find(|file| file.to_str().unwrap().ends_with(ending)).unwrap()).unwrap()
    };
    let (id, record) =
        (&second[PARAMS]["ctx_request_id"], serde_json::from_str::<Value>(&read("generation", ".jsonl")).unwrap());
    let timings = &record["perf_metrics"]["timing_metrics"];
    assert_eq!(
        (&record["ctx_request_id"], &record["disagg_request_id"], timings["kv_cache_size"].as_f64()),
        (id, &json!(77), Some(bytes))
    );
    assert!(
        ["server_arrival_time", "kv_cache_transfer_start", "kv_cache_transfer_end", "first_token_time"]
            .map(|key| timings[key].as_f64().unwrap())
            .is_sorted()
    );
    for (name, file) in
        [("context", "_0_send.csv"), ("generation", "_0_recv.csv"), ("generation", "_0_gen_transfer_summary.csv")]
    {
        let text = read(name, file);
        let [header, row] = &text.lines().map(|line| line.split(',').collect()).collect::<Vec<Vec<_>>>()[..] else {
            panic!("{text}")
        };
        assert_eq!((header[0], row[0], row.len()), ("RequestID", &*id.to_string(), header.len()));
    }
    assert!(read("generation", "summary.csv").ends_with(&format!(",{bytes}\n")));
}
