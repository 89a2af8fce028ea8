//! Counts the choices that clients are waiting for, so that a full queue can refuse more.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::tenants::Tenant;

/// A handle to the queue's counters. Clones share them.
#[derive(Clone, Default)]
pub(super) struct Queue(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    total: usize,
    /// By the tenant's name.
    by_tenant: HashMap<String, usize>,
}

/// A job's places in a queue, which it gives up when this is dropped.
pub(super) struct Places {
    queue: Queue,
    tenant: Arc<Tenant>,
    choices: usize,
}

impl Queue {
    /// Reserves places for a job, or returns `None` if the queue is full. One free place admits a whole job, since a
    /// job with many choices could otherwise starve.
    ///
    /// Any tenant may fill the queue, but a tenant that holds less than its share is still admitted, so no tenant can
    /// lock out the others. The queue can therefore grow to twice its capacity.
    pub(super) fn join(&self, tenant: Arc<Tenant>, choices: usize, capacity: usize) -> Option<Places> {
        let mut counts = self.counts();
        let own = counts.by_tenant.get(tenant.name()).copied().unwrap_or(0);
        if counts.total >= capacity && own >= tenant.share_of(capacity) {
            return None;
        }
        counts.total += choices;
        counts.by_tenant.insert(tenant.name().into(), own + choices);
        Some(Places { queue: self.clone(), tenant, choices })
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Places {
    fn drop(&mut self) {
        let mut counts = self.queue.counts();
        counts.total -= self.choices;
        if let Some(own) = counts.by_tenant.get_mut(self.tenant.name()) {
            *own -= self.choices;
        }
    }
}
