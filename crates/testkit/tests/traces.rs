//! Spans, as a collector on loopback decodes them from the real process.

use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::http::HeaderMap;
use hilt_testkit::{eventually, tiny_model};
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{TraceService, TraceServiceServer};
use opentelemetry_proto::tonic::collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse};
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value as Any;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, Span, span::SpanKind};
use prost::Message;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::command_line::{Running, launch, serve};
use crate::disaggregation::{context_only, generation_only, worker_config};
use crate::several_models::path_of;
use crate::support::{CHAT, COMPLETIONS, EMBEDDINGS, chat, prompt};

const TRACE: u128 = 0x0af7651916cd43dd8448eb211c80319c;
const PARENT: u64 = 0xb7ad6b7169203331;

/// Takes both protocols, on one port.
#[derive(Clone, Default)]
struct Collector {
    exports: Arc<Mutex<Vec<ResourceSpans>>>,
    headers: Arc<Mutex<HeaderMap>>,
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: tonic::Request<ExportTraceServiceRequest>,
    ) -> Result<tonic::Response<ExportTraceServiceResponse>, tonic::Status> {
        let (metadata, _, export) = request.into_parts();
        self.keep(metadata.into_headers(), export);
        Ok(tonic::Response::new(ExportTraceServiceResponse::default()))
    }
}

impl Collector {
    async fn start() -> (Self, String) {
        let (collector, listener) = (Self::default(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let (url, own) = (format!("http://{}", listener.local_addr().unwrap()), collector.clone());
        let over_http = async move |headers, body: Bytes| own.keep(headers, Message::decode(body).unwrap());
        let router = tonic::service::Routes::new(TraceServiceServer::new(collector.clone())).into_axum_router();
        let routes = router.route("/v1/traces", axum::routing::post(over_http)).into();
        let incoming = tonic::transport::server::TcpIncoming::from(listener);
        let mut server = tonic::transport::Server::builder().accept_http1(true);
        tokio::spawn(server.add_routes(routes).serve_with_incoming(incoming));
        (collector, url)
    }

    fn keep(&self, headers: HeaderMap, export: ExportTraceServiceRequest) {
        *self.headers.lock().unwrap() = headers;
        self.exports.lock().unwrap().extend(export.resource_spans);
    }

    fn spans(&self) -> Vec<Span> {
        let scopes = self.exports.lock().unwrap().clone().into_iter().flat_map(|export| export.scope_spans);
        scopes
            .inspect(|scope| assert_eq!(scope.scope.as_ref().unwrap().name, "trt.llm"))
            .flat_map(|scope| scope.spans)
            .collect()
    }

    fn service(&self) -> Value {
        to_json(&self.exports.lock().unwrap()[0].resource.as_ref().unwrap().attributes)["service.name"].take()
    }
}

fn to_json(attributes: &[KeyValue]) -> Value {
    let value = |attribute: &KeyValue| match attribute.value.clone().unwrap().value.unwrap() {
        Any::StringValue(text) => json!(text),
        Any::IntValue(number) => json!(number),
        Any::DoubleValue(number) => json!(number),
        other => panic!("{other:?}"),
    };
    attributes.iter().map(|attribute| (attribute.key.clone(), value(attribute))).collect()
}

fn fake(args: &[&str], variables: &[(&str, &str)]) -> Running {
    launch(serve(&[&["--backend", "fake"], args].concat()).envs(variables.iter().copied())).unwrap()
}

async fn ask(server: &Running, path: &str, body: &Value, traceparent: &str) {
    let request = server.post(path, body).header("traceparent", traceparent).header("tracestate", "a=b");
    assert!(!request.send().await.unwrap().error_for_status().unwrap().text().await.unwrap().is_empty());
}

/// On another thread, since this one runs the collector that the last spans go to.
async fn terminate(mut server: Running) {
    assert!(tokio::task::spawn_blocking(move || server.terminate()).await.unwrap());
}

#[tokio::test]
async fn a_request_is_one_span_in_its_callers_trace_over_either_protocol() {
    for (protocol, content_type) in [("", "application/grpc"), ("http/protobuf", "application/x-protobuf")] {
        let (collector, url) = Collector::start().await;
        let server = fake(&["--otlp_traces_endpoint", &url], &[("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)]);
        let traceparent = format!("00-{TRACE:032x}-{PARENT:016x}-01");
        let body = chat(json!({"max_tokens": 3, "n": 2, "temperature": 0.7, "stream": true}));
        ask(&server, CHAT, &body, &traceparent).await;
        ask(&server, "/v2/models/tensorrt_llm/generate", &json!({"text_input": "a"}), "malformed").await;
        ask(&server, CHAT, &body, &traceparent.replace("-01", "-00")).await;
        let prompt: Value = server.post("/tokenize", &body).send().await.unwrap().json().await.unwrap();
        let probe =
            reqwest::Client::builder().no_proxy().build().unwrap().get(format!("{}/health_generate", server.url));
        assert_eq!(probe.send().await.unwrap().status(), 200);
        terminate(server).await;

        // Neither the probe nor the trace that is not sampled has one.
        let [child, root] = &collector.spans()[..] else { panic!("{:?}", collector.spans()) };
        assert_eq!((&*child.name, child.kind(), &*child.trace_state), ("llm_request", SpanKind::Server, "a=b"));
        assert!(child.trace_id == TRACE.to_be_bytes() && child.parent_span_id == PARENT.to_be_bytes());
        assert!(root.trace_id != child.trace_id && root.parent_span_id.is_empty());
        assert_eq!(collector.headers.lock().unwrap()["content-type"], content_type);
        assert_eq!(collector.service(), "hilt");

        let mut attributes = to_json(&child.attributes);
        let latencies = ["time_in_queue", "time_to_first_token", "e2e"].map(|name| {
            attributes.as_object_mut().unwrap().remove(&format!("gen_ai.latency.{name}")).unwrap().as_f64().unwrap()
        });
        let lasted = (child.end_time_unix_nano - child.start_time_unix_nano) as f64 / 1e9;
        assert!(latencies[0] > 0.0 && latencies.is_sorted() && latencies[2] < lasted, "{latencies:?} {lasted}");
        let expected = json!({
            "gen_ai.request.id": 1, "gen_ai.request.temperature": 0.7, "gen_ai.request.top_p": 1.0,
            "gen_ai.request.top_k": 0, "gen_ai.request.n": 2, "gen_ai.request.max_tokens": 3,
            "gen_ai.usage.prompt_tokens": prompt["count"], "gen_ai.usage.completion_tokens": 6, "gen_ai.response.model": "llama3",
            "gen_ai.latency.kv_cache_transfer_time": 0.0, "gen_ai.response.finish_reasons": r#"["length","length"]"#,
        });
        assert_eq!(attributes, expected);
    }
}

#[tokio::test]
async fn a_request_for_embeddings_is_a_span_that_names_its_model() {
    let (collector, url) = Collector::start().await;
    let models = ["llama3", "pooling/bert_mean"].map(path_of);
    let server =
        launch(&mut serve(&[&models[0], &models[1], "--backend", "cpu", "--otlp_traces_endpoint", &url])).unwrap();
    ask(&server, EMBEDDINGS, &json!({"input": [[7, 8], [9]]}), &format!("00-{TRACE:032x}-{PARENT:016x}-01")).await;
    terminate(server).await;

    let [span] = &collector.spans()[..] else { panic!("{:?}", collector.spans()) };
    assert!(span.trace_id == TRACE.to_be_bytes() && span.parent_span_id == PARENT.to_be_bytes());
    let attributes = to_json(&span.attributes);
    assert_eq!(attributes["gen_ai.response.model"], "bert_mean");
    assert_eq!(attributes["gen_ai.usage.prompt_tokens"], 3);
    assert!(attributes["gen_ai.latency.e2e"].as_f64() > attributes["gen_ai.latency.time_in_queue"].as_f64());
}

#[tokio::test]
async fn the_standard_variables_alone_set_it_up_or_turn_it_off() {
    let (collector, url) = Collector::start().await;
    let variables = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", url.strip_prefix("http://").unwrap()),
        ("OTEL_EXPORTER_OTLP_INSECURE", "true"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "tenant=7"),
        ("OTEL_SERVICE_NAME", "mine"),
        ("OTEL_RESOURCE_ATTRIBUTES", "service.name=other"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "GRPC"),
        ("OTEL_BSP_SCHEDULE_DELAY", "10"),
    ];
    for off in [("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "NONE"), ("OTEL_TRACES_SAMPLER", "always_off")]
    {
        let server = fake(&[], &[&variables[..], &[off]].concat());
        ask(&server, CHAT, &chat(json!({})), "").await;
        terminate(server).await;
        assert!(collector.spans().is_empty(), "{off:?}");
    }
    let server = fake(&[], &variables);
    ask(&server, CHAT, &chat(json!({})), "").await;
    eventually("the span arrives while the server runs", || collector.spans().len() == 1).await;
    assert_eq!(collector.service(), "mine");
    assert_eq!(collector.headers.lock().unwrap()["tenant"], "7");
}

#[tokio::test]
async fn a_collector_that_never_answers_holds_up_neither_requests_nor_the_exit() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    for protocol in ["grpc", "http/protobuf"] {
        // An export outlasts the test, and the queue behind it overflows.
        let variables = [
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
            ("OTEL_EXPORTER_OTLP_TIMEOUT", "9000000"),
            ("OTEL_BSP_MAX_QUEUE_SIZE", "2"),
            ("OTEL_BSP_SCHEDULE_DELAY", "1"),
        ];
        let server = fake(&["--otlp-traces-endpoint", &url], &variables);
        for _ in 0..8 {
            ask(&server, CHAT, &chat(json!({})), "").await;
        }
        let _held_open = silent.accept().await.unwrap();
        terminate(server).await;
    }
}

#[tokio::test]
async fn a_kv_transfer_is_in_the_generation_workers_span() {
    let ((collector, url), config) = (Collector::start().await, tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&config, worker_config()).unwrap();
    let mut command = serve(&["--backend", "cpu", "--otlp-traces-endpoint", &url, "--config"]);
    let worker = launch(command.arg(config.path()).arg(tiny_model("llama3"))).unwrap();
    let body = json!({"prompt": prompt(1, 100), "max_tokens": 2});
    let reply = worker.post(COMPLETIONS, &context_only(&body)).send().await.unwrap().json().await.unwrap();
    ask(&worker, COMPLETIONS, &generation_only(&body, &reply), "").await;
    terminate(worker).await;

    let [context, generation] = &collector.spans()[..] else { panic!("{:?}", collector.spans()) };
    let [start, end] = &generation.events[..] else { panic!("{generation:?}") };
    assert_eq!([&*start.name, &*end.name], ["kv_cache_transfer_start", "kv_cache_transfer_end"]);
    let seconds = to_json(&generation.attributes)["gen_ai.latency.kv_cache_transfer_time"].as_f64().unwrap();
    assert!(seconds > 0.0 && to_json(&end.attributes)["kv_cache_size"].as_u64() > Some(0) && context.events.is_empty());
}
