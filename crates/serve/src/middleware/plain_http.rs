//! Refuses plain HTTP on a port that is for HTTPS.

use axum::extract::Request;
use axum::http::header;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hilt_protocol::ErrorKind;

use crate::http::refuse;
use crate::listener::Connection;
use crate::transfer;

/// Rejects plain HTTP, except for KV transfers: workers reach each other at addresses that no certificate covers, and
/// they sign what they send.
pub(super) async fn check(request: Request, next: Next) -> Response {
    let lacks_tls = Connection::of(&request).is_some_and(|connection| connection.lacks_tls);
    if !lacks_tls || request.uri().path().starts_with(transfer::PATH) {
        return next.run(request).await;
    }
    let refusal = refuse(request.uri(), ErrorKind::Invalid, "this port speaks HTTPS; use https:// in the URL".into());
    ([(header::CONNECTION, "close")], refusal).into_response()
}
