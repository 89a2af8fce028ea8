//! The merges of byte-pair encoding, in the order in which they apply.

use std::cmp::Reverse;
use std::collections::HashSet;

use hilt_executor::gguf::Metadata;
use tokenizers::models::bpe::{Merges, Vocab};

use super::tokens::{TOKENS_KEY, Token, TokenType};

pub(super) const MERGES_KEY: &str = "tokenizer.ggml.merges";
const SCORES_KEY: &str = "tokenizer.ggml.scores";

/// Trying every cut of a token takes time and memory that grow with the square of its length. This limits the sum of
/// those squares. Real vocabularies stay far below it.
const MAX_SQUARED_BYTES: usize = 1 << 28;

/// The merges that the file lists, if it does.
pub(super) fn listed_merges(metadata: &Metadata, vocabulary: &Vocab) -> Result<Option<Merges>, String> {
    let Some(lines) = metadata.strings(MERGES_KEY)? else { return Ok(None) };
    let mut merges = Merges::with_capacity(lines.len());
    for (index, line) in lines.iter().enumerate() {
        let Some((left, right)) = line.split_once(' ') else {
            return Err(format!("{MERGES_KEY}: item {index} is not two tokens with a space between them"));
        };
        // The library panics on some merges whose result is not a token. llama.cpp loads such files.
        if [left, right, &[left, right].concat()].iter().all(|&token| vocabulary.contains_key(token)) {
            merges.push((left.into(), right.into()));
        }
    }
    if merges.len() < lines.len() {
        tracing::warn!("{} merges name a token that the file lacks, and are left out", lines.len() - merges.len());
    }
    Ok(Some(merges))
}

/// SentencePiece has no list of merges: it joins the two neighbours that make the token with the best score. So every
/// way to cut a token into two others is a merge, and that token's score gives its rank.
pub(super) fn merges_from_scores(metadata: &Metadata, tokens: &[Token<'_>]) -> Result<Merges, String> {
    let normal = Vec::from_iter(tokens.iter().filter(|token| token.token_type == TokenType::Normal));
    if normal.iter().map(|token| token.text.len().pow(2)).sum::<usize>() > MAX_SQUARED_BYTES {
        return Err(format!("{TOKENS_KEY}: the tokens are too long for a SentencePiece vocabulary"));
    }
    let texts: HashSet<&str> = normal.iter().map(|token| token.text).collect();
    let mut merges = Vec::new();
    for (token, score) in normal.iter().zip(scores(metadata, &normal)?) {
        for (cut, _) in token.text.char_indices().skip(1) {
            let (left, right) = token.text.split_at(cut);
            if texts.contains(left) && texts.contains(right) {
                merges.push((score, left, right));
            }
        }
    }
    // Runs of spaces all have one score, and SentencePiece grows such a run from its left. Putting the longest left
    // part first does the same, and is the order of `transformers`.
    let longest_first = |left: &str, right: &str| Reverse((left.chars().count(), right.chars().count()));
    merges.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| longest_first(a.1, a.2).cmp(&longest_first(b.1, b.2))));
    Ok(merges.into_iter().map(|(_, left, right)| (left.into(), right.into())).collect())
}

/// The score of each of `tokens`.
fn scores(metadata: &Metadata, tokens: &[&Token<'_>]) -> Result<Vec<f32>, String> {
    if let Some(all) = metadata.floats(SCORES_KEY)? {
        let scores: Option<Vec<f32>> = tokens.iter().map(|token| all.get(token.id as usize).copied()).collect();
        let scores =
            scores.ok_or_else(|| format!("{SCORES_KEY} has {} items, and not one for each token", all.len()))?;
        if scores.windows(2).any(|pair| pair[0] != pair[1]) {
            return Ok(scores);
        }
    }
    // A file that was converted without `tokenizer.model` gives every token the same score. SentencePiece numbers its
    // tokens from the best score down, except that runs of spaces have the worst.
    let score = |token: &&Token<'_>| {
        let is_spaces = token.text.chars().all(|character| character == '▁');
        if is_spaces { f32::NEG_INFINITY } else { -(token.id as f32) }
    };
    Ok(tokens.iter().map(score).collect())
}
