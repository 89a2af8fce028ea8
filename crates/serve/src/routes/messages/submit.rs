//! From a Messages request to a running job. Direct requests and the items of batches both come this way.

use hilt_executor::Class;
use hilt_protocol::ApiError;
use hilt_protocol::anthropic::{MessagePrompt, MessageRequest};

use super::writer::EventWriter;
use crate::http::openai;
use crate::pipeline::Prompt;
use crate::state::AppState;

pub(super) async fn to_prompt(state: &AppState, prompt: MessagePrompt) -> Result<Prompt, ApiError> {
    let conversation = state.pipeline.offload(move || prompt.try_into()).await??;
    Ok(Prompt::Chat { conversation, add_special_tokens: false })
}

pub(super) async fn submit(
    state: &AppState,
    MessageRequest { prompt, options }: MessageRequest,
    class: Class,
) -> Result<EventWriter, ApiError> {
    let state = state.for_model(options.model.as_deref()).await?;
    let thinking_budget = prompt.options.thinking_budget();
    let mut job = openai::job(vec![to_prompt(&state, prompt).await?], &options);
    job.thinking_budget = thinking_budget;
    job.class = class;
    let reply =
        state.pipeline.submit(job).await.map_err(|error| error.renamed(".function.parameters", ".input_schema"))?;
    Ok(EventWriter::new(reply, state))
}
