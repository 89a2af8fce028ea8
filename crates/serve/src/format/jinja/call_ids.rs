//! Rewrites the ids of past calls for a model that knows only ids of one form.
//!
//! A client keeps the ids that it was given. The same history always gets the same new ids, so its prefix stays cached.

use std::collections::{HashMap, VecDeque};

use hilt_protocol::conversation::Message;

use crate::format::markup::indexed_id;

/// The scope within which `INDEX` counts calls, in Kimi's call ids of the form `functions.NAME:INDEX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CallIndex {
    /// The index counts all earlier calls in the conversation.
    InConversation,
    /// The index counts the earlier calls in the same turn. Kimi K2's first template numbers calls this way itself, and
    /// the results' ids must match.
    InTurn,
}

/// Rewrites the messages with Kimi's call ids. A result keeps its id if it matches no call in the latest turn that has
/// calls.
pub(super) fn with_indexed_ids(messages: &[Message], call_index: CallIndex) -> Vec<Message> {
    let mut messages = messages.to_vec();
    let mut index = 0;
    // Calls of one turn may share an id, and their results then come in order.
    let mut new_ids: HashMap<String, VecDeque<String>> = HashMap::new();
    for message in &mut messages {
        if !message.tool_calls.is_empty() {
            new_ids = HashMap::new();
        }
        if call_index == CallIndex::InTurn {
            index = 0;
        }
        for call in &mut message.tool_calls {
            let old_id = std::mem::replace(&mut call.id, indexed_id(&call.name, index));
            new_ids.entry(old_id).or_default().push_back(call.id.clone());
            index += 1;
        }
        if let Some(id) = &mut message.tool_call_id
            && let Some(new_id) = new_ids.get_mut(id).and_then(VecDeque::pop_front)
        {
            *id = new_id;
        }
    }
    messages
}

/// An id of nine letters and digits, as Mistral's are.
pub(super) fn short_id(id: &str) -> String {
    if id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return id.into();
    }
    // FNV-1a.
    let hash =
        id.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    let mut rng = fastrand::Rng::with_seed(hash);
    (0..9).map(|_| rng.alphanumeric()).collect()
}
