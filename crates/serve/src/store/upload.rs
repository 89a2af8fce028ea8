//! Writes a new batch, a chunk at a time. Nobody can see it until its last chunk is in.

use std::sync::PoisonError;

use hilt_protocol::ApiError;
use hilt_protocol::anthropic::batches::RequestCounts;

use super::transaction::{Param, TIMEOUT, Transaction, failure};
use super::{Batch, Store, batches, chunk, millis, new_id, now};

pub(crate) struct NewItem {
    pub(crate) custom_id: String,
    pub(crate) params: Box<str>,
    /// What its result is expected to take at most.
    pub(crate) result_bytes: usize,
}

impl NewItem {
    fn size(&self) -> i64 {
        (self.custom_id.len() + self.params.len()) as i64
    }

    /// Its result takes the place of its params.
    fn peak_size(&self) -> i64 {
        (self.custom_id.len() + self.params.len().max(self.result_bytes)) as i64
    }
}

/// A batch that is partly written. If its client leaves or a write fails, the next sweep removes it.
struct Unfinished<'a> {
    store: &'a Store,
    id: Option<String>,
}

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.id.take() {
            self.store.abandoned_batches.lock().unwrap_or_else(PoisonError::into_inner).push(id);
            self.store.sweep_is_due.notify_one();
        }
    }
}

impl Store {
    pub(crate) async fn create_batch(&self, model: &str, items: &[NewItem]) -> Result<Batch, ApiError> {
        let created_at = now();
        let batch = Batch {
            id: new_id("msgbatch"),
            created_at,
            expires_at: created_at + millis(self.settings.batch_expiry),
            canceled_at: None,
            ended_at: None,
            counts: RequestCounts { processing: items.len() as i64, succeeded: 0, errored: 0, canceled: 0, expired: 0 },
        };
        let database = self.database().await?;
        let mut unfinished = Unfinished { store: self, id: None };
        let mut written = 0;
        while written < items.len() {
            let end = written + chunk::len(items[written..].iter().map(NewItem::size));
            let write = async {
                self.write_chunk(&batch, model, items, written..end).await?;
                unfinished.id = (end < items.len()).then(|| batch.id.clone());
                Ok::<_, ApiError>(())
            };
            database.bulk_write(write).await?;
            written = end;
        }
        self.count_written(items.iter().map(NewItem::size).sum());
        self.has_new_batch.notify_one();
        Ok(batch)
    }

    async fn write_chunk(
        &self,
        batch: &Batch,
        model: &str,
        items: &[NewItem],
        range: std::ops::Range<usize>,
    ) -> Result<(), ApiError> {
        let id = Param::from(&batch.id);
        let mut transaction = self.begin_write().await?;
        let is_last = range.end == items.len();
        if range.start == 0 {
            self.insert_batch(batch, model, items, &mut transaction).await?;
        } else {
            batches::lock(&batch.id, &mut transaction).await?;
            let unhide = "DELETE FROM hidden_batches WHERE batch_id = $1 AND purge_at > 0";
            if transaction.execute(unhide, &[id]).await? == 0 {
                return Err(failure("writing the batch stalled, and it was given up"));
            }
        }
        if !is_last {
            // If this server dies before the next chunk, another removes what it has written.
            let hide = "INSERT INTO hidden_batches (batch_id, purge_at) VALUES ($1, $2)";
            transaction.execute(hide, &[id, (now() + millis(TIMEOUT)).into()]).await?;
        }

        let mut rows = Vec::new();
        let mut params = vec![id, Param::from(range.start as i64)];
        for (offset, item) in items[range].iter().enumerate() {
            rows.push(format!("($1, $2 + {offset}, {})", chunk::placeholders(params.len() + 1, 2)));
            params.extend([Param::from(&item.custom_id), Param::from(&*item.params)]);
        }
        let insert =
            format!("INSERT INTO batch_items (batch_id, ordinal, custom_id, params) VALUES {}", rows.join(", "));
        transaction.execute(&insert, &params).await?;
        transaction.commit().await
    }

    async fn insert_batch(
        &self,
        batch: &Batch,
        model: &str,
        items: &[NewItem],
        transaction: &mut Transaction,
    ) -> Result<(), ApiError> {
        let size: i64 = items.iter().map(NewItem::size).sum();
        let insert = "INSERT INTO batches (id, model, size, created_at, expires_at, processing)
            VALUES ($1, $2, $3, $4, $5, $6)";
        let params = [
            Param::from(&batch.id),
            model.into(),
            size.into(),
            batch.created_at.into(),
            batch.expires_at.into(),
            batch.counts.processing.into(),
        ];
        transaction.execute(insert, &params).await?;
        self.reserve(&batch.id, items.iter().map(NewItem::peak_size).sum(), transaction).await
    }
}
