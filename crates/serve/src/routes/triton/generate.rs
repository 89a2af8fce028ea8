//! `generate` and `generate_stream`.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::Json;
use axum::http::header;
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use futures_util::stream;
use hilt_protocol::ApiError;
use hilt_protocol::triton::{GenerateFields, GenerateRequest, GenerateResponse, PerfOutputs, TritonErrorBody};
use tokio::sync::watch;

use super::metadata::VERSION;
use crate::http::{ServerSentEvent, TritonError, current_tenant, event, openai};
use crate::pipeline::{Finish, Prompt, Reply, Usage};
use crate::state::AppState;
use crate::telemetry::{RequestPerfMetrics, monotonic};

const DEFAULT_MAX_TOKENS: usize = 32;
/// Every event repeats the whole text, so one event per token would be quadratic. An event is sent only after one new
/// token for each this many bytes of text, so shorter texts are never delayed.
const EVENT_BYTES_PER_TOKEN: usize = 16 << 10;
/// Python's `None`, which is how Triton's backend writes a missing value.
const NONE: &str = "None";

/// Continue a text, as Triton does.
///
/// `name` is the served name or `tensorrt_llm`, and may be followed by `/versions/1`.
#[utoipa::path(post, path = "/v2/models/{name}/generate", tag = "Triton", params(("name" = String, Path, example = "tensorrt_llm")),
    request_body(content = GenerateRequest, example = json!({"text_input": "Once upon a time", "max_tokens": 32})), responses(
    (status = 200, description = "The text", body = GenerateResponse),
    (status = "4XX", description = "The request is at fault", body = TritonErrorBody),
    (status = 500, description = "The engine failed", body = TritonErrorBody),
))]
pub(super) async fn generate(
    state: Arc<AppState>,
    cancellations: &Cancellations,
    model_name: String,
    request: GenerateRequest,
) -> Result<Response, TritonError> {
    if request.fields.streaming == Some(true) {
        return Err(ApiError::invalid("streaming", "use generate_stream for a stream").into());
    }
    let mut run = RunningRequest::start(state, cancellations, model_name, request).await?;
    run.advance(false).await?;
    Ok(Json(run.response()).into_response())
}

/// Continue a text as a stream.
///
/// Each event has the whole text so far, or with `--triton-stream-deltas` only what is new.
#[utoipa::path(post, path = "/v2/models/{name}/generate_stream", tag = "Triton", params(("name" = String, Path, example = "tensorrt_llm")),
    request_body(content = GenerateRequest, example = json!({"text_input": "Once upon a time", "max_tokens": 32})), responses(
    (status = 200, description = "Events that each hold a `GenerateResponse`", body = ServerSentEvent, content_type = "text/event-stream"),
    (status = "4XX", description = "The request is at fault", body = TritonErrorBody),
    (status = 500, description = "The engine failed", body = TritonErrorBody),
))]
pub(super) async fn generate_stream(
    state: Arc<AppState>,
    cancellations: &Cancellations,
    model_name: String,
    mut request: GenerateRequest,
) -> Result<Response, TritonError> {
    let keep_alive = KeepAlive::new().interval(state.settings.keep_alive).text("keep-alive");
    let sends_deltas = state.settings.triton_stream_deltas;
    if sends_deltas {
        // Leave out the prompt by default, since a client that concatenates deltas treats them all as model output.
        request.fields.exclude_input_from_output.get_or_insert(true);
    }
    let run = RunningRequest::start(state, cancellations, model_name, request).await?;
    let events = stream::unfold(Some(run), move |run| async move {
        let mut run = run?;
        let (event, has_more): (Event, _) = match run.advance(run.fields.streaming != Some(false)).await {
            Ok(()) => (event(&run.response()), run.reply.is_some()),
            Err(error) => (event(&TritonErrorBody::from(error)), false),
        };
        if sends_deltas {
            run.text.clear();
        }
        Some((Ok::<_, Infallible>(event), has_more.then_some(run)))
    });
    let events = Sse::new(events).keep_alive(keep_alive);
    Ok(([(header::CONTENT_TYPE, "text/event-stream; charset=utf-8")], events).into_response())
}

/// A tenant's name, and the id that it gave a request. Clients choose ids, so those of two tenants may be equal.
type RequestKey = (String, String);

/// Cancellation handles for running requests, by id. Removing an entry cancels every request with that id.
#[derive(Default)]
pub(super) struct Cancellations(Mutex<HashMap<RequestKey, watch::Sender<()>>>);

impl Cancellations {
    fn ids(&self) -> MutexGuard<'_, HashMap<RequestKey, watch::Sender<()>>> {
        let mut ids = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        ids.retain(|_, sender| !sender.is_closed());
        ids
    }
}

/// A request, and its output so far.
struct RunningRequest {
    /// Keeps the model loaded until the request has ended.
    _state: Arc<AppState>,
    model_name: String,
    fields: GenerateFields,
    /// `None` once the reply has ended.
    reply: Option<Reply>,
    /// The request is cancelled when this channel closes.
    cancellation: Option<watch::Receiver<()>>,
    text: String,
    logprob: f64,
    usage: Usage,
    finish: Option<Finish>,
    metrics: Option<RequestPerfMetrics>,
}

impl RunningRequest {
    async fn start(
        state: Arc<AppState>,
        cancellations: &Cancellations,
        model_name: String,
        GenerateRequest { mut fields, mut options, cancels }: GenerateRequest,
    ) -> Result<Self, ApiError> {
        let mut text = String::new();
        let mut reply = None;
        let mut cancellation = None;
        let request_key = fields.id.clone().map(|id| (current_tenant().name().to_owned(), id));
        if cancels {
            let request_key = request_key.ok_or_else(|| ApiError::invalid("id", "`stop` needs the id of a request"))?;
            cancellations.ids().remove(&request_key);
        } else {
            let prompt = fields.text_input.take().ok_or_else(|| ApiError::missing("text_input"))?;
            if fields.exclude_input_from_output != Some(true) {
                text.clone_from(&prompt);
            }
            let add_special_tokens = fields.add_special_tokens.unwrap_or(true);
            // Triton's backend decodes greedily unless the request or the model sets a sampling option.
            let defaults = &state.pipeline.sampling_defaults;
            match fields.do_sample {
                Some(true) => options.temperature = options.temperature.or(Some(defaults.temperature())),
                None if defaults.is_told_to_sample(&options) => {}
                Some(false) | None => options.temperature = Some(0.0),
            }
            let mut job = openai::job(vec![Prompt::Text { text: prompt, add_special_tokens }], &options);
            job.max_tokens = job.max_tokens.or(Some(DEFAULT_MAX_TOKENS.max(job.stop.min_tokens)));
            job.logprobs = (fields.return_cumulative_logprob == Some(true)).then_some(0);
            job.return_perf_metrics = fields.return_perf_metrics == Some(true);
            cancellation = request_key.map(|key| cancellations.ids().entry(key).or_default().subscribe());
            reply = Some(state.pipeline.submit(job).await.map_err(|error| error.renamed("prompt", "text_input"))?);
        }
        let usage = reply.as_ref().map(Reply::usage).unwrap_or_default();
        Ok(Self {
            _state: state,
            model_name,
            fields,
            reply,
            cancellation,
            text,
            logprob: 0.0,
            usage,
            finish: None,
            metrics: None,
        })
    }

    /// Reads to the end, or in a stream until the next event is due.
    async fn advance(&mut self, is_streamed: bool) -> Result<(), ApiError> {
        let mut new_tokens = 0;
        while let Some(reply) = &mut self.reply {
            let cancelled = async { self.cancellation.as_mut()?.changed().await.err() };
            let delta = tokio::select! {
                delta = reply.next() => delta.transpose()?,
                Some(_) = cancelled => None,
            };
            let Some(delta) = delta else {
                self.reply = None;
                break;
            };
            self.text += &delta.text();
            self.usage = reply.usage();
            new_tokens += delta.tokens.len();
            let scores = delta.tokens.iter().flat_map(|token| &token.logprobs);
            self.logprob += scores.map(|scores| f64::from(openai::finite(scores.logprob))).sum::<f64>();
            self.finish = delta.finish;
            if self.finish.is_some() {
                self.metrics = reply.perf_metrics().filter(|_| self.fields.return_perf_metrics == Some(true)).cloned();
                self.reply = None;
            }
            if is_streamed && new_tokens * EVENT_BYTES_PER_TOKEN >= self.text.len() {
                break;
            }
        }
        Ok(())
    }

    fn response(&self) -> GenerateResponse<'_> {
        let (finish_reason, stop_reason) = match &self.finish {
            None => (if self.reply.is_some() { NONE } else { "cancelled" }, NONE.into()),
            Some(Finish::Length) => ("length", NONE.into()),
            Some(Finish::Eos | Finish::ToolCalls) => ("stop", NONE.into()),
            Some(Finish::StopString(stop)) => ("stop", stop.clone()),
            Some(Finish::StopToken(token)) => ("stop", token.to_string()),
        };
        let if_asked = |asked: Option<bool>, value: String| (asked == Some(true)).then_some(value);
        GenerateResponse {
            id: self.fields.id.as_deref(),
            model_name: &self.model_name,
            model_version: VERSION,
            text_output: &self.text,
            finish_reason: if_asked(self.fields.return_finish_reason, finish_reason.into()),
            stop_reason: if_asked(self.fields.return_stop_reason, stop_reason),
            cumulative_logprob: if_asked(self.fields.return_cumulative_logprob, format!("{:?}", self.logprob)),
            num_input_tokens: if_asked(self.fields.return_num_input_tokens, self.usage.prompt_tokens.to_string()),
            num_output_tokens: if_asked(self.fields.return_num_output_tokens, self.usage.completion_tokens.to_string()),
            metrics: self.metrics.as_ref().map(outputs),
        }
    }
}

fn outputs(perf: &RequestPerfMetrics) -> PerfOutputs {
    // Clients parse these as integers, so a missing timestamp is reported as 0.
    let nanoseconds = |time: Option<Instant>| time.map_or(0, |time| monotonic(time).as_nanos()).to_string();
    PerfOutputs {
        kv_cache_reused_block: perf.kv.reused.to_string(),
        kv_cache_missed_block: perf.kv.missed.to_string(),
        kv_cache_hit_rate: format!("{:?}", perf.kv.hit_rate()),
        kv_cache_alloc_new_blocks: perf.kv.new.to_string(),
        kv_cache_alloc_total_blocks: perf.kv.allocated.to_string(),
        arrival_time_ns: nanoseconds(Some(perf.timeline.arrival)),
        first_scheduled_time_ns: nanoseconds(perf.timeline.first_scheduled),
        first_token_time_ns: nanoseconds(perf.timeline.first_token),
        last_token_time_ns: nanoseconds(perf.timeline.last_token),
        acceptance_rate: format!("{:?}", perf.acceptance_rate()),
        total_accepted_draft_tokens: perf.accepted_draft_tokens.to_string(),
        total_draft_tokens: perf.draft_tokens.to_string(),
    }
}
