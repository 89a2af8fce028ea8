//! The items of batches, as workers see them.
//!
//! Leases keep two workers from running one item. They may fail at that, as when a worker is frozen for a while. What
//! cannot fail is that only an item with no result takes one.

use hilt_protocol::ApiError;
use sqlx::{AnyConnection, AssertSqlSafe, query, query_as};

use super::{Store, now, timed};

/// An item of the batch `$1` that has no result, and that nobody holds at the time `$2`.
const UNHELD: &str = "batch_id = $1 AND result IS NULL
    AND (worker_id IS NULL OR worker_id NOT IN (SELECT id FROM workers WHERE alive_until > $2))";

pub(crate) struct Item {
    pub(crate) batch_id: String,
    pub(crate) ordinal: i64,
    pub(crate) params: String,
    pub(crate) expires_at: i64,
}

pub(crate) struct ItemResult {
    pub(crate) item: Item,
    pub(crate) verdict: Verdict,
    /// The `result` of its line.
    pub(crate) json: String,
}

#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    Succeeded,
    Errored,
    Canceled,
    Expired,
}

impl Verdict {
    /// The result's `type`.
    pub(crate) fn name(self) -> &'static str {
        ["succeeded", "errored", "canceled", "expired"][self as usize]
    }
}

async fn lock(batch_id: &str, connection: &mut AnyConnection) -> sqlx::Result<()> {
    query("UPDATE batches SET size = size WHERE id = $1").bind(batch_id).execute(connection).await.map(drop)
}

/// Counts new results, by verdict, and ends the batch if they are its last.
async fn count(batch_id: &str, verdicts: [i64; 4], growth: i64, connection: &mut AnyConnection) -> sqlx::Result<()> {
    let count = query(
        "UPDATE batches SET size = size + $2, processing = processing - $3,
            ended_at = COALESCE(ended_at, CASE WHEN processing = $3 THEN $4 END),
            succeeded = succeeded + $5, errored = errored + $6, canceled = canceled + $7, expired = expired + $8
        WHERE id = $1",
    );
    let count = count.bind(batch_id).bind(growth).bind(verdicts.iter().sum::<i64>()).bind(now());
    verdicts.into_iter().fold(count, |count, items| count.bind(items)).execute(connection).await.map(drop)
}

impl Store {
    /// Keeps a worker's items its own for one more lease.
    pub(crate) async fn renew_worker(&self, worker_id: &str) -> Result<(), ApiError> {
        let renew =
            "INSERT INTO workers (id, alive_until) VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET alive_until = $2";
        timed(query(renew).bind(worker_id).bind(self.lease_end()).execute(&self.database().await?.writer))
            .await
            .map(drop)
    }

    /// Leases up to `most` items of this model's batches, oldest first.
    pub(crate) async fn claim(&self, worker_id: &str, model: &str, most: usize) -> Result<Vec<Item>, ApiError> {
        let (database, mut items) = (self.database().await?, Vec::new());
        let open = "SELECT id, expires_at FROM batches
            WHERE ended_at IS NULL AND canceled_at IS NULL AND model = $1 AND expires_at > $2 ORDER BY created_at, id";
        let open: Vec<(String, i64)> =
            timed(query_as(open).bind(model).bind(now()).fetch_all(&database.reader)).await?;
        if !open.is_empty() {
            self.renew_worker(worker_id).await?;
        }
        for (batch_id, expires_at) in open {
            let wanted = (most - items.len()) as i64;
            if wanted == 0 {
                break;
            }
            let taken: Vec<(i64, String)> = timed(async {
                let mut transaction = database.writer.begin().await?;
                lock(&batch_id, &mut transaction).await?;
                let take = format!(
                    "UPDATE batch_items SET worker_id = $3 WHERE batch_id = $1
                    AND ordinal IN (SELECT ordinal FROM batch_items WHERE {UNHELD} ORDER BY ordinal LIMIT $4)
                    RETURNING ordinal, params"
                );
                let take = query_as(AssertSqlSafe(take)).bind(&batch_id).bind(now()).bind(worker_id).bind(wanted);
                let taken = take.fetch_all(&mut *transaction).await?;
                transaction.commit().await.map(|()| taken)
            })
            .await?;
            let item = |(ordinal, params)| Item { batch_id: batch_id.clone(), ordinal, params, expires_at };
            items.extend(taken.into_iter().map(item));
        }
        Ok(items)
    }

    /// Keeps each result, unless its item has one.
    pub(crate) async fn record(&self, mut results: Vec<ItemResult>) -> Result<(), ApiError> {
        let database = self.database().await?;
        results.sort_by(|a, b| a.item.batch_id.cmp(&b.item.batch_id));
        for results in results.chunk_by(|a, b| a.item.batch_id == b.item.batch_id) {
            let (batch_id, mut verdicts, mut growth) = (&results[0].item.batch_id, [0; 4], 0);
            timed(async {
                let mut transaction = database.writer.begin().await?;
                lock(batch_id, &mut transaction).await?;
                for ItemResult { item, verdict, json } in results {
                    let keep = "UPDATE batch_items SET result = $3, params = NULL, worker_id = NULL
                        WHERE batch_id = $1 AND ordinal = $2 AND result IS NULL";
                    let keep = query(keep).bind(batch_id).bind(item.ordinal).bind(json);
                    if keep.execute(&mut *transaction).await?.rows_affected() > 0 {
                        verdicts[*verdict as usize] += 1;
                        growth += json.len() as i64 - item.params.len() as i64;
                    }
                }
                count(batch_id, verdicts, growth, &mut transaction).await?;
                transaction.commit().await
            })
            .await?;
            self.count_written(growth.max(0));
        }
        Ok(())
    }

    /// In any model's batches that are canceled or out of time, gives the items that nobody holds that verdict.
    pub(crate) async fn close_batches(&self) -> Result<(), ApiError> {
        let database = self.database().await?;
        timed(async {
            let due = "SELECT id, canceled_at FROM batches
                WHERE ended_at IS NULL AND (canceled_at IS NOT NULL OR expires_at <= $1)";
            let due: Vec<(String, Option<i64>)> = query_as(due).bind(now()).fetch_all(&database.reader).await?;
            for (batch_id, canceled_at) in due {
                let verdict = if canceled_at.is_some() { Verdict::Canceled } else { Verdict::Expired };
                let mut transaction = database.writer.begin().await?;
                lock(&batch_id, &mut transaction).await?;
                let close =
                    format!("UPDATE batch_items SET result = $3, params = NULL, worker_id = NULL WHERE {UNHELD}");
                let result = serde_json::json!({"type": verdict.name()}).to_string();
                let close = query(AssertSqlSafe(close)).bind(&batch_id).bind(now()).bind(result);
                let mut verdicts = [0; 4];
                verdicts[verdict as usize] = close.execute(&mut *transaction).await?.rows_affected() as i64;
                count(&batch_id, verdicts, 0, &mut transaction).await?;
                transaction.commit().await?;
            }
            Ok(())
        })
        .await
    }
}
