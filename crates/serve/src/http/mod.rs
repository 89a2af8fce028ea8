//! What routes share: reading bodies, and each API's way with errors and streams.

pub mod openai;

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::{Method, StatusCode, Uri};
use axum::response::sse::Event;
use hilt_protocol::json::{Body, FromBody};
use hilt_protocol::{ApiError, ErrorKind};
use serde::Serialize;

use self::openai::OpenAiError;
use crate::AppState;

/// Room for a million tokens of text.
pub(crate) const MAX_BODY_BYTES: usize = 16 << 20;
/// A larger body takes long enough to parse that it is done on the text workers.
const INLINE_BYTES: usize = 32 << 10;

/// A request read from a JSON body, whatever the `Content-Type` says.
///
/// It holds a `Result`, so that the route can give a failure its own API's shape.
pub struct JsonRequest<T>(pub Result<T, ApiError>);

impl<T: FromBody + Send + 'static> FromRequest<Arc<AppState>> for JsonRequest<T> {
    type Rejection = std::convert::Infallible;

    async fn from_request(request: Request, state: &Arc<AppState>) -> Result<Self, Self::Rejection> {
        let parse = |bytes: Bytes| T::from_body(&Body::new(&bytes)?);
        Ok(Self(match Bytes::from_request(request, state).await {
            Ok(bytes) if bytes.len() <= INLINE_BYTES => parse(bytes),
            Ok(bytes) => state.pipeline.offload(move || parse(bytes)).await.flatten(),
            Err(rejection) if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE => Err(ApiError::new(
                ErrorKind::TooLarge,
                format!("the body is above the limit of {} MiB", MAX_BODY_BYTES >> 20),
            )),
            Err(rejection) => Err(ApiError::new(ErrorKind::Invalid, rejection.body_text())),
        }))
    }
}

/// A server-sent event of JSON.
pub fn event(data: &impl Serialize) -> Event {
    Event::default().data(serde_json::to_string(data).expect("wire types are plain data"))
}

pub(crate) async fn no_such_route(uri: Uri) -> OpenAiError {
    ApiError::new(ErrorKind::NotFound, format!("there is no route {}; /openapi.json lists the routes", uri.path()))
        .into()
}

pub(crate) async fn no_such_method(method: Method, uri: Uri) -> OpenAiError {
    ApiError::new(ErrorKind::MethodNotAllowed, format!("{} does not take {method}", uri.path())).into()
}
