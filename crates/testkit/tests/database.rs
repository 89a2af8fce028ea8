//! An empty database of either kind, for tests that run on both.

use std::time::Duration;

use hilt_serve::Registry;
use hilt_serve::config::Settings;
use hilt_testkit::{FakeGenerator, TestServer};
use serde_json::Value;
use sqlx::{AnyConnection, AssertSqlSafe, Connection};
use tempfile::TempDir;

use crate::support::with_yaml;

/// Makes two tests of each function, which takes a [`Database`].
macro_rules! on_both {
    ($($name:ident),* $(,)?) => {
        mod sqlite {
            $(#[tokio::test] async fn $name() { super::$name(crate::database::Database::sqlite()).await })*
        }
        mod postgres {
            $(#[tokio::test]
            #[ignore = "needs HILT_TEST_POSTGRES, the URL of a server without a database's name"]
            async fn $name() { super::$name(crate::database::Database::postgres().await).await })*
        }
    };
}
pub(crate) use on_both;

pub(crate) struct Database {
    pub(crate) url: String,
    pub(crate) folder: TempDir,
}

impl Database {
    pub(crate) fn sqlite() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { url: format!("sqlite://{}", folder.path().join("store.db").display()), folder }
    }

    pub(crate) async fn postgres() -> Self {
        let name = format!("hilt_{:x}", fastrand::u64(..));
        administer(&format!("CREATE DATABASE {name}")).await;
        let url = format!("{}/{name}", std::env::var("HILT_TEST_POSTGRES").unwrap());
        Self { url, folder: tempfile::tempdir().unwrap() }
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
        sqlx::query_scalar(sql).fetch_one(&mut connect(&self.url).await).await.unwrap()
    }

    pub(crate) async fn execute(&self, sql: &str) {
        execute(&self.url, sql).await;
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
