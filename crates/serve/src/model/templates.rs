//! Finding a model's chat templates: where `transformers` looks for them, or in a GGUF file's header.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use hilt_executor::gguf::Metadata;
use hilt_executor::model::{LoadError, read_optional_json, read_text};
use serde::Deserialize;

use super::source::ModelSource;
use crate::text::TokenizerConfig;
use crate::text::files::{LEGACY_TEMPLATE_FILE, NAMED_TEMPLATES_FOLDER, TEMPLATE_FILE};

pub(super) struct Source {
    /// The file that the template came from, for error messages.
    pub(super) file: PathBuf,
    pub(super) text: String,
}

pub(super) struct Templates {
    pub(super) default: Option<Source>,
    /// The template for requests that have tools.
    pub(super) tool_use: Option<Source>,
}

#[derive(Default, Deserialize)]
struct TemplateKey {
    chat_template: Option<Listed>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template or a list of named templates")]
enum Listed {
    One(String),
    List(Vec<NamedTemplate>),
    ByName(HashMap<String, String>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl Templates {
    /// `chosen` is the operator's `--chat-template`: a template, a file, or the name of one of the model's.
    pub(super) fn find(model: &ModelSource<'_>, chosen: Option<&str>, sees_images: bool) -> Result<Self, LoadError> {
        // In `transformers`, a processor prefers its own file, and a tokenizer does not read that.
        let json_files = match sees_images {
            true => [LEGACY_TEMPLATE_FILE, TokenizerConfig::FILE],
            false => [TokenizerConfig::FILE, LEGACY_TEMPLATE_FILE],
        };
        let named = |name: &str| match model {
            ModelSource::Folder(folder) => named_in_folder(folder, name, json_files),
            ModelSource::Gguf { file, metadata } => named_in_gguf(file, metadata, name),
        };
        let Some(chosen) = chosen else {
            return Ok(Self { default: named("default")?, tool_use: named("tool_use")? });
        };
        let source = if chosen.contains("{{") || chosen.contains("{%") {
            Source { file: "--chat-template".into(), text: chosen.into() }
        } else if !Path::new(chosen).exists()
            && let Some(source) = named(chosen)?
        {
            source
        } else {
            Source { file: chosen.into(), text: read_text(Path::new(chosen))? }
        };
        Ok(Self { default: Some(source), tool_use: None })
    }
}

fn named_in_gguf(file: &Path, metadata: &Metadata, name: &str) -> Result<Option<Source>, LoadError> {
    const KEY: &str = "tokenizer.chat_template";
    let key = if name == "default" { KEY.into() } else { format!("{KEY}.{name}") };
    let text = metadata.string(&key).map_err(|cause| LoadError::new(file, cause))?;
    Ok(text.filter(|text| !text.is_empty()).map(|text| Source { file: file.into(), text: text.into() }))
}

/// Finds the template called `name`. `json_files` are the files that may contain it, in order of preference.
fn named_in_folder(folder: &Path, name: &str, json_files: [&str; 2]) -> Result<Option<Source>, LoadError> {
    // A dangling link is a broken file, not an absent one.
    let is_there = |file: &PathBuf| file.symlink_metadata().is_ok();
    let default_file = Some(folder.join(TEMPLATE_FILE)).filter(is_there);
    let named_file = Some(folder.join(NAMED_TEMPLATES_FOLDER).join(format!("{name}.jinja"))).filter(is_there);
    if let Some(file) = named_file.or(default_file.clone().filter(|_| name == "default")) {
        return Ok(Some(Source { text: read_text(&file)?, file }));
    }
    // The file replaces all that the JSON files list.
    if default_file.is_some() {
        return Ok(None);
    }
    for file in json_files.map(|name| folder.join(name)) {
        let text = match read_optional_json::<TemplateKey>(&file)?.chat_template {
            None => continue,
            Some(Listed::One(text)) => Some(text).filter(|_| name == "default"),
            Some(Listed::List(all)) => all.into_iter().rfind(|each| each.name == name).map(|each| each.template),
            Some(Listed::ByName(mut all)) => all.remove(name),
        };
        return Ok(text.map(|text| Source { file, text }));
    }
    Ok(None)
}
