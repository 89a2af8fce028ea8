//! Keeps the store within its age and its size.

use std::sync::atomic::Ordering;
use std::time::Duration;

use hilt_protocol::ApiError;
use sqlx::{query, query_as, query_scalar};

use super::{Store, millis, now, timed};

const MAX_INTERVAL: Duration = Duration::from_secs(60);

impl Store {
    /// Sweeps every minute, and whenever a twentieth of the size has been written. It never returns.
    pub(crate) async fn retain(&self) {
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

    /// Drops whole conversations and ended batches, oldest first. Nothing that is still running is dropped.
    async fn sweep(&self) -> Result<(), ApiError> {
        let database = self.database().await?;
        timed(query("DELETE FROM workers WHERE alive_until < $1").bind(now()).execute(&database.writer)).await?;
        let total = "SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT)
            FROM (SELECT size FROM conversations UNION ALL SELECT size FROM batches) AS everything";
        let total: i64 = timed(query_scalar(total).fetch_one(&database.reader)).await?;
        let mut excess = total.saturating_sub_unsigned(self.settings.max_bytes);
        let cutoff = now() - millis(self.settings.max_age);
        loop {
            let oldest = "SELECT id, used_at, size FROM conversations
                    WHERE id NOT IN (SELECT conversation_id FROM responses WHERE leased_until > $1)
                UNION ALL SELECT id, ended_at, size FROM batches WHERE ended_at IS NOT NULL
                ORDER BY 2 LIMIT 200";
            let oldest = query_as(oldest).bind(cutoff);
            let oldest: Vec<(String, i64, i64)> = timed(oldest.fetch_all(&database.reader)).await?;
            if oldest.is_empty() {
                return Ok(());
            }
            for (id, time, size) in oldest {
                if time >= cutoff && excess <= 0 {
                    return Ok(());
                }
                // A conversation that has just had another turn is spared.
                let delete = match id.starts_with("msgbatch_") {
                    true => "DELETE FROM batches WHERE id = $1 AND ended_at = $2",
                    false => "DELETE FROM conversations WHERE id = $1 AND used_at = $2",
                };
                let deleted = timed(query(delete).bind(id).bind(time).execute(&database.writer)).await?;
                excess = excess.saturating_sub(if deleted.rows_affected() > 0 { size } else { 0 });
            }
        }
    }
}
