//! `hilt chat`: a chat in the terminal. It is a client of Chat Completions, whether the model is in this process or on a server.
//!
//! Replies go to standard output and all else to standard error, so that it can also be used in a pipe.

mod client;
mod printer;

use std::io::IsTerminal;

use anyhow::{Context, bail, ensure};
use futures_util::TryStreamExt;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use self::client::Client;
use self::printer::ReplyPrinter;
use crate::config::{ChatFlags, Environment, Settings};
use crate::registry::Registry;

const HELP: &str = "\
/system TEXT  Set the system prompt, or remove it if no text follows
/retry        Answer the last message again
/clear        Forget the messages so far
/exit         Leave, as Ctrl-D does
Ctrl-C stops a reply. Pasted text may have several lines.";

struct Chat {
    client: Client,
    /// The fields that every request has.
    options: Value,
    system: Option<String>,
    /// The user's messages and the replies, in turn.
    messages: Vec<Value>,
}

pub(crate) fn run(flags: ChatFlags, registry: &Registry, runtime: Runtime) -> anyhow::Result<()> {
    let ChatFlags { url, system, temperature, max_tokens, serve } = flags;
    ensure!(temperature.is_none_or(|value| (0.0..=2.0).contains(&value)), "--temperature must be from 0 to 2");
    let settings = Settings::resolve(serve, Environment::read())?;
    let (client, model) = runtime.block_on(async {
        match &url {
            Some(url) => Client::connect(url, &settings).await,
            None => Client::load(settings, registry).await,
        }
    })?;
    let options = json!({
        "model": model,
        "temperature": temperature,
        "max_tokens": max_tokens,
        "stream": true,
        "stream_options": {"include_usage": true},
    });
    let mut chat = Chat { client, options, system, messages: Vec::new() };

    let is_interactive = std::io::stdin().is_terminal();
    if is_interactive {
        eprintln!("Chatting with {}. /help lists the commands, and Ctrl-D leaves.", printer::plain(&model));
    }
    let mut editor = DefaultEditor::new().context("could not use the terminal")?;
    loop {
        let line = match editor.readline(if is_interactive { "\n> " } else { "" }) {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => {
                eprintln!("To leave, press Ctrl-D.");
                continue;
            }
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => bail!("could not read the message: {error}"),
        };
        editor.add_history_entry(&line)?;
        if matches!(line.trim(), "/exit" | "/quit") {
            return Ok(());
        }
        match runtime.block_on(chat.handle(&line)) {
            // The message is in the editor's history, so the Up key brings it back.
            Err(error) if is_interactive => eprintln!("error: {}", printer::plain(&format!("{error:#}"))),
            outcome => outcome?,
        }
    }
}

impl Chat {
    /// A line that does not look like a command is a message, even if it begins with a slash, as a path does.
    async fn handle(&mut self, line: &str) -> anyhow::Result<()> {
        let trimmed = line.trim();
        match trimmed.split_once(char::is_whitespace).unwrap_or((trimmed, "")) {
            ("", _) => {}
            ("/help", "") => eprintln!("{HELP}"),
            ("/clear", "") => {
                self.messages.clear();
                eprintln!("The messages are forgotten.");
            }
            ("/system", text) => {
                self.system = Some(text.trim().to_owned()).filter(|text| !text.is_empty());
                eprintln!("The system prompt is {}.", if self.system.is_some() { "set" } else { "removed" });
            }
            ("/retry", "") => {
                let without_reply = self.messages.split_last().context("there is no message to answer again")?.1;
                self.answer(without_reply.to_vec()).await?;
            }
            (word, "") if word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic)) => {
                bail!("there is no command {word}; /help lists them")
            }
            _ => {
                let mut messages = self.messages.clone();
                messages.push(json!({"role": "user", "content": line}));
                self.answer(messages).await?;
            }
        }
        Ok(())
    }

    /// Streams the reply to `messages`, which then become the chat. After an error, or a stop before any text, the chat is as it was.
    async fn answer(&mut self, mut messages: Vec<Value>) -> anyhow::Result<()> {
        let system = self.system.iter().map(|text| json!({"role": "system", "content": text}));
        let mut request = self.options.clone();
        request["messages"] = system.chain(messages.iter().cloned()).collect();

        let mut printer = ReplyPrinter::new();
        let stream_reply = async {
            let mut chunks = self.client.stream(&request).await?;
            while let Some(chunk) = chunks.try_next().await? {
                printer.print(&chunk)?;
            }
            anyhow::Ok(())
        };
        // Dropping the stream cancels the request.
        let outcome = tokio::select! {
            outcome = stream_reply => Some(outcome),
            _ = tokio::signal::ctrl_c(), if std::io::stdin().is_terminal() => None,
        };
        let was_stopped = outcome.is_none();
        let reply = printer.finish(was_stopped)?;
        outcome.transpose()?;
        if !(was_stopped && reply.is_empty()) {
            messages.push(json!({"role": "assistant", "content": reply}));
            self.messages = messages;
        }
        Ok(())
    }
}
