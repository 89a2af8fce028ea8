//! How an embedding model or reranker formats its inputs, according to its sentence-transformers files.

use std::collections::BTreeMap;
use std::path::Path;

use hilt_executor::Task;
use hilt_executor::model::{LoadError, SETTINGS_FILES, read_optional_json};
use hilt_protocol::ApiError;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::source::ModelSource;
use super::templates::Templates;
use crate::config::Settings;
use crate::format::PairTemplate;
use crate::text::{PairLayout, TextLimits, Tokenizer};

/// The prompt that Qwen3-Reranker was trained with. Its first releases do not have it in their files.
const QWEN3_RERANKER_TEMPLATE: &str = include_str!("qwen3_reranker.jinja");
/// The names that sentence-transformers tries for the prompt of a document, in order.
const DOCUMENT_PROMPTS: [&str; 3] = ["document", "passage", "corpus"];

pub(crate) struct PoolingText {
    prompts: BTreeMap<String, String>,
    default_prompt: String,
    /// Whether text is lowercased before tokenizing.
    pub(crate) lowercases: bool,
    pub(crate) pair_format: PairFormat,
}

/// How a query and a document become one input.
pub(crate) enum PairFormat {
    /// Joined with the tokenizer's special tokens.
    Joined(PairLayout),
    /// Through a template. `suffix` is the tokens that end every input, which truncation must keep.
    Template { template: Box<PairTemplate>, suffix: Vec<u32> },
}

#[derive(Default, Deserialize)]
struct PromptKeys {
    prompts: Option<BTreeMap<String, Option<String>>>,
    default_prompt_name: Option<String>,
}

#[derive(Default, Deserialize)]
struct TransformerKeys {
    do_lower_case: Option<bool>,
    modality_config: Option<Map<String, Value>>,
}

#[derive(Default, Deserialize)]
struct ArchitectureKeys {
    model_type: Option<String>,
    architectures: Option<Vec<String>>,
}

/// What the tokenizer's folder gives.
pub(super) struct TokenizerParts<'a> {
    pub(super) source: &'a ModelSource<'a>,
    pub(super) tokenizer: &'a Tokenizer,
    pub(super) named_tokens: Map<String, Value>,
}

impl PoolingText {
    pub(super) fn load(
        folder: &Path,
        task: Task,
        parts: TokenizerParts<'_>,
        settings: &Settings,
    ) -> Result<Self, LoadError> {
        let [prompts_file, transformer_file] = SETTINGS_FILES.map(|name| folder.join(name));
        let PromptKeys { prompts, default_prompt_name } = read_optional_json(&prompts_file)?;
        let prompts: BTreeMap<_, _> =
            prompts.into_iter().flatten().map(|(name, prompt)| (name, prompt.unwrap_or_default())).collect();
        let default_prompt = match default_prompt_name {
            Some(name) => {
                let unknown = || {
                    LoadError::new(&prompts_file, format!("the default_prompt_name `{name}` is not among its prompts"))
                };
                prompts.get(&name).ok_or_else(unknown)?.clone()
            }
            None => String::new(),
        };

        let TransformerKeys { do_lower_case, modality_config } = read_optional_json(&transformer_file)?;
        if task == Task::Embed && modality_config.is_some_and(|modalities| modalities.contains_key("message")) {
            return Err(LoadError::new(
                &transformer_file,
                "an embedding model that takes its inputs through a chat template is not supported",
            ));
        }
        let template = if task == Task::Rerank { find_template(folder, &parts, settings)? } else { None };
        let pair_format = match template {
            Some(template) => {
                let suffix =
                    common_suffix(&template, parts.tokenizer).map_err(|cause| LoadError::new(folder, cause))?;
                PairFormat::Template { template: Box::new(template), suffix }
            }
            None => PairFormat::Joined(parts.tokenizer.pair_layout().map_err(|cause| LoadError::new(folder, cause))?),
        };
        Ok(Self { prompts, default_prompt, lowercases: do_lower_case.unwrap_or(false), pair_format })
    }

    /// The prompt of this name, or else the default one. As in sentence-transformers, `query` and `document` are always there.
    pub(crate) fn prompt(&self, name: Option<&str>) -> Result<&str, ApiError> {
        let Some(name) = name else { return Ok(&self.default_prompt) };
        let nonempty = |name: &str| self.prompts.get(name).map(String::as_str).filter(|prompt| !prompt.is_empty());
        match name {
            "query" => Ok(nonempty(name).unwrap_or_default()),
            "document" => Ok(DOCUMENT_PROMPTS.into_iter().find_map(nonempty).unwrap_or_default()),
            _ => self.prompts.get(name).map(String::as_str).ok_or_else(|| {
                let others =
                    self.prompts.keys().map(String::as_str).filter(|name| !["query", "document"].contains(name));
                let names = Vec::from_iter(["query", "document"].into_iter().chain(others));
                ApiError::invalid(
                    "prompt_name",
                    format!("the model has no prompt `{name}`; it has: {}", names.join(", ")),
                )
            }),
        }
    }
}

/// The template for a reranker's pairs. `None` if it has none, and needs none.
fn find_template(
    folder: &Path,
    parts: &TokenizerParts<'_>,
    settings: &Settings,
) -> Result<Option<PairTemplate>, LoadError> {
    let load = |file: &Path, source: &str| {
        PairTemplate::new(source, parts.named_tokens.clone(), settings.limits.max_template_steps)
            .map_err(|cause| LoadError::new(file, cause))
    };
    let no_roles = "a reranker's template must write the messages whose roles are `query` and `document`";
    if let Some(source) = Templates::find(parts.source, settings.chat_template.as_deref(), false)?.default {
        match load(&source.file, &source.text)? {
            None if settings.chat_template.is_some() => return Err(LoadError::new(&source.file, no_roles)),
            None => {}
            found => return Ok(found),
        }
    }
    // A causal LM used as a reranker needs a template that asks it a question.
    let ArchitectureKeys { model_type, architectures } = read_optional_json(&folder.join("config.json"))?;
    match architectures.iter().flatten().any(|name| name.ends_with("ForCausalLM")) {
        false => Ok(None),
        true if model_type.as_deref() == Some("qwen3") => load(folder, QWEN3_RERANKER_TEMPLATE),
        true => Err(LoadError::new(
            folder,
            format!("{no_roles}, and this model has none that does; give one with --chat-template"),
        )),
    }
}

/// The tokens that the template ends with, whatever the texts are.
fn common_suffix(template: &PairTemplate, tokenizer: &Tokenizer) -> Result<Vec<u32>, ApiError> {
    let encode = |text: &str| tokenizer.encode(&template.render("", [text; 2], &TextLimits::NONE)?);
    let (mut one, other) = (encode("0")?, encode("1 2 3 4")?);
    let common = one.iter().rev().zip(other.iter().rev()).take_while(|(one, other)| one == other).count();
    Ok(one.split_off(one.len() - common))
}
