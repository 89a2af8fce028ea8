//! The process: its help, its ready line, its failures and its signals.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::support::{CHAT, chat, snapshot};

/// `hilt-dev serve ARGS` in an empty environment.
pub(crate) fn serve(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hilt-dev"));
    command.env_clear().args(["serve", "--port", "0"]).args(args);
    command
}

/// A server process that is killed when dropped.
pub(crate) struct Running {
    child: Child,
    pub(crate) url: String,
}

/// Waits for the ready line. If the process fails instead, gives what it logged.
pub(crate) fn launch(command: &mut Command) -> Result<Running, String> {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    if let Some(line) = BufReader::new(child.stdout.take().unwrap()).lines().next() {
        return Ok(Running { url: line.unwrap().rsplit(' ').next().unwrap().into(), child });
    }
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    Err(String::from_utf8(output.stderr).unwrap())
}

impl Running {
    /// Sends SIGTERM, and gives whether it then exited with 0.
    pub(crate) fn terminate(&mut self) -> bool {
        self.signal("TERM");
        self.exit_code() == Some(0)
    }

    pub(crate) fn signal(&self, name: &str) {
        assert!(
            Command::new("sh").args(["-c", &format!("kill -{name} {}", self.child.id())]).status().unwrap().success()
        );
    }

    pub(crate) fn exit_code(&mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }

    /// Begins a POST.
    pub(crate) fn post(&self, path: &str, body: &Value) -> reqwest::RequestBuilder {
        reqwest::Client::builder().no_proxy().build().unwrap().post(format!("{}{path}", self.url)).json(body)
    }

    /// Ends it, and gives what it logged.
    pub(crate) fn log(mut self) -> String {
        // A kill could lose the last lines.
        if self.child.try_wait().unwrap().is_none() {
            self.terminate();
        }
        std::io::read_to_string(self.child.stderr.take().unwrap()).unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn help() {
    snapshot!("help", String::from_utf8(serve(&["--help"]).output().unwrap().stdout).unwrap());
}

#[tokio::test]
async fn the_fake_backend_needs_no_model_and_sigterm_ends_it_cleanly() {
    let mut server = launch(&mut serve(&["--backend", "fake"])).unwrap();
    let reply: Value = server.post(CHAT, &chat(json!({}))).send().await.unwrap().json().await.unwrap();
    assert_eq!(reply["choices"][0]["message"]["content"], "This is the fake backend. No model ran.");
    assert!(server.terminate());
}

#[test]
fn start_up_failures_name_their_cause() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    for (args, cause) in [
        (&["--backend", "tpu"][..], "no backend `tpu`; it has: auto, cpu, "),
        (&["/no/such/folder"], "/no/such/folder is neither a folder nor a hub id"),
        (&["--config", "/no/such.yaml"], "/no/such.yaml: No such file"),
        (&["--backend", "fake", "--port", &port], "could not listen on 127.0.0.1"),
    ] {
        let log = launch(&mut serve(args)).err().expect(cause);
        assert!(log.contains(cause), "{log}");
    }
}

#[test]
fn check_prints_a_table() {
    let output = Command::new(env!("CARGO_BIN_EXE_hilt-dev")).args(["check", "--backend", "cpu"]).output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    assert!(
        output.status.success() && table.contains("cpu (portable") && table.contains("a whole gpt_oss model"),
        "{table}"
    );
}

#[tokio::test]
async fn the_embeddings_command_takes_trtllm_serves_flags_and_makes_a_decoder_embed() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hilt-dev"));
    command.env_clear().arg("embeddings").arg(hilt_testkit::tiny_model("qwen3"));
    command.args("--port 0 --backend cpu --max_batch_size 8 --max_queue_delay 0.005 --max_queue_size 64".split(' '));
    let mut server = launch(&mut command).unwrap();
    let request = server.post("/v1/embeddings", &json!({"model": "qwen3", "input": ["a", "b"]}));
    let reply: Value = request.send().await.unwrap().json().await.unwrap();
    assert_eq!(reply["data"][1]["index"], 1, "{reply}");
    assert!(server.terminate());
}
