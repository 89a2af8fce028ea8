//! OpenAI's Batch API, on both kinds of database.

use hilt_executor::Class;
use hilt_testkit::{Step, eventually};
use serde_json::{Value, json};

use crate::database::{Database, on_both, poll};
use crate::files::{self, download, upload};
use crate::several_models::{ScriptedChat, path_of};
use crate::support::{BATCHES, CHAT, COMPLETIONS, EMBEDDINGS, FILE_BATCHES, FILES, RESPONSES, chat};
use crate::tenants::Client;

on_both!(
    a_batch_ends_in_an_output_file_and_an_error_file,
    replicas_share_a_batch_and_each_result_is_there_once,
    what_was_cancelled_or_ran_out_of_time_is_in_the_error_file,
    bad_lines_are_reported_with_their_numbers,
    a_batch_cannot_grow_past_its_tenants_share,
    another_server_finalizes_what_a_dead_one_had_begun,
);

pub(crate) fn line(index: usize, url: &str, body: Value) -> String {
    format!("{}\n", json!({"custom_id": format!("item-{index}"), "method": "POST", "url": url, "body": body}))
}

pub(crate) fn chat_lines(count: usize) -> String {
    (0..count).map(|index| line(index, CHAT, chat(json!({"max_tokens": 2, "seed": index})))).collect()
}

pub(crate) async fn create_batch(client: Client<'_>, file: &Value, endpoint: &str) -> Value {
    client
        .ok(FILE_BATCHES, &json!({"input_file_id": file["id"], "endpoint": endpoint, "completion_window": "24h"}))
        .await
}

fn path(batch: &Value) -> String {
    format!("{FILE_BATCHES}/{}", batch["id"].as_str().unwrap())
}

pub(crate) async fn wait_for_end(client: Client<'_>, batch: &Value) -> Value {
    let has_ended =
        |batch: &Value| ["completed", "failed", "expired", "cancelled"].contains(&batch["status"].as_str().unwrap());
    poll(async || client.get(&path(batch)).await.1, has_ended).await
}

async fn start(client: Client<'_>, endpoint: &str, content: impl AsRef<[u8]>) -> Value {
    create_batch(client, &upload(client, content.as_ref()).await.1, endpoint).await
}

/// The lines of the file with this id, of which there are none if the id is null.
async fn lines(client: Client<'_>, id: &Value) -> Vec<Value> {
    let bytes = if id.is_null() { Vec::new() } else { download(client, id).await };
    String::from_utf8(bytes).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn custom_ids(lines: &[Value]) -> Vec<usize> {
    lines.iter().map(|line| line["custom_id"].as_str().unwrap()["item-".len()..].parse().unwrap()).collect()
}

async fn a_batch_ends_in_an_output_file_and_an_error_file(database: Database) {
    let (server, fake) = database.serve("", &["--served-model-name", "m"]).await;
    let client = Client::of(&server);
    let bodies = [json!({"max_tokens": 3}), json!({"temperature": "hot"}), json!({"max_tokens": 2, "stream": true})];
    let content: String = bodies.into_iter().enumerate().map(|(index, body)| line(index, CHAT, chat(body))).collect();
    let file = upload(client, content.as_bytes()).await.1;
    let expiry = json!({"anchor": "created_at", "seconds": 7200});
    let request =
        json!({"input_file_id": file["id"], "endpoint": CHAT, "metadata": {"a": "\0"}, "output_expires_after": expiry});
    let created = client.ok(FILE_BATCHES, &request).await;
    assert_eq!((&created["status"], &created["model"]), (&json!("in_progress"), &json!("m")));
    client.delete(&files::path(&file)).await;

    let batch = wait_for_end(client, &created).await;
    assert_eq!(batch["request_counts"], json!({"total": 3, "completed": 2, "failed": 1}));
    assert_eq!((&batch["status"], &batch["metadata"]), (&json!("completed"), &request["metadata"]));
    assert!(batch["completed_at"].as_i64() >= batch["created_at"].as_i64());
    assert!(fake.requests().iter().all(|request| request.class == Class::Background));

    let (outputs, errors) =
        (lines(client, &batch["output_file_id"]).await, lines(client, &batch["error_file_id"]).await);
    assert_eq!((custom_ids(&outputs), custom_ids(&errors)), (vec![0, 2], vec![1]));
    let direct = server.ok(CHAT, &chat(json!({"max_tokens": 3}))).await;
    assert_eq!(outputs[0]["response"]["body"]["choices"], direct["choices"]);
    assert_eq!(outputs[1]["response"]["body"]["object"], "chat.completion");
    assert_eq!(
        (&errors[0]["response"]["status_code"], &errors[0]["response"]["body"]["error"]["param"]),
        (&json!(400), &json!("temperature"))
    );
    let prompt_tokens = direct["usage"]["prompt_tokens"].as_u64().unwrap();
    assert_eq!([&batch["usage"]["input_tokens"], &batch["usage"]["output_tokens"]], [2 * prompt_tokens, 5]);

    let output_file = client.get(&files::path(&json!({"id": batch["output_file_id"]}))).await.1;
    assert_eq!(output_file["expires_at"], output_file["created_at"].as_i64().unwrap() + 7200);
    let (status, reply) =
        client.post(FILE_BATCHES, &json!({"input_file_id": output_file["id"], "endpoint": CHAT})).await;
    assert!(status == 400 && reply.to_string().contains("batch_output"), "{reply}");

    // Neither API sees the other's batches.
    let message_batch = server.ok(BATCHES, &crate::batches::batch_of(1)).await;
    crate::batches::results(&server, &message_batch).await;
    assert_eq!(client.get(FILE_BATCHES).await.1["data"], json!([batch]));
    assert_eq!(client.get(BATCHES).await.1["data"].as_array().unwrap().len(), 1);
    assert_eq!(
        (client.get(&path(&message_batch)).await.0, client.get(&crate::batches::path(&batch)).await.0),
        (404, 404)
    );

    // Once its files are deleted, nothing is left of its text or its room.
    for id in [&batch["output_file_id"], &batch["error_file_id"]] {
        client.delete(&files::path(&json!({"id": id}))).await;
    }
    let left = "SELECT (SELECT COUNT(*) FROM batch_items WHERE batch_id LIKE 'batch%') + reserved FROM batch_quota";
    poll(async || json!(database.number(left).await), |left| left == 0).await;
}

async fn replicas_share_a_batch_and_each_result_is_there_once(database: Database) {
    let replicas = [
        database.serve("lease_s: 2", &["--max-batch-size", "4"]).await,
        database.serve("lease_s: 2", &["--max-batch-size", "4"]).await,
    ];
    for (_, fake) in &replicas {
        fake.script([Step::Hang]);
    }
    let batch = start(Client::of(&replicas[0].0), CHAT, chat_lines(300)).await;
    eventually("both run items", || replicas.iter().all(|(server, _)| server.status().running == 4)).await;
    for (_, fake) in &replicas {
        fake.script([]);
        (0..4).for_each(|_| fake.resume());
    }
    let client = Client::of(&replicas[1].0);
    let batch = wait_for_end(client, &batch).await;
    assert_eq!(custom_ids(&lines(client, &batch["output_file_id"]).await), Vec::from_iter(0..300));
    assert!(batch["error_file_id"].is_null());
    assert_eq!(client.get(&format!("{FILES}?purpose=batch_output")).await.1["data"].as_array().unwrap().len(), 1);
}

async fn what_was_cancelled_or_ran_out_of_time_is_in_the_error_file(database: Database) {
    for (config, status, code) in
        [("lease_s: 1", "cancelled", "batch_cancelled"), ("lease_s: 1, batch_expiry_s: 2", "expired", "batch_expired")]
    {
        let (server, fake) = database.serve(config, &["--max-batch-size", "2", "--served-model-name", status]).await;
        let client = Client::of(&server);
        fake.script_with(|request| if request.sampling.seed == 0 { Vec::new() } else { vec![Step::Hang] });
        let batch = start(client, CHAT, chat_lines(6)).await;
        poll(async || client.get(&path(&batch)).await.1, |batch| batch["request_counts"]["completed"] == 1).await;
        if status == "cancelled" {
            assert!(client.ok(&format!("{}/cancel", path(&batch)), &json!({})).await["cancelling_at"].is_i64());
        }
        let batch = wait_for_end(client, &batch).await;
        assert!(
            batch["status"] == status && batch[format!("{status}_at")].is_i64() && batch["completed_at"].is_null(),
            "{batch}"
        );
        assert_eq!(custom_ids(&lines(client, &batch["output_file_id"]).await), [0]);
        let errors = lines(client, &batch["error_file_id"]).await;
        assert_eq!(custom_ids(&errors), [1, 2, 3, 4, 5]);
        assert!(errors.iter().all(|line| line["error"]["code"] == code && line["response"].is_null()), "{errors:?}");
    }
}

async fn bad_lines_are_reported_with_their_numbers(database: Database) {
    let (server, fake) = database.serve("", &["--strict-model-names"]).await;
    let client = Client::of(&server);
    let good = |index| line(index, CHAT, chat(json!({}))).into_bytes();
    let content = [
        good(0),
        b"\n{\"custom_id\": \"cut\n".into(),
        good(0),
        line(1, COMPLETIONS, json!({})).into(),
        b"{\"body\": {}}\n".into(),
        b"{\"custom_id\": \"\xe9\", \"body\": {}}\n".into(),
        b"{\"custom_id\": \"a\", \"method\": \"GET\", \"body\": {}}\n".into(),
        good(2),
    ];
    let batch = start(client, CHAT, content.concat()).await;
    assert!(batch["status"] == "failed" && batch["failed_at"].is_i64(), "{batch}");
    assert_eq!(client.get(&path(&batch)).await.1, batch);
    let summary = |fault: &Value| format!("{} {} {}", fault["line"], fault["code"], fault["message"]).replace('"', "");
    let faults = Vec::from_iter(batch["errors"]["data"].as_array().unwrap().iter().map(summary));
    let expected = [
        "3 invalid_json_line the line is not a JSON object: EOF while parsing a string at column",
        "4 duplicate_custom_id custom_id: `item-0` is on line 1 too",
        "5 invalid_url url: must be /v1/chat/completions",
        "6 invalid_request custom_id: this field is required",
        "7 invalid_json_line the line is not UTF-8",
        "8 invalid_request method: must be `POST`",
    ];
    assert!(
        faults.len() == expected.len() && faults.iter().zip(expected).all(|(fault, start)| fault.starts_with(start)),
        "{faults:#?}"
    );

    for (content, code) in
        [("\n \n".into(), "empty_file"), (line(0, CHAT, chat(json!({"model": "other"}))), "model_not_found")]
    {
        assert_eq!(start(client, CHAT, content).await["errors"]["data"][0]["code"], code);
    }
    assert!(fake.requests().is_empty());
}

async fn another_server_finalizes_what_a_dead_one_had_begun(database: Database) {
    let (server, fake) = database.serve("lease_s: 1", &[]).await;
    let client = Client::of(&server);
    fake.script([Step::Hang]);
    let batch = start(client, CHAT, chat_lines(1)).await;
    database.execute("UPDATE file_batches SET finalize_at = 9000000000000").await;
    fake.resume();
    poll(async || client.get(&path(&batch)).await.1, |batch| batch["status"] == "finalizing").await;
    database.execute("UPDATE file_batches SET finalize_at = 1").await;
    assert_eq!(custom_ids(&lines(client, &wait_for_end(client, &batch).await["output_file_id"]).await), [0]);
}

#[tokio::test]
async fn a_file_as_people_save_it_gives_the_same_requests() {
    let database = Database::sqlite();
    let (server, fake) = database.serve("", &["--max-batch-size", "1"]).await;
    let client = Client::of(&server);
    let clean: String = (0..2)
        .map(|index| line(index, COMPLETIONS, json!({"prompt": format!("é 世界 {index}"), "max_tokens": 1})))
        .collect();
    let with_mark = format!("\u{feff}{clean}");
    let variants: [Vec<u8>; 6] = [
        clean.clone().into(),
        with_mark.clone().into(),
        clean.replace('\n', "\r\n\r\n").into(),
        clean.trim_end().into(),
        with_mark.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        clean.replace(r#""method":"POST","url":"/v1/completions","#, "").into(),
    ];
    for (index, content) in variants.iter().enumerate() {
        let batch = wait_for_end(client, &start(client, COMPLETIONS, content).await).await;
        assert_eq!(custom_ids(&lines(client, &batch["output_file_id"]).await), [0, 1], "{index}: {batch}");
        assert_eq!(server.decode(&fake.requests().pop().unwrap().prompt).await, "é 世界 1");
    }
}

#[tokio::test]
async fn every_endpoint_answers_an_item_as_it_answers_a_client() {
    let database = Database::sqlite();
    let file = json!({"models": [path_of("llama3"), path_of("pooling/bert_mean")]});
    let (server, _) = ScriptedChat::serve(file, &["--store", &database.url]).await;
    let client = Client::of(&server);
    let cases = [
        (COMPLETIONS, json!({"prompt": ["a", "b"], "max_tokens": 2}), "/choices"),
        (RESPONSES, json!({"input": "Hi", "max_output_tokens": 2}), "/output/0/content"),
        (EMBEDDINGS, json!({"input": ["a", "b"]}), "/data"),
    ];
    for (endpoint, body, pointer) in cases {
        let mut item = body.clone();
        if endpoint == RESPONSES {
            item = crate::support::with(item, json!({"background": true, "stream": true}));
        }
        let batch = wait_for_end(client, &start(client, endpoint, line(0, endpoint, item)).await).await;
        let answer = lines(client, &batch["output_file_id"]).await[0]["response"]["body"].take();
        let direct = server.ok(endpoint, &body).await;
        assert_eq!(answer.pointer(pointer).unwrap(), direct.pointer(pointer).unwrap());
        assert_eq!(batch["usage"]["total_tokens"], direct["usage"]["total_tokens"]);
    }
    let (status, reply) =
        client.post(FILE_BATCHES, &json!({"input_file_id": "file-a", "endpoint": "/v1/moderations"})).await;
    assert_eq!((status, &reply["error"]["param"]), (400, &json!("endpoint")));
}

async fn a_batch_cannot_grow_past_its_tenants_share(database: Database) {
    let (server, fake) = database.serve("max_size_mib: 4", &["--max-batch-size", "1"]).await;
    let client = Client::of(&server);
    let scored = json!({"prompt": vec!["a"; 128], "max_tokens": 20, "logprobs": 5, "echo": true});
    let file =
        upload(client, (0..10).map(|index| line(index, COMPLETIONS, scored.clone())).collect::<String>().as_bytes())
            .await
            .1;
    let request = json!({"input_file_id": file["id"], "endpoint": COMPLETIONS, "completion_window": "24h"});
    assert_eq!(server.post(FILE_BATCHES, &request).await.0, 413);

    // Results that are far larger than was estimated stop the batch, and those that it has are kept.
    fake.script([Step::Hang]);
    let batch = start(client, CHAT, chat_lines(4)).await;
    eventually("an item runs", || server.status().running == 1).await;
    database.execute("UPDATE batches SET size = size + 4000000").await;
    fake.resume();
    let batch = wait_for_end(client, &batch).await;
    assert_eq!(custom_ids(&lines(client, &batch["output_file_id"]).await), [0]);
    let errors = lines(client, &batch["error_file_id"]).await;
    assert_eq!(custom_ids(&errors), [1, 2, 3]);
    assert!(errors[0]["response"]["body"]["error"]["message"].as_str().unwrap().contains("max_size_mib"), "{errors:?}");
}

#[tokio::test]
async fn an_item_cannot_make_a_write_that_would_be_repeated_after_a_crash() {
    let database = Database::sqlite();
    let (server, _) = database.serve("", &[]).await;
    let client = Client::of(&server);
    let conversation = client.ok("/v1/conversations", &json!({})).await;
    let content = line(0, RESPONSES, json!({"input": "Hi", "conversation": conversation["id"]}))
        + &line(1, RESPONSES, json!({"input": "Hi", "request_id": "mine"}));
    let batch = wait_for_end(client, &start(client, RESPONSES, content).await).await;
    let errors = lines(client, &batch["error_file_id"]).await;
    assert_eq!(
        Vec::from_iter(errors.iter().map(|line| &line["response"]["body"]["error"]["param"])),
        ["conversation", "request_id"]
    );
}
