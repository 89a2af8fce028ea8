//! `--backend fake`.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hilt_executor::gguf::{Metadata, is_gguf};
use hilt_executor::model::{ModelConfig, read_text};
use hilt_executor::{Executor, Limits};
use hilt_serve::Backend;
use hilt_serve::config::Settings;
use hilt_serve::text::Tokenizer;

use crate::{FakeGenerator, Step};

/// As a backend it is called `fake`, and serves the tiny `llama3` tokenizer unless a model is named.
impl Backend for FakeGenerator {
    fn name(&self) -> &str {
        FakeBackend.name()
    }

    fn start(&self, _: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        Ok(Arc::new(self.configured(&settings.engine)))
    }

    fn default_model(&self) -> Option<PathBuf> {
        FakeBackend.default_model()
    }
}

/// `--backend fake`: returns a fixed reply, for developing everything around the engine.
///
/// If `HILT_FAKE_REPLIES` is set to a JSON list of strings, those replies are used in order, and the last one then
/// repeats.
pub struct FakeBackend;

impl Backend for FakeBackend {
    fn name(&self) -> &str {
        "fake"
    }

    fn start(&self, path: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        let model = ModelConfig::read(path)?;
        let tokenizer = if is_gguf(path) {
            Tokenizer::from_gguf(&Metadata::read(path)?, &[])
        } else if path.join("tiktoken.model").exists() && !path.join("tokenizer.json").exists() {
            Tokenizer::from_tiktoken_folder(path)
        } else {
            Tokenizer::from_json(&read_text(&path.join("tokenizer.json"))?)
        };
        let tokenizer = tokenizer.map_err(anyhow::Error::from_boxed)?;
        let replies: Vec<String> = match std::env::var("HILT_FAKE_REPLIES") {
            Ok(list) => serde_json::from_str(&list)?,
            Err(_) => vec!["This is the fake backend. No model ran.".into()],
        };
        let replies = Mutex::new(replies.iter().map(|reply| tokenizer.encode(reply)).collect::<Result<Vec<_>, _>>()?);
        let max_seq_len = settings.engine.max_seq_len.unwrap_or(model.context);
        let fake = FakeGenerator::new(Limits { max_seq_len, vocab_size: model.vocab });
        fake.script_with(move |_| {
            let mut replies = replies.lock().expect("nothing panics under this lock");
            let reply = if replies.len() > 1 { replies.remove(0) } else { replies.concat() };
            vec![Step::Emit(reply), Step::Eos]
        });
        Ok(Arc::new(fake.configured(&settings.engine)))
    }

    fn default_model(&self) -> Option<PathBuf> {
        Some(crate::tiny_model("llama3"))
    }
}
