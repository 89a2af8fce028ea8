//! Connecting to either database, and beginning transactions on it.

use std::fs::{DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use hilt_protocol::ApiError;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions};
use sqlx::{Connection, Executor, PgConnection, PgPool, SqliteConnection, SqlitePool};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::schema;
use super::transaction::{BEGIN_POSTGRES, Transaction, timed};
use crate::config::StoreLocation;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// With `synchronous = NORMAL` a commit is safe from the death of the process, without waiting for the disk.
const SQLITE_WRITER_PRAGMAS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
    PRAGMA secure_delete = ON; PRAGMA journal_size_limit = 67108864";

pub(super) enum Database {
    Sqlite {
        reader: SqlitePool,
        /// The pool for writes. It has one connection, so that writers queue here rather than poll for the file lock.
        writer: SqlitePool,
        /// Held for each chunk of a large write.
        bulk: Mutex<()>,
    },
    Postgres(PgPool),
}

impl Database {
    pub(super) async fn open(location: &StoreLocation) -> anyhow::Result<Self> {
        match location {
            StoreLocation::Postgres(url) => Self::open_postgres(url).await,
            StoreLocation::Sqlite(path) => Self::open_sqlite(&std::path::absolute(path)?).await,
        }
    }

    async fn open_postgres(url: &str) -> anyhow::Result<Self> {
        // PgBouncer refuses a client that sets `extra_float_digits`, and may not keep track of named statements. An
        // unnamed one is safe inside a transaction.
        let options = url.parse::<PgConnectOptions>()?.extra_float_digits(None).statement_cache_capacity(0);
        let connection = tokio::time::timeout(CONNECT_TIMEOUT, PgConnection::connect_with(&options)).await;
        let mut connection = connection.context("its database does not answer")??;
        schema::upgrade_postgres(&mut connection).await?;
        connection.close().await?;
        let pool = PgPoolOptions::new().max_connections(8).acquire_timeout(CONNECT_TIMEOUT);
        Ok(Self::Postgres(pool.connect_lazy_with(options)))
    }

    async fn open_sqlite(path: &Path) -> anyhow::Result<Self> {
        create_private(path)?;
        let options = SqliteConnectOptions::new().filename(path).busy_timeout(CONNECT_TIMEOUT);
        let mut connection = SqliteConnection::connect_with(&options).await?;
        let upgraded = schema::upgrade_sqlite(&mut connection).await;
        connection.close().await?;
        upgraded?;

        let pool = |connections| SqlitePoolOptions::new().max_connections(connections).acquire_timeout(CONNECT_TIMEOUT);
        let writer = pool(1).after_connect(|connection, _| {
            Box::pin(async move { connection.execute(SQLITE_WRITER_PRAGMAS).await.map(drop) })
        });
        Ok(Self::Sqlite {
            writer: writer.connect_with(options.clone()).await?,
            reader: pool(4).connect_lazy_with(options),
            bulk: Mutex::new(()),
        })
    }

    pub(super) async fn begin_read(&self) -> Result<Transaction, ApiError> {
        match self {
            Self::Sqlite { reader, .. } => timed(reader.begin()).await.map(Transaction::Sqlite),
            Self::Postgres(pool) => timed(pool.begin_with(BEGIN_POSTGRES)).await.map(Transaction::Postgres),
        }
    }

    pub(super) async fn begin_write(&self) -> Result<Transaction, ApiError> {
        match self {
            Self::Sqlite { writer, .. } => timed(writer.begin_with("BEGIN IMMEDIATE")).await.map(Transaction::Sqlite),
            Self::Postgres(pool) => timed(pool.begin_with(BEGIN_POSTGRES)).await.map(Transaction::Postgres),
        }
    }

    /// Runs the transaction for one chunk of a large write.
    ///
    /// SQLite allows one writer at a time, so chunks are serialized and a request waits behind at most one. The pause
    /// after each chunk lets another process, which polls for the file lock, acquire it.
    pub(super) async fn bulk_write<T>(&self, chunk: impl Future<Output = T>) -> T {
        let Self::Sqlite { bulk, .. } = self else { return chunk.await };
        let _turn = bulk.lock().await;
        let start = Instant::now();
        let outcome = chunk.await;
        let pause = start.elapsed() / 3;
        // The timer's resolution is one millisecond.
        if pause >= Duration::from_millis(1) {
            tokio::time::sleep(pause).await;
        }
        outcome
    }
}

/// Creates the database file with owner-only permissions. SQLite gives its other files the same mode.
fn create_private(path: &Path) -> anyhow::Result<()> {
    let folder = path.parent().context("it is not a file")?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    // Never open an existing file: closing any handle to it would release this process's locks on it.
    match File::options().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error.into()),
        _ => Ok(()),
    }
}
