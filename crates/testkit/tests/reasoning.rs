//! `<think>` reasoning, and its budget.

use hilt_testkit::{FakeGenerator, Step, TestServer};
use serde_json::json;

use crate::support::{CHAT, Folder, allows, chat, last_prompt, parsed, tools, turn};

const TEMPLATE: &str = "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}\
                        {{ '<think>\n' if open }}{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}";

/// With its markers as text, and as control tokens.
async fn servers() -> [(TestServer, FakeGenerator); 2] {
    let folder = Folder::of("llama3");
    folder.add_control_tokens(&["<think>", "</think>"]);
    [
        TestServer::fake(&["--chat-template", TEMPLATE]).await,
        TestServer::fake(&[folder.arg(), "--chat-template", TEMPLATE]).await,
    ]
}

#[tokio::test]
async fn the_prompt_decides_where_reasoning_starts() {
    let (open, closed) = (json!({"open": true}), json!({"enable_thinking": false}));
    for (server, fake) in servers().await {
        for (kwargs, reply, reasoning, content) in [
            (&json!({}), "<think>\nA <b>\n\nc\n</think>\n\n  Yes\n", json!("A <b>\n\nc"), json!("  Yes\n")),
            (&json!({}), "\n<think></think>Yes", json!(null), json!("Yes")),
            (&json!({}), " <thin Yes", json!(null), json!(" <thin Yes")),
            (&json!({}), "<think>Unfinished </th", json!("Unfinished </th"), json!(null)),
            (&open, "A\n</think>\n\nYes", json!("A"), json!("Yes")),
            (&open, "<think>A</think>Yes", json!("A"), json!("Yes")),
            (&closed, "Yes", json!(null), json!("Yes")),
        ] {
            let turn = parsed(&server, &fake, reply, &chat(json!({"chat_template_kwargs": kwargs}))).await;
            assert_eq!((&turn["reasoning"], &turn["content"]), (&reasoning, &content), "{reply}");
        }
    }
}

#[tokio::test]
async fn calls_and_stop_strings_count_only_after_the_reasoning() {
    let call = r#"<tool_call>{"name": "ping"}</tool_call>"#;
    for (server, fake) in servers().await {
        let body = chat(json!({"tools": tools(), "stop": "Stop"}));
        assert_eq!(
            parsed(&server, &fake, &format!("<think>Stop {call}</think>\n\n{call}"), &body).await,
            json!({"reasoning": format!("Stop {call}"), "calls": [["ping", "{}"]], "finish": "tool_calls"})
        );
    }
}

#[tokio::test]
async fn the_flag_overrides_the_template() {
    for (parser, reply, expected) in [
        ("qwen3", "<think>A</think>B", json!({"reasoning": "A", "content": "B", "finish": "stop"})),
        ("deepseek-r1", "A</think>B", json!({"reasoning": "A", "content": "B", "finish": "stop"})),
        ("auto", "<think>A</think>B", json!({"content": "<think>A</think>B", "finish": "stop"})),
    ] {
        let (server, fake) = TestServer::fake(&["--reasoning_parser", parser]).await;
        assert_eq!(parsed(&server, &fake, reply, &chat(json!({}))).await, expected);
    }
}

#[tokio::test]
async fn reasoning_goes_back_to_the_template_under_either_name() {
    let [(server, fake), _] = servers().await;
    for key in ["reasoning", "reasoning_content"] {
        server.ok(CHAT, &json!({"messages": [{"role": "assistant", key: "A", "content": "B"}], "max_tokens": 1})).await;
        assert_eq!(last_prompt(&server, &fake).await, "AB");
    }
}

#[tokio::test]
async fn the_constraint_starts_after_the_reasoning() {
    for (server, fake) in servers().await {
        for (kwargs, reply, expected) in [
            (json!({}), "<think>Any text.</think>\n\n{}", true),
            (json!({}), "<think>Any text.</think>\n{}", true),
            (json!({}), "<think>Any text.</think>\n\n\n{}", false),
            (json!({}), "{}", true),
            (json!({}), "<think>Any text.</think>\n\nAny text.", false),
            (json!({}), "<think>Any text.", false),
            (json!({"open": true}), "Any text.</think>\n\n{}", true),
            (json!({"open": true}), "{}", false),
            (json!({"enable_thinking": false}), "<think></think>\n\n{}", false),
        ] {
            let body = chat(json!({"response_format": {"type": "json_object"}, "chat_template_kwargs": kwargs}));
            assert_eq!(allows(&server, &fake, &body, reply).await, expected, "{reply} after {kwargs}");
        }
    }
}

#[tokio::test]
async fn the_budget_ends_the_reasoning_but_never_inside_a_character() {
    for (server, fake) in servers().await {
        let (mut script, crab) = (server.encode("<think>").await, server.encode("🦀").await);
        script.extend(crab.repeat(50));
        fake.script([Step::Emit(script)]);
        for (budget, crabs) in [(0, 0), (2 * crab.len(), 2), (2 * crab.len() + 1, 3)] {
            let format = json!({"type": "regex", "regex": "Yes"});
            let turn = turn(&server, &chat(json!({"thinking_token_budget": budget, "response_format": format}))).await;
            let reasoning = turn["reasoning"].as_str().unwrap_or_default();
            assert_eq!(
                (reasoning, &turn["content"], &turn["finish"]),
                ("🦀".repeat(crabs).as_str(), &json!("Yes"), &json!("stop"))
            );
        }
        let reply = server.ok(CHAT, &chat(json!({"thinking_token_budget": 4 * crab.len(), "max_tokens": 60}))).await;
        assert!(
            reply["choices"][0]["message"]["reasoning"] == "🦀".repeat(4)
                && reply["choices"][0]["message"]["content"].is_string()
        );
    }
}

#[tokio::test]
async fn an_effort_of_none_turns_thinking_off() {
    let (server, fake) =
        TestServer::fake(&["--chat-template", "{{ 'off' if enable_thinking is false else 'on' }}"]).await;
    for (effort, prompt) in [("none", "off"), ("low", "on")] {
        server.ok(CHAT, &chat(json!({"reasoning_effort": effort, "max_tokens": 1}))).await;
        assert_eq!(crate::support::last_prompt(&server, &fake).await, prompt);
    }
}

#[tokio::test]
async fn a_call_in_reasoning_that_never_closes_is_a_call() {
    let call = "<tool_call>\n{\"name\": \"ping\", \"arguments\": {}}\n</tool_call>";
    let called = |reasoning: &str| json!({"reasoning": reasoning, "calls": [["ping", "{}"]], "finish": "tool_calls"});
    for (server, fake) in servers().await {
        let body = chat(json!({"tools": tools()}));
        for (reply, expected) in [
            (format!("<think>Try it.\n\n{call}"), called("Try it.")),
            (format!("<think>Use <tool_call> tags.\n{call}"), called("Use <tool_call> tags.")),
            ("<think>Use <tool_call> tags.".into(), json!({"reasoning": "Use <tool_call> tags.", "finish": "stop"})),
        ] {
            assert_eq!(parsed(&server, &fake, &reply, &body).await, expected, "{reply}");
        }

        // Reasoning that is cut short might have gone on to think better of it.
        let draft = server.encode(&format!("<think>{call} Or")).await;
        let cut = chat(json!({"tools": tools(), "max_tokens": draft.len()}));
        fake.script([Step::Emit(draft)]);
        assert_eq!(turn(&server, &cut).await, json!({"reasoning": format!("{call} Or"), "finish": "length"}));

        let constrained = chat(json!({"tools": tools(), "tool_choice": "required"}));
        for (reply, expected) in [
            (format!("<think>Try it.\n{call}"), true),
            (format!("<think>Try it.\n{call}\n{call}"), true),
            (format!("<think>Use <tool_call> as in\n{call}\nNow.</think>\n\n{call}"), true),
            (format!("<think>Try it.\n{}", call.replace("ping", "other")), false),
        ] {
            assert_eq!(allows(&server, &fake, &constrained, &reply).await, expected, "{reply}");
        }
    }
}

#[tokio::test]
async fn mistrals_tags_are_found_in_the_template_or_the_tokenizer() {
    let folder = Folder::of("llama3");
    folder.add_control_tokens(&["[THINK]", "[/THINK]"]);
    let template = "{# [THINK] #}{{ messages[0].content }}";
    for args in [&[folder.arg()][..], &["--chat-template", template], &["--reasoning-parser", "mistral"]] {
        let (server, fake) = TestServer::fake(args).await;
        let expected = json!({"reasoning": "A <think>", "content": "B", "finish": "stop"});
        assert_eq!(parsed(&server, &fake, "[THINK]A <think>[/THINK]B", &chat(json!({}))).await, expected);
        let body = chat(json!({"response_format": {"type": "json_object"}}));
        assert!(allows(&server, &fake, &body, "[THINK]A[/THINK]{}").await);

        fake.script([Step::Emit(server.encode("[THINK]A long thought").await)]);
        let format = json!({"type": "regex", "regex": "B"});
        let cut = turn(&server, &chat(json!({"thinking_token_budget": 1, "response_format": format}))).await;
        assert_eq!(cut, json!({"reasoning": "A", "content": "B", "finish": "stop"}));
    }
}
