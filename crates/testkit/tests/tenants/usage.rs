//! `/v1/usage`, and the metrics that have a tenant's name.

use serde_json::{Value, json};

use super::{brief, clients, serve_fake, two_tenants};
use crate::database::{Database, on_both};
use crate::file_batches::{chat_lines, create_batch, wait_for_end};
use crate::files::upload;
use crate::support::{CHAT, series};

on_both!(a_tenant_is_given_its_own_tokens_from_all_replicas);

async fn a_tenant_is_given_its_own_tokens_from_all_replicas(database: Database) {
    let args = ["--served-model-name", "m", "--admin-key", "key-admin"];
    let (mut first, _) = serve_fake(&database, two_tenants(json!({})), &args).await;
    let [a, b] = clients(&first, ["a", "b"]);
    let prompt_tokens = a.ok(CHAT, &brief()).await["usage"]["prompt_tokens"].as_u64().unwrap();
    let batch = wait_for_end(a, &create_batch(a, &upload(a, chat_lines(3).as_bytes()).await.1, CHAT).await).await;
    b.ok(CHAT, &brief()).await;
    assert_eq!(series(&first, "tenant_generation_tokens_total", r#"tenant="a""#).await, 8.0);
    assert_eq!(series(&first, "tenant_prompt_tokens_total", r#"tenant="b""#).await, prompt_tokens as f64);
    assert_eq!(series(&first, "tenant_requests_in_flight", "").await, 0.0);
    assert!(!first.get("/metrics").await.1.as_str().unwrap().contains("key-"));
    first.terminate();
    first.exit().await.unwrap();

    let earlier = "INSERT INTO daily_usage VALUES ('a', '2020-02-29', 'old', 1, 2, 0, 3, 0)";
    database.execute(earlier).await;
    let (second, _) = serve_fake(&database, two_tenants(json!({})), &args).await;
    let [a, b, admin] = clients(&second, ["a", "b", "admin"]);
    a.ok(CHAT, &brief()).await;
    // The test may run across midnight.
    let sums = |report: Value| {
        let days = report["data"].as_array().unwrap().clone();
        ["requests", "input_tokens", "output_tokens"]
            .map(|key| days.iter().map(|day| day[key].as_u64().unwrap()).sum::<u64>())
    };
    let of_batch = batch["usage"]["input_tokens"].as_u64().unwrap();
    assert_eq!(sums(a.get("/v1/usage").await.1), [5, 2 * prompt_tokens + of_batch, 10]);
    assert_eq!(sums(b.get("/v1/usage?start_date=2020-01-01").await.1), [1, prompt_tokens, 2]);
    assert_eq!(sums(admin.get("/admin/usage").await.1)[0], 6);
    assert_eq!(a.get("/admin/usage").await.0, 401);

    let day = json!({"tenant": "a", "date": "2020-02-29", "model": "old", "requests": 1, "input_tokens": 2,
        "cached_tokens": 0, "output_tokens": 3, "reasoning_tokens": 0});
    assert_eq!(a.get("/v1/usage?end_date=2020-03-01").await.1["data"], json!([day]));
    for query in ["start_date=yesterday", "end_date=2021-02-29", "start_date=2021-01-02&end_date=2021-01-01"] {
        assert_eq!(a.get(&format!("/v1/usage?{query}")).await.0, 400, "{query}");
    }
}

#[tokio::test]
async fn without_an_admin_key_nobody_is_given_the_usage_of_all() {
    let database = Database::sqlite();
    let (server, _) = serve_fake(&database, two_tenants(json!({})), &[]).await;
    assert_eq!(clients(&server, ["a"])[0].get("/admin/usage").await.0, 404);
}
