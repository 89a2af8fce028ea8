//! OpenAI's `/v1/embeddings`, and the `/embed` of Hugging Face's Text Embeddings Inference (TEI).

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{PoolingOptions, PoolingUsage};
use crate::ApiError;
use crate::json::{Body, FromBody};
use crate::openai::completions::Prompts;
use crate::validate::require;

/// vLLM's fields that would change the reply, each with the values that have no effect.
const REFUSED: [(&str, &[&str], &str); 4] = [
    ("messages", &[], "an input must be text or token ids"),
    ("embed_dtype", &["float32"], "vectors are always in float32"),
    ("endianness", &["little", "native"], "base64 is always little-endian"),
    ("embedding_types", &[], "use `encoding_format`"),
];

/// What both routes say about the vectors that they want.
#[derive(Debug, Deserialize, ToSchema)]
pub struct VectorOptions {
    /// Keeps only this many leading numbers, and normalizes again if the vector was normalized. It suits only a model that was trained for it.
    #[schema(minimum = 1)]
    pub dimensions: Option<usize>,
    /// Whether vectors have a length of 1. vLLM's `use_activation` means the same. Default: true on `/embed`, and else as the model has it.
    #[serde(alias = "use_activation")]
    pub normalize: Option<bool>,
    /// One of the model's prompts, such as `query`, which goes before each text. Default: the model's default prompt, if it has one.
    pub prompt_name: Option<String>,
    /// Another way to choose the model's prompt for queries or for documents.
    pub input_type: Option<InputType>,
    /// Whether a text gets the tokenizer's special tokens. Default true. Token ids never do.
    pub add_special_tokens: Option<bool>,
}

/// What a text is to a search.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum InputType {
    /// What is searched for.
    #[serde(alias = "search_query")]
    Query,
    /// What is searched.
    #[serde(alias = "passage", alias = "search_document")]
    Document,
}

impl VectorOptions {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        for (name, neutral, reason) in REFUSED {
            require(name, !body.asks_for_more_than(name, neutral), reason)?;
        }
        let options: Self = body.read()?;
        require("dimensions", options.dimensions != Some(0), "must be above 0")?;
        let is_ambiguous = options.prompt_name.is_some() && options.input_type.is_some();
        require("input_type", !is_ambiguous, "`prompt_name` chooses the prompt too; send one")?;
        Ok(options)
    }
}

/// How a vector is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum EncodingFormat {
    /// As a list of numbers.
    #[default]
    Float,
    /// As the base64 of little-endian float32.
    Base64,
}

/// A request for embeddings.
#[derive(Debug, Deserialize, ToSchema)]
pub struct EmbeddingRequest {
    /// One input or several, as text or as token ids.
    pub input: Prompts,
    /// Default `float`.
    pub encoding_format: Option<EncodingFormat>,
    /// The vectors that are wanted.
    #[serde(flatten)]
    pub vectors: VectorOptions,
    /// The fields shared with the other routes.
    #[serde(flatten)]
    pub options: PoolingOptions,
}

impl FromBody for EmbeddingRequest {
    // Token ids make up most of any body with many values.
    const BYTES_PER_VALUE: usize = 32;

    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        Ok(Self {
            vectors: VectorOptions::from_body(body)?,
            input: body.field("input")?.ok_or_else(|| ApiError::missing("input"))?,
            encoding_format: body.field("encoding_format")?,
            options: PoolingOptions::from_body(body)?,
        })
    }
}

/// An embedding request in the format of Text Embeddings Inference (TEI).
#[derive(Debug, Deserialize, ToSchema)]
pub struct EmbedRequest {
    /// One input or several, as text or as token ids.
    pub inputs: Prompts,
    /// The vectors that are wanted.
    #[serde(flatten)]
    pub vectors: VectorOptions,
    /// The fields shared with the other routes.
    #[serde(flatten)]
    pub options: PoolingOptions,
}

impl FromBody for EmbedRequest {
    const BYTES_PER_VALUE: usize = EmbeddingRequest::BYTES_PER_VALUE;

    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        Ok(Self {
            vectors: VectorOptions::from_body(body)?,
            inputs: body.field("inputs")?.ok_or_else(|| ApiError::missing("inputs"))?,
            options: PoolingOptions::from_body(body)?,
        })
    }
}

/// The embeddings of a request's inputs.
#[derive(Debug, Serialize, ToSchema)]
pub struct EmbeddingList {
    /// `list`.
    pub object: &'static str,
    /// The model that made them.
    pub model: String,
    /// One for each input, in order.
    pub data: Vec<Embedding>,
    /// The tokens that they took.
    pub usage: PoolingUsage,
}

/// The embedding of one input.
#[derive(Debug, Serialize, ToSchema)]
pub struct Embedding {
    /// `embedding`.
    pub object: &'static str,
    /// The input's place in the request.
    pub index: usize,
    /// Its vector.
    pub embedding: EncodedVector,
}

/// A vector, in the format that was asked for.
#[derive(Debug, Serialize, ToSchema)]
#[serde(untagged)]
pub enum EncodedVector {
    /// Its numbers.
    Float(Vec<f32>),
    /// The base64 of those.
    Base64(String),
}
