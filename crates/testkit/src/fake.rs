//! An executor that runs no model: it follows a script, and records what it was handed.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use hilt_executor::{
    Adapter, Constraint, EngineConfig, Event, Executor, FinishReason, Generation, Guide, Limits, Logprobs, Metrics,
    PerfMetrics, Publisher, Refusal, Request, StartError, Status, Token, async_trait,
};
use tokio::sync::Semaphore;

use crate::updated;

/// What a [`FakeGenerator`] does next for a request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Step {
    /// Generates these tokens, one event each.
    Emit(Vec<u32>),
    /// Like `Emit`, without letting other tasks run in between.
    Burst(Vec<u32>),
    /// Generates the last of the request's stop tokens, if it has any.
    Eos,
    /// Ends the request with this error.
    Fail(String),
    /// Makes no progress until [`FakeGenerator::resume`], or until the caller stops or drops the request.
    Hang,
}

type Script = dyn Fn(&Request) -> Vec<Step> + Send + Sync;

/// A scripted [`Executor`]. Clones share their script and their records.
///
/// Like any executor, it obeys a request's limits, stop tokens and constraint: a disallowed token is replaced by the
/// lowest allowed one. After the script ends, it counts upwards from the prompt's last token.
///
/// When started as a backend, it accepts images and LoRA adapters if the server's settings enable them, but only
/// records them.
#[derive(Clone)]
pub struct FakeGenerator {
    limits: Limits,
    state: Arc<Mutex<State>>,
    resumes: Arc<Semaphore>,
    max_image_tokens: Option<usize>,
    /// Set if the generator supports adapters. Adapters that it loads hold this value, which distinguishes them from
    /// another executor's.
    adapter_owner: Option<Arc<()>>,
}

struct State {
    script: Arc<Script>,
    requests: Vec<Request>,
    adapter_loads: Vec<PathBuf>,
    status: Status,
}

impl FakeGenerator {
    /// A generator with an empty script.
    pub fn new(limits: Limits) -> Self {
        let state = State {
            script: Arc::new(|_| Vec::new()),
            requests: Vec::new(),
            adapter_loads: Vec::new(),
            status: Status::default(),
        };
        Self {
            limits,
            state: Arc::new(Mutex::new(state)),
            resumes: Arc::new(Semaphore::new(0)),
            max_image_tokens: None,
            adapter_owner: None,
        }
    }

    /// A clone that accepts the same inputs as an engine with this config.
    pub(crate) fn configured(&self, config: &EngineConfig) -> Self {
        Self {
            max_image_tokens: config.vision.map(|vision| vision.max_image_tokens),
            adapter_owner: config.lora.map(|_| Arc::new(())),
            ..self.clone()
        }
    }

    /// Answers every later request with these steps.
    pub fn script(&self, steps: impl Into<Vec<Step>>) {
        let steps = steps.into();
        self.script_with(move |_| steps.clone());
    }

    /// Answers each later request with the steps that `script` gives for it.
    pub fn script_with(&self, script: impl Fn(&Request) -> Vec<Step> + Send + Sync + 'static) {
        self.state().script = Arc::new(script);
    }

    /// Lets one request past a [`Step::Hang`].
    pub fn resume(&self) {
        self.resumes.add_permits(1);
    }

    /// Reports itself dead, and refuses all later requests.
    pub fn die(&self, cause: &str) {
        self.state().status.failure = Some(cause.into());
    }

    /// The requests that it has accepted, oldest first.
    pub fn requests(&self) -> Vec<Request> {
        self.state().requests.clone()
    }

    /// The folders that it has loaded adapters from, oldest first.
    pub fn adapter_loads(&self) -> Vec<PathBuf> {
        self.state().adapter_loads.clone()
    }

    fn check_images_and_adapter(&self, request: &Request) -> Result<(), Refusal> {
        if request.images.iter().any(|image| Some(image.tokens.len()) > self.max_image_tokens) {
            return Err(Refusal::UnfitImage("it has too many tokens".into()));
        }
        let Some(adapter) = &request.adapter else { return Ok(()) };
        match (adapter.weights::<()>(), &self.adapter_owner) {
            (Some(owner), Some(own)) if Arc::ptr_eq(&owner, own) => Ok(()),
            _ => Err(Refusal::UnfitAdapter),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    async fn play(&self, steps: Vec<Step>, output: &mut Output<'_>) -> FinishReason {
        let mut steps = steps.into_iter();
        let mut count = output.request.prompt[output.request.prompt.len() - 1];
        while output.generated < output.max_tokens {
            let step = steps.next();
            let is_burst = matches!(step, Some(Step::Burst(_)));
            let tokens = match step {
                Some(Step::Emit(tokens) | Step::Burst(tokens)) => tokens,
                Some(Step::Eos) => Vec::from_iter(output.request.stop_tokens.last().copied()),
                Some(Step::Fail(cause)) => return FinishReason::Error(cause),
                Some(Step::Hang) => {
                    tokio::select! {
                        Ok(permit) = self.resumes.acquire() => permit.forget(),
                        () = output.publisher.cancelled() => return FinishReason::Stopped,
                    }
                    continue;
                }
                None => {
                    count = (count + 1) % self.limits.vocab_size as u32;
                    vec![count]
                }
            };
            for token in tokens {
                self.state().status.steps += 1;
                if let Some(reason) = output.emit(token) {
                    return reason;
                }
                if !is_burst {
                    tokio::task::yield_now().await;
                }
            }
        }
        FinishReason::Length
    }
}

struct Output<'a> {
    request: &'a Request,
    publisher: &'a mut Publisher,
    max_tokens: usize,
    generated: usize,
    guide: Option<Box<dyn Guide>>,
    last: Option<u32>,
}

impl Output<'_> {
    fn emit(&mut self, mut id: u32) -> Option<FinishReason> {
        if let Some(guide) = &mut self.guide {
            match guide.next_mask(self.last) {
                Ok(mask) if mask.allows(id) => {}
                Ok(mask) => id = mask.tokens().next().unwrap_or(id),
                Err(cause) => return Some(FinishReason::Unguidable(cause)),
            }
            self.last = Some(id);
        }
        let is_stop = self.request.stop_tokens.contains(&id);
        if self.publisher.is_cancelled() {
            return Some(FinishReason::Stopped);
        }
        if is_stop && self.generated < self.request.min_tokens && self.guide.is_none() {
            return None;
        }
        self.generated += 1;
        self.publisher
            .send(Event::Tokens(vec![Token { id, logprobs: self.request.logprobs.map(|top| score(id, top)) }]));
        if is_stop {
            Some(FinishReason::StopToken)
        } else {
            (self.generated == self.max_tokens).then_some(FinishReason::Length)
        }
    }
}

/// Fake logprobs in which `id` is the most likely token and the alternatives are the lowest other ids.
fn score(id: u32, top: usize) -> Logprobs {
    let ids = [id].into_iter().chain((0..).filter(|&other| other != id));
    Logprobs { logprob: -1.0, top: ids.zip(1_u16..).map(|(id, rank)| (id, -f32::from(rank))).take(top).collect() }
}

#[async_trait]
impl Executor for FakeGenerator {
    async fn generate(&self, request: Request) -> Result<Generation, Refusal> {
        let max_tokens = self.limits.admit(&request)?;
        self.check_images_and_adapter(&request)?;
        let script = {
            let mut state = self.state();
            if let Some(cause) = &state.status.failure {
                return Err(Refusal::Dead(cause.clone()));
            }
            state.requests.push(request.clone());
            state.status.running += 1;
            Arc::clone(&state.script)
        };
        let fake = self.clone();
        let steps = script(&request);
        let (mut publisher, generation) = Generation::channel();
        tokio::spawn(async move {
            publisher.send(Event::Scheduled { cached_tokens: 0 });
            if let Some(top) = request.prompt_logprobs {
                publisher.send(Event::PromptLogprobs(request.prompt[1..].iter().map(|&id| score(id, top)).collect()));
            }
            let guide = request.constraint.as_ref().map(Constraint::start);
            let mut output =
                Output { request: &request, publisher: &mut publisher, max_tokens, generated: 0, guide, last: None };
            let reason = fake.play(steps, &mut output).await;
            fake.state().status.running -= 1;
            let perf = request.return_perf_metrics.then(PerfMetrics::default);
            publisher.finish(reason, updated!(Metrics { perf, ..Metrics::default() }));
        });
        Ok(generation)
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn max_image_tokens(&self) -> Option<usize> {
        self.max_image_tokens
    }

    /// Accepts any bytes as the weights. The digest depends only on those bytes.
    fn load_adapter(&self, folder: &Path) -> Result<Adapter, StartError> {
        let owner = self.adapter_owner.clone().ok_or_else(|| StartError::Config("it takes no adapters".into()))?;
        let file = folder.join("adapter_model.safetensors");
        let weights =
            std::fs::read(&file).map_err(|cause| StartError::Config(format!("{}: {cause}", file.display())))?;
        let mut hasher = DefaultHasher::new();
        weights.hash(&mut hasher);
        let mut digest = [0; 32];
        digest[..8].copy_from_slice(&hasher.finish().to_le_bytes());
        self.state().adapter_loads.push(folder.into());
        Ok(Adapter::new(digest, owner))
    }

    fn status(&self) -> Status {
        self.state().status.clone()
    }
}
