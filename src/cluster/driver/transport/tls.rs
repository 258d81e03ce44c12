//! Certificates: loading this node's, and telling whose a peer's is.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_rustls::rustls::CertificateError::{BadSignature, Other, UnknownIssuer};
use tokio_rustls::rustls::client::danger::ServerCertVerifier;
use tokio_rustls::rustls::client::{Resumption, WebPkiServerVerifier, verify_server_name};
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{
    CertificateDer, DnsName, PrivateKeyDer, ServerName, UnixTime,
};
use tokio_rustls::rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::error::TransportError;
use crate::text::excerpt;

const MOST_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug)]
pub(super) struct TlsFiles {
    pub(super) authorities: PathBuf,
    pub(super) certificate: PathBuf,
    pub(super) key: PathBuf,
}

#[derive(Debug)]
pub(super) struct Tls {
    files: TlsFiles,
    own_name: String,
    configs: Mutex<Configs>,
    /// Held through a reload, so that an earlier one cannot overwrite a later one.
    reloading: tokio::sync::Mutex<()>,
}

type Configs = (Arc<ClientConfig>, Arc<ServerConfig>);

impl Tls {
    /// `names` are those of all nodes.
    pub(super) async fn load(
        files: TlsFiles,
        own_name: &str,
        names: Vec<String>,
    ) -> Result<Self, TransportError> {
        let own_name = own_name.to_ascii_lowercase();
        let configs = Mutex::new(files.load(&own_name, names).await?);
        Ok(Self { files, own_name, configs, reloading: tokio::sync::Mutex::new(()) })
    }

    pub(super) async fn reload(&self, names: Vec<String>) -> Result<(), TransportError> {
        let _reloading = self.reloading.lock().await;
        *self.configs.lock() = self.files.load(&self.own_name, names).await?;
        Ok(())
    }

    pub(super) fn connector(&self) -> TlsConnector {
        Arc::clone(&self.configs.lock().0).into()
    }

    pub(super) fn acceptor(&self) -> TlsAcceptor {
        Arc::clone(&self.configs.lock().1).into()
    }
}

impl TlsFiles {
    async fn load(&self, own_name: &str, names: Vec<String>) -> Result<Configs, TransportError> {
        let (files, own_name) = (self.clone(), own_name.to_owned());
        let configs = tokio::task::spawn_blocking(move || files.configs(&own_name, &names)).await;
        configs
            .unwrap_or_else(|error| Err(error.to_string()))
            .map_err(|why| TransportError::new("tls", why))
    }

    /// It checks our certificate as our peers will, so that a bad one is refused here, and by name.
    fn configs(&self, own_name: &str, names: &[String]) -> Result<Configs, String> {
        let Self { authorities, certificate, key: key_path } = self;
        let (provider, mut roots) = (provider(), RootCertStore::empty());
        for authority in certificates_in(authorities)? {
            roots.add(authority).map_err(about(authorities))?;
        }
        let roots = Arc::new(roots);
        let of_servers =
            WebPkiServerVerifier::builder_with_provider(roots.clone(), provider.clone());
        let of_servers = of_servers.build().map_err(about(authorities))?;
        let of_clients = WebPkiClientVerifier::builder_with_provider(roots, provider.clone());
        let of_clients = of_clients.build().map_err(about(authorities))?;

        let (chain, now) = (certificates_in(certificate)?, UnixTime::now());
        let (own, intermediates) = (&chain[0], &chain[1..]);
        (of_servers
            .verify_server_cert(own, intermediates, &server_name(own_name)?, &[], now)
            .map(drop))
        .and_then(|()| of_clients.verify_client_cert(own, intermediates, now))
        .map_err(|error| {
            format!("{certificate:?}, checked against {authorities:?}: {}", explain(&error))
        })?;
        owner(Some(&chain), names).map_err(about(certificate))?;
        let key = PrivateKeyDer::from_pem_slice(&read(key_path)?);
        let key = key.map_err(|_| {
            format!("{key_path:?} has no unencrypted key in PEM: remove any passphrase")
        })?;

        let mismatch = |error| {
            format!("{key_path:?} cannot be used with {certificate:?}: {}", explain(&error))
        };
        let client =
            ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&[&TLS13]);
        let client = client.map_err(mismatch)?.with_webpki_verifier(of_servers);
        let mut client =
            client.with_client_auth_cert(chain.clone(), key.clone_key()).map_err(mismatch)?;
        let server =
            ServerConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13]);
        let server = server.map_err(mismatch)?.with_client_cert_verifier(of_clients);
        let mut server = server.with_single_cert(chain, key).map_err(mismatch)?;
        // A session that was resumed would skip the check of a certificate that may have expired since.
        (client.resumption, server.send_tls13_tickets) = (Resumption::disabled(), 0);
        Ok((Arc::new(client), Arc::new(server)))
    }
}

/// The process's own, if the host has installed one.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds")]
fn provider() -> Arc<CryptoProvider> {
    CryptoProvider::get_default().cloned().unwrap_or_else(|| Arc::new(ring::default_provider()))
}

fn about<E: fmt::Display>(path: &Path) -> impl Fn(E) -> String {
    move |error| format!("{path:?}: {error}")
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    let (file, mut bytes) = (File::open(path).map_err(about(path))?, Vec::new());
    if file.take(MOST_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(about(path))? as u64
        > MOST_FILE_BYTES
    {
        return Err(format!("{path:?} is larger than 1 MiB"));
    }
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

/// There is at least one.
fn certificates_in(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let bytes = read(path)?;
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&bytes).collect();
    // The parser silently skips what it does not recognise.
    let marks = String::from_utf8_lossy(&bytes).matches("CERTIFICATE-----").count();
    match all {
        _ if marks == 0 => Err(format!("{path:?} has no certificate in PEM")),
        Ok(all) if 2 * all.len() == marks => Ok(all),
        _ => Err(format!(
            "{path:?} has a certificate that cannot be read: each must be in base64, between lines that \
             have only -----BEGIN CERTIFICATE----- and -----END CERTIFICATE-----"
        )),
    }
}

/// Says what is usually behind an error of rustls.
pub(super) fn explain(error: &rustls::Error) -> String {
    let hint = match error {
        rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature) => {
            "it is signed by none of the authorities"
        }
        rustls::Error::InvalidCertificate(Other(_)) => {
            "a node's own certificate must come first, be of X.509 version 3, and have CA:FALSE"
        }
        rustls::Error::InvalidMessage(_) => "the peer may not be using TLS",
        rustls::Error::General(_) => "a key must be RSA, Ed25519, P-256 or P-384",
        _ => return error.to_string(),
    };
    format!("{hint} ({error})")
}

pub(super) fn server_name(name: &str) -> Result<ServerName<'static>, String> {
    let refused = |_| {
        format!("with tls a node's name must be a valid DNS name, and {:?} is not", excerpt(name))
    };
    DnsName::try_from(name.to_owned()).map(ServerName::DnsName).map_err(refused)
}

/// The one node that a verified `chain` is for. A certificate for two would give its holder two votes.
pub(super) fn owner(
    chain: Option<&[CertificateDer<'_>]>,
    names: &[String],
) -> Result<String, String> {
    let certificate = chain.and_then(<[_]>::first).ok_or("there is no certificate")?;
    let certificate =
        ParsedCertificate::try_from(certificate).map_err(|error| error.to_string())?;
    let is_for = |name: &&String| {
        server_name(name).is_ok_and(|it| verify_server_name(&certificate, &it).is_ok())
    };
    match Vec::from_iter(names.iter().filter(is_for))[..] {
        [name] => Ok(name.clone()),
        [] => Err("the certificate is for no node that the transport has an address for: a new node needs Network::set_address".into()),
        [one, other, ..] => Err(format!("the certificate is for both {one:?} and {other:?}")),
    }
}
