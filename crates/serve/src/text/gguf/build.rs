//! Putting a `tokenizers` tokenizer together from a GGUF file's keys.

use hilt_executor::gguf::Metadata;
use serde_json::json;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::{NFC, Prepend};
use tokenizers::processors::template::TemplateProcessing;
use tokenizers::{AddedToken, DecoderWrapper, PreTokenizerWrapper, Result, Tokenizer};

use super::merges::{MERGES_KEY, listed_merges, merges_from_scores};
use super::rules::{Kind, Rule, Spaces};
use super::tokens::{Role, TOKENS_KEY, Token, TokenType, read_tokens};
use crate::text::byte_level::{self, component};

/// `forced_special` has the texts of added tokens that are to be special, whatever the file says.
pub(in crate::text) fn build(metadata: &Metadata, forced_special: &[&str]) -> Result<Tokenizer> {
    let kind = Kind::read(metadata)?;
    let tokens = read_tokens(metadata)?;
    let vocabulary = vocabulary(&tokens);
    if vocabulary.is_empty() {
        return Err(format!("{TOKENS_KEY} is missing or empty; pass --tokenizer").into());
    }
    let added_tokens = added_tokens(kind, &tokens, &vocabulary, forced_special);
    let (mut tokenizer, adds_bos_by_default) = match kind {
        Kind::ByteLevel(rule) => (byte_level(metadata, rule, vocabulary)?, rule.add_bos),
        Kind::SentencePiece(spaces) => (sentencepiece(metadata, spaces, &tokens, vocabulary)?, true),
    };
    tokenizer.add_tokens(added_tokens)?;
    tokenizer.with_post_processor(Some(post_processor(metadata, &tokens, adds_bos_by_default)?));
    Ok(tokenizer)
}

/// Builds the vocabulary. It includes the added tokens, since that is how the library lets them keep the file's ids.
///
/// Padding tokens are omitted, so no text encodes to them and they decode to nothing.
fn vocabulary(tokens: &[Token<'_>]) -> Vocab {
    let mut vocabulary = Vocab::with_capacity(tokens.len());
    for token in tokens.iter().filter(|token| token.token_type != TokenType::Padding) {
        vocabulary.entry(token.text.into()).or_insert(token.id);
    }
    vocabulary
}

fn added_tokens(kind: Kind, tokens: &[Token<'_>], vocabulary: &Vocab, forced_special: &[&str]) -> Vec<AddedToken> {
    let is_added = |token: &&Token<'_>| matches!(token.token_type, TokenType::Control | TokenType::UserDefined);
    // A text that is listed twice belongs to its first id.
    let owns_text = |token: &&Token<'_>| vocabulary.get(token.text) == Some(&token.id);
    let added = |token: &Token<'_>| {
        let is_special = token.token_type == TokenType::Control || forced_special.contains(&token.text);
        let takes_whitespace = matches!(kind, Kind::SentencePiece(Spaces::Phi3))
            && !["<unk>", "<s>", "<|endoftext|>"].contains(&token.text);
        AddedToken::from(token.text, is_special).normalized(false).rstrip(takes_whitespace)
    };
    tokens.iter().filter(is_added).filter(owns_text).map(added).collect()
}

fn byte_level(metadata: &Metadata, rule: &Rule, vocabulary: Vocab) -> Result<Tokenizer> {
    let merges = listed_merges(metadata, &vocabulary)?;
    let merges = merges.ok_or_else(|| format!("{MERGES_KEY} is missing; pass --tokenizer"))?;
    let model = BPE::builder().vocab_and_merges(vocabulary, merges).ignore_merges(rule.ignore_merges).build()?;
    let mut tokenizer = byte_level::tokenizer(model, rule.splits)?;
    if metadata.boolean("tokenizer.ggml.normalizer.nfc")?.unwrap_or(rule.nfc) {
        tokenizer.with_normalizer(Some(NFC))?;
    }
    Ok(tokenizer)
}

fn sentencepiece(metadata: &Metadata, spaces: Spaces, tokens: &[Token<'_>], vocabulary: Vocab) -> Result<Tokenizer> {
    let merges = match listed_merges(metadata, &vocabulary)? {
        Some(merges) if !merges.is_empty() => merges,
        _ => merges_from_scores(metadata, tokens)?,
    };
    let mut model = BPE::builder().vocab_and_merges(vocabulary, merges).byte_fallback(true).fuse_unk(true);
    if let Some(unknown) = Role::UNKNOWN.token(metadata, tokens) {
        model = model.unk_token(unknown.text.into());
    }

    let scheme = if spaces == Spaces::Never { "never" } else { prepend_scheme(metadata)? };
    let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    let decoder = json!({"type": "Sequence", "decoders": [{"type": "ByteFallback"}, metaspace]});
    let mut tokenizer = Tokenizer::new(model.build()?);
    if spaces == Spaces::Phi3 && scheme != "never" {
        tokenizer.with_normalizer(Some(Prepend::new("▁".into())))?;
    }
    tokenizer.with_pre_tokenizer(Some(component::<PreTokenizerWrapper>(&metaspace)?));
    tokenizer.with_decoder(Some(component::<DecoderWrapper>(&decoder)?));
    Ok(tokenizer)
}

/// Where SentencePiece's leading space is added. The Hugging Face tokenizers of Llama 2 and Mistral add it only at the
/// start of a prompt, not after each control token as llama.cpp does.
fn prepend_scheme(metadata: &Metadata) -> Result<&str> {
    const KEY: &str = "tokenizer.ggml.metaspace.prepend_scheme";
    if metadata.boolean("tokenizer.ggml.add_space_prefix")? == Some(false) {
        return Ok("never");
    }
    match metadata.string(KEY)?.unwrap_or("first") {
        scheme @ ("first" | "always" | "never") => Ok(scheme),
        other => Err(format!("{KEY} is `{other}`; supported: first, always, never").into()),
    }
}

/// Puts BOS and EOS around a raw prompt, if the file asks for them.
fn post_processor(metadata: &Metadata, tokens: &[Token<'_>], adds_bos_by_default: bool) -> Result<TemplateProcessing> {
    let adds_bos = metadata.boolean("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_bos_by_default);
    let adds_eos = metadata.boolean("tokenizer.ggml.add_eos_token")?.unwrap_or(false);
    let bos = Role::BOS.token(metadata, tokens).filter(|_| adds_bos).map(|token| ("bos", token.id));
    let eos = Role::EOS.token(metadata, tokens).filter(|_| adds_eos).map(|token| ("eos", token.id));

    let pieces = [bos.map(|(name, _)| name), Some("$A"), eos.map(|(name, _)| name)];
    let template = Vec::from_iter(pieces.into_iter().flatten());
    let special_tokens = Vec::from_iter(bos.into_iter().chain(eos));
    Ok(TemplateProcessing::builder().try_single(template)?.special_tokens(special_tokens).build()?)
}
