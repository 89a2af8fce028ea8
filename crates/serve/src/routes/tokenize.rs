//! `POST /tokenize`, `POST /detokenize` and `GET /tokenizer_info`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use hilt_protocol::ApiError;
use hilt_protocol::json::WithModel;
use hilt_protocol::openai::ErrorBody;
use hilt_protocol::tokenize::{
    DetokenizeRequest, DetokenizeResponse, TokenizeRequest, TokenizeResponse, TokenizerInfo,
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::http::openai::OpenAiError;
use crate::http::{self, JsonRequest};
use crate::models::Purpose;
use crate::pipeline::Prompt;
use crate::state::AppState;

pub(super) fn route() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new().routes(routes!(tokenize)).routes(routes!(detokenize)).routes(routes!(tokenizer_info))
}

/// Give the token ids of a prompt or a chat.
#[utoipa::path(post, path = "/tokenize", tag = "Tokens",
    request_body(content = TokenizeRequest, example = json!({"prompt": "Hello!"})), responses(
    (status = 200, description = "The ids", body = TokenizeResponse),
    (status = "4XX", description = "The request is at fault", body = ErrorBody),
))]
async fn tokenize(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<WithModel<TokenizeRequest>>,
) -> Result<Json<TokenizeResponse>, OpenAiError> {
    let WithModel { model, request } = request?;
    let state = state.for_purpose(model.as_deref(), Purpose::Tokens).await?;
    let prompt = match request {
        TokenizeRequest::Text(raw) => {
            Prompt::Text { text: raw.prompt, add_special_tokens: raw.add_special_tokens.unwrap_or(true) }
        }
        TokenizeRequest::Chat(chat) => Prompt::Chat {
            add_special_tokens: chat.add_special_tokens.unwrap_or(false),
            conversation: (*chat).try_into()?,
        },
    };
    let tokens = state.pipeline.tokenize(prompt).await?;
    Ok(Json(TokenizeResponse { count: tokens.len(), max_model_len: state.pipeline.limits().max_seq_len, tokens }))
}

/// Give the text of token ids.
#[utoipa::path(post, path = "/detokenize", tag = "Tokens",
    request_body(content = DetokenizeRequest, example = json!({"tokens": [100, 101]})), responses(
    (status = 200, description = "The text", body = DetokenizeResponse),
    (status = "4XX", description = "The request is at fault", body = ErrorBody),
))]
async fn detokenize(
    State(state): State<Arc<AppState>>,
    JsonRequest(request): JsonRequest<WithModel<DetokenizeRequest>>,
) -> Result<Json<DetokenizeResponse>, OpenAiError> {
    let WithModel { model, request: DetokenizeRequest { tokens } } = request?;
    let state = state.for_purpose(model.as_deref(), Purpose::Tokens).await?;
    // Check the decoded size first, since a three-digit token id can decode to a hundred bytes.
    let bytes: usize = tokens.iter().map(|&token| state.pipeline.vocabulary().bytes(token).len()).sum();
    let max_bytes = state.settings.limits.max_prompt_bytes;
    if bytes > max_bytes {
        let cause = format!("their text is above {} MiB", max_bytes >> 20);
        return Err(ApiError::invalid("tokens", cause).past("max_prompt_mib").into());
    }
    Ok(Json(DetokenizeResponse { prompt: state.pipeline.detokenize(tokens).await? }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct InfoQuery {
    /// A served name. Default the first model.
    model: Option<String>,
}

/// Give the special tokens and the chat template, as vLLM does.
#[utoipa::path(get, path = "/tokenizer_info", tag = "Tokens", params(InfoQuery), responses(
    (status = 200, description = "The tokenizer's settings", body = TokenizerInfo),
    (status = "4XX", description = "The request is at fault", body = ErrorBody),
))]
async fn tokenizer_info(State(state): State<Arc<AppState>>, uri: Uri) -> Result<Json<TokenizerInfo>, OpenAiError> {
    let InfoQuery { model } = http::query(&uri)?;
    Ok(Json(state.for_purpose(model.as_deref(), Purpose::Tokens).await?.pipeline.tokenizer_info()))
}
