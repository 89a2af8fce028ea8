//! Where a model's tokenizer and stop tokens come from: the files of a folder, or the header of a GGUF file.

use std::path::Path;

use hilt_executor::gguf::{Metadata, is_gguf};
use hilt_executor::model::{LoadError, read_optional_json, read_text};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::text::files::{TIKTOKEN_FILE, TOKENIZER_FILE};
use crate::text::{Tokenizer, TokenizerConfig, gguf};

pub(super) enum ModelSource<'a> {
    Folder(&'a Path),
    /// A GGUF file. Neighboring files are not read, since they may belong to another model.
    Gguf {
        file: &'a Path,
        metadata: Metadata,
    },
}

pub(super) struct LoadedTokenizer {
    pub(super) tokenizer: Tokenizer,
    /// Named special tokens such as `bos_token` and `eos_token`, as template variables.
    pub(super) named_tokens: Map<String, Value>,
    /// The texts of tokens that a client must not be able to write, though they may not be special.
    pub(super) declared_markers: Vec<String>,
}

#[derive(Default, Deserialize)]
struct EosKey {
    /// Some files write -1 for none.
    eos_token_id: Option<Vec<i32>>,
    /// The settings of a multimodal model's decoder.
    text_config: Option<Box<EosKey>>,
}

#[derive(Default, Deserialize)]
struct TypeKey {
    model_type: Option<String>,
}

impl<'a> ModelSource<'a> {
    pub(super) fn open(path: &'a Path) -> Result<Self, LoadError> {
        Ok(if is_gguf(path) { Self::Gguf { file: path, metadata: Metadata::read(path)? } } else { Self::Folder(path) })
    }

    pub(super) fn is_gpt_oss(&self) -> Result<bool, LoadError> {
        match self {
            Self::Folder(folder) => {
                let model_type = read_optional_json::<TypeKey>(&folder.join("config.json"))?.model_type;
                Ok(model_type.as_deref() == Some("gpt_oss"))
            }
            Self::Gguf { file, metadata } => {
                let architecture = metadata.string("general.architecture");
                Ok(architecture.map_err(|cause| LoadError::new(file, cause))? == Some("gpt-oss"))
            }
        }
    }

    /// The ids that the model itself stops at, whichever tokenizer is used.
    pub(super) fn eos_tokens(&self) -> Result<Vec<u32>, LoadError> {
        match self {
            Self::Folder(folder) => {
                let mut tokens = Vec::new();
                for file in ["generation_config.json", "config.json"] {
                    let keys: EosKey = read_optional_json(&folder.join(file))?;
                    let decoder_ids = keys.text_config.and_then(|decoder| decoder.eos_token_id);
                    let ids = keys.eos_token_id.into_iter().chain(decoder_ids).flatten();
                    tokens.extend(ids.filter_map(|id| u32::try_from(id).ok()));
                }
                Ok(tokens)
            }
            Self::Gguf { file, metadata } => gguf::stop_tokens(metadata).map_err(|cause| LoadError::new(file, cause)),
        }
    }

    /// `forced_special` has the texts of added tokens that are to be special, whatever the files say.
    pub(super) fn tokenizer(&self, forced_special: &[&'static str]) -> Result<LoadedTokenizer, LoadError> {
        match self {
            Self::Folder(folder) => {
                // A dangling link is a broken file, not an absent one.
                let has = |name: &str| folder.join(name).symlink_metadata().is_ok();
                let is_tiktoken = !has(TOKENIZER_FILE) && has(TIKTOKEN_FILE);
                let file = folder.join(if is_tiktoken { TIKTOKEN_FILE } else { TOKENIZER_FILE });
                let text = read_text(&file)?;
                let mut config = TokenizerConfig::read(folder, if is_tiktoken { "" } else { &text })?;
                config.forced_special.extend(forced_special);
                let build = if is_tiktoken { Tokenizer::from_tiktoken } else { Tokenizer::with_config };
                Ok(LoadedTokenizer {
                    tokenizer: build(&text, &config).map_err(|cause| LoadError::new(&file, cause))?,
                    named_tokens: config.named_tokens(),
                    declared_markers: config.chat_control_tokens,
                })
            }
            Self::Gguf { file, metadata } => Ok(LoadedTokenizer {
                tokenizer: Tokenizer::from_gguf(metadata, forced_special)
                    .map_err(|cause| LoadError::new(file, cause))?,
                named_tokens: gguf::named_tokens(metadata).map_err(|cause| LoadError::new(file, cause))?,
                declared_markers: Vec::new(),
            }),
        }
    }
}
