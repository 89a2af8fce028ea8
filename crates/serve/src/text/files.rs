//! The names of the files that hold a model's tokenizer and chat templates.

use super::TokenizerConfig;

pub(crate) const TOKENIZER_FILE: &str = "tokenizer.json";
/// Kimi's folders have this in place of `tokenizer.json`.
pub(crate) const TIKTOKEN_FILE: &str = "tiktoken.model";
pub(crate) const TEMPLATE_FILE: &str = "chat_template.jinja";
/// Where processors used to keep the template.
pub(crate) const LEGACY_TEMPLATE_FILE: &str = "chat_template.json";
/// The folder of a model's named chat templates, such as `tool_use.jinja`.
pub(crate) const NAMED_TEMPLATES_FOLDER: &str = "additional_chat_templates";

pub(crate) const OPTIONAL_TOKENIZER_FILES: [&str; 5] = [
    TokenizerConfig::FILE,
    TokenizerConfig::SPECIAL_TOKENS_FILE,
    TokenizerConfig::ADDED_TOKENS_FILE,
    TEMPLATE_FILE,
    LEGACY_TEMPLATE_FILE,
];
