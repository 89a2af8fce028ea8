//! Reranking in the shape that Cohere and Jina share, and vLLM's `/v1/score`.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::{PoolingOptions, PoolingUsage};
use crate::ApiError;
use crate::json::{Body, FromBody, read_text};
use crate::validate::require;

/// What both routes say about the scores that they want.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ScoreOptions {
    /// What the documents are judged for, in place of the model's default prompt.
    pub instruction: Option<String>,
    /// Cuts each document to this many tokens, and then each pair to the model's limit.
    #[schema(minimum = 1)]
    pub max_tokens_per_doc: Option<usize>,
    /// Whether a reranker's logit goes through a sigmoid. Default true.
    pub use_activation: Option<bool>,
    /// TEI's way to turn that off.
    pub raw_scores: Option<bool>,
}

impl ScoreOptions {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        body.refuse(&[("rank_fields", "a document must be text, or an object with `text`")])?;
        let mut options: Self = body.read()?;
        // vLLM's clients send 0 for no limit.
        options.max_tokens_per_doc.take_if(|tokens| *tokens == 0);
        Ok(options)
    }

    /// Whether scores are to be logits.
    pub fn wants_logits(&self) -> bool {
        self.raw_scores == Some(true) || self.use_activation == Some(false)
    }
}

/// A text to rank. A request may give it as a plain string.
#[derive(Debug, Serialize, ToSchema)]
pub struct Document {
    /// The text.
    pub text: String,
}

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Fields {
            text: String,
        }
        let raw = Box::<RawValue>::deserialize(source)?;
        let json = raw.get();
        let text =
            if json.starts_with('{') { read_text("", json).map(|Fields { text }| text) } else { read_text("", json) };
        text.map(|text| Self { text }).map_err(|_| D::Error::custom("expected a string, or an object with `text`"))
    }
}

/// One text or several.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it is only for the OpenAPI document")]
enum GivenTexts {
    One(GivenText),
    Several(Vec<GivenText>),
}

/// A string, or an object with `text`.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it is only for the OpenAPI document")]
enum GivenText {
    Plain(String),
    Object(Document),
}

/// A request to order documents by how well they answer a query.
#[derive(Debug, Deserialize, ToSchema)]
pub struct RerankRequest {
    /// What is searched for.
    pub query: String,
    /// Each is a string, or an object with `text`. Sent as TEI's `texts`, they get TEI's reply: a bare list of `index` and `score`.
    #[schema(value_type = GivenTexts)]
    pub documents: Vec<Document>,
    /// How many of the best to give. Default, and 0: all.
    pub top_n: Option<usize>,
    /// Whether each result has its text. TEI's `return_text` means the same. Default true, but false with `texts`.
    pub return_documents: Option<bool>,
    /// Whether the documents came as `texts`.
    #[serde(skip)]
    pub is_from_tei_client: bool,
    /// The scores that are wanted.
    #[serde(flatten)]
    pub scores: ScoreOptions,
    /// The fields shared with the other routes.
    #[serde(flatten)]
    pub options: PoolingOptions,
}

impl FromBody for RerankRequest {
    const BYTES_PER_VALUE: usize = 64;

    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let (name, documents) = either_field(body, ["documents", "texts"])?;
        Ok(Self {
            query: body.field("query")?.ok_or_else(|| ApiError::missing("query"))?,
            documents,
            top_n: body.field("top_n")?,
            return_documents: body.field("return_documents")?.or(body.field("return_text")?),
            is_from_tei_client: name == "texts",
            scores: ScoreOptions::from_body(body)?,
            options: PoolingOptions::from_body(body)?,
        })
    }
}

/// A request for the score of each pair of texts.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ScoreRequest {
    /// One query for all the documents, or one for each. A string stands for a list of one. `queries` means the same.
    #[schema(value_type = GivenTexts)]
    pub text_1: Vec<Document>,
    /// The documents. A string stands for a list of one. `documents` means the same.
    #[schema(value_type = GivenTexts)]
    pub text_2: Vec<Document>,
    /// What the request called those.
    #[serde(skip)]
    pub documents_field: &'static str,
    /// The scores that are wanted.
    #[serde(flatten)]
    pub scores: ScoreOptions,
    /// The fields shared with the other routes.
    #[serde(flatten)]
    pub options: PoolingOptions,
}

impl FromBody for ScoreRequest {
    const BYTES_PER_VALUE: usize = RerankRequest::BYTES_PER_VALUE;

    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let (queries_field, text_1) = either_field(body, ["text_1", "queries"])?;
        let (documents_field, text_2) = either_field(body, ["text_2", "documents"])?;
        let rule = format!("must have one text, or one for each of the {} in `{documents_field}`", text_2.len());
        require(queries_field, text_1.len() == 1 || text_1.len() == text_2.len(), rule)?;
        Ok(Self {
            text_1,
            text_2,
            documents_field,
            scores: ScoreOptions::from_body(body)?,
            options: PoolingOptions::from_body(body)?,
        })
    }
}

/// Reads one text or several from a field that has two names. Also gives the name that the request used.
fn either_field(body: &Body<'_>, [usual, other]: [&'static str; 2]) -> Result<(&'static str, Vec<Document>), ApiError> {
    require(other, !(body.has(usual) && body.has(other)), format_args!("it means the same as `{usual}`; send one"))?;
    let name = if body.has(other) { other } else { usual };
    let raw: Box<RawValue> = body.field(name)?.ok_or_else(|| ApiError::missing(name))?;
    let texts: Vec<Document> =
        if raw.get().starts_with('[') { read_text(name, raw.get())? } else { vec![read_text(name, raw.get())?] };
    require(name, !texts.is_empty(), "must not be empty")?;
    Ok((name, texts))
}

/// Documents, best first.
#[derive(Debug, Serialize, ToSchema)]
pub struct RerankResponse {
    /// It is new for each reply.
    pub id: String,
    /// The model that scored them.
    pub model: String,
    /// The best `top_n`.
    pub results: Vec<RerankResult>,
    /// The tokens that they all took.
    pub usage: PoolingUsage,
}

/// One ranked document.
#[derive(Debug, Serialize, ToSchema)]
pub struct RerankResult {
    /// Its place in the request.
    pub index: usize,
    /// From 0 to 1 for a reranker. For an embedding model it is a cosine.
    pub relevance_score: f32,
    /// Its text, if that was wanted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub document: Option<Document>,
}

/// A ranked document in TEI's format.
#[derive(Debug, Serialize)]
pub struct TeiRank {
    /// The document's index in the request.
    pub index: usize,
    /// The score, equivalent to `relevance_score`.
    pub score: f32,
    /// The document's text, if requested.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
}

/// The score of each pair, in the order of the request.
#[derive(Debug, Serialize, ToSchema)]
pub struct ScoreList {
    /// It is new for each reply.
    pub id: String,
    /// `list`.
    pub object: &'static str,
    /// Unix time in seconds.
    pub created: i64,
    /// The model that scored them.
    pub model: String,
    /// One for each pair.
    pub data: Vec<Score>,
    /// The tokens that they took.
    pub usage: PoolingUsage,
}

/// The score of one pair.
#[derive(Debug, Serialize, ToSchema)]
pub struct Score {
    /// `score`.
    pub object: &'static str,
    /// The pair's place in the request.
    pub index: usize,
    /// From 0 to 1 for a reranker. For an embedding model it is a cosine.
    pub score: f32,
}
