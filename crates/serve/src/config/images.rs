//! `--limit-mm-per-prompt`, `--allowed-media-domains`, `--mm-processor-kwargs` and the sizes of the caches of images.

use std::collections::BTreeMap;
use std::str::FromStr;

use reqwest::Url;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::error::SettingError;

/// The same limit as Anthropic's API.
const DEFAULT_MAX_IMAGES: usize = 100;
const DEFAULT_CACHE_GIB: f64 = 0.5;

/// One model's settings for image input.
#[derive(Clone, Debug)]
pub(crate) struct ImageSettings {
    /// The most images in a prompt. With 0, the model reads only text.
    pub(crate) max_images: usize,
    /// Overrides for the settings of the model's image processor.
    pub(crate) processor_kwargs: Map<String, Value>,
    /// The size of the cache of decoded and resized images.
    pub(crate) processor_cache_bytes: usize,
    /// The size of the cache of vision encoder outputs.
    pub(crate) encoder_cache_bytes: usize,
}

/// The value of `--limit-mm-per-prompt`: a count for each modality.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub(super) struct ModalityLimits(BTreeMap<String, usize>);

impl FromStr for ModalityLimits {
    type Err = String;

    /// vLLM takes JSON, and its earlier releases took `image=4,video=0`.
    fn from_str(text: &str) -> Result<Self, String> {
        let pair = |pair: &str| {
            let (modality, count) = pair.split_once('=')?;
            Some((modality.trim().to_owned(), count.trim().parse().ok()?))
        };
        let counts = serde_json::from_str(text).ok().or_else(|| text.split(',').map(pair).collect());
        counts.map(Self).ok_or_else(|| r#"expected counts such as image=4 or {"image": 4}"#.into())
    }
}

/// Parses a flag's value.
pub(super) fn json_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|cause| format!("expected a JSON object: {cause}"))
}

impl ImageSettings {
    pub(super) fn resolve(
        limits: Option<ModalityLimits>,
        processor_kwargs: Option<Map<String, Value>>,
        processor_cache_gib: Option<f64>,
        encoder_cache_gib: Option<f64>,
    ) -> Result<Self, SettingError> {
        let counts = limits.map(|limits| limits.0).unwrap_or_default();
        // Launch scripts often set video and audio limits too. Accept them, although Hilt supports neither input.
        if let Some(unknown) = counts.keys().find(|name| !["image", "video", "audio"].contains(&name.as_str())) {
            let cause = format!("limit_mm_per_prompt takes `image`, `video` and `audio`, and not `{unknown}`");
            return Err(SettingError::new("limit_mm_per_prompt", cause));
        }
        Ok(Self {
            max_images: counts.get("image").copied().unwrap_or(DEFAULT_MAX_IMAGES),
            processor_kwargs: processor_kwargs.unwrap_or_default(),
            processor_cache_bytes: cache_bytes("mm_processor_cache_gb", processor_cache_gib)?,
            encoder_cache_bytes: cache_bytes("mm_encoder_cache_gb", encoder_cache_gib)?,
        })
    }
}

fn cache_bytes(key: &str, gib: Option<f64>) -> Result<usize, SettingError> {
    let gib = gib.unwrap_or(DEFAULT_CACHE_GIB);
    SettingError::ensure(gib >= 0.0 && gib.is_finite(), key, "must be 0 or more")?;
    Ok((gib * f64::from(1 << 30)) as usize)
}

/// The hosts that images may be fetched from, normalized as in a parsed URL.
#[derive(Clone, Debug)]
pub(crate) struct MediaDomains(Vec<String>);

impl MediaDomains {
    pub(super) fn resolve(domains: &[String]) -> Result<Self, SettingError> {
        let host = |domain: &String| {
            // The appended port parses as 1 only if `domain` is a bare host, with no port or path.
            let url = Url::parse(&format!("http://{domain}:1")).ok().filter(|url| url.port() == Some(1));
            let host = url.as_ref().and_then(Url::host_str).filter(|_| !domain.contains(['*', '@', '/']));
            host.map(str::to_owned).ok_or_else(|| {
                let rule = "must be a host such as images.example.com, with no scheme, port or wildcard";
                SettingError::new("allowed_media_domains", format!("the allowed media domain `{domain}` {rule}"))
            })
        };
        domains.iter().map(host).collect::<Result<_, _>>().map(Self)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether this URL may be fetched.
    pub(crate) fn allows(&self, url: &Url) -> bool {
        let is_named = self.0.iter().any(|domain| url.host_str() == Some(domain));
        is_named && matches!(url.scheme(), "http" | "https")
    }
}
