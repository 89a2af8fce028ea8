//! Puts a byte-level tokenizer together, for the files that hold only a vocabulary and perhaps its merges.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::{DecoderWrapper, PreTokenizerWrapper, Result, Tokenizer};

/// Each pattern in `splits` cuts the pieces that the one before it left.
pub(super) fn tokenizer(model: BPE, splits: &[&str]) -> Result<Tokenizer> {
    let split = |regex| json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
    let steps = Vec::from_iter(splits.iter().map(split).chain([bytes.clone()]));
    let pre_tokenizer = json!({"type": "Sequence", "pretokenizers": steps});

    let mut tokenizer = Tokenizer::new(model);
    tokenizer.with_pre_tokenizer(Some(component::<PreTokenizerWrapper>(&pre_tokenizer)?));
    tokenizer.with_decoder(Some(component::<DecoderWrapper>(&bytes)?));
    Ok(tokenizer)
}

/// Deserializes a tokenizer component through a string, since the library's deserializers borrow from their input.
pub(super) fn component<T: DeserializeOwned>(spec: &Value) -> Result<T> {
    Ok(serde_json::from_str(&spec.to_string())?)
}
