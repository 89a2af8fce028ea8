//! A transaction on either database. Every query of the store runs in one.

use std::time::Duration;

use hilt_protocol::{ApiError, ErrorKind};
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{Arguments, AssertSqlSafe, Encode, FromRow, Postgres, Sqlite, Type, query_as_with, query_with};

/// Settings are made for each transaction, because behind PgBouncer each may get another session.
///
/// - The store's locking needs `READ COMMITTED`, whatever the database's default is.
/// - A server that freezes must not keep its row locks from the others.
/// - Until a new batch's rows have been analysed, the planner takes them for few, and would sort all of them to find
///   the first. Forbidding that inflates its cost estimates, which would in turn start the JIT compiler.
pub(super) const BEGIN_POSTGRES: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '60s'; SET LOCAL enable_sort = off; SET LOCAL jit = off";

/// A database that takes longer than this over anything counts as dead.
pub(super) const TIMEOUT: Duration = Duration::from_secs(60);

const FAILED: &str = "the store has failed";

/// Dropping it rolls it back.
pub(super) enum Transaction {
    Sqlite(sqlx::Transaction<'static, Sqlite>),
    Postgres(sqlx::Transaction<'static, Postgres>),
}

/// The value of a `$N` in a query. Whatever comes from a client is passed as one of these, and never put in the SQL.
#[derive(Clone, Copy)]
pub(super) enum Param<'a> {
    Integer(Option<i64>),
    Text(Option<&'a str>),
    Bytes(&'a [u8]),
}

/// What a row of either database can be read as.
pub(super) trait Row: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin {}

impl<T: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin> Row for T {}

impl Transaction {
    /// Gives the number of rows that were changed.
    pub(super) async fn execute(&mut self, sql: &str, params: &[Param<'_>]) -> Result<u64, ApiError> {
        let sql = AssertSqlSafe(sql);
        timed(async {
            Ok(match self {
                Self::Sqlite(own) => {
                    query_with(sql, bind::<Sqlite>(params)?).execute(&mut **own).await?.rows_affected()
                }
                Self::Postgres(own) => {
                    query_with(sql, bind::<Postgres>(params)?).execute(&mut **own).await?.rows_affected()
                }
            })
        })
        .await
    }

    pub(super) async fn fetch_all<T: Row>(&mut self, sql: &str, params: &[Param<'_>]) -> Result<Vec<T>, ApiError> {
        let sql = AssertSqlSafe(sql);
        timed(async {
            match self {
                Self::Sqlite(own) => query_as_with(sql, bind::<Sqlite>(params)?).fetch_all(&mut **own).await,
                Self::Postgres(own) => query_as_with(sql, bind::<Postgres>(params)?).fetch_all(&mut **own).await,
            }
        })
        .await
    }

    /// For a query that gives one row at most.
    pub(super) async fn fetch_optional<T: Row>(
        &mut self,
        sql: &str,
        params: &[Param<'_>],
    ) -> Result<Option<T>, ApiError> {
        Ok(self.fetch_all(sql, params).await?.pop())
    }

    pub(super) async fn commit(self) -> Result<(), ApiError> {
        match self {
            Self::Sqlite(own) => timed(own.commit()).await,
            Self::Postgres(own) => timed(own.commit()).await,
        }
    }
}

fn bind<DB: sqlx::Database>(params: &[Param<'_>]) -> sqlx::Result<DB::Arguments>
where
    Option<i64>: for<'a> Encode<'a, DB> + Type<DB>,
    for<'a> Option<&'a str>: Encode<'a, DB> + Type<DB>,
    for<'a> &'a [u8]: Encode<'a, DB> + Type<DB>,
{
    let mut arguments = DB::Arguments::default();
    for param in params {
        let added = match *param {
            Param::Integer(number) => arguments.add(number),
            Param::Text(text) => arguments.add(text),
            Param::Bytes(bytes) => arguments.add(bytes),
        };
        added.map_err(sqlx::Error::Encode)?;
    }
    Ok(arguments)
}

/// Waits for the database, and gives its failure as a client should see it.
pub(super) async fn timed<T>(work: impl Future<Output = sqlx::Result<T>>) -> Result<T, ApiError> {
    let cause = match tokio::time::timeout(TIMEOUT, work).await {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(sqlx::Error::PoolTimedOut)) => "its database cannot be reached, or is too busy".into(),
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("its database has not answered in {} seconds", TIMEOUT.as_secs()),
    };
    Err(failure(&cause))
}

pub(super) fn failure(cause: &str) -> ApiError {
    ApiError::new(ErrorKind::Unavailable, format!("{FAILED}: {cause}"))
}

/// Whether this error is the store's own, and so no fault of the request that met it.
pub(crate) fn is_failure(error: &ApiError) -> bool {
    error.kind == ErrorKind::Unavailable && error.message.starts_with(FAILED)
}

impl From<i64> for Param<'_> {
    fn from(number: i64) -> Self {
        Self::Integer(Some(number))
    }
}

impl From<Option<i64>> for Param<'_> {
    fn from(number: Option<i64>) -> Self {
        Self::Integer(number)
    }
}

impl<'a> From<&'a str> for Param<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(Some(text))
    }
}

impl<'a> From<&'a String> for Param<'a> {
    fn from(text: &'a String) -> Self {
        Self::Text(Some(text))
    }
}

impl<'a> From<Option<&'a str>> for Param<'a> {
    fn from(text: Option<&'a str>) -> Self {
        Self::Text(text)
    }
}
