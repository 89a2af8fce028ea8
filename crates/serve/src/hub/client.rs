//! The hub's HTTP interface. No error holds a URL, since one may have a password or a signature in it.

use std::time::Duration;

use anyhow::{Context, anyhow};
use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderValue, RANGE};
use reqwest::{Method, Response, StatusCode, Url};
use serde::Deserialize;

use super::cache::is_relative_path;
use super::retry::Failure;
use crate::config::{HubEnvironment, Timeout};

const MAX_REDIRECTS: usize = 10;

/// A client for one repository.
pub(super) struct Client {
    http: reqwest::Client,
    endpoint: Url,
    id: String,
    authorization: Option<HeaderValue>,
    metadata_timeout: Timeout,
    download_timeout: Timeout,
}

/// A file's metadata from the hub.
pub(super) struct Metadata {
    pub(super) commit: String,
    /// The ETag, which is also the blob's name in the cache.
    pub(super) etag: String,
    /// Whether the ETag is from `X-Linked-Etag`, which a file in Git LFS has.
    pub(super) is_linked: bool,
    pub(super) size: Option<u64>,
}

pub(super) enum Lookup {
    Found(Metadata),
    /// A 404. `is_certain` is set if the hub confirms that the commit exists and lacks this file; a mirror may not
    /// confirm it.
    Absent {
        is_certain: bool,
    },
}

#[derive(Deserialize)]
struct TreeEntry {
    path: String,
}

/// All the files of one commit.
pub(super) struct Listing {
    pub(super) commit: String,
    pub(super) paths: Vec<String>,
}

#[derive(Deserialize)]
struct ModelInfo {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Client {
    pub(super) fn new(id: &str, hub: &HubEnvironment) -> anyhow::Result<Self> {
        let endpoint = Url::parse(&hub.endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let endpoint = endpoint.context("HF_ENDPOINT must be an http or https URL")?;
        let mut authorization = None;
        if let Some(token) = hub.token() {
            let value = HeaderValue::from_str(&format!("Bearer {}", token.0));
            let mut value = value.context("the hub token (see HF_TOKEN) has a character that cannot be sent")?;
            value.set_sensitive(true);
            authorization = Some(value);
        }
        let http = reqwest::Client::builder()
            .user_agent(concat!("hilt/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .build()
            .context("could not set up the hub client")?;
        Ok(Self {
            http,
            endpoint,
            id: id.into(),
            authorization,
            metadata_timeout: hub.metadata_timeout,
            download_timeout: hub.download_timeout,
        })
    }

    /// Asks for a file's commit, ETag and size.
    pub(super) async fn look_up(&self, revision: &str, file: &str) -> Result<Lookup, Failure> {
        let request = self.send(Method::HEAD, self.file_url(revision, file), 0);
        let response = within(self.metadata_timeout, request).await??;
        let error_code = header(&response, "x-error-code");
        if response.status() == StatusCode::NOT_FOUND && matches!(error_code, None | Some("EntryNotFound")) {
            return Ok(Lookup::Absent { is_certain: error_code.is_some() });
        }
        let is_redirect = response.status().is_redirection();
        if !is_redirect && !response.status().is_success() {
            return Err(self.refusal(&response));
        }

        // The commit and the ETag become file names in the cache, so validate them.
        let name = |value: Option<&str>, header: &str| match value {
            Some(value) if is_relative_path(value) && !value.contains('/') => Ok(value.to_owned()),
            _ => {
                Err(anyhow!("the answer has no usable {header}, so it is not a hub's; check HF_ENDPOINT and any proxy"))
            }
        };
        let linked_etag = header(&response, "x-linked-etag");
        let etag = linked_etag.or(header(&response, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let own_size = header(&response, "content-length").filter(|_| !is_redirect);
        Ok(Lookup::Found(Metadata {
            commit: name(header(&response, "x-repo-commit"), "X-Repo-Commit")?,
            etag: name(etag, "ETag")?,
            is_linked: linked_etag.is_some(),
            size: header(&response, "x-linked-size").or(own_size).and_then(|size| size.parse().ok()),
        }))
    }

    /// Asks for a file's bytes from `offset` on. Gives a 200, a 206, or a 416 if the file ends before `offset`.
    ///
    /// Each attempt goes by way of the hub, because the signed address that it redirects to expires.
    pub(super) async fn get(&self, commit: &str, file: &str, offset: u64) -> Result<Response, Failure> {
        let request = self.send(Method::GET, self.file_url(commit, file), offset);
        let response = within(self.download_timeout, request).await??;
        match response.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(response),
            StatusCode::RANGE_NOT_SATISFIABLE if offset > 0 => Ok(response),
            _ => Err(self.refusal(&response)),
        }
    }

    /// The next bytes of a body, or `None` at its end.
    pub(super) async fn read(&self, response: &mut Response) -> Result<Option<axum::body::Bytes>, Failure> {
        within(self.download_timeout, response.chunk()).await?.map_err(broken_connection)
    }

    /// The paths of a folder's entries. A folder that does not exist has none.
    pub(super) async fn list(&self, commit: &str, folder: &str) -> Result<Vec<String>, Failure> {
        let url = self.url(["api", "models"].into_iter().chain(self.id.split('/')).chain(["tree", commit, folder]));
        let response = within(self.metadata_timeout, self.send(Method::GET, url, 0)).await??;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(Vec::new());
        }
        if !response.status().is_success() {
            return Err(self.refusal(&response));
        }
        let body = within(self.metadata_timeout, response.bytes()).await?.map_err(broken_connection)?;
        let entries: Vec<TreeEntry> = serde_json::from_slice(&body).context("the answer is not a list of files")?;
        Ok(entries.into_iter().map(|entry| entry.path).filter(|path| is_relative_path(path)).collect())
    }

    /// Asks for the commit that `revision` stands for, and for the paths of all its files.
    pub(super) async fn list_all(&self, revision: &str) -> Result<Listing, Failure> {
        let url = self.url(["api", "models"].into_iter().chain(self.id.split('/')).chain(["revision", revision]));
        let response = within(self.metadata_timeout, self.send(Method::GET, url, 0)).await??;
        if !response.status().is_success() {
            return Err(self.refusal(&response));
        }
        let body = within(self.metadata_timeout, response.bytes()).await?.map_err(broken_connection)?;
        let info: ModelInfo = serde_json::from_slice(&body).context("the answer is not a list of files")?;
        // The commit and the paths become file names in the cache, so validate them.
        if !is_relative_path(&info.sha) || info.sha.contains('/') {
            return Err(anyhow!("the answer has no usable commit; check HF_ENDPOINT and any proxy").into());
        }
        let paths = info.siblings.into_iter().map(|file| file.rfilename).filter(|path| is_relative_path(path));
        Ok(Listing { commit: info.sha, paths: paths.collect() })
    }

    fn file_url(&self, revision: &str, file: &str) -> Url {
        // A revision such as `refs/pr/1` is one segment, with its slashes escaped.
        self.url(self.id.split('/').chain(["resolve", revision]).chain(file.split('/')))
    }

    fn url<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an http URL has a path").pop_if_empty().extend(segments);
        url
    }

    /// Sends a request and follows its redirects. The token goes only to the endpoint's own scheme, host and port.
    async fn send(&self, method: Method, mut url: Url, offset: u64) -> Result<Response, Failure> {
        for _ in 0..=MAX_REDIRECTS {
            // Sizes and offsets count the file's own bytes, so it must not be compressed on the way.
            let mut request = self.http.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if offset > 0 {
                request = request.header(RANGE, format!("bytes={offset}-"));
            }
            // A mirror's credentials in HF_ENDPOINT use the same `Authorization` header.
            if let Some(authorization) = &self.authorization
                && url.origin() == self.endpoint.origin()
                && url.username().is_empty()
            {
                request = request.header(AUTHORIZATION, authorization.clone());
            }
            let response = request.send().await.map_err(broken_connection)?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            let location = header(&response, "location").and_then(|location| url.join(location).ok());
            let location = location.context("the hub redirected to no valid address")?;
            // The metadata is in the hub's redirect response. The storage service that it points to has none of it.
            let is_to_storage = location.origin() != url.origin() || header(&response, "x-linked-size").is_some();
            if method == Method::HEAD && is_to_storage && header(&response, "x-repo-commit").is_some() {
                return Ok(response);
            }
            url = location;
        }
        Err(anyhow!("the hub redirected more than {MAX_REDIRECTS} times").into())
    }

    /// Maps an error status to a failure. The body is a human-readable page and is never read.
    fn refusal(&self, response: &Response) -> Failure {
        let status = response.status();
        let mut cause = format!("{} answered {status}", response.url().host_str().unwrap_or("the hub"));
        if let Some(message) = header(response, "x-error-message") {
            cause += &format!(" ({message})");
        }
        let advice = match status.as_u16() {
            408 | 429 | 500 | 502.. => return Failure::Transient { cause: anyhow!(cause), delay: delay(response) },
            401 | 403 if self.authorization.is_some() => "; check the id, and that HF_TOKEN gives access to the model",
            401 | 403 => "; check the id, and set HF_TOKEN if the model is private or gated",
            404 => "; check the id and --revision, and set HF_TOKEN if the model is private",
            _ => "",
        };
        anyhow!("{cause}{advice}").into()
    }
}

pub(super) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The delay that the server requests before a retry: `Retry-After: 55`, or the hub's
/// `RateLimit: "resolvers";r=0;t=55`.
fn delay(response: &Response) -> Option<Duration> {
    let rate_limit = header(response, "ratelimit").filter(|_| response.status() == StatusCode::TOO_MANY_REQUESTS);
    let reset = rate_limit.and_then(|limit| limit.split(';').find_map(|part| part.trim().strip_prefix("t=")));
    let seconds = header(response, "retry-after").or(reset)?;
    seconds.parse().ok().map(Duration::from_secs)
}

async fn within<T>(timeout: Timeout, work: impl Future<Output = T>) -> Result<T, Failure> {
    let Timeout { duration, variable } = timeout;
    let timed_out = |_| Failure::transient(anyhow!("timed out: nothing arrived for {duration:?} (see {variable})"));
    tokio::time::timeout(duration, work).await.map_err(timed_out)
}

fn broken_connection(error: reqwest::Error) -> Failure {
    Failure::transient(error.without_url())
}
