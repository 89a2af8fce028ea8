//! Downloads images, from the hosts that the operator has named and from no other.

use std::sync::Arc;

use hilt_protocol::ApiError;
use reqwest::redirect::{Attempt, Policy};
use reqwest::{Client, Url, header};

use super::source::check_bytes;
use crate::config::{LimitSettings, MediaDomains, Settings};

const MAX_REDIRECTS: usize = 5;
const NOT_ALLOWED: &str = "a host that this server's --allowed-media-domains does not name";

pub(crate) struct Fetcher {
    /// `None` if no host is allowed. Building a client loads the system's certificates, which such a server may not
    /// have.
    client: Option<Client>,
    domains: MediaDomains,
    limits: LimitSettings,
}

impl Fetcher {
    pub(crate) fn new(settings: &Settings) -> reqwest::Result<Self> {
        let domains = settings.media_domains.clone();
        let check_redirect = move |attempt: Attempt<'_>| {
            if !domains.allows(attempt.url()) {
                attempt.error(format!("it leads to {NOT_ALLOWED}"))
            } else if attempt.previous().len() > MAX_REDIRECTS {
                attempt.error(format!("there are more than {MAX_REDIRECTS} redirects"))
            } else {
                attempt.follow()
            }
        };
        let builder = Client::builder()
            .redirect(Policy::custom(check_redirect))
            .referer(false)
            .timeout(settings.limits.image_fetch_timeout)
            // Some hosts reject requests without a user agent.
            .user_agent(concat!("hilt/", env!("CARGO_PKG_VERSION")));
        let client = (!settings.media_domains.is_empty()).then(|| builder.build()).transpose()?;
        Ok(Self { client, domains: settings.media_domains.clone(), limits: settings.limits })
    }

    /// Downloads an image, calling `reserve` to account for each chunk's memory. Errors name the request field `param`.
    pub(crate) async fn fetch(
        &self,
        url: Url,
        param: &str,
        reserve: impl Fn(usize) -> Result<(), ApiError>,
    ) -> Result<Arc<[u8]>, ApiError> {
        let Some(client) = self.client.as_ref().filter(|_| self.domains.allows(&url)) else {
            let cause = format!("the image is on {NOT_ALLOWED}; send the image itself, in base64");
            return Err(ApiError::invalid(param, cause));
        };
        let failed = |error| self.explain(error, param);
        let request = client.get(url).header(header::ACCEPT, "image/png, image/jpeg, image/webp, image/gif, */*;q=0.1");
        let mut response = request.send().await.map_err(failed)?;
        // A redirect to something other than a web address is not followed, and ends up here too.
        if !response.status().is_success() {
            let cause = format!("the image could not be fetched: its host answered {}", response.status());
            return Err(ApiError::invalid(param, cause));
        }
        check_bytes(response.content_length().unwrap_or(0) as usize, self.limits.max_image_bytes, param)?;
        let mut file = Vec::new();
        while let Some(piece) = response.chunk().await.map_err(failed)? {
            check_bytes(file.len() + piece.len(), self.limits.max_image_bytes, param)?;
            reserve(piece.len())?;
            file.extend_from_slice(&piece);
        }
        Ok(file.into())
    }

    fn explain(&self, error: reqwest::Error, param: &str) -> ApiError {
        if error.is_timeout() {
            let cause = format!("the image did not arrive in {:?}", self.limits.image_fetch_timeout);
            return ApiError::invalid(param, cause).past("image_fetch_timeout_s");
        }
        // Strip the URL from the error, since it may contain a signature and errors are logged.
        let cause = anyhow::Error::new(error.without_url());
        ApiError::invalid(param, format!("the image could not be fetched: {cause:#}"))
    }
}
