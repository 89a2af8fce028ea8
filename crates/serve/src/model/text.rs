//! The parts of a model that deal in text: its tokenizer, its chat format and its EOS tokens.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hilt_executor::model::{LoadError, read_optional_json, read_text};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Model;
use crate::config::Settings;
use crate::format::{ChatFormat, JinjaFormat};
use crate::text::Tokenizer;

pub(super) const TOKENIZER_FILE: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";
const TEMPLATE_FILE: &str = "chat_template.jinja";
pub(super) const OPTIONAL_TOKENIZER_FILES: [&str; 3] = [TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, TEMPLATE_FILE];

pub(crate) struct ModelText {
    pub(crate) tokenizer: Arc<Tokenizer>,
    /// A base model has none.
    pub(crate) format: Option<Box<dyn ChatFormat>>,
    /// The union of what the generation config, the model config and the tokenizer call EOS.
    pub(crate) eos_tokens: Vec<u32>,
}

#[derive(Default, Deserialize)]
struct EosKey {
    eos_token_id: Option<TokenIds>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum TokenIds {
    One(u32),
    Many(Vec<u32>),
}

#[derive(Default, Deserialize)]
struct TemplateKey {
    chat_template: Option<Templates>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template or a list of named templates")]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl ModelText {
    pub(crate) fn load(model: &Model, settings: &Settings) -> Result<Self, LoadError> {
        let folder = &model.tokenizer_folder;
        let named_tokens = named_tokens(folder)?;
        let file = folder.join(TOKENIZER_FILE);
        let tokenizer =
            Arc::new(Tokenizer::from_json(&read_text(&file)?).map_err(|cause| LoadError::new(&file, cause))?);

        let mut eos_tokens =
            Vec::from_iter(named_tokens.get("eos_token").and_then(|token| tokenizer.token_id(token.as_str()?)));
        for file in ["generation_config.json", "config.json"] {
            match read_optional_json::<EosKey>(&model.folder.join(file))?.eos_token_id {
                Some(TokenIds::One(id)) => eos_tokens.push(id),
                Some(TokenIds::Many(ids)) => eos_tokens.extend(ids),
                None => {}
            }
        }
        eos_tokens.sort_unstable();
        eos_tokens.dedup();

        let format =
            chat_template(folder)?.map(|(file, source)| {
                let allow_unused = settings.environment.allow_unused_template_kwargs;
                let format = JinjaFormat::new(&source, named_tokens, Arc::clone(&tokenizer), allow_unused);
                Ok(Box::new(
                    format.map_err(|cause| LoadError::new(&file, format!("the chat template is broken: {cause}")))?,
                ) as _)
            });
        if format.is_none() {
            tracing::warn!("the model has no chat template, so it can serve only raw completions");
        }
        Ok(Self { tokenizer, format: format.transpose()?, eos_tokens })
    }
}

/// `bos_token`, `eos_token` and their kind, as text. Files give them as strings or as objects.
fn named_tokens(folder: &Path) -> Result<Map<String, Value>, LoadError> {
    let mut tokens = Map::new();
    for file in [SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG] {
        for (name, token) in read_optional_json::<Map<String, Value>>(&folder.join(file))? {
            if let Some(text) = token.get("content").unwrap_or(&token).as_str().filter(|_| name.ends_with("_token")) {
                tokens.insert(name, text.into());
            }
        }
    }
    Ok(tokens)
}

/// The template, and the file that it came from.
fn chat_template(folder: &Path) -> Result<Option<(PathBuf, String)>, LoadError> {
    let file = folder.join(TEMPLATE_FILE);
    if file.symlink_metadata().is_ok() {
        return read_text(&file).map(|source| Some((file, source)));
    }
    let file = folder.join(TOKENIZER_CONFIG);
    let source = read_optional_json::<TemplateKey>(&file)?.chat_template.and_then(|templates| match templates {
        Templates::One(source) => Some(source),
        Templates::Named(all) => all.into_iter().find(|named| named.name == "default").map(|named| named.template),
    });
    Ok(source.map(|source| (file, source)))
}
