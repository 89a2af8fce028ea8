//! Renews the leases of the turns that this server is generating. They are renewed together, so the store's load barely
//! grows with their number.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hilt_protocol::ApiError;
use tokio::sync::Notify;

use super::transaction::Param;
use super::{Store, chunk, millis};

/// The longest time between renewals. A renewal is also how a server learns that a background response was cancelled.
const MAX_INTERVAL: Duration = Duration::from_secs(1);

/// The tables whose rows are leased. Each has the columns `id` and `leased_until`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Table {
    Responses,
    RunningTurns,
}

struct LeasedRow {
    table: Table,
    id: String,
    ended: Notify,
}

#[derive(Default)]
pub(super) struct Leases {
    next_key: AtomicU64,
    rows: Mutex<BTreeMap<u64, Arc<LeasedRow>>>,
}

/// A row's lease is renewed until this is dropped.
pub(crate) struct Lease {
    leases: Arc<Leases>,
    key: u64,
    row: Arc<LeasedRow>,
}

impl Leases {
    /// Starts renewing a row's lease. The row must already be in the database.
    pub(super) fn keep(self: &Arc<Self>, table: Table, id: &str) -> Lease {
        let key = self.next_key.fetch_add(1, Ordering::Relaxed);
        let row = Arc::new(LeasedRow { table, id: id.into(), ended: Notify::new() });
        self.rows().insert(key, Arc::clone(&row));
        Lease { leases: Arc::clone(self), key, row }
    }

    pub(super) fn is_kept(&self, id: &str) -> bool {
        self.rows().values().any(|row| row.id == id)
    }

    fn rows(&self) -> MutexGuard<'_, BTreeMap<u64, Arc<LeasedRow>>> {
        self.rows.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Lease {
    pub(super) fn id(&self) -> &str {
        &self.row.id
    }

    /// Waits until the row has ended or has been deleted, by any server.
    pub(crate) async fn ended(&self) {
        self.row.ended.notified().await;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.leases.rows().remove(&self.key);
    }
}

impl Store {
    /// Renews this server's leases periodically. Never returns.
    pub(super) async fn renew_leases(&self) {
        loop {
            tokio::time::sleep(MAX_INTERVAL.min(self.settings.lease / 4)).await;
            for table in [Table::Responses, Table::RunningTurns] {
                let rows: Vec<_> = self.leases.rows().values().filter(|row| row.table == table).cloned().collect();
                for rows in rows.chunks(chunk::MAX_ROWS) {
                    if let Err(error) = self.renew(table, rows).await {
                        tracing::debug!("leases were not renewed: {error}");
                    }
                }
            }
        }
    }

    async fn renew(&self, table: Table, rows: &[Arc<LeasedRow>]) -> Result<(), ApiError> {
        let table = match table {
            Table::Responses => "responses",
            Table::RunningTurns => "running_turns",
        };
        let ids: Vec<Param<'_>> = rows.iter().map(|row| Param::from(&row.id)).collect();
        let listed = chunk::placeholders(1, ids.len());
        let find = format!("SELECT id, leased_until FROM {table} WHERE leased_until IS NOT NULL AND id IN ({listed})");
        let running: Vec<(String, i64)> = self.fetch_all(&find, &ids).await?;

        let running_ids: HashSet<&String> = running.iter().map(|(id, _)| id).collect();
        for row in rows.iter().filter(|row| !running_ids.contains(&row.id)) {
            row.ended.notify_one();
        }

        // SQLite rewrites a whole row, request and all, so a lease that is still fresh is left alone.
        let lease_end = self.lease_end();
        let fresh = lease_end - millis(self.settings.lease / 5);
        let mut params = vec![Param::from(lease_end)];
        params.extend(running.iter().filter(|(_, until)| *until < fresh).map(|(id, _)| Param::from(id)));
        if params.len() > 1 {
            let listed = chunk::placeholders(2, params.len() - 1);
            let renew =
                format!("UPDATE {table} SET leased_until = $1 WHERE leased_until IS NOT NULL AND id IN ({listed})");
            self.execute(&renew, &params).await?;
        }
        Ok(())
    }
}
