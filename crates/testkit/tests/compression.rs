//! Request bodies in gzip and zstd.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use hilt_testkit::{Step, TestServer};
use reqwest::Method;
use serde_json::{Value, json};

use crate::batches;
use crate::database::Database;
use crate::messages::asking;
use crate::support::{BATCHES, CHAT, COMPLETIONS, MESSAGES, RESPONSES, chat, completion, fake_with_yaml, with};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 3).unwrap()
}

type Compress = fn(&[u8]) -> Vec<u8>;
const ENCODINGS: [(&str, Compress); 2] = [("gzip", gzip), ("zstd", zstd)];

async fn post(server: &TestServer, path: &str, encoding: &str, body: Vec<u8>) -> (u16, Value) {
    server.send(server.request(Method::POST, path).header("content-encoding", encoding).body(body)).await
}

#[tokio::test]
async fn every_api_reads_a_compressed_body_as_it_reads_a_plain_one() {
    let database = Database::sqlite();
    let (server, fake) = database.serve("", &[]).await;
    let spellings = ENCODINGS.into_iter().chain([(" GZip, identity", gzip as Compress), ("identity", <[u8]>::to_vec)]);
    for (encoding, compress) in spellings {
        for (path, body) in [
            (CHAT, chat(json!({}))),
            (COMPLETIONS, completion(json!({}))),
            (RESPONSES, json!({"input": "Hi"})),
            (MESSAGES, asking(json!({}))),
            ("/v2/models/tensorrt_llm/generate", json!({"text_input": "Hi"})),
        ] {
            let body = with(body, json!({"max_tokens": 1, "seed": 1}));
            server.ok(path, &body).await;
            let (status, reply) = post(&server, path, encoding, compress(body.to_string().as_bytes())).await;
            let [.., plain, decoded] = &fake.requests()[..] else { panic!("{path} did not generate") };
            assert_eq!((status, decoded), (200, plain), "{encoding} {path}: {reply}");
        }
        let batch = json!({"requests": [{"custom_id": "item-0", "params": asking(json!({"max_tokens": 1}))}]});
        let batch = post(&server, BATCHES, encoding, compress(batch.to_string().as_bytes())).await.1;
        assert_eq!(batches::results(&server, &batch).await.0, json!({"succeeded": 1}));
    }
}

#[tokio::test]
async fn a_body_of_many_steps_and_many_frames_is_whole() {
    let (server, _) = TestServer::fake(&[]).await;
    let mut rng = fastrand::Rng::with_seed(1);
    let noise: String = (0..1_500_000).map(|_| rng.alphanumeric()).collect();
    let body = json!({"input": "Hi", "store": false, "max_tokens": 1, "metadata": {"noise": noise}}).to_string();
    for (encoding, compress) in ENCODINGS {
        // Empty frames make pauses fall inside headers and trailers too.
        let (start, rest) = body.as_bytes().split_at(700_001);
        let framed = [compress(start), compress(b"").repeat(70_000), compress(rest)].concat();
        for bytes in [compress(body.as_bytes()), framed] {
            let (status, reply) = post(&server, RESPONSES, encoding, bytes).await;
            assert!(status == 200 && reply["metadata"]["noise"] == noise, "{encoding}: {:.200}", reply.to_string());
        }
    }
}

#[tokio::test]
async fn a_broken_or_unknown_encoding_is_named() {
    let (server, _) = TestServer::fake(&[]).await;
    let body = completion(json!({})).to_string().into_bytes();
    let mut wide = zstd::Encoder::new(Vec::new(), 3).unwrap();
    wide.window_log(27).unwrap();
    wide.write_all(&body).unwrap();
    let mut cases = vec![("zstd", wide.finish().unwrap())];
    for (encoding, compress) in ENCODINGS {
        let whole = compress(&body);
        cases.extend([(encoding, whole[..whole.len() - 1].to_vec()), (encoding, body.clone())]);
    }
    for (encoding, bytes) in cases {
        let (status, reply) = post(&server, COMPLETIONS, encoding, bytes).await;
        assert!(status == 400 && reply.to_string().contains(&format!("the body is not {encoding}")), "{reply}");
    }
    for encoding in ["br", "gzip, gzip"] {
        let request = server.request(Method::POST, MESSAGES).header("content-encoding", encoding);
        let response = request.body(gzip(&body)).send().await.unwrap();
        assert_eq!(response.status(), 415);
        assert_eq!(response.headers()["accept-encoding"], "gzip, zstd");
        assert_eq!(response.json::<Value>().await.unwrap()["type"], "error");
    }
}

#[tokio::test]
async fn the_decoded_size_is_held_to_the_limits() {
    let (server, fake) = fake_with_yaml("limits_config: {max_body_mib: 3, max_buffered_mib: 5}").await;
    let padded = |bytes: usize| completion(json!({"stream": true, "x": " ".repeat(bytes)})).to_string().into_bytes();
    for (encoding, compress) in ENCODINGS {
        // This would be 16 GiB in zstd, and 256 MiB in gzip.
        let bomb = compress(&vec![b' '; 16 << 20]).repeat(if encoding == "zstd" { 1024 } else { 16 });
        let (status, reply) = post(&server, COMPLETIONS, encoding, bomb).await;
        assert!(status == 413 && reply.to_string().contains("the decoded body is above 3 MiB"), "{reply}");
    }

    fake.script([Step::Hang]);
    let large = zstd(&padded((3 << 20) - 100));
    let request = server.request(Method::POST, COMPLETIONS).header("content-encoding", "zstd");
    let held = request.body(large.clone()).send().await.unwrap();
    assert_eq!(held.status(), 200);
    let (status, reply) = post(&server, COMPLETIONS, "zstd", large).await;
    assert!(status == 429 && reply.to_string().contains("max_buffered_mib"), "{reply}");
}
