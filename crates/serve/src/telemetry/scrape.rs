//! The text that Prometheus scrapes, with the series of every model.

use std::collections::HashMap;
use std::sync::Arc;

use prometheus_client::encoding::{prometheus_text, text};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::Telemetry;
use super::prometheus::PREFIX;

const END_OF_OPEN_METRICS: &str = "# EOF";

/// The two text formats.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MetricsFormat {
    Prometheus,
    OpenMetrics,
}

pub(crate) struct ScrapedModel<'a> {
    pub(crate) name: &'a str,
    /// `None` while it is not loaded.
    pub(crate) telemetry: Option<Arc<Telemetry>>,
    pub(crate) has_failed: bool,
}

/// Gives the content type and the text.
pub(crate) fn scrape(models: &[ScrapedModel<'_>], format: MetricsFormat) -> (&'static str, String) {
    let mut texts = Vec::new();
    for model in models {
        let labels = [("model_name".into(), model.name.to_owned().into()), ("engine_type".into(), "hilt".into())];
        let mut registry = Registry::with_prefix_and_labels(PREFIX, labels.into_iter());
        registry.register(
            "model_loaded",
            "1 if the model is in memory",
            ConstGauge::new(i64::from(model.telemetry.is_some())),
        );
        registry.register(
            "model_failed",
            "1 if its engine has died or hung",
            ConstGauge::new(i64::from(model.has_failed)),
        );
        texts.extend(model.telemetry.as_ref().map(|telemetry| encode(&telemetry.prometheus.registry, format)));
        texts.push(encode(&registry, format));
    }
    let mut body = merge_families(&texts);
    if format == MetricsFormat::Prometheus {
        return (prometheus_text::CONTENT_TYPE, body);
    }
    body += END_OF_OPEN_METRICS;
    ("application/openmetrics-text; version=1.0.0; charset=utf-8", body + "\n")
}

fn encode(registry: &Registry, format: MetricsFormat) -> String {
    let mut body = String::new();
    let written = match format {
        MetricsFormat::Prometheus => prometheus_text::encode(&mut body, registry),
        MetricsFormat::OpenMetrics => text::encode(&mut body, registry),
    };
    written.expect("a string takes any text");
    body
}

/// Both formats want all the samples of a family together, under one header. Each registry begins a family with its `HELP`.
fn merge_families(texts: &[String]) -> String {
    let mut families: Vec<String> = Vec::new();
    let mut index_of_name = HashMap::new();
    for text in texts {
        let mut index = 0;
        let mut is_new = false;
        for line in text.lines().filter(|&line| line != END_OF_OPEN_METRICS) {
            if let Some(help) = line.strip_prefix("# HELP ") {
                index = *index_of_name.entry(help.split(' ').next()).or_insert(families.len());
                is_new = index == families.len();
                families.resize(families.len().max(index + 1), String::new());
            }
            if is_new || !line.starts_with('#') {
                families[index] += line;
                families[index].push('\n');
            }
        }
    }
    families.concat()
}
