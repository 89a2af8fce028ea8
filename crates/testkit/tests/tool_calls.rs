//! Reading and constraining calls, in each syntax.

use hilt_testkit::Step;
use serde_json::{Value, json};

use crate::call_syntaxes::{ALL, CODER, HERMES, LLAMA, MISTRAL_ARGS, MISTRAL_LIST};
use crate::support::{CHAT, allows, chat, parsed, raw_stream, saying, snapshot, tools, turn, with};

const OSLO: [&str; 2] = ["weather", r#"{"city": "Oslo"}"#];

fn asking(extra: Value) -> Value {
    chat(with(json!({"tools": tools()}), extra))
}

#[tokio::test]
async fn replies() {
    let (server, _) = saying(&format!("Wait.\n{}", HERMES.replies[1])).await;
    snapshot!("json", format!("{:#}", server.ok(CHAT, &asking(json!({}))).await["choices"]));
    let (server, _) = saying(r#"<tool_call>{"name":"ping","arguments":{"a":1}}</tool_call>"#).await;
    snapshot!("sse", raw_stream(&server, CHAT, &asking(json!({}))).await);
}

#[tokio::test]
async fn each_syntax_is_detected_and_read_at_every_length() {
    for syntax in ALL {
        let ((server, fake), [one, two]) = (syntax.serve().await, syntax.replies);
        let body = asking(json!({}));
        assert_eq!(parsed(&server, &fake, one, &body).await, json!({"calls": [OSLO], "finish": "tool_calls"}));
        let text = " No call: a < b, [1] {\"name\": 2} \n";
        assert_eq!(parsed(&server, &fake, text, &body).await, json!({"content": text, "finish": "stop"}));
        assert_eq!(
            parsed(&server, &fake, two, &body).await,
            json!({"calls": [OSLO, ["ping", "{}"]], "finish": "tool_calls"})
        );

        for max_tokens in 1..=server.encode(two).await.len() {
            let cut = turn(&server, &asking(json!({"max_tokens": max_tokens}))).await;
            assert_eq!(cut["finish"], "length");
            // Only a marker that was itself cut short may show. DeepSeek's can be cut inside a character.
            let shown = cut["content"].as_str().unwrap_or_default().trim_end_matches(char::REPLACEMENT_CHARACTER);
            let is_inside_character = cut["content"].as_str().is_some_and(|content| content != shown);
            assert!((is_inside_character || two.starts_with(shown)) && !shown.contains(['>', ']']), "{cut}");
        }
    }
}

#[tokio::test]
async fn untidy_calls() {
    let ping = |arguments: &str| json!({"calls": [["ping", arguments]]});
    let cases = [
        (
            HERMES,
            "Hm.\n\n<tool_call>{\"name\":\"ping\"}</tool_call>\nDone.\n",
            json!({"content": "Hm.\nDone.", "calls": [["ping", "{}"]]}),
        ),
        (HERMES, r#"<tool_call>{"arguments": {"name": "x"}, "name": "ping"}</tool_call>"#, ping(r#"{"name": "x"}"#)),
        (HERMES, r#"<tool_call>{"name": "ping", "arguments": "{\"a\": 1}"}"#, ping(r#"{"a": 1}"#)),
        (HERMES, r#"<tool_call>[{"name": "ping", "arguments": null}]</tool_call>"#, ping("{}")),
        (
            HERMES,
            r#"<tool_call>{"name": "ping", "arguments": {"a": "}\"</tool_call>é"}</tool_call>"#,
            ping(r#"{"a": "}\"</tool_call>é"}"#),
        ),
        (HERMES, "<tool_call>no JSON</tool_call>", json!({"content": "no JSON"})),
        (HERMES, r#"<tool_call>{"a": 1}</tool_call>"#, json!({"content": r#"{"a": 1}"#})),
        (LLAMA, r#"{"name": "Ada", "age": 36} it is"#, json!({"content": r#"{"name": "Ada", "age": 36} it is"#})),
        (LLAMA, r#" {"a": {"name": "ping"}"#, json!({"content": r#" {"a": {"name": "ping"}"#})),
        (LLAMA, r#"{"type": "function", "name": "ping", "parameters": {}}"#, ping("{}")),
        (
            MISTRAL_LIST,
            r#"[TOOL_CALLS] [{"name": "ping", "arguments": {"a": [1]}, "id": "abcdefgh1"}]"#,
            ping(r#"{"a": [1]}"#),
        ),
        (
            MISTRAL_ARGS,
            r#"Hm.[TOOL_CALLS]ping{"a": "}"}"#,
            json!({"content": "Hm.", "calls": [["ping", r#"{"a": "}"}"#]]}),
        ),
        (LLAMA, r#"Hm.<|python_tag|>{"name": "ping"}"#, json!({"content": "Hm.", "calls": [["ping", "{}"]]})),
        (CODER, "<function=ping>\n</function>\n</tool_call>", ping("{}")),
    ];
    for (syntax, reply, expected) in cases {
        let (server, fake) = syntax.serve().await;
        let finish = if expected["calls"].is_null() { "stop" } else { "tool_calls" };
        assert_eq!(
            parsed(&server, &fake, reply, &asking(json!({}))).await,
            with(expected, json!({"finish": finish})),
            "{reply}"
        );
    }
}

#[tokio::test]
async fn bare_values_take_their_type_from_the_schema() {
    let (server, fake) = CODER.serve().await;
    let optional = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    for (schema, text, expected) in [
        (json!({"type": "string"}), "12", json!("12")),
        (json!({"type": "string"}), "\n  \"a\" <b>\\ 🦀\n", json!("\n  \"a\" <b>\\ 🦀\n")),
        (json!({"type": "string", "pattern": "^1"}), "12", json!("12")),
        (json!({"type": "integer"}), "12", json!(12)),
        (json!({"type": "integer"}), "many", json!("many")),
        (json!({"type": "boolean"}), "True", json!(true)),
        (json!({"type": "array"}), "[1, {\"a\": 2}]", json!([1, {"a": 2}])),
        (json!({"type": "array"}), r#"["a</parameter>b"]"#, json!(["a</parameter>b"])),
        (optional.clone(), "12", json!("12")),
        (optional, "None", json!(null)),
    ] {
        let tools = json!([{"function": {"name": "f", "parameters": {"properties": {"a": schema}}}}]);
        let reply = format!(
            "<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n<parameter=b>1</parameter></function>"
        );
        let turn = parsed(&server, &fake, &reply, &chat(json!({"tools": tools}))).await;
        let arguments: Value = serde_json::from_str(turn["calls"][0][1].as_str().unwrap()).unwrap();
        assert_eq!(arguments, json!({"a": expected, "b": 1}));
    }
}

#[tokio::test]
async fn no_jumble_of_markup_fails_a_parser_or_depends_on_its_tokens() {
    let pieces = [
        "<tool_call>",
        "</tool_call>",
        "<function=",
        "</function>",
        "<parameter=",
        "</parameter>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "[CALL_ID]",
        "<|python_tag|>",
        "{\"name\": \"ping\"",
        "\"arguments\":",
        "<|\"|>",
        "<tool_call|>",
        "<arg_key>",
        "</arg_value>",
        "</invoke>",
        ":",
        "ping",
        "city",
        ">",
        "{",
        "}",
        "[",
        "]",
        ",",
        "\"",
        "\\",
        "\n",
        " ",
        "é",
    ];
    let mut rng = fastrand::Rng::with_seed(4);
    for syntax in ALL {
        let (server, fake) = syntax.serve().await;
        for _ in 0..40 {
            let mut reply = syntax.replies[1].to_owned();
            for _ in 0..rng.usize(1..4) {
                let at = reply.floor_char_boundary(rng.usize(..reply.len()));
                reply.replace_range(at..reply.floor_char_boundary(at + rng.usize(..8)), rng.choice(pieces).unwrap());
            }
            parsed(&server, &fake, &reply, &asking(json!({}))).await;
        }
    }
}

#[tokio::test]
async fn the_grammar_keeps_to_the_tool_choice() {
    for syntax in ALL {
        let ((server, fake), [one, two]) = (syntax.serve().await, syntax.replies);
        // Llama's template takes one call at a time, so its grammar never gives two.
        let parallel = syntax.template != LLAMA.template;
        let (undeclared, misfit) = (one.replace("weather", "other"), one.replace("city", "town"));
        let strict = json!([{"function": with(tools()[0]["function"].clone(), json!({"strict": true}))}, tools()[1]]);
        let named = |name: &str| json!({"tool_choice": {"type": "function", "function": {"name": name}}});
        let format = json!({"response_format": {"type": "regex", "regex": "Sun+y"}});
        for (options, expected) in [
            (json!({"tool_choice": "required"}), [false, true, parallel]),
            (json!({"tool_choice": "required", "parallel_tool_calls": false}), [false, true, false]),
            (json!({"parallel_tool_calls": false}), [true, true, false]),
            (json!({"tools": strict}), [true, true, parallel]),
            (json!({"tool_choice": "none"}), [true, false, false]),
            (named("weather"), [false, true, false]),
            (named("ping"), [false, false, false]),
            (format, [true, parallel, parallel]),
        ] {
            let body = asking(options);
            let cases = ["Sunny", one, two]
                .into_iter()
                .zip(expected)
                .chain([(undeclared.as_str(), false), (misfit.as_str(), false)]);
            for (reply, expected) in cases {
                assert_eq!(allows(&server, &fake, &body, reply).await, expected, "{reply} for {body}");
            }
        }
        let body = asking(json!({"parallel_tool_calls": false}));
        assert!(!parallel || allows(&server, &fake, &body, &format!("Let me see.\n{one}")).await, "{one}");
    }
}

#[tokio::test]
async fn a_line_break_after_the_last_call_does_not_force_another() {
    for syntax in [HERMES, CODER] {
        let (server, fake) = syntax.serve().await;
        let body = asking(json!({"tool_choice": "required"}));
        for reply in syntax.replies {
            assert!(allows(&server, &fake, &body, &format!("{reply}\n")).await, "{reply}");
        }
    }
}

#[tokio::test]
async fn a_random_model_makes_valid_calls_in_every_syntax() {
    let properties = json!({
        "code": {"type": "string", "pattern": "^[a-c]{2}$"}, "unit": {"type": "string", "enum": ["C", "F"]},
        "level": {"$ref": "#/$defs/level"},
    });
    let parameters = json!({
        "type": "object", "properties": properties, "required": ["code", "unit", "level"],
        "$defs": {"level": {"type": "integer", "minimum": 1, "maximum": 3}},
    });
    let tools = json!([{"function": {"name": "f", "parameters": parameters, "strict": true}}]);
    let template = "{{ tools | default([]) | tojson }}{{ messages[0].content }}";
    let parsers = [
        "hermes",
        "qwen3_coder",
        "llama3_json",
        "mistral",
        "gemma4",
        "glm45",
        "glm47",
        "minimax_m2",
        "phi4_mini_json",
        "deepseek_v3",
        "deepseek_v31",
        "kimi_k2",
        "lfm2",
        "nemotron_json",
    ];
    for parser in parsers {
        let server = crate::support::llama(&["--chat_template", template, "--tool_parser", parser]).await;
        for seed in 0..4 {
            let body =
                chat(json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": false, "seed": seed}));
            let turn = turn(&server, &body).await;
            assert!(turn["finish"] == "tool_calls" && turn["content"].is_null(), "{parser}: {turn}");
            let arguments: Value = serde_json::from_str(turn["calls"][0][1].as_str().unwrap()).unwrap();
            let fits = arguments["code"].as_str().unwrap().len() == 2
                && (arguments["unit"] == "C" || arguments["unit"] == "F")
                && (1..=3).contains(&arguments["level"].as_i64().unwrap());
            assert!(fits, "{parser}: {arguments}");
        }
    }
}

#[tokio::test]
async fn stop_strings_spare_calls_and_each_choice_counts_its_own() {
    let (server, fake) = HERMES.serve().await;
    let reply = format!("Os{}", HERMES.replies[1]);
    let expected = json!({"content": "Os", "calls": [OSLO, ["ping", "{}"]], "finish": "tool_calls"});
    assert_eq!(parsed(&server, &fake, &reply, &asking(json!({"stop": ["Oslo", "<"], "n": 3}))).await, expected);

    // Without tools, markup is only text.
    fake.script([Step::Emit(server.encode(&reply).await), Step::Eos]);
    assert_eq!(turn(&server, &chat(json!({"tools": [], "tool_choice": "auto"}))).await["content"], reply);
}

#[tokio::test]
async fn a_forced_call_that_is_cut_short_leaks_no_marker() {
    let (server, fake) = HERMES.serve().await;
    fake.script([Step::Emit(server.encode(HERMES.replies[1]).await)]);
    for max_tokens in 1..60 {
        let cut = turn(&server, &asking(json!({"tool_choice": "required", "max_tokens": max_tokens}))).await;
        assert!(cut["content"].is_null(), "{cut}");
    }
}
