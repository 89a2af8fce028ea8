//! Stored responses. Each has its own turn alone, and points to the one before it.

use hilt_protocol::{ApiError, ErrorKind};
use sqlx::{AnyConnection, query, query_as, query_scalar};

use super::{Store, key, now, timed};

pub(crate) struct NewResponse<'a> {
    pub(crate) id: &'a str,
    /// The response that it continues, and that one's conversation.
    pub(crate) parent: Option<(&'a str, &'a str)>,
    pub(crate) model: &'a str,
    pub(crate) input: &'a str,
    pub(crate) body: &'a str,
    /// If it has yet to run, the body of its request. It is then leased to this server.
    pub(crate) request: Option<&'a str>,
}

/// A response, and all that came before it.
pub(crate) struct History {
    pub(crate) conversation_id: String,
    /// Each turn's input and body, oldest first.
    pub(crate) turns: Vec<(String, String)>,
    /// Whether the last is still running.
    pub(crate) is_running: bool,
}

/// Selects from a response and all before it. A client can name its responses, and so close a ring by deleting one:
/// UNION stops at a row seen before.
macro_rules! over_chain {
    ($columns:literal) => {
        concat!(
            "WITH RECURSIVE chain (id) AS (
                SELECT CAST($1 AS TEXT) UNION SELECT parent_id FROM responses JOIN chain USING (id)
            ) SELECT ",
            $columns,
            " FROM responses JOIN chain USING (id)"
        )
    };
}

fn not_found(id: &str) -> ApiError {
    ApiError::new(ErrorKind::NotFound, format!("no response `{id}` is stored"))
}

/// Locks a response's conversation, and gives the response's size, if it is there.
async fn lock(id: &str, connection: &mut AnyConnection) -> sqlx::Result<Option<i64>> {
    let lock = "UPDATE conversations SET size = size WHERE id = (SELECT conversation_id FROM responses WHERE id = $1)";
    query(lock).bind(id).execute(&mut *connection).await?;
    query_scalar("SELECT size FROM responses WHERE id = $1").bind(id).fetch_optional(connection).await
}

async fn grow(id: &str, bytes: i64, connection: &mut AnyConnection) -> sqlx::Result<()> {
    let grow =
        "UPDATE conversations SET size = size + $2 WHERE id = (SELECT conversation_id FROM responses WHERE id = $1)";
    query(grow).bind(id).bind(bytes).execute(connection).await.map(drop)
}

impl Store {
    pub(crate) async fn insert_response(&self, response: NewResponse<'_>) -> Result<(), ApiError> {
        let NewResponse { id, parent, model, input, body, request } = response;
        let (database, size) = (self.database().await?, (input.len() + body.len()) as i64);
        let conversation_id = parent.map_or(id, |parent| parent.1);
        let is_new = timed(async {
            let mut transaction = database.writer.begin().await?;
            let touch = "INSERT INTO conversations (id, used_at, size) VALUES ($1, $2, $3)
                ON CONFLICT (id) DO UPDATE SET used_at = $2, size = conversations.size + $3";
            query(touch).bind(conversation_id).bind(now()).bind(size).execute(&mut *transaction).await?;
            let insert = query(
                "INSERT INTO responses (id, conversation_id, parent_id, model, size, leased_until, request, input, body)
                VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT (id) DO NOTHING",
            );
            let insert =
                insert.bind(id).bind(conversation_id).bind(parent.map(|parent| parent.0)).bind(model).bind(size);
            let insert = insert.bind(request.map(|_| self.lease_end())).bind(request).bind(input).bind(body);
            if insert.execute(&mut *transaction).await?.rows_affected() == 0 {
                return Ok(false);
            }
            transaction.commit().await.map(|()| true)
        });
        if !is_new.await? {
            return Err(ApiError::invalid("request_id", format!("a response `{id}` is stored already")));
        }
        self.count_written(size);
        Ok(())
    }

    /// The response object, as JSON.
    pub(crate) async fn response(&self, id: &str) -> Result<String, ApiError> {
        let find = query_scalar("SELECT body FROM responses WHERE id = $1").bind(key(id));
        timed(find.fetch_optional(&self.database().await?.reader)).await?.ok_or_else(|| not_found(id))
    }

    /// The bytes that [`history`](Self::history) would load.
    pub(crate) async fn history_size(&self, id: &str) -> Result<usize, ApiError> {
        let walk = query_scalar(over_chain!("CAST(COALESCE(SUM(size), 0) AS BIGINT)")).bind(key(id));
        timed(walk.fetch_one(&self.database().await?.reader)).await.map(|size: i64| size as usize)
    }

    pub(crate) async fn history(&self, id: &str) -> Result<History, ApiError> {
        let walk = over_chain!("id, parent_id, conversation_id, leased_until, input, body");
        type Row = (String, Option<String>, String, Option<i64>, String, String);
        let rows: Vec<Row> = timed(query_as(walk).bind(key(id)).fetch_all(&self.database().await?.reader)).await?;
        let mut rows: std::collections::HashMap<_, _> = rows.into_iter().map(|row| (row.0.clone(), row)).collect();

        let (_, mut parent, conversation_id, leased_until, input, body) =
            rows.remove(id).ok_or_else(|| not_found(id))?;
        let mut turns = vec![(input, body)];
        while let Some(earlier) = parent {
            let gone =
                || ApiError::new(ErrorKind::NotFound, format!("`{earlier}`, which came before `{id}`, was deleted"));
            let (_, next, .., input, body) = rows.remove(&earlier).ok_or_else(gone)?;
            turns.push((input, body));
            parent = next;
        }
        turns.reverse();
        Ok(History { conversation_id, turns, is_running: leased_until.is_some() })
    }

    pub(crate) async fn delete_response(&self, id: &str) -> Result<(), ApiError> {
        let database = self.database().await?;
        let was_there = timed(async {
            let mut transaction = database.writer.begin().await?;
            let Some(size) = lock(key(id), &mut transaction).await? else { return Ok(false) };
            grow(id, -size, &mut transaction).await?;
            query("DELETE FROM responses WHERE id = $1").bind(id).execute(&mut *transaction).await?;
            transaction.commit().await.map(|()| true)
        });
        was_there.await?.then_some(()).ok_or_else(|| not_found(id))
    }

    /// Gives a background response its last body. False if it has one already, or has been deleted.
    pub(crate) async fn end_response(&self, id: &str, body: &str) -> Result<bool, ApiError> {
        let database = self.database().await?;
        self.count_written(body.len() as i64);
        timed(async {
            let mut transaction = database.writer.begin().await?;
            lock(id, &mut transaction).await?;
            let find = query_scalar("SELECT body FROM responses WHERE id = $1 AND leased_until IS NOT NULL").bind(id);
            let Some(old): Option<String> = find.fetch_optional(&mut *transaction).await? else { return Ok(false) };
            let growth = body.len() as i64 - old.len() as i64;
            grow(id, growth, &mut transaction).await?;
            let end =
                "UPDATE responses SET body = $2, size = size + $3, leased_until = NULL, request = NULL WHERE id = $1";
            query(end).bind(id).bind(body).bind(growth).execute(&mut *transaction).await?;
            transaction.commit().await.map(|()| true)
        })
        .await
    }

    /// Keeps a background response this server's. False if it has ended, or has been deleted.
    pub(crate) async fn renew_response(&self, id: &str) -> Result<bool, ApiError> {
        let renew = query("UPDATE responses SET leased_until = $2 WHERE id = $1 AND leased_until IS NOT NULL");
        let renewed = timed(renew.bind(id).bind(self.lease_end()).execute(&self.database().await?.writer)).await?;
        Ok(renewed.rows_affected() > 0)
    }

    /// Takes over a background response of this model whose server has gone. Gives its request and its body.
    pub(crate) async fn adopt_response(&self, model: &str) -> Result<Option<(String, String)>, ApiError> {
        let database = self.database().await?;
        timed(async {
            let find = query_scalar("SELECT id FROM responses WHERE leased_until < $1 AND model = $2 LIMIT 1");
            let id: Option<String> = find.bind(now()).bind(model).fetch_optional(&database.reader).await?;
            let Some(id) = id else { return Ok(None) };
            let take =
                "UPDATE responses SET leased_until = $3 WHERE id = $1 AND leased_until < $2 RETURNING request, body";
            Ok(query_as(take).bind(id).bind(now()).bind(self.lease_end()).fetch_all(&database.writer).await?.pop())
        })
        .await
    }
}
