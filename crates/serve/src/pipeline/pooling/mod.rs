//! The pipeline from texts to embeddings and scores. It has the same admission control, metrics, spans and watchdog as
//! generation.

mod encode;
mod job;
mod scores;

use std::sync::Arc;
use std::time::Instant;

use hilt_executor::{Class, Metrics, PoolingInfo, PoolingInput, PoolingRequest, Refusal, Sampling};
use hilt_protocol::ApiError;

use self::encode::InputEncoder;
pub(crate) use self::job::{Pair, PoolingJob, Source, Vectors};
pub(crate) use self::scores::Scores;
use super::admission::at_most;
use super::pool::Lane;
use super::prompt::refusal_error;
use super::tenancy::take_prompt_tokens;
use super::{Pipeline, Usage};
use crate::model::PoolingText;
use crate::telemetry::{JobSettings, Recorder};

/// The memory that a job may use for tokens and vectors before it counts against `max_buffered_mib`.
const FREE_BYTES: usize = 4 << 20;
/// The memory for one vector element, including its JSON encoding.
const BYTES_PER_NUMBER: usize = 16;

impl Pipeline {
    /// A description of the vectors that the model produces.
    pub(crate) fn pooling_info(&self) -> Result<PoolingInfo, ApiError> {
        self.executor()?.pooling().ok_or_else(cannot_pool)
    }

    /// The model's prompt of this name, or else its default one.
    pub(crate) fn pooling_prompt(&self, name: Option<&str>) -> Result<Arc<str>, ApiError> {
        Ok(pooling_text(&self.text.pooling)?.prompt(name)?.into())
    }

    /// Refuses a job with more inputs than the limits allow, before it is built.
    pub(crate) fn check_inputs(&self, param: &str, count: usize) -> Result<(), ApiError> {
        if count == 0 {
            return Err(ApiError::invalid(param, "must not be empty"));
        }
        at_most(param, "their number", count, self.admission.limits.max_choices, "max_choices")
    }

    /// Gives a vector for each source. Dropping the future cancels what is left.
    pub(crate) async fn embed(&self, sources: Vec<Source>, job: PoolingJob) -> Result<Vectors, ApiError> {
        let executor = self.executor()?;
        let PoolingJob { param, class, .. } = job;
        let caller = job.caller.clone();
        self.check_access(&caller, None)?;
        let priority = caller.tenant().capped_priority(job.priority);
        let _queue_permit = self.admission.admit_inputs(sources.len(), class, priority, &caller)?;
        self.reserve_memory(&job, sources.len() * self.pooling_info()?.dimensions * BYTES_PER_NUMBER)?;

        let mut request = PoolingRequest::new(self.encode_inputs(sources, job).await?);
        request.priority = priority;
        request.class = class;
        request.tenant = caller.tenant().for_executor();
        let as_error = |refusal| match refusal {
            Refusal::UnknownToken { .. } => ApiError::invalid(param, refusal),
            _ => refusal_error(refusal, false),
        };
        self.limits().admit_pooling(&request).map_err(as_error)?;

        let prompt_tokens = request.inputs.iter().map(|input| input.tokens.len()).sum();
        take_prompt_tokens(&caller, class, prompt_tokens)?;
        let settings =
            JobSettings { sampling: Sampling::default(), max_tokens: None, prompts: 1, choices_per_prompt: 1 };
        let mut recorder = Recorder::new(Arc::clone(&self.telemetry), caller, settings);
        if class != Class::Probe {
            recorder.start(Instant::now(), prompt_tokens, None);
        }
        let pooled = tokio::select! {
            pooled = executor.pool(request) => pooled.map_err(as_error),
            error = self.watchdog.ended() => Err(error),
        };
        let pooled = pooled.and_then(|pooled| match pooled.vectors.iter().flatten().all(|number| number.is_finite()) {
            true => Ok(pooled),
            false => Err(ApiError::internal("the model gave numbers that are not finite")),
        });
        let pooled = pooled.inspect_err(|error| recorder.record_failure(error))?;
        recorder.record_progress(0, Usage::default(), Some(pooled.timeline));
        recorder.record_finish(0, "stop", &Metrics::default());
        Ok(Vectors { vectors: pooled.vectors, prompt_tokens })
    }

    /// Encodes and checks all of a job's inputs, so that none starts if another is invalid.
    async fn encode_inputs(&self, sources: Vec<Source>, job: PoolingJob) -> Result<Vec<PoolingInput>, ApiError> {
        let bytes = |source: &Source| match source {
            Source::Text { text, .. } => text.len(),
            Source::Tokens(tokens) => size_of_val(&tokens[..]),
            Source::Pair(Pair { query, document }) => query.len() + document.len(),
        };
        let lane = Lane::for_input(
            sources.iter().map(bytes).sum::<usize>() + job.instruction.as_ref().map_or(0, String::len) * sources.len(),
        );
        let pool = if job.class == Class::Probe { &self.probe_pool } else { &self.pool };
        let pipeline = self.clone();
        let encode = move || {
            let text = &pipeline.text;
            let max_len = pipeline.limits().max_seq_len;
            let mut encoder = InputEncoder::new(
                &text.tokenizer,
                pooling_text(&text.pooling)?,
                &job,
                pipeline.admission.limits,
                max_len,
            );
            let mut inputs = Vec::with_capacity(sources.len());
            let mut unreserved_bytes = 0;
            for (index, source) in sources.into_iter().enumerate() {
                let input = inputs.push_mut(encoder.encode(index, source)?);
                // Each pair has a copy of its query, so the tokens can be many times the size of the body.
                unreserved_bytes += size_of_val(&input.tokens[..]) + size_of_val(&input.token_types[..]);
                if unreserved_bytes > FREE_BYTES {
                    pipeline.reserve_memory(&job, std::mem::take(&mut unreserved_bytes))?;
                }
            }
            Ok(inputs)
        };
        pool.run(lane, encode).await?
    }

    fn reserve_memory(&self, job: &PoolingJob, bytes: usize) -> Result<(), ApiError> {
        if bytes > FREE_BYTES { self.admission.memory.reserve_spare(&job.caller, bytes) } else { Ok(()) }
    }
}

fn pooling_text(text: &Option<PoolingText>) -> Result<&PoolingText, ApiError> {
    text.as_ref().ok_or_else(cannot_pool)
}

fn cannot_pool() -> ApiError {
    ApiError::invalid("model", "this model gives neither embeddings nor scores")
}
