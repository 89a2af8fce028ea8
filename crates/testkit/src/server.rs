//! A real server on a loopback port, and a client for it.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use futures_util::FutureExt;
use hilt_executor::model::ModelConfig;
use hilt_executor::{Limits, Status};
use hilt_serve::config::{Environment, Settings};
use hilt_serve::pipeline::Prompt;
use hilt_serve::text::Vocabulary;
use hilt_serve::{AppState, Registry, Server};
use reqwest::{Client, Method, RequestBuilder, Response};
use serde_json::Value;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use crate::{FakeGenerator, HANG};

/// The settings of `hilt serve --port 0 ARGS` in an empty environment.
pub fn settings(args: &[&str]) -> anyhow::Result<Settings> {
    Settings::from_args(["--port", "0"].iter().chain(args), Environment::default())
}

/// A server built the way that `hilt serve` builds one. It stops when dropped.
///
/// Methods that give no `Result` panic on failure.
pub struct TestServer {
    address: SocketAddr,
    state: Arc<AppState>,
    client: Client,
    task: JoinHandle<anyhow::Result<()>>,
    shutdown: Arc<Notify>,
}

impl TestServer {
    /// Starts any server.
    pub async fn start(settings: &Settings, registry: &Registry) -> anyhow::Result<Self> {
        let server = Server::start(settings, registry).await?;
        let shutdown = Arc::new(Notify::new());
        let asked = Arc::clone(&shutdown).notified_owned();
        let delay = settings.drain_delay;
        Ok(Self {
            address: server.address(),
            state: Arc::clone(server.state()),
            client: Client::builder().no_proxy().timeout(HANG).build()?,
            task: tokio::spawn(server.serve(asked.map(move |()| delay))),
            shutdown,
        })
    }

    /// Serves the model in `folder` with these further flags, on the CPU unless they name a backend.
    pub async fn cpu(folder: &Path, args: &[&str]) -> anyhow::Result<Self> {
        let mut settings = settings(&[&["--backend", "cpu"], args].concat())?;
        settings.model = Some(folder.to_string_lossy().into());
        Self::start(&settings, &Registry::builtin()).await
    }

    /// Serves a [`FakeGenerator`] with these flags, and the tiny `llama3` tokenizer unless they name a model.
    pub async fn fake(args: &[&str]) -> (Self, FakeGenerator) {
        Self::fake_with(settings(args).expect("the flags are valid"), Registry::builtin()).await
    }

    /// Serves a [`FakeGenerator`] with these settings and routes.
    pub async fn fake_with(mut settings: Settings, registry: Registry) -> (Self, FakeGenerator) {
        let max_seq_len = settings.engine.max_seq_len.unwrap_or(8192);
        let folder = settings.model.as_ref().map_or_else(|| crate::tiny_model("llama3"), Into::into);
        let vocab_size = ModelConfig::read(&folder).expect("the model is a folder").vocab;
        let fake = FakeGenerator::new(Limits { max_seq_len, vocab_size });
        settings.backend = "fake".into();
        (Self::start(&settings, &registry.with_backend(fake.clone())).await.expect("the server starts"), fake)
    }

    /// The address that the server listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The state that is passed to the routes.
    pub fn state(&self) -> &Arc<AppState> {
        &self.state
    }

    /// Does what SIGTERM does.
    pub fn terminate(&self) {
        self.shutdown.notify_one();
    }

    /// Waits for it to end by itself, and gives what `hilt serve` would exit with.
    pub async fn exit(&mut self) -> anyhow::Result<()> {
        tokio::time::timeout(HANG, &mut self.task).await.expect("the server ends").expect("the server does not panic")
    }

    /// The load and progress of the server's executor.
    pub fn status(&self) -> Status {
        self.state.pipeline.status()
    }

    /// The table from token ids to bytes.
    pub fn vocabulary(&self) -> &Vocabulary {
        self.state.pipeline.vocabulary()
    }

    /// The token ids of `text`, with control tokens read as such and nothing added.
    pub async fn encode(&self, text: &str) -> Vec<u32> {
        let prompt = Prompt::Text { text: text.into(), add_special_tokens: false };
        self.state.pipeline.tokenize(prompt).await.expect("any text can be tokenized")
    }

    /// The text of `tokens`, with control tokens spelled out.
    pub async fn decode(&self, tokens: &[u32]) -> String {
        self.state.pipeline.detokenize(tokens.to_vec()).await.expect("the tokens are in the vocabulary")
    }

    /// Begins any request.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("http://{}{path}", self.address))
    }

    /// Gives the status and the body. A body that is not JSON is given as a string.
    pub async fn send(&self, request: RequestBuilder) -> (u16, Value) {
        let response = request.send().await.expect("the server answers");
        let status = response.status().as_u16();
        let body = response.text().await.expect("the body arrives");
        (status, json_or_string(&body))
    }

    /// [`send`](Self::send)s a GET.
    pub async fn get(&self, path: &str) -> (u16, Value) {
        self.send(self.request(Method::GET, path)).await
    }

    /// [`send`](Self::send)s a POST.
    pub async fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        self.send(self.request(Method::POST, path).json(body)).await
    }

    /// The body of a POST that must succeed.
    pub async fn ok(&self, path: &str, body: &Value) -> Value {
        let (status, reply) = self.post(path, body).await;
        assert_eq!(status, 200, "{reply}");
        reply
    }

    /// The events of a POST, with `stream` set, that must succeed.
    pub async fn stream(&self, path: &str, body: &Value) -> EventStream {
        let mut body = body.clone();
        body["stream"] = true.into();
        let response = self.request(Method::POST, path).json(&body).send().await.expect("the server answers");
        assert_eq!(response.status(), 200, "{:?}", response.text().await);
        EventStream::from(response)
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// A stream of server-sent events. Dropping it disconnects.
pub struct EventStream {
    response: Response,
    buffer: Vec<u8>,
}

impl From<Response> for EventStream {
    fn from(response: Response) -> Self {
        assert!(response.headers()["content-type"].as_bytes().starts_with(b"text/event-stream"), "{response:?}");
        Self { response, buffer: Vec::new() }
    }
}

impl EventStream {
    /// The next event or comment as it was sent, without the blank line after it.
    pub async fn next_raw(&mut self) -> Option<String> {
        loop {
            if let Some(end) = self.buffer.windows(2).position(|pair| pair == b"\n\n") {
                let event: Vec<u8> = self.buffer.drain(..end + 2).take(end).collect();
                return Some(String::from_utf8(event).expect("events are UTF-8"));
            }
            self.buffer.extend(self.response.chunk().await.expect("the stream ends cleanly")?);
        }
    }

    /// The next event's data. What is not JSON, such as `[DONE]`, is given as a string.
    pub async fn next(&mut self) -> Option<Value> {
        loop {
            if let Some(data) = self.next_raw().await?.lines().find_map(|line| line.strip_prefix("data: ")) {
                return Some(json_or_string(data));
            }
        }
    }

    /// The data of all remaining events.
    pub async fn collect(mut self) -> Vec<Value> {
        let mut events = Vec::new();
        while let Some(event) = self.next().await {
            events.push(event);
        }
        events
    }
}

fn json_or_string(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}
