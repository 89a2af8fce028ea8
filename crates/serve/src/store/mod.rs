//! The durable store of responses and batches, on SQLite or PostgreSQL. Both run the same SQL.
//!
//! A transaction starts with a write to the row that it is about, a conversation's or a batch's. That lock orders
//! replicas on PostgreSQL. No transaction is large: whatever grows with a batch or a conversation goes in [`chunk`]s.

mod batches;
mod chunk;
mod database;
mod items;
mod leases;
mod quota;
mod responses;
mod retention;
mod schema;
#[cfg(test)]
mod tests;
mod transaction;
mod upload;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hilt_protocol::{ApiError, ErrorKind};
use tokio::sync::{Notify, OnceCell};

pub(crate) use self::batches::{Batch, Cursor};
use self::database::Database;
pub(crate) use self::items::{Item, ItemKey, ItemOutcome, ItemResult, ItemState};
use self::leases::Leases;
pub(crate) use self::responses::{AbandonedResponse, History, NewResponse, Parent};
use self::transaction::{Param, Row, Transaction};
pub(crate) use self::upload::NewItem;
use crate::config::StoreSettings;

pub(crate) struct Store {
    settings: StoreSettings,
    database: OnceCell<Database>,
    /// Bytes written since the last sweep.
    written: AtomicU64,
    sweep_is_due: Notify,
    /// The ids of batches that were left half written, for the next sweep.
    abandoned_batches: Mutex<Vec<String>>,
    leases: Arc<Leases>,
    /// Spares this server's worker the wait for its next look.
    pub(crate) has_new_batch: Notify,
}

impl Store {
    /// A default store that cannot be opened is tried again by each request that needs it.
    pub(crate) async fn open(settings: &StoreSettings) -> anyhow::Result<Self> {
        let store = Self {
            settings: settings.clone(),
            database: OnceCell::new(),
            written: AtomicU64::new(0),
            sweep_is_due: Notify::new(),
            abandoned_batches: Mutex::default(),
            leases: Arc::default(),
            has_new_batch: Notify::new(),
        };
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

    /// Sweeps, and renews this server's leases. It never returns.
    pub(crate) async fn run_maintenance(&self) {
        tokio::join!(self.sweep_regularly(), self.renew_leases());
    }

    /// Background work waits for this, and leaves the opening to requests.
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

    /// The same for a query that gives one row at most.
    async fn fetch_optional<T: Row>(&self, sql: &str, params: &[Param<'_>]) -> Result<Option<T>, ApiError> {
        Ok(self.fetch_all(sql, params).await?.pop())
    }

    fn max_bytes(&self) -> i64 {
        self.settings.max_bytes.try_into().unwrap_or(i64::MAX)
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

/// An id that cannot be guessed, since it is all that guards what it names.
pub(crate) fn new_id(prefix: &str) -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has randomness");
    format!("{prefix}_{:032x}", u128::from_le_bytes(bytes))
}

/// An id from a client, as a query can take it. PostgreSQL refuses some text, which names nothing anyway.
fn key(id: &str) -> &str {
    if hilt_protocol::is_id(id) { id } else { "" }
}

pub(crate) fn now() -> i64 {
    chrono::Utc::now().timestamp_millis()
}

fn millis(time: Duration) -> i64 {
    time.as_millis() as i64
}
