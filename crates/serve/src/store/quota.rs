//! The room that is set aside for batches, so that no sweep has to drop results before they have been read.
//!
//! `batch_quota.reserved` is the sum of `batch_reservations`. A transaction locks a batch's row before the quota's.

use hilt_protocol::{ApiError, ErrorKind};

use super::Store;
use super::transaction::Transaction;

const INSERT_RESERVATION: &str = "INSERT INTO batch_reservations (batch_id, size) VALUES ($1, $2)";

impl Store {
    /// A tenth of the store is left for conversations, or a new response could be the only thing left to drop.
    pub(super) fn max_batch_bytes(&self) -> i64 {
        self.max_bytes() / 10 * 9
    }

    /// Sets room aside for a new batch, or refuses it.
    pub(super) async fn reserve(
        &self,
        batch_id: &str,
        bytes: i64,
        transaction: &mut Transaction,
    ) -> Result<(), ApiError> {
        let max_bytes = self.max_batch_bytes();
        if bytes > max_bytes {
            let cause = format!(
                "this batch and its results may take {bytes} bytes, and store_config.max_size_mib leaves {max_bytes} \
                 for batches; split it, or lower its `max_tokens`"
            );
            return Err(ApiError::new(ErrorKind::TooLarge, cause));
        }
        let reserve = "UPDATE batch_quota SET reserved = reserved + $1 WHERE reserved <= $2";
        if transaction.execute(reserve, &[bytes.into(), (max_bytes - bytes).into()]).await? == 0 {
            let cause = "store_config.max_size_mib has no room for this batch and its results, beside the batches \
                 that are unfinished or unread; wait for them, and then read their results or delete them";
            return Err(ApiError::new(ErrorKind::Overloaded, cause));
        }
        transaction.execute(INSERT_RESERVATION, &[batch_id.into(), bytes.into()]).await.map(drop)
    }

    /// Counts the sum afresh, since a server of format 1 deletes batches without keeping it.
    pub(super) async fn recount_quota(&self) -> Result<(), ApiError> {
        let sum = "SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM batch_reservations";
        let drift = format!("SELECT reserved - ({sum}) FROM batch_quota");
        if self.fetch_optional(&drift, &[]).await? == Some((0_i64,)) {
            return Ok(());
        }
        let mut transaction = self.begin_write().await?;
        transaction.execute("UPDATE batch_quota SET reserved = reserved", &[]).await?;
        transaction.execute(&format!("UPDATE batch_quota SET reserved = ({sum})"), &[]).await?;
        transaction.commit().await
    }
}

/// Gives back the room of a batch whose row the transaction has locked.
pub(super) async fn release(batch_id: &str, transaction: &mut Transaction) -> Result<(), ApiError> {
    let delete = "DELETE FROM batch_reservations WHERE batch_id = $1 RETURNING size";
    if let Some((bytes,)) = transaction.fetch_optional::<(i64,)>(delete, &[batch_id.into()]).await? {
        transaction.execute("UPDATE batch_quota SET reserved = reserved - $1", &[bytes.into()]).await?;
    }
    Ok(())
}

/// Puts the real size of a locked batch that has ended in the place of the estimate, even if that passes the quota.
pub(super) async fn settle(batch_id: &str, bytes: i64, transaction: &mut Transaction) -> Result<(), ApiError> {
    release(batch_id, transaction).await?;
    transaction.execute(INSERT_RESERVATION, &[batch_id.into(), bytes.into()]).await?;
    transaction.execute("UPDATE batch_quota SET reserved = reserved + $1", &[bytes.into()]).await.map(drop)
}
