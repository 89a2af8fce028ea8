//! Stored responses. Each has its own turn alone, and points to the one before it.

use std::collections::HashMap;

use hilt_protocol::{ApiError, ErrorKind};

use super::leases::{Lease, Table};
use super::transaction::{Param, Transaction};
use super::{Store, key, new_id, now};

/// Makes a conversation the most recently used, at the time `$2`. The value always changes, because that is what tells
/// a sweep which has already picked the conversation to spare it.
const TOUCH: &str = "used_at = CASE WHEN used_at < $2 THEN $2 ELSE used_at + 1 END";

/// Names the response `$1` and all before it `chain`. A client can name its responses, and so close a ring by deleting
/// one: UNION stops at a row seen before.
const WITH_CHAIN: &str = "WITH RECURSIVE chain (id) AS (
    SELECT CAST($1 AS TEXT) UNION SELECT (SELECT parent_id FROM responses WHERE responses.id = chain.id) FROM chain
)";

pub(crate) struct NewResponse<'a> {
    pub(crate) id: &'a str,
    pub(crate) parent: Option<&'a Parent>,
    pub(crate) model: &'a str,
    pub(crate) input: &'a str,
    pub(crate) body: &'a str,
    /// If it has yet to run, the body of its request. It is then leased to this server.
    pub(crate) request: Option<&'a str>,
}

/// The response that a turn continues. No server drops its conversation until the turn is stored, or this is dropped.
pub(crate) struct Parent {
    id: String,
    conversation_id: String,
    conversation_bytes: i64,
    lease: Lease,
}

/// A response, and all that came before it.
pub(crate) struct History {
    /// Each turn's input and body, oldest first.
    pub(crate) turns: Vec<(String, String)>,
    /// Whether the last is still running.
    pub(crate) is_running: bool,
}

/// A background response that this server has taken over from one that has gone.
pub(crate) struct AbandonedResponse {
    pub(crate) request: String,
    pub(crate) body: String,
    pub(crate) lease: Lease,
}

fn not_found(id: &str) -> ApiError {
    ApiError::new(ErrorKind::NotFound, format!("no response `{id}` is stored"))
}

/// Locks a response's conversation and marks it as used. Gives its id and its size, unless it is gone or is being
/// dropped.
async fn touch(response_id: &str, transaction: &mut Transaction) -> Result<Option<(String, i64)>, ApiError> {
    let touch = format!(
        "UPDATE conversations SET {TOUCH}
        WHERE id = (SELECT conversation_id FROM responses WHERE id = $1) AND used_at >= 0 RETURNING id, size"
    );
    transaction.fetch_optional(&touch, &[response_id.into(), now().into()]).await
}

async fn grow(conversation_id: &str, bytes: i64, transaction: &mut Transaction) -> Result<(), ApiError> {
    let grow = "UPDATE conversations SET size = size + $2 WHERE id = $1";
    transaction.execute(grow, &[conversation_id.into(), bytes.into()]).await.map(drop)
}

impl Store {
    /// Begins a turn that continues this response.
    pub(crate) async fn hold_parent(&self, id: &str) -> Result<Parent, ApiError> {
        let mut transaction = self.begin_write().await?;
        let (conversation_id, conversation_bytes) =
            touch(key(id), &mut transaction).await?.ok_or_else(|| not_found(id))?;
        let turn_id = new_id("turn");
        let hold = "INSERT INTO running_turns (id, conversation_id, leased_until) VALUES ($1, $2, $3)";
        transaction
            .execute(hold, &[Param::from(&turn_id), Param::from(&conversation_id), self.lease_end().into()])
            .await?;
        transaction.commit().await?;
        let lease = self.leases.keep(Table::RunningTurns, &turn_id);
        Ok(Parent { id: id.into(), conversation_id, conversation_bytes, lease })
    }

    /// Refuses a turn that would make its conversation larger than the whole store, which could then not keep it.
    pub(crate) fn check_room(&self, parent: Option<&Parent>, bytes: usize) -> Result<(), ApiError> {
        if parent.map_or(0, |parent| parent.conversation_bytes) + bytes as i64 > self.max_bytes() {
            let cause = "with this turn, the conversation would be above store_config.max_size_mib; \
                 start a new one, or send `store: false`";
            return Err(ApiError::new(ErrorKind::TooLarge, cause));
        }
        Ok(())
    }

    pub(crate) async fn insert_response(&self, response: NewResponse<'_>) -> Result<(), ApiError> {
        let NewResponse { id, parent, model, input, body, request } = response;
        let size = (input.len() + body.len()) as i64;
        let conversation_id = parent.map_or_else(|| new_id("conv"), |parent| parent.conversation_id.clone());
        let conversation = [Param::from(&conversation_id), now().into(), size.into()];

        let mut transaction = self.begin_write().await?;
        if let Some(parent) = parent {
            let extend = format!("UPDATE conversations SET {TOUCH}, size = size + $3 WHERE id = $1 AND used_at >= 0");
            // That takes a lease which could not be renewed. The response could never be continued, so it is an error.
            if transaction.execute(&extend, &conversation).await? == 0 {
                let cause = format!("the conversation of `{}` was dropped from the store during this turn", parent.id);
                return Err(ApiError { kind: ErrorKind::NotFound, ..ApiError::invalid("previous_response_id", cause) });
            }
            transaction.execute("DELETE FROM running_turns WHERE id = $1", &[parent.lease.id().into()]).await?;
        } else {
            transaction
                .execute("INSERT INTO conversations (id, used_at, size) VALUES ($1, $2, $3)", &conversation)
                .await?;
        }
        let insert =
            "INSERT INTO responses (id, conversation_id, parent_id, model, size, leased_until, request, input, body)
            VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT (id) DO NOTHING";
        let params = [
            id.into(),
            Param::from(&conversation_id),
            parent.map(|parent| parent.id.as_str()).into(),
            model.into(),
            size.into(),
            request.map(|_| self.lease_end()).into(),
            request.into(),
            input.into(),
            body.into(),
        ];
        if transaction.execute(insert, &params).await? == 0 {
            return Err(ApiError::invalid("request_id", format!("a response `{id}` is stored already")));
        }
        transaction.commit().await?;
        self.count_written(size);
        Ok(())
    }

    /// The response object, as JSON.
    pub(crate) async fn response(&self, id: &str) -> Result<String, ApiError> {
        let body = self.fetch_optional("SELECT body FROM responses WHERE id = $1", &[key(id).into()]).await?;
        body.map(|(body,)| body).ok_or_else(|| not_found(id))
    }

    /// The bytes that [`history`](Self::history) would load.
    pub(crate) async fn history_size(&self, id: &str) -> Result<usize, ApiError> {
        let walk =
            format!("{WITH_CHAIN} SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM chain JOIN responses USING (id)");
        let size: Option<(i64,)> = self.fetch_optional(&walk, &[key(id).into()]).await?;
        Ok(size.map_or(0, |(size,)| size as usize))
    }

    pub(crate) async fn history(&self, id: &str) -> Result<History, ApiError> {
        type Row = (String, Option<String>, String, Option<i64>, String, String);
        let walk = format!(
            "{WITH_CHAIN} SELECT id, parent_id, conversation_id, leased_until, input, body
            FROM chain JOIN responses USING (id)"
        );
        let rows: Vec<Row> = self.fetch_all(&walk, &[key(id).into()]).await?;
        let mut rows: HashMap<String, Row> = rows.into_iter().map(|row| (row.0.clone(), row)).collect();

        let (_, mut parent, conversation_id, leased_until, input, body) =
            rows.remove(id).ok_or_else(|| not_found(id))?;
        let mut turns = vec![(input, body)];
        while let Some(earlier) = parent {
            let gone =
                || ApiError::new(ErrorKind::NotFound, format!("`{earlier}`, which came before `{id}`, was deleted"));
            let (_, next, its_conversation, _, input, body) = rows.remove(&earlier).ok_or_else(gone)?;
            // A client has given the name of a deleted response to an unrelated one.
            if its_conversation != conversation_id {
                return Err(gone());
            }
            turns.push((input, body));
            parent = next;
        }
        turns.reverse();
        Ok(History { turns, is_running: leased_until.is_some() })
    }

    pub(crate) async fn delete_response(&self, id: &str) -> Result<(), ApiError> {
        let mut transaction = self.begin_write().await?;
        let lock =
            "UPDATE conversations SET size = size WHERE id = (SELECT conversation_id FROM responses WHERE id = $1)";
        transaction.execute(lock, &[key(id).into()]).await?;
        let delete = "DELETE FROM responses WHERE id = $1 RETURNING conversation_id, size";
        let deleted: Option<(String, i64)> = transaction.fetch_optional(delete, &[key(id).into()]).await?;
        let (conversation_id, size) = deleted.ok_or_else(|| not_found(id))?;
        grow(&conversation_id, -size, &mut transaction).await?;
        transaction.commit().await
    }

    /// Gives a background response its last body. False if it has one already, or has been deleted.
    ///
    /// Its conversation's age counts from now, however long it ran.
    pub(crate) async fn end_response(&self, id: &str, body: &str) -> Result<bool, ApiError> {
        let mut transaction = self.begin_write().await?;
        let Some((conversation_id, _)) = touch(id, &mut transaction).await? else { return Ok(false) };
        let find =
            "SELECT CAST(octet_length(body) AS BIGINT) FROM responses WHERE id = $1 AND leased_until IS NOT NULL";
        let Some((old_bytes,)) = transaction.fetch_optional::<(i64,)>(find, &[id.into()]).await? else {
            return Ok(false);
        };
        let growth = body.len() as i64 - old_bytes;
        grow(&conversation_id, growth, &mut transaction).await?;
        let end = "UPDATE responses SET body = $2, size = size + $3, leased_until = NULL, request = NULL WHERE id = $1";
        transaction.execute(end, &[id.into(), body.into(), growth.into()]).await?;
        transaction.commit().await?;
        self.count_written(growth.max(0));
        Ok(true)
    }

    /// Keeps a stored background response this server's.
    pub(crate) fn lease_response(&self, id: &str) -> Lease {
        self.leases.keep(Table::Responses, id)
    }

    /// Takes over a background response of this model whose server has gone.
    pub(crate) async fn adopt_response(&self, model: &str) -> Result<Option<AbandonedResponse>, ApiError> {
        let find = "SELECT id FROM responses WHERE leased_until < $1 AND model = $2 ORDER BY leased_until LIMIT 1";
        let Some((id,)) = self.fetch_optional::<(String,)>(find, &[now().into(), model.into()]).await? else {
            return Ok(None);
        };
        // This server may itself be running it, and only be late with its lease.
        if self.leases.is_kept(&id) {
            return Ok(None);
        }
        let mut transaction = self.begin_write().await?;
        let take = "UPDATE responses SET leased_until = $3 WHERE id = $1 AND leased_until < $2 RETURNING request, body";
        let taken =
            transaction.fetch_optional(take, &[Param::from(&id), now().into(), self.lease_end().into()]).await?;
        transaction.commit().await?;
        Ok(taken.map(|(request, body)| AbandonedResponse { request, body, lease: self.lease_response(&id) }))
    }
}
