//! The parts of a model that deal in text: its tokenizer, its chat format and its EOS tokens.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hilt_executor::model::{LoadError, read_optional_json, read_text};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Model;
use crate::config::Settings;
use crate::format::{ChatFormat, HarmonyFormat, JinjaFormat};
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
    eos_token_id: Option<Vec<u32>>,
}

#[derive(Default, Deserialize)]
struct TypeKey {
    model_type: Option<String>,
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
            eos_tokens.extend(read_optional_json::<EosKey>(&model.folder.join(file))?.eos_token_id.unwrap_or_default());
        }

        let format: Option<Box<dyn ChatFormat>> = if let Some(harmony) = harmony(model, &tokenizer, settings)? {
            eos_tokens.extend(harmony.eos_tokens());
            Some(Box::new(harmony))
        } else if let Some((file, source)) = chat_template(folder, settings)? {
            let format = JinjaFormat::new(&source, named_tokens, Arc::clone(&tokenizer), settings);
            Some(Box::new(format.map_err(|cause| LoadError::new(&file, cause))?))
        } else {
            tracing::warn!(
                "the model has no chat template, so it can serve only raw completions (see --chat-template)"
            );
            None
        };
        eos_tokens.sort_unstable();
        eos_tokens.dedup();
        Ok(Self { tokenizer, format, eos_tokens })
    }
}

/// The format of a gpt-oss model, unless the operator wants a template.
fn harmony(model: &Model, tokenizer: &Arc<Tokenizer>, settings: &Settings) -> Result<Option<HarmonyFormat>, LoadError> {
    let model_type = read_optional_json::<TypeKey>(&model.folder.join("config.json"))?.model_type;
    if model_type.as_deref() != Some("gpt_oss")
        || settings.chat_template.is_some()
        || settings.environment.disable_harmony
    {
        return Ok(None);
    }
    Ok(HarmonyFormat::new(Arc::clone(tokenizer), settings.environment.allow_unused_template_kwargs)
        .inspect(|_| tracing::info!("chat format: Harmony"))
        .inspect_err(|marker| tracing::warn!("the tokenizer has no {}, so Harmony is not used", marker.spelling()))
        .ok())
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
fn chat_template(folder: &Path, settings: &Settings) -> Result<Option<(PathBuf, String)>, LoadError> {
    match settings.chat_template.as_deref() {
        Some(source) if source.contains("{{") || source.contains("{%") => {
            return Ok(Some(("--chat-template".into(), source.into())));
        }
        Some(file) => return read_text(Path::new(file)).map(|source| Some((file.into(), source))),
        None => {}
    }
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
