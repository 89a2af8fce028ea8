//! Prometheus's series, the steps as JSON, the timing headers and the file of records.

use std::path::Path;

use hilt_testkit::{EventStream, Step, TestServer, eventually};
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, chat, fake_with_yaml, llama_with_yaml, prompt, series, snapshot, with_yaml};

/// The lines of the one file in the folder, once it has this many.
pub(crate) async fn records(folder: &Path, count: usize) -> Vec<Value> {
    let file = std::fs::read_dir(folder).unwrap().next().unwrap().unwrap().path();
    let name = file.file_name().unwrap().to_str().unwrap();
    assert!(name.starts_with("perf_metrics-server-") && name.ends_with("Z.jsonl"), "{name}");
    let text = || std::fs::read_to_string(&file).unwrap();
    eventually("the records are written", || text().matches('\n').count() == count).await;
    text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn hundred_tokens(max_tokens: usize) -> Value {
    json!({"prompt": prompt(1, 100), "max_tokens": max_tokens, "ignore_eos": true})
}

#[tokio::test]
async fn the_names_and_types_of_the_series() {
    let (server, _) = TestServer::fake(&["--served-model-name", "a \"b\"\\"]).await;
    let text = server.get("/metrics").await.1.as_str().unwrap().to_owned();
    snapshot!("types", text.lines().filter_map(|line| line.strip_prefix("# TYPE ")).collect::<Vec<_>>().join("\n"));
    let mut samples = text.lines().filter(|line| !line.starts_with('#'));
    assert!(samples.all(|line| line.contains(r#"{model_name="a \"b\"\\",engine_type="hilt""#)), "{text}");
}

#[tokio::test]
async fn requests_tokens_and_blocks_are_counted() {
    let server = llama_with_yaml("prometheus_metrics_config: {e2e_request_latency_buckets: [1000]}", &[]).await;
    server.ok(COMPLETIONS, &hundred_tokens(5)).await;
    server.stream(COMPLETIONS, &hundred_tokens(1)).await.collect().await;
    for (name, label, expected) in [
        ("request_success_total", r#"finished_reason="length""#, 2),
        ("num_requests_completed_total", "", 2),
        ("prompt_tokens_total", "", 200),
        ("prompt_cached_tokens_total", "", 96),
        ("generation_tokens_total", "", 6),
        ("kv_cache_reused_blocks_total", "", 3),
        ("kv_cache_missed_blocks_total", "", 5),
        ("e2e_request_latency_seconds_bucket", r#"le="1000"#, 2),
        ("time_to_first_token_seconds_count", "", 2),
        ("time_per_output_token_seconds_count", "", 1),
        ("kv_cache_used_blocks", "", 0),
        ("num_scheduled_requests", "", 0),
        ("kv_cache_tokens_per_block", "", 32),
    ] {
        assert_eq!(series(&server, name, label).await, f64::from(expected), "{name}");
    }
    let sum = async |name: &str| series(&server, &format!("{name}_seconds_sum"), "").await;
    let parts = [sum("request_queue_time").await, sum("request_prefill_time").await, sum("request_decode_time").await];
    assert!(parts.iter().all(|&part| part > 0.0), "{parts:?}");
    assert!((parts.iter().sum::<f64>() - sum("e2e_request_latency").await).abs() < 1e-6);
}

#[tokio::test]
async fn aborts_and_errors_are_counted_once() {
    let (server, fake) = TestServer::fake(&[]).await;
    fake.script([Step::Hang]);
    let stream = server.stream(CHAT, &chat(json!({"n": 2}))).await;
    assert_eq!(series(&server, "num_requests_running", "").await, 2.0);
    drop(stream);
    eventually("it is aborted", || server.status().running == 0).await;

    fake.script([Step::Fail("planted".into())]);
    server.post(CHAT, &chat(json!({}))).await;
    server.stream(CHAT, &chat(json!({"n": 2}))).await.collect().await;
    for bad in [json!({"priority": 2}), json!({"messages": 1}), json!({"stop_token_ids": [99999]})] {
        server.post(CHAT, &chat(bad)).await;
    }
    for (name, label, expected) in [
        ("num_requests_running", "", 0),
        ("request_success_total", r#"finished_reason="cancelled""#, 2),
        ("request_success_total", "", 2),
        ("request_error_total", r#"http_code="500""#, 2),
        ("request_error_total", r#"http_code="422""#, 1),
        ("request_error_total", r#"http_code="400""#, 2),
    ] {
        assert_eq!(series(&server, name, label).await, f64::from(expected), "{name} {label}");
    }
}

#[tokio::test]
async fn a_cancelled_request_counts_as_far_as_it_got() {
    let (server, fake) = TestServer::fake(&[]).await;
    for (script, starts, first_tokens) in
        [(vec![Step::Hang], 1.0, 0.0), (vec![Step::Emit(vec![40]), Step::Hang], 2.0, 1.0)]
    {
        fake.script(script);
        let job = hilt_serve::pipeline::Job::new(vec![hilt_serve::pipeline::Prompt::Tokens(vec![1, 2, 3])]);
        let mut reply = server.state().pipeline.submit(job).await.unwrap();
        let _ = tokio::time::timeout(std::time::Duration::from_secs(1), reply.next()).await;
        drop(reply);
        assert_eq!(series(&server, "prompt_tokens_total", "").await, 3.0 * starts);
        assert_eq!(series(&server, "request_queue_time_seconds_count", "").await, starts);
        assert_eq!(series(&server, "time_to_first_token_seconds_count", "").await, first_tokens);
        assert_eq!(series(&server, "e2e_request_latency_seconds_count", "").await, 0.0);
    }
}

#[tokio::test]
async fn metrics_gives_each_step_once_unless_text_is_asked_for() {
    let server = llama_with_yaml("enable_iter_perf_stats: true\niter_stats_max_iterations: 3", &[]).await;
    server.ok(COMPLETIONS, &json!({"prompt": prompt(1, 40), "max_tokens": 3, "ignore_eos": true})).await;
    for (accept, content_type) in [
        ("text/plain;version=0.0.4", "text/plain"),
        ("application/openmetrics-text;version=1.0.0;q=0.5,*/*;q=0.1", "application/openmetrics-text"),
    ] {
        let response = server.request(Method::GET, "/metrics").header("accept", accept).send().await.unwrap();
        assert!(response.headers()["content-type"].to_str().unwrap().starts_with(content_type));
    }
    let steps = server.get("/metrics").await.1;
    let column = |pointer| Vec::from_iter(steps.as_array().unwrap().iter().map(|step| step.pointer(pointer).unwrap()));
    assert_eq!(column("/iter"), [1, 2, 3]);
    assert_eq!(column("/inflightBatchingStats/numCtxTokens"), [40, 0, 0]);
    assert_eq!(column("/inflightBatchingStats/numGenRequests"), [0, 1, 1]);
    assert_eq!(column("/kvCacheStats/usedNumBlocks"), [2, 2, 2]);
    assert_eq!(server.get("/metrics").await.1, json!([]));

    server.ok(COMPLETIONS, &hundred_tokens(9)).await;
    assert_eq!(server.get("/metrics").await.1.as_array().unwrap().len(), 3);
}

#[tokio::test]
async fn timings_come_in_headers_or_after_the_stream_but_only_if_asked_for() {
    let server = llama_with_yaml("return_perf_metrics: true", &[]).await;
    let send = async |stream: bool, asks: &str| {
        let body = json!({"prompt": [1, 2, 3], "max_tokens": 3, "ignore_eos": true, "stream": stream});
        let request = server.request(Method::POST, COMPLETIONS).json(&body);
        request.header("X-TRTLLM-return-metrics", asks).send().await.unwrap()
    };
    let items = |list: &str| -> (Vec<String>, Vec<f64>) {
        let item =
            |item: &str| item.split_once('=').map(|(name, value)| (name.to_owned(), value.parse::<f64>().unwrap()));
        list.split(", ").map(|text| item(text).unwrap()).unzip()
    };
    let response = send(false, "1").await;
    let header = |name: &str| items(response.headers()[name].to_str().unwrap());
    let ((names, durations), (ends, times)) = (header("server-timing"), header("x-trtllm-start-end-time"));
    assert_eq!(names, ["server_queue;dur", "server_ttft;dur", "server_e2e;dur"]);
    assert_eq!(ends, ["server-start;ts", "server-end;ts"]);
    assert!(durations.is_sorted_by(|a, b| a < b) && (1e3 * (times[1] - times[0]) - durations[2]).abs() < 1e-3);
    assert_eq!(header("x-trtllm-ctx-chunk-metrics").0, ["server-ctx-chunk-0-forward;dur"]);
    assert_eq!(header("x-trtllm-step-metrics").0, ["server-step-2-forward;dur", "server-step-3-forward;dur"]);

    let response = send(true, "1").await;
    assert!(!response.headers().contains_key("server-timing"));
    let text = response.text().await.unwrap();
    let (_, event) = text.split_once("data: [DONE]\n\nevent: trtllm.perf_metrics\ndata: ").unwrap();
    assert_eq!(items(serde_json::from_str::<Value>(event).unwrap()["Server-Timing"].as_str().unwrap()).0, names);

    assert!(!send(false, "0").await.headers().contains_key("server-timing"));
    assert_eq!(EventStream::from(send(true, "0").await).collect().await.pop().unwrap(), "[DONE]");
}

#[tokio::test]
async fn each_completed_request_has_a_record() {
    let folder = tempfile::tempdir().unwrap();
    let inner = folder.path().join("made here");
    let yaml = format!("perf_metrics_output_dir: {}\nkv_cache_config: {{max_tokens: 160}}", inner.display());
    let server = llama_with_yaml(&yaml, &[]).await;
    server.ok(COMPLETIONS, &hundred_tokens(40)).await;
    server.post(COMPLETIONS, &json!({"prompt": []})).await;
    server.ok(COMPLETIONS, &hundred_tokens(2)).await;
    server.ok(COMPLETIONS, &json!({"prompt": prompt(2, 100), "max_tokens": 2, "ignore_eos": true})).await;

    let records = records(&inner, 3).await;
    let blocks = |record: &Value| {
        let kv = &record["perf_metrics"]["kv_cache_metrics"];
        ["total_allocated", "new_allocated", "reused", "missed"].map(|name| kv[format!("num_{name}_blocks")].clone())
    };
    // The last one has to evict three of the four full blocks that the first left.
    assert_eq!(records.iter().map(blocks).collect::<Vec<_>>(), [[5, 5, 0, 4], [1, 1, 3, 1], [4, 1, 0, 4]]);
    let perf = &records[0]["perf_metrics"];
    let order = ["server_arrival", "arrival", "first_scheduled", "first_token", "last_token"];
    let times = order.map(|name| perf["timing_metrics"][format!("{name}_time")].as_f64().unwrap());
    assert!(times.is_sorted_by(|a, b| a < b), "{perf}");
    assert_eq!(records[0]["time_breakdown_metrics"]["step_metrics"].as_array().unwrap().len(), 39);
    assert!(perf["first_iter"] == 1 && perf["speculative_decoding"].is_null(), "{perf}");
}

#[tokio::test]
async fn times_are_the_executors_however_late_a_reply_is_read() {
    use hilt_serve::pipeline::{Job, Prompt};
    let (server, _) = fake_with_yaml("").await;
    let mut job = Job::new(vec![Prompt::Tokens(vec![1])]);
    job.max_tokens = Some(3);
    let mut reply = server.state().pipeline.submit(job).await.unwrap();
    eventually("it has ended", || server.status().running == 0).await;
    let ended = std::time::Instant::now();
    while reply.next().await.is_some() {}
    assert!(reply.perf_metrics().unwrap().timeline.last_token.unwrap() < ended);
}

#[tokio::test]
async fn a_folder_for_records_that_cannot_be_made_stops_the_start() {
    let model = hilt_testkit::tiny_model("llama3");
    let yaml = format!("perf_metrics_output_dir: {}", model.join("config.json/perf").display());
    let settings = with_yaml(&yaml, &[model.to_str().unwrap(), "--backend", "cpu"]).unwrap();
    let error = TestServer::start(&settings, &hilt_serve::Registry::builtin()).await.err().unwrap();
    assert!(format!("{error:#}").contains("perf_metrics_output_dir: could not create"), "{error:#}");
}
