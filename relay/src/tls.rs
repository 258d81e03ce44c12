//! rustls, set up as libpq's `sslmode` and a server's certificate ask.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, ServerConfig, SignatureScheme,
    client,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::conninfo::{ConnInfo, SslMode};

// rustls would rather we had aws-lc-rs, for post-quantum key exchange. ring builds in seconds
// with only a C compiler, and pgwire's SCRAM uses it already.
#[allow(deprecated)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(crypto::ring::default_provider())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = read.with_context(|| format!("cannot read certificates from {path:?}"))?;
    ensure!(!certificates.is_empty(), "{path:?} has no PEM certificate");
    Ok(certificates)
}

fn key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_file(path).with_context(|| format!("cannot read a key from {path:?}"))
}

pub fn acceptor(cert: &Path, private: &Path) -> Result<TlsAcceptor> {
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth();
    Ok(Arc::new(config.with_single_cert(certificates(cert)?, key(private)?)?).into())
}

pub fn connector(info: &ConnInfo) -> Result<TlsConnector> {
    let mut roots = None;
    if let Some(path) = &info.ssl_root_cert {
        let store = roots.insert(RootCertStore::empty());
        certificates(path)?.into_iter().try_for_each(|root| store.add(root))?;
    }
    let verifier = Verifier {
        roots,
        checks_name: info.ssl_mode == SslMode::VerifyFull,
        algorithms: provider().signature_verification_algorithms,
    };
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let config = match &info.ssl_cert_and_key {
        Some((cert, private)) => {
            config.with_client_auth_cert(certificates(cert)?, key(private)?)?
        }
        None => config.with_no_client_auth(),
    };
    Ok(Arc::new(config).into())
}

/// As in libpq: the chain is checked if there are roots, and the name under `verify-full` alone.
#[derive(Debug)]
struct Verifier {
    roots: Option<RootCertStore>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            let (parsed, algorithms) =
                (ParsedCertificate::try_from(certificate)?, self.algorithms.all);
            client::verify_server_cert_signed_by_trust_anchor(
                &parsed, roots, chain, now, algorithms,
            )?;
            if self.checks_name {
                client::verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
