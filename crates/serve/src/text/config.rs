//! The tokenizer config files beside `tokenizer.json`, interpreted as `transformers` does. They add tokens, and name a
//! class that may replace most of that file's pipeline.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use hilt_executor::model::{LoadError, read_optional_json};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenizers::{AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::pre_tokenizer::{QWEN2_WORDS, QWEN35_WORDS};

/// The order in which `transformers` assigns ids to named tokens that the tokenizer lacks. Other names follow these.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub(crate) struct TokenizerConfig {
    class: Class,
    /// The added tokens, keyed by the id that the files assign.
    added_tokens: BTreeMap<u32, AddedToken>,
    /// Whether `added_tokens` override the flags of tokens that are also in `tokenizer.json`.
    overrides_tokens: bool,
    /// Named special tokens, such as `bos_token` and `eos_token`.
    named_tokens: Vec<(String, AddedToken)>,
    /// Special tokens that have no name.
    extra_tokens: Vec<AddedToken>,
    add_prefix_space: Option<bool>,
    legacy: bool,
    /// The texts of tokens that a client must not be able to write, though they may not be special.
    pub(crate) chat_control_tokens: Vec<String>,
    /// The texts of added tokens that are to be special, whatever the files say.
    pub(crate) forced_special: Vec<&'static str>,
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    /// Uses `tokenizer.json` unchanged.
    Generic,
    Llama,
    Gemma,
    Qwen2,
    Qwen35,
    Gpt2,
    /// Kimi's own `TikTokenTokenizer`. It says how to read a `tiktoken.model`, and leaves a `tokenizer.json` as it is.
    Kimi,
}

#[derive(Default, Deserialize)]
struct ConfigFile {
    tokenizer_class: Option<String>,
    added_tokens_decoder: Option<BTreeMap<u32, TokenSpec>>,
    add_prefix_space: Option<bool>,
    legacy: Option<bool>,
    chat_control_tokens: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
struct ModelFile {
    model_type: Option<String>,
    tokenizer_class: Option<String>,
}

#[derive(Deserialize)]
struct TokenSpec {
    content: String,
    single_word: Option<bool>,
    lstrip: Option<bool>,
    rstrip: Option<bool>,
    normalized: Option<bool>,
    special: Option<bool>,
}

impl TokenSpec {
    fn into_token(self, is_special: bool) -> AddedToken {
        let special = is_special || self.special == Some(true);
        AddedToken::from(self.content, special)
            .single_word(self.single_word == Some(true))
            .lstrip(self.lstrip == Some(true))
            .rstrip(self.rstrip == Some(true))
            .normalized(self.normalized.unwrap_or(!special))
    }
}

impl TokenizerConfig {
    pub(crate) const FILE: &str = "tokenizer_config.json";
    pub(crate) const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
    pub(crate) const ADDED_TOKENS_FILE: &str = "added_tokens.json";

    /// `tokenizer_json` is the contents of the folder's `tokenizer.json`, or empty if it has none.
    pub(crate) fn read(folder: &Path, tokenizer_json: &str) -> Result<Self, LoadError> {
        let config: ConfigFile = read_optional_json(&folder.join(Self::FILE))?;
        let model: ModelFile = read_optional_json(&folder.join("config.json"))?;
        let class = match Class::pick(config.tokenizer_class.or(model.tokenizer_class), model.model_type.as_deref()) {
            // Some byte-level models name this class by mistake.
            Class::Llama if tokenizer_json.contains("\"ByteLevel\"") => Class::Generic,
            // `transformers` 5 drops the splitting of digits that SmolLM2 and StarCoder were trained with.
            Class::Gpt2 if tokenizer_json.contains("\"individual_digits\"") => Class::Generic,
            class => class,
        };

        let mut keys = class.default_tokens();
        keys.extend(read_optional_json::<Map<String, Value>>(&folder.join(Self::FILE))?);
        let mut extra_tokens = listed_tokens(&keys);
        let overrides_tokens = config.added_tokens_decoder.is_some();
        let added_tokens = match config.added_tokens_decoder {
            Some(tokens) => tokens.into_iter().map(|(id, token)| (id, token.into_token(false))).collect(),
            // The two legacy files are read only if `added_tokens_decoder` is absent.
            None => {
                let older_keys = read_optional_json(&folder.join(Self::SPECIAL_TOKENS_FILE))?;
                extra_tokens.extend(listed_tokens(&older_keys));
                keys.extend(older_keys);
                let ids: HashMap<String, u32> = read_optional_json(&folder.join(Self::ADDED_TOKENS_FILE))?;
                let is_extra = |text: &str| extra_tokens.iter().any(|token| token.content == text);
                ids.into_iter().map(|(text, id)| (id, AddedToken::from(&text, is_extra(&text)))).collect()
            }
        };

        let mut chat_control_tokens = config.chat_control_tokens.unwrap_or_default();
        chat_control_tokens.extend(extra_tokens.iter().map(|token| token.content.clone()));
        Ok(Self {
            class,
            added_tokens,
            overrides_tokens,
            named_tokens: named_tokens(&keys),
            extra_tokens,
            add_prefix_space: config.add_prefix_space,
            legacy: config.legacy == Some(true),
            chat_control_tokens,
            forced_special: Vec::new(),
        })
    }

    /// Named special tokens such as `bos_token` and `eos_token`, as template variables.
    pub(crate) fn named_tokens(&self) -> Map<String, Value> {
        self.named_tokens.iter().map(|(name, token)| (name.clone(), token.content.as_str().into())).collect()
    }

    pub(super) fn has_kimi_class(&self) -> bool {
        self.class == Class::Kimi
    }

    /// The text of the added token that the files list with this id.
    pub(super) fn added_token(&self, id: u32) -> Option<&str> {
        self.added_tokens.get(&id).map(|token| token.content.as_str())
    }

    /// Applies the config to a tokenizer. `add_bos_token` and `add_eos_token` are ignored: given a `tokenizer.json`,
    /// `transformers` also uses only its post-processor.
    pub(super) fn apply(&self, tokenizer: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
        self.replace_pipeline(tokenizer)?;

        let known = tokenizer.get_added_vocabulary().get_vocab();
        let listed =
            self.added_tokens.values().filter(|token| self.overrides_tokens || !known.contains_key(&token.content));
        let listed: Vec<AddedToken> = listed.cloned().collect();
        tokenizer.add_tokens(listed)?;

        let named = || self.named_tokens.iter().map(|(_, token)| token);
        let known = tokenizer.get_added_vocabulary().get_vocab();
        let missing = named().chain(&self.extra_tokens).filter(|token| !known.contains_key(&token.content));
        let missing: Vec<AddedToken> = missing.cloned().collect();
        tokenizer.add_tokens(missing)?;

        if self.class == Class::Qwen2 {
            // This class adds the special tokens a second time, which clears flags such as `rstrip`.
            let special = named().chain(&self.extra_tokens);
            tokenizer.add_tokens(special.map(|token| AddedToken::from(&token.content, true)))?;
        }

        let must_be_special =
            |text: &str| self.forced_special.contains(&text) || named().any(|token| token.content == text);
        let added = tokenizer.get_added_tokens_decoder().into_values();
        let promoted = added.filter(|token| !token.special && must_be_special(&token.content));
        tokenizer.add_tokens(promoted.map(|token| token.special(true)))?;

        let mut listed = self.added_tokens.iter();
        if let Some((id, token)) = listed.find(|(id, token)| tokenizer.token_to_id(&token.content) != Some(**id)) {
            tracing::warn!(
                "the added token {:?} is listed with the id {id}, but gets another, as it does in transformers",
                token.content
            );
        }
        Ok(())
    }

    /// Installs the class's own pipeline. Only the file's vocabulary, merges and post-processor are kept.
    fn replace_pipeline(&self, tokenizer: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
        let ModelWrapper::BPE(bpe) = tokenizer.get_model() else { return Ok(()) };
        let add_prefix_space = self.add_prefix_space.unwrap_or(self.class == Class::Llama);
        let byte_level = |use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex});
        let (normalizer, pre_tokenizer, decoder) = match self.class {
            Class::Generic | Class::Kimi => return Ok(()),
            Class::Llama => {
                let scheme = match (add_prefix_space, self.legacy) {
                    (false, _) => "never",
                    (true, true) => "always",
                    (true, false) => "first",
                };
                let spaces = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
                let decoder = json!({"type": "Sequence", "decoders": [{"type": "ByteFallback"}, spaces]});
                (Value::Null, spaces, decoder)
            }
            Class::Gemma => {
                let spaces = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
                // The class then splits at spaces, which does nothing because none is left.
                (spaces, Value::Null, json!({"type": "ByteFallback"}))
            }
            Class::Qwen2 | Class::Qwen35 => {
                let pattern = if self.class == Class::Qwen2 { QWEN2_WORDS } else { QWEN35_WORDS };
                let split =
                    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
                let words = json!({"type": "Sequence", "pretokenizers": [split, byte_level(false)]});
                (json!({"type": "NFC"}), words, byte_level(false))
            }
            Class::Gpt2 => (Value::Null, byte_level(true), byte_level(true)),
        };

        let mut bpe = bpe.clone();
        bpe.dropout = None;
        bpe.unk_token = (self.class == Class::Gemma).then(|| "<unk>".into());
        bpe.fuse_unk = true;
        bpe.ignore_merges = false;
        bpe.byte_fallback = matches!(self.class, Class::Llama | Class::Gemma);
        tokenizer.with_model(bpe);
        tokenizer.with_normalizer(serde_json::from_str::<Option<NormalizerWrapper>>(&normalizer.to_string())?)?;
        tokenizer.with_pre_tokenizer(serde_json::from_str::<Option<PreTokenizerWrapper>>(&pre_tokenizer.to_string())?);
        tokenizer.with_decoder(Some(serde_json::from_str::<DecoderWrapper>(&decoder.to_string())?));
        Ok(())
    }
}

impl Class {
    /// The class that `AutoTokenizer` would pick. For some model types it overrides the declared class.
    fn pick(declared: Option<String>, model_type: Option<&str>) -> Self {
        match (model_type, declared.as_deref().map(|name| name.trim_end_matches("Fast"))) {
            (Some("mistral" | "mistral3" | "ministral3" | "mixtral"), _) => Self::Generic,
            (Some("glm4_moe" | "glm4_moe_lite" | "granitemoehybrid" | "minimax_m2" | "phi3"), _) => Self::Generic,
            (Some("qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text"), _) => Self::Qwen35,
            (Some("qwen3_5_text"), None) | (_, Some("Qwen3_5Tokenizer")) => Self::Qwen35,
            (Some("qwen2"), _) | (Some("qwen3" | "qwen3_moe" | "qwen3_next"), None) | (_, Some("Qwen2Tokenizer")) => {
                Self::Qwen2
            }
            (Some("gemma3" | "gemma3_text"), None) | (_, Some("GemmaTokenizer")) => Self::Gemma,
            (_, Some("LlamaTokenizer")) => Self::Llama,
            (_, Some("GPT2Tokenizer")) => Self::Gpt2,
            (_, Some("TikTokenTokenizer")) => Self::Kimi,
            _ => Self::Generic,
        }
    }

    /// The named tokens that apply where the files do not mention them.
    fn default_tokens(self) -> Map<String, Value> {
        const END: &str = "<|endoftext|>";
        let tokens: &[(&str, &str)] = match self {
            Self::Generic | Self::Kimi => &[],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
            Self::Qwen2 | Self::Qwen35 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
        };
        tokens.iter().map(|&(name, text)| (name.into(), text.into())).collect()
    }
}

fn named_tokens(keys: &Map<String, Value>) -> Vec<(String, AddedToken)> {
    let top_level = keys.iter().filter(|(name, _)| name.ends_with("_token"));
    let nested = keys.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
    let mut tokens: Vec<_> =
        top_level.chain(nested).filter_map(|(name, token)| Some((name.clone(), special_token(token)?))).collect();
    tokens.sort_by_key(|(name, _)| STANDARD_NAMES.iter().position(|standard| standard == name).unwrap_or(usize::MAX));
    tokens
}

fn listed_tokens(keys: &Map<String, Value>) -> Vec<AddedToken> {
    let lists = ["extra_special_tokens", "additional_special_tokens"].map(|key| keys.get(key)?.as_array());
    let list = lists.into_iter().flatten().find(|list| !list.is_empty());
    list.into_iter().flatten().filter_map(special_token).collect()
}

/// Files give a token as a string or as an object.
fn special_token(token: &Value) -> Option<AddedToken> {
    match token {
        Value::String(text) => Some(AddedToken::from(text, true)),
        _ => TokenSpec::deserialize(token).ok().map(|spec| spec.into_token(true)),
    }
}
