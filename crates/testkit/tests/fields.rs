//! Every known request field, on every generating route, has its effect or is refused by name.
//!
//! The table is `fields.json`, which `e2e/test_fields.py` checks against the official clients' request types. A row is
//! for all routes, unless `only_on` lists some.
//!
//! - `honoured`: with `send` the request `shows` something that it does not show without. `with` is added both times,
//!   and `says` is the model's reply. If the row lists routes in `on`, the other routes must refuse it.
//! - `refused`: each of `fields` is a 400 with `value`, and changes nothing with `neutral`.
//! - `refused_inside`: `send` is a 400 that names `field`.
//! - `hints`: `send` gives the same work with and without `fields`, which the docs must list.

use hilt_executor::Request;
use hilt_testkit::{FakeGenerator, Step, TestServer, eventually};
use reqwest::Method;
use serde_json::{Value, json};

use crate::database::Database;
use crate::support::{CHAT, COMPLETIONS, Folder, MESSAGES, RESPONSES, chat, completion, with};

const TEMPLATE: &str = "{{ greeting }}{{ documents | tojson if documents }}\
    {{ 'effort=' ~ reasoning_effort if reasoning_effort }}\
    {{ 'thinking=on' if enable_thinking is true }}{{ 'thinking=off' if enable_thinking is false }}\
    {% for m in messages %}{{ m.role }}{{ m.name }}:{{ m.content }}<|im_end|>{% endfor %}\
    {{ 'assistant:' if add_generation_prompt }}";
const ROUTES: [&str; 5] = ["chat", "completions", "responses", "messages", "triton"];
const REPLY: &str = "One. Two.";

fn rows(section: &str) -> Vec<Value> {
    let table: Value = serde_json::from_str(include_str!("fields.json")).unwrap();
    table[section].as_array().unwrap().clone()
}

fn words(text: &Value) -> Vec<&str> {
    text.as_str().unwrap().split(' ').collect()
}

fn routes_of(row: &Value) -> Vec<&str> {
    row.get("only_on").map_or(ROUTES.to_vec(), words)
}

struct Bench {
    server: TestServer,
    fake: FakeGenerator,
    /// It takes the place of `conv_earlier` in a request.
    conversation: String,
    _database: Database,
}

/// What one request came to.
struct Outcome {
    status: u16,
    reply: String,
    requests: Vec<Request>,
}

impl Bench {
    /// Its model has a BOS token and a template that shows every variable. `resp_earlier` is stored, and so is a conversation.
    async fn start() -> Self {
        let folder = Folder::of("llama3");
        let bos = json!({"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}});
        let text = json!({"Sequence": {"id": "A", "type_id": 0}});
        let tokens = json!({"<|endoftext|>": {"id": "<|endoftext|>", "ids": [997], "tokens": ["<|endoftext|>"]}});
        let adds_bos =
            json!({"type": "TemplateProcessing", "single": [bos, text], "pair": [], "special_tokens": tokens});
        folder.set("tokenizer.json", json!({"post_processor": adds_bos}));
        let database = Database::sqlite();
        let flags = [folder.arg(), "--chat-template", TEMPLATE, "--reasoning-parser", "think"];
        let (server, fake) = database.serve("", &flags).await;
        let items = json!({"items": [{"role": "user", "content": "Long ago"}]});
        let conversation = server.ok("/v1/conversations", &items).await["id"].as_str().unwrap().to_owned();
        let bench = Self { server, fake, conversation, _database: database };
        bench.send("responses", &json!({"request_id": "resp_earlier"}), "Earlier").await;
        bench
    }

    async fn send(&self, route: &str, fields: &Value, says: &str) -> Outcome {
        let (path, base) = match route {
            "chat" => (CHAT, chat(json!({}))),
            "completions" => (COMPLETIONS, completion(json!({}))),
            "responses" => (RESPONSES, json!({"input": "Hi"})),
            "messages" => (MESSAGES, chat(json!({}))),
            _ => ("/v2/models/tensorrt_llm/generate", json!({"text_input": "Hi"})),
        };
        let body = with(with(base, json!({"max_tokens": 120, "seed": 1})), fields.clone());
        self.fake.script([Step::Emit(self.server.encode(says).await), Step::Eos]);
        let earlier = self.fake.requests().len();
        let response = self
            .server
            .request(Method::POST, path)
            .body(body.to_string().replace("conv_earlier", &self.conversation))
            .send()
            .await
            .unwrap();
        let status = response.status().as_u16();
        let reply = response.text().await.unwrap();
        eventually("the request has ended", || self.server.status().running == 0).await;
        Outcome { status, reply, requests: self.fake.requests().split_off(earlier) }
    }

    /// What a row can ask to see.
    async fn observe(&self, outcome: &Outcome) -> Value {
        let Some(request) = outcome.requests.first() else { return json!({}) };
        let sampling = &request.sampling;
        let (text, reasoning, calls) = content(&serde_json::from_str(&outcome.reply).unwrap_or_default());
        json!({
            "temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k,
            "min_p": sampling.min_p, "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty, "frequency_penalty": sampling.frequency_penalty,
            "logit_bias": sampling.logit_bias, "seed": sampling.seed, "min_tokens": request.min_tokens,
            "max_tokens": request.max_tokens, "stop_tokens": request.stop_tokens, "cache_salt": request.cache_salt,
            "priority": request.priority, "logprobs": request.logprobs, "choices": outcome.requests.len(),
            "prompt": self.server.decode(&request.prompt).await, "prompt_tokens": request.prompt.len(),
            "reply": outcome.reply, "text": text, "reasoning": reasoning, "calls": calls,
        })
    }
}

/// The text, the reasoning and the names of the calls in any API's reply.
fn content(reply: &Value) -> (String, String, Vec<String>) {
    let string = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let choice = &reply["choices"][0];
    let mut text = string(&choice["text"]) + &string(&choice["message"]["content"]);
    text += string(&reply["text_output"]).trim_start_matches("Hi");
    let mut reasoning = string(&choice["message"]["reasoning"]);
    let calls = list(&choice["message"]["tool_calls"]);
    let mut calls: Vec<String> = calls.iter().map(|call| string(&call["function"]["name"])).collect();
    for item in list(&reply["output"]).iter().chain(&list(&reply["content"])) {
        match item["type"].as_str().unwrap() {
            "text" => text += &string(&item["text"]),
            "message" => text += &string(&item["content"][0]["text"]),
            "thinking" => reasoning += &string(&item["thinking"]),
            "reasoning" => reasoning += &string(&item["content"][0]["text"]),
            _ => calls.push(string(&item["name"])),
        }
    }
    (text, reasoning, calls)
}

/// A key of `shows` is something observed, which must equal the value, or that and `_has`, `_lacks` or `_ends`.
fn shows(observed: &Value, expected: &Value) -> bool {
    expected.as_object().unwrap().iter().all(|(key, value)| {
        let text = |name: &str| observed[name].as_str().map_or_else(|| observed[name].to_string(), Into::into);
        let parts = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        match key.rsplit_once('_') {
            Some((name, "has")) => parts.iter().all(|part| text(name).contains(part.as_str().unwrap())),
            Some((name, "lacks")) => !text(name).contains(value.as_str().unwrap()),
            Some((name, "ends")) => text(name).ends_with(value.as_str().unwrap()),
            _ => observed[key] == *value,
        }
    })
}

/// Whether it is a 400 whose message starts with this path, leaving the indices of lists aside.
fn is_refusal_of(outcome: &Outcome, field: &str) -> bool {
    let reply: Value = serde_json::from_str(&outcome.reply).unwrap_or_default();
    let message = reply["error"].as_str().or(reply["error"]["message"].as_str()).unwrap_or_default();
    let path: String = message.split(['[', ']']).step_by(2).collect();
    outcome.status == 400 && outcome.requests.is_empty() && path.starts_with(field)
}

#[tokio::test]
async fn a_field_that_is_honoured_has_its_effect_and_is_refused_where_it_has_none() {
    let bench = Bench::start().await;
    let mut failures = Vec::new();
    for row in rows("honoured") {
        let says = row["says"].as_str().unwrap_or(REPLY);
        let without = row.get("with").cloned().unwrap_or(json!({}));
        for route in routes_of(&row) {
            let outcome = bench.send(route, &with(without.clone(), row["send"].clone()), says).await;
            let observed = bench.observe(&outcome).await;
            let is_right = if row.get("on").is_some_and(|on| !words(on).contains(&route)) {
                row["send"].as_object().unwrap().keys().any(|field| is_refusal_of(&outcome, field))
            } else {
                let before = bench.observe(&bench.send(route, &without, says).await).await;
                outcome.status == 200 && shows(&observed, &row["shows"]) && !shows(&before, &row["shows"])
            };
            if !is_right {
                failures.push(format!("{route} {row}\n  {:.400}\n  {}", outcome.reply, observed["prompt"]));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[tokio::test]
async fn a_field_that_is_not_honoured_is_refused_unless_it_asks_for_nothing() {
    let bench = Bench::start().await;
    let mut failures = Vec::new();
    for row in rows("refused") {
        for route in routes_of(&row) {
            let plain = bench.send(route, &json!({}), REPLY).await.requests;
            for field in words(&row["fields"]) {
                let asking = bench.send(route, &json!({field: row["value"]}), REPLY).await;
                let neutral = bench.send(route, &json!({field: row["neutral"]}), REPLY).await;
                if !is_refusal_of(&asking, field) || neutral.requests != plain {
                    failures.push(format!("{route} {field}\n  {:.200}\n  {:.200}", asking.reply, neutral.reply));
                }
            }
        }
    }
    for row in rows("refused_inside") {
        for route in routes_of(&row) {
            let outcome = bench.send(route, &row["send"], REPLY).await;
            if !is_refusal_of(&outcome, row["field"].as_str().unwrap()) {
                failures.push(format!("{route} {row}\n  {:.200}", outcome.reply));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Removes the field at a path, from every item of the lists on the way. Gives how many there were.
fn remove(value: &mut Value, path: &str) -> usize {
    match (value, path.split_once('.')) {
        (Value::Array(items), _) => items.iter_mut().map(|item| remove(item, path)).sum(),
        (Value::Object(fields), None) => fields.shift_remove(path).into_iter().count(),
        (Value::Object(fields), Some((name, rest))) => fields.get_mut(name).map_or(0, |inner| remove(inner, rest)),
        _ => 0,
    }
}

#[tokio::test]
async fn a_hint_is_accepted_changes_no_work_and_is_listed_in_the_docs() {
    let bench = Bench::start().await;
    let docs = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/api.md")).unwrap();
    let docs = docs.split_once("### Hints").unwrap().1.split("\n## ").next().unwrap();
    for row in rows("hints") {
        let mut without = row["send"].clone();
        for field in words(&row["fields"]) {
            assert!(remove(&mut without, field) > 0, "{field} is not sent");
            let name = field.rsplit('.').next().unwrap();
            assert!(
                docs.contains(&format!("`{name}`")) || docs.contains(&format!(".{name}`")),
                "{field} is not listed"
            );
        }
        for route in routes_of(&row) {
            let hinted = bench.send(route, &row["send"], REPLY).await;
            assert_eq!(hinted.status, 200, "{route}: {}", hinted.reply);
            assert_eq!(hinted.requests, bench.send(route, &without, REPLY).await.requests, "{route} {row}");
        }
    }
}
