//! A tenant's limits, and its shares of the queue, the memory and the store.

use hilt_testkit::{EventStream, Step};
use reqwest::header::HeaderMap;
use reqwest::{Method, Response};
use serde_json::{Value, json};

use super::{Client, brief, clients, serve_fake, tenant, two_tenants};
use crate::batches::batch_of;
use crate::database::{Database, on_both, poll};
use crate::file_batches::{chat_lines, create_batch, wait_for_end};
use crate::files::upload;
use crate::stored_responses::path;
use crate::support::{BATCHES, CHAT, COMPLETIONS, MESSAGES, RESPONSES, chat, prompt, series, with};

on_both!(a_flood_of_responses_pushes_out_only_its_own_tenants, files_and_batches_fill_only_their_tenants_share);

async fn send(client: Client<'_>, path: &str, body: &Value) -> Response {
    client.request(Method::POST, path).json(body).send().await.unwrap()
}

fn number(headers: &HeaderMap, name: &str) -> u64 {
    headers[name].to_str().unwrap().parse().unwrap()
}

#[tokio::test]
async fn requests_past_the_limit_get_a_429_with_each_apis_own_headers() {
    let database = Database::sqlite();
    let file = json!({"tenants": [tenant("a", json!({"requests_per_minute": 2})), tenant("b", json!({}))]});
    let (server, _) = serve_fake(&database, file, &[]).await;
    let [a, b] = clients(&server, ["a", "b"]);
    let first = send(a, CHAT, &brief()).await;
    assert_eq!(
        ["x-ratelimit-limit-requests", "x-ratelimit-remaining-requests"].map(|name| number(first.headers(), name)),
        [2, 1]
    );
    assert!(first.headers()["x-ratelimit-reset-requests"].to_str().unwrap().ends_with('s'));
    assert!(!first.headers().contains_key("x-ratelimit-limit-tokens"));
    assert_eq!(number(send(a, MESSAGES, &brief()).await.headers(), "anthropic-ratelimit-requests-remaining"), 0);

    for (path, pointer, kind) in
        [(CHAT, "/error/code", "rate_limit_exceeded"), (MESSAGES, "/error/type", "rate_limit_error")]
    {
        let refused = send(a, path, &brief()).await;
        let headers = refused.headers().clone();
        assert_eq!(refused.status(), 429);
        assert!((1..=30).contains(&number(&headers, "retry-after")));
        assert_eq!(number(&headers, "retry-after"), number(&headers, "retry-after-ms").div_ceil(1000));
        assert_eq!(headers.contains_key("anthropic-ratelimit-requests-reset"), path == MESSAGES);
        assert_eq!(headers.contains_key("x-ratelimit-reset-requests"), path == CHAT);
        assert_eq!(refused.json::<Value>().await.unwrap().pointer(pointer).unwrap(), kind);
    }
    assert_eq!(a.get("/v1/models").await.0, 200, "reading is not counted");
    let other = send(b, CHAT, &brief()).await;
    assert!(other.status() == 200 && !other.headers().contains_key("x-ratelimit-limit-requests"));
    assert_eq!(series(&server, "tenant_request_error_total", r#"tenant="a",http_code="429""#).await, 2.0);
}

#[tokio::test]
async fn prompts_and_replies_count_against_the_tokens_and_batches_do_not() {
    let database = Database::sqlite();
    let limited = |name| tenant(name, json!({"tokens_per_minute": 100}));
    let (server, _) = serve_fake(&database, json!({"tenants": [limited("a"), limited("b"), limited("c")]}), &[]).await;
    let [a, b, c] = clients(&server, ["a", "b", "c"]);
    let ask = |prompt_len, max_tokens: usize| json!({"prompt": prompt(1, prompt_len), "max_tokens": max_tokens, "ignore_eos": true});

    // Of prompts that come together, only those that fit are let in.
    let statuses = futures_util::future::join_all((0..5).map(async |_| a.post(COMPLETIONS, &ask(95, 0)).await.0)).await;
    assert_eq!(statuses.iter().filter(|&&status| status == 200).count(), 1, "{statuses:?}");

    // A reply is never cut off, and what it overdraws is waited out.
    assert_eq!(b.ok(COMPLETIONS, &ask(10, 290)).await["usage"]["total_tokens"], 300);
    let refused = send(b, COMPLETIONS, &ask(1, 1)).await;
    assert!(refused.status() == 429 && (61..=121).contains(&number(refused.headers(), "retry-after")), "{refused:?}");
    assert_eq!(number(refused.headers(), "x-ratelimit-remaining-tokens"), 0);

    let batch = wait_for_end(c, &create_batch(c, &upload(c, chat_lines(30).as_bytes()).await.1, CHAT).await).await;
    assert!(
        batch["request_counts"]["completed"] == 30 && batch["usage"]["total_tokens"].as_u64() > Some(200),
        "{batch}"
    );
    c.ok(COMPLETIONS, &ask(95, 0)).await;
}

#[tokio::test]
async fn the_executor_is_given_the_tenants_weight_and_a_priority_within_its_limit() {
    let database = Database::sqlite();
    let file = json!({"tenants": [tenant("a", json!({"max_priority": 0.25, "weight": 2}))]});
    let (server, fake) = serve_fake(&database, file, &[]).await;
    let [a] = clients(&server, ["a"]);
    for (asked, given) in [(json!(0.9), 0.25), (json!(null), 0.25), (json!(0.125), 0.125)] {
        a.ok(CHAT, &with(brief(), json!({"priority": asked}))).await;
        let request = fake.requests().pop().unwrap();
        assert_eq!((request.priority, &*request.tenant.name, request.tenant.weight), (given, "a", 2.0));
    }
}

#[tokio::test]
async fn a_queue_that_one_tenant_has_filled_still_takes_anothers_share() {
    let database = Database::sqlite();
    let (server, fake) =
        serve_fake(&database, two_tenants(json!({})), &["--max-batch-size", "2", "--max-queue-size", "6"]).await;
    fake.script([Step::Hang]);
    let mut streams = Vec::new();
    for (client, places) in clients(&server, ["a", "b"]).into_iter().zip([8, 4]) {
        for _ in 0..places {
            streams.push(EventStream::from(send(client, CHAT, &chat(json!({"stream": true}))).await));
        }
        assert_eq!(client.post(CHAT, &brief()).await.0, 429);
    }
}

#[tokio::test]
async fn large_bodies_of_one_tenant_leave_memory_for_anothers() {
    let database = Database::sqlite();
    let (server, fake) =
        serve_fake(&database, two_tenants(json!({"limits_config": {"max_buffered_mib": 4}})), &[]).await;
    fake.script([Step::Hang]);
    let [a, b] = clients(&server, ["a", "b"]);
    let large = chat(json!({"stream": true, "padding": "x".repeat(400 << 10)}));
    let mut streams = Vec::new();
    for (client, bodies) in [(a, 7), (b, 2)] {
        for _ in 0..bodies {
            streams.push(EventStream::from(send(client, CHAT, &large).await));
        }
        assert_eq!(client.post(CHAT, &large).await.0, 429);
    }
}

async fn a_flood_of_responses_pushes_out_only_its_own_tenants(database: Database) {
    let (server, _) = serve_fake(&database, two_tenants(json!({"store_config": {"max_size_mib": 0.1}})), &[]).await;
    let [a, b] = clients(&server, ["a", "b"]);
    let body = json!({"input": "word ".repeat(600), "max_output_tokens": 1});
    let mut kept = Vec::new();
    for _ in 0..5 {
        kept.push(path(&b.ok(RESPONSES, &body).await));
    }
    let first = path(&a.ok(RESPONSES, &body).await);
    let add_one = async || {
        a.ok(RESPONSES, &body).await;
        json!(a.get(&first).await.0)
    };
    poll(add_one, |status| status == 404).await;
    for path in kept {
        assert_eq!(b.get(&path).await.0, 200, "it is older than all that was dropped");
    }
    let of_a = database.number("SELECT SUM(size) FROM owned_conversations WHERE tenant = 'a'").await;
    assert!(of_a > 60_000, "what `b` leaves of its half is there for `a`, which has {of_a} bytes");
}

async fn files_and_batches_fill_only_their_tenants_share(database: Database) {
    let (server, fake) = serve_fake(&database, two_tenants(json!({"store_config": {"max_size_mib": 1}})), &[]).await;
    fake.script([Step::Hang]);
    let [a, b] = clients(&server, ["a", "b"]);
    assert_eq!(upload(a, &[b'x'; 500_000]).await.0, 413);
    let file = upload(a, &[b'x'; 460_000]).await.1;
    let (status, reply) = upload(a, &[b'x'; 20_000]).await;
    assert!(status == 429 && reply.to_string().contains("that the tenant `a` has"), "{reply}");
    assert_eq!(a.post(BATCHES, &batch_of(50)).await.0, 429);

    assert_eq!(upload(b, &[b'x'; 400_000]).await.0, 200);
    b.ok(BATCHES, &batch_of(50)).await;
    a.delete(&crate::files::path(&file)).await;
    a.ok(BATCHES, &batch_of(50)).await;
}
