//! Writes a streamed reply to the terminal.

use std::io::{self, IsTerminal, Write};
use std::time::Instant;

use clap::builder::styling::Style;
use serde_json::Value;

pub(super) struct ReplyPrinter {
    reply: String,
    /// Whether reasoning has been printed that no line break has followed yet.
    is_reasoning: bool,
    first_token: Option<Instant>,
    tokens: Option<u64>,
    was_cut_off: bool,
}

/// Leaves out control characters, with which a model's text could move the cursor or reprogram the terminal.
pub(super) fn plain(text: &str) -> String {
    text.chars().filter(|&character| !character.is_control() || matches!(character, '\n' | '\t')).collect()
}

/// Writes what is not part of the reply, dimmed on a terminal.
fn print_aside(text: &str) -> io::Result<()> {
    let has_styles = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let style = if has_styles { Style::new().dimmed() } else { Style::new() };
    write!(io::stderr(), "{style}{}{style:#}", plain(text))
}

impl ReplyPrinter {
    pub(super) fn new() -> Self {
        Self { reply: String::new(), is_reasoning: false, first_token: None, tokens: None, was_cut_off: false }
    }

    pub(super) fn print(&mut self, chunk: &Value) -> io::Result<()> {
        let choice = &chunk["choices"][0];
        let text_of = |field: &str| choice["delta"][field].as_str().filter(|text| !text.is_empty());
        if let Some(reasoning) = text_of("reasoning_content").or(text_of("reasoning")) {
            self.first_token.get_or_insert_with(Instant::now);
            self.is_reasoning = true;
            print_aside(reasoning)?;
        }
        if let Some(text) = text_of("content") {
            self.first_token.get_or_insert_with(Instant::now);
            self.end_reasoning()?;
            self.reply += text;
            let mut out = io::stdout();
            let shown = if out.is_terminal() { plain(text) } else { text.into() };
            out.write_all(shown.as_bytes())?;
            out.flush()?;
        }
        self.was_cut_off |= choice["finish_reason"] == "length";
        self.tokens = chunk["usage"]["completion_tokens"].as_u64().or(self.tokens);
        Ok(())
    }

    fn end_reasoning(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.is_reasoning) { print_aside("\n\n") } else { Ok(()) }
    }

    /// Ends the reply's last line, says how the reply ended, and gives its text.
    pub(super) fn finish(mut self, was_stopped: bool) -> io::Result<String> {
        self.end_reasoning()?;
        if !self.reply.is_empty() && !self.reply.ends_with('\n') {
            writeln!(io::stdout())?;
        }
        let mut notes = Vec::new();
        if was_stopped {
            notes.push("stopped".to_owned());
        }
        if self.was_cut_off {
            notes.push("cut off by --max-tokens or the end of the context".into());
        }
        if let (Some(tokens @ 2..), Some(first_token), true) =
            (self.tokens, self.first_token, io::stderr().is_terminal())
        {
            let speed = (tokens - 1) as f64 / first_token.elapsed().as_secs_f64();
            notes.push(format!("{tokens} tokens, {speed:.0} a second"));
        }
        if !notes.is_empty() {
            print_aside(&format!("({})\n", notes.join("; ")))?;
        }
        Ok(self.reply)
    }
}
