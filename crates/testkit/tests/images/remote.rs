//! Images that are fetched, from a web server of the test's own on a loopback port.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Redirect, Response};
use futures_util::{StreamExt, stream};
use hilt_testkit::eventually;
use serde_json::json;
use tokio::net::TcpListener;

use super::{
    COUNT_TOKENS, LANDSCAPE, QWEN, chat_image, fixture, handed, messages_image, refusal, serve, showing, sizes,
};
use crate::database::Database;
use crate::file_batches::{chat_lines, create_batch, line, wait_for_end};
use crate::files::upload;
use crate::support::{CHAT, MESSAGES, with};
use crate::tenants::{Client, tenant};

const ALLOWED: [&str; 2] = ["--allowed-media-domains", "images.example,127.0.0.1"];

/// It has two names, of which only `127.0.0.1` is allowed.
struct Site {
    port: u16,
    visits: Arc<Mutex<Vec<String>>>,
}

impl Site {
    async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let site = Self { port: listener.local_addr().unwrap().port(), visits: Arc::default() };
        let visits = Arc::clone(&site.visits);
        let router = Router::new().fallback(async move |uri: Uri| {
            visits.lock().unwrap().push(uri.path().into());
            answer(&uri)
        });
        tokio::spawn(axum::serve(listener, router).into_future());
        site
    }

    fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    /// The paths that were asked for since this was last called.
    fn take_visits(&self) -> Vec<String> {
        std::mem::take(&mut self.visits.lock().unwrap())
    }
}

fn answer(uri: &Uri) -> Response {
    let piece = Ok::<_, Infallible>(Bytes::from(vec![0; 1 << 16]));
    match uri.path() {
        "/picture" => fixture("pictures/landscape.png").into_response(),
        "/redirect" => Redirect::temporary(uri.query().unwrap()).into_response(),
        "/loop" => Redirect::temporary("/loop").into_response(),
        "/page" => "<html>Please sign in.</html>".into_response(),
        "/large" => vec![0; 2 << 20].into_response(),
        "/endless" => Body::from_stream(stream::repeat(piece)).into_response(),
        "/stalled" => Body::from_stream(stream::iter([piece]).chain(stream::pending())).into_response(),
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}

#[tokio::test]
async fn an_allowed_host_is_fetched_from_through_its_own_redirects() {
    let site = Site::start().await;
    let (server, fake) = serve(QWEN, "", &ALLOWED).await;
    let url = site.url("/redirect?/picture");
    assert_eq!(sizes(&handed(&server, &fake, CHAT, &showing(&[chat_image(&url)])).await), [LANDSCAPE]);
    assert_eq!(site.take_visits(), ["/redirect", "/picture"]);

    let body = showing(&[messages_image(&site.url("/picture"))]);
    let request = handed(&server, &fake, MESSAGES, &body).await;
    assert_eq!(server.ok(COUNT_TOKENS, &body).await["input_tokens"], request.prompt.len());
}

#[tokio::test]
async fn no_other_host_is_asked_even_after_a_redirect() {
    let site = Site::start().await;
    let (closed, _) = serve(QWEN, "", &[]).await;
    let (server, _) = serve(QWEN, "", &ALLOWED).await;
    let other_name = format!("http://localhost:{}/picture", site.port);
    for (server, url, visits) in [
        (&closed, site.url("/picture"), &[][..]),
        (&server, other_name.clone(), &[]),
        (&server, format!("http://127.0.0.1@localhost:{}/picture", site.port), &[]),
        (&server, site.url(&format!("/redirect?{other_name}")), &["/redirect"]),
    ] {
        let message = refusal(server, CHAT, &showing(&[chat_image(&url)])).await;
        assert!(message.contains("--allowed-media-domains does not name"), "{url}: {message}");
        assert_eq!(site.take_visits(), visits, "{url}");
    }
}

#[tokio::test]
async fn a_fetch_that_fails_is_refused_with_the_cause_and_without_the_url() {
    let site = Site::start().await;
    let (server, fake) = serve(QWEN, "limits_config: {max_image_mib: 1}", &ALLOWED).await;
    let (impatient, _) = serve(QWEN, "limits_config: {image_fetch_timeout_s: 0.1}", &ALLOWED).await;
    let local_file = hilt_testkit::tiny_model("vision/pictures/landscape.png");
    for (server, path, cause) in [
        (&server, "/gone?signature=secret", "404 Not Found"),
        (&server, "/page", "must be a PNG, JPEG, WebP or GIF file"),
        (&server, "/loop", "more than 5 redirects"),
        (&server, &format!("/redirect?file://{}", local_file.display()), "its host answered 307"),
        (&server, "/large", "limits_config.max_image_mib"),
        (&server, "/endless", "limits_config.max_image_mib"),
        (&impatient, "/stalled", "limits_config.image_fetch_timeout_s"),
    ] {
        let message = refusal(server, CHAT, &showing(&[chat_image(&site.url(path))])).await;
        assert!(message.contains(cause) && !message.contains("secret"), "{path}: {message}");
    }
    assert!(fake.requests().is_empty());
}

#[tokio::test]
async fn a_batch_that_waits_for_an_image_does_not_hold_up_the_batch_of_another_tenant() {
    let site = Site::start().await;
    let database = Database::sqlite();
    let tenants = [tenant("a", json!({})), tenant("b", json!({}))];
    let file = json!({"tenants": tenants, "limits_config": {"image_fetch_timeout_s": 1000}});
    let (server, _) = serve(QWEN, &file.to_string(), &[&ALLOWED[..], &["--store", &database.url]].concat()).await;
    let [slow, other] = ["a", "b"].map(|tenant| Client { server: &server, tenant });

    // The item is above both limits on the bytes that are being prepared.
    let body = with(showing(&[chat_image(&site.url("/stalled"))]), json!({"padding": "a".repeat(5 << 20)}));
    create_batch(slow, &upload(slow, line(0, CHAT, body).as_bytes()).await.1, CHAT).await;
    eventually("the image is asked for", || !site.take_visits().is_empty()).await;
    let batch = create_batch(other, &upload(other, chat_lines(3).as_bytes()).await.1, CHAT).await;
    assert_eq!(wait_for_end(other, &batch).await["request_counts"]["completed"], 3);
}
