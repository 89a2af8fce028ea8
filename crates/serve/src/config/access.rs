//! `--api-key`, `--admin-key` and `--allowed-origin`.

use std::fmt;

use axum::http::{HeaderValue, Uri};
use serde::Deserialize;

use super::SettingError;

/// Who may use the server.
#[derive(Clone, Debug)]
pub(crate) struct AccessSettings {
    /// Unset, no key is asked for.
    pub(crate) api_key: Option<Secret>,
    /// Unset, no model can be loaded or unloaded at run time.
    pub(crate) admin_key: Option<Secret>,
    /// The web pages that may call it from another origin, as browsers spell them. `*` is every page.
    pub(crate) allowed_origins: Vec<HeaderValue>,
}

/// Text that stays out of logs.
#[derive(Clone, Deserialize)]
pub(crate) struct Secret(pub(crate) String);

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<secret>")
    }
}

impl AccessSettings {
    pub(super) fn resolve(
        api_key: Option<Secret>,
        admin_key: Option<Secret>,
        origins: &[String],
    ) -> Result<Self, SettingError> {
        let is_sendable = |Secret(key): &Secret| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        for (key, variable, name) in [(&api_key, "HILT_API_KEY", "API"), (&admin_key, "HILT_ADMIN_KEY", "admin")] {
            if !key.as_ref().is_none_or(is_sendable) {
                let rule = format!("the {name} key must be visible ASCII with no spaces, and not be empty");
                return Err(SettingError::new(variable, rule));
            }
        }
        if api_key.as_ref().zip(admin_key.as_ref()).is_some_and(|(api, admin)| api.0 == admin.0) {
            return Err(SettingError::new(
                "HILT_ADMIN_KEY",
                "the admin key must differ from the API key, which every client has",
            ));
        }
        let origin = |given: &String| {
            let origin = if given == "*" { Some(given.clone()) } else { as_browsers_spell_it(given) };
            origin.and_then(|origin| origin.parse().ok()).ok_or_else(|| {
                let rule = "must be `*`, or like https://app.example or http://localhost:3000";
                SettingError::new("allowed_origins", format!("the allowed origin `{given}` {rule}"))
            })
        };
        Ok(Self { api_key, admin_key, allowed_origins: origins.iter().map(origin).collect::<Result<_, _>>()? })
    }
}

/// In lower case, with no slash at the end and no port that is the scheme's own.
fn as_browsers_spell_it(origin: &str) -> Option<String> {
    let uri: Uri = origin.to_ascii_lowercase().parse().ok()?;
    let scheme = uri.scheme_str()?;
    let host = uri.host()?;
    let port = uri.port_u16().filter(|&port| !matches!((scheme, port), ("http", 80) | ("https", 443)));
    let is_bare = uri.path() == "/" && uri.query().is_none() && !host.contains('*');
    is_bare.then(|| format!("{scheme}://{host}{}", port.map(|port| format!(":{port}")).unwrap_or_default()))
}
