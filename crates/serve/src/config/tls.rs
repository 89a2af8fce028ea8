//! `--ssl-certfile` and the flags that go with it.

use std::path::PathBuf;

use super::SettingError;
use super::cli::ServeFlags;

/// The files that TLS is served from. All are PEM.
#[derive(Clone, Debug)]
pub(crate) struct TlsSettings {
    /// The server's certificate, and then any intermediate ones.
    pub(crate) certificates: PathBuf,
    /// The private key, which may be in the same file as the certificates.
    pub(crate) key: PathBuf,
    /// If set, clients are asked for a certificate that one of these authorities has signed.
    pub(crate) client_authorities: Option<PathBuf>,
    /// Whether a client may connect without a certificate even though one is requested.
    pub(crate) allows_anonymous: bool,
}

impl TlsSettings {
    pub(super) fn resolve(flags: &ServeFlags) -> Result<Option<Self>, SettingError> {
        // The values of Python's `ssl.CERT_NONE`, `CERT_OPTIONAL` and `CERT_REQUIRED`, which vLLM's flag uses.
        const NONE: u8 = 0;
        const OPTIONAL: u8 = 1;
        const REQUIRED: u8 = 2;
        let requirement = flags.ssl_cert_reqs.unwrap_or(if flags.ssl_ca_certs.is_some() { REQUIRED } else { NONE });
        SettingError::ensure(requirement <= REQUIRED, "ssl_cert_reqs", "must be 0, 1 or 2")?;
        let has_authorities = requirement == NONE || flags.ssl_ca_certs.is_some();
        SettingError::ensure(has_authorities, "ssl_cert_reqs", "needs --ssl-ca-certs")?;
        let Some(certificates) = flags.ssl_certfile.clone() else {
            SettingError::ensure(flags.ssl_keyfile.is_none(), "ssl_keyfile", "needs --ssl-certfile")?;
            SettingError::ensure(flags.ssl_ca_certs.is_none(), "ssl_ca_certs", "needs --ssl-certfile")?;
            return Ok(None);
        };
        Ok(Some(Self {
            key: flags.ssl_keyfile.clone().unwrap_or_else(|| certificates.clone()),
            certificates,
            client_authorities: flags.ssl_ca_certs.clone().filter(|_| requirement != NONE),
            allows_anonymous: requirement == OPTIONAL,
        }))
    }
}
