//! `--store` and `store_config`.

use std::path::PathBuf;
use std::time::Duration;

use reqwest::Url;
use serde::Deserialize;

use super::Environment;
use super::error::{SettingError, positive_seconds};

const DAY: f64 = 24.0 * 3600.0;

/// Where responses and batches are kept, and for how long.
#[derive(Clone, Debug)]
pub(crate) struct StoreSettings {
    /// `None` if no store was configured and there is no data folder for the default one.
    pub(crate) location: Option<StoreLocation>,
    /// Whether the store was configured explicitly. If so, the server does not start without it.
    pub(crate) is_required: bool,
    /// How long a conversation is kept after its last turn, and a batch after its end.
    pub(crate) max_age: Duration,
    /// When the stored JSON exceeds this many bytes, the oldest conversations and batches are deleted early.
    pub(crate) max_bytes: u64,
    /// How long an unresponsive server keeps its claim on work.
    pub(crate) lease: Duration,
    /// How long a batch has to run.
    pub(crate) batch_expiry: Duration,
}

/// A database. It is shown without its password.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum StoreLocation {
    /// A file.
    Sqlite(PathBuf),
    /// A URL.
    Postgres(String),
}

impl std::fmt::Debug for StoreLocation {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Sqlite(path) => write!(formatter, "{}", path.display()),
            Self::Postgres(url) => {
                // An `@` after the host may mean that a password was not escaped, and was read as the host.
                let is_clear = |url: &Url| {
                    ![Some(url.path()), url.query(), url.fragment()]
                        .into_iter()
                        .flatten()
                        .any(|part| part.contains('@'))
                };
                let Some(url) = Url::parse(url).ok().filter(is_clear) else {
                    return formatter.write_str("postgres://...");
                };
                let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
                write!(formatter, "postgres://{}{port}{}", url.host_str().unwrap_or_default(), url.path())
            }
        }
    }
}

#[derive(Default, Deserialize)]
pub(super) struct StoreConfig {
    max_age_s: Option<f64>,
    max_size_mib: Option<f64>,
    lease_s: Option<f64>,
    batch_expiry_s: Option<f64>,
}

impl StoreConfig {
    pub(super) fn settings(
        self,
        url: Option<String>,
        environment: &Environment,
    ) -> Result<StoreSettings, SettingError> {
        let location = match url.as_deref().map(|url| (url, url.split_once("://"))) {
            None => environment.data_home.as_ref().map(|home| StoreLocation::Sqlite(home.join("hilt/store.db"))),
            Some((_, Some(("sqlite", path)))) if !path.is_empty() => Some(StoreLocation::Sqlite(path.into())),
            Some((url, Some(("postgres" | "postgresql", _)))) => Some(StoreLocation::Postgres(url.into())),
            Some(_) => {
                return Err(SettingError::new(
                    "store",
                    "--store must be sqlite://PATH or postgres://USER:PASSWORD@HOST/DATABASE",
                ));
            }
        };
        let mebibytes = self.max_size_mib.unwrap_or(4096.0);
        SettingError::ensure(mebibytes > 0.0, "store_config.max_size_mib", "must be above 0")?;
        Ok(StoreSettings {
            location,
            is_required: url.is_some(),
            max_age: positive_seconds("store_config.max_age_s", self.max_age_s.unwrap_or(30.0 * DAY))?,
            max_bytes: (mebibytes * f64::from(1 << 20)) as u64,
            lease: positive_seconds("store_config.lease_s", self.lease_s.unwrap_or(15.0))?,
            batch_expiry: positive_seconds("store_config.batch_expiry_s", self.batch_expiry_s.unwrap_or(DAY))?,
        })
    }
}
