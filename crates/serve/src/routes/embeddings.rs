//! `POST /v1/embeddings`, and TEI's `POST /embed`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hilt_executor::model::normalize;
use hilt_protocol::ApiError;
use hilt_protocol::openai::ErrorBody;
use hilt_protocol::openai::completions::Prompts;
use hilt_protocol::pooling::embeddings::{
    EmbedRequest, Embedding, EmbeddingList, EmbeddingRequest, EncodedVector, EncodingFormat, InputType, VectorOptions,
};
use hilt_protocol::pooling::{PoolingUsage, TeiErrorBody};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::http::openai::OpenAiError;
use crate::http::{JsonRequest, TeiError, json_reply};
use crate::models::Purpose;
use crate::pipeline::{Pipeline, PoolingJob, Source, Vectors};
use crate::state::AppState;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new().routes(routes!(create_embeddings)).routes(routes!(embed))
}

/// Give a vector for each input.
#[utoipa::path(post, path = "/v1/embeddings", tag = "OpenAI",
    request_body(content = EmbeddingRequest, example = json!({"input": "Hello!"})), responses(
    (status = 200, description = "The vectors", body = EmbeddingList),
    (status = "4XX", description = "The request is at fault, or no embedding model is served", body = ErrorBody),
    (status = "5XX", description = "The engine failed, or the model could not be loaded", body = ErrorBody),
))]
async fn create_embeddings(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<EmbeddingRequest>,
) -> Result<Response, OpenAiError> {
    let EmbeddingRequest { input, encoding_format, vectors: wanted, options } = request?;
    let state = state.for_purpose(options.model.as_deref(), Purpose::Embedding).await?;
    let (Vectors { vectors, prompt_tokens }, shape) =
        run(&state.pipeline, input, &wanted, PoolingJob::new("input", &options)).await?;

    let model = state.model_name.clone();
    let bytes = shape.bytes(&vectors);
    let to_embedding = move |(index, vector)| {
        let vector = shape.apply(vector);
        let embedding = match encoding_format.unwrap_or_default() {
            EncodingFormat::Float => EncodedVector::Float(vector),
            EncodingFormat::Base64 => EncodedVector::Base64(
                BASE64_STANDARD.encode(Vec::from_iter(vector.into_iter().flat_map(f32::to_le_bytes))),
            ),
        };
        Embedding { object: "embedding", index, embedding }
    };
    let list = move || {
        let data = vectors.into_iter().enumerate().map(to_embedding).collect();
        EmbeddingList { object: "list", model, data, usage: PoolingUsage::new(prompt_tokens) }
    };
    Ok(json_reply(&state.pipeline, bytes, list).await?)
}

/// Give a vector for each input, as Text Embeddings Inference does.
#[utoipa::path(post, path = "/embed", tag = "Retrieval",
    request_body(content = EmbedRequest, example = json!({"inputs": "Hello!"})), responses(
    (status = 200, description = "The vectors", body = Vec<Vec<f32>>),
    (status = "4XX", description = "The request is at fault, or no embedding model is served", body = TeiErrorBody),
    (status = "5XX", description = "The engine failed, or the model could not be loaded", body = TeiErrorBody),
))]
async fn embed(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<EmbedRequest>,
) -> Result<Response, TeiError> {
    let EmbedRequest { inputs, vectors: mut wanted, options } = request?;
    wanted.normalize.get_or_insert(true);
    let state = state.for_purpose(options.model.as_deref(), Purpose::Embedding).await?;
    let (Vectors { vectors, .. }, shape) =
        run(&state.pipeline, inputs, &wanted, PoolingJob::new("inputs", &options)).await?;
    let bytes = shape.bytes(&vectors);
    Ok(json_reply(&state.pipeline, bytes, move || {
        Vec::from_iter(vectors.into_iter().map(|vector| shape.apply(vector)))
    })
    .await?)
}

/// The post-processing to apply to each of the model's vectors.
#[derive(Clone, Copy)]
struct Shape {
    dimensions: usize,
    needs_normalizing: bool,
}

impl Shape {
    fn apply(self, mut vector: Vec<f32>) -> Vec<f32> {
        vector.truncate(self.dimensions);
        if self.needs_normalizing {
            normalize(&mut vector);
        }
        vector
    }

    fn bytes(self, vectors: &[Vec<f32>]) -> usize {
        vectors.len() * self.dimensions * size_of::<f32>()
    }
}

async fn run(
    pipeline: &Pipeline,
    inputs: Prompts,
    wanted: &VectorOptions,
    mut job: PoolingJob,
) -> Result<(Vectors, Shape), ApiError> {
    // An empty list reads as one input that has no tokens.
    let is_empty = matches!(&inputs, Prompts::Tokens(tokens) if tokens.is_empty());
    pipeline.check_inputs(job.param, if is_empty { 0 } else { inputs.count() })?;
    let info = pipeline.pooling_info()?;
    let dimensions = wanted.dimensions.unwrap_or(info.dimensions);
    if dimensions > info.dimensions {
        return Err(ApiError::invalid(
            "dimensions",
            format!("must be at most the model's {}, not {dimensions}", info.dimensions),
        ));
    }
    let is_normalized = wanted.normalize.unwrap_or(info.is_normalized);
    let stays_normalized = info.is_normalized && dimensions == info.dimensions;
    job.skips_normalization = !is_normalized;

    let prompt = pipeline.pooling_prompt(match wanted.input_type {
        Some(InputType::Query) => Some("query"),
        Some(InputType::Document) => Some("document"),
        None => wanted.prompt_name.as_deref(),
    })?;
    let add_special_tokens = wanted.add_special_tokens.unwrap_or(true);
    let text = |text| Source::Text { prompt: Arc::clone(&prompt), text, add_special_tokens };
    let sources = match inputs {
        Prompts::Text(input) => vec![text(input)],
        Prompts::Texts(inputs) => inputs.into_iter().map(text).collect(),
        _ if wanted.prompt_name.is_some() => {
            return Err(ApiError::invalid("prompt_name", "token ids are used as they are, with no prompt"));
        }
        Prompts::Tokens(input) => vec![Source::Tokens(input)],
        Prompts::TokenLists(inputs) => inputs.into_iter().map(Source::Tokens).collect(),
    };
    Ok((
        pipeline.embed(sources, job).await?,
        Shape { dimensions, needs_normalizing: is_normalized && !stays_normalized },
    ))
}
