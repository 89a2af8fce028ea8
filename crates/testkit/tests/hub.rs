//! Downloads, from a mock hub on a loopback port.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::extract::Path as UrlPath;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use hilt_testkit::tiny_model;

use crate::command_line::{Running, launch, serve};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves the tiny model as `org/private`, and notes the files that are downloaded.
struct Hub {
    endpoint: String,
    downloads: Arc<Mutex<Vec<String>>>,
    task: tokio::task::JoinHandle<std::io::Result<()>>,
}

impl Hub {
    async fn start() -> Self {
        let downloads = Arc::<Mutex<Vec<String>>>::default();
        let log = Arc::clone(&downloads);
        let resolve = async move |method: Method, headers: HeaderMap, UrlPath((_, file)): UrlPath<(String, String)>| {
            if headers.get("authorization").is_none_or(|value| value != "Bearer secret") {
                return StatusCode::UNAUTHORIZED.into_response();
            }
            let response = respond(&file);
            log.lock().unwrap().extend((method == Method::GET && response.status().is_success()).then_some(file));
            response
        };
        let router = Router::new().route("/org/private/resolve/{revision}/{file}", get(resolve));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        Self { endpoint, downloads, task: tokio::spawn(axum::serve(listener, router).into_future()) }
    }

    fn launch(&self, home: &Path, variables: &[(&str, &str)]) -> Result<Running, String> {
        let mut command = serve(&["org/private"]);
        launch(command.env("HF_HOME", home).env("HF_ENDPOINT", &self.endpoint).envs(variables.iter().copied()))
    }

    fn take_downloads(&self) -> Vec<String> {
        std::mem::take(&mut self.downloads.lock().unwrap())
    }
}

fn respond(file: &str) -> Response {
    let Ok(bytes) = std::fs::read(tiny_model("llama3").join(file)) else {
        return (StatusCode::NOT_FOUND, [("x-repo-commit", COMMIT), ("x-error-code", "EntryNotFound")]).into_response();
    };
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    ([("x-repo-commit", COMMIT), ("etag", &format!("\"{:040x}\"", hasher.finish()))], bytes).into_response()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_model_is_downloaded_once_into_the_python_clients_layout_and_then_works_offline() {
    let (hub, home) = (Hub::start().await, tempfile::tempdir().unwrap());
    let (home, token) = (home.path(), [("HF_TOKEN", "secret")]);

    let log = hub.launch(home, &[]).err().unwrap();
    assert!(log.contains("org/private") && log.contains("HF_TOKEN"), "{log}");
    let log = hub.launch(home, &[token[0], ("HF_HUB_OFFLINE", "1")]).err().unwrap();
    assert!(log.contains("config.json is not in the cache"), "{log}");
    assert_eq!(hub.take_downloads(), [""; 0]);

    hub.launch(home, &token).unwrap();
    let downloads = hub.take_downloads();
    assert!(downloads.len() == 7 && !downloads.contains(&"expected.json".into()), "{downloads:?}");
    let repository = home.join("hub/models--org--private");
    assert_eq!(std::fs::read_to_string(repository.join("refs/main")).unwrap().trim(), COMMIT);
    assert!(downloads.iter().all(|file| repository.join("snapshots").join(COMMIT).join(file).is_file()));

    hub.launch(home, &token).unwrap();
    hub.launch(home, &[("HF_HUB_OFFLINE", "1")]).unwrap();
    assert_eq!(hub.take_downloads(), [""; 0]);

    hub.task.abort();
    hub.launch(home, &token).unwrap();
}
