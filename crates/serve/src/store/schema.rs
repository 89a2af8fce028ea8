//! Migrates a database to the current format.
//!
//! An up-to-date database is only read, so its role needs no privilege to create anything. Otherwise all migrations run
//! in one transaction, under a lock that serializes servers that start together.

use anyhow::{Context, ensure};
use sqlx::migrate::{Migrate, Migration, MigrationType, Migrator};
use sqlx::{Connection, Executor, PgConnection, SqlSafeStr, SqliteConnection, query_scalar};

use super::transaction::BEGIN_POSTGRES;

/// The format's versions, from 1. `docs/store.md` describes the latest.
const MIGRATIONS: [&str; 3] =
    [include_str!("migrations/1.sql"), include_str!("migrations/2.sql"), include_str!("migrations/3.sql")];
const VERSION_TABLE: &str = "_sqlx_migrations";

pub(super) async fn upgrade_postgres(connection: &mut PgConnection) -> anyhow::Result<()> {
    let mut transaction = connection.begin_with(BEGIN_POSTGRES).await?;
    // The key is "hilt" in ASCII. sqlx's own lock belongs to a session, which PgBouncer would hand to someone else.
    transaction.execute("SELECT pg_advisory_xact_lock(1751739508)").await?;
    let has_versions = query_scalar("SELECT to_regclass($1) IS NOT NULL").bind(VERSION_TABLE);
    let has_versions: bool = has_versions.fetch_one(&mut *transaction).await?;
    if !(has_versions && is_current(&mut *transaction).await?) {
        let advice = format!(
            "it could not be brought to format {}, which takes a role that may create tables and owns Hilt's",
            MIGRATIONS.len()
        );
        migrator().run_direct(None, &mut *transaction, false).await.context(advice)?;
    }
    Ok(transaction.commit().await?)
}

pub(super) async fn upgrade_sqlite(connection: &mut SqliteConnection) -> anyhow::Result<()> {
    let has_versions = query_scalar("SELECT EXISTS (SELECT 1 FROM sqlite_schema WHERE name = $1)").bind(VERSION_TABLE);
    let has_versions: bool = has_versions.fetch_one(&mut *connection).await?;
    if has_versions && is_current(connection).await? {
        return Ok(());
    }
    let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await?;
    migrator().run_direct(None, &mut *transaction, false).await?;
    Ok(transaction.commit().await?)
}

/// Fails if the database has a version that is not known here.
async fn is_current(connection: &mut impl Migrate) -> anyhow::Result<bool> {
    let applied = connection.list_applied_migrations(VERSION_TABLE).await?;
    let version = applied.last().map_or(0, |migration| migration.version);
    let latest = MIGRATIONS.len() as i64;
    ensure!(version <= latest, "it has format {version}, from a newer Hilt, and this one reads up to {latest}");
    let applied = applied.iter().map(|migration| &migration.checksum);
    Ok(applied.eq(migrator().iter().map(|migration| &migration.checksum)))
}

fn migrator() -> Migrator {
    let migration = |(version, sql): (i64, &'static str)| {
        Migration::new(version, "hilt".into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    let mut migrator = Migrator::with_migrations((1..).zip(MIGRATIONS).map(migration).collect());
    migrator.set_locking(false);
    migrator
}
