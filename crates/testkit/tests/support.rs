//! What several topics share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hilt_executor::kernels::Dtype;
use hilt_testkit::{FakeGenerator, Step, TestServer, tiny_model};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const COMPLETIONS: &str = "/v1/completions";

/// `base` with the fields of `extra` on top.
pub(crate) fn with(mut base: Value, extra: Value) -> Value {
    base.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    base
}

pub(crate) fn chat(extra: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": "Hi"}]}), extra)
}

pub(crate) fn completion(extra: Value) -> Value {
    with(json!({"prompt": "Hi"}), extra)
}

pub(crate) async fn llama(args: &[&str]) -> TestServer {
    TestServer::cpu(&tiny_model("llama3"), args).await.unwrap()
}

/// A fake server that answers everything with `reply`.
pub(crate) async fn saying(reply: &str) -> (TestServer, FakeGenerator) {
    let (server, fake) = TestServer::fake(&[]).await;
    fake.script([Step::Emit(server.encode(reply).await), Step::Eos]);
    (server, fake)
}

/// The prompt of the fake's latest request, as text.
pub(crate) async fn last_prompt(server: &TestServer, fake: &FakeGenerator) -> String {
    server.decode(&fake.requests().pop().unwrap().prompt).await
}

/// The entries for one choice among a stream's chunks.
pub(crate) fn chunks_of(events: &[Value], index: usize) -> impl Iterator<Item = &Value> {
    let choices = events.iter().filter_map(|event| event["choices"].as_array()).flatten();
    choices.filter(move |choice| choice["index"] == index)
}

/// The strings at `pointer` in a choice's chunks, joined.
pub(crate) fn joined(events: &[Value], index: usize, pointer: &str) -> String {
    chunks_of(events, index).filter_map(|choice| choice.pointer(pointer)?.as_str()).collect()
}

/// Snapshots a text without the ids, times and version that change.
macro_rules! snapshot {
    ($name:expr, $text:expr) => {{
        let filters = vec![
            (r"[0-9a-f]{32}", "[id]"),
            (r#""created": ?\d+"#, r#""created":"[time]""#),
            (env!("CARGO_PKG_VERSION"), "[version]"),
        ];
        let text = $text;
        insta::with_settings!({filters => filters, omit_expression => true}, { insta::assert_snapshot!($name, text) })
    }};
}
pub(crate) use snapshot;

/// A stream exactly as it was sent.
pub(crate) async fn raw_stream(server: &TestServer, path: &str, body: &Value) -> String {
    let (mut stream, mut text) = (server.stream(path, body).await, String::new());
    while let Some(event) = stream.next_raw().await {
        text += &format!("{event}\n\n");
    }
    text
}

pub(crate) fn read_json(file: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap()
}

/// A copy of a tiny model, to be changed.
pub(crate) struct Folder(TempDir);

#[derive(Clone)]
pub(crate) struct Tensor {
    pub(crate) dtype: safetensors::Dtype,
    pub(crate) shape: Vec<usize>,
    pub(crate) data: Vec<u8>,
}

impl Tensor {
    pub(crate) fn convert(&mut self, to: Dtype) {
        assert_eq!(self.dtype, safetensors::Dtype::BF16);
        self.data = to.encode(&Dtype::Bf16.decode(&self.data));
        self.dtype = if to == Dtype::F16 { safetensors::Dtype::F16 } else { safetensors::Dtype::F32 };
    }
}

impl Folder {
    pub(crate) fn of(model: &str) -> Self {
        let folder = Self(TempDir::new().unwrap());
        for file in std::fs::read_dir(tiny_model(model)).unwrap().map(Result::unwrap) {
            folder.write(file.file_name().to_str().unwrap(), std::fs::read(file.path()).unwrap());
        }
        folder
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn arg(&self) -> &str {
        self.path().to_str().unwrap()
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.file(name), contents).unwrap();
    }

    pub(crate) fn remove(&self, name: &str) {
        std::fs::remove_file(self.file(name)).unwrap();
    }

    pub(crate) fn edit(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let mut value = read_json(&self.file(name));
        change(&mut value);
        self.write(name, value.to_string());
    }

    /// Sets top-level keys of a JSON file.
    pub(crate) fn set(&self, name: &str, keys: Value) {
        self.edit(name, |value| *value = with(value.take(), keys));
    }

    /// Replaces the weights, sharded or not, with one changed file.
    pub(crate) fn edit_weights(&self, change: impl FnOnce(&mut BTreeMap<String, Tensor>)) {
        let mut tensors = BTreeMap::new();
        for file in std::fs::read_dir(self.path()).unwrap().map(|file| file.unwrap().path()) {
            if file.extension().is_some_and(|extension| extension == "safetensors") {
                for (name, view) in SafeTensors::deserialize(&std::fs::read(&file).unwrap()).unwrap().iter() {
                    let tensor = Tensor { dtype: view.dtype(), shape: view.shape().into(), data: view.data().into() };
                    tensors.insert(name.to_owned(), tensor);
                }
            }
            if file.to_string_lossy().contains(".safetensors") {
                std::fs::remove_file(file).unwrap();
            }
        }
        change(&mut tensors);
        let views = tensors.iter().map(|(name, t)| (name, TensorView::new(t.dtype, t.shape.clone(), &t.data).unwrap()));
        self.write("model.safetensors", safetensors::serialize(views, None).unwrap());
    }

    pub(crate) async fn serve(&self, args: &[&str]) -> TestServer {
        TestServer::cpu(self.path(), args).await.unwrap()
    }
}

/// The scores that a server gives the tokens of a prompt, without the first.
pub(crate) async fn prompt_logprobs(server: &TestServer, prompt: &Value) -> Vec<f64> {
    let body = json!({"prompt": prompt, "echo": true, "logprobs": 0, "max_tokens": 0});
    let reply = server.ok(COMPLETIONS, &body).await;
    numbers(&reply["choices"][0]["logprobs"]["token_logprobs"])
}

/// The numbers in a list, without its nulls.
pub(crate) fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().filter_map(Value::as_f64).collect()
}

/// How far a server's prompt scores are from those of `transformers`, token by token.
pub(crate) async fn errors(server: &TestServer, model: &str) -> Vec<f64> {
    let mut errors = Vec::new();
    for prompt in read_json(&tiny_model(model).join("expected.json"))["prompts"].as_array().unwrap() {
        let (got, expected) = (prompt_logprobs(server, &prompt["ids"]).await, numbers(&prompt["logprobs"]));
        assert_eq!(got.len(), expected.len());
        errors.extend(got.iter().zip(expected).map(|(got, expected)| (got - expected).abs()));
    }
    errors
}

pub(crate) fn largest(errors: &[f64]) -> f64 {
    errors.iter().copied().max_by(f64::total_cmp).unwrap()
}
