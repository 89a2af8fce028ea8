//! The tokenizer that Kimi's `tiktoken.model` describes. Each line of the file has a token in Base64, and its rank.
//!
//! The rule that cuts text into words is only in the model's Python code. So the file is read only beside a
//! `tokenizer_config.json` that names that code's class.

use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{AddedToken, Result, Tokenizer};

use super::pre_tokenizer::KIMI_WORDS;
use super::vocabulary::byte_level_alphabet;
use super::{TokenizerConfig, byte_level};

/// The number of ids after the last rank that are reserved for added tokens.
const ADDED_IDS: usize = 256;
/// Trying every cut of a token takes time that grows with the square of its length. Real tokens are far shorter.
const MAX_TOKEN_BYTES: usize = 4096;

/// `config` has yet to be applied to the result.
pub(super) fn build(file: &str, config: &TokenizerConfig) -> Result<Tokenizer> {
    if !config.has_kimi_class() {
        let config_file = TokenizerConfig::FILE;
        let problem =
            format!("{config_file} does not name Kimi's `TikTokenTokenizer`, so the rule for words is unknown");
        return Err(format!("{problem}; pass --tokenizer with a model that has a tokenizer.json").into());
    }
    let tokens = read_tokens(file)?;
    let alphabet = byte_level_alphabet();
    let spell = |bytes: &[u8]| String::from_iter(bytes.iter().map(|&byte| alphabet[usize::from(byte)]));
    let mut vocabulary: Vocab = tokens.iter().map(|token| spell(token)).zip(0..).collect();
    if vocabulary.len() < tokens.len() {
        return Err("a token is listed twice".into());
    }
    if let Some(byte) = (0..=u8::MAX).find(|&byte| !vocabulary.contains_key(&spell(&[byte]))) {
        return Err(format!("the byte {byte} has no token").into());
    }

    // Added tokens are in the vocabulary too, since that is how the library lets them have the config's ids.
    let mut reserved = Vec::new();
    for id in (u32::try_from(tokens.len())?..).take(ADDED_IDS) {
        let text = config.added_token(id).map_or_else(|| format!("<|reserved_token_{id}|>"), str::to_owned);
        if config.added_token(id).is_none() {
            reserved.push(AddedToken::from(&text, true));
        }
        vocabulary.entry(text).or_insert(id);
    }

    let merges: Merges = merges(&tokens).into_iter().map(|(left, right)| (spell(left), spell(right))).collect();
    // `tiktoken` takes a word that is in the vocabulary for one token, whatever merging would make of it.
    let model = BPE::builder().vocab_and_merges(vocabulary, merges).ignore_merges(true).build()?;
    let mut tokenizer = byte_level::tokenizer(model, &[KIMI_WORDS])?;
    tokenizer.add_tokens(reserved)?;
    Ok(tokenizer)
}

/// The tokens' bytes, in the order of their ranks. A token's rank is also its id.
fn read_tokens(file: &str) -> Result<Vec<Vec<u8>>> {
    let mut ranked = Vec::new();
    for (index, line) in file.lines().enumerate().filter(|(_, line)| !line.trim().is_empty()) {
        let token = read_line(line).ok_or_else(|| format!("line {} is not a token in Base64 and a rank", index + 1))?;
        ranked.push(token);
    }
    ranked.sort_unstable();
    if let Some(expected) = (0..ranked.len()).find(|&expected| ranked[expected].0 != expected) {
        return Err(format!("the ranks must count up from 0, and they go wrong at {expected}").into());
    }
    Ok(ranked.into_iter().map(|(_, token)| token).collect())
}

fn read_line(line: &str) -> Option<(usize, Vec<u8>)> {
    let (token, rank) = line.trim().split_once(' ')?;
    let token = BASE64_STANDARD.decode(token).ok().filter(|token| token.len() <= MAX_TOKEN_BYTES)?;
    Some((rank.parse().ok()?, token))
}

/// `tiktoken` has no list of merges: it joins the two neighbours that make the token with the lowest rank. So every way
/// to cut a token into two others is a merge. Those of one token are ordered as `transformers` orders them.
fn merges(tokens: &[Vec<u8>]) -> Vec<(&[u8], &[u8])> {
    let ranks: HashMap<&[u8], usize> = tokens.iter().map(Vec::as_slice).zip(0..).collect();
    let mut merges = Vec::new();
    for token in tokens {
        let first = merges.len();
        let cuts = (1..token.len()).map(|cut| token.split_at(cut));
        merges.extend(cuts.filter(|(left, right)| ranks.contains_key(left) && ranks.contains_key(right)));
        merges[first..].sort_by_key(|(left, _)| ranks[left]);
    }
    merges
}
