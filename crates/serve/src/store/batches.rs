//! Batches, as their clients see them.

use hilt_protocol::anthropic::batches::{BatchItem, RequestCounts};
use hilt_protocol::{ApiError, ErrorKind};
use sqlx::any::AnyRow;
use sqlx::{AssertSqlSafe, FromRow, Row, query, query_as, query_scalar};

use super::{Store, key, millis, new_id, now, timed};

/// Items in one INSERT, and results in one SELECT.
const ROWS_AT_ONCE: usize = 250;

/// Times are Unix milliseconds.
pub(crate) struct Batch {
    pub(crate) id: String,
    pub(crate) created_at: i64,
    pub(crate) expires_at: i64,
    pub(crate) canceled_at: Option<i64>,
    pub(crate) ended_at: Option<i64>,
    pub(crate) counts: RequestCounts,
}

impl FromRow<'_, AnyRow> for Batch {
    fn from_row(row: &AnyRow) -> sqlx::Result<Self> {
        Ok(Self {
            id: row.try_get("id")?,
            created_at: row.try_get("created_at")?,
            expires_at: row.try_get("expires_at")?,
            canceled_at: row.try_get("canceled_at")?,
            ended_at: row.try_get("ended_at")?,
            counts: RequestCounts {
                processing: row.try_get("processing")?,
                succeeded: row.try_get("succeeded")?,
                errored: row.try_get("errored")?,
                canceled: row.try_get("canceled")?,
                expired: row.try_get("expired")?,
            },
        })
    }
}

/// Where a page of the list, which has the newest first, is.
pub(crate) enum Cursor {
    Start,
    After(Batch),
    Before(Batch),
}

impl Store {
    pub(crate) async fn create_batch(&self, model: &str, items: &[BatchItem]) -> Result<Batch, ApiError> {
        let (database, id) = (self.database().await?, new_id("msgbatch"));
        let size = items.iter().map(|item| item.custom_id.len() + item.params.get().len()).sum::<usize>() as i64;
        let open = query_scalar("SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM batches WHERE ended_at IS NULL");
        let open: i64 = timed(open.fetch_one(&database.reader)).await?;
        if (open + size) as u64 > self.settings.max_bytes {
            let kind = if size as u64 > self.settings.max_bytes { ErrorKind::TooLarge } else { ErrorKind::Overloaded };
            return Err(ApiError::new(kind, "with this one, unfinished batches would pass store_config.max_size_mib"));
        }
        timed(async {
            let (mut transaction, now) = (database.writer.begin().await?, now());
            let insert = "INSERT INTO batches (id, model, size, created_at, expires_at, processing)
                VALUES ($1, $2, $3, $4, $5, $6)";
            let insert = query(insert).bind(&id).bind(model).bind(size).bind(now);
            insert
                .bind(now + millis(self.settings.batch_expiry))
                .bind(items.len() as i64)
                .execute(&mut *transaction)
                .await?;
            for (chunk, items) in items.chunks(ROWS_AT_ONCE).enumerate() {
                let rows = (0..items.len()).map(|row| format!("($1, $2 + {row}, ${}, ${})", 3 + 2 * row, 4 + 2 * row));
                let rows = rows.collect::<Vec<_>>().join(", ");
                let insert = format!("INSERT INTO batch_items (batch_id, ordinal, custom_id, params) VALUES {rows}");
                let insert = query(AssertSqlSafe(insert)).bind(&id).bind((chunk * ROWS_AT_ONCE) as i64);
                let insert =
                    items.iter().fold(insert, |insert, item| insert.bind(&item.custom_id).bind(item.params.get()));
                insert.execute(&mut *transaction).await?;
            }
            transaction.commit().await
        })
        .await?;
        self.count_written(size);
        let batch = self.batch(&id).await;
        self.has_new_batch.notify_one();
        batch
    }

    pub(crate) async fn batch(&self, id: &str) -> Result<Batch, ApiError> {
        let find = query_as("SELECT * FROM batches WHERE id = $1").bind(key(id));
        let batch = timed(find.fetch_optional(&self.database().await?.reader)).await?;
        batch.ok_or_else(|| ApiError::new(ErrorKind::NotFound, format!("no batch `{id}` is stored")))
    }

    /// Up to `limit` batches, newest first, and whether there are more further from the cursor.
    pub(crate) async fn batches(&self, cursor: &Cursor, limit: usize) -> Result<(Vec<Batch>, bool), ApiError> {
        const OLDER: &str =
            "SELECT * FROM batches WHERE (created_at, id) < ($1, $2) ORDER BY created_at DESC, id DESC LIMIT $3";
        const NEWER: &str = "SELECT * FROM batches WHERE (created_at, id) > ($1, $2) ORDER BY created_at, id LIMIT $3";
        let (sql, time, id) = match cursor {
            Cursor::Start => (OLDER, i64::MAX, ""),
            Cursor::After(batch) => (OLDER, batch.created_at, batch.id.as_str()),
            Cursor::Before(batch) => (NEWER, batch.created_at, batch.id.as_str()),
        };
        let list = query_as(sql).bind(time).bind(id).bind(limit as i64 + 1);
        let mut page: Vec<Batch> = timed(list.fetch_all(&self.database().await?.reader)).await?;
        let has_more = page.len() > limit;
        page.truncate(limit);
        if matches!(cursor, Cursor::Before(_)) {
            page.reverse();
        }
        Ok((page, has_more))
    }

    /// Items that a worker holds are left to it. The rest are canceled now.
    pub(crate) async fn cancel_batch(&self, id: &str) -> Result<Batch, ApiError> {
        let cancel = "UPDATE batches SET canceled_at = $2 WHERE id = $1 AND canceled_at IS NULL AND ended_at IS NULL";
        timed(query(cancel).bind(key(id)).bind(now()).execute(&self.database().await?.writer)).await?;
        self.close_batches().await?;
        self.batch(id).await
    }

    /// It must have ended.
    pub(crate) async fn delete_batch(&self, id: &str) -> Result<(), ApiError> {
        let delete = query("DELETE FROM batches WHERE id = $1 AND ended_at IS NOT NULL").bind(key(id));
        timed(delete.execute(&self.database().await?.writer)).await.map(drop)
    }

    /// The `custom_id` and the result of some items of an ended batch, from the one at `first`.
    pub(crate) async fn results(&self, id: &str, first: i64) -> Result<Vec<(String, String)>, ApiError> {
        let page =
            "SELECT custom_id, result FROM batch_items WHERE batch_id = $1 AND ordinal >= $2 ORDER BY ordinal LIMIT $3";
        let page = query_as(page).bind(id).bind(first).bind(ROWS_AT_ONCE as i64);
        timed(page.fetch_all(&self.database().await?.reader)).await
    }
}
