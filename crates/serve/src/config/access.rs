//! `--api-key`, `--admin-key`, the tenants and `--allowed-origin`.

use axum::http::{HeaderValue, Uri};

use super::tenants::{self, KeySources, TenantConfig, TenantSettings};
use super::{Environment, Secret, SettingError};

/// Who may use the server.
#[derive(Clone, Debug)]
pub(crate) struct AccessSettings {
    /// The default tenant's key.
    pub(crate) api_key: Option<Secret>,
    /// Unset, no key is asked for, and every client is the default tenant.
    pub(crate) tenants: Option<Vec<TenantSettings>>,
    /// Without an admin key, models cannot be loaded or unloaded at run time.
    pub(crate) admin_key: Option<Secret>,
    /// The origins allowed to make cross-origin requests, in the form that browsers send. `*` allows every origin.
    pub(crate) allowed_origins: Vec<HeaderValue>,
}

impl AccessSettings {
    pub(super) fn resolve(
        api_key: Option<Secret>,
        admin_key: Option<Secret>,
        origins: &[String],
    ) -> Result<Self, SettingError> {
        for (key, variable, name) in [(&api_key, "HILT_API_KEY", "API"), (&admin_key, "HILT_ADMIN_KEY", "admin")] {
            if !key.as_ref().is_none_or(Secret::is_sendable) {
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
        let allowed_origins = origins.iter().map(origin).collect::<Result<_, _>>()?;
        Ok(Self { api_key, tenants: None, admin_key, allowed_origins })
    }

    /// Combines the config file's tenants with the API key. Returns `None` if neither is given.
    pub(super) fn resolve_tenants(
        &self,
        listed: Option<Vec<TenantConfig>>,
        environment: &Environment,
    ) -> anyhow::Result<Option<Vec<TenantSettings>>> {
        if listed.is_none() && self.api_key.is_none() {
            return Ok(None);
        }
        let sources = KeySources { api_key: self.api_key.as_ref(), admin_key: self.admin_key.as_ref(), environment };
        tenants::resolve(listed.unwrap_or_default(), &sources).map(Some)
    }
}

/// Normalizes an origin to the form that browsers send: lower case, with no trailing slash and no default port.
fn as_browsers_spell_it(origin: &str) -> Option<String> {
    let uri: Uri = origin.to_ascii_lowercase().parse().ok()?;
    let scheme = uri.scheme_str()?;
    let host = uri.host()?;
    let port = uri.port_u16().filter(|&port| !matches!((scheme, port), ("http", 80) | ("https", 443)));
    let is_bare = uri.path() == "/" && uri.query().is_none() && !host.contains('*');
    is_bare.then(|| format!("{scheme}://{host}{}", port.map(|port| format!(":{port}")).unwrap_or_default()))
}
