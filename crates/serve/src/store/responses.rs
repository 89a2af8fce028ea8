//! Stored responses. Each holds only its own turn, and points to the previous response.

use std::collections::HashMap;

use hilt_protocol::{ApiError, ErrorKind};

use super::conversations::{self, ConversationEnd, StoredItem};
use super::leases::{Lease, Table};
use super::response_key::ResponseKey;
use super::transaction::{Param, Transaction};
use super::turns::{self, TurnHold};
use super::{Store, now};
use crate::tenants::Tenant;

/// Defines `chain` as the response `$1` and all its ancestors. A client can create a cycle by deleting a response and
/// reusing its id, so this uses UNION, which stops at a repeated row.
const WITH_CHAIN: &str = "WITH RECURSIVE chain (id) AS (
    SELECT CAST($1 AS TEXT) UNION SELECT (SELECT parent_id FROM responses WHERE responses.id = chain.id) FROM chain
)";

/// The id of the conversation that the response `$1` is in.
const ITS_CONVERSATION: &str = "(SELECT conversation_id FROM responses WHERE id = $1)";

pub(crate) struct NewResponse<'a> {
    pub(crate) tenant: &'a Tenant,
    pub(crate) key: &'a ResponseKey,
    pub(crate) parent: Option<&'a Parent>,
    /// The end of the Conversations API items that the response received as history.
    pub(crate) given: Option<&'a ConversationEnd>,
    pub(crate) model: &'a str,
    pub(crate) input: &'a str,
    pub(crate) body: &'a str,
    /// The request body, if the response has yet to run. The response is then leased to this server.
    pub(crate) request: Option<&'a str>,
}

/// The response that a turn continues.
pub(crate) struct Parent {
    key: ResponseKey,
    pub(crate) hold: TurnHold,
}

/// The items that a turn adds to a Conversations API conversation. They are stored in the transaction that ends the
/// response, so a response that is rerun adds them only once.
pub(crate) struct Addition<'a> {
    pub(crate) hold: &'a TurnHold,
    pub(crate) items: Vec<StoredItem>,
}

/// A response, and all that came before it.
#[derive(Default)]
pub(crate) struct History {
    /// Each turn's input and body, oldest first.
    pub(crate) turns: Vec<(String, String)>,
    /// The items that the first of those was given from the Conversations API.
    pub(crate) given: Option<ConversationEnd>,
    /// Whether the last is still running.
    pub(crate) is_running: bool,
}

/// A background response that this server has taken over from one that has gone.
pub(crate) struct AbandonedResponse {
    pub(crate) key: ResponseKey,
    pub(crate) request: String,
    pub(crate) body: String,
    pub(crate) lease: Lease,
}

pub(super) fn not_found(key: &ResponseKey) -> ApiError {
    ApiError::new(ErrorKind::NotFound, format!("no response `{}` is stored", key.id))
}

/// Locks a response's conversation, as [`turns::touch`] does.
pub(super) async fn touch(key: &ResponseKey, transaction: &mut Transaction) -> Result<Option<(String, i64)>, ApiError> {
    turns::touch(ITS_CONVERSATION, &key.stored, transaction).await
}

impl Store {
    /// Begins a turn that continues this response.
    pub(crate) async fn hold_parent(&self, key: &ResponseKey) -> Result<Parent, ApiError> {
        let mut transaction = self.begin_write().await?;
        let touched = touch(key, &mut transaction).await?.ok_or_else(|| not_found(key))?;
        Ok(Parent { key: key.clone(), hold: self.hold(touched, transaction).await? })
    }

    pub(crate) async fn insert_response(
        &self,
        response: NewResponse<'_>,
        addition: Option<Addition<'_>>,
    ) -> Result<(), ApiError> {
        let NewResponse { tenant, key, parent, given, model, input, body, request } = response;
        let size = (input.len() + body.len()) as i64;

        let mut transaction = self.begin_write().await?;
        let conversation_id = match parent {
            None => turns::create(tenant, size, &mut transaction).await?,
            Some(Parent { key, hold }) => {
                // This happens only if the turn's lease could not be renewed. The response could never be continued, so
                // fail.
                if !hold.release(&mut transaction).await? {
                    let cause = format!("the conversation of `{}` was dropped from the store during this turn", key.id);
                    return Err(ApiError {
                        kind: ErrorKind::NotFound,
                        ..ApiError::invalid("previous_response_id", cause)
                    });
                }
                turns::grow(&hold.conversation_id, size, &mut transaction).await?;
                hold.conversation_id.clone()
            }
        };
        let insert =
            "INSERT INTO responses (id, conversation_id, parent_id, model, size, leased_until, request, input, body)
            VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT (id) DO NOTHING";
        let params = [
            key.into(),
            Param::from(&conversation_id),
            parent.map(|parent| parent.key.stored.as_str()).into(),
            model.into(),
            size.into(),
            request.map(|_| self.lease_end()).into(),
            request.into(),
            input.into(),
            body.into(),
        ];
        if transaction.execute(insert, &params).await? == 0 {
            return Err(ApiError::invalid("request_id", format!("a response `{}` is stored already", key.id)));
        }
        if let Some(ConversationEnd { conversation_id, end_ordinal }) = given {
            let link = "INSERT INTO conversation_turns (response_id, conversation_id, end_ordinal) VALUES ($1, $2, $3)";
            transaction.execute(link, &[key.into(), conversation_id.into(), (*end_ordinal).into()]).await?;
        }
        self.commit_with(addition, transaction).await?;
        self.count_written(size);
        Ok(())
    }

    /// Adds to its conversation a turn whose response is not stored.
    pub(crate) async fn add_turn(&self, addition: Addition<'_>) -> Result<(), ApiError> {
        self.commit_with(Some(addition), self.begin_write().await?).await
    }

    /// Appends any addition to its conversation, and commits. The addition is dropped if the conversation was deleted
    /// during the turn.
    async fn commit_with(&self, addition: Option<Addition<'_>>, mut transaction: Transaction) -> Result<(), ApiError> {
        if let Some(Addition { hold, items }) = addition
            && hold.release(&mut transaction).await?
        {
            conversations::append(&hold.conversation_id, &items, &mut transaction).await?;
            self.count_written(conversations::size_of_all(&items));
        }
        transaction.commit().await
    }

    /// The response object, as JSON.
    pub(crate) async fn response(&self, key: &ResponseKey) -> Result<String, ApiError> {
        let body = self.fetch_optional("SELECT body FROM responses WHERE id = $1", &[key.into()]).await?;
        body.map(|(body,)| body).ok_or_else(|| not_found(key))
    }

    /// The bytes that [`history`](Self::history) would load.
    pub(crate) async fn history_size(&self, key: &ResponseKey) -> Result<usize, ApiError> {
        let walk =
            format!("{WITH_CHAIN} SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM chain JOIN responses USING (id)");
        let size: Option<(i64,)> = self.fetch_optional(&walk, &[key.into()]).await?;
        Ok(size.map_or(0, |(size,)| size as usize))
    }

    pub(crate) async fn history(&self, key: &ResponseKey) -> Result<History, ApiError> {
        type Row = (String, Option<String>, String, Option<i64>, String, String, Option<String>, Option<i64>);
        let walk = format!(
            "{WITH_CHAIN} SELECT id, parent_id, responses.conversation_id, leased_until, input, body,
                conversation_turns.conversation_id, end_ordinal
            FROM chain JOIN responses USING (id) LEFT JOIN conversation_turns ON response_id = id"
        );
        let rows: Vec<Row> = self.fetch_all(&walk, &[key.into()]).await?;
        let mut rows: HashMap<String, Row> = rows.into_iter().map(|row| (row.0.clone(), row)).collect();

        let mut row = rows.remove(&key.stored).ok_or_else(|| not_found(key))?;
        let mut history = History { is_running: row.3.is_some(), ..History::default() };
        loop {
            let (_, parent, conversation_id, _, input, body, given, end_ordinal) = row;
            history.turns.push((input, body));
            let Some(parent) = parent.map(ResponseKey::from_stored) else {
                let given = given.zip(end_ordinal);
                history.given =
                    given.map(|(conversation_id, end_ordinal)| ConversationEnd { conversation_id, end_ordinal });
                history.turns.reverse();
                return Ok(history);
            };
            // Check the conversation too, since a client may have reused a deleted response's id for an unrelated one.
            let earlier = rows.remove(&parent.stored).filter(|earlier| earlier.2 == conversation_id);
            let gone = || format!("`{}`, which came before `{}`, was deleted", parent.id, key.id);
            row = earlier.ok_or_else(|| ApiError::new(ErrorKind::NotFound, gone()))?;
        }
    }

    pub(crate) async fn delete_response(&self, key: &ResponseKey) -> Result<(), ApiError> {
        let mut transaction = self.begin_write().await?;
        let lock = format!("UPDATE conversations SET size = size WHERE id = {ITS_CONVERSATION}");
        transaction.execute(&lock, &[key.into()]).await?;
        let events =
            "SELECT CAST(COALESCE(SUM(octet_length(events)), 0) AS BIGINT) FROM response_events WHERE response_id = $1";
        let (event_bytes,): (i64,) = transaction.fetch_optional(events, &[key.into()]).await?.unwrap_or_default();
        let delete = "DELETE FROM responses WHERE id = $1 RETURNING conversation_id, size";
        let deleted: Option<(String, i64)> = transaction.fetch_optional(delete, &[key.into()]).await?;
        let (conversation_id, size) = deleted.ok_or_else(|| not_found(key))?;
        turns::grow(&conversation_id, -size - event_bytes, &mut transaction).await?;
        transaction.commit().await
    }

    /// Stores a background response's final body. Returns false if the response has already ended or been deleted.
    ///
    /// Its conversation's age is counted from now, however long the response ran.
    pub(crate) async fn end_response(
        &self,
        key: &ResponseKey,
        body: &str,
        addition: Option<Addition<'_>>,
    ) -> Result<bool, ApiError> {
        let mut transaction = self.begin_write().await?;
        let Some((conversation_id, _)) = touch(key, &mut transaction).await? else { return Ok(false) };
        let find =
            "SELECT CAST(octet_length(body) AS BIGINT) FROM responses WHERE id = $1 AND leased_until IS NOT NULL";
        let Some((old_bytes,)) = transaction.fetch_optional::<(i64,)>(find, &[key.into()]).await? else {
            return Ok(false);
        };
        let growth = body.len() as i64 - old_bytes;
        turns::grow(&conversation_id, growth, &mut transaction).await?;
        let end = "UPDATE responses SET body = $2, size = size + $3, leased_until = NULL, request = NULL WHERE id = $1";
        transaction.execute(end, &[key.into(), body.into(), growth.into()]).await?;
        self.commit_with(addition, transaction).await?;
        self.count_written(growth.max(0));
        Ok(true)
    }

    /// Keeps renewing this server's lease on a stored background response.
    pub(crate) fn lease_response(&self, key: &ResponseKey) -> Lease {
        self.leases.keep(Table::Responses, &key.stored)
    }

    /// The background responses of this model whose servers have gone.
    pub(crate) async fn abandoned_responses(&self, model: &str) -> Result<Vec<ResponseKey>, ApiError> {
        let find = "SELECT id FROM responses WHERE leased_until < $1 AND model = $2 ORDER BY leased_until";
        let rows: Vec<(String,)> = self.fetch_all(find, &[now().into(), model.into()]).await?;
        Ok(rows.into_iter().map(|(stored,)| ResponseKey::from_stored(stored)).collect())
    }

    /// Takes over an abandoned response, unless another server has done so first.
    pub(crate) async fn adopt_response(&self, key: ResponseKey) -> Result<Option<AbandonedResponse>, ApiError> {
        // This server may be running the response itself, and merely be late in renewing its lease.
        if self.leases.is_kept(&key.stored) {
            return Ok(None);
        }
        let mut transaction = self.begin_write().await?;
        let take = "UPDATE responses SET leased_until = $3 WHERE id = $1 AND leased_until < $2 RETURNING request, body";
        let taken =
            transaction.fetch_optional(take, &[Param::from(&key), now().into(), self.lease_end().into()]).await?;
        transaction.commit().await?;
        Ok(taken.map(|(request, body)| AbandonedResponse { lease: self.lease_response(&key), key, request, body }))
    }
}
