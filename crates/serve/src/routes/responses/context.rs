//! Gathers all that a request gives the model: its own items, and those that it names in the store.

use hilt_protocol::ApiError;
use hilt_protocol::conversation::Conversation;
use hilt_protocol::openai::responses::{ResponseFields, ResponseRequest, Toolbox};
use serde_json::Value;

use super::history::{self, Earlier};
use crate::http::{blame, current_tenant};
use crate::state::AppState;
use crate::store::{ConversationEnd, Parent, ResponseKey, TurnHold};

/// The stored objects that a turn will write to, which must not be dropped while it runs.
#[derive(Clone, Copy, Default)]
pub(super) struct Writes {
    pub(super) to_chain: bool,
    pub(super) to_conversation: bool,
}

/// A turn's links to stored responses and conversations.
#[derive(Default)]
pub(super) struct Place {
    /// The response that it continues, if it is to be stored after that one.
    pub(super) parent: Option<Parent>,
    /// The end of the Conversations API items that the turn receives as history.
    pub(super) given: Option<ConversationEnd>,
    /// Set if the turn will be added to that conversation.
    pub(super) conversation: Option<TurnHold>,
}

/// A request, with all its items.
pub(super) struct Context {
    pub(super) request: ResponseRequest,
    earlier: Earlier,
    /// This turn's own input items.
    pub(super) input: Vec<Value>,
    max_values: usize,
}

/// Rejects fields that need the store, if response storage is disabled.
pub(super) fn apply_store_switch(state: &AppState, fields: &mut ResponseFields) -> Result<(), ApiError> {
    if !state.settings.environment.disable_response_store {
        return Ok(());
    }
    let needs = [
        ("background", fields.background == Some(true)),
        ("previous_response_id", fields.previous_response_id.is_some()),
        ("conversation", fields.conversation_id().is_some()),
    ];
    if let Some((param, _)) = needs.iter().find(|need| need.1) {
        return Err(ApiError::invalid(param, STORE_IS_OFF));
    }
    fields.store = Some(false);
    Ok(())
}

pub(super) const STORE_IS_OFF: &str = "this server stores no responses (TRTLLM_RESPONSES_API_DISABLE_STORE)";

impl Context {
    pub(super) async fn load(
        state: &AppState,
        mut request: ResponseRequest,
        writes: Writes,
    ) -> Result<(Self, Place), ApiError> {
        let fields = &mut request.fields;
        let (earlier, place) = load_earlier(state, fields, writes).await.map_err(blame(fields.history_param()))?;
        if earlier.is_running {
            return Err(ApiError::invalid("previous_response_id", "that response has not ended"));
        }
        let mut input = fields.take_input();
        history::resolve_references(state, "input", &mut input).await?;
        Ok((Self { request, earlier, input, max_values: state.settings.limits.max_json_values }, place))
    }

    /// This takes long, and so runs on a text worker.
    pub(super) fn to_conversation(&self) -> Result<(Conversation, Toolbox), ApiError> {
        self.earlier.check_values(self.request.fields.history_param(), self.max_values)?;
        self.request.to_conversation(&self.earlier.items(true)?, &self.input)
    }
}

async fn load_earlier(state: &AppState, fields: &ResponseFields, writes: Writes) -> Result<(Earlier, Place), ApiError> {
    let tenant = current_tenant();
    let store = &state.store;
    if let Some(id) = &fields.previous_response_id {
        let key = ResponseKey::new(&tenant, id);
        let parent = if writes.to_chain { Some(store.hold_parent(&key).await?) } else { None };
        let earlier = history::load_chain(state, &key, state.settings.limits.max_history_bytes).await?;
        return Ok((earlier, Place { parent, ..Place::default() }));
    }
    let Some(id) = fields.conversation_id() else { return Ok(Default::default()) };
    let (conversation, hold) = match writes.to_conversation {
        true => store.hold_conversation(&tenant, id).await.map(|(conversation, hold)| (conversation, Some(hold)))?,
        false => (store.conversation(&tenant, id).await?, None),
    };
    let end = conversation.end();
    let earlier = history::load_conversation(state, &end).await?;
    Ok((earlier, Place { parent: None, given: Some(end), conversation: hold }))
}
