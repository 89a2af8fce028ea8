//! `POST /rerank`, `/v1/rerank` and `/v2/rerank`, and `POST /score` and `/v1/score`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use hilt_protocol::ApiError;
use hilt_protocol::openai::ErrorBody;
use hilt_protocol::pooling::rerank::{
    Document, RerankRequest, RerankResponse, RerankResult, Score, ScoreList, ScoreOptions, ScoreRequest, TeiRank,
};
use hilt_protocol::pooling::{PoolingOptions, PoolingUsage};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::http::openai::OpenAiError;
use crate::http::{JsonRequest, TeiError, json_reply};
use crate::models::Purpose;
use crate::pipeline::{PoolingJob, Scores};
use crate::state::AppState;
use crate::store;

/// About what a result takes without its text.
const RESULT_BYTES: usize = 48;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new()
        .routes(routes!(rerank))
        .routes(routes!(score))
        // Aliases for the paths that other servers use.
        .route("/rerank", post(rerank))
        .route("/v2/rerank", post(rerank))
        .route("/score", post(score))
}

/// Order documents by how well they answer a query, as Cohere and Jina do.
///
/// `/rerank` and `/v2/rerank` are the same route.
#[utoipa::path(post, path = "/v1/rerank", tag = "Retrieval",
    request_body(content = RerankRequest, example = json!({"query": "pets", "documents": ["A dog.", "A car."]})), responses(
    (status = 200, description = "The documents, best first", body = RerankResponse),
    (status = "4XX", description = "The request is at fault, or no reranker or embedding model is served", body = ErrorBody),
    (status = "5XX", description = "The engine failed, or the model could not be loaded", body = ErrorBody),
))]
async fn rerank(State(state): State<Arc<AppState>>, JsonRequest(request): JsonRequest<RerankRequest>) -> Response {
    match request {
        Ok(request) if request.is_from_tei_client => {
            rank(&state, request).await.map_err(TeiError::from).into_response()
        }
        Ok(request) => rank(&state, request).await.map_err(OpenAiError::from).into_response(),
        Err(error) => OpenAiError::from(error).into_response(),
    }
}

async fn rank(state: &AppState, request: RerankRequest) -> Result<Response, ApiError> {
    let RerankRequest { query, documents, top_n, return_documents, is_from_tei_client, scores, options } = request;
    let documents = texts(documents);
    let returned = return_documents.unwrap_or(!is_from_tei_client).then(|| documents.clone());
    let param = if is_from_tei_client { "texts" } else { "documents" };
    let (state, Scores { scores, prompt_tokens }) =
        run(state, (vec![query], documents), param, scores, &options).await?;

    let bytes = scores.len() * RESULT_BYTES + returned.iter().flatten().map(String::len).sum::<usize>();
    let mut returned = returned.into_iter().flatten();
    let mut ranks: Vec<_> =
        scores.into_iter().enumerate().map(|(index, score)| TeiRank { index, score, text: returned.next() }).collect();
    // The sort is stable, so equal scores stay in the order of the request.
    ranks.sort_by(|a, b| b.score.total_cmp(&a.score));
    ranks.truncate(top_n.filter(|&count| count > 0).unwrap_or(usize::MAX));
    if is_from_tei_client {
        return json_reply(&state.pipeline, bytes, move || ranks).await;
    }
    let to_result = |TeiRank { index, score, text }| RerankResult {
        index,
        relevance_score: score,
        document: text.map(|text| Document { text }),
    };
    let response = RerankResponse {
        id: store::new_id("rerank"),
        model: state.model_name.clone(),
        results: ranks.into_iter().map(to_result).collect(),
        usage: PoolingUsage::new(prompt_tokens),
    };
    json_reply(&state.pipeline, bytes, move || response).await
}

/// Score pairs of texts, as vLLM does.
///
/// `/score` is the same route.
#[utoipa::path(post, path = "/v1/score", tag = "Retrieval",
    request_body(content = ScoreRequest, example = json!({"text_1": ["pets"], "text_2": ["A dog.", "A car."]})), responses(
    (status = 200, description = "The score of each pair", body = ScoreList),
    (status = "4XX", description = "The request is at fault, or no reranker or embedding model is served", body = ErrorBody),
    (status = "5XX", description = "The engine failed, or the model could not be loaded", body = ErrorBody),
))]
async fn score(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<ScoreRequest>,
) -> Result<Response, OpenAiError> {
    let ScoreRequest { text_1, text_2, documents_field, scores, options } = request?;
    let (state, Scores { scores, prompt_tokens }) =
        run(&state, (texts(text_1), texts(text_2)), documents_field, scores, &options).await?;
    let list = ScoreList {
        id: store::new_id("score"),
        object: "list",
        created: store::now() / 1000,
        model: state.model_name.clone(),
        data: scores.into_iter().enumerate().map(|(index, score)| Score { object: "score", index, score }).collect(),
        usage: PoolingUsage::new(prompt_tokens),
    };
    Ok(json_reply(&state.pipeline, list.data.len() * RESULT_BYTES, move || list).await?)
}

fn texts(documents: Vec<Document>) -> Vec<String> {
    documents.into_iter().map(|document| document.text).collect()
}

/// Also gives the state of the model that the request picked.
async fn run(
    state: &AppState,
    (queries, documents): (Vec<String>, Vec<String>),
    param: &'static str,
    wanted: ScoreOptions,
    options: &PoolingOptions,
) -> Result<(Arc<AppState>, Scores), ApiError> {
    let state = state.for_purpose(options.model.as_deref(), Purpose::Scoring).await?;
    let wants_logits = wanted.wants_logits();
    let job = PoolingJob {
        instruction: wanted.instruction,
        max_document_tokens: wanted.max_tokens_per_doc,
        ..PoolingJob::new(param, options)
    };
    let scores = state.pipeline.score(queries, documents, wants_logits, job).await?;
    Ok((state, scores))
}
