//! The durable store of responses and batches, on SQLite or PostgreSQL. Both run the same SQL.
//!
//! A transaction starts with a write to the row that it is about, a conversation's or a batch's. That is all the
//! locking there is: it orders replicas on PostgreSQL, and SQLite never has to upgrade a reader.

mod batches;
mod database;
mod items;
mod responses;
mod retention;

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hilt_protocol::{ApiError, ErrorKind};
use tokio::sync::{Notify, OnceCell};

pub(crate) use self::batches::{Batch, Cursor};
use self::database::Database;
pub(crate) use self::items::{Item, ItemResult, Verdict};
pub(crate) use self::responses::{History, NewResponse};
use crate::config::StoreSettings;

/// A database that takes longer than this over anything counts as dead.
const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Store {
    settings: StoreSettings,
    database: OnceCell<Database>,
    /// Bytes written since the last sweep.
    written: AtomicU64,
    sweep_is_due: Notify,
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
            has_new_batch: Notify::new(),
        };
        match store.database().await {
            Ok(_) => settings.location.iter().for_each(|location| tracing::info!("store: {location:?}")),
            Err(error) if settings.is_required => return Err(error.into()),
            Err(error) => tracing::warn!("{error}; stored responses and batches will fail"),
        }
        Ok(store)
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

    fn count_written(&self, bytes: i64) {
        if self.written.fetch_add(bytes as u64, Ordering::Relaxed) + bytes as u64 > self.settings.max_bytes / 20 {
            self.sweep_is_due.notify_one();
        }
    }

    fn lease_end(&self) -> i64 {
        now() + millis(self.settings.lease)
    }
}

/// Runs some queries.
async fn timed<T>(work: impl Future<Output = sqlx::Result<T>>) -> Result<T, ApiError> {
    let cause = match tokio::time::timeout(TIMEOUT, work).await {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(sqlx::Error::PoolTimedOut)) => "its database cannot be reached, or is too busy".into(),
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("its database has not answered in {} seconds", TIMEOUT.as_secs()),
    };
    Err(ApiError::new(ErrorKind::Unavailable, format!("the store has failed: {cause}")))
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
