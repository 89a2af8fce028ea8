//! Clients that are slow, silent or too many.

use hilt_testkit::{Step, TestServer, eventually};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use crate::database::poll;
use crate::support::{COMPLETIONS, completion, fake_with_yaml};

async fn sending(server: &TestServer, text: &str) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut stream = socket.connect(server.address()).await.unwrap();
    stream.write_all(text.as_bytes()).await.unwrap();
    stream
}

/// A POST that announces `length` bytes.
fn post(length: usize, body: &str) -> String {
    format!(
        "POST {COMPLETIONS} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}"
    )
}

/// All that the server says before it closes the connection.
async fn answer(mut stream: TcpStream) -> String {
    let mut text = String::new();
    tokio::time::timeout(std::time::Duration::from_secs(100), stream.read_to_string(&mut text)).await.unwrap().unwrap();
    text
}

#[tokio::test]
async fn headers_and_bodies_that_never_end_are_given_up() {
    let (server, _) = fake_with_yaml("limits_config: {header_timeout_s: 0.5, body_timeout_s: 0.2}").await;
    let [silent, half] = [sending(&server, "").await, sending(&server, "POST / HTTP/1.1\r\nhost").await];
    let late = answer(sending(&server, &post(9, "{")).await).await;
    assert!(late.starts_with("HTTP/1.1 408") && late.contains("body_timeout_s"), "{late}");
    assert_eq!([answer(silent).await, answer(half).await], ["", ""]);
}

#[tokio::test]
async fn a_large_body_is_refused_unread_and_the_refusal_reaches_a_client_that_goes_on_sending() {
    let (server, _) = fake_with_yaml("limits_config: {max_body_mib: 1}").await;
    let body = "a".repeat(20 << 20);
    let chunked =
        format!("POST {COMPLETIONS} HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n{:x}\r\n{body}", body.len());
    for request in [post(body.len(), ""), post(body.len(), &body), chunked] {
        assert!(answer(sending(&server, &request).await).await.starts_with("HTTP/1.1 413"));
    }
}

#[tokio::test]
async fn bodies_share_their_memory() {
    let (server, fake) = fake_with_yaml("limits_config: {max_buffered_mib: 1}").await;
    fake.script([Step::Hang]);
    let body = completion(json!({"x": "a".repeat(600_000)}));
    let first = server.stream(COMPLETIONS, &body).await;
    let (status, reply) = server.post(COMPLETIONS, &body).await;
    assert!(status == 429 && reply.to_string().contains("max_buffered_mib"), "{reply}");

    drop(first);
    eventually("it is aborted", || server.status().running == 0).await;
    fake.script([Step::Eos]);
    poll(async || server.post(COMPLETIONS, &body).await.0.into(), |status| status == 200).await;
}

#[tokio::test]
async fn past_the_limit_on_connections_only_probes_are_answered() {
    let (server, _) = fake_with_yaml("limits_config: {max_connections: 2}").await;
    let held = [sending(&server, "").await, sending(&server, "").await];
    let (status, reply) = server.get("/v1/models").await;
    assert!(status == 429 && reply.to_string().contains("max_connections"), "{reply}");
    assert_eq!([server.get("/health_generate").await.0, server.get("/metrics").await.0], [200; 2]);
    drop(held);
    poll(async || server.get("/v1/models").await.0.into(), |status| status == 200).await;
}

#[tokio::test]
async fn a_client_that_stops_reading_is_dropped_and_its_work_aborted() {
    let (server, fake) = fake_with_yaml("limits_config: {send_timeout_s: 0.3}").await;
    fake.script([Step::Emit(server.encode(&"word ".repeat(500)).await), Step::Hang]);
    let body = completion(json!({"stream": true})).to_string();
    let _stalled = sending(&server, &post(body.len(), &body)).await;
    eventually("it has started", || fake.requests().len() == 1).await;
    eventually("it is aborted", || server.status().running == 0).await;
}

#[tokio::test]
async fn half_a_header_does_not_hold_up_a_shutdown() {
    let (mut server, _) = fake_with_yaml("limits_config: {header_timeout_s: 9999}").await;
    let _half = sending(&server, "POST / HTTP/1.1\r\nhost").await;
    server.get("/health").await;
    server.terminate();
    server.exit().await.unwrap();
}
