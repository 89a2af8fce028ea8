//! One response, from its request to the store.

use std::sync::Arc;

use hilt_protocol::ApiError;
use hilt_protocol::openai::responses::{CONTINUATION, Response, ResponseRequest, as_resource};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::context::{Context, Place, Writes, apply_store_switch};
use super::event::StreamEvent;
use super::writer::EventWriter;
use crate::http::{current_tenant, openai};
use crate::pipeline::{Prompt, Reply};
use crate::state::AppState;
use crate::store::{self, Addition, NewResponse, ResponseKey, StoredItem};
use crate::tenants::Tenant;

pub(super) struct Turn {
    pub(super) state: Arc<AppState>,
    tenant: Arc<Tenant>,
    pub(super) key: ResponseKey,
    /// `None` once the reply has ended.
    reply: Option<Reply>,
    writer: EventWriter,
    input: StoredInput,
    place: Place,
    error: Option<ApiError>,
    /// Whether the turn failed because of this server, and is left marked as running in the store for another server to
    /// retry.
    pub(super) is_left_to_retry: bool,
}

/// What a background response that is being run again keeps from its earlier runs.
pub(super) struct Resumed {
    pub(super) id: String,
    pub(super) created_at: i64,
    pub(super) next_sequence_number: i64,
}

/// A turn's items, in the forms that they are stored in.
struct StoredInput {
    /// The items as one JSON list, stored with the response.
    json: String,
    /// The items individually, if the turn will be added to a conversation.
    items: Vec<StoredItem>,
}

impl StoredInput {
    fn new(input: Vec<Value>, continues_last_message: bool, is_stored: bool, joins_conversation: bool) -> Self {
        let kept = input.into_iter().filter(|_| is_stored || joins_conversation);
        let mut resources: Vec<Value> = kept.map(|item| as_resource(item, || store::new_id("item"))).collect();
        let items = resources.iter().filter(|_| joins_conversation).cloned().map(StoredItem::new).collect();
        resources.extend(continues_last_message.then(|| json!({"type": CONTINUATION})));
        Self { json: Value::from(resources).to_string(), items }
    }
}

impl Turn {
    pub(super) async fn start(
        state: Arc<AppState>,
        mut request: ResponseRequest,
        resumed: Option<Resumed>,
    ) -> Result<Self, ApiError> {
        apply_store_switch(&state, &mut request.fields)?;
        let is_stored = request.fields.store != Some(false);
        if is_stored {
            let advise = |error: ApiError| ApiError::new(error.kind, format!("{error}; or send `store: false`"));
            state.store.check().await.map_err(advise)?;
        }
        // The response object reports `temperature` and `top_p`, so fill in the model's defaults now.
        let sampling = state.pipeline.sampling_defaults.resolve(&request.options);
        request.options.temperature = Some(sampling.temperature);
        request.options.top_p = Some(sampling.top_p);

        // A resumed response is already in the store. A response that is only prefilled here is stored by the
        // generation worker.
        let is_new = is_stored && resumed.is_none();
        let writes = Writes { to_chain: is_new, to_conversation: !request.options.is_context_only() };
        let (context, place) = Context::load(&state, request, writes).await?;
        let Resumed { id, created_at, next_sequence_number } = resumed.unwrap_or_else(|| Resumed {
            id: context.request.fields.request_id.clone().unwrap_or_else(|| store::new_id("resp")),
            created_at: store::now() / 1000,
            next_sequence_number: 0,
        });
        let tenant = current_tenant();
        let key = ResponseKey::new(&tenant, &id);

        let model = state.model_name.clone();
        let joins_conversation = place.conversation.is_some();
        let prepare = move || {
            let (conversation, toolbox) = context.to_conversation()?;
            let Context { request, input, .. } = context;
            let input = StoredInput::new(input, conversation.continue_final_message, is_stored, joins_conversation);
            let response = Response::new(id, model, created_at, &request, &toolbox);
            Ok::<_, ApiError>((request, conversation, input, EventWriter::new(response, toolbox, next_sequence_number)))
        };
        let (request, conversation, input, writer) = state.pipeline.offload(prepare).await??;
        if is_new || joins_conversation {
            let hold = place.parent.as_ref().map(|parent| &parent.hold).or(place.conversation.as_ref());
            state.store.check_room(&tenant, hold, input.json.len())?;
        }

        let mut job = openai::job(vec![Prompt::Chat { conversation, add_special_tokens: false }], &request.options);
        job.thinking_budget = request.conversation.thinking_budget();
        job.logprobs = request.fields.logprobs();
        let mut reply = state.pipeline.submit(job).await.map_err(in_own_words)?;
        reply.keep_in_memory();
        Ok(Self { state, tenant, key, reply: Some(reply), writer, input, place, error: None, is_left_to_retry: false })
    }

    pub(super) fn response(&self) -> &Response {
        &self.writer.response
    }

    /// Takes the error, if the turn has failed.
    pub(super) fn take_error(&mut self) -> Option<ApiError> {
        self.error.take()
    }

    /// The next events, or `None` after the last. A response is in the store before the event that says it has ended.
    pub(super) async fn next(&mut self) -> Option<Vec<StreamEvent>> {
        self.next_unless(std::future::pending(), None).await
    }

    /// Like `next`, but ends the turn if `cancelled` resolves while waiting for the model. `cancelled` is ignored while
    /// the response is being stored, since in the store a normal end looks like a cancellation.
    ///
    /// Returns no events if the model has produced nothing by the `deadline`.
    pub(super) async fn next_unless(
        &mut self,
        cancelled: impl Future<Output = ()>,
        deadline: Option<Instant>,
    ) -> Option<Vec<StreamEvent>> {
        let silent_at = deadline.unwrap_or_else(|| Instant::now() + self.state.settings.keep_alive);
        let mut cancelled = std::pin::pin!(cancelled);
        while self.writer.events.is_empty() {
            let reply = self.reply.as_mut()?;
            let next = tokio::select! {
                biased;
                () = &mut cancelled => return Some(self.cancel()),
                next = tokio::time::timeout_at(silent_at, reply.next()) => next,
            };
            match next {
                Err(_) if deadline.is_some() => break,
                // Send a real event, since Codex's idle timer ignores SSE comments.
                Err(_) => self.writer.keep_alive(),
                Ok(Some(Ok(delta))) => self.writer.push(delta, reply.usage(), self.state.pipeline.vocabulary()),
                Ok(outcome) => self.end(outcome.and_then(Result::err)).await,
            }
        }
        Some(std::mem::take(&mut self.writer.events))
    }

    /// Ends the turn because the store shows it as cancelled or deleted.
    fn cancel(&mut self) -> Vec<StreamEvent> {
        self.reply = None;
        self.writer.cancel();
        std::mem::take(&mut self.writer.events)
    }

    async fn end(&mut self, failure: Option<ApiError>) {
        self.reply = None;
        if let Some(error) = &failure {
            self.writer.fail(error);
        }
        // A dead engine or a shutdown is not a background response's fault, so another server will run it.
        self.is_left_to_retry = failure.is_some() && self.state.pipeline.has_stopped();
        let mut items = std::mem::take(&mut self.input.items);
        let addition = self.place.conversation.as_ref().filter(|_| failure.is_none()).map(|hold| {
            items.extend(self.writer.response.output.iter().map(|item| StoredItem::new(json!(item))));
            Addition { hold, items }
        });
        let store = &self.state.store;
        let kept = match (self.writer.response.store, self.writer.response.background, addition) {
            (true, true, _) if self.is_left_to_retry => Ok(()),
            (true, true, addition) => match store.end_response(&self.key, &self.body(), addition).await {
                Ok(false) => return self.writer.cancel(),
                kept => kept.map(drop),
            },
            (true, false, addition) => self.insert(None, addition).await,
            (false, _, Some(addition)) => store.add_turn(addition).await,
            (false, _, None) => Ok(()),
        };
        if let (Err(error), None) = (&kept, &failure) {
            self.writer.fail(error);
        }
        self.error = failure.or(kept.err());
        self.writer.emit_last_event();
    }

    /// Stores the response in its current state. `request` is the request body, if the response has yet to run.
    pub(super) fn insert<'a>(
        &'a self,
        request: Option<&'a str>,
        addition: Option<Addition<'a>>,
    ) -> impl Future<Output = Result<(), ApiError>> + Send + 'a {
        // A turn is not `Sync`, so the future borrows only what it needs.
        let Self { state, tenant, key, input, place, .. } = self;
        let model = self.response().model.as_str();
        let body = self.body();
        async move {
            let (parent, given) = (place.parent.as_ref(), place.given.as_ref());
            let response = NewResponse { tenant, key, parent, given, model, input: &input.json, body: &body, request };
            state.store.insert_response(response, addition).await
        }
    }

    fn body(&self) -> String {
        serde_json::to_string(self.response()).expect("wire types are plain data")
    }
}

/// Rewrites the field names in a prompt error to those of the Responses API.
pub(super) fn in_own_words(error: ApiError) -> ApiError {
    error.renamed("messages", "input").renamed(".function.", ".")
}
