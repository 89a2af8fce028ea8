//! The kinds of tokenizer that a GGUF file can name, and what each name stands for.

use hilt_executor::gguf::Metadata;

use crate::text::pre_tokenizer::{GPT2_WORDS, KIMI_WORDS, QWEN2_WORDS, QWEN35_WORDS};

pub(super) const MODEL_KEY: &str = "tokenizer.ggml.model";
const PRE_KEY: &str = "tokenizer.ggml.pre";

/// How text becomes the symbols that are merged.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    /// GPT-2's way: text is cut into words, and each byte is a symbol.
    ByteLevel(&'static Rule),
    /// Llama 2's way: the text is one word, and each character is a symbol.
    SentencePiece(Spaces),
}

/// Where a SentencePiece tokenizer puts a space that the text does not have.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spaces {
    /// Where the file's keys say. By default that is at the start of a prompt.
    ByKeys,
    /// Nowhere, as in Gemma 4.
    Never,
    /// Before each run of text, even one that starts with a space. Phi-3 does this, and most of its added tokens also
    /// absorb the whitespace after them. A GGUF file records neither behavior.
    Phi3,
}

/// The settings that `tokenizer.json` spells out, but that a GGUF file implies by the name in `tokenizer.ggml.pre`.
pub(super) struct Rule {
    names: &'static [&'static str],
    /// Each pattern cuts the pieces that the one before it left.
    pub(super) splits: &'static [&'static str],
    /// Whether text is normalized to NFC first. Newer files say so themselves.
    pub(super) nfc: bool,
    /// Whether a word that is in the vocabulary is one token, whatever the merges would make of it.
    pub(super) ignore_merges: bool,
    /// Whether a prompt starts with BOS if the file does not say.
    pub(super) add_bos: bool,
}

const PLAIN: Rule = Rule { names: &[], splits: &[], nfc: false, ignore_merges: false, add_bos: false };

const RULES: &[Rule] = &[
    Rule { names: &["gpt-2", "phi-2", "exaone4"], splits: &[GPT2_WORDS], ..PLAIN },
    Rule { names: &["mpt", "olmo"], splits: &[GPT2_WORDS], nfc: true, ..PLAIN },
    Rule { names: &["smollm", "starcoder", "refact"], splits: &[DIGIT, GPT2_WORDS], ..PLAIN },
    Rule { names: &["command-r"], splits: &[DIGIT, GPT2_WORDS], nfc: true, ..PLAIN },
    Rule {
        names: &["llama-bpe", "llama3", "llama-v3", "lfm2"],
        splits: &[LLAMA3_WORDS],
        ignore_merges: true,
        add_bos: true,
        ..PLAIN
    },
    // SmolLM3 is converted as `smaug-bpe`. Its folder ignores merges, although llama.cpp does not.
    Rule { names: &["smaug-bpe", "glm4", "glm5"], splits: &[LLAMA3_WORDS], ignore_merges: true, ..PLAIN },
    Rule { names: &["dbrx"], splits: &[LLAMA3_WORDS], ..PLAIN },
    Rule { names: &["qwen2", "deepseek-r1-qwen"], splits: &[QWEN2_WORDS], nfc: true, ..PLAIN },
    Rule { names: &["qwen35"], splits: &[QWEN35_WORDS], nfc: true, ..PLAIN },
    Rule { names: &["tekken", "pixtral"], splits: &[TEKKEN_WORDS], ignore_merges: true, add_bos: true, ..PLAIN },
    Rule { names: &["gpt-4o", "llama4"], splits: &[O200K_WORDS], ignore_merges: true, ..PLAIN },
    Rule { names: &["minimax-m2"], splits: &[O200K_WORDS], nfc: true, ..PLAIN },
    Rule { names: &["kimi-k2"], splits: &[KIMI_WORDS], ignore_merges: true, ..PLAIN },
    Rule { names: &["deepseek-v3"], splits: &[r"\p{N}{1,3}", HAN_AND_KANA, DEEPSEEK3_WORDS], ..PLAIN },
    Rule { names: &["deepseek-coder"], splits: DEEPSEEK_CODER_SPLITS, ..PLAIN },
];

const DIGIT: &str = r"\p{N}";
const HAN_AND_KANA: &str = r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+";
const LLAMA3_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const O200K_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK3_WORDS: &str = concat!(
    r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK_CODER_SPLITS: &[&str] =
    &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+", DIGIT];

impl Kind {
    /// Reads the kind of tokenizer. An unknown or missing name is an error, since a guess would produce plausible but
    /// wrong ids.
    pub(super) fn read(metadata: &Metadata) -> Result<Self, String> {
        match metadata.string(MODEL_KEY)? {
            Some("llama") if metadata.string("general.architecture")? == Some("phi3") => {
                Ok(Self::SentencePiece(Spaces::Phi3))
            }
            Some("llama") => Ok(Self::SentencePiece(Spaces::ByKeys)),
            Some("gemma4") => Ok(Self::SentencePiece(Spaces::Never)),
            Some("gpt2") => {
                let name = metadata.string(PRE_KEY)?;
                let rule = name.and_then(|name| RULES.iter().find(|rule| rule.names.contains(&name)));
                let supported = || Vec::from_iter(RULES.iter().flat_map(|rule| rule.names).copied());
                rule.map(Self::ByteLevel).ok_or_else(|| refusal(PRE_KEY, name, &supported()))
            }
            other => Err(refusal(MODEL_KEY, other, &["gemma4", "gpt2", "llama"])),
        }
    }
}

/// Checks that the file names a tokenizer that can be built. This does not look at the vocabulary.
pub(crate) fn check_supported(metadata: &Metadata) -> Result<(), String> {
    Kind::read(metadata).map(drop)
}

fn refusal(key: &str, name: Option<&str>, supported: &[&str]) -> String {
    let problem = match name {
        Some(name) => format!("{key} is `{name}`, which is not supported (supported: {})", supported.join(", ")),
        None => format!("{key} is missing, so the file does not say how text is tokenized"),
    };
    format!("{problem}; pass --tokenizer with the hub id or the folder of the original model")
}

#[cfg(test)]
mod tests {
    use tokenizers::utils::SysRegex;

    use super::*;

    /// The words that a rule of one pattern cuts `text` into, or that the last pattern of a longer rule does.
    fn words(name: &str, text: &str) -> String {
        let rule = RULES.iter().find(|rule| rule.names.contains(&name)).unwrap();
        let pattern = SysRegex::new(rule.splits.last().unwrap()).unwrap();
        Vec::from_iter(pattern.find_iter(text).map(|(start, end)| &text[start..end])).join("|")
    }

    #[test]
    fn every_pattern_compiles() {
        for pattern in RULES.iter().flat_map(|rule| rule.splits) {
            assert!(SysRegex::new(pattern).is_ok(), "{pattern}");
        }
    }

    #[test]
    fn rules_differ_in_case_digits_marks_and_scripts() {
        let text = "It's camelCase1234 a\u{301}b x中文.com";
        for (name, expected) in [
            ("llama-bpe", "It|'s| camelCase|123|4| a|\u{301}b| x中文|.com"),
            ("qwen2", "It|'s| camelCase|1|2|3|4| a|\u{301}b| x中文|.com"),
            ("qwen35", "It|'s| camelCase|1|2|3|4| a\u{301}b| x中文|.com"),
            ("tekken", "It|'s| camel|Case|1|2|3|4| a\u{301}b| x中文|.com"),
            ("gpt-4o", "It's| camel|Case|123|4| a\u{301}b| x中文|.com"),
            ("kimi-k2", "It's| camel|Case|123|4| a\u{301}b| x|中文|.com"),
        ] {
            assert_eq!(words(name, text), expected, "{name}");
        }
        assert_eq!(words("deepseek-v3", "a.com$b«c"), "a|.com|$b|«|c");
    }
}
