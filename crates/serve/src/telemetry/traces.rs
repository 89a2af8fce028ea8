//! OpenTelemetry: one span for each job, made once it has ended.

use std::time::Duration;

use anyhow::Context as _;
use axum::http::HeaderMap;
use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry::trace::{Span, SpanContext, SpanKind, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, Key, KeyValue};
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};

use super::KvTransfer;
use super::clock::wall_clock;
use super::report::{Outcome, Report};
use crate::config::{OtelEnvironment, Otlp};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// Exports spans through a bounded queue on an SDK thread, so a dead collector drops spans rather than slowing
/// requests.
pub(super) struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
    pub(super) ignores_parents: bool,
}

impl Traces {
    pub(super) fn new(collector: &Otlp, otel: &OtelEnvironment) -> anyhow::Result<Self> {
        let exporter = match collector {
            Otlp::Http(url) => {
                SpanExporter::builder().with_http().with_protocol(Protocol::HttpBinary).with_endpoint(url).build()
            }
            Otlp::Grpc(url) => {
                let grpc = SpanExporter::builder().with_tonic().with_protocol(Protocol::Grpc).with_endpoint(url);
                // By default the exporter trusts no certificates, so load the system's roots.
                let tls = ClientTlsConfig::new().with_native_roots();
                if url.starts_with("https:") { grpc.with_tls_config(tls) } else { grpc }.build()
            }
        };
        let exporter = exporter.context("could not set up the export of traces")?;
        // The SDK would let `OTEL_RESOURCE_ATTRIBUTES` beat `OTEL_SERVICE_NAME`.
        let listed = Resource::builder().build().get(&Key::new("service.name")).map(|name| name.to_string());
        let name = otel.service_name.clone().or(listed.filter(|name| !name.starts_with("unknown_service")));
        let resource = Resource::builder().with_service_name(name.unwrap_or_else(|| "hilt".into())).build();
        let provider = SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build();
        // trtllm-serve's name, which dashboards select by.
        Ok(Self { tracer: provider.tracer("trt.llm"), provider, ignores_parents: otel.ignores_parents })
    }

    pub(super) fn send(&self, report: &Report, model_name: &str, parent: &SpanContext) {
        let count = |key: &'static str, count: usize| KeyValue::new(key, i64::try_from(count).unwrap_or(i64::MAX));
        // Convert through the decimal string, so that 0.7 does not become 0.699999988.
        let decimal = |key: &'static str, value: f32| KeyValue::new(key, value.to_string().parse().unwrap_or(f64::NAN));
        let [queue, first_token, last_token] =
            report.perf.latencies().map(|time| time.map_or(-1.0, |t| t.as_secs_f64()));
        let transfer = report.perf.kv_transfer.as_ref();
        let mut attributes = vec![
            count("gen_ai.request.id", report.id as usize),
            KeyValue::new("gen_ai.response.model", model_name.to_owned()),
            decimal("gen_ai.request.temperature", report.sampling.temperature),
            decimal("gen_ai.request.top_p", report.sampling.top_p),
            count("gen_ai.request.top_k", report.sampling.top_k),
            count("gen_ai.request.n", report.choices_per_prompt),
            count("gen_ai.usage.prompt_tokens", report.usage.prompt_tokens),
            count("gen_ai.usage.completion_tokens", report.usage.completion_tokens),
            KeyValue::new("gen_ai.latency.time_in_queue", queue),
            KeyValue::new("gen_ai.latency.time_to_first_token", first_token),
            KeyValue::new("gen_ai.latency.e2e", last_token),
            KeyValue::new(
                "gen_ai.latency.kv_cache_transfer_time",
                transfer.map_or(0.0, |kv| kv.duration().as_secs_f64()),
            ),
            KeyValue::new("gen_ai.response.finish_reasons", serde_json::json!(report.finish_reasons).to_string()),
        ];
        attributes.extend(report.max_tokens.map(|max_tokens| count("gen_ai.request.max_tokens", max_tokens)));

        let builder = self.tracer.span_builder("llm_request").with_kind(SpanKind::Server);
        let builder = builder.with_start_time(wall_clock(report.server_arrival)).with_attributes(attributes);
        let context =
            if parent.is_valid() { Context::new().with_remote_span_context(parent.clone()) } else { Context::new() };
        let mut span = builder.start_with_context(&self.tracer, &context);
        if let Some(KvTransfer { span: time, bytes }) = transfer {
            span.add_event_with_timestamp("kv_cache_transfer_start", wall_clock(time.start), Vec::new());
            span.add_event_with_timestamp(
                "kv_cache_transfer_end",
                wall_clock(time.end),
                vec![count("kv_cache_size", *bytes)],
            );
        }
        if let Outcome::Failed(error) = &report.outcome {
            span.set_status(Status::error(error.message.clone()));
        }
        span.end();
    }

    pub(super) fn flush(&self) {
        if let Err(error) = self.provider.shutdown_with_timeout(FLUSH_TIMEOUT) {
            tracing::warn!("the last spans were not exported: {error}");
        }
    }
}

/// The parent span from the `traceparent` and `tracestate` headers. The result is invalid if they are absent or
/// malformed.
pub(super) fn parent(headers: &HeaderMap) -> SpanContext {
    TraceContextPropagator::new().extract_with_context(&Context::new(), &Headers(headers)).span().span_context().clone()
}

struct Headers<'a>(&'a HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(|name| name.as_str()).collect()
    }
}
