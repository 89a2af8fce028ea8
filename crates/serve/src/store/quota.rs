//! Space reservations for files and batches, so that a sweep never has to drop data that its client has not yet
//! fetched.
//!
//! A tenant's `batch_quota.reserved` is the sum of its `batch_reservations` and of the sizes of its `files`. A
//! transaction locks a batch's or a file's row before the quota's row.

use hilt_protocol::{ApiError, ErrorKind};

use super::transaction::{Param, Transaction};
use super::{Store, limit_name};
use crate::tenants::Tenant;

const INSERT_RESERVATION: &str = "INSERT INTO batch_reservations (batch_id, size, tenant) VALUES ($1, $2, $3)";

/// The correct value of a tenant's `batch_quota.reserved`.
const SUM: &str = "CAST((SELECT COALESCE(SUM(size), 0) FROM batch_reservations WHERE tenant = batch_quota.tenant)
    + (SELECT COALESCE(SUM(size), 0) FROM files WHERE tenant = batch_quota.tenant) AS BIGINT)";

impl Store {
    /// The most that a tenant may reserve. A tenth of its share is left for conversations, since otherwise a new
    /// response could be the only thing that a sweep can drop.
    pub(super) fn max_reserved_bytes(&self, tenant: &Tenant) -> i64 {
        self.share_bytes(tenant) / 10 * 9
    }

    /// Sets room aside for a new batch, or refuses it.
    pub(super) async fn reserve(
        &self,
        tenant: &Tenant,
        batch_id: &str,
        bytes: i64,
        transaction: &mut Transaction,
    ) -> Result<(), ApiError> {
        let max_bytes = self.max_reserved_bytes(tenant);
        let limit = limit_name(tenant);
        if bytes > max_bytes {
            let cause = format!(
                "this batch and its results may take {bytes} bytes, and {limit} leaves {max_bytes} \
                 for batches; split it, or lower its `max_tokens`"
            );
            return Err(ApiError::new(ErrorKind::TooLarge, cause));
        }
        if add(tenant.name(), bytes, transaction).await? > max_bytes {
            let cause = format!(
                "{limit} has no room for this batch and its results, beside the files and the batches \
                 that are unfinished or unread; wait for them, and then read their results or delete them"
            );
            return Err(ApiError::new(ErrorKind::Overloaded, cause));
        }
        transaction.execute(INSERT_RESERVATION, &[batch_id.into(), bytes.into(), tenant.name().into()]).await.map(drop)
    }

    /// The error for the remaining items of a batch whose results have outgrown both its reservation and all the room that its tenant
    /// has left. Without it, a wrong estimate would let one tenant fill the disk.
    pub(crate) async fn overflow(&self, tenant: &Tenant, batch_id: &str) -> Result<Option<ApiError>, ApiError> {
        let find = "SELECT batches.size - batch_reservations.size, reserved FROM batches
            JOIN batch_reservations ON batch_id = batches.id JOIN batch_quota ON batch_quota.tenant = batch_reservations.tenant
            WHERE batches.id = $1";
        let (excess, reserved): (i64, i64) = self.fetch_optional(find, &[batch_id.into()]).await?.unwrap_or_default();
        let has_overflowed = excess > 0 && reserved + excess > self.max_reserved_bytes(tenant);
        Ok(has_overflowed.then(|| {
            let limit = limit_name(tenant);
            let cause =
                format!("this request was not run, since the batch's results have filled the room that {limit} leaves");
            ApiError::new(ErrorKind::TooLarge, cause)
        }))
    }

    /// Recomputes each tenant's total, since a server on store format 1 deletes batches without updating it.
    pub(super) async fn recount_quota(&self) -> Result<(), ApiError> {
        let drifted = format!("SELECT tenant FROM batch_quota WHERE reserved <> {SUM}");
        for (tenant,) in self.fetch_all::<(String,)>(&drifted, &[]).await? {
            let mut transaction = self.begin_write().await?;
            add(&tenant, 0, &mut transaction).await?;
            let recount = format!("UPDATE batch_quota SET reserved = {SUM} WHERE tenant = $1");
            transaction.execute(&recount, &[Param::from(&tenant)]).await?;
            transaction.commit().await?;
        }
        Ok(())
    }
}

/// Adds to what a tenant has reserved, whatever its limit, and gives the new sum.
pub(super) async fn add(tenant: &str, bytes: i64, transaction: &mut Transaction) -> Result<i64, ApiError> {
    let add = "INSERT INTO batch_quota (tenant, reserved) VALUES ($1, $2)
        ON CONFLICT (tenant) DO UPDATE SET reserved = batch_quota.reserved + $2 RETURNING reserved";
    let sum = transaction.fetch_optional(add, &[tenant.into(), bytes.into()]).await?;
    Ok(sum.map_or(0, |(sum,)| sum))
}

/// Releases the space reserved for a batch whose row the transaction has locked.
pub(super) async fn release(batch_id: &str, transaction: &mut Transaction) -> Result<(), ApiError> {
    let delete = "DELETE FROM batch_reservations WHERE batch_id = $1 RETURNING tenant, size";
    if let Some((tenant, bytes)) = transaction.fetch_optional::<(String, i64)>(delete, &[batch_id.into()]).await? {
        add(&tenant, -bytes, transaction).await?;
    }
    Ok(())
}

/// Replaces an ended batch's estimated size with its real size, even if that exceeds the quota. The batch must be
/// locked.
pub(super) async fn settle(batch_id: &str, bytes: i64, transaction: &mut Transaction) -> Result<(), ApiError> {
    release(batch_id, transaction).await?;
    let owner = "SELECT tenant FROM owned_batches WHERE id = $1";
    let Some((tenant,)) = transaction.fetch_optional::<(String,)>(owner, &[batch_id.into()]).await? else {
        return Ok(());
    };
    transaction.execute(INSERT_RESERVATION, &[batch_id.into(), bytes.into(), Param::from(&tenant)]).await?;
    add(&tenant, bytes, transaction).await.map(drop)
}
