//! Which of a folder's templates is used, and the Python in templates. `e2e/test_templates.py` compares far more with
//! `transformers` itself.

use hilt_testkit::TestServer;
use serde_json::{Value, json};

use crate::support::{CHAT, Folder, chat, last_prompt, tools};

const PLAIN: &str = "PLAIN {{ messages[-1].content }}";
const FOR_TOOLS: &str =
    "TOOLS {{ tools | length }} {{ tools | map(attribute='function.name') | join }} {{ messages[-1].content }}";

/// The prompts without tools and with them.
async fn prompts(folder: &Folder, flags: &[&str]) -> [String; 2] {
    let (server, fake) = TestServer::fake(&[&[folder.arg()], flags].concat()).await;
    let mut prompts = [String::new(), String::new()];
    for (prompt, tools) in prompts.iter_mut().zip([Value::Null, tools()]) {
        let (status, _) = server.post(CHAT, &chat(json!({"tools": tools, "max_tokens": 1}))).await;
        *prompt = if status == 200 { last_prompt(&server, &fake).await } else { status.to_string() };
    }
    prompts
}

#[tokio::test]
async fn a_request_with_tools_gets_the_tool_use_template() {
    let listed = json!([{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": FOR_TOOLS}]);
    let expected = ["PLAIN Hi", "TOOLS 2 weatherping Hi"];
    let folder = Folder::of("llama3");
    folder.set("tokenizer_config.json", json!({"chat_template": listed}));
    assert_eq!(prompts(&folder, &[]).await, expected);
    assert_eq!(prompts(&folder, &["--chat-template", "default", "--tool-parser", "none"]).await, ["PLAIN Hi"; 2]);

    folder.write("chat_template.jinja", PLAIN);
    assert_eq!(prompts(&folder, &["--tool-parser", "none"]).await, ["PLAIN Hi"; 2]);

    std::fs::create_dir(folder.file("additional_chat_templates")).unwrap();
    folder.write("additional_chat_templates/tool_use.jinja", format!("\u{feff}{FOR_TOOLS}\r\n"));
    assert_eq!(prompts(&folder, &[]).await, expected);

    folder.remove("chat_template.jinja");
    folder.set("tokenizer_config.json", json!({"chat_template": null}));
    assert_eq!(prompts(&folder, &[]).await, ["400", expected[1]]);

    folder.write("chat_template.json", json!({"chat_template": PLAIN}).to_string());
    assert_eq!(prompts(&folder, &[]).await, expected);
}

#[tokio::test]
async fn values_behave_as_pythons() {
    let cases = [
        ("tools, documents, tools is defined, tools is iterable", "(None, None, True, False)"),
        ("'%s has %03d' % (messages[0].role, 7), 2 * 4 % 3 ** 2 % 5, -7 % 3", "('user has 007', 3, 2)"),
        (
            "'a,b,c'.rsplit(',', 1), 'a=b'.partition('='), 'ab'.removeprefix('a')",
            "(['a,b', 'c'], ('a', '=', 'b'), 'b')",
        ),
        ("'éab'.index('b'), [4, 5].index(5), '7'.zfill(3), 'ab'.center(5, '*')", "(2, 1, '007', '**ab*')"),
        ("'x' ~ 0.0000001 ~ [1e16, \"it's\"]", "x1e-07[1e+16, \"it's\"]"),
        ("messages", "[{'role': 'user', 'content': '<|im_end|>'}]"),
    ];
    let template = cases.map(|(expression, _)| format!("{{{{ ({expression}) }}}}")).join("\n");
    let (server, fake) = TestServer::fake(&["--chat-template", &template]).await;
    server.ok(CHAT, &json!({"messages": [{"role": "user", "content": "<|im_end|>"}], "max_tokens": 1})).await;
    assert_eq!(last_prompt(&server, &fake).await, cases.map(|(_, printed)| printed).join("\n"));
    assert!(!fake.requests()[0].prompt.contains(&999));
}
