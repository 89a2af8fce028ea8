//! OpenAI's Files, on both kinds of database.

use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::database::{Database, on_both, poll};
use crate::support::{FILES, with_yaml};
use crate::tenants::Client;

on_both!(a_file_is_kept_byte_for_byte_listed_and_deleted, an_upload_that_is_left_or_has_expired_leaves_nothing);

const FORM: &str = "multipart/form-data; boundary=cut";
const LEFT_BEHIND: &str =
    "SELECT (SELECT COUNT(*) FROM files) + (SELECT COUNT(*) FROM file_chunks) + reserved FROM batch_quota";

fn form(fields: &[(&str, &[u8])]) -> Vec<u8> {
    let mut body = Vec::new();
    for (name, value) in fields {
        let filename = if *name == "file" { "; filename=\"données.jsonl\"" } else { "" };
        body.extend(format!("--cut\r\nContent-Disposition: form-data; name=\"{name}\"{filename}\r\n\r\n").bytes());
        body.extend([value, &b"\r\n"[..]].concat());
    }
    [body, b"--cut--\r\n".into()].concat()
}

async fn send_form(client: Client<'_>, body: Vec<u8>) -> (u16, Value) {
    client.server.send(client.request(Method::POST, FILES).header("content-type", FORM).body(body)).await
}

pub(crate) async fn upload(client: Client<'_>, content: &[u8]) -> (u16, Value) {
    send_form(client, form(&[("purpose", b"batch"), ("file", content)])).await
}

pub(crate) fn path(file: &Value) -> String {
    format!("{FILES}/{}", file["id"].as_str().unwrap())
}

pub(crate) async fn download(client: Client<'_>, id: &Value) -> Vec<u8> {
    let path = format!("{FILES}/{}/content", id.as_str().unwrap());
    let response = client.request(Method::GET, &path).send().await.unwrap();
    response.error_for_status().unwrap().bytes().await.unwrap().into()
}

async fn a_file_is_kept_byte_for_byte_listed_and_deleted(database: Database) {
    let (server, _) = database.serve("", &[]).await;
    let client = Client::of(&server);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut files = Vec::new();
    for len in [0, 1 << 20, (5 << 19) + 3] {
        let mut content = vec![0; len];
        rng.fill(&mut content);
        let fields = [("file", &content[..]), ("expires_after[seconds]", b"3600"), ("purpose", b"batch")];
        let (status, file) = send_form(client, form(&fields)).await;
        assert_eq!((status, &file["bytes"], &file["filename"]), (200, &json!(len), &json!("données.jsonl")), "{file}");
        assert_eq!(file["expires_at"], file["created_at"].as_i64().unwrap() + 3600);
        assert_eq!(client.get(&path(&file)).await.1, file);
        assert!(download(client, &file["id"]).await == content);
        files.push(file);
        tokio::time::sleep(std::time::Duration::from_millis(2)).await;
    }
    assert_eq!(client.get(&format!("{FILES}?order=asc&purpose=batch")).await.1["data"], json!(files));
    assert_eq!(client.get(&format!("{FILES}?purpose=batch_output")).await.1["data"], json!([]));

    // A client that deletes as it lists goes on from a file that is gone.
    let mut after = String::new();
    for (index, file) in files.iter().enumerate().rev() {
        let page = client.get(&format!("{FILES}?limit=1{after}")).await.1;
        assert_eq!((&page["data"], &page["has_more"]), (&json!([file]), &json!(index > 0)));
        assert_eq!(client.delete(&path(file)).await.1["deleted"], true);
        assert_eq!(client.get(&path(file)).await.0, 404);
        after = format!("&after={}", page["last_id"].as_str().unwrap());
    }
    assert_eq!(database.number(LEFT_BEHIND).await, 0);
}

async fn an_upload_that_is_left_or_has_expired_leaves_nothing(database: Database) {
    let (server, _) = database.serve("max_age_s: 2", &[]).await;
    let client = Client::of(&server);
    let left_behind = async || json!(database.number(LEFT_BEHIND).await);
    let body = form(&[("purpose", b"batch"), ("file", &[b'x'; 3 << 20])]);
    let mut stream = tokio::net::TcpStream::connect(server.address()).await.unwrap();
    let head = format!(
        "POST {FILES} HTTP/1.1\r\nhost: localhost\r\ncontent-type: {FORM}\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    stream.write_all(&[head.as_bytes(), &body[..2 << 20]].concat()).await.unwrap();
    poll(left_behind, |count| count != 0).await;
    assert_eq!(client.get(FILES).await.1["data"], json!([]));
    drop(stream);
    poll(left_behind, |count| count == 0).await;

    let file = upload(client, b"{}").await.1;
    poll(left_behind, |count| count == 0).await;
    assert_eq!(client.get(&path(&file)).await.0, 404);
}

#[tokio::test]
async fn a_bad_upload_is_refused_with_its_cause() {
    let database = Database::sqlite();
    let settings = with_yaml("limits_config: {max_batch_body_mib: 4}", &["--store", &database.url]).unwrap();
    let (server, _) = hilt_testkit::TestServer::fake_with(settings, hilt_serve::Registry::builtin()).await;
    let client = Client::of(&server);
    let (purpose, file): ((_, &[u8]), (_, &[u8])) = (("purpose", b"batch"), ("file", b"{}"));
    let cases = [
        (form(&[purpose]), 400, "file: this field is required"),
        (form(&[file]), 400, "purpose: this field is required"),
        (form(&[file, ("purpose", b"fine-tune")]), 400, "must be `batch`"),
        (form(&[purpose, file, file]), 400, "only one"),
        (form(&[purpose, file, ("expires_after[seconds]", b"5")]), 400, "expires_after.seconds"),
        (form(&[purpose, file])[..150].into(), 400, "not a whole multipart form"),
        (form(&[purpose, ("file", &[0; (4 << 20) + 1])]), 413, "max_batch_body_mib"),
        (form(&[("note", &[b'x'; 3 << 20]), purpose, file]), 413, "outside the field `file`"),
        (vec![b'x'; 3 << 20], 413, "outside the field `file`"),
    ];
    for (body, expected, cause) in cases {
        let (status, reply) = send_form(client, body).await;
        assert!(status == expected && reply.to_string().contains(cause), "{cause}: {status} {reply}");
    }
    let (status, reply) = client.post(FILES, &json!({"purpose": "batch"})).await;
    assert!(status == 400 && reply.to_string().contains("multipart/form-data"), "{reply}");
    poll(async || json!(database.number(LEFT_BEHIND).await), |count| count == 0).await;
}
