//! PostgreSQL as it is deployed: behind PgBouncer, with a stricter isolation level, and for a role with few rights.

use futures_util::future::join_all;
use hilt_serve::Registry;
use hilt_testkit::TestServer;
use serde_json::json;

use crate::batches::{batch_of, results};
use crate::database::{Database, administer};
use crate::stored_responses::say;
use crate::support::BATCHES;

/// Three replicas start together, and then contend for one conversation and for the same batches.
async fn replicas_contend(database: &Database) {
    let replicas = join_all((0..3).map(|_| database.serve("lease_s: 8", &["--max-batch-size", "4"]))).await;
    let server = |index: usize| &replicas[index % replicas.len()].0;
    let root = say(server(0), "root", &json!(null)).await;
    let turns = join_all((0..30).map(|index| say(server(index), "branch", &root)));
    let batches = join_all((0..6).map(async |index| {
        let batch = server(index).ok(BATCHES, &batch_of(30)).await;
        results(server(index + 1), &batch).await.0
    }));
    let (turns, counts) = tokio::join!(turns, batches);
    assert_eq!(counts, vec![json!({"succeeded": 30}); 6]);
    for (index, turn) in turns.iter().enumerate().take(3) {
        say(server(index + 1), "again", turn).await;
    }
    let generated: usize = replicas.iter().map(|(_, fake)| fake.requests().len()).sum();
    assert_eq!(generated, 1 + 30 + 6 * 30 + 3);
    let drift = "SELECT (SELECT SUM(size) FROM conversations) - (SELECT SUM(size) FROM responses)";
    assert_eq!(database.number(drift).await, 0);
    assert_eq!(database.number("SELECT reserved FROM batch_quota").await, 0);
}

#[tokio::test]
#[ignore = "needs .ci/postgres"]
async fn any_default_isolation_level_will_do_with_or_without_pgbouncer() {
    for level in ["repeatable read", "serializable"] {
        replicas_contend(&Database::postgres().await.with_default_isolation(level).await).await;
        replicas_contend(&Database::postgres().await.with_default_isolation(level).await.through_pgbouncer()).await;
    }
}

#[tokio::test]
#[ignore = "needs .ci/postgres"]
async fn a_role_without_create_will_do_once_the_schema_is_current() {
    let create_role = "DO $$ BEGIN CREATE ROLE hilt_limited LOGIN; EXCEPTION WHEN duplicate_object THEN END $$";
    administer(create_role).await;
    for mut database in [Database::postgres().await, Database::postgres().await.through_pgbouncer()] {
        database.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC").await;
        let owner = database.settings("", &[]);
        database.url = database.url.replace("//hilt@", "//hilt_limited@");
        let refusal = TestServer::start(&database.settings("", &[]), &Registry::builtin()).await.err().unwrap();
        assert!(format!("{refusal:#}").contains("takes a role that may create tables"), "{refusal:#}");

        drop(TestServer::fake_with(owner, Registry::builtin()).await);
        let grant = "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO hilt_limited;
            REVOKE INSERT, UPDATE, DELETE ON _sqlx_migrations FROM hilt_limited";
        database.execute(grant).await;
        replicas_contend(&database).await;
    }
}
