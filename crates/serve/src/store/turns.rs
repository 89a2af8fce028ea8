//! The `conversations` table, shared by response chains and the Conversations API. It tracks each conversation's last
//! use, size and holds.

use hilt_protocol::{ApiError, ErrorKind};

use super::leases::{Lease, Table};
use super::transaction::{Param, Transaction};
use super::{Store, limit_name, new_id, now};
use crate::tenants::Tenant;

/// Marks a conversation as used at time `$2`. The value always changes, because the change tells a sweep that has
/// already picked the conversation to spare it.
const TOUCH: &str = "used_at = CASE WHEN used_at < $2 THEN $2 ELSE used_at + 1 END";

/// A hold on a conversation while a turn is generated. No server drops the conversation until the turn is stored or the
/// hold is dropped.
pub(crate) struct TurnHold {
    pub(super) conversation_id: String,
    /// The conversation's size when the turn began.
    bytes: i64,
    lease: Lease,
}

impl TurnHold {
    /// Locks the conversation, and ends the hold. False if the conversation is gone.
    pub(super) async fn release(&self, transaction: &mut Transaction) -> Result<bool, ApiError> {
        let is_there = touch("$1", &self.conversation_id, transaction).await?.is_some();
        transaction.execute("DELETE FROM running_turns WHERE id = $1", &[self.lease.id().into()]).await?;
        Ok(is_there)
    }
}

/// Locks a conversation and marks it as used. `which` is the SQL for its id, given `param` as `$1`. Gives its id and its size, unless
/// it is gone or is being dropped.
pub(super) async fn touch(
    which: &str,
    param: &str,
    transaction: &mut Transaction,
) -> Result<Option<(String, i64)>, ApiError> {
    let touch = format!("UPDATE conversations SET {TOUCH} WHERE id = {which} AND used_at >= 0 RETURNING id, size");
    transaction.fetch_optional(&touch, &[param.into(), now().into()]).await
}

pub(super) async fn grow(conversation_id: &str, bytes: i64, transaction: &mut Transaction) -> Result<(), ApiError> {
    let grow = "UPDATE conversations SET size = size + $2 WHERE id = $1";
    transaction.execute(grow, &[conversation_id.into(), bytes.into()]).await.map(drop)
}

/// Creates a conversation and returns its id.
pub(super) async fn create(tenant: &Tenant, bytes: i64, transaction: &mut Transaction) -> Result<String, ApiError> {
    let id = new_id("conv");
    let insert = "INSERT INTO conversations (id, used_at, size) VALUES ($1, $2, $3)";
    transaction.execute(insert, &[Param::from(&id), now().into(), bytes.into()]).await?;
    if !tenant.is_default() {
        let own = "INSERT INTO conversation_owners (conversation_id, tenant) VALUES ($1, $2)";
        transaction.execute(own, &[Param::from(&id), tenant.name().into()]).await?;
    }
    Ok(id)
}

impl Store {
    /// Begins a turn on a conversation that the transaction has [`touch`]ed, and commits.
    pub(super) async fn hold(
        &self,
        touched: (String, i64),
        mut transaction: Transaction,
    ) -> Result<TurnHold, ApiError> {
        let (conversation_id, bytes) = touched;
        let turn_id = new_id("turn");
        let hold = "INSERT INTO running_turns (id, conversation_id, leased_until) VALUES ($1, $2, $3)";
        transaction
            .execute(hold, &[Param::from(&turn_id), Param::from(&conversation_id), self.lease_end().into()])
            .await?;
        transaction.commit().await?;
        Ok(TurnHold { conversation_id, bytes, lease: self.leases.keep(Table::RunningTurns, &turn_id) })
    }

    /// Refuses a turn that would make its conversation larger than its tenant's share of the store, which could then not keep it.
    pub(crate) fn check_room(&self, tenant: &Tenant, hold: Option<&TurnHold>, bytes: usize) -> Result<(), ApiError> {
        self.check_size(tenant, hold.map_or(0, |hold| hold.bytes) + bytes as i64)
    }

    pub(super) fn check_size(&self, tenant: &Tenant, conversation_bytes: i64) -> Result<(), ApiError> {
        if conversation_bytes > self.share_bytes(tenant) {
            let cause = format!(
                "with this turn, the conversation would be above {}; start a new one, or send `store: false`",
                limit_name(tenant)
            );
            return Err(ApiError::new(ErrorKind::TooLarge, cause));
        }
        Ok(())
    }
}
