//! Keeps the adapters of the running sequences within the slots that the device has for them.

use std::collections::HashMap;

/// Tells one LoRA adapter from another.
pub(super) type AdapterId = [u8; 32];

/// How many running sequences have each adapter.
#[derive(Default)]
pub(super) struct AdapterUsers(HashMap<AdapterId, usize>);

impl AdapterUsers {
    pub(super) fn add(&mut self, adapter: Option<AdapterId>) {
        if let Some(adapter) = adapter {
            *self.0.entry(adapter).or_default() += 1;
        }
    }

    pub(super) fn remove(&mut self, adapter: Option<AdapterId>) {
        let Some(adapter) = adapter else { return };
        let users = self.0.get_mut(&adapter).expect("a running sequence's adapter is counted");
        *users -= 1;
        if *users == 0 {
            self.0.remove(&adapter);
        }
    }

    /// Whether the running sequences would still use at most `slots` adapters after adding a sequence with this one.
    pub(super) fn has_room_for(&self, adapter: Option<AdapterId>, slots: usize) -> bool {
        adapter.is_none_or(|adapter| self.0.len() < slots || self.0.contains_key(&adapter))
    }
}
