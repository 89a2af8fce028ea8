//! Enforces the store's age and size limits.
//!
//! A tenant's conversations may exceed its share while there is free space. When the store is full, space is reclaimed
//! from the tenants that are over their shares, so one tenant never evicts data that another holds within its share.

use std::collections::HashMap;
use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::time::Duration;

use hilt_protocol::ApiError;

use super::batches::IS_VISIBLE;
use super::transaction::Param;
use super::{Store, chunk, millis, now};
use crate::tenants::Tenants;

const MAX_INTERVAL: Duration = Duration::from_secs(60);

/// Selects eviction candidates at time `$1`, oldest first: everything older than `$2`, plus tenant `$3`'s data that may
/// be evicted early.
///
/// A background response whose server has died is kept for another server to take over, until it also exceeds the
/// maximum age.
const OLDEST: &str = "SELECT id, used_at, size, CAST('conversation' AS TEXT) FROM owned_conversations
        WHERE id NOT IN (SELECT conversation_id FROM running_turns WHERE leased_until > $1)
            AND id NOT IN (SELECT conversation_id FROM responses WHERE leased_until > $2)
            AND (used_at < $2 OR (tenant = $3 AND used_at < (SELECT MAX(used_at) FROM owned_conversations WHERE tenant = $3)))
    UNION ALL SELECT id, ended_at, size, CAST('batch' AS TEXT) FROM owned_batches
        WHERE ended_at IS NOT NULL AND id NOT IN (SELECT batch_id FROM hidden_batches)
            AND (ended_at < $2
                OR (tenant = $3 AND NOT EXISTS (SELECT 1 FROM batch_reservations WHERE batch_id = owned_batches.id)))
    ORDER BY 2 LIMIT 200";

impl Store {
    /// Sweeps every minute, and whenever a twentieth of the size has been written. It never returns.
    pub(super) async fn sweep_regularly(&self, tenants: &Tenants) {
        loop {
            self.written.store(0, Ordering::Relaxed);
            if self.is_open()
                && let Err(error) = self.sweep(tenants).await
            {
                tracing::warn!("old responses and batches were not dropped: {error}");
            }
            let _ =
                tokio::time::timeout(MAX_INTERVAL.min(self.settings.max_age / 2), self.sweep_is_due.notified()).await;
        }
    }

    async fn sweep(&self, tenants: &Tenants) -> Result<(), ApiError> {
        self.remove_leftovers().await?;
        self.drop_oldest(None, 0).await?;

        let counted = self.counted_bytes(tenants).await?;
        let mut excess = counted.values().sum::<i64>() - self.max_bytes();
        // A tenant that has been removed has no share.
        let share = |name: &str| tenants.listed(name).map_or(0, |tenant| self.share_bytes(&tenant));
        let mut overshoots: Vec<_> = counted.iter().map(|(name, bytes)| (bytes - share(name), name)).collect();
        overshoots.sort_unstable();
        while let Some((overshoot @ 1.., tenant)) = overshoots.pop().filter(|_| excess > 0) {
            excess -= self.drop_oldest(Some(tenant), overshoot.min(excess)).await?;
        }
        Ok(())
    }

    /// Drops whole conversations and ended batches, oldest first: all that exceed the maximum age, plus `wanted` bytes
    /// of this tenant's. Returns the bytes dropped.
    ///
    /// Running work is never dropped. An unread batch and a tenant's latest conversation are dropped only by age.
    async fn drop_oldest(&self, tenant: Option<&str>, wanted: i64) -> Result<i64, ApiError> {
        let cutoff = now() - millis(self.settings.max_age);
        let mut dropped = 0;
        loop {
            let oldest: Vec<(String, i64, i64, String)> =
                self.fetch_all(OLDEST, &[now().into(), cutoff.into(), tenant.into()]).await?;
            if oldest.is_empty() {
                return Ok(dropped);
            }
            for (id, time, size, kind) in oldest {
                if time >= cutoff && dropped >= wanted {
                    return Ok(dropped);
                }
                let was_dropped = match kind.as_str() {
                    "batch" => self.remove_batch_if(&id, "ended_at IS NOT NULL").await?,
                    _ => self.drop_conversation(&id, time, size).await?,
                };
                if was_dropped {
                    dropped += size;
                }
            }
        }
    }

    /// Removes expired files, and the leftovers of dead servers and disconnected clients.
    async fn remove_leftovers(&self) -> Result<(), ApiError> {
        let mut transaction = self.begin_write().await?;
        transaction.execute("DELETE FROM workers WHERE alive_until < $1", &[now().into()]).await?;
        // Allow a grace period, so that a server that is merely late can still renew its lease.
        let long_ago = now() - millis(MAX_INTERVAL);
        transaction.execute("DELETE FROM running_turns WHERE leased_until < $1", &[long_ago.into()]).await?;
        transaction.commit().await?;

        let abandoned = std::mem::take(&mut *self.abandoned.lock().unwrap_or_else(PoisonError::into_inner));
        for id in abandoned {
            self.remove_batch_if(&id, "id IN (SELECT batch_id FROM hidden_batches)").await?;
            self.remove_file_if(&id, "is_hidden = 1").await?;
        }
        let overdue = format!("SELECT batch_id FROM hidden_batches WHERE purge_at < {}", now());
        for (id,) in self.fetch_all::<(String,)>(&overdue, &[]).await? {
            self.remove_batch_if(&id, &format!("id IN ({overdue})")).await?;
        }
        let has_expired = format!("expires_at <= {}", now());
        for (id,) in self.fetch_all::<(String,)>(&format!("SELECT id FROM files WHERE {has_expired}"), &[]).await? {
            self.remove_file_if(&id, &has_expired).await?;
        }
        self.recount_quota().await
    }

    /// The bytes that count towards the size limit, for each tenant. Batch results that overflow the quota for files
    /// and batches do not take space from conversations.
    async fn counted_bytes(&self, tenants: &Tenants) -> Result<HashMap<String, i64>, ApiError> {
        let sums = format!(
            "SELECT tenant, CAST(SUM(size) AS BIGINT), CAST(SUM(protected) AS BIGINT) FROM (
                SELECT tenant, size, 0 AS protected FROM owned_conversations
                UNION ALL SELECT tenant, size, size FROM files
                UNION ALL SELECT owned_batches.tenant, owned_batches.size,
                        CASE WHEN batch_id IS NULL THEN 0 ELSE owned_batches.size END
                    FROM owned_batches LEFT JOIN batch_reservations ON batch_id = id WHERE {IS_VISIBLE}
            ) AS stored GROUP BY tenant"
        );
        let sums: Vec<(String, i64, i64)> = self.fetch_all(&sums, &[]).await?;
        let counted = |(name, all, protected): (String, i64, i64)| {
            let room = tenants.listed(&name).map_or(0, |tenant| self.max_reserved_bytes(&tenant));
            (name, all - (protected - room).max(0))
        };
        Ok(sums.into_iter().map(counted).collect())
    }

    /// Drops a conversation. Returns false, and keeps it, if it has been used since `used_at`.
    async fn drop_conversation(&self, id: &str, used_at: i64, size: i64) -> Result<bool, ApiError> {
        if size <= chunk::MAX_BYTES {
            let delete = "DELETE FROM conversations WHERE id = $1 AND used_at = $2";
            let database = self.database().await?;
            return Ok(database.bulk_write(self.execute(delete, &[id.into(), used_at.into()])).await? > 0);
        }
        // A large conversation is deleted in chunks. Setting `used_at` to -1 blocks new turns, and makes any sweep pick
        // it first.
        let condemn = "UPDATE conversations SET used_at = -1 WHERE id = $1 AND used_at = $2";
        if self.execute(condemn, &[id.into(), used_at.into()]).await? == 0 {
            return Ok(false);
        }
        self.drop_condemned(id).await?;
        Ok(true)
    }

    /// Deletes a conversation whose `used_at` is -1.
    pub(super) async fn drop_condemned(&self, id: &str) -> Result<(), ApiError> {
        let database = self.database().await?;
        for table in ["responses", "conversation_items"] {
            loop {
                let sizes = format!("SELECT id, size FROM {table} WHERE conversation_id = $1 LIMIT $2");
                let sizes: Vec<(String, i64)> =
                    self.fetch_all(&sizes, &[id.into(), (chunk::MAX_ROWS as i64).into()]).await?;
                let rows = chunk::first(sizes);
                if rows.is_empty() {
                    break;
                }
                let mut params = vec![Param::from(id)];
                params.extend(rows.iter().map(|(id, _)| Param::from(id)));
                let listed = chunk::placeholders(2, rows.len());
                let delete = format!("DELETE FROM {table} WHERE conversation_id = $1 AND id IN ({listed})");
                database.bulk_write(self.execute(&delete, &params)).await?;
            }
        }
        self.execute("DELETE FROM conversations WHERE id = $1", &[id.into()]).await.map(drop)
    }
}
