//! `/v1/completions`.

use std::collections::BTreeMap;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::{FinishReason, GenerationOptions, MAX_TOP_LOGPROBS, SpeculativeDecoding, StopReason};
use crate::ApiError;
use crate::fields::{Api, refuse_unread};
use crate::json::{Body, FromBody, read_text};
use crate::validate::within;

/// A request to continue raw prompts.
#[derive(Debug, Deserialize, ToSchema)]
pub struct CompletionRequest {
    /// The fields of this route alone.
    #[serde(flatten)]
    pub fields: CompletionFields,
    /// The fields shared with every route.
    #[serde(flatten)]
    pub options: GenerationOptions,
}

/// The request fields that only completions have.
#[derive(Debug, Deserialize, ToSchema)]
pub struct CompletionFields {
    /// Control tokens in a text prompt are read as such.
    pub prompt: Prompts,
    /// Whether the output starts with the prompt. With `logprobs`, the prompt is scored too.
    pub echo: Option<bool>,
    /// Scores each token, and lists this many of the likeliest, up to 20.
    pub logprobs: Option<usize>,
    /// Whether to add the tokenizer's BOS to a text prompt. Default true.
    pub add_special_tokens: Option<bool>,
    /// If false, choices have `token_ids` and no text.
    pub detokenize: Option<bool>,
}

/// One prompt or several, as text or as token ids.
#[derive(Debug, Serialize, ToSchema)]
#[serde(untagged)]
pub enum Prompts {
    /// One text.
    Text(String),
    /// One list of token ids.
    Tokens(Vec<u32>),
    /// Several texts.
    Texts(Vec<String>),
    /// Several lists of token ids.
    TokenLists(Vec<Vec<u32>>),
}

/// Unlike the derived implementation, this accepts `1.0` as a token id and does not buffer a copy of a long list.
impl<'de> Deserialize<'de> for Prompts {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(source)?;
        let json = raw.get();
        let first_item = json.strip_prefix('[').map(str::trim_start);
        let prompts = match first_item.and_then(|item| item.chars().next()) {
            None => read_text("", json).map(Self::Text),
            Some('"') => read_text("", json).map(Self::Texts),
            Some('[') => read_text("", json).map(Self::TokenLists),
            Some(_) => read_text("", json).map(Self::Tokens),
        };
        prompts.map_err(|_| D::Error::custom("expected a string, a list of token ids, or a list of either"))
    }
}

impl Prompts {
    /// How many prompts there are.
    pub fn count(&self) -> usize {
        match self {
            Self::Text(_) | Self::Tokens(_) => 1,
            Self::Texts(texts) => texts.len(),
            Self::TokenLists(lists) => lists.len(),
        }
    }
}

impl FromBody for CompletionRequest {
    /// A body with many values consists mostly of token ids, which are small.
    const BYTES_PER_VALUE: usize = 16;

    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let fields: CompletionFields = body.read()?;
        refuse_unread(body, Api::Completions)?;
        within("logprobs", fields.logprobs, 0..=MAX_TOP_LOGPROBS)?;
        Ok(Self { fields, options: GenerationOptions::from_body(body)? })
    }
}

/// A choice, or in a stream its next piece.
#[derive(Debug, Serialize, ToSchema)]
pub struct CompletionChoice {
    /// The prompt's index times `n`, plus the choice's.
    pub index: usize,
    /// The text.
    pub text: String,
    /// Null unless asked for.
    pub logprobs: Option<CompletionLogprobs>,
    /// Null until the choice ends.
    pub finish_reason: Option<FinishReason>,
    /// Null unless one of the request's stop conditions ended it.
    pub stop_reason: Option<StopReason>,
    /// Only under `per_request_spec_decode_stats`, once a choice that had drafts has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speculative_decoding: Option<SpeculativeDecoding>,
    /// Null unless `detokenize` is false.
    pub token_ids: Option<Vec<u32>>,
}

/// Scores in the legacy shape: four lists with one entry per token.
#[derive(Debug, Default, Serialize, ToSchema)]
pub struct CompletionLogprobs {
    /// Each token's text, or `bytes:` and its escaped bytes if that is not UTF-8.
    pub tokens: Vec<String>,
    /// Null for the first token of an echoed prompt.
    pub token_logprobs: Vec<Option<f32>>,
    /// The likeliest tokens and the chosen one, with their scores.
    pub top_logprobs: Vec<Option<BTreeMap<String, f32>>>,
    /// Where each token starts in the choice's text, in characters.
    pub text_offset: Vec<usize>,
}
