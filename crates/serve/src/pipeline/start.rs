//! Admits a job, turns its prompts into the executor's requests, and starts them.

use std::sync::Arc;
use std::time::Instant;

use futures_util::stream::SelectAll;
use hilt_executor::{Class, Constraint, Limits, Request};
use hilt_protocol::ApiError;

use super::choice::{Choice, ChoiceSettings};
use super::logprob_budget::LogprobBudget;
use super::plan::OutputPlan;
use super::pool::Lane;
use super::prompt::{Echo, EncodeOptions, EncodedPrompt, PromptImages, TokenLimit, estimate_bytes, refusal_error};
use super::tenancy::take_prompt_tokens;
use super::token_filter::TokenFilter;
use super::transfer_role::TransferRole;
use super::{Job, Pipeline, Reply, Usage};
use crate::grammar::{self, Grammar};
use crate::model::ModelText;
use crate::telemetry::{JobSettings, Recorder};

/// One prompt, encoded and checked. Each of its choices runs a copy of the request.
struct PreparedPrompt {
    request: Request,
    plan: OutputPlan,
    echo: Option<Arc<Echo>>,
    /// The images are decoded only after all the prompts have been validated.
    images: PromptImages,
}

impl Pipeline {
    /// Starts a job whose defaults [`submit`](Self::submit) has filled in.
    pub(super) async fn start(&self, mut job: Job, filter: Option<Arc<TokenFilter>>) -> Result<Reply, ApiError> {
        let executor = self.executor()?;
        let tenant = job.caller.tenant();
        job.priority = tenant.capped_priority(job.priority);
        job.cache_salt = tenant.salted(job.cache_salt.take());
        let class = job.class;
        let queue_permit = self.admission.admit(&job)?;
        let mut transfer_role = TransferRole::of(self.transceiver.as_ref(), &mut job)?;
        job.return_perf_metrics |= self.telemetry.measures_all;
        let is_probe = job.class == Class::Probe;
        let pool = if is_probe { &self.probe_pool } else { &self.pool };
        let mut recorder = if is_probe { None } else { Some(self.recorder(&job)) };
        let settings = Arc::new(ChoiceSettings::new(&job, &self.text.eos_tokens));
        let choices_per_prompt = job.choices;
        let skip_control_tokens = job.skip_control_tokens;

        let (adapter, adapter_metric) = self.adapter_for(job.lora_request.take(), &job.caller).await?;
        let caller = job.caller.clone();
        for prompt in &mut job.prompts {
            self.load_images(prompt, false, &caller).await?;
        }
        let lane = Lane::for_input(estimate_bytes(&job.prompts, Lane::MAX_INPUT_BYTES));
        let prepare = {
            let text = Arc::clone(&self.text);
            let settings = Arc::clone(&settings);
            let options = self.encode_options(&job);
            let limits = self.limits();
            move || prepare_prompts(job, &text, &settings, options, limits)
        };
        let mut prompts = pool.run(lane, prepare).await??;
        let prompt_tokens = prompts.iter().map(|prompt| prompt.request.prompt.len()).sum();
        take_prompt_tokens(&caller, class, prompt_tokens)?;
        self.add_constraints(&mut prompts, filter).await?;
        let max_image_tokens = executor.max_image_tokens().unwrap_or(0);
        for prompt in &mut prompts {
            prompt.request.adapter.clone_from(&adapter);
            let images = std::mem::take(&mut prompt.images);
            prompt.request.images = self.make_pixels(images, max_image_tokens, &caller).await?;
        }
        if let Some(role) = &mut transfer_role {
            tokio::select! {
                () = role.prepare(&mut prompts[0].request) => {}
                error = self.watchdog.ended() => return Err(error),
            }
        }

        let arrival = Instant::now();
        let mut streams = SelectAll::new();
        for prompt in &prompts {
            for choice in 0..choices_per_prompt {
                let mut request = prompt.request.clone();
                request.sampling.choice = choice as u32;
                request.export_kv &= choice == 0;
                // A prompt is counted once, however many choices it has.
                let prompt_meter = recorder.as_ref().filter(|_| choice == 0).map(Recorder::prompt_meter);
                request.report_prompt_progress = prompt_meter.is_some();
                let generation = executor.generate(request).await.map_err(|refusal| refusal_error(refusal, false))?;
                let parser = (prompt.plan.parser)(skip_control_tokens);
                let choice = Choice::new(streams.len(), Arc::clone(&settings), parser, prompt.echo.clone())
                    .with_prompt_meter(prompt_meter);
                streams.push(choice.stream(generation, Arc::clone(pool)));
            }
        }
        if let Some(recorder) = &mut recorder {
            recorder.start(arrival, prompt_tokens, transfer_role.as_ref().map(TransferRole::handoff_info));
        }
        Ok(Reply {
            streams,
            choices: prompts.len() * choices_per_prompt,
            usage: Usage { prompt_tokens, ..Usage::default() },
            recorder,
            watchdog: self.watchdog.clone(),
            transfer_role,
            queue_permit,
            adapter_metric,
            memory: None,
        })
    }

    fn recorder(&self, job: &Job) -> Recorder {
        let settings = JobSettings {
            sampling: job.sampling.clone(),
            max_tokens: job.max_tokens,
            prompts: job.prompts.len(),
            choices_per_prompt: job.choices,
        };
        Recorder::new(Arc::clone(&self.telemetry), job.caller.clone(), settings)
    }

    fn encode_options(&self, job: &Job) -> EncodeOptions {
        let bound = match job.truncate_prompt {
            Some(_) => self.counting_limit(),
            None => TokenLimit::Context(self.limits().max_seq_len),
        };
        EncodeOptions { limits: self.admission.limits, bound, truncate: job.truncate_prompt, echo: job.echo }
    }

    /// Compiles each prompt's grammar, and gives its request that grammar and the job's token filter as one constraint.
    async fn add_constraints(
        &self,
        prompts: &mut [PreparedPrompt],
        filter: Option<Arc<TokenFilter>>,
    ) -> Result<(), ApiError> {
        let filter_only = filter.as_ref().map(|filter| filter.constrain(None));
        let mut previous: Option<(Arc<Grammar>, Constraint)> = None;
        for PreparedPrompt { request, plan, .. } in prompts {
            request.constraint = match (plan.grammar.take(), &previous) {
                (None, _) => filter_only.clone(),
                // Prompts that share a grammar share its constraint too, and with it one limit on memory.
                (Some(grammar), Some((last, constraint))) if Arc::ptr_eq(&grammar, last) => Some(constraint.clone()),
                (Some(grammar), _) => {
                    let compiled = self.compiler.compile(Arc::clone(&grammar)).await?;
                    let mut constraint = grammar::constraint(compiled, plan.budget.take())?;
                    if let Some(filter) = &filter {
                        constraint = filter.constrain(Some(constraint));
                    }
                    previous = Some((grammar, constraint.clone()));
                    Some(constraint)
                }
            };
        }
        Ok(())
    }
}

/// Encodes and checks all of a job's prompts, so that none starts if another is invalid. This runs on a text worker.
fn prepare_prompts(
    mut job: Job,
    text: &ModelText,
    settings: &ChoiceSettings,
    options: EncodeOptions,
    limits: Limits,
) -> Result<Vec<PreparedPrompt>, ApiError> {
    let mut logprobs = LogprobBudget::new(options.limits.max_scores, job.prompts.len() * job.choices);
    // Raw prompts share one plan, whose grammar may be large.
    let mut raw_plan: Option<OutputPlan> = None;
    let mut prepared = Vec::new();
    for prompt in std::mem::take(&mut job.prompts) {
        let prompt = text.encode(prompt, options)?;
        let is_chat = prompt.conversation.is_some();
        let mut request = new_request(&job, &prompt, settings);
        let room = limits.admit(&request).map_err(|refusal| refusal_error(refusal, is_chat))?;
        logprobs.spend(&job, &mut request, room)?;
        let plan = match &raw_plan {
            _ if is_chat => OutputPlan::new(&job, &prompt, text)?,
            Some(plan) => plan.clone(),
            None => raw_plan.insert(OutputPlan::new(&job, &prompt, text)?).clone(),
        };
        prepared.push(PreparedPrompt { request, plan, echo: prompt.echo, images: prompt.images });
    }
    Ok(prepared)
}

fn new_request(job: &Job, prompt: &EncodedPrompt, settings: &ChoiceSettings) -> Request {
    let mut request = Request::new(Arc::clone(&prompt.tokens));
    request.max_tokens = job.max_tokens.unwrap_or(usize::MAX);
    request.min_tokens = job.stop.min_tokens;
    request.stop_tokens = [&settings.stop_tokens[..], &settings.eos_tokens].concat();
    request.sampling = job.sampling.clone();
    request.sampling.seed = job.seed.unwrap_or_else(|| fastrand::u64(..));
    request.logprobs = job.logprobs;
    request.prompt_logprobs = job.logprobs.filter(|_| job.echo);
    request.cache_salt = job.cache_salt.clone();
    request.priority = job.priority;
    request.class = job.class;
    request.tenant = job.caller.tenant().for_executor();
    request.return_perf_metrics = job.return_perf_metrics;
    request
}
