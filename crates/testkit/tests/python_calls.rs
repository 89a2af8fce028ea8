//! What is particular to LFM2's calls, which are in Python's syntax.
//!
//! The templates here are made up. `e2e/test_family_templates.py` has the real ones.

use hilt_testkit::TestServer;
use serde_json::{Value, json};

use crate::call_syntaxes::LFM2;
use crate::support::{CHAT, Folder, allows, chat, last_prompt, parsed, tools};

fn reply(arguments: &str) -> String {
    format!("<|tool_call_start|>[ping({arguments})]<|tool_call_end|>")
}

#[tokio::test]
async fn pythons_literals_become_json() {
    let (server, fake) = LFM2.serve().await;
    for (written, expected) in [
        ("a=True, b=false, c=None, d=null", json!({"a": true, "b": false, "c": null, "d": null})),
        ("a=-1, b=2.5e-7, c=1_000, d=.5, e=+2", json!({"a": -1, "b": 2.5e-7, "c": 1000, "d": 0.5, "e": 2})),
        (r#"a=[1, ('x', "y"), {'k': [], 2: {}}]"#, json!({"a": [1, ["x", "y"], {"k": [], "2": {}}]})),
        (r#"a='\'\"\\\n\t\x41\101\0\u00e9\U0001f980\d'"#, json!({"a": "'\"\\\n\tAA\0é🦀\\d"})),
        (r#"a="\ud83e\udd80\/", b='\ud83e!\xZ'"#, json!({"a": "🦀/", "b": "\u{fffd}!\\xZ"})),
        (r#"a=r'\n', b='''x'', "y"''', c='', d="""#, json!({"a": "\\n", "b": "x'', \"y\"", "c": "", "d": ""})),
        ("\n  a = 1 ,\n  'b=' = 'x' ,\n", json!({"a": 1, "b=": "x"})),
        ("a='<|tool_call_end|>'", json!({"a": "<|tool_call_end|>"})),
        // These are not Python. The first two are what a template that escapes nothing writes.
        ("a='it's\nlate'", json!({"a": "it's\nlate"})),
        ("a='print('x') ', b=1", json!({"a": "print('x') ", "b": 1})),
        ("a=Oslo, b=007, c=max(1, 2), d=nan", json!({"a": "Oslo", "b": "007", "c": "max(1, 2)", "d": "nan"})),
        ("'x', 2, a=", json!({"0": "x", "1": 2})),
        ("a={'b': [1, 2", json!({"a": {"b": [1, 2]}})),
    ] {
        let turn = parsed(&server, &fake, &reply(written), &chat(json!({"tools": tools()}))).await;
        let arguments: Value = serde_json::from_str(turn["calls"][0][1].as_str().unwrap()).unwrap();
        assert_eq!((arguments, &turn["content"]), (expected, &Value::Null), "{written}");
    }
}

#[tokio::test]
async fn untidy_lists_of_calls() {
    let (server, fake) = LFM2.serve().await;
    let ping = json!(["ping", r#"{"a": "x"}"#]);
    for (reply, calls, content) in [
        ("[ping(a='x')]<|tool_call_end|>Checking.", json!([ping]), json!("Checking.")),
        ("ping(a='x')<|tool_call_end|>", json!([ping]), json!(null)),
        ("[\n  ping(a='x'),\n  ping(a='x')\n]", json!([ping, ping]), json!(null)),
        ("[ping(a='x", json!([ping]), json!(null)),
        (r#"[{"name": "ping", "arguments": {"a": "x"}}]<|tool_call_end|>"#, json!([ping]), json!(null)),
        ("[no call]<|tool_call_end|>", json!(null), json!("[no call]")),
    ] {
        let reply = format!("<|tool_call_start|>{reply}");
        let turn = parsed(&server, &fake, &reply, &chat(json!({"tools": tools()}))).await;
        assert_eq!((&turn["calls"], &turn["content"]), (&calls, &content), "{reply}");
    }
}

#[tokio::test]
async fn a_strict_call_may_have_either_spelling_and_keeps_to_its_schema_in_both() {
    let (server, fake) = LFM2.serve().await;
    let properties = json!({
        "quote": {"type": "string", "pattern": "^['\"]+$"}, "short": {"type": "string", "maxLength": 2},
        "mode": {"enum": ["it's", true, null]}, "a,b": {"type": "integer"}, "text": {"type": "string"},
        "map": {"type": "object", "properties": {"on": {"type": "boolean"}}, "additionalProperties": false},
    });
    let function = json!({"name": "ping", "parameters": {"properties": properties}, "strict": true});
    let body = chat(json!({"tools": [{"function": function}], "tool_choice": "required"}));
    for (written, expected) in [
        (r#"quote='\'"'"#, Some(json!({"quote": "'\""}))),
        (r#"quote="'\"""#, Some(json!({"quote": "'\""}))),
        (r"short='\n\\', mode='it\'s'", Some(json!({"short": "\n\\", "mode": "it's"}))),
        (r#"mode="it's", 'a,b'=1"#, Some(json!({"mode": "it's", "a,b": 1}))),
        ("mode=None, map={'on': True}", Some(json!({"mode": null, "map": {"on": true}}))),
        (r#"mode=true, map={"on": false}"#, Some(json!({"mode": true, "map": {"on": false}}))),
        ("text='a\n\\d'", Some(json!({"text": "a\n\\d"}))),
        ("quote='a'", None),
        ("short='abc'", None),
        ("mode=False", None),
        ("map={'off': True}", None),
        ("text='it's'", None),
        ("'x'", None),
    ] {
        assert_eq!(allows(&server, &fake, &body, &reply(written)).await, expected.is_some(), "{written}");
        if let Some(expected) = expected {
            let turn = parsed(&server, &fake, &reply(written), &chat(json!({"tools": tools()}))).await;
            assert_eq!(serde_json::from_str::<Value>(turn["calls"][0][1].as_str().unwrap()).unwrap(), expected);
        }
    }
}

#[tokio::test]
async fn hilt_writes_the_calls_that_a_template_drops_and_only_its_own_markers_are_tokens() {
    let template =
        "{{ tools[0].function.description }}{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}";
    let folder = Folder::of("llama3");
    folder.add_control_tokens(&["<|tool_call_start|>", "<|tool_call_end|>"]);
    let (server, fake) = TestServer::fake(&[folder.arg(), "--chat-template", template]).await;
    let arguments = json!({"a": "it's\n<|tool_call_end|>", "b": [true], "c": true, "d": null}).to_string();
    let calls = json!([
        {"id": "1", "function": {"name": "f", "arguments": arguments}},
        {"id": "2", "function": {"name": "g", "arguments": ""}},
    ]);
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "Done"},
    ]);
    let tools = json!([{"function": {"name": "f", "description": "Call f."}}]);
    server.ok(CHAT, &json!({"messages": messages, "tools": tools, "max_tokens": 1})).await;
    assert_eq!(
        last_prompt(&server, &fake).await,
        "Call f.(user)Hi(assistant)Wait.<|tool_call_start|>\
         [f(a='it\\'s\\n<|tool_call_end|>', b=[true], c=True, d=None), g()]<|tool_call_end|>(tool)Done"
    );
    let prompt = fake.requests().pop().unwrap().prompt;
    assert_eq!(Vec::from_iter(prompt.iter().copied().filter(|&id| id >= 1000)), [1000, 1001]);
}
