//! An empty database of either kind, for tests that run on both.

use std::path::Path;
use std::time::Duration;

use hilt_serve::Registry;
use hilt_serve::config::Settings;
use hilt_testkit::{FakeGenerator, TestServer};
use serde_json::Value;
use sqlx::{AnyConnection, AssertSqlSafe, Connection};
use tempfile::TempDir;

use crate::support::with_yaml;

/// Makes tests of each function, which takes a [`Database`]: on SQLite, on PostgreSQL, and on a PostgreSQL that
/// defaults to `repeatable read` and is behind PgBouncer.
macro_rules! on_both {
    ($($name:ident),* $(,)?) => {
        mod sqlite {
            $(#[tokio::test] async fn $name() { super::$name(crate::database::Database::sqlite()).await })*
        }
        mod postgres {
            $(#[tokio::test]
            #[ignore = "needs .ci/postgres"]
            async fn $name() { super::$name(crate::database::Database::postgres().await).await })*
        }
        mod pooled_postgres {
            $(#[tokio::test]
            #[ignore = "needs .ci/postgres"]
            async fn $name() {
                let database = crate::database::Database::postgres().await;
                super::$name(database.with_default_isolation("repeatable read").await.through_pgbouncer()).await
            })*
        }
    };
}
pub(crate) use on_both;

pub(crate) struct Database {
    /// What servers are given.
    pub(crate) url: String,
    /// What a test's own SQL goes to.
    direct_url: String,
    pub(crate) folder: TempDir,
}

impl Database {
    pub(crate) fn sqlite() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let url = format!("sqlite://{}", folder.path().join("store.db").display());
        Self { direct_url: url.clone(), url, folder }
    }

    pub(crate) async fn postgres() -> Self {
        let name = format!("hilt_{:x}", fastrand::u64(..));
        administer(&format!("CREATE DATABASE {name}")).await;
        let url = format!("{}/{name}", std::env::var("HILT_TEST_POSTGRES").unwrap());
        Self { direct_url: url.clone(), url, folder: tempfile::tempdir().unwrap() }
    }

    pub(crate) async fn with_default_isolation(self, level: &str) -> Self {
        administer(&format!("ALTER DATABASE {} SET default_transaction_isolation = '{level}'", self.name())).await;
        self
    }

    pub(crate) fn through_pgbouncer(mut self) -> Self {
        self.url = format!("{}/{}", std::env::var("HILT_TEST_PGBOUNCER").unwrap(), self.name());
        self
    }

    /// An empty one of the same kind.
    pub(crate) async fn another(&self) -> Self {
        if self.url.starts_with("sqlite") {
            return Self::sqlite();
        }
        let other = Self::postgres().await;
        if self.url == self.direct_url { other } else { other.through_pgbouncer() }
    }

    /// Fills it from `FIXTURE.sqlite` or from `FIXTURE.postgres.sql`.
    pub(crate) async fn restore(&self, fixture: &Path) {
        match self.url.strip_prefix("sqlite://") {
            Some(file) => drop(std::fs::copy(fixture.with_extension("sqlite"), file).unwrap()),
            None => self.execute(&std::fs::read_to_string(fixture.with_extension("postgres.sql")).unwrap()).await,
        }
    }

    pub(crate) fn name(&self) -> &str {
        self.url.rsplit('/').next().unwrap()
    }

    /// `config` is the inside of `store_config`.
    pub(crate) fn settings(&self, config: &str, args: &[&str]) -> Settings {
        with_yaml(&format!("store_config: {{{config}}}"), &[&["--store", &self.url], args].concat()).unwrap()
    }

    pub(crate) async fn serve(&self, config: &str, args: &[&str]) -> (TestServer, FakeGenerator) {
        TestServer::fake_with(self.settings(config, args), Registry::builtin()).await
    }

    pub(crate) async fn number(&self, sql: &str) -> i64 {
        let sql = AssertSqlSafe(format!("SELECT CAST(COALESCE(({sql}), 0) AS BIGINT)"));
        sqlx::query_scalar(sql).fetch_one(&mut connect(&self.direct_url).await).await.unwrap()
    }

    pub(crate) async fn execute(&self, sql: &str) {
        // The database's default level may be one at which this would conflict with a server's writes.
        let level = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;";
        let prefix = if self.url.starts_with("postgres") { level } else { "" };
        execute(&self.direct_url, &format!("{prefix}{sql}")).await;
    }
}

/// Runs SQL on the PostgreSQL server, outside any test's database.
pub(crate) async fn administer(sql: &str) {
    execute(&format!("{}/postgres", std::env::var("HILT_TEST_POSTGRES").unwrap()), sql).await;
}

async fn execute(url: &str, sql: &str) {
    let mut connection = connect(url).await;
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await.unwrap();
    connection.close().await.unwrap();
}

async fn connect(url: &str) -> AnyConnection {
    sqlx::any::install_default_drivers();
    AnyConnection::connect(url).await.unwrap()
}

/// Asks until the answer is as wanted, and gives it.
pub(crate) async fn poll(ask: impl AsyncFn() -> Value, is_wanted: impl Fn(&Value) -> bool) -> Value {
    for _ in 0..6000 {
        let answer = ask().await;
        if is_wanted(&answer) {
            return answer;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    panic!("it is still {}", ask().await);
}
