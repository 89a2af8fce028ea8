//! `hilt`, with an executor that repeats its prompt. Only the model's config and tokenizer are read.
//!
//! ```sh
//! cargo run --release --example custom_executor -- serve --backend echo
//! curl localhost:8000/v1/completions -d '{"prompt": "Again. ", "max_tokens": 9}'
//! ```

use std::path::Path;
use std::sync::Arc;

use hilt_executor::model::ModelConfig;
use hilt_executor::{Constraint, Event, Executor, FinishReason, Generation, Limits, Logprobs, Metrics, PerfMetrics};
use hilt_executor::{Publisher, Refusal, Request, Status, Token, async_trait};
use hilt_serve::config::Settings;
use hilt_serve::{Backend, Registry};
use tokio::sync::watch;

pub(crate) struct Echo {
    pub(crate) limits: Limits,
    /// The server takes work that is pending while `steps` stands still for a hang.
    pub(crate) status: watch::Sender<Status>,
}

#[async_trait]
impl Executor for Echo {
    async fn generate(&self, mut request: Request) -> Result<Generation, Refusal> {
        request.max_tokens = self.limits.admit(&request)?;
        let ((publisher, generation), status) = (Generation::channel(), self.status.clone());
        status.send_modify(|status| status.running += 1);
        tokio::spawn(async move {
            let reason = repeat(&request, &publisher, &status).await;
            status.send_modify(|status| status.running -= 1);
            let mut metrics = Metrics::default();
            metrics.perf = request.return_perf_metrics.then(PerfMetrics::default);
            publisher.finish(reason, metrics);
        });
        Ok(generation)
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn status(&self) -> Status {
        self.status.borrow().clone()
    }
}

async fn repeat(request: &Request, publisher: &Publisher, status: &watch::Sender<Status>) -> FinishReason {
    let certain = |id: u32, top: usize| Logprobs { logprob: 0.0, top: vec![(id, 0.0); top] };
    publisher.send(Event::Scheduled { cached_tokens: 0 });
    if let Some(top) = request.prompt_logprobs {
        publisher.send(Event::PromptLogprobs(request.prompt[1..].iter().map(|&id| certain(id, top)).collect()));
    }
    let (mut guide, mut last) = (request.constraint.as_ref().map(Constraint::start), None);
    for (count, &next) in request.prompt.iter().cycle().take(request.max_tokens).enumerate() {
        tokio::task::yield_now().await;
        if publisher.is_cancelled() {
            return FinishReason::Stopped;
        }
        let is_early = |id: &u32| count < request.min_tokens && request.stop_tokens.contains(id);
        let id = match guide.as_mut().map(|guide| guide.next_mask(last)) {
            None => [next].into_iter().chain(0..).find(|id| !is_early(id)).unwrap_or(next),
            Some(Ok(mask)) => mask.tokens().min_by_key(|id| (is_early(id), *id != next)).unwrap_or(next),
            Some(Err(cause)) => return FinishReason::Unguidable(cause),
        };
        last = Some(id);
        status.send_modify(|status| status.steps += 1);
        publisher.send(Event::Tokens(vec![Token { id, logprobs: request.logprobs.map(|top| certain(id, top)) }]));
        if request.stop_tokens.contains(&id) {
            return FinishReason::StopToken;
        }
    }
    FinishReason::Length
}

struct EchoBackend;

impl Backend for EchoBackend {
    fn name(&self) -> &str {
        "echo"
    }

    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        let model = ModelConfig::read(folder)?;
        let max_seq_len = settings.engine.max_seq_len.unwrap_or(model.context);
        Ok(Arc::new(Echo { limits: Limits { max_seq_len, vocab_size: model.vocab }, status: watch::Sender::default() }))
    }
}

fn main() -> std::process::ExitCode {
    hilt_serve::run(Registry::builtin().with_backend(EchoBackend))
}
