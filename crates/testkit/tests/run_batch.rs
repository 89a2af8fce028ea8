//! `hilt run-batch`.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use hilt_testkit::{eventually, tiny_model};
use serde_json::{Value, json};

use crate::file_batches::{chat_lines, line};
use crate::support::{CHAT, COMPLETIONS, chat};

struct Files {
    input: PathBuf,
    output: PathBuf,
    _folder: tempfile::TempDir,
}

impl Files {
    fn new(input: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("in.jsonl"), input).unwrap();
        Self { input: folder.path().join("in.jsonl"), output: folder.path().join("out.jsonl"), _folder: folder }
    }

    fn command(&self, output: &Path) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hilt-dev"));
        command.env_clear().arg("run-batch").arg(tiny_model("llama3")).args([
            "--backend",
            "cpu",
            "--max-batch-size",
            "4",
        ]);
        command.arg("-i").arg(&self.input).arg("-o").arg(output);
        command
    }

    /// What it printed if it succeeded, and what it logged if not.
    fn run(&self, output: &Path) -> Result<String, String> {
        let ended = self.command(output).output().unwrap();
        let [stdout, stderr] = [ended.stdout, ended.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if ended.status.success() { Ok(stdout) } else { Err(stderr) }
    }

    fn written(&self) -> String {
        std::fs::read_to_string(&self.output).unwrap_or_default()
    }

    /// In the order of their ids.
    fn results(&self) -> Vec<Value> {
        let mut lines: Vec<Value> = self.written().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        lines.sort_by_key(|line| line["custom_id"].as_str().unwrap()["item-".len()..].parse::<usize>().unwrap());
        lines
    }
}

#[tokio::test]
async fn each_line_gets_the_answer_that_a_server_gives() {
    let greedy = json!({"prompt": "Hi", "max_tokens": 4, "temperature": 0});
    let files = Files::new(&[line(0, COMPLETIONS, greedy.clone()), line(1, CHAT, chat(json!({"n": -1})))].concat());
    assert!(files.run(&files.output).unwrap().contains("has all 2 results. 1 of them are errors."));
    let results = files.results();
    let direct = crate::support::llama(&[]).await.ok(COMPLETIONS, &greedy).await;
    assert_eq!(results[0]["response"]["body"]["choices"], direct["choices"]);
    assert_eq!(results[1]["response"]["status_code"], 400);
}

#[tokio::test]
async fn a_run_that_was_killed_goes_on_and_does_nothing_twice() {
    let files = Files::new(&chat_lines(400));
    let mut killed = files.command(&files.output).stderr(Stdio::null()).spawn().unwrap();
    eventually("it has results", || files.written().lines().count() > 3).await;
    killed.kill().unwrap();
    killed.wait().unwrap();
    // As if it had been killed in the middle of a line.
    let written = files.written();
    let torn = &written[..written.len() - 40];
    std::fs::write(&files.output, torn).unwrap();
    assert!(torn.lines().count() < 400, "it was killed too late to show anything");

    files.run(&files.output).unwrap();
    assert!(files.written().starts_with(&torn[..=torn.rfind('\n').unwrap()]));
    let ids = Vec::from_iter(files.results().into_iter().map(|mut line| line["custom_id"].take()));
    assert_eq!(ids, Vec::from_iter((0..400).map(|index| format!("item-{index}"))));

    let whole = files.written();
    files.run(&files.output).unwrap();
    assert_eq!(files.written(), whole);
}

#[test]
fn bad_lines_stop_it_before_it_starts_and_no_other_file_is_written_over() {
    let files = Files::new(&format!("{}oops\n{}", chat_lines(1), line(1, "/v1/nowhere", json!({}))));
    let error = files.run(&files.output).unwrap_err();
    assert!(
        error.contains("line 2: the line is not a JSON object") && error.contains("line 3: url: must be"),
        "{error}"
    );
    assert!(!files.output.exists());

    let files = Files::new(&chat_lines(1));
    assert!(files.run(&files.input).unwrap_err().contains("is not a result"));
    assert_eq!(std::fs::read_to_string(&files.input).unwrap(), chat_lines(1));
    let foreign = r#"{"id":"batch_req_1","custom_id":"other","response":{"status_code":200}}"#;
    for (text, cause) in [("my notes", "is not a result"), (foreign, "is for another input")] {
        std::fs::write(&files.output, text).unwrap();
        assert!(files.run(&files.output).unwrap_err().contains(cause));
        assert_eq!(files.written(), text);
    }
}
