//! Writes a new batch, a chunk at a time. Nobody can see it until its last chunk is in.

use hilt_protocol::ApiError;
use hilt_protocol::anthropic::batches::RequestCounts;

use super::file_batches::BatchSource;
use super::queue::BatchQueue;
use super::transaction::{Param, TIMEOUT, Transaction, failure};
use super::{Batch, BatchKind, Store, Unfinished, batches, chunk, millis, new_id, now};
use crate::tenants::Tenant;

pub(crate) struct NewItem {
    pub(crate) custom_id: String,
    pub(crate) params: Box<str>,
    /// The expected maximum size of the item's result.
    pub(crate) result_bytes: usize,
}

impl NewItem {
    fn size(&self) -> i64 {
        (self.custom_id.len() + self.params.len()) as i64
    }
}

/// The totals over all of a batch's items.
#[derive(Clone, Copy, Default)]
pub(crate) struct BatchTotals {
    pub(crate) items: usize,
    size: i64,
    /// The most space that the items take at any one time. An item's result replaces its params.
    peak_size: i64,
}

impl BatchTotals {
    pub(crate) fn add(&mut self, item: &NewItem) {
        self.items += 1;
        self.size += item.size();
        self.peak_size += (item.custom_id.len() + item.params.len().max(item.result_bytes)) as i64;
    }
}

pub(crate) struct NewBatch<'a> {
    pub(crate) tenant: &'a Tenant,
    /// Replicas that serve this model will run it.
    pub(crate) model: &'a str,
    pub(crate) totals: BatchTotals,
    /// Set for a batch of OpenAI's API.
    pub(crate) source: Option<&'a BatchSource>,
}

/// Writes a batch one item at a time. Dropping it before it is finished removes the batch.
pub(crate) struct BatchWriter<'a> {
    store: &'a Store,
    new: NewBatch<'a>,
    batch: Batch,
    /// The next chunk.
    pending: Vec<NewItem>,
    pending_bytes: i64,
    written: usize,
    unfinished: Unfinished<'a>,
}

impl Store {
    pub(crate) fn begin_batch<'a>(&'a self, new: NewBatch<'a>) -> BatchWriter<'a> {
        let created_at = now();
        let kind = if new.source.is_some() { BatchKind::File } else { BatchKind::Message };
        let processing = new.totals.items as i64;
        let batch = Batch {
            id: new_id(kind.id_prefix()),
            created_at,
            expires_at: created_at + millis(self.settings.batch_expiry),
            canceled_at: None,
            // A batch whose input file has errors has no items, so it ends at once.
            ended_at: (processing == 0).then_some(created_at),
            counts: RequestCounts { processing, succeeded: 0, errored: 0, canceled: 0, expired: 0 },
        };
        let unfinished = Unfinished { store: self, id: None };
        BatchWriter { store: self, new, batch, pending: Vec::new(), pending_bytes: 0, written: 0, unfinished }
    }

    /// Creates a Message Batch, whose items are all in memory.
    pub(crate) async fn create_batch(
        &self,
        tenant: &Tenant,
        model: &str,
        items: Vec<NewItem>,
    ) -> Result<Batch, ApiError> {
        let mut totals = BatchTotals::default();
        for item in &items {
            totals.add(item);
        }
        let mut writer = self.begin_batch(NewBatch { tenant, model, totals, source: None });
        for item in items {
            writer.add(item).await?;
        }
        writer.finish().await
    }
}

impl BatchWriter<'_> {
    pub(crate) async fn add(&mut self, item: NewItem) -> Result<(), ApiError> {
        let is_full = self.pending.len() == chunk::MAX_ROWS || self.pending_bytes + item.size() > chunk::MAX_BYTES;
        if is_full && !self.pending.is_empty() {
            self.flush(false).await?;
        }
        self.pending_bytes += item.size();
        self.pending.push(item);
        Ok(())
    }

    /// Makes the batch visible. It must have had as many items as its totals said.
    pub(crate) async fn finish(mut self) -> Result<Batch, ApiError> {
        if self.written + self.pending.len() != self.new.totals.items {
            return Err(ApiError::internal("the batch's items have changed since they were counted"));
        }
        self.flush(true).await?;
        self.store.count_written(self.size());
        self.store.has_new_batch.notify_one();
        Ok(self.batch)
    }

    fn size(&self) -> i64 {
        self.new.totals.size + self.new.source.map_or(0, BatchSource::size)
    }

    async fn flush(&mut self, is_last: bool) -> Result<(), ApiError> {
        let database = self.store.database().await?;
        let write = async {
            self.write_chunk(is_last).await?;
            self.unfinished.id = (!is_last).then(|| self.batch.id.clone());
            Ok::<_, ApiError>(())
        };
        database.bulk_write(write).await?;
        self.written += self.pending.len();
        self.pending.clear();
        self.pending_bytes = 0;
        Ok(())
    }

    async fn write_chunk(&self, is_last: bool) -> Result<(), ApiError> {
        let id = Param::from(&self.batch.id);
        let mut transaction = self.store.begin_write().await?;
        if self.written == 0 {
            self.insert_batch(&mut transaction).await?;
        } else {
            batches::lock(&self.batch.id, &mut transaction).await?;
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
        let mut params = vec![id, Param::from(self.written as i64)];
        for (offset, item) in self.pending.iter().enumerate() {
            rows.push(format!("($1, $2 + {offset}, {})", chunk::placeholders(params.len() + 1, 2)));
            params.extend([Param::from(&item.custom_id), Param::from(&*item.params)]);
        }
        if !rows.is_empty() {
            let insert =
                format!("INSERT INTO batch_items (batch_id, ordinal, custom_id, params) VALUES {}", rows.join(", "));
            transaction.execute(&insert, &params).await?;
        }
        transaction.commit().await
    }

    async fn insert_batch(&self, transaction: &mut Transaction) -> Result<(), ApiError> {
        let NewBatch { tenant, model, totals, source } = self.new;
        let Batch { id, created_at, expires_at, ended_at, counts, .. } = &self.batch;
        let queue = BatchQueue::new(tenant.name(), model, source.is_none());
        let insert = "INSERT INTO batches (id, model, size, created_at, expires_at, ended_at, processing)
            VALUES ($1, $2, $3, $4, $5, $6, $7)";
        let params = [
            Param::from(id),
            Param::from(&queue.name),
            self.size().into(),
            (*created_at).into(),
            (*expires_at).into(),
            (*ended_at).into(),
            counts.processing.into(),
        ];
        transaction.execute(insert, &params).await?;
        if !tenant.is_default() {
            let own = "INSERT INTO batch_owners (batch_id, tenant) VALUES ($1, $2)";
            transaction.execute(own, &[id.into(), tenant.name().into()]).await?;
        }
        if let Some(source) = source {
            source.insert(id, transaction).await?;
        }
        if totals.items > 0 {
            self.store.reserve(tenant, id, totals.peak_size + self.size() - totals.size, transaction).await?;
        }
        Ok(())
    }
}
