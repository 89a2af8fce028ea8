//! What is particular to the markup of DeepSeek and Kimi, whose calls each stand between markers of their own.
//!
//! The templates here are made up. `e2e/test_family_templates.py` has the real ones.

use hilt_testkit::{FakeGenerator, TestServer};
use serde_json::{Value, json};

use crate::call_syntaxes::{DEEPSEEK_MARKERS, DEEPSEEK_V3, DEEPSEEK_V31, KIMI};
use crate::support::{CHAT, Folder, allows, chat, last_prompt, parsed, tools, with};

fn asking(extra: Value) -> Value {
    chat(with(json!({"tools": tools()}), extra))
}

/// Writes out DeepSeek's markers, for which these tests have short names.
fn deepseek(text: &str) -> String {
    let names = ["<calls>", "</calls>", "<call>", "<sep>", "</call>"];
    names.iter().zip(DEEPSEEK_MARKERS).fold(text.into(), |text, (name, marker)| text.replace(name, marker))
}

async fn serve(template: &str, control_tokens: &[&str]) -> (TestServer, FakeGenerator) {
    let folder = Folder::of("llama3");
    folder.add_control_tokens(control_tokens);
    TestServer::fake(&[folder.arg(), "--chat-template", template]).await
}

/// A turn of calls with these ids and names, and their results.
fn exchange(calls: &[(&str, &str)]) -> Vec<Value> {
    let call = |(id, name): &(&str, &str)| json!({"id": id, "function": {"name": name, "arguments": "{\"a\":1}"}});
    let result = |(id, _): &(&str, &str)| json!({"role": "tool", "tool_call_id": id, "content": "Done"});
    let turn = json!({"role": "assistant", "content": "", "tool_calls": Vec::from_iter(calls.iter().map(call))});
    [turn].into_iter().chain(calls.iter().map(result)).collect()
}

#[tokio::test]
async fn deepseeks_untidy_calls() {
    let ping = |arguments: &str| json!({"calls": [["ping", arguments]], "finish": "tool_calls"});
    let cases = [
        ("<calls>\n<call> ping <sep> {\"a\": 1}\n</call>\n</calls>", ping(r#"{"a": 1}"#)),
        ("<calls><call>function<sep>ping\n```json\n{\"a\": \"```\"}\n```</call></calls>", ping(r#"{"a": "```"}"#)),
        ("<calls><call>function<sep>ping\n{}</call></calls>", ping("{}")),
        ("<calls><call>function<sep>ping\n```json\n```</call></calls>", ping("{}")),
        ("<call>ping<sep>{\"a\": \"</call>\"}</call>", ping(&deepseek(r#"{"a": "</call>"}"#))),
        ("<calls><call>ping<sep></call></calls>", ping("{}")),
        ("<calls><call>ping<sep>null</call></calls>", ping("{}")),
        (r#"<calls><call>ping<sep>"{\"a\": 1}"</call></calls>"#, ping(r#"{"a": 1}"#)),
        ("<calls><call>ping<sep>{\"a\": {}</call></calls>", ping(r#"{"a": {}"#)),
        ("<calls><call>function<sep>ping", ping("{}")),
        ("Hm.\n<calls><call>ping<sep>{}</call></calls>Done.", with(ping("{}"), json!({"content": "Hm.Done."}))),
        ("<calls><call>No such thing</call></calls>", json!({"content": "No such thing", "finish": "stop"})),
    ];
    for syntax in [DEEPSEEK_V3, DEEPSEEK_V31] {
        let (server, fake) = syntax.serve().await;
        for (reply, expected) in &cases {
            assert_eq!(parsed(&server, &fake, &deepseek(reply), &asking(json!({}))).await, *expected, "{reply}");
        }
    }
}

#[tokio::test]
async fn kimis_ids_name_the_function() {
    let (server, fake) = KIMI.serve().await;
    let reply = |id: &str| KIMI.call("f", &json!({})).replace("functions.f:0", id);
    let tools = json!([{"function": {"name": "a"}}, {"function": {"name": "a:1"}}, {"function": {"name": "b.c"}}]);
    let required = chat(json!({"tools": tools, "tool_choice": "required"}));
    for (id, name, is_allowed) in [
        ("functions.a:12", "a", true),
        ("functions.a:1:0", "a:1", true),
        ("functions.b.c:3", "b.c", true),
        (" functions.a:0 ", "a", false),
        ("functions.a", "a", false),
        ("b.c:0", "b.c", false),
    ] {
        let turn = parsed(&server, &fake, &reply(id), &chat(json!({"tools": tools}))).await;
        assert_eq!(turn["calls"], json!([[name, "{}"]]), "{id}");
        assert_eq!(allows(&server, &fake, &required, &reply(id)).await, is_allowed, "{id}");
    }
}

#[tokio::test]
async fn kimis_template_gets_ids_that_count_the_calls_as_it_does() {
    let template = "{{ tools[0].function.description }}{% for m in messages %}{{ m.content }}\
                    {% for c in m.tool_calls %}(ID<|tool_call_argument_begin|>{{ c.function.arguments.a }}){% endfor %}\
                    {{ '[' + m.tool_call_id + ']' if m.tool_call_id }}{% endfor %}";
    let first_turn = exchange(&[("same", "ping"), ("same", "weather")]);
    let messages = [vec![json!({"role": "user", "content": "Hi"})], first_turn, exchange(&[("x", "ping")])].concat();
    for (id, last) in [("{{ c.id }}", 2), ("functions.{{ c.function.name }}:{{ loop.index0 }}", 0)] {
        let (server, fake) = serve(&template.replace("ID", id), &[]).await;
        server.ok(CHAT, &json!({"messages": messages, "tools": [tools()[0]], "max_tokens": 1})).await;
        assert_eq!(
            last_prompt(&server, &fake).await.replace("<|tool_call_argument_begin|>1", ""),
            format!(
                "Sun <or> rain.Hi(functions.ping:0)(functions.weather:1)Done[functions.ping:0]Done[functions.weather:1]\
                 (functions.ping:{last})Done[functions.ping:{last}]"
            )
        );
    }
}

#[tokio::test]
async fn hilt_describes_the_tools_in_deepseeks_syntax_and_only_its_own_markers_are_tokens() {
    let template = "{% for m in messages %}({{ m.role }}){{ m.content }}{% for c in m.tool_calls %}\
                    <call>{{ c.function.name + '<sep>' + c.function.arguments }}{% endfor %}{% endfor %}";
    let (server, fake) = serve(&deepseek(template), DEEPSEEK_MARKERS).await;
    let function = json!({"name": "f", "description": deepseek("<calls>"), "parameters": {"type": "object"}});
    let messages = json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]);
    server.ok(CHAT, &json!({"messages": messages, "tools": [{"function": function}], "max_tokens": 1})).await;
    let expected = "(system)Be brief.\n\n## Tools\nYou can call these tools:\n\n\
                    ### f\nDescription: <calls>\n\nParameters: {\"type\": \"object\"}\n\n\
                    To call one or more tools, write exactly this format:\n\
                    <calls><call>tool_name<sep>tool_arguments</call><call>next_tool_name<sep>next_tool_arguments</call>\
                    </calls>\n\nEach name must be that of a tool above. \
                    Its arguments must be a JSON object that matches its Parameters.(user)Hi";
    assert_eq!(last_prompt(&server, &fake).await, deepseek(expected));
    let prompt = fake.requests().pop().unwrap().prompt;
    let markers = Vec::from_iter(prompt.iter().copied().filter(|&id| id >= 1000));
    assert_eq!(markers, [1000, 1002, 1003, 1004, 1002, 1003, 1004, 1001]);

    server.ok(CHAT, &chat(json!({"max_tokens": 1}))).await;
    assert_eq!(last_prompt(&server, &fake).await, "(user)Hi");
}

#[tokio::test]
async fn a_template_that_drops_calls_gets_deepseeks_only_if_the_tokenizer_has_their_markers() {
    let template = deepseek("{% for m in messages %}({{ '<calls>' if m.content is none else m.content }}){% endfor %}");
    let messages = [vec![json!({"role": "user", "content": "Hi"})], exchange(&[("x", "ping")])].concat();
    for (control_tokens, call) in [
        (DEEPSEEK_MARKERS, "(<calls><call>function<sep>ping\n```json\n{\"a\":1}\n```</call></calls>)(Done)"),
        (&[], "(<tool_call>\n{\"name\": \"ping\", \"arguments\": {\"a\": 1}}\n</tool_call>)"),
    ] {
        let (server, fake) = serve(&template, control_tokens).await;
        server.ok(CHAT, &json!({"messages": messages, "tools": tools(), "max_tokens": 1})).await;
        let prompt = last_prompt(&server, &fake).await;
        assert!(prompt.contains(&deepseek(call)), "{prompt}");
    }
}

#[tokio::test]
async fn every_way_to_switch_thinking_reaches_a_template_that_calls_it_thinking() {
    let (server, fake) = DEEPSEEK_V31.serve_with_ending("{{ '<think>' if thinking else '</think>' }}").await;
    for (options, is_on) in [
        (json!({}), false),
        (json!({"chat_template_kwargs": {"thinking": true}}), true),
        (json!({"chat_template_kwargs": {"enable_thinking": true}}), true),
        (json!({"thinking": {"type": "enabled"}}), true),
        (json!({"reasoning_effort": "low"}), true),
        (json!({"reasoning_effort": "none"}), false),
        (json!({"reasoning_effort": "low", "chat_template_kwargs": {"thinking": false}}), false),
    ] {
        let start = if is_on { "A</think>" } else { "" };
        let turn = parsed(&server, &fake, &format!("{start}B"), &asking(options.clone())).await;
        assert_eq!((turn["reasoning"].as_str(), turn["content"].as_str()), (is_on.then_some("A"), Some("B")));
        assert_eq!(last_prompt(&server, &fake).await.ends_with("<think>"), is_on, "{options}");

        let required = asking(with(options, json!({"tool_choice": "required"})));
        assert!(allows(&server, &fake, &required, &format!("{start}{}", DEEPSEEK_V31.replies[1])).await);
    }
}
