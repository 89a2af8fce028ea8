//! The settings of metrics and traces.

use std::path::PathBuf;

use anyhow::ensure;
use axum::http::Uri;
use serde::Deserialize;

use super::SettingError;
use super::env::OtelEnvironment;

/// What is measured, and where it goes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TelemetrySettings {
    /// Whether a request can ask for its timings in headers or an event.
    pub return_perf_metrics: bool,
    /// The folder of the file that gets a line for each request.
    pub perf_metrics_output_dir: Option<PathBuf>,
    /// Whether `/metrics` gives the engine's steps as JSON.
    pub enable_iter_perf_stats: bool,
    /// Whether each choice reports speculative decoding statistics.
    pub per_request_spec_decode_stats: bool,
    /// Where spans go.
    pub otlp: Option<Otlp>,
    pub(crate) buckets: Buckets,
}

/// The OTLP collector that spans are exported to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Otlp {
    /// The collector's gRPC address, including the scheme.
    Grpc(String),
    /// The full URL that accepts protobuf over HTTP.
    Http(String),
}

impl Otlp {
    /// `configured` is the value of the flag or config key, which overrides the environment variables.
    pub(super) fn resolve(configured: Option<String>, otel: &OtelEnvironment) -> Result<Option<Self>, SettingError> {
        let specific = configured.filter(|endpoint| !endpoint.is_empty()).or(otel.traces_endpoint.clone());
        let Some(given) = specific.as_ref().or(otel.endpoint.as_ref()).filter(|_| !otel.is_disabled) else {
            return Ok(None);
        };
        // `grpc://` is not an OTLP scheme, but Python's exporter accepts it, so launch scripts use it.
        let endpoint = match given.strip_prefix("grpc://").unwrap_or(given) {
            address if address.contains("://") => address.to_owned(),
            address => format!("{}://{address}", if otel.is_insecure { "http" } else { "https" }),
        };
        let uri = endpoint.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let Some(uri) = uri else {
            return Err(SettingError::new(
                "otlp_traces_endpoint",
                format!("the OTLP endpoint `{given}` is not an http or https URL"),
            ));
        };
        Ok(Some(match otel.protocol.as_deref() {
            None | Some("grpc") => Self::Grpc(endpoint),
            Some("http/protobuf") if specific.is_some() && uri.path() != "/" => Self::Http(endpoint),
            Some("http/protobuf") => Self::Http(format!("{}/v1/traces", endpoint.trim_end_matches('/'))),
            Some(other) => {
                let cause = format!("the OTLP protocol `{other}` is not supported; use grpc or http/protobuf");
                return Err(SettingError::new("OTEL_EXPORTER_OTLP_PROTOCOL", cause));
            }
        }))
    }
}

/// `prometheus_metrics_config`: the upper bounds of histograms' buckets, in place of the usual ones.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Buckets {
    pub(crate) e2e_request_latency_buckets: Option<BucketBounds>,
    pub(crate) time_to_first_token_buckets: Option<BucketBounds>,
    pub(crate) time_per_output_token_buckets: Option<BucketBounds>,
    pub(crate) request_queue_time_buckets: Option<BucketBounds>,
    pub(crate) request_prefill_time_buckets: Option<BucketBounds>,
    pub(crate) request_decode_time_buckets: Option<BucketBounds>,
    pub(crate) request_inference_time_buckets: Option<BucketBounds>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Vec<f64>")]
pub(crate) struct BucketBounds(pub(crate) Vec<f64>);

impl TryFrom<Vec<f64>> for BucketBounds {
    type Error = anyhow::Error;

    fn try_from(bounds: Vec<f64>) -> anyhow::Result<Self> {
        ensure!(
            bounds.first().is_some_and(|&first| first >= 0.0) && bounds.is_sorted_by(|a, b| a < b),
            "buckets must be a list that rises from 0 or more"
        );
        Ok(Self(bounds))
    }
}
