//! The parts of a model that deal in text: its tokenizer, its chat format and its EOS tokens.

use std::sync::Arc;

use hilt_executor::model::{LoadError, read_optional_json, read_text};
use hilt_harmony::Marker;
use serde::Deserialize;

use super::templates::{Source, Templates};
use crate::config::Settings;
use crate::format::{ChatFormat, HarmonyFormat, JinjaFormat, TemplateModel, TemplateRole};
use crate::hub::ModelFiles;
use crate::text::files::TOKENIZER_FILE;
use crate::text::{Tokenizer, TokenizerConfig};

pub(crate) struct ModelText {
    pub(crate) tokenizer: Arc<Tokenizer>,
    /// A base model has none.
    pub(crate) format: Option<Box<dyn ChatFormat>>,
    /// The union of what the generation config, the model config and the tokenizer call EOS.
    pub(crate) eos_tokens: Vec<u32>,
}

#[derive(Default, Deserialize)]
struct EosKey {
    /// Some files write -1 for none.
    eos_token_id: Option<Vec<i32>>,
}

#[derive(Default, Deserialize)]
struct TypeKey {
    model_type: Option<String>,
}

impl ModelText {
    pub(crate) fn load(model: &ModelFiles, settings: &Settings) -> Result<Self, LoadError> {
        let wants_harmony = wants_harmony(model, settings)?;
        let file = model.tokenizer_folder.join(TOKENIZER_FILE);
        let json = read_text(&file)?;
        let mut config = TokenizerConfig::read(&model.tokenizer_folder, &json)?;
        if wants_harmony {
            config.forced_special.extend(Marker::ALL.map(Marker::spelling));
        }
        let tokenizer = Tokenizer::with_config(&json, &config);
        let tokenizer = Arc::new(tokenizer.map_err(|cause| LoadError::new(&file, cause))?);

        let named_tokens = config.named_tokens();
        let mut eos_tokens =
            Vec::from_iter(named_tokens.get("eos_token").and_then(|token| tokenizer.token_id(token.as_str()?)));
        for file in ["generation_config.json", "config.json"] {
            let ids = read_optional_json::<EosKey>(&model.folder.join(file))?.eos_token_id.unwrap_or_default();
            eos_tokens.extend(ids.into_iter().filter_map(|id| u32::try_from(id).ok()));
        }

        let harmony = if wants_harmony { harmony(&tokenizer, settings) } else { None };
        let format: Option<Box<dyn ChatFormat>> = if let Some(harmony) = harmony {
            eos_tokens.extend(harmony.eos_tokens());
            Some(Box::new(harmony))
        } else {
            let templates = Templates::find(&model.tokenizer_folder, settings.chat_template.as_deref())?;
            let sources = templates.default.iter().chain(&templates.tool_use);
            let mut declared_markers = config.chat_control_tokens;
            let spell = |&id: &u32| String::from_utf8_lossy(tokenizer.vocabulary().bytes(id)).into_owned();
            declared_markers.extend(eos_tokens.iter().map(spell));
            let model = TemplateModel {
                tokenizer: Arc::clone(&tokenizer),
                named_tokens,
                declared_markers,
                sources: sources.map(|source| source.text.as_str()).collect(),
            };
            jinja(templates, &model, settings)?
        };
        if format.is_none() {
            tracing::warn!(
                "the model has no chat template, so it can serve only raw completions (see --chat-template)"
            );
        }
        eos_tokens.sort_unstable();
        eos_tokens.dedup();
        Ok(Self { tokenizer, format, eos_tokens })
    }
}

/// Harmony is the format of a gpt-oss model, unless the operator wants a template.
fn wants_harmony(model: &ModelFiles, settings: &Settings) -> Result<bool, LoadError> {
    let model_type = read_optional_json::<TypeKey>(&model.folder.join("config.json"))?.model_type;
    let wants_template = settings.chat_template.is_some() || settings.environment.disable_harmony;
    Ok(model_type.as_deref() == Some("gpt_oss") && !wants_template)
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

fn jinja(
    templates: Templates,
    model: &TemplateModel,
    settings: &Settings,
) -> Result<Option<Box<dyn ChatFormat>>, LoadError> {
    let load = |source: Source, role: TemplateRole| {
        JinjaFormat::new(&source.text, role, model, settings).map_err(|cause| LoadError::new(&source.file, cause))
    };
    let Some(tool_use) = templates.tool_use else {
        let only = templates.default.map(|source| load(source, TemplateRole::Only)).transpose()?;
        return Ok(only.map(|format| Box::new(format) as _));
    };
    let default = templates.default.map(|source| load(source, TemplateRole::Default)).transpose()?;
    Ok(Some(load(tool_use, TemplateRole::ToolUse)?.for_tools_beside(default)))
}
