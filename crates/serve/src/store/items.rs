//! The items of batches, as workers see them.
//!
//! Leases normally keep two workers from running the same item, but can fail to, for example when a worker is frozen
//! for a while. The firm guarantee is that an item's result is written only once.

use std::collections::HashMap;

use hilt_protocol::ApiError;

use super::batches::{Batch, IS_VISIBLE, lock};
use super::queue::BatchQueue;
use super::transaction::{Param, Transaction};
use super::{Store, chunk, now, quota};

/// Matches an item that has no result and that no live worker holds at time `$1`. The calling worker `$2` never
/// reclaims its own items, even if its lease has expired.
const UNCLAIMED: &str = "result IS NULL AND (worker_id IS NULL
    OR (worker_id <> $2 AND worker_id NOT IN (SELECT id FROM workers WHERE alive_until > $1)))";

pub(crate) struct Item {
    pub(crate) item_key: ItemKey,
    /// The route that the item targets. `None` for an item of a Message Batch.
    pub(crate) endpoint: Option<String>,
    pub(crate) params: String,
    pub(crate) expires_at: i64,
}

/// An item's primary key.
pub(crate) struct ItemKey {
    pub(crate) batch_id: String,
    ordinal: i64,
}

pub(crate) struct ItemResult {
    pub(crate) item_key: ItemKey,
    pub(crate) outcome: ItemOutcome,
    /// The `result` of its line.
    pub(crate) json: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ItemOutcome {
    Succeeded,
    Errored,
    Canceled,
    Expired,
}

/// What has become of an item since a worker claimed it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ItemState {
    Held,
    /// The worker still holds the item, but its batch has been canceled.
    Canceled,
    /// The worker's lease ran out, and another has taken the item or ended it.
    Lost,
}

impl ItemOutcome {
    /// The result's `type`.
    pub(crate) fn name(self) -> &'static str {
        ["succeeded", "errored", "canceled", "expired"][self as usize]
    }
}

/// New results for one batch.
#[derive(Default)]
struct ResultCounts {
    by_outcome: [i64; 4],
    /// The bytes of the results, less those of the params that they replace.
    growth: i64,
}

impl ResultCounts {
    /// Adds the counts to the batch's row, ends the batch if no items remain, and commits.
    async fn commit(&self, store: &Store, batch_id: &str, mut transaction: Transaction) -> Result<(), ApiError> {
        let count = "UPDATE batches SET size = size + $2, processing = processing - $3,
                ended_at = CASE WHEN processing = $3 THEN $4 END,
                succeeded = succeeded + $5, errored = errored + $6, canceled = canceled + $7, expired = expired + $8
            WHERE id = $1 AND ended_at IS NULL RETURNING processing, size";
        let results: i64 = self.by_outcome.iter().sum();
        let mut params: Vec<Param<'_>> = vec![batch_id.into(), self.growth.into(), results.into(), now().into()];
        params.extend(self.by_outcome.map(Param::from));
        let Some((0, size)) = transaction.fetch_optional::<(i64, i64)>(count, &params).await? else {
            return transaction.commit().await;
        };
        quota::settle(batch_id, size, &mut transaction).await?;
        transaction.commit().await?;
        store.has_ended_batch.notify_one();
        Ok(())
    }
}

/// The ordinals and sizes of a locked batch's first unclaimed items: up to `most`, and one chunk at most.
async fn unclaimed(
    batch_id: &str,
    worker_id: &str,
    most: usize,
    transaction: &mut Transaction,
) -> Result<Vec<(i64, i64)>, ApiError> {
    let find = format!(
        "SELECT ordinal, CAST(octet_length(params) AS BIGINT) FROM batch_items
        WHERE {UNCLAIMED} AND batch_id = $3 ORDER BY ordinal LIMIT $4"
    );
    let most = most.min(chunk::MAX_ROWS) as i64;
    let items = transaction.fetch_all(&find, &[now().into(), worker_id.into(), batch_id.into(), most.into()]).await?;
    Ok(chunk::first(items))
}

/// An SQL condition that matches items with these ordinals. It adds a range, since with only the list PostgreSQL scans
/// all the items of a batch that it has not yet analyzed.
fn is_among(ordinals: impl Iterator<Item = i64> + Clone) -> String {
    let first = ordinals.clone().min().unwrap_or_default();
    let last = ordinals.clone().max().unwrap_or_default();
    let listed: Vec<String> = ordinals.map(|ordinal| ordinal.to_string()).collect();
    format!("ordinal BETWEEN {first} AND {last} AND ordinal IN ({})", listed.join(", "))
}

impl Store {
    /// Extends a worker's claim on its items by one lease period.
    pub(crate) async fn renew_worker(&self, worker_id: &str) -> Result<(), ApiError> {
        let mut transaction = self.begin_write().await?;
        self.renew_worker_in(worker_id, &mut transaction).await?;
        transaction.commit().await
    }

    async fn renew_worker_in(&self, worker_id: &str, transaction: &mut Transaction) -> Result<(), ApiError> {
        let renew =
            "INSERT INTO workers (id, alive_until) VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET alive_until = $2";
        transaction.execute(renew, &[worker_id.into(), self.lease_end().into()]).await.map(drop)
    }

    /// The queues that have a batch which is still to be run.
    pub(crate) async fn open_queues(&self) -> Result<Vec<BatchQueue>, ApiError> {
        let find = "SELECT DISTINCT model FROM batches WHERE ended_at IS NULL AND canceled_at IS NULL";
        Ok(self.fetch_all(find, &[]).await?.into_iter().map(|(name,)| BatchQueue::named(name)).collect())
    }

    /// Leases up to `most` items, and at most one chunk, from the queue's oldest batch with unclaimed items. The result
    /// is empty only if there are no such items.
    pub(crate) async fn claim(&self, worker_id: &str, queue: &BatchQueue, most: usize) -> Result<Vec<Item>, ApiError> {
        // This query skips only batches whose items are all running, so it skips at most one batch per sequence slot.
        let oldest = format!(
            "SELECT id, expires_at, (SELECT endpoint FROM file_batches WHERE batch_id = batches.id) FROM batches
            WHERE model = $3 AND ended_at IS NULL AND canceled_at IS NULL AND expires_at > $1 AND {IS_VISIBLE}
                AND (SELECT ordinal FROM batch_items WHERE {UNCLAIMED} AND batch_id = batches.id ORDER BY ordinal LIMIT 1)
                    IS NOT NULL
            ORDER BY created_at, id LIMIT 1"
        );
        loop {
            let batch =
                self.fetch_optional(&oldest, &[now().into(), worker_id.into(), Param::from(&queue.name)]).await?;
            let Some((batch_id, expires_at, endpoint)): Option<(String, i64, Option<String>)> = batch else {
                return Ok(Vec::new());
            };

            let mut transaction = self.begin_write().await?;
            let lock = "UPDATE batches SET size = size WHERE id = $1 AND canceled_at IS NULL";
            if transaction.execute(lock, &[Param::from(&batch_id)]).await? == 0 {
                continue;
            }
            let items = unclaimed(&batch_id, worker_id, most, &mut transaction).await?;
            if items.is_empty() {
                // Another worker was quicker.
                continue;
            }
            let take = format!(
                "UPDATE batch_items SET worker_id = $2 WHERE batch_id = $1 AND {} RETURNING ordinal, params",
                is_among(items.iter().map(|(ordinal, _)| *ordinal))
            );
            let taken: Vec<(i64, String)> =
                transaction.fetch_all(&take, &[Param::from(&batch_id), worker_id.into()]).await?;
            self.renew_worker_in(worker_id, &mut transaction).await?;
            transaction.commit().await?;
            let item = |(ordinal, params)| Item {
                item_key: ItemKey { batch_id: batch_id.clone(), ordinal },
                endpoint: endpoint.clone(),
                params,
                expires_at,
            };
            return Ok(taken.into_iter().map(item).collect());
        }
    }

    pub(crate) async fn item_state(&self, item_key: &ItemKey, worker_id: &str) -> Result<ItemState, ApiError> {
        let find = "SELECT canceled_at FROM batch_items JOIN batches ON batches.id = batch_id
            WHERE batch_id = $1 AND ordinal = $2 AND worker_id = $3";
        let params = [Param::from(&item_key.batch_id), item_key.ordinal.into(), worker_id.into()];
        Ok(match self.fetch_optional::<(Option<i64>,)>(find, &params).await? {
            Some((None,)) => ItemState::Held,
            Some((Some(_),)) => ItemState::Canceled,
            None => ItemState::Lost,
        })
    }

    /// Stores each result, unless its item already has one. After a failure, `results` holds those that may not have
    /// been stored.
    pub(crate) async fn record(&self, results: &mut Vec<ItemResult>) -> Result<(), ApiError> {
        results.sort_by(|a, b| a.item_key.batch_id.cmp(&b.item_key.batch_id));
        while let Some(first) = results.first() {
            let batch_id = &first.item_key.batch_id;
            let of_batch = results.iter().take_while(|result| result.item_key.batch_id == *batch_id);
            let count = chunk::len(of_batch.map(|result| result.json.len() as i64));
            self.record_chunk(batch_id, &results[..count]).await?;
            results.drain(..count);
        }
        Ok(())
    }

    async fn record_chunk(&self, batch_id: &str, results: &[ItemResult]) -> Result<(), ApiError> {
        let mut transaction = self.begin_write().await?;
        lock(batch_id, &mut transaction).await?;
        let open = format!(
            "SELECT ordinal, CAST(octet_length(params) AS BIGINT) FROM batch_items
            WHERE batch_id = $1 AND {} AND result IS NULL",
            is_among(results.iter().map(|result| result.item_key.ordinal))
        );
        let open: Vec<(i64, i64)> = transaction.fetch_all(&open, &[batch_id.into()]).await?;
        let mut params_bytes: HashMap<i64, i64> = open.into_iter().collect();

        let mut counts = ResultCounts::default();
        for ItemResult { item_key, outcome, json } in results {
            let Some(replaced) = params_bytes.remove(&item_key.ordinal) else { continue };
            let keep = "UPDATE batch_items SET result = $3, params = NULL, worker_id = NULL
                WHERE batch_id = $1 AND ordinal = $2";
            transaction.execute(keep, &[batch_id.into(), item_key.ordinal.into(), json.into()]).await?;
            counts.by_outcome[*outcome as usize] += 1;
            counts.growth += json.len() as i64 - replaced;
        }
        counts.commit(self, batch_id, transaction).await?;
        self.count_written(counts.growth.max(0));
        Ok(())
    }

    /// Cancels a batch. Unclaimed items are canceled now, and claimed items are left to their workers.
    pub(crate) async fn cancel_batch(&self, Batch { id, .. }: &Batch) -> Result<(), ApiError> {
        let cancel = "UPDATE batches SET canceled_at = COALESCE(canceled_at, $2)
            WHERE id = $1 AND ended_at IS NULL";
        if self.execute(cancel, &[id.into(), now().into()]).await? > 0 {
            self.close_batch(id, ItemOutcome::Canceled).await?;
        }
        Ok(())
    }

    /// Ends the unclaimed items of every batch that has been canceled or has expired, whatever its model.
    pub(crate) async fn close_batches(&self) -> Result<(), ApiError> {
        let due = format!(
            "SELECT id, canceled_at FROM batches
            WHERE ended_at IS NULL AND (canceled_at IS NOT NULL OR expires_at <= $1) AND {IS_VISIBLE}"
        );
        let due: Vec<(String, Option<i64>)> = self.fetch_all(&due, &[now().into()]).await?;
        for (batch_id, canceled_at) in due {
            let outcome = if canceled_at.is_some() { ItemOutcome::Canceled } else { ItemOutcome::Expired };
            self.close_batch(&batch_id, outcome).await?;
        }
        Ok(())
    }

    /// Gives this outcome to all of a batch's unclaimed items.
    async fn close_batch(&self, batch_id: &str, outcome: ItemOutcome) -> Result<(), ApiError> {
        let database = self.database().await?;
        while database.bulk_write(self.close_chunk(batch_id, outcome)).await? {}
        Ok(())
    }

    /// False if there was nothing left to close.
    async fn close_chunk(&self, batch_id: &str, outcome: ItemOutcome) -> Result<bool, ApiError> {
        let mut transaction = self.begin_write().await?;
        lock(batch_id, &mut transaction).await?;
        let items = unclaimed(batch_id, "", chunk::MAX_ROWS, &mut transaction).await?;
        if items.is_empty() {
            return Ok(false);
        }
        let result = serde_json::json!({"type": outcome.name()}).to_string();
        let close = format!(
            "UPDATE batch_items SET result = $2, params = NULL, worker_id = NULL WHERE batch_id = $1 AND {}",
            is_among(items.iter().map(|(ordinal, _)| *ordinal))
        );
        transaction.execute(&close, &[batch_id.into(), Param::from(&result)]).await?;

        let mut counts = ResultCounts::default();
        for (_, replaced) in items {
            counts.by_outcome[outcome as usize] += 1;
            counts.growth += result.len() as i64 - replaced;
        }
        counts.commit(self, batch_id, transaction).await?;
        Ok(true)
    }
}
