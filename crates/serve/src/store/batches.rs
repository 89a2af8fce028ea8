//! Batches, as their clients see them.

use hilt_protocol::anthropic::batches::RequestCounts;
use hilt_protocol::{ApiError, ErrorKind};

use super::transaction::{Param, Transaction};
use super::{Store, chunk, key, quota};
use crate::tenants::Tenant;

/// A batch that is neither being written nor being deleted.
pub(super) const IS_VISIBLE: &str = "id NOT IN (SELECT batch_id FROM hidden_batches)";

/// Selects [`BatchRow`]s.
const SELECT_BATCHES: &str = "SELECT id, created_at, expires_at, canceled_at, ended_at,
    processing, succeeded, errored, canceled, expired FROM owned_batches";

type BatchRow = (String, i64, i64, Option<i64>, Option<i64>, i64, i64, i64, i64, i64);

/// The API that a batch belongs to. Each API sees only its own batches.
#[derive(Clone, Copy)]
pub(crate) enum BatchKind {
    /// Anthropic's.
    Message,
    /// OpenAI's.
    File,
}

impl BatchKind {
    pub(super) fn id_prefix(self) -> &'static str {
        match self {
            Self::Message => "msgbatch",
            Self::File => "batch",
        }
    }

    /// Selects the batches of this kind that the tenant `$1` can see.
    fn select(self) -> String {
        format!("{SELECT_BATCHES} WHERE tenant = $1 AND id LIKE '{}%' AND {IS_VISIBLE}", self.id_prefix())
    }
}

/// Times are Unix milliseconds.
pub(crate) struct Batch {
    pub(crate) id: String,
    pub(crate) created_at: i64,
    pub(crate) expires_at: i64,
    pub(crate) canceled_at: Option<i64>,
    pub(crate) ended_at: Option<i64>,
    pub(crate) counts: RequestCounts,
}

impl From<BatchRow> for Batch {
    fn from(row: BatchRow) -> Self {
        let (id, created_at, expires_at, canceled_at, ended_at, processing, succeeded, errored, canceled, expired) =
            row;
        let counts = RequestCounts { processing, succeeded, errored, canceled, expired };
        Self { id, created_at, expires_at, canceled_at, ended_at, counts }
    }
}

/// The position of a page in the list of batches, which is ordered newest first.
pub(crate) enum Cursor {
    Start,
    After(Batch),
    Before(Batch),
}

pub(super) async fn lock(batch_id: &str, transaction: &mut Transaction) -> Result<(), ApiError> {
    transaction.execute("UPDATE batches SET size = size WHERE id = $1", &[batch_id.into()]).await.map(drop)
}

impl Store {
    pub(crate) async fn batch(&self, tenant: &Tenant, kind: BatchKind, id: &str) -> Result<Batch, ApiError> {
        let find = format!("{} AND id = $2", kind.select());
        let row: Option<BatchRow> = self.fetch_optional(&find, &[tenant.name().into(), key(id).into()]).await?;
        row.map(Batch::from).ok_or_else(|| ApiError::new(ErrorKind::NotFound, format!("no batch `{id}` is stored")))
    }

    /// Up to `limit` batches, newest first, and whether there are more further from the cursor.
    pub(crate) async fn batches(
        &self,
        tenant: &Tenant,
        kind: BatchKind,
        cursor: &Cursor,
        limit: usize,
    ) -> Result<(Vec<Batch>, bool), ApiError> {
        const OLDER: &str = "(created_at, id) < ($2, $3) ORDER BY created_at DESC, id DESC";
        const NEWER: &str = "(created_at, id) > ($2, $3) ORDER BY created_at, id";
        let (range, time, id) = match cursor {
            Cursor::Start => (OLDER, i64::MAX, ""),
            Cursor::After(batch) => (OLDER, batch.created_at, batch.id.as_str()),
            Cursor::Before(batch) => (NEWER, batch.created_at, batch.id.as_str()),
        };
        let list = format!("{} AND {range} LIMIT $4", kind.select());
        let params = [tenant.name().into(), time.into(), id.into(), (limit as i64 + 1).into()];
        let rows: Vec<BatchRow> = self.fetch_all(&list, &params).await?;
        let has_more = rows.len() > limit;
        let mut page: Vec<Batch> = rows.into_iter().take(limit).map(Batch::from).collect();
        if matches!(cursor, Cursor::Before(_)) {
            page.reverse();
        }
        Ok((page, has_more))
    }

    /// Deletes a batch, which must have ended.
    pub(crate) async fn delete_batch(&self, batch: &Batch) -> Result<(), ApiError> {
        self.remove_batch_if(&batch.id, "ended_at IS NOT NULL").await.map(drop)
    }

    /// Removes a batch if its row meets the SQL `condition`, and gives whether it did.
    ///
    /// The batch is hidden at once, and then deleted a chunk at a time. If that is cut short, a sweep finishes it.
    pub(super) async fn remove_batch_if(&self, id: &str, condition: &str) -> Result<bool, ApiError> {
        let mut transaction = self.begin_write().await?;
        lock(id, &mut transaction).await?;
        let hide = format!(
            "INSERT INTO hidden_batches (batch_id, purge_at) SELECT id, 0 FROM batches WHERE id = $1 AND {condition}
            ON CONFLICT (batch_id) DO UPDATE SET purge_at = 0"
        );
        if transaction.execute(&hide, &[id.into()]).await? == 0 {
            return Ok(false);
        }
        quota::release(id, &mut transaction).await?;
        transaction.commit().await?;

        self.delete_items(id).await?;
        self.execute("DELETE FROM batches WHERE id = $1", &[id.into()]).await?;
        Ok(true)
    }

    pub(super) async fn delete_items(&self, id: &str) -> Result<(), ApiError> {
        let database = self.database().await?;
        let mut first = 0;
        while let Some(last) = self.end_of_chunk(id, first).await? {
            let delete = "DELETE FROM batch_items WHERE batch_id = $1 AND ordinal BETWEEN $2 AND $3";
            database.bulk_write(self.execute(delete, &[id.into(), first.into(), last.into()])).await?;
            first = last + 1;
        }
        Ok(())
    }

    /// The `custom_id` and result of each item in the chunk that starts at ordinal `first`, for an ended batch. Empty
    /// if that item has been deleted.
    pub(crate) async fn results(&self, id: &str, first: i64) -> Result<Vec<(String, String)>, ApiError> {
        let Some(last) = self.end_of_chunk(id, first).await? else { return Ok(Vec::new()) };
        let page = "SELECT custom_id, result FROM batch_items
            WHERE batch_id = $1 AND ordinal BETWEEN $2 AND $3 ORDER BY ordinal";
        let page = self.fetch_all(page, &[id.into(), first.into(), last.into()]).await?;
        let is_whole = page.len() as i64 == last - first + 1;
        Ok(if is_whole { page } else { Vec::new() })
    }

    /// Once its results have been read, a batch may be dropped to make room.
    pub(crate) async fn mark_results_read(&self, id: &str) -> Result<(), ApiError> {
        let mut transaction = self.begin_write().await?;
        lock(id, &mut transaction).await?;
        quota::release(id, &mut transaction).await?;
        transaction.commit().await
    }

    /// The last ordinal of the chunk of items that starts at `first`, unless there are no more.
    async fn end_of_chunk(&self, id: &str, first: i64) -> Result<Option<i64>, ApiError> {
        let sizes = "SELECT ordinal, CAST(COALESCE(octet_length(result), octet_length(params)) AS BIGINT)
            FROM batch_items WHERE batch_id = $1 AND ordinal >= $2 ORDER BY ordinal LIMIT $3";
        let params: [Param<'_>; 3] = [id.into(), first.into(), (chunk::MAX_ROWS as i64).into()];
        let sizes: Vec<(i64, i64)> = self.fetch_all(sizes, &params).await?;
        Ok(chunk::first(sizes).last().map(|(ordinal, _)| *ordinal))
    }
}
