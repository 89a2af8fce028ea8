//! The grammar and the parser agree: whatever a strict tool's grammar lets a model write is read as a call that fits.

use hilt_testkit::{FakeGenerator, Step, TestServer};
use serde_json::{Value, json};

use crate::call_syntaxes::{ALL, Syntax};
use crate::support::{CHAT, chat, turn, with};

const RUNS: usize = 6;
/// After this many pieces, a reply is given up.
const MAX_PIECES: usize = 100;

fn parameters() -> Value {
    let string = json!({"type": "string"});
    json!({"type": "object", "required": ["text", "count"], "properties": {
        "text": string, "count": {"type": "integer"}, "list": {"type": "array", "items": string},
        "map": {"type": "object", "additionalProperties": string},
    }})
}

fn fits(arguments: &Value) -> bool {
    let fits = |(key, value): (&String, &Value)| match key.as_str() {
        "text" => value.is_string(),
        "count" => value.is_number(),
        "list" => value.as_array().is_some_and(|items| items.iter().all(Value::is_string)),
        "map" => value.as_object().is_some_and(|members| members.values().all(Value::is_string)),
        _ => false,
    };
    arguments.as_object().unwrap().iter().all(fits) && arguments.get("text").and(arguments.get("count")).is_some()
}

/// A reply that ends, made of random pieces of the syntax's own markup, each as far as the grammar allows it.
async fn random_reply(
    server: &TestServer,
    fake: &FakeGenerator,
    syntax: &Syntax,
    rng: &mut fastrand::Rng,
) -> Option<Vec<u32>> {
    let model = json!({"list": ["a", "b"], "text": "c", "map": {"d": "e", "f": "g"}, "count": 1});
    let markup = server.encode(&syntax.call("f", &model)).await;
    let request = fake.requests().pop().unwrap();
    let mut guide = request.constraint.unwrap().start();
    let mut mask = guide.next_mask(None).unwrap();
    let mut reply = Vec::new();
    for _ in 0..MAX_PIECES {
        let starts = Vec::from_iter((0..markup.len()).filter(|&start| mask.allows(markup[start])));
        let piece = match rng.choice(starts).filter(|_| rng.u8(..8) > 0) {
            Some(start) => markup[start..].iter().copied().take(rng.usize(1..30)).collect(),
            None => vec![rng.choice(Vec::from_iter(mask.tokens())).unwrap()],
        };
        for token in piece {
            if !mask.allows(token) {
                break;
            }
            reply.push(token);
            mask = guide.next_mask(Some(token)).unwrap();
            if mask.allows(request.stop_tokens[0]) {
                return Some(reply);
            }
        }
    }
    None
}

#[tokio::test]
async fn markup_inside_values_never_makes_a_strict_call_break_its_schema() {
    let tools = json!([{"function": {"name": "f", "parameters": parameters(), "strict": true}}]);
    let body = chat(json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": false}));
    let mut rng = fastrand::Rng::with_seed(21);
    for syntax in ALL {
        let (server, fake) = syntax.serve().await;
        server.ok(CHAT, &with(body.clone(), json!({"max_tokens": 0}))).await;
        let mut replies = Vec::new();
        for _ in 0..RUNS {
            replies.extend(random_reply(&server, &fake, &syntax, &mut rng).await);
        }
        assert!(!replies.is_empty(), "no reply ended in {}", syntax.template);
        for reply in replies {
            let text = server.decode(&reply).await;
            fake.script([Step::Emit(reply), Step::Eos]);
            let turn = turn(&server, &body).await;
            let arguments = serde_json::from_str(turn["calls"][0][1].as_str().unwrap_or_default());
            let is_one_call = turn["calls"][1].is_null() && turn["content"].is_null();
            assert!(is_one_call && arguments.is_ok_and(|arguments| fits(&arguments)), "{text:?} gave {turn}");
        }
    }
}
