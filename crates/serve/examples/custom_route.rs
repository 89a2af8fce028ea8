//! `hilt`, with one more route.
//!
//! ```sh
//! cargo run --release --example custom_route -- serve
//! curl localhost:8000/summarize -d 'Hilt serves open models over the OpenAI and Anthropic APIs.'
//! ```
//!
//! The route is in `/docs`, and has the API key, the limits, the log, metrics and traces without asking for them.

use std::process::ExitCode;
use std::sync::Arc;

use axum::extract::State;
use hilt_protocol::conversation::{Conversation, Message, Role};
use hilt_serve::http::openai::OpenAiError;
use hilt_serve::pipeline::{Job, Prompt};
use hilt_serve::{AppState, Registry};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

/// Summarize a text in one sentence.
#[utoipa::path(post, path = "/summarize", tag = "Mine", request_body = String, responses(
    (status = 200, description = "The summary", body = String),
))]
async fn summarize(State(state): State<Arc<AppState>>, text: String) -> Result<String, OpenAiError> {
    let conversation = Conversation::new(vec![
        Message::new(Role::System, "Summarize the user's text in one sentence."),
        Message::new(Role::User, text),
    ]);
    let mut job = Job::new(vec![Prompt::Chat { conversation, add_special_tokens: false }]);
    job.max_tokens = Some(64);
    job.sampling.temperature = 0.0;

    // To stream instead, call `next` on the reply until it gives nothing.
    let (choices, _usage) = state.pipeline.submit(job).await?.collect().await?;
    Ok(choices[0].text())
}

fn main() -> ExitCode {
    hilt_serve::run(Registry::builtin().with_route(|| OpenApiRouter::new().routes(routes!(summarize))))
}
