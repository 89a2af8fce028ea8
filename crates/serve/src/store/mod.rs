//! The durable store of responses, conversations, files, batches and usage, on SQLite or PostgreSQL. Both run the same
//! SQL.
//!
//! Every method that takes a client-supplied id also takes the tenant, and never finds another tenant's data.
//!
//! A transaction starts by writing to its conversation's or batch's row. On PostgreSQL, that row lock serializes
//! replicas. Transactions stay small: work that grows with a batch or a conversation is split into [`chunk`]s.

mod batches;
mod chunk;
mod conversations;
mod database;
mod events;
mod file_batches;
mod file_writer;
mod files;
mod items;
mod leases;
mod queue;
mod quota;
mod response_key;
mod responses;
mod retention;
mod schema;
#[cfg(test)]
mod tests;
mod transaction;
mod turns;
mod upload;
mod usage;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use hilt_protocol::{ApiError, ErrorKind};
use tokio::sync::{Notify, OnceCell};

pub(crate) use self::batches::{Batch, BatchKind, Cursor};
pub(crate) use self::conversations::{ConversationEnd, ItemRange, StoredConversation, StoredItem};
use self::database::Database;
pub(crate) use self::events::{EventsStored, RunState, StoredEvents};
pub(crate) use self::file_batches::{BatchOutputs, BatchSource, FileBatch, UnfinalizedBatch};
pub(crate) use self::file_writer::{FileDetails, FileWriter};
pub(crate) use self::files::{FileFilter, StoredFile};
pub(crate) use self::items::{Item, ItemKey, ItemOutcome, ItemResult, ItemState};
use self::leases::Leases;
pub(crate) use self::queue::BatchQueue;
pub(crate) use self::response_key::ResponseKey;
pub(crate) use self::responses::{AbandonedResponse, Addition, History, NewResponse, Parent};
pub(crate) use self::transaction::is_failure;
use self::transaction::{Param, Row, Transaction};
pub(crate) use self::turns::TurnHold;
pub(crate) use self::upload::{BatchTotals, NewBatch, NewItem};
use crate::config::StoreSettings;
use crate::telemetry::UsageLedger;
use crate::tenants::{Tenant, Tenants};

pub(crate) struct Store {
    settings: StoreSettings,
    database: OnceCell<Database>,
    /// Bytes written since the last sweep.
    written: AtomicU64,
    sweep_is_due: Notify,
    /// The ids of batches and files that were left half written, for the next sweep.
    abandoned: Mutex<Vec<String>>,
    /// Held while usage is on its way from the ledger to the database.
    saving_usage: tokio::sync::Mutex<()>,
    leases: Arc<Leases>,
    /// Wakes this server's batch worker without waiting for its next poll.
    pub(crate) has_new_batch: Notify,
    /// Wakes the task that writes an ended batch's results to files.
    pub(crate) has_ended_batch: Notify,
}

/// A cleanup guard for a partly written batch or file. If the client disconnects or a write fails, the next sweep
/// removes the data.
struct Unfinished<'a> {
    store: &'a Store,
    id: Option<String>,
}

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.id.take() {
            self.store.abandoned.lock().unwrap_or_else(PoisonError::into_inner).push(id);
            self.store.sweep_is_due.notify_one();
        }
    }
}

impl Store {
    /// Opens the store. If the default store cannot be opened, each request that needs it tries again.
    pub(crate) async fn open(settings: &StoreSettings) -> anyhow::Result<Self> {
        let store = Self::unopened(settings.clone());
        match store.database().await {
            Ok(_) => {
                if let Some(location) = &settings.location {
                    tracing::info!("store: {location:?}");
                }
            }
            Err(error) if settings.is_required => return Err(error.into()),
            Err(error) => tracing::warn!("{error}; stored responses and batches will fail"),
        }
        Ok(store)
    }

    /// A store on which every operation fails, for work that must leave nothing behind.
    pub(crate) fn absent(settings: &StoreSettings) -> Self {
        Self::unopened(StoreSettings { location: None, ..settings.clone() })
    }

    fn unopened(settings: StoreSettings) -> Self {
        Self {
            settings,
            database: OnceCell::new(),
            written: AtomicU64::new(0),
            sweep_is_due: Notify::new(),
            abandoned: Mutex::default(),
            saving_usage: tokio::sync::Mutex::default(),
            leases: Arc::default(),
            has_new_batch: Notify::new(),
            has_ended_batch: Notify::new(),
        }
    }

    /// Sweeps, renews this server's leases, and saves its usage. It never returns.
    pub(crate) async fn run_maintenance(&self, tenants: &Tenants, ledger: &UsageLedger) {
        tokio::join!(self.sweep_regularly(tenants), self.renew_leases(), self.save_usage_regularly(ledger));
    }

    /// Whether the database has been opened. Background work waits for this, and leaves opening it to requests.
    pub(crate) fn is_open(&self) -> bool {
        self.database.initialized()
    }

    /// Fails unless it is open, or can be opened now.
    pub(crate) async fn check(&self) -> Result<(), ApiError> {
        self.database().await.map(drop)
    }

    async fn database(&self) -> Result<&Database, ApiError> {
        let unavailable = |cause: String| ApiError::new(ErrorKind::Unavailable, cause);
        let Some(location) = &self.settings.location else {
            return Err(unavailable("there is no store, since there is no home folder; see --store".into()));
        };
        let database = self.database.get_or_try_init(|| Database::open(location)).await;
        database.map_err(|cause| unavailable(format!("the store {location:?} cannot be opened: {cause:#}")))
    }

    async fn begin_write(&self) -> Result<Transaction, ApiError> {
        self.database().await?.begin_write().await
    }

    /// Runs one statement that writes, and gives the number of rows that it changed.
    async fn execute(&self, sql: &str, params: &[Param<'_>]) -> Result<u64, ApiError> {
        let mut transaction = self.begin_write().await?;
        let changed = transaction.execute(sql, params).await?;
        transaction.commit().await?;
        Ok(changed)
    }

    /// Runs one query that only reads.
    async fn fetch_all<T: Row>(&self, sql: &str, params: &[Param<'_>]) -> Result<Vec<T>, ApiError> {
        let mut transaction = self.database().await?.begin_read().await?;
        let rows = transaction.fetch_all(sql, params).await?;
        transaction.commit().await?;
        Ok(rows)
    }

    /// Like `fetch_all`, for a query that returns at most one row.
    async fn fetch_optional<T: Row>(&self, sql: &str, params: &[Param<'_>]) -> Result<Option<T>, ApiError> {
        Ok(self.fetch_all(sql, params).await?.pop())
    }

    fn max_bytes(&self) -> i64 {
        self.settings.max_bytes.try_into().unwrap_or(i64::MAX)
    }

    /// The part of the store that no other tenant can take from this one.
    fn share_bytes(&self, tenant: &Tenant) -> i64 {
        tenant.share_of(self.max_bytes() as usize).try_into().unwrap_or(i64::MAX)
    }

    fn count_written(&self, bytes: i64) {
        if self.written.fetch_add(bytes as u64, Ordering::Relaxed) + bytes as u64 > self.settings.max_bytes / 20 {
            self.sweep_is_due.notify_one();
        }
    }

    fn lease_end(&self) -> i64 {
        now() + millis(self.settings.lease)
    }
}

/// The limit on what a tenant stores, as an error names it.
fn limit_name(tenant: &Tenant) -> String {
    match tenant.has_neighbours() {
        true => format!("the share of store_config.max_size_mib that the tenant `{}` has", tenant.name()),
        false => "store_config.max_size_mib".into(),
    }
}

/// Generates an unguessable id. Between clients of one tenant, the id is an object's only access control.
pub(crate) fn new_id(prefix: &str) -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has randomness");
    format!("{prefix}_{:032x}", u128::from_le_bytes(bytes))
}

/// Sanitizes a client-supplied id for a query. An invalid id becomes empty: it matches nothing anyway, and PostgreSQL
/// rejects some text.
fn key(id: &str) -> &str {
    if hilt_protocol::is_id(id) { id } else { "" }
}

pub(crate) fn now() -> i64 {
    chrono::Utc::now().timestamp_millis()
}

fn millis(time: Duration) -> i64 {
    time.as_millis() as i64
}
