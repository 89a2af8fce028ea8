//! `limits_config`.

use std::num::{NonZeroU8, NonZeroU32, NonZeroU64};
use std::time::Duration;

use serde::Deserialize;

use super::error::{SettingError, positive_seconds};

/// serde_json stops at 128 levels, and Hilt wraps what it stores in a few more.
const DEEPEST_JSON: u8 = 120;

/// Limits on requests. Each default is above what real clients send.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LimitSettings {
    pub(crate) max_body_bytes: usize,
    pub(crate) max_batch_body_bytes: usize,
    /// The limit on the bodies of all requests together, plus the data they load from the store.
    pub(crate) max_buffered_bytes: usize,
    pub(crate) max_json_depth: usize,
    pub(crate) max_json_values: usize,
    pub(crate) max_n: usize,
    /// The limit on a request's number of prompts times `n`.
    pub(crate) max_choices: usize,
    pub(crate) max_stop_strings: usize,
    pub(crate) max_stop_string_bytes: usize,
    pub(crate) max_tools: usize,
    /// The limit on the total size of the schemas and grammars that are enforced for a request.
    pub(crate) max_schema_bytes: usize,
    /// The limit on the steps of a chat template. Real templates take about 100 steps for each message.
    pub(crate) max_template_steps: u64,
    /// The limit on a prompt's text. A prompt of long tokens can fit the context and still take gigabytes to tokenize.
    pub(crate) max_prompt_bytes: usize,
    /// The token limit for text that is only counted or will be truncated, and so need not fit the context.
    pub(crate) max_counted_tokens: usize,
    /// The limit on echoed or scored tokens plus their top-logprob alternatives, summed over a request's choices.
    pub(crate) max_scores: usize,
    /// The limit on the stored history that a response continues, including the bytes of its images.
    pub(crate) max_history_bytes: usize,
    /// The limit on one image's file size.
    pub(crate) max_image_bytes: usize,
    /// The limit on one image's pixels, before resizing.
    pub(crate) max_image_pixels: usize,
    /// The timeout for fetching one image, including redirects.
    pub(crate) image_fetch_timeout: Duration,
    /// The limit on choices in flight beyond the engine's sequence slots.
    pub(crate) max_queue_length: usize,
    pub(crate) max_connections: usize,
    /// The timeout for reading request headers. It also closes idle connections, so the default exceeds the idle
    /// timeouts of proxies.
    pub(crate) header_timeout: Duration,
    pub(crate) body_timeout: Duration,
    /// How long a client may leave a reply unread, once its buffers are full.
    pub(crate) send_timeout: Duration,
}

#[derive(Default, Deserialize)]
pub(super) struct LimitsConfig {
    max_body_mib: Option<NonZeroU32>,
    max_batch_body_mib: Option<NonZeroU32>,
    max_buffered_mib: Option<NonZeroU32>,
    max_json_depth: Option<NonZeroU8>,
    max_json_values: Option<NonZeroU32>,
    max_n: Option<NonZeroU32>,
    max_choices: Option<NonZeroU32>,
    max_stop_strings: Option<NonZeroU32>,
    max_stop_string_bytes: Option<NonZeroU32>,
    max_tools: Option<NonZeroU32>,
    max_schema_kib: Option<NonZeroU32>,
    max_template_steps: Option<NonZeroU64>,
    max_prompt_mib: Option<NonZeroU32>,
    max_counted_tokens: Option<NonZeroU32>,
    max_scores: Option<NonZeroU32>,
    max_history_mib: Option<NonZeroU32>,
    max_image_mib: Option<NonZeroU32>,
    max_image_pixels: Option<NonZeroU32>,
    image_fetch_timeout_s: Option<f64>,
    max_queue_length: Option<u32>,
    max_connections: Option<NonZeroU32>,
    header_timeout_s: Option<f64>,
    body_timeout_s: Option<f64>,
    send_timeout_s: Option<f64>,
}

impl LimitsConfig {
    pub(super) fn settings(self) -> Result<LimitSettings, SettingError> {
        let count = |given: Option<NonZeroU32>, default: usize| given.map_or(default, |count| count.get() as usize);
        let max_json_depth = self.max_json_depth.map_or(100, NonZeroU8::get);
        let rule = format!("must be at most {DEEPEST_JSON}");
        SettingError::ensure(max_json_depth <= DEEPEST_JSON, "limits_config.max_json_depth", rule)?;
        Ok(LimitSettings {
            max_body_bytes: count(self.max_body_mib, 32) << 20,
            max_batch_body_bytes: count(self.max_batch_body_mib, 256) << 20,
            max_buffered_bytes: count(self.max_buffered_mib, 2048) << 20,
            max_json_depth: max_json_depth.into(),
            max_json_values: count(self.max_json_values, 2_000_000),
            max_n: count(self.max_n, 128),
            max_choices: count(self.max_choices, 2048),
            max_stop_strings: count(self.max_stop_strings, 64),
            max_stop_string_bytes: count(self.max_stop_string_bytes, 1024),
            max_tools: count(self.max_tools, 1024),
            max_schema_bytes: count(self.max_schema_kib, 512) << 10,
            max_template_steps: self.max_template_steps.map_or(10_000_000, NonZeroU64::get),
            max_prompt_bytes: count(self.max_prompt_mib, 8) << 20,
            max_counted_tokens: count(self.max_counted_tokens, 500_000),
            max_scores: count(self.max_scores, 4_000_000),
            max_history_bytes: count(self.max_history_mib, 128) << 20,
            max_image_bytes: count(self.max_image_mib, 20) << 20,
            max_image_pixels: count(self.max_image_pixels, 8192 * 8192),
            image_fetch_timeout: positive_seconds(
                "limits_config.image_fetch_timeout_s",
                self.image_fetch_timeout_s.unwrap_or(10.0),
            )?,
            max_queue_length: self.max_queue_length.unwrap_or(4096) as usize,
            max_connections: count(self.max_connections, 16_384),
            header_timeout: positive_seconds("limits_config.header_timeout_s", self.header_timeout_s.unwrap_or(120.0))?,
            body_timeout: positive_seconds("limits_config.body_timeout_s", self.body_timeout_s.unwrap_or(120.0))?,
            send_timeout: positive_seconds("limits_config.send_timeout_s", self.send_timeout_s.unwrap_or(60.0))?,
        })
    }
}
