//! HTTPS, client certificates, and renewal.

use std::path::PathBuf;

use hilt_serve::Registry;
use hilt_testkit::{EventStream, FakeGenerator, Step, TestServer, settings};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use reqwest::{Certificate, Client, ClientBuilder, Identity};
use serde_json::json;

use crate::database::poll;
use crate::support::{CHAT, chat};

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// A certificate for loopback and its key, as PEM.
    fn issue(&self) -> (String, String) {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &self.0).unwrap();
        (certificate.pem(), key.serialize_pem())
    }

    /// A client that trusts only this authority.
    fn client(&self) -> ClientBuilder {
        Client::builder().no_proxy().tls_certs_only([Certificate::from_pem(self.0.pem().as_bytes()).unwrap()])
    }

    fn identity(&self) -> Identity {
        let (certificate, key) = self.issue();
        Identity::from_pem((certificate + &key).as_bytes()).unwrap()
    }
}

struct Files(tempfile::TempDir);

impl Files {
    fn of(authority: &Authority) -> Self {
        let files = Self(tempfile::tempdir().unwrap());
        let (certificate, key) = authority.issue();
        files.write("cert.pem", certificate);
        files.write("key.pem", key);
        files
    }

    fn path(&self, name: &str) -> String {
        PathBuf::from(self.0.path()).join(name).to_str().unwrap().into()
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), text).unwrap();
    }

    async fn serve(&self, more: &[&str]) -> (TestServer, FakeGenerator) {
        let args = ["--ssl-certfile", &self.path("cert.pem"), "--ssl-keyfile", &self.path("key.pem")];
        TestServer::fake(&[&args, more].concat()).await
    }
}

/// Whether a new connection of this client's gets an answer.
async fn reaches(server: &TestServer, client: ClientBuilder) -> bool {
    let sent = client.build().unwrap().get(format!("https://{}/health", server.address())).send().await;
    sent.is_ok_and(|response| response.status() == 200)
}

#[tokio::test]
async fn a_renewed_certificate_is_picked_up_and_streams_go_on() {
    let (old, new) = (Authority::new(), Authority::new());
    let files = Files::of(&old);
    let (server, fake) = files.serve(&[]).await;
    let (status, reply) = server.get("/health").await;
    assert!(status == 400 && reply.to_string().contains("https://"), "{reply}");
    assert!(!reaches(&server, new.client()).await);

    fake.script([
        Step::Emit(server.encode("Before").await),
        Step::Hang,
        Step::Emit(server.encode(" after").await),
        Step::Eos,
    ]);
    let request = old.client().build().unwrap().post(format!("https://{}{CHAT}", server.address()));
    let stream = EventStream::from(request.json(&chat(json!({"stream": true}))).send().await.unwrap());

    // Until both files have been replaced, they do not match, and the old pair stays in use.
    let (certificate, key) = new.issue();
    files.write("cert.pem", certificate);
    tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
    assert!(reaches(&server, old.client()).await);
    files.write("key.pem", key);
    poll(async || json!(reaches(&server, new.client()).await), |reaches| reaches == true).await;
    assert!(!reaches(&server, old.client()).await);

    fake.resume();
    assert_eq!(crate::support::joined(&stream.collect().await, 0, "/delta/content"), "Before after");
}

#[tokio::test]
async fn with_authorities_a_client_needs_a_certificate_that_one_has_signed() {
    let (own, clients, stranger) = (Authority::new(), Authority::new(), Authority::new());
    let files = Files::of(&own);
    files.write("clients.pem", clients.0.pem());
    for (more, allows_anonymous) in [(&[][..], false), (&["--ssl-cert-reqs", "1"], true)] {
        let (server, _) = files.serve(&[&["--ssl-ca-certs", &files.path("clients.pem")], more].concat()).await;
        assert!(reaches(&server, own.client().identity(clients.identity())).await);
        assert!(!reaches(&server, own.client().identity(stranger.identity())).await);
        assert_eq!(reaches(&server, own.client()).await, allows_anonymous);
    }
}

#[tokio::test]
async fn one_file_as_windows_saves_it_may_hold_both_and_a_bad_one_stops_the_start() {
    let authority = Authority::new();
    let files = Files::of(&authority);
    let (certificate, key) = authority.issue();
    files.write("both.pem", format!("\u{feff}{key}Bag Attributes\n{certificate}").replace('\n', "\r\n"));
    let (server, _) = TestServer::fake(&["--ssl-certfile", &files.path("both.pem")]).await;
    assert!(reaches(&server, authority.client()).await);

    files.write("locked.pem", key.replace("PRIVATE", "ENCRYPTED PRIVATE"));
    let cases = [
        ("cert.pem", "both.pem", "is not that of the first certificate"),
        ("cert.pem", "cert.pem", "has no private key"),
        ("key.pem", "key.pem", "has no certificate"),
        ("cert.pem", "locked.pem", "has a password"),
        ("none.pem", "key.pem", "none.pem"),
    ];
    for (certificate, key, cause) in cases {
        let settings =
            settings(&["--ssl-certfile", &files.path(certificate), "--ssl-keyfile", &files.path(key)]).unwrap();
        let error = format!("{:#}", TestServer::start(&settings, &Registry::builtin()).await.err().unwrap());
        assert!(error.contains(cause), "{error}");
    }
    for flag in ["--ssl-keyfile", "--ssl-ca-certs"] {
        assert!(settings(&[flag, "file.pem"]).unwrap_err().to_string().contains("needs --ssl-certfile"));
    }
}
