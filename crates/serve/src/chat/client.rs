//! Sends the chat's requests, to a server or to the routes of a model in this process.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use axum::Router;
use axum::body::Body;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::{Response, StatusCode};
use eventsource_stream::Eventsource;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use hilt_executor::Task;
use reqwest::Url;
use serde_json::Value;
use tower::ServiceExt;

use crate::config::{Secret, Settings};
use crate::registry::Registry;
use crate::server;
use crate::store::Store;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A list of models, or an error, is far smaller.
const MAX_JSON_BYTES: usize = 16 << 20;

pub(super) enum Client {
    Local(Router),
    Remote(RemoteServer),
}

pub(super) struct RemoteServer {
    http: reqwest::Client,
    /// It ends in `/v1/`.
    base: Url,
    api_key: Option<Secret>,
}

impl Client {
    /// Loads the model, and gives its name too. No port is opened, and nothing is stored.
    pub(super) async fn load(mut settings: Settings, registry: &Registry) -> anyhow::Result<(Self, String)> {
        settings.environment.disable_response_store = true;
        let state = server::load(&settings, registry, Store::absent(&settings.store)).await?;
        let models = state.models.entries();
        let model = models.iter().find(|model| model.task == Task::Generate);
        let model =
            model.context("`hilt chat` needs a model that generates text, not an embedding model or a reranker")?;
        let routes = state.routes.clone().layer(DefaultBodyLimit::disable()).with_state(Arc::clone(&state));
        Ok((Self::Local(routes), model.name.clone()))
    }

    /// Checks that the server answers and takes the key, and gives the name of the model to chat with.
    pub(super) async fn connect(address: &str, settings: &Settings) -> anyhow::Result<(Self, String)> {
        let server = RemoteServer {
            http: reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).build()?,
            base: base_url(address)?,
            api_key: settings.access.api_key.clone(),
        };
        let list = server.send(server.http.get(server.base.join("models")?).timeout(CONNECT_TIMEOUT)).await?;
        let list = read_json(successful(list).await?).await.context("the server's list of models cannot be read")?;
        // Hilt gives a `task` for each model that does not generate.
        let models = list["data"].as_array().into_iter().flatten().filter(|model| model["task"].is_null());
        let names = Vec::from_iter(models.filter_map(|model| model["id"].as_str()));
        let first = names.first().context("the server has no model that generates text")?;
        // A server may answer a name that it does not know with its first model.
        let model = settings.model.as_deref().unwrap_or(first);
        ensure!(names.contains(&model), "the server has no chat model `{model}`; it has: {}", names.join(", "));
        Ok((Self::Remote(server), model.into()))
    }

    /// Gives the chunks of a streamed chat completion. A stream that ends without `[DONE]` is an error.
    pub(super) async fn stream(&self, request: &Value) -> anyhow::Result<BoxStream<'static, anyhow::Result<Value>>> {
        let response = match self {
            Self::Local(routes) => {
                let request = Request::post("/v1/chat/completions").body(Body::from(request.to_string()))?;
                routes.clone().oneshot(request).await?
            }
            Self::Remote(server) => {
                server.send(server.http.post(server.base.join("chat/completions")?).json(request)).await?
            }
        };
        let events = successful(response).await?.into_data_stream().eventsource();
        let chunks = stream::try_unfold(events, async |mut events| {
            let event =
                events.try_next().await.ok().flatten().context("the connection was lost before the reply ended")?;
            if event.data == "[DONE]" {
                return Ok(None);
            }
            let chunk: Value =
                serde_json::from_str(&event.data).context("the server sent an event that is not JSON")?;
            if let Some(message) = chunk["error"]["message"].as_str() {
                bail!("{message}");
            }
            Ok(Some((chunk, events)))
        });
        Ok(chunks.boxed())
    }
}

impl RemoteServer {
    async fn send(&self, mut request: reqwest::RequestBuilder) -> anyhow::Result<Response<Body>> {
        if let Some(key) = &self.api_key {
            request = request.bearer_auth(&key.0);
        }
        let response = request.send().await.map_err(|error| {
            // Only the origin is shown, since the URL may have a password in it.
            let error = anyhow::Error::new(error.without_url());
            anyhow!("could not reach {}: {}", self.base.origin().ascii_serialization(), error.root_cause())
        })?;
        Ok(Response::from(response).map(Body::new))
    }
}

/// Takes an address with or without its scheme and its `/v1`.
fn base_url(address: &str) -> anyhow::Result<Url> {
    let scheme = if address.contains("://") { "" } else { "http://" };
    let root = address.trim_end_matches('/').trim_end_matches("/chat/completions").trim_end_matches("/v1");
    let advice = "--url must be an address such as http://127.0.0.1:8000";
    let url = Url::parse(&format!("{scheme}{root}/v1/")).context(advice)?;
    ensure!(matches!(url.scheme(), "http" | "https") && url.query().is_none(), advice);
    Ok(url)
}

/// Gives the body of a successful response, and otherwise the server's own message.
async fn successful(response: Response<Body>) -> anyhow::Result<Body> {
    let status = response.status();
    if status.is_success() {
        return Ok(response.into_body());
    }
    ensure!(
        status != StatusCode::UNAUTHORIZED,
        "the server wants a valid API key; set HILT_API_KEY, or pass --api-key"
    );
    let body = read_json(response.into_body()).await.unwrap_or_default();
    Err(match body["error"]["message"].as_str() {
        Some(message) if body["error"]["code"] == "context_length_exceeded" => {
            anyhow!("{message}; /clear starts a new chat")
        }
        Some(message) => anyhow!("{message}"),
        None => anyhow!("the server answered {status}"),
    })
}

async fn read_json(body: Body) -> anyhow::Result<Value> {
    Ok(serde_json::from_slice(&axum::body::to_bytes(body, MAX_JSON_BYTES).await?)?)
}
