//! The server's side of TLS. It is OpenSSL's, as PostgreSQL's is, so the same certificates work.

use std::ffi::c_int;
use std::path::Path;
use std::pin::Pin;
use std::ptr::null_mut;

use anyhow::{Context, Result};
use foreign_types::ForeignTypeRef;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::ssl::{AlpnError, Ssl, SslAcceptor, SslMethod, select_next_proto};
use openssl::x509::X509Ref;
use tokio_openssl::SslStream;

use super::wire::Io;

/// The protocol's name for ALPN, after its length.
const ALPN: &[u8] = b"\x0apostgresql";

pub struct Tls {
    acceptor: SslAcceptor,
    /// The certificate's hash for `tls-server-end-point`, if it is of a kind that has one.
    pub binding: Option<Vec<u8>>,
}

impl Tls {
    pub fn new(certificate: &Path, key: &Path) -> Result<Self> {
        let mut builder = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server())?;
        builder
            .set_certificate_chain_file(certificate)
            .with_context(|| format!("cannot read certificates from {certificate:?}"))?;
        // With an empty passphrase, since OpenSSL would otherwise ask for one on the terminal.
        let read_key =
            || anyhow::Ok(PKey::private_key_from_pem_passphrase(&std::fs::read(key)?, b"")?);
        let private =
            read_key().with_context(|| format!("cannot read an unencrypted key from {key:?}"))?;
        (builder.set_private_key(&private).and_then(|()| builder.check_private_key()))
            .with_context(|| format!("{key:?} is not the key of {certificate:?}"))?;
        builder.set_alpn_select_callback(|_, offered| {
            select_next_proto(ALPN, offered).ok_or(AlpnError::ALERT_FATAL)
        });
        let acceptor = builder.build();
        Ok(Self { binding: acceptor.context().certificate().and_then(binding), acceptor })
    }

    /// Returns the connection, and whether the client named PostgreSQL's protocol.
    pub async fn accept(&self, socket: Box<dyn Io>) -> Result<(Box<dyn Io>, bool)> {
        let mut stream = SslStream::new(Ssl::new(self.acceptor.context())?, socket)?;
        Pin::new(&mut stream).accept().await?;
        let named_protocol = stream.ssl().selected_alpn_protocol().is_some();
        Ok((Box::new(stream), named_protocol))
    }
}

/// RFC 5929 takes the hash that the certificate is signed with, but at least SHA-256.
fn binding(certificate: &X509Ref) -> Option<Vec<u8>> {
    let digest = match signature_digest(certificate)? {
        Nid::MD5 | Nid::SHA1 => MessageDigest::sha256(),
        other => MessageDigest::from_nid(other)?,
    };
    Some(certificate.digest(digest).ok()?.to_vec())
}

/// Under RSA-PSS the hash is a parameter of the algorithm, which the `openssl` crate does not read.
#[allow(unsafe_code)]
fn signature_digest(certificate: &X509Ref) -> Option<Nid> {
    unsafe extern "C" {
        fn X509_get_signature_info(
            certificate: *mut <X509Ref as ForeignTypeRef>::CType,
            digest: *mut c_int,
            key: *mut c_int,
            security_bits: *mut c_int,
            flags: *mut u32,
        ) -> c_int;
    }
    let mut digest = 0;
    // SAFETY: the certificate is live, and OpenSSL skips the results whose pointers are null.
    let found = unsafe {
        X509_get_signature_info(
            certificate.as_ptr(),
            &mut digest,
            null_mut(),
            null_mut(),
            null_mut(),
        )
    };
    (found == 1).then(|| Nid::from_raw(digest))
}
