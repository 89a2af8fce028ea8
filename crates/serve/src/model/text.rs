//! The parts of a model that deal in text: its tokenizer, its chat format and its EOS tokens.

use std::sync::Arc;

use hilt_executor::Task;
use hilt_executor::model::LoadError;
use hilt_harmony::Marker;
use serde_json::{Map, Value};

use super::pooling_text::{PoolingText, TokenizerParts};
use super::source::{LoadedTokenizer, ModelSource};
use super::templates::{Source, Templates};
use super::vision::ModelVision;
use crate::config::Settings;
use crate::format::{ChatFormat, HarmonyFormat, JinjaFormat, TemplateModel, TemplateRole};
use crate::hub::ModelFiles;
use crate::text::Tokenizer;

pub(crate) struct ModelText {
    pub(crate) tokenizer: Arc<Tokenizer>,
    /// `None` for a base model, which has no chat format.
    pub(crate) format: Option<Box<dyn ChatFormat>>,
    /// The union of what the model's files and the tokenizer call EOS.
    pub(crate) eos_tokens: Vec<u32>,
    /// Set for an embedding model or a reranker.
    pub(crate) pooling: Option<PoolingText>,
    /// Set for a vision model.
    pub(crate) vision: Option<Arc<ModelVision>>,
    /// The text of named special tokens such as `eos_token`, keyed by name.
    pub(crate) named_tokens: Map<String, Value>,
    /// The source of the template for conversations without tools, if the format is made from one.
    pub(crate) chat_template: Option<String>,
}

impl ModelText {
    /// A placeholder for when no model is loaded. Its tokenizer has no tokens.
    pub(crate) fn empty() -> Self {
        let file = r#"{"model": {"type": "BPE", "vocab": {}, "merges": []}, "decoder": {"type": "ByteFallback"}}"#;
        let tokenizer = Tokenizer::from_json(file).expect("that is a valid file");
        Self {
            tokenizer: Arc::new(tokenizer),
            format: None,
            eos_tokens: Vec::new(),
            pooling: None,
            vision: None,
            named_tokens: Map::new(),
            chat_template: None,
        }
    }

    /// Loads the text components of an embedding model or a reranker.
    pub(crate) fn load_for_pooling(files: &ModelFiles, task: Task, settings: &Settings) -> Result<Self, LoadError> {
        let source = &ModelSource::open(&files.tokenizer_path)?;
        let LoadedTokenizer { tokenizer, named_tokens, .. } = source.tokenizer(&[])?;
        let pooling = PoolingText::load(
            &files.path,
            task,
            TokenizerParts { source, tokenizer: &tokenizer, named_tokens: named_tokens.clone() },
            settings,
        )?;
        Ok(Self {
            tokenizer: Arc::new(tokenizer),
            format: None,
            eos_tokens: Vec::new(),
            pooling: Some(pooling),
            vision: None,
            named_tokens,
            chat_template: None,
        })
    }

    /// Loads the text components of a generative model.
    pub(crate) fn load(files: &ModelFiles, settings: &Settings) -> Result<Self, LoadError> {
        let model_source = ModelSource::open(&files.path)?;
        let wants_harmony = wants_harmony(&model_source, settings)?;
        let mut eos_tokens = model_source.eos_tokens()?;

        let is_own_tokenizer = files.tokenizer_path == files.path;
        let tokenizer_source = if is_own_tokenizer { model_source } else { ModelSource::open(&files.tokenizer_path)? };
        let forced_special: &[&str] = if wants_harmony { &Marker::ALL.map(Marker::spelling) } else { &[] };
        let LoadedTokenizer { tokenizer, named_tokens, mut declared_markers } =
            tokenizer_source.tokenizer(forced_special)?;
        let tokenizer = Arc::new(tokenizer);
        eos_tokens.extend(named_tokens.get("eos_token").and_then(|token| tokenizer.token_id(token.as_str()?)));

        let vision = ModelVision::load(&files.path, &tokenizer, &named_tokens, settings)?;
        declared_markers.extend(vision.iter().flat_map(ModelVision::markers));

        let harmony = if wants_harmony { harmony(&tokenizer, settings) } else { None };
        let mut chat_template = None;
        let format: Option<Box<dyn ChatFormat>> = if let Some(harmony) = harmony {
            eos_tokens.extend(harmony.eos_tokens());
            Some(Box::new(harmony))
        } else {
            let templates = Templates::find(&tokenizer_source, settings.chat_template.as_deref(), vision.is_some())?;
            chat_template = templates.default.as_ref().map(|source| source.text.clone());
            let sources = templates.default.iter().chain(&templates.tool_use);
            let spell = |&id: &u32| String::from_utf8_lossy(tokenizer.vocabulary().bytes(id)).into_owned();
            declared_markers.extend(eos_tokens.iter().map(spell));
            let model = TemplateModel {
                tokenizer: Arc::clone(&tokenizer),
                named_tokens: named_tokens.clone(),
                declared_markers,
                sources: sources.map(|source| source.text.as_str()).collect(),
            };
            jinja(templates, &model, settings, &mut eos_tokens)?
        };
        if format.is_none() {
            tracing::warn!(
                "the model has no chat template, so it can serve only raw completions (see --chat-template)"
            );
        }
        eos_tokens.sort_unstable();
        eos_tokens.dedup();
        Ok(Self {
            tokenizer,
            format,
            eos_tokens,
            pooling: None,
            vision: vision.map(Arc::new),
            named_tokens,
            chat_template,
        })
    }
}

/// Harmony is the format of a gpt-oss model, unless the operator wants a template.
fn wants_harmony(model: &ModelSource<'_>, settings: &Settings) -> Result<bool, LoadError> {
    let wants_template = settings.chat_template.is_some() || settings.environment.disable_harmony;
    Ok(model.is_gpt_oss()? && !wants_template)
}

fn harmony(tokenizer: &Arc<Tokenizer>, settings: &Settings) -> Option<HarmonyFormat> {
    match HarmonyFormat::new(Arc::clone(tokenizer), settings.environment.allow_unused_template_kwargs) {
        Ok(format) => {
            tracing::info!("chat format: Harmony");
            Some(format)
        }
        Err(marker) => {
            tracing::warn!("the tokenizer has no {}, so Harmony is not used", marker.spelling());
            None
        }
    }
}

/// Adds the formats' own EOS tokens to `eos_tokens`.
fn jinja(
    templates: Templates,
    model: &TemplateModel,
    settings: &Settings,
    eos_tokens: &mut Vec<u32>,
) -> Result<Option<Box<dyn ChatFormat>>, LoadError> {
    let mut load = |source: Source, role: TemplateRole| {
        let format = JinjaFormat::new(&source.text, role, model, settings)
            .map_err(|cause| LoadError::new(&source.file, cause))?;
        eos_tokens.extend(format.eos_tokens());
        Ok::<_, LoadError>(format)
    };
    let Some(tool_use) = templates.tool_use else {
        let only = templates.default.map(|source| load(source, TemplateRole::Only)).transpose()?;
        return Ok(only.map(|format| Box::new(format) as _));
    };
    let default = templates.default.map(|source| load(source, TemplateRole::Default)).transpose()?;
    Ok(Some(load(tool_use, TemplateRole::ToolUse)?.for_tools_beside(default)))
}
