//! Keeps the store within its age and its size.

use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::time::Duration;

use hilt_protocol::ApiError;

use super::batches::IS_VISIBLE;
use super::transaction::Param;
use super::{Store, chunk, millis, now};

const MAX_INTERVAL: Duration = Duration::from_secs(60);

/// What may be dropped, oldest first, at the time `$1`. What is older than `$2` is past its age.
///
/// A background response whose server has gone waits for another until it is past its age too.
const OLDEST: &str = "SELECT id, used_at, size, CAST('conversation' AS TEXT) FROM conversations
        WHERE id NOT IN (SELECT conversation_id FROM running_turns WHERE leased_until > $1)
            AND id NOT IN (SELECT conversation_id FROM responses WHERE leased_until > $2)
            AND (used_at < $2 OR used_at < (SELECT MAX(used_at) FROM conversations))
    UNION ALL SELECT id, ended_at, size, CAST('batch' AS TEXT) FROM batches
        WHERE ended_at IS NOT NULL AND id NOT IN (SELECT batch_id FROM hidden_batches)
            AND (ended_at < $2 OR NOT EXISTS (SELECT 1 FROM batch_reservations WHERE batch_id = batches.id))
    ORDER BY 2 LIMIT 200";

impl Store {
    /// Sweeps every minute, and whenever a twentieth of the size has been written. It never returns.
    pub(super) async fn sweep_regularly(&self) {
        loop {
            self.written.store(0, Ordering::Relaxed);
            if self.is_open()
                && let Err(error) = self.sweep().await
            {
                tracing::warn!("old responses and batches were not dropped: {error}");
            }
            let _ =
                tokio::time::timeout(MAX_INTERVAL.min(self.settings.max_age / 2), self.sweep_is_due.notified()).await;
        }
    }

    /// Drops whole conversations and ended batches, oldest first.
    ///
    /// Nothing that is running is dropped. A batch that has not been read, and the latest conversation, go only by age.
    async fn sweep(&self) -> Result<(), ApiError> {
        self.remove_leftovers().await?;
        let mut excess = self.counted_bytes().await? - self.max_bytes();
        let cutoff = now() - millis(self.settings.max_age);
        loop {
            let oldest: Vec<(String, i64, i64, String)> =
                self.fetch_all(OLDEST, &[now().into(), cutoff.into()]).await?;
            if oldest.is_empty() {
                return Ok(());
            }
            for (id, time, size, kind) in oldest {
                if time >= cutoff && excess <= 0 {
                    return Ok(());
                }
                let was_dropped = match kind.as_str() {
                    "batch" => self.remove_batch_if(&id, "ended_at IS NOT NULL").await?,
                    _ => self.drop_conversation(&id, time, size).await?,
                };
                if was_dropped {
                    excess -= size;
                }
            }
        }
    }

    /// Removes what servers and clients that have gone left behind.
    async fn remove_leftovers(&self) -> Result<(), ApiError> {
        let mut transaction = self.begin_write().await?;
        transaction.execute("DELETE FROM workers WHERE alive_until < $1", &[now().into()]).await?;
        // A server that is only late can still renew its lease.
        let long_ago = now() - millis(MAX_INTERVAL);
        transaction.execute("DELETE FROM running_turns WHERE leased_until < $1", &[long_ago.into()]).await?;
        transaction.commit().await?;

        let abandoned = std::mem::take(&mut *self.abandoned_batches.lock().unwrap_or_else(PoisonError::into_inner));
        for id in abandoned {
            self.remove_batch_if(&id, "id IN (SELECT batch_id FROM hidden_batches)").await?;
        }
        let overdue = format!("SELECT batch_id FROM hidden_batches WHERE purge_at < {}", now());
        for (id,) in self.fetch_all::<(String,)>(&overdue, &[]).await? {
            self.remove_batch_if(&id, &format!("id IN ({overdue})")).await?;
        }
        self.recount_quota().await
    }

    /// The bytes that count towards the limit. Results that outgrow the room for batches do not take the
    /// conversations'.
    async fn counted_bytes(&self) -> Result<i64, ApiError> {
        let sums = format!(
            "SELECT (SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM conversations),
                CAST(COALESCE(SUM(batches.size), 0) AS BIGINT),
                CAST(COALESCE(SUM(CASE WHEN batch_id IS NOT NULL THEN batches.size END), 0) AS BIGINT)
            FROM batches LEFT JOIN batch_reservations ON batch_id = id WHERE {IS_VISIBLE}"
        );
        let sums: Option<(i64, i64, i64)> = self.fetch_optional(&sums, &[]).await?;
        let (conversations, batches, protected_batches) = sums.unwrap_or_default();
        let overflow = (protected_batches - self.max_batch_bytes()).max(0);
        Ok(conversations + batches - overflow)
    }

    /// False if it has been used since `used_at`.
    async fn drop_conversation(&self, id: &str, used_at: i64, size: i64) -> Result<bool, ApiError> {
        let database = self.database().await?;
        let delete = "DELETE FROM conversations WHERE id = $1 AND used_at = $2";
        if size <= chunk::MAX_BYTES {
            return Ok(database.bulk_write(self.execute(delete, &[id.into(), used_at.into()])).await? > 0);
        }
        // A large one goes a chunk at a time. With this time it takes no more turns, and is the first for any sweep.
        let condemn = "UPDATE conversations SET used_at = -1 WHERE id = $1 AND used_at = $2";
        if self.execute(condemn, &[id.into(), used_at.into()]).await? == 0 {
            return Ok(false);
        }
        loop {
            let sizes = "SELECT id, size FROM responses WHERE conversation_id = $1 LIMIT $2";
            let sizes: Vec<(String, i64)> =
                self.fetch_all(sizes, &[id.into(), (chunk::MAX_ROWS as i64).into()]).await?;
            let responses = chunk::first(sizes);
            if responses.is_empty() {
                self.execute(delete, &[id.into(), Param::from(-1)]).await?;
                return Ok(true);
            }
            let ids: Vec<Param<'_>> = responses.iter().map(|(id, _)| Param::from(id)).collect();
            let delete_some = format!("DELETE FROM responses WHERE id IN ({})", chunk::placeholders(1, ids.len()));
            database.bulk_write(self.execute(&delete_some, &ids)).await?;
        }
    }
}
