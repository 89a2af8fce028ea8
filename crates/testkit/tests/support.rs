//! What several topics share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hilt_executor::kernels::Dtype;
use hilt_serve::Registry;
use hilt_serve::config::Settings;
use hilt_testkit::{FakeGenerator, Step, TestServer, tiny_model};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const COMPLETIONS: &str = "/v1/completions";
pub(crate) const RESPONSES: &str = "/v1/responses";
pub(crate) const MESSAGES: &str = "/v1/messages";
pub(crate) const EMBEDDINGS: &str = "/v1/embeddings";
pub(crate) const RERANK: &str = "/v1/rerank";
pub(crate) const SCORE: &str = "/v1/score";
pub(crate) const CONVERSATIONS: &str = "/v1/conversations";
pub(crate) const FILES: &str = "/v1/files";
pub(crate) const FILE_BATCHES: &str = "/v1/batches";
pub(crate) const BATCHES: &str = "/v1/messages/batches";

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

/// The settings of `hilt serve --config FILE ARGS`, with this in the file.
pub(crate) fn with_yaml(yaml: &str, args: &[&str]) -> Result<Settings, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, yaml).unwrap();
    let args = [&["--extra_llm_api_options", file.path().to_str().unwrap()], args].concat();
    hilt_testkit::settings(&args).map_err(|error| format!("{error:#}"))
}

pub(crate) async fn llama_with_yaml(yaml: &str, args: &[&str]) -> TestServer {
    let model = tiny_model("llama3");
    let settings = with_yaml(yaml, &[&[model.to_str().unwrap(), "--backend", "cpu"], args].concat()).unwrap();
    TestServer::start(&settings, &Registry::builtin()).await.unwrap()
}

pub(crate) async fn fake_with_yaml(yaml: &str) -> (TestServer, FakeGenerator) {
    TestServer::fake_with(with_yaml(yaml, &[]).unwrap(), Registry::builtin()).await
}

/// Random token ids for the tiny `llama3`.
pub(crate) fn prompt(seed: u64, len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u32(..997)).collect()
}

/// The sum of the Prometheus series `trtllm_NAME` that have `label` among their labels. There must be one.
pub(crate) async fn series(server: &TestServer, name: &str, label: &str) -> f64 {
    let text = server.get("/prometheus/metrics").await.1;
    let lines = text.as_str().unwrap().lines();
    let own = lines.filter(|line| line.starts_with(&format!("trtllm_{name}{{")) && line.contains(label));
    own.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).reduce(|a: f64, b| a + b).expect(name)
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

/// A chat's first choice as `{"reasoning", "content", "calls": [[name, arguments]], "finish"}`, without what is
/// empty. It is asked for streamed and not, and the two must agree.
pub(crate) async fn turn(server: &TestServer, body: &Value) -> Value {
    let summary = |reasoning: String, content: String, calls: Vec<[String; 2]>, finish: &Value| {
        let mut summary = json!({"reasoning": reasoning, "content": content, "calls": calls, "finish": finish});
        summary.as_object_mut().unwrap().retain(|_, value| *value != "" && *value != json!([]));
        summary
    };
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let call = |call: &Value| ["name", "arguments"].map(|key| text(&call["function"][key]));

    let choice = server.ok(CHAT, body).await["choices"][0].take();
    let message = &choice["message"];
    assert_eq!(message["reasoning"], message["reasoning_content"]);
    let calls = message["tool_calls"].as_array().unwrap().iter().map(call).collect();
    let whole = summary(text(&message["reasoning"]), text(&message["content"]), calls, &choice["finish_reason"]);

    let events = server.stream(CHAT, body).await.collect().await;
    let (mut calls, mut ids) = (Vec::<[String; 2]>::new(), std::collections::HashSet::new());
    for delta in chunks_of(&events, 0).filter_map(|chunk| chunk["delta"]["tool_calls"].as_array()).flatten() {
        if delta["index"] == calls.len() {
            assert!(ids.insert(delta["id"].as_str().unwrap()) && delta["type"] == "function", "{delta}");
            calls.push(call(delta));
        } else {
            assert!(delta["index"] == calls.len() - 1 && delta["id"].is_null() && delta["function"]["name"].is_null());
            calls.last_mut().unwrap()[1] += &call(delta)[1];
        }
    }
    let [reasoning, content] =
        ["/delta/reasoning_content", "/delta/content"].map(|pointer| joined(&events, 0, pointer));
    assert_eq!(summary(reasoning, content, calls, &joined(&events, 0, "/finish_reason").into()), whole, "{body}");
    whole
}

/// The turn that a scripted reply gives. It must be the same with a token for each character.
pub(crate) async fn parsed(server: &TestServer, fake: &FakeGenerator, reply: &str, body: &Value) -> Value {
    let (tokens, mut spelled) = (server.encode(reply).await, Vec::new());
    for character in reply.chars() {
        spelled.extend(server.encode(&character.to_string()).await);
    }
    fake.script([Step::Emit(spelled), Step::Eos]);
    let by_character = turn(server, body).await;
    fake.script([Step::Emit(tokens), Step::Eos]);
    assert_eq!(turn(server, body).await, by_character, "{reply}");
    by_character
}

/// Whether the request's grammar lets the model write this reply and then stop.
pub(crate) async fn allows(server: &TestServer, fake: &FakeGenerator, body: &Value, reply: &str) -> bool {
    let path = if body["input"].is_null() { CHAT } else { RESPONSES };
    server.ok(path, &with(body.clone(), json!({"max_tokens": 0}))).await;
    let request = fake.requests().pop().unwrap();
    let mut guide = request.constraint.expect("the request is constrained").start();
    let (vocabulary, mut rest, mut last) = (server.vocabulary(), reply.as_bytes(), None);
    loop {
        let mask =
            guide.next_mask(last).unwrap_or_else(|cause| panic!("{cause}: {reply:?}, with {} bytes left", rest.len()));
        if rest.is_empty() {
            return mask.allows(request.stop_tokens[0]);
        }
        let fitting = mask.tokens().filter(|&token| rest.starts_with(vocabulary.bytes(token)));
        let Some(token) = fitting.max_by_key(|&token| vocabulary.bytes(token).len()) else { return false };
        (rest, last) = (&rest[vocabulary.bytes(token).len()..], Some(token));
    }
}

/// `weather` takes a city, and may take days and a unit. `ping` takes nothing.
pub(crate) fn tools() -> Value {
    let properties = json!({
        "city": {"type": "string"}, "days": {"type": "integer"}, "unit": {"type": "string", "enum": ["C", "F"]},
    });
    let parameters = json!({"type": "object", "properties": properties, "required": ["city"]});
    json!([
        {"type": "function", "function": {"name": "weather", "description": "Sun <or> rain.", "parameters": parameters}},
        {"type": "function", "function": {"name": "ping"}},
    ])
}

/// Snapshots a text without the ids, times and version that change.
macro_rules! snapshot {
    ($name:expr, $text:expr) => {{
        let filters = vec![
            (r"[0-9a-f]{32}", "[id]"),
            (r#""created": ?\d+"#, r#""created":"[time]""#),
            (r#""(created|completed)_at": ?\d+"#, r#""${1}_at":"[time]""#),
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

/// Every file in a folder and in its subfolders, by its path from there.
pub(crate) fn files_in(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() {
            files.extend(files_in(&entry.path()).into_iter().map(|(path, bytes)| (format!("{name}/{path}"), bytes)));
        } else {
            files.insert(name, std::fs::read(entry.path()).unwrap());
        }
    }
    files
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
        for (name, contents) in files_in(&tiny_model(model)) {
            std::fs::create_dir_all(folder.file(&name).parent().unwrap()).unwrap();
            folder.write(&name, contents);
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

    /// Makes control tokens of these markers, with the ids from 1000 on.
    pub(crate) fn add_control_tokens(&self, markers: &[&str]) {
        self.edit("tokenizer.json", |tokenizer| {
            let added = tokenizer["added_tokens"].as_array_mut().unwrap();
            for (id, marker) in (1000..).zip(markers) {
                added.push(with(added[0].clone(), json!({"id": id, "content": marker})));
            }
        });
        self.set("config.json", json!({"vocab_size": 1024}));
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
    errors_against(server, &tiny_model(model)).await
}

/// The same for the checkpoint in any folder.
pub(crate) async fn errors_against(server: &TestServer, folder: &Path) -> Vec<f64> {
    errors_in(server, &folder.join("expected.json")).await
}

/// The same for the prompts in this file.
pub(crate) async fn errors_in(server: &TestServer, expected: &Path) -> Vec<f64> {
    let mut errors = Vec::new();
    for prompt in read_json(expected)["prompts"].as_array().unwrap() {
        let (got, expected) = (prompt_logprobs(server, &prompt["ids"]).await, numbers(&prompt["logprobs"]));
        assert_eq!(got.len(), expected.len());
        errors.extend(got.iter().zip(expected).map(|(got, expected)| (got - expected).abs()));
    }
    errors
}

pub(crate) fn largest(errors: &[f64]) -> f64 {
    errors.iter().copied().max_by(f64::total_cmp).unwrap()
}

pub(crate) fn mean(errors: &[f64]) -> f64 {
    errors.iter().sum::<f64>() / errors.len() as f64
}
