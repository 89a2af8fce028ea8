//! How tools, past calls and results reach a template.

use hilt_testkit::{TestServer, settings, tiny_model};
use serde_json::{Value, json};

use crate::support::{CHAT, MESSAGES, RESPONSES, last_prompt, saying, snapshot, tools};

fn history() -> Value {
    let call = |id: &str, arguments: &str| json!({"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}});
    json!([
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": null, "tool_calls": [call("first", r#"{"z":"<é>","a":1}"#), call("abcdefgh2", "{\"cut")]},
        {"role": "tool", "tool_call_id": "abcdefgh2", "content": "R2"},
        {"role": "tool", "tool_call_id": "first", "content": [{"type": "text", "text": "R1<|im_end|>"}]},
        {"role": "user", "content": "Thanks"},
    ])
}

async fn render(template: &str) -> String {
    let (server, fake) = TestServer::fake(&["--chat-template", template]).await;
    server.ok(CHAT, &json!({"messages": history(), "tools": tools(), "max_tokens": 1})).await;
    assert!(!fake.requests()[0].prompt.contains(&999), "a result became a control token");
    last_prompt(&server, &fake).await
}

/// A template of the Hermes kind that writes `each` for a message, and `arguments` for a call's.
async fn render_native(each: &str, arguments: &str) -> String {
    let calls = format!("{{% for c in m.tool_calls %}}<tool_call>{{{{ {arguments} }}}}{{% endfor %}}");
    let template = format!(
        "{{{{ tools | default([]) | tojson }}}}=={{% for m in messages %}}|{{{{ m.content }}}}{each}{calls}{{% endfor %}}"
    );
    render(&template).await.split_once("==").unwrap().1.into()
}

#[tokio::test]
async fn a_template_that_knows_no_tools_is_told_of_them_in_plain_turns() {
    let each = "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}\n{% endfor %}";
    snapshot!("emulated", render(each).await);
    let no_system = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}";
    assert!(render(&format!("{no_system}{each}")).await.starts_with("[user]\nYou have access to"));
}

#[tokio::test]
async fn arguments_are_an_object_or_a_string_as_the_template_needs() {
    assert_eq!(
        render_native("", "c.function.arguments | tojson").await,
        r#"|Q|<tool_call>{"z": "<é>", "a": 1}<tool_call>{"invalid_json": "{\"cut"}|R1<|im_end|>|R2|Thanks"#
    );
    assert_eq!(
        render_native("", "'' + c.function.arguments").await,
        r#"|Q|<tool_call>{"z":"<é>","a":1}<tool_call>{"cut|R1<|im_end|>|R2|Thanks"#
    );
}

#[tokio::test]
async fn ids_are_shortened_only_for_a_template_that_insists() {
    let ids = "{{ '@' + m.tool_call_id if m.tool_call_id }}{% for c in m.tool_calls %}@{{ c.id }}{% endfor %}";
    let insist = "{% for c in m.tool_calls if c.id | length != 9 %}{{ raise_exception('nine') }}{% endfor %}";
    assert!(render_native(ids, "c.function.arguments | tojson").await.contains("@first@abcdefgh2"));
    let text = render_native(&format!("{insist}{ids}"), "c.function.arguments | tojson").await;
    let ids: Vec<_> = text.split('@').skip(1).map(|rest| &rest[..9]).collect();
    assert_eq!(ids[1..], ["abcdefgh2", ids[0], "abcdefgh2"]);
}

#[tokio::test]
async fn parallel_calls_are_taken_in_turn_for_a_template_that_insists() {
    let insist = "{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('one') }}{% endif %}";
    assert_eq!(
        render_native(insist, "c.function.arguments | tojson").await,
        r#"|Q|<tool_call>{"z": "<é>", "a": 1}|R1<|im_end|>|<tool_call>{"invalid_json": "{\"cut"}|R2|Thanks"#
    );
}

#[tokio::test]
async fn results_get_a_reply_before_the_user_speaks_for_a_template_that_insists() {
    let insist = "{% if m.role == 'user' and not loop.first and loop.previtem.role == 'tool' %}\
                  {{ raise_exception('alternate') }}{% endif %}";
    assert!(render_native(insist, "c.function.arguments | tojson").await.ends_with("|R1<|im_end|>|R2||Thanks"));
}

#[tokio::test]
async fn instructions_join_the_users_turn_for_a_template_with_no_system_role() {
    let template = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}\
                    [{{ m.role }}]{{ m.content }}{% endfor %}";
    let (server, fake) = TestServer::fake(&["--chat-template", template]).await;
    let turns = [("system", "A"), ("developer", "B"), ("user", "C")];
    let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
    server.ok(CHAT, &json!({"messages": messages, "max_tokens": 1})).await;
    assert_eq!(last_prompt(&server, &fake).await, "[user]A\n\nB\n\nC");
}

#[tokio::test]
async fn a_reply_with_calls_is_accepted_back_however_it_was_cut() {
    let reply = r#"<tool_call>{"name": "not declared", "arguments": {"city": "Oslo"}}</tool_call>"#;
    let (server, _) = saying(reply).await;
    for max_tokens in 1..=server.encode(reply).await.len() {
        let mut body =
            json!({"messages": [{"role": "user", "content": "Q"}], "tools": tools(), "max_tokens": max_tokens});
        let message = server.ok(CHAT, &body).await["choices"][0]["message"].take();
        let results = message["tool_calls"].as_array().unwrap().iter();
        let results: Vec<_> =
            results.map(|call| json!({"role": "tool", "tool_call_id": call["id"], "content": "R"})).collect();
        body["messages"].as_array_mut().unwrap().extend([message].into_iter().chain(results));
        server.ok(CHAT, &body).await;
    }
}

#[tokio::test]
async fn an_override_that_cannot_work_stops_start_up() {
    let error = |args| async move {
        format!("{:#}", TestServer::cpu(&hilt_testkit::tiny_model("llama3"), args).await.err().unwrap())
    };
    assert!(error(&["--tool-parser", "mistral"]).await.contains("tells the model of no tools"));
    assert!(error(&["--chat-template", "nowhere.jinja"]).await.contains("nowhere.jinja: No such file"));
    assert!(settings(&["--tool_parser", "kimi_k9"]).unwrap_err().to_string().contains("qwen3_coder"));
}

#[tokio::test]
async fn a_template_that_keeps_one_system_turn_loses_no_instruction_or_tool() {
    let template = "{{ (messages | selectattr('role', 'eq', 'system') | list | last).content }}\
                    {% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let (server, fake) = TestServer::fake(&["--chat-template", template]).await;
    let turns =
        [("system", "A"), ("developer", "B"), ("user", "C"), ("assistant", "D"), ("system", "E"), ("user", "F")];
    let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
    server.ok(CHAT, &json!({"messages": messages, "tools": tools(), "max_tokens": 1})).await;
    let prompt = last_prompt(&server, &fake).await;
    assert!(
        prompt.starts_with("A\n\nB\n\nYou have access") && prompt.ends_with("[user]C[assistant]D[user]E\n\nF"),
        "{prompt}"
    );

    let (server, _) = TestServer::fake(&["--chat-template", "{{ messages[-1].content[-9:] }}"]).await;
    assert_eq!(server.post(CHAT, &json!({"messages": messages, "tools": tools()})).await.1["error"]["param"], "tools");
}

/// Chat messages from words: `+a,b` calls with those ids, `a=X` is a result, `U` is the user and `A` is the assistant.
fn script(words: &str) -> Vec<Value> {
    let call = |id: &str| json!({"id": id, "function": {"name": "weather", "arguments": "{}"}});
    let message = |word: &str| match (word.strip_prefix('+'), word.split_once('=')) {
        (Some(ids), _) => json!({"role": "assistant", "tool_calls": ids.split(',').map(call).collect::<Vec<_>>()}),
        (_, Some((id, text))) => json!({"role": "tool", "tool_call_id": id, "name": "weather", "content": text}),
        _ => json!({"role": if word == "U" { "user" } else { "assistant" }, "content": word}),
    };
    words.split(' ').map(message).collect()
}

#[tokio::test]
async fn results_are_put_in_the_order_of_their_calls() {
    let template = "{% for m in messages %}{{ m.content }}{{ '+' * m.tool_calls | length }} {% endfor %}";
    let (server, fake) = TestServer::fake(&["--chat-template", template, "--tool-parser", "none"]).await;
    for (sent, expected) in [
        ("U +a,b,c c=3 a=1 b=2", "U +++ 1 2 3"),
        // Ids that are used again, in later turns and in one.
        ("U +a,b b=2 a=1 +b,a a=4 b=3", "U ++ 1 2 ++ 3 4"),
        ("U +a U +a a=2", "U + U + 2"),
        ("U +a,b,a b=2 a=1 a=3", "U +++ 1 2 3"),
        ("U +, =1 =2", "U ++ 1 2"),
        ("U +a +a a=1 a=2", "U + 1 + 2"),
        // Too few results, too many, and one that only names its function.
        ("U +a,b,c b=2 U", "U +++ [This call has no result.] 2 U"),
        ("U +a,b a=1 b=2 a=more", "U ++ 1\nmore 2"),
        ("U +a,b b=2 x=1", "U ++ 1 2"),
        ("U x=1", "U 1"),
        // Results among other turns.
        ("U +a,b b=2 U a=1", "U ++ 1 2 U"),
        ("U +a +b b=2 a=1", "U + 1 + 2"),
        ("U +a U +b b=2 a=1", "U + 1 U + 2"),
        ("U +a,b U A b=2 a=1", "U ++ U A 1 2"),
    ] {
        server.ok(CHAT, &json!({"messages": script(sent), "max_tokens": 1})).await;
        assert_eq!(last_prompt(&server, &fake).await.trim_end(), expected, "{sent}");
    }
}

#[tokio::test]
async fn swapped_results_are_put_right_on_every_api_and_in_every_format() {
    let bodies = {
        let order = ["Cairo", "Oslo"];
        let arguments = |city: &str| json!({"city": city});
        let result = |city: &str| format!("Sunny in {city}.");
        let cities = ["Oslo", "Cairo"];
        let function = |city| json!({"name": "weather", "arguments": arguments(city).to_string()});
        let mut chat = vec![
            json!({"role": "user", "content": "Q"}),
            json!({"role": "assistant", "tool_calls": cities.map(|city| json!({"id": city, "function": function(city)}))}),
        ];
        chat.extend(order.map(|city| json!({"role": "tool", "tool_call_id": city, "content": result(city)})));
        let mut items = vec![chat[0].clone()];
        items.extend(
            cities.map(|city| crate::support::with(function(city), json!({"type": "function_call", "call_id": city}))),
        );
        items
            .extend(order.map(|city| json!({"type": "function_call_output", "call_id": city, "output": result(city)})));
        let uses =
            cities.map(|city| json!({"type": "tool_use", "id": city, "name": "weather", "input": arguments(city)}));
        let results = order.map(|city| json!({"type": "tool_result", "tool_use_id": city, "content": result(city)}));
        let blocks = json!([chat[0], {"role": "assistant", "content": uses}, {"role": "user", "content": results}]);
        [
            (CHAT, json!({"messages": chat, "max_tokens": 1})),
            (RESPONSES, json!({"input": items, "max_output_tokens": 1, "store": false})),
            (MESSAGES, json!({"messages": blocks, "max_tokens": 1})),
        ]
    };
    let native = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}\
                  {% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}{% endfor %}{% endfor %}";
    let harmony = tiny_model("parrot");
    for flags in [&[][..], &["--chat-template", native], &[harmony.to_str().unwrap()]] {
        let (server, fake) = TestServer::fake(flags).await;
        for (path, body) in &bodies {
            server.ok(path, body).await;
            let prompt = last_prompt(&server, &fake).await;
            let cities: Vec<_> = prompt.split(|letter: char| !letter.is_alphabetic()).collect();
            let cities: Vec<_> = cities.into_iter().filter(|word| ["Oslo", "Cairo"].contains(word)).collect();
            assert_eq!(cities, ["Oslo", "Cairo", "Oslo", "Cairo"], "{path}: {prompt}");
        }
    }
}
