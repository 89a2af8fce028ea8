//! The tokens that each tenant has used, from when a job ends until they are in the store.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use chrono::{NaiveDate, Utc};

use super::usage::Usage;

/// The key that usage is aggregated by.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct UsageKey {
    pub(crate) tenant: String,
    /// In UTC.
    pub(crate) day: NaiveDate,
    pub(crate) model: String,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct UsageTotals {
    pub(crate) requests: usize,
    pub(crate) tokens: Usage,
}

#[derive(Default)]
pub(crate) struct UsageLedger(Mutex<BTreeMap<UsageKey, UsageTotals>>);

impl UsageLedger {
    pub(super) fn add_request(&self, tenant: &str, model: &str, tokens: Usage) {
        let key = UsageKey { tenant: tenant.into(), day: Utc::now().date_naive(), model: model.into() };
        self.add(key, UsageTotals { requests: 1, tokens });
    }

    /// Adds usage to the ledger. This is also used to put back usage that could not be stored.
    pub(crate) fn add(&self, key: UsageKey, more: UsageTotals) {
        let mut entries = self.entries();
        let totals = entries.entry(key).or_default();
        totals.requests += more.requests;
        totals.tokens += more.tokens;
    }

    /// Takes out all that it has, in the order of the keys.
    pub(crate) fn take(&self) -> BTreeMap<UsageKey, UsageTotals> {
        std::mem::take(&mut self.entries())
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<UsageKey, UsageTotals>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
