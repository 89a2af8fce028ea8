//! Server-side TLS. The certificate files are watched, and each new connection uses their latest valid contents.
//!
//! A connection keeps the settings that it was accepted with, so renewing a certificate ends no stream.

use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{self, RootCertStore, ServerConfig};

use crate::config::TlsSettings;

/// The files are polled, since file events miss a symlink swap, which is how Kubernetes renews a secret.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Tls {
    settings: TlsSettings,
    /// What is being served, and the files that it was made from.
    current: RwLock<(TlsAcceptor, PemFiles)>,
}

#[derive(PartialEq)]
struct PemFiles {
    certificates: String,
    key: String,
    client_authorities: Option<String>,
}

impl Tls {
    pub(crate) fn load(settings: &TlsSettings) -> anyhow::Result<Self> {
        let files = PemFiles::read(settings)?;
        Ok(Self { current: RwLock::new((files.acceptor(settings)?, files)), settings: settings.clone() })
    }

    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        self.current.read().unwrap_or_else(PoisonError::into_inner).0.clone()
    }

    /// Picks up renewed files. It never returns.
    pub(crate) async fn watch(self: &Arc<Self>) {
        let mut last_failure = None;
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let tls = Arc::clone(self);
            let Ok(renewed) = tokio::task::spawn_blocking(move || tls.renew()).await else { continue };
            let failure = renewed.err().map(|cause| format!("{cause:#}"));
            if let Some(cause) = failure.as_ref().filter(|_| failure != last_failure) {
                tracing::warn!("the old TLS certificate stays in use: {cause}");
            }
            last_failure = failure;
        }
    }

    fn renew(&self) -> anyhow::Result<()> {
        let files = PemFiles::read(&self.settings)?;
        if files != self.current.read().unwrap_or_else(PoisonError::into_inner).1 {
            let acceptor = files.acceptor(&self.settings)?;
            *self.current.write().unwrap_or_else(PoisonError::into_inner) = (acceptor, files);
            tracing::info!("reloaded the TLS files");
        }
        Ok(())
    }
}

impl PemFiles {
    fn read(settings: &TlsSettings) -> anyhow::Result<Self> {
        let read = |path: &Path| hilt_executor::model::read_text(path).context("a PEM file for TLS cannot be read");
        Ok(Self {
            certificates: read(&settings.certificates)?,
            key: read(&settings.key)?,
            client_authorities: settings.client_authorities.as_deref().map(read).transpose()?,
        })
    }

    fn acceptor(&self, settings: &TlsSettings) -> anyhow::Result<TlsAcceptor> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = match self.client_authorities.as_ref().zip(settings.client_authorities.as_ref()) {
            None => WebPkiClientVerifier::no_client_auth(),
            Some((text, path)) => {
                let mut authorities = RootCertStore::empty();
                for certificate in certificates(text, path)? {
                    authorities
                        .add(certificate)
                        .with_context(|| format!("{} has a bad certificate", path.display()))?;
                }
                let builder = WebPkiClientVerifier::builder_with_provider(authorities.into(), Arc::clone(&provider));
                if settings.allows_anonymous { builder.allow_unauthenticated() } else { builder }.build()?
            }
        };
        let chain = certificates(&self.certificates, &settings.certificates)?;
        let key = private_key(&self.key, &settings.key)?;
        let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let mut config = builder.with_client_cert_verifier(verifier).with_single_cert(chain, key).map_err(|cause| {
            let [certificates, key] = [&settings.certificates, &settings.key].map(|path| path.display());
            match cause {
                rustls::Error::InconsistentKeys(_) => {
                    anyhow!("the key in {key} is not that of the first certificate in {certificates}")
                }
                _ => anyhow!("{certificates} and {key} cannot be used for TLS: {cause}"),
            }
        })?;
        config.alpn_protocols = vec![b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        Ok(Arc::new(config).into())
    }
}

fn certificates(text: &str, path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(text.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|_| anyhow!("{} is not valid PEM", path.display()))?;
    ensure!(!certificates.is_empty(), "{} has no certificate; it must be PEM, with BEGIN CERTIFICATE", path.display());
    Ok(certificates)
}

/// Parses a private key. The parser's own errors quote the file, so they are not shown.
fn private_key(text: &str, path: &Path) -> anyhow::Result<PrivateKeyDer<'static>> {
    let path = path.display();
    ensure!(!text.contains("ENCRYPTED"), "the key in {path} has a password; `openssl pkey` writes it without one");
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|cause| match cause {
        pem::Error::NoItemsFound => anyhow!("{path} has no private key; see --ssl-keyfile"),
        _ => anyhow!("{path} is not valid PEM"),
    })
}
