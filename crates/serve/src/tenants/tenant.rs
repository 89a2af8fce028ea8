//! One tenant.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::rate_limit::{Allowance, RateLimited, TokenBucket};
use crate::config::{DEFAULT_TENANT, TenantSettings};

pub(crate) struct Tenant {
    settings: TenantSettings,
    for_executor: hilt_executor::Tenant,
    /// The tenant's weight divided by the sum of all weights. It is guaranteed this fraction of the queue, the memory
    /// for request bodies and the store.
    share: f64,
    /// The tenant's current usage, which is preserved across reloads.
    consumption: Arc<Consumption>,
}

#[derive(Default)]
struct Consumption {
    requests: Mutex<TokenBucket>,
    tokens: Mutex<TokenBucket>,
    /// What its requests hold of `max_buffered_mib`.
    buffered_bytes: AtomicUsize,
}

impl Tenant {
    /// `before` is the tenant that had this name until a reload.
    pub(super) fn new(settings: TenantSettings, share: f64, before: Option<&Self>) -> Self {
        Self {
            for_executor: hilt_executor::Tenant::new(settings.name.as_str(), settings.weight),
            settings,
            share,
            consumption: before.map(|before| Arc::clone(&before.consumption)).unwrap_or_default(),
        }
    }

    /// The default tenant with no limits, used for the server's own work such as health probes.
    pub(crate) fn unlimited() -> Arc<Self> {
        static UNLIMITED: LazyLock<Arc<Tenant>> =
            LazyLock::new(|| Arc::new(Tenant::new(TenantSettings::unlimited(), 1.0, None)));
        Arc::clone(&UNLIMITED)
    }

    pub(crate) fn name(&self) -> &str {
        &self.settings.name
    }

    pub(crate) fn is_default(&self) -> bool {
        self.name() == DEFAULT_TENANT
    }

    pub(crate) fn for_executor(&self) -> hilt_executor::Tenant {
        self.for_executor.clone()
    }

    /// Whether other tenants have shares too.
    pub(crate) fn has_neighbours(&self) -> bool {
        self.share < 1.0
    }

    /// The tenant's share of `total`, rounded up so that every tenant gets some.
    pub(crate) fn share_of(&self, total: usize) -> usize {
        (total as f64 * self.share).ceil() as usize
    }

    /// Whether the tenant may use the model or adapter with this served name.
    pub(crate) fn may_use(&self, name: &str) -> bool {
        self.settings.models.as_ref().is_none_or(|allowed| allowed.iter().any(|allowed| allowed == name))
    }

    pub(crate) fn may_use_any_model(&self) -> bool {
        self.settings.models.is_none()
    }

    /// Caps a requested priority at the tenant's maximum.
    pub(crate) fn capped_priority(&self, priority: f32) -> f32 {
        self.settings.max_priority.filter(|&most| priority > most).unwrap_or(priority)
    }

    /// Derives from the request's salt a cache salt that isolates this tenant's cached prefixes from other tenants.
    ///
    /// The default tenant's salt is unchanged, unless it starts like a derived salt and so could impersonate another
    /// tenant's.
    pub(crate) fn salted(&self, cache_salt: Option<String>) -> Option<String> {
        const MARK: char = '\0';
        if self.is_default() && !cache_salt.as_ref().is_some_and(|salt| salt.starts_with(MARK)) {
            return cache_salt;
        }
        let own = cache_salt.map(|salt| format!("{MARK}{salt}")).unwrap_or_default();
        Some(format!("{MARK}{}{own}", self.name()))
    }

    /// Counts a request against the rate limit, or rejects it. A request is also rejected here if the token limit is
    /// exhausted, before it costs any work.
    pub(crate) fn take_request(&self) -> Result<(), RateLimited> {
        self.take_tokens(0)?;
        let Some(limit) = self.settings.requests_per_minute else { return Ok(()) };
        let taken = lock(&self.consumption.requests).take(1, limit, Instant::now());
        taken.map_err(|wait| RateLimited::new(self.name(), "requests", limit, wait))
    }

    /// Counts a prompt's tokens, unless they are over the limit.
    pub(crate) fn take_tokens(&self, tokens: usize) -> Result<(), RateLimited> {
        let Some(limit) = self.settings.tokens_per_minute else { return Ok(()) };
        let taken = lock(&self.consumption.tokens).take(tokens, limit, Instant::now());
        taken.map_err(|wait| RateLimited::new(self.name(), "tokens", limit, wait))
    }

    /// Counts tokens that have been generated. A reply is never cut off, so they may put the tenant in debt.
    pub(crate) fn charge_tokens(&self, tokens: usize) {
        if let Some(limit) = self.settings.tokens_per_minute {
            lock(&self.consumption.tokens).charge(tokens, limit, Instant::now());
        }
    }

    /// What is left of its requests, if they are limited.
    pub(crate) fn request_allowance(&self) -> Option<Allowance> {
        let limit = self.settings.requests_per_minute?;
        Some(lock(&self.consumption.requests).allowance(limit, Instant::now()))
    }

    /// The tenant's remaining token allowance, if tokens are limited.
    pub(crate) fn token_allowance(&self) -> Option<Allowance> {
        let limit = self.settings.tokens_per_minute?;
        Some(lock(&self.consumption.tokens).allowance(limit, Instant::now()))
    }

    pub(crate) fn buffered_bytes(&self) -> usize {
        self.consumption.buffered_bytes.load(Ordering::Relaxed)
    }

    pub(crate) fn add_buffered_bytes(&self, bytes: usize) {
        self.consumption.buffered_bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    pub(crate) fn remove_buffered_bytes(&self, bytes: usize) {
        self.consumption.buffered_bytes.fetch_sub(bytes, Ordering::Relaxed);
    }
}

fn lock(bucket: &Mutex<TokenBucket>) -> MutexGuard<'_, TokenBucket> {
    bucket.lock().unwrap_or_else(PoisonError::into_inner)
}
