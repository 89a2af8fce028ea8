//! `hilt chat`, fed from a pipe. `e2e/test_terminal.py` tests it in a terminal.

use std::io::Write;
use std::process::{Command, Stdio};

use hilt_testkit::{Step, TestServer, tiny_model};
use serde_json::json;

use crate::support::{CHAT, last_prompt, llama, saying};

/// Gives what it printed, or what it printed to standard error if it failed.
async fn run(args: &[&str], input: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hilt-dev"));
    command.env_clear().arg("chat").args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let input = input.to_owned();
    let feed_and_wait = move || {
        // It may have failed before it reads anything.
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        child.wait_with_output()
    };
    let output = tokio::task::spawn_blocking(feed_and_wait).await.unwrap().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[tokio::test]
async fn a_model_that_it_loads_answers_as_a_server_does() {
    let server = llama(&[]).await;
    let request = json!({"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 8});
    let reply = server.ok(CHAT, &request).await["choices"][0]["message"]["content"].take();
    let model = tiny_model("llama3");
    let printed = run(&[model.to_str().unwrap(), "--temperature", "0", "--max-tokens", "8"], "Hi\n").await.unwrap();
    assert_eq!(printed.trim_end(), reply.as_str().unwrap().trim_end());
}

#[tokio::test]
async fn each_line_is_a_turn_and_commands_change_the_chat() {
    let (server, fake) = saying("Yes.").await;
    let url = format!("http://{}", server.address());
    for (input, has, lacks) in [
        ("one\r\n\ntwo", vec!["Be brief.", "one<", "Yes.", "two<"], vec!["\r"]),
        (
            "one\n/clear\n/system Be long.\n/etc/hosts is what?\n",
            vec!["Be long.", "/etc/hosts is what?"],
            vec!["one", "brief"],
        ),
        ("one\n/retry\n/exit\ntwo\n", vec!["one"], vec!["Yes.", "two"]),
    ] {
        assert_eq!(run(&["--url", &url, "--system", "Be brief."], input).await.unwrap(), "Yes.\nYes.\n");
        let prompt = last_prompt(&server, &fake).await;
        assert!(
            has.iter().all(|text| prompt.contains(text)) && !lacks.iter().any(|text| prompt.contains(text)),
            "{prompt}"
        );
    }
}

#[tokio::test]
async fn an_address_may_be_written_in_any_usual_way() {
    let (server, _) = saying("Yes.").await;
    for (scheme, path) in [("http://", "/"), ("http://", "/v1/"), ("http://", CHAT), ("", "")] {
        let url = format!("{scheme}{}{path}", server.address());
        assert_eq!(run(&["--url", &url], "Hi").await.unwrap(), "Yes.\n", "{url}");
    }
}

#[tokio::test]
async fn a_failure_names_its_cause() {
    let (server, fake) = TestServer::fake(&["--api-key", "the-right-key"]).await;
    fake.script([Step::Fail("the device broke".into())]);
    let url = format!("http://{}", server.address());
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let embedder = tiny_model("pooling/bert_mean");
    let long = "word ".repeat(50_000);
    for (args, input, cause) in [
        (vec!["--url", &url], "Hi", "set HILT_API_KEY"),
        (vec!["--url", &url, "--api-key", "the-right-key"], "Hi", "the device broke"),
        (vec!["--url", &url, "--api-key", "the-right-key"], &long, "/clear starts a new chat"),
        (vec!["--url", &url, "--api-key", "the-right-key"], "/retry", "no message"),
        (vec!["--url", &url, "--api-key", "the-right-key"], "/hlep", "no command /hlep"),
        (vec!["--url", &url, "--api-key", "the-right-key", "other"], "Hi", "no chat model `other`"),
        (vec!["--url", &url, "--quantization", "int4"], "Hi", "cannot be used with"),
        (vec!["--url", &closed], "Hi", "could not reach"),
        (vec!["--url", "ftp://127.0.0.1"], "Hi", "--url must be"),
        (vec![embedder.to_str().unwrap()], "Hi", "needs a model that generates"),
    ] {
        let error = run(&args, input).await.unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
