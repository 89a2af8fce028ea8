//! The hub's environment variables, read as `huggingface_hub` reads them.

use std::path::PathBuf;
use std::time::Duration;

use hilt_executor::model::read_text;

use super::Secret;
use super::spelling::means_true;

/// The Python client's default, for both timeouts.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// The hub's address, cache folder and credentials.
pub(crate) struct HubEnvironment {
    pub(crate) cache: PathBuf,
    pub(crate) endpoint: String,
    /// The timeout for fetching a file's metadata.
    pub(crate) metadata_timeout: Timeout,
    /// How long a download may go without a byte.
    pub(crate) download_timeout: Timeout,
    token: Option<String>,
    token_file: PathBuf,
    sends_token: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Timeout {
    pub(crate) duration: Duration,
    /// The environment variable that sets this timeout.
    pub(crate) variable: &'static str,
}

impl HubEnvironment {
    /// Reads the process's environment. A variable that is empty counts as unset.
    pub(crate) fn read() -> Self {
        let user_cache = path("XDG_CACHE_HOME").unwrap_or_else(|| expand("~/.cache"));
        let home = path("HF_HOME").unwrap_or_else(|| user_cache.join("huggingface"));
        Self {
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home.join("hub")),
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
            token: text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")),
            token_file: path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token")),
            sends_token: !text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(|value| means_true(&value)),
        }
    }

    /// The token from the environment, or else the one that `hf auth login` saved.
    pub(crate) fn token(&self) -> Option<Secret> {
        if !self.sends_token {
            return None;
        }
        let token = self.token.clone().or_else(|| self.saved_token())?;
        let token = token.trim().replace(['\r', '\n'], "");
        (!token.is_empty()).then_some(Secret(token))
    }

    fn saved_token(&self) -> Option<String> {
        if !self.token_file.exists() {
            return None;
        }
        // A public model needs no token, so this does not stop the download.
        read_text(&self.token_file).inspect_err(|error| tracing::warn!("no token is sent to the hub: {error}")).ok()
    }
}

fn text(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn path(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_str().map_or_else(|| PathBuf::from(&value), expand))
}

/// Expands `~` and `$NAME` as the Python client does, for paths that no shell has expanded, as in a Dockerfile or a
/// service unit.
pub(super) fn expand(path: &str) -> PathBuf {
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    shellexpand::full_with_context_no_errors(path, home, |name| std::env::var(name).ok()).into_owned().into()
}

fn timeout(variable: &'static str) -> Timeout {
    let seconds = text(variable).and_then(|seconds| seconds.parse().ok());
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    Timeout { duration: duration.filter(|duration| !duration.is_zero()).unwrap_or(DEFAULT_TIMEOUT), variable }
}
