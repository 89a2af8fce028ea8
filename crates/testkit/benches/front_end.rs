//! What the server costs around its engine, on loopback: streamed tokens a second beside a bare axum handler that
//! writes the same events, and the memory of an open stream.
#![allow(missing_docs)]

use std::convert::Infallible;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::response::Sse;
use axum::response::sse::Event;
use axum::routing::post;
use axum::serve::ListenerExt;
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use hilt_testkit::{FakeGenerator, Step, TestServer};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

/// As in `hilt`. The bare handler has it too.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PATH: &str = "/v1/chat/completions";
const TOKENS: usize = 1000;
const OPEN_STREAMS: usize = 1000;

fn request() -> Value {
    json!({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": TOKENS, "stream": true})
}

/// A server, and tokens that each make one event.
async fn hilt() -> (TestServer, FakeGenerator, Vec<u32>) {
    let (server, fake) = TestServer::fake(&[]).await;
    let sentence = server.encode("The quick brown fox jumps over the lazy dog. ").await;
    (server, fake, sentence.into_iter().cycle().take(TOKENS).collect())
}

/// Does nothing but send events. If it is paced, it yields before each, as the fake executor then does.
async fn bare(events: Arc<[String]>, is_paced: bool) -> SocketAddr {
    let handler = async move || {
        let event = move |index: usize| Ok::<_, Infallible>(Event::default().data(&events[index]));
        let wait = move |index| async move {
            if is_paced {
                tokio::task::yield_now().await;
            }
            index
        };
        Sse::new(stream::iter(0..TOKENS + 3).then(wait).map(event))
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap());
    tokio::spawn(async { axum::serve(listener, Router::new().route(PATH, post(handler))).await });
    address
}

/// Reads a stream to its end, and gives its length.
async fn read(client: &reqwest::Client, address: SocketAddr) -> usize {
    let mut response = client.post(format!("http://{address}{PATH}")).json(&request()).send().await.unwrap();
    let mut bytes = 0;
    while let Some(chunk) = response.chunk().await.unwrap() {
        bytes += chunk.len();
    }
    bytes
}

fn streaming(criterion: &mut Criterion) {
    stream_tokens(criterion, "paced_tokens", true);
    stream_tokens(criterion, "burst_of_tokens", false);
}

fn stream_tokens(criterion: &mut Criterion, name: &str, is_paced: bool) {
    let (runtime, client) = (Runtime::new().unwrap(), reqwest::Client::builder().no_proxy().build().unwrap());
    let (server, fake, tokens) = runtime.block_on(hilt());
    fake.script([if is_paced { Step::Emit(tokens) } else { Step::Burst(tokens) }]);
    let events = runtime.block_on(async { server.stream(PATH, &request()).await.collect().await });
    // The role, the finish and `[DONE]` are the other three.
    assert_eq!(events.len(), TOKENS + 3);
    let text = |event: &Value| event.as_str().map_or_else(|| event.to_string(), String::from);
    let bare = runtime.block_on(bare(events.iter().map(text).collect(), is_paced));
    let expected = runtime.block_on(read(&client, bare));

    let mut group = criterion.benchmark_group(name);
    for clients in [1, 64] {
        group.throughput(Throughput::Elements((clients * TOKENS) as u64));
        for (name, address) in [("hilt", server.address()), ("bare", bare)] {
            let one = || {
                let client = client.clone();
                runtime.spawn(async move { assert_eq!(read(&client, address).await, expected) })
            };
            group.bench_function(BenchmarkId::new(name, clients), |bencher| {
                bencher.iter(|| {
                    runtime.block_on(join_all((0..clients).map(|_| one()))).into_iter().for_each(Result::unwrap)
                });
            });
        }
    }
}

/// It runs first, while the allocator has nothing to reuse. The clients are bare sockets, which take no memory here.
fn open_streams(_: &mut Criterion) {
    let runtime = Runtime::new().unwrap();
    let (server, fake, tokens) = runtime.block_on(hilt());
    fake.script([Step::Emit(tokens[..20].to_vec()), Step::Hang]);
    let open = || {
        let (mut socket, body) = (TcpStream::connect(server.address()).unwrap(), request().to_string());
        write!(socket, "POST {PATH} HTTP/1.1\r\nHost: hilt\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        BufReader::new(&socket)
            .lines()
            .filter(|line| line.as_ref().unwrap().starts_with("data:"))
            .nth(20)
            .unwrap()
            .unwrap();
        socket
    };
    let (_first, before) = (open(), resident_kib());
    let sockets: Vec<_> = (0..OPEN_STREAMS).map(|_| open()).collect();
    assert_eq!(server.status().running, sockets.len() + 1);
    println!("{OPEN_STREAMS} open streams: {:.1} KiB each\n", (resident_kib() - before) / OPEN_STREAMS as f64);
}

fn resident_kib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split_whitespace().skip_while(|&word| word != "VmRSS:").nth(1).unwrap().parse().unwrap()
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_secs(1)).measurement_time(Duration::from_secs(4));
    targets = open_streams, streaming
}
criterion_main!(benches);
