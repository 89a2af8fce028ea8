//! One response, from its request to the store.

use std::sync::Arc;

use axum::response::sse::Event;
use hilt_protocol::openai::responses::{CONTINUATION, Response, ResponseRequest, as_resource};
use hilt_protocol::{ApiError, ErrorKind};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::history;
use super::writer::EventWriter;
use crate::http::openai;
use crate::pipeline::{Prompt, Reply};
use crate::state::AppState;
use crate::store::{self, NewResponse, Parent};

pub(super) struct Turn {
    pub(super) state: Arc<AppState>,
    /// Until it has ended.
    reply: Option<Reply>,
    writer: EventWriter,
    /// This turn's items, as they are stored.
    input: String,
    /// The response that it continues, if it is to be stored after that one.
    parent: Option<Parent>,
    error: Option<ApiError>,
}

impl Turn {
    /// `resumed` is the id and the time of a background response that is being run again.
    pub(super) async fn start(
        state: Arc<AppState>,
        mut request: ResponseRequest,
        resumed: Option<(String, i64)>,
    ) -> Result<Self, ApiError> {
        if state.settings.environment.disable_response_store {
            let fields = &mut request.fields;
            let needs = [
                ("background", fields.background == Some(true)),
                ("previous_response_id", fields.previous_response_id.is_some()),
            ];
            if let Some((param, _)) = needs.iter().find(|need| need.1) {
                return Err(ApiError::invalid(
                    param,
                    "this server stores no responses (TRTLLM_RESPONSES_API_DISABLE_STORE)",
                ));
            }
            fields.store = Some(false);
        }
        let is_stored = request.fields.store != Some(false);
        if is_stored {
            let advise = |error: ApiError| ApiError::new(error.kind, format!("{error}; or send `store: false`"));
            state.store.check().await.map_err(advise)?;
        }
        // A response that is being run again is in the store already.
        let is_new = is_stored && resumed.is_none();
        let mut parent = None;
        let mut history = None;
        if let Some(id) = &request.fields.previous_response_id {
            let name_param = |error: ApiError| match error.kind {
                ErrorKind::NotFound => ApiError { param: Some("previous_response_id".into()), ..error },
                _ => error,
            };
            if is_new {
                parent = Some(state.store.hold_parent(id).await.map_err(name_param)?);
            }
            history =
                Some(history::load(&state, id, state.settings.limits.max_history_bytes).await.map_err(name_param)?);
        }
        if history.as_ref().is_some_and(|history| history.is_running) {
            return Err(ApiError::invalid("previous_response_id", "that response has not ended"));
        }
        let mut input = request.fields.take_input();
        history::resolve_references(&state, &mut input).await?;

        let (id, created_at) = resumed.unwrap_or_else(|| {
            (request.fields.request_id.clone().unwrap_or_else(|| store::new_id("resp")), store::now() / 1000)
        });
        let model = state.model_name.clone();
        // The response reports these two, so the model's defaults are filled in now.
        let sampling = state.pipeline.sampling_defaults.resolve(&request.options);
        request.options.temperature = Some(sampling.temperature);
        request.options.top_p = Some(sampling.top_p);
        let max_values = state.settings.limits.max_json_values;
        let prepare = move || {
            let mut earlier = Vec::new();
            if let Some(history) = &history {
                history::check_values(history, max_values)?;
                earlier = history::items(history, true)?;
            }
            let (conversation, toolbox) = request.to_conversation(&earlier, &input)?;
            let resources =
                input.into_iter().filter(|_| is_stored).map(|item| as_resource(item, || store::new_id("item")));
            let continuation = conversation.continue_final_message.then(|| json!({"type": CONTINUATION}));
            let input = resources.chain(continuation).collect::<Value>().to_string();
            let writer = EventWriter::new(Response::new(id, model, created_at, &request, &toolbox), toolbox);
            Ok::<_, ApiError>((request, conversation, input, writer))
        };
        let (request, conversation, input, writer) = state.pipeline.offload(prepare).await??;
        if is_new {
            state.store.check_room(parent.as_ref(), input.len())?;
        }

        let mut job = openai::job(vec![Prompt::Chat { conversation, add_special_tokens: false }], &request.options);
        job.thinking_budget = request.conversation.thinking_budget();
        job.logprobs = request.fields.logprobs();
        let mut reply = state
            .pipeline
            .submit(job)
            .await
            .map_err(|error| error.renamed("messages", "input").renamed(".function.", "."))?;
        reply.keep_in_memory();
        Ok(Self { state, reply: Some(reply), writer, input, parent, error: None })
    }

    pub(super) fn response(&self) -> &Response {
        &self.writer.response
    }

    /// Why it failed, once it has.
    pub(super) fn take_error(&mut self) -> Option<ApiError> {
        self.error.take()
    }

    /// The next events, or `None` after the last. A response is in the store before the event that says it has ended.
    pub(super) async fn next(&mut self) -> Option<Vec<Event>> {
        self.next_unless(std::future::pending()).await
    }

    /// The same, but `cancelled` ends it if that comes while the model is being waited for. It is not heeded while the
    /// response is being stored, since the response's own end looks like a cancellation in the store.
    pub(super) async fn next_unless(&mut self, cancelled: impl Future<Output = ()>) -> Option<Vec<Event>> {
        let keep_alive_at = Instant::now() + self.state.settings.keep_alive;
        let mut cancelled = std::pin::pin!(cancelled);
        while self.writer.events.is_empty() {
            let reply = self.reply.as_mut()?;
            let next = tokio::select! {
                biased;
                () = &mut cancelled => return Some(self.cancel()),
                next = tokio::time::timeout_at(keep_alive_at, reply.next()) => next,
            };
            match next {
                // Codex's idle timer heeds only events, and not comments.
                Err(_) => self.writer.keep_alive(),
                Ok(Some(Ok(delta))) => self.writer.push(delta, reply.usage(), self.state.pipeline.vocabulary()),
                Ok(outcome) => self.end(outcome.and_then(Result::err)).await,
            }
        }
        Some(std::mem::take(&mut self.writer.events))
    }

    /// Ends it, since the store has it as cancelled or no longer has it.
    fn cancel(&mut self) -> Vec<Event> {
        self.reply = None;
        self.writer.cancel();
        std::mem::take(&mut self.writer.events)
    }

    async fn end(&mut self, failure: Option<ApiError>) {
        self.reply = None;
        if let Some(error) = &failure {
            self.writer.fail(error);
        }
        let Response { id, store, background, .. } = &self.writer.response;
        // A dead engine or a shutdown is not a background response's fault, so another server will run it.
        let is_left_to_retry = failure.is_some() && self.state.pipeline.has_stopped();
        let kept = match (store, background) {
            (true, true) if !is_left_to_retry => match self.state.store.end_response(id, &self.body()).await {
                Ok(false) => return self.writer.cancel(),
                kept => kept.map(drop),
            },
            (true, false) => self.insert(None).await,
            _ => Ok(()),
        };
        if let (Err(error), None) = (&kept, &failure) {
            self.writer.fail(error);
        }
        self.error = failure.or(kept.err());
        self.writer.emit_last_event();
    }

    /// Stores it as it stands. `request` is its request's body, if it has yet to run.
    pub(super) fn insert(&self, request: Option<&str>) -> impl Future<Output = Result<(), ApiError>> + Send {
        let Response { id, model, .. } = self.response();
        let body = self.body();
        let store = &self.state.store;
        let input = self.input.as_str();
        let parent = self.parent.as_ref();
        async move { store.insert_response(NewResponse { id, parent, model, input, body: &body, request }).await }
    }

    fn body(&self) -> String {
        serde_json::to_string(self.response()).expect("wire types are plain data")
    }
}
