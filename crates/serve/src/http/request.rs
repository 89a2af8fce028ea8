//! Reading a request's JSON body, its path and its query.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::Uri;
use axum::http::request::Parts;
use hilt_protocol::json::{Body, FromBody, Shape};
use hilt_protocol::{ApiError, ErrorKind};
use serde::de::DeserializeOwned;

use crate::config::LimitSettings;
use crate::state::AppState;
use crate::telemetry::Caller;
use crate::tenants::Tenant;

/// Bodies larger than this are parsed on the text workers, since that takes a while.
const INLINE_BYTES: usize = 32 << 10;
/// Parsed bodies up to this size are not counted against the memory limit. A coding agent's request is smaller.
const ORDINARY_PARSED_BYTES: usize = 2 << 20;

/// A request read from a JSON body, whatever the `Content-Type` says.
///
/// It holds a `Result`, so that the route can give a failure its own API's shape.
pub struct JsonRequest<T>(pub Result<T, ApiError>);

impl<T: FromBody + Send + 'static> FromRequest<Arc<AppState>> for JsonRequest<T> {
    type Rejection = std::convert::Infallible;

    async fn from_request(request: Request, state: &Arc<AppState>) -> Result<Self, Self::Rejection> {
        Ok(Self(match Bytes::from_request(request, state).await {
            Ok(bytes) => parse_body(bytes, state).await,
            Err(rejection) => Err(ApiError::new(ErrorKind::Invalid, rejection.body_text())),
        }))
    }
}

pub(crate) async fn parse_body<T: FromBody + Send + 'static>(bytes: Bytes, state: &AppState) -> Result<T, ApiError> {
    if bytes.len() <= INLINE_BYTES { parse(&bytes, &state.settings.limits) } else { parse_large(bytes, state).await }
}

/// Parses a large body. The estimated size of its parsed values counts against the memory limit, in addition to its raw
/// bytes.
async fn parse_large<T: FromBody + Send + 'static>(bytes: Bytes, state: &AppState) -> Result<T, ApiError> {
    let limits = state.settings.limits;
    let memory = state.pipeline.memory();
    let caller = Caller::current();
    let size = bytes.len();
    let work = move || {
        let values = check_shape(&bytes, &limits)?;
        // The cap lets any body that is within the other limits be served when the server is idle.
        let room_left = limits.max_buffered_bytes.saturating_sub(2 * bytes.len());
        let parsed_bytes = (values * T::BYTES_PER_VALUE).min(room_left / 2);
        if parsed_bytes > ORDINARY_PARSED_BYTES {
            memory.reserve_spare(&caller, parsed_bytes)?;
        }
        T::from_body(&Body::new(&bytes)?)
    };
    state.pipeline.offload_sized(size, work).await?
}

pub(crate) fn parse<T: FromBody>(bytes: &[u8], limits: &LimitSettings) -> Result<T, ApiError> {
    check_shape(bytes, limits)?;
    T::from_body(&Body::new(bytes)?)
}

/// Checks the JSON's depth and number of values, and returns the latter. This runs before parsing, since a parsed value
/// takes many times the memory of its text.
fn check_shape(bytes: &[u8], limits: &LimitSettings) -> Result<usize, ApiError> {
    let Shape { depth, values } = Shape::of(bytes);
    let refuse = |cause| ApiError::new(ErrorKind::Invalid, cause);
    // A batch's body may exceed `max_body_bytes`, and its limit on values grows in proportion.
    let max_values = limits.max_json_values * bytes.len().div_ceil(limits.max_body_bytes);
    if depth > limits.max_json_depth {
        return Err(
            refuse(format!("the body is nested more than {} deep", limits.max_json_depth)).past("max_json_depth")
        );
    }
    if values > max_values {
        return Err(refuse(format!("the body has more than {max_values} values")).past("max_json_values"));
    }
    Ok(values)
}

/// The tenant of the request that this task is answering.
pub(crate) fn current_tenant() -> Arc<Tenant> {
    Caller::current().tenant()
}

/// Whether the request that this task is answering gets a stream, given its `stream` field.
pub(crate) fn is_streamed(stream: Option<bool>) -> bool {
    stream == Some(true) && !Caller::current().is_batch_item()
}

/// The one parameter of a path. If it is not valid UTF-8, the id is empty, and so matches nothing.
pub(crate) struct PathId(pub(crate) String);

impl<S: Send + Sync> FromRequestParts<S> for PathId {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Self::Rejection> {
        Ok(Self(Path::from_request_parts(parts, state).await.map_or_else(|_| String::new(), |Path(id)| id)))
    }
}

/// Reads a query string. Unknown keys are ignored.
pub(crate) fn query<T: DeserializeOwned>(uri: &Uri) -> Result<T, ApiError> {
    let query = Query::try_from_uri(uri).map_err(|cause| ApiError::new(ErrorKind::Invalid, cause.body_text()))?;
    Ok(query.0)
}

/// Whether a list's `order` is oldest first. The default is newest first.
pub(crate) fn is_ascending(order: Option<&str>) -> Result<bool, ApiError> {
    match order {
        None | Some("desc") => Ok(false),
        Some("asc") => Ok(true),
        Some(_) => Err(ApiError::invalid("order", "must be `asc` or `desc`")),
    }
}

/// The size of a page of a list.
pub(crate) fn page_size(limit: Option<usize>) -> Result<usize, ApiError> {
    let limit = limit.unwrap_or(20);
    if !(1..=100).contains(&limit) {
        return Err(ApiError::invalid("limit", "must be from 1 to 100"));
    }
    Ok(limit)
}
