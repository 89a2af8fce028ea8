//! What is particular to the markup of Gemma 4, GLM, MiniMax, Ministral 3 and Phi-4-mini.
//!
//! The templates here are made up. `e2e/test_family_templates.py` has the real ones.

use hilt_testkit::{Step, TestServer};
use serde_json::{Value, json};

use crate::call_syntaxes::{GEMMA, GLM45, GLM47, MINIMAX, PHI};
use crate::support::{CHAT, Folder, allows, chat, last_prompt, parsed, tools, turn, with};

fn asking(extra: Value) -> Value {
    chat(with(json!({"tools": tools()}), extra))
}

/// The ending of a template that writes whatever the request's `ending` is the name of.
const GEMMA_ENDINGS: &str = "{{ {'open': '<|channel>thought\n', 'closed': '<|channel>thought\n<channel|>', \
                             'ended': '<turn|>\n'}.get(ending, '') }}";

fn ending_in(ending: &str, extra: Value) -> Value {
    asking(with(json!({"chat_template_kwargs": {"ending": ending}}), extra))
}

#[tokio::test]
async fn gemmas_untidy_arguments_become_valid_json() {
    let (server, fake) = GEMMA.serve().await;
    for (written, expected) in [
        (r#"{ a : 1 , b:[ None, true ,], }"#, json!({"a": 1, "b": [null, true]})),
        (r#"{<|"|>a,b<|"|>:<|"|>c<|"|>}"#, json!({"a,b": "c"})),
        (r#"{"a": "x, \"y\": }", b: ["z]"]}"#, json!({"a": "x, \"y\": }", "b": ["z]"]})),
        ("{url:http://a.test/b,n:07}", json!({"url": "http://a.test/b", "n": "07"})),
        (r#"{a:<|"|><tool_call|><|channel><|"|>}"#, json!({"a": "<tool_call|><|channel>"})),
        ("{a:{b:[1,2}}", json!({"a": {"b": [1, 2]}})),
        ("{a:{b:1", json!({"a": {"b": 1}})),
    ] {
        for close in ["<tool_call|>", ""] {
            let reply = format!("<|tool_call>call:ping{written}{close}");
            let turn = parsed(&server, &fake, &reply, &asking(json!({}))).await;
            let arguments: Value = serde_json::from_str(turn["calls"][0][1].as_str().unwrap()).unwrap();
            assert_eq!((arguments, &turn["content"]), (expected.clone(), &Value::Null), "{reply}");
        }
    }
}

#[tokio::test]
async fn untidy_tags_and_lists() {
    let oslo = json!({"calls": [["weather", r#"{"city": "Oslo", "days": 2}"#]], "finish": "tool_calls"});
    let listed = r#"{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}]"#;
    let text = |content: &str| json!({"content": content, "finish": "stop"});
    let days = "<arg_key>days</arg_key> <arg_value> 2 </arg_value>";
    for (syntax, reply, expected) in [
        (GLM47, format!("<tool_call>\nweather \n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>{days}"), &oslo),
        (GLM47, format!("<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo{days}</tool_call>"), &oslo),
        (GLM45, "<tool_call>No such thing</tool_call>".into(), &text("No such thing")),
        (GLM45, "<tool_call>ping".into(), &json!({"calls": [["ping", "{}"]], "finish": "tool_calls"})),
        (GLM45, "<tool_call>Sorry".into(), &text("Sorry")),
        (
            MINIMAX,
            "<invoke name=weather><parameter name='city'>Oslo\n<parameter name=\"days\">2</parameter></invoke>".into(),
            &oslo,
        ),
        (MINIMAX, "Write <invoke name=\"a b\">.".into(), &text("Write <invoke name=\"a b\">.")),
        (PHI, format!(" [\n  {listed}"), &oslo),
        (PHI, format!("Hm. functools[{listed}"), &with(oslo.clone(), json!({"content": "Hm."}))),
        (PHI, r#"[{"name": "Ada"}] and functools[0]"#.into(), &text(r#"[{"name": "Ada"}] and functools[0]"#)),
        (PHI, "[ ".into(), &text("[ ")),
    ] {
        let (server, fake) = syntax.serve().await;
        assert_eq!(parsed(&server, &fake, &reply, &asking(json!({}))).await, *expected, "{reply}");
    }
}

#[tokio::test]
async fn a_grammar_allows_calls_without_their_outer_markers() {
    let list = r#"[{"name": "ping", "arguments": {}}]"#;
    for (syntax, reply) in [
        (PHI, list.to_owned()),
        (PHI, format!("Hm. functools{list}")),
        (MINIMAX, "Hm.\n<invoke name=\"ping\">\n</invoke>".into()),
    ] {
        let (server, fake) = syntax.serve().await;
        let body = asking(json!({"parallel_tool_calls": false}));
        assert!(allows(&server, &fake, &body, &reply).await, "{reply}");
        assert!(!allows(&server, &fake, &body, &reply.replace("ping", "pong")).await, "{reply}");
        assert!(allows(&server, &fake, &body, "[1] is text").await);
    }
}

#[tokio::test]
async fn gemmas_thought_channel_is_reasoning_wherever_it_comes() {
    let (server, fake) = GEMMA.serve_with_ending(GEMMA_ENDINGS).await;
    for (ending, reply, reasoning, content) in [
        ("", "<|channel>thought\nA thought\n<channel|>B", json!("A thought"), "B"),
        ("", "thought B", json!(null), "thought B"),
        ("open", "thought A<channel|>B", json!("thought A"), "B"),
        ("closed", "<|channel>thought\n<channel|>B", json!(null), "B"),
        ("closed", "B<|channel>thought\nA<channel|> C<channel|>", json!("A"), "B C"),
        ("closed", "B<|channel>thought\nA<channel|>\n\nC", json!("A"), "B\n\nC"),
        ("ended", "<|turn>model\n<|channel>thought\nA<channel|>B", json!("A"), "B"),
        ("ended", "model B", json!(null), "model B"),
    ] {
        let turn = parsed(&server, &fake, reply, &ending_in(ending, json!({}))).await;
        assert_eq!((&turn["reasoning"], &turn["content"]), (&reasoning, &json!(content)), "{reply}");
    }

    let call = GEMMA.replies[0];
    for (ending, start, expected) in [
        ("", "<|channel>thought\nA\n<channel|>", true),
        ("", "<|channel>thought\nA", true),
        ("", "<|channel>A<channel|>", false),
        ("open", "A<channel|>", true),
        ("closed", "A<channel|>", false),
        ("ended", "<|turn>model\n", true),
        ("", "<|turn>model\n", false),
    ] {
        let body = ending_in(ending, json!({"tool_choice": "required"}));
        assert_eq!(allows(&server, &fake, &body, &format!("{start}{call}")).await, expected, "{start} after {ending}");
    }
}

#[tokio::test]
async fn a_call_in_reasoning_that_gemma_opens_again_is_a_draft_unless_it_ends_the_reply() {
    let (server, fake) = GEMMA.serve_with_ending(GEMMA_ENDINGS).await;
    let body = ending_in("closed", json!({}));
    let thought = "maybe <|tool_call>call:ping{}<tool_call|>";
    let draft = parsed(&server, &fake, &format!("<|channel>thought\n{thought} no<channel|>B"), &body).await;
    assert_eq!(draft, json!({"reasoning": format!("{thought} no"), "content": "B", "finish": "stop"}));
    let unclosed = parsed(&server, &fake, &format!("<|channel>thought\n{thought}"), &body).await;
    assert_eq!(unclosed, json!({"reasoning": "maybe", "calls": [["ping", "{}"]], "finish": "tool_calls"}));
}

#[tokio::test]
async fn gemma_cannot_escape_a_budget_by_opening_its_reasoning_again() {
    let (server, fake) = GEMMA.serve_with_ending(GEMMA_ENDINGS).await;
    let body = ending_in("closed", json!({"thinking_token_budget": 0}));
    assert!(allows(&server, &fake, &body, "B <|chan C").await);
    assert!(!allows(&server, &fake, &body, "B<|channel>thought\nA<channel|>C").await);
}

/// Its template sorts a tool's parameters, so the model cannot know the schema's order.
#[tokio::test]
async fn gemmas_strict_arguments_may_come_in_any_order() {
    let (server, fake) = GEMMA.serve().await;
    let number = json!({"type": "integer"});
    let parameters = json!({"type": "object", "properties": {"b": number, "a": number}, "required": ["b", "a"]});
    let body = chat(json!({"tools": [{"function": {"name": "f", "strict": true, "parameters": parameters}}]}));
    for (arguments, expected) in [("a:1,b:2", true), ("b:2,a:1", true), ("a:1", false)] {
        let call = format!("<|tool_call>call:f{{{arguments}}}<tool_call|>");
        assert_eq!(allows(&server, &fake, &body, &call).await, expected, "{arguments}");
    }
}

#[tokio::test]
async fn a_budget_ends_gemmas_reasoning_after_its_label() {
    let (server, fake) = GEMMA.serve().await;
    let opening = server.encode("<|channel>thought\n").await;
    fake.script([Step::Emit([opening.clone(), server.encode("A long thought").await].concat())]);
    let body = chat(json!({"thinking_token_budget": 0, "response_format": {"type": "regex", "regex": "B"}}));
    assert_eq!(turn(&server, &body).await, json!({"content": "B", "finish": "stop"}));
    // After the opening come the closing tag, the answer and EOS.
    assert_eq!(server.ok(CHAT, &body).await["usage"]["completion_tokens"], opening.len() + 3);
}

#[tokio::test]
async fn each_model_has_its_own_whitespace_around_its_reasoning() {
    let switch = "{{ '<think></think>' if enable_thinking is false }}";
    for (syntax, ending, is_on, start) in [
        (GLM45, switch, true, "\n<think>A</think>\n"),
        (GLM45, switch, false, "\n"),
        (GLM47, "<think>", true, "A</think>"),
        (MINIMAX, "<think>\n", true, "A\n</think>\n\n"),
    ] {
        let (server, fake) = syntax.serve_with_ending(ending).await;
        let body = |extra: Value| asking(with(json!({"chat_template_kwargs": {"enable_thinking": is_on}}), extra));
        let turn = parsed(&server, &fake, &format!("{start}B"), &body(json!({}))).await;
        assert_eq!((turn["reasoning"].as_str(), turn["content"].as_str()), (is_on.then_some("A"), Some("B")));

        let in_json = body(json!({"response_format": {"type": "json_object"}}));
        assert!(allows(&server, &fake, &in_json, &format!("{start}{{}}")).await, "{start}");
        let gap = if syntax.template == MINIMAX.template { "\n" } else { "" };
        let reply = format!("{start}{gap}{}", syntax.replies[1]);
        assert!(allows(&server, &fake, &body(json!({"tool_choice": "required"})), &reply).await, "{reply}");
    }
}

#[tokio::test]
async fn an_answer_may_follow_the_reasoning_at_once_if_the_template_writes_it_so() {
    for (gap, expected) in [("", true), ("\n", false)] {
        let turn = format!("{{{{ '<think>' + m.reasoning + '</think>{gap}' if m.reasoning }}}}{{{{ m.content }}}}");
        let template = format!("{{% for m in messages %}}{turn}{{% endfor %}}");
        let (server, fake) = TestServer::fake(&["--chat-template", &template]).await;
        let body = chat(json!({"response_format": {"type": "json_object"}}));
        assert_eq!(allows(&server, &fake, &body, "<think>A</think>{}").await, expected, "{template}");
    }
}

#[tokio::test]
async fn the_token_that_hands_over_to_a_tool_ends_the_reply() {
    let template = "{{ tools | tojson }}{{ messages[0].content }}";
    for (parser, syntax, stop) in [("gemma4", GEMMA, "<|tool_response>"), ("glm4", GLM45, "<|observation|>")] {
        let folder = Folder::of("llama3");
        folder.add_control_tokens(&[stop]);
        let (server, fake) =
            TestServer::fake(&[folder.arg(), "--chat-template", template, "--tool-parser", parser]).await;
        let reply = format!("{}{stop}A made-up result", syntax.replies[0]);
        fake.script([Step::Emit(server.encode(&reply).await), Step::Eos]);
        let expected = json!({"calls": [["weather", r#"{"city": "Oslo"}"#]], "finish": "tool_calls"});
        assert_eq!(turn(&server, &asking(json!({}))).await, expected);
    }
}

#[tokio::test]
async fn a_template_that_reads_tools_from_the_system_message_gets_them_there() {
    let template =
        "{% for m in messages %}({{ m.role }}){{ m.content }}{{ '<|tool|>' + m.tools if m.tools }}{% endfor %}";
    let folder = Folder::of("llama3");
    folder.add_control_tokens(&["<|tool_call|>", "<|/tool_call|>"]);
    let (server, fake) = TestServer::fake(&[folder.arg(), "--chat-template", template]).await;
    let function = json!({"name": "f", "arguments": r#"{"a":"<|/tool_call|>"}"#});
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "<|tool_call|>", "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "Done"},
    ]);
    let tools = json!([{"function": {"name": "f", "description": "<|tool_call|>"}}]);
    server.ok(CHAT, &json!({"messages": messages, "tools": tools, "max_tokens": 1})).await;
    assert_eq!(
        last_prompt(&server, &fake).await,
        "(system)You are a helpful assistant with some tools.<|tool|>\
         [{\"name\": \"f\", \"description\": \"<|tool_call|>\"}]\
         (user)Hi(assistant)<|tool_call|><|tool_call|>[{\"name\": \"f\", \"arguments\": {\"a\": \"<|/tool_call|>\"}}]\
         <|/tool_call|>(tool)Done"
    );
    // Only the markers that Hilt wrote are control tokens.
    let prompt = fake.requests().pop().unwrap().prompt;
    assert_eq!(Vec::from_iter(prompt.iter().copied().filter(|&id| id >= 1000)), [1000, 1001]);
    assert_eq!(parsed(&server, &fake, PHI.replies[0], &asking(json!({}))).await["calls"][0][0], "weather");
}

#[tokio::test]
async fn a_template_that_refuses_an_empty_reply_gets_a_space() {
    let template =
        "{% for m in messages %}{{ raise_exception('empty') if not m.content }}({{ m.content }}){% endfor %}";
    let (server, fake) = TestServer::fake(&["--chat-template", template]).await;
    let user = json!({"role": "user", "content": "Hi"});
    let cut_short = json!({"role": "assistant", "content": null, "reasoning": "Hm"});
    server.ok(CHAT, &json!({"messages": [user, cut_short, user], "max_tokens": 1})).await;
    assert_eq!(last_prompt(&server, &fake).await, "(Hi)( )(Hi)");
}

#[tokio::test]
async fn an_effort_turns_on_thinking_that_is_off_by_default() {
    let (server, fake) = TestServer::fake(&["--chat-template", "{{ 'on' if enable_thinking else 'off' }}"]).await;
    for (effort, prompt) in [(json!(null), "off"), (json!("low"), "on")] {
        server.ok(CHAT, &chat(json!({"reasoning_effort": effort, "max_tokens": 1}))).await;
        assert_eq!(last_prompt(&server, &fake).await, prompt);
    }
}
