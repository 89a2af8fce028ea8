//! Connecting, and bringing the schema up to date.

use std::fs::{DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use sqlx::any::AnyPoolOptions;
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AnyConnection, AnyPool, ConnectOptions, Connection, Executor, SqlSafeStr};

use crate::config::StoreLocation;

/// The format's versions, from 1. `docs/store.md` describes the latest.
const MIGRATIONS: [&str; 1] = [include_str!("migrations/1.sql")];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Database {
    pub(super) reader: AnyPool,
    /// On SQLite it has one connection, so that writers queue here and do not poll for the file's lock.
    pub(super) writer: AnyPool,
}

impl Database {
    pub(super) async fn open(location: &StoreLocation) -> anyhow::Result<Self> {
        sqlx::any::install_default_drivers();
        let pool = |connections| AnyPoolOptions::new().max_connections(connections).acquire_timeout(CONNECT_TIMEOUT);
        match location {
            StoreLocation::Postgres(url) => {
                migrate(url).await?;
                let pool = pool(8).connect_lazy(url)?;
                Ok(Self { reader: pool.clone(), writer: pool })
            }
            StoreLocation::Sqlite(path) => {
                let path = std::path::absolute(path)?;
                create_private(&path)?;
                let url = SqliteConnectOptions::new().filename(&path).to_url_lossy().to_string();
                // Servers that start together race to migrate, since SQLite has no lock for it. The loser looks again.
                if migrate(&url).await.is_err() {
                    tokio::time::sleep(Duration::from_millis(200)).await;
                    migrate(&url).await?;
                }
                // A commit is then safe from the death of the process, without waiting for the disk.
                let writer = pool(1).after_connect(|connection, _| {
                    let pragmas = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON";
                    Box::pin(async move { connection.execute(pragmas).await.map(drop) })
                });
                Ok(Self { writer: writer.connect(&url).await?, reader: pool(4).connect_lazy(&url)? })
            }
        }
    }
}

/// SQLite gives its other files the mode of this one.
fn create_private(path: &Path) -> anyhow::Result<()> {
    let folder = path.parent().context("it is not a file")?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    // Never opened if it is there: closing any handle to it would drop this process's locks on it.
    match File::options().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error.into()),
        _ => Ok(()),
    }
}

/// Writes nothing to a database that has a version which is not known here.
async fn migrate(url: &str) -> anyhow::Result<()> {
    let connection = tokio::time::timeout(CONNECT_TIMEOUT, AnyConnection::connect(url)).await;
    let mut connection = connection.context("its database does not answer")??;
    let migration = |(version, sql): (i64, &'static str)| {
        Migration::new(version, "hilt".into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    let migrator = Migrator::with_migrations((1..).zip(MIGRATIONS).map(migration).collect());
    let outcome = migrator.run_direct(None, &mut connection, false).await;
    connection.close().await?;
    if let Err(MigrateError::VersionMissing(version)) = outcome {
        bail!("it has format {version}, from a newer Hilt, and this one reads up to {}", MIGRATIONS.len());
    }
    Ok(outcome?)
}
