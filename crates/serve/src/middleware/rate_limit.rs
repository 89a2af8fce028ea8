//! Counts a request against its tenant's limit, and tells the client what is left, in its own API's headers.

use std::time::Duration;

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use chrono::{DateTime, SecondsFormat, TimeDelta, Utc};

use super::paths::starts_work;
use crate::http::{is_anthropic, refuse};
use crate::telemetry::Caller;
use crate::tenants::Allowance;

/// Enforces the request rate limit. The pipeline enforces the token limit, and records the retry delay on the `Caller`
/// when it rejects a job.
pub(super) async fn check(request: Request, next: Next) -> Response {
    let caller = Caller::current();
    let tenant = caller.tenant();
    let add_headers = if is_anthropic(request.uri().path()) { add_anthropic_headers } else { add_openai_headers };
    let taken = if starts_work(request.method(), request.uri().path()) { tenant.take_request() } else { Ok(()) };
    let mut response = match taken.map_err(|limited| caller.refuse(limited)) {
        Ok(()) => next.run(request).await,
        Err(error) => refuse(request.uri(), error.kind, error.message),
    };

    let wait = caller.retry_after().filter(|_| response.status() == StatusCode::TOO_MANY_REQUESTS);
    let headers = response.headers_mut();
    if let Some(wait) = wait {
        let millis = wait.as_millis() as u64;
        headers.insert(header::RETRY_AFTER, millis.div_ceil(1000).into());
        // The official OpenAI and Anthropic clients prefer this header to `Retry-After`.
        headers.insert("retry-after-ms", millis.into());
    }
    for (unit, allowance) in [("requests", tenant.request_allowance()), ("tokens", tenant.token_allowance())] {
        if let Some(allowance) = allowance {
            add_headers(headers, unit, allowance);
        }
    }
    response
}

fn add_openai_headers(headers: &mut HeaderMap, unit: &str, Allowance { limit, remaining, reset }: Allowance) {
    insert(headers, format!("x-ratelimit-limit-{unit}"), limit.to_string());
    insert(headers, format!("x-ratelimit-remaining-{unit}"), remaining.to_string());
    insert(headers, format!("x-ratelimit-reset-{unit}"), go_duration(reset));
}

fn add_anthropic_headers(headers: &mut HeaderMap, unit: &str, Allowance { limit, remaining, reset }: Allowance) {
    // Round up, since the header has whole seconds and must not be early.
    let reset = TimeDelta::from_std(reset + Duration::from_millis(999)).unwrap_or(TimeDelta::MAX);
    let full_at = Utc::now().checked_add_signed(reset).unwrap_or(DateTime::<Utc>::MAX_UTC);
    insert(headers, format!("anthropic-ratelimit-{unit}-limit"), limit.to_string());
    insert(headers, format!("anthropic-ratelimit-{unit}-remaining"), remaining.to_string());
    insert(headers, format!("anthropic-ratelimit-{unit}-reset"), full_at.to_rfc3339_opts(SecondsFormat::Secs, true));
}

fn insert(headers: &mut HeaderMap, name: String, value: String) {
    let name = HeaderName::try_from(name).expect("the name is plain ASCII");
    headers.insert(name, HeaderValue::try_from(value).expect("the value is plain ASCII"));
}

/// A time as Go writes one, which is how OpenAI gives it: `20ms`, `1.5s` or `6m0s`.
fn go_duration(time: Duration) -> String {
    let millis = time.as_millis();
    let seconds = (millis % 60_000) as f64 / 1000.0;
    match millis {
        1..1000 => format!("{millis}ms"),
        ..60_000 => format!("{seconds}s"),
        _ => format!("{}m{seconds}s", millis / 60_000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_written_as_openai_writes_them() {
        let written = [0, 20, 1500, 360_000, 61_001].map(|millis| go_duration(Duration::from_millis(millis)));
        assert_eq!(written, ["0s", "20ms", "1.5s", "6m0s", "1m1.001s"]);
    }
}
