//! From an accepted socket to a client that has logged in: TLS, then SCRAM.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use futures_util::SinkExt;
use pgwire::api::auth::sasl::scram::{
    ScramSecret, ScramServerAuth, gen_salted_password, random_nonce,
};
use pgwire::messages::response::{GssEncResponse, SslResponse};
use pgwire::messages::startup::{
    Authentication, NegotiateProtocolVersion, PasswordMessageFamily, Startup,
};
use pgwire::messages::{DecodeContext, SslNegotiationMetaMessage as Negotiation};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::response::Refusal;
use crate::wire::{self, Backend, Frontend, Io, ServerCodec, ServerWire};

const SCRAM_ITERATIONS: usize = 4096;

pub struct Security {
    /// The salt and the salted password, worked out once so that strangers cost little.
    password: Option<(Vec<u8>, Vec<u8>)>,
    tls: Option<TlsAcceptor>,
    /// With channel binding, if the certificate is of a kind that allows it.
    scram_over_tls: ScramServerAuth,
}

impl Security {
    pub fn new(password: Option<&str>, cert_and_key: Option<(&Path, &Path)>) -> Result<Self> {
        let salt = random_nonce().into_bytes();
        let salted = password.map(|text| gen_salted_password(text, &salt, SCRAM_ITERATIONS));
        let tls = cert_and_key.map(|(cert, key)| crate::tls::acceptor(cert, key)).transpose()?;
        let mut scram_over_tls = ScramServerAuth::new();
        if let Some((cert, _)) = cert_and_key {
            let can_bind = scram_over_tls.configure_certificate(&std::fs::read(cert)?).is_ok();
            scram_over_tls.set_channel_binding_supported(can_bind);
        }
        Ok(Self { password: salted.map(|salted| (salt, salted)), tls, scram_over_tls })
    }

    /// Returns the connection and its `application_name`.
    pub async fn admit(&self, socket: TcpStream, peer: SocketAddr) -> Result<(ServerWire, String)> {
        let (mut wire, is_encrypted) = self.negotiate(Box::new(socket)).await?;
        wire.codec_mut().0.awaiting_frontend_ssl = false;
        let Frontend::Startup(startup) = wire::receive(&mut wire).await? else {
            bail!("it sent no startup message");
        };
        wire.codec_mut().0.awaiting_frontend_startup = false;

        let parameter = |name| startup.parameters.get(name).map_or("", String::as_str);
        if !["true", "on", "yes", "1"].contains(&&*parameter("replication").to_ascii_lowercase()) {
            let message = "this is a WAL relay: it takes only physical replication connections";
            return Refusal::new("0A000", message).end(&mut wire).await;
        }
        if self.tls.is_some() && !is_encrypted && !peer.ip().to_canonical().is_loopback() {
            return Refusal::new("28000", "this relay requires TLS").end(&mut wire).await;
        }
        let extensions = startup.parameters.keys().filter(|name| name.starts_with("_pq_."));
        let extensions: Vec<_> = extensions.cloned().collect();
        if startup.protocol_number_minor > 0 || !extensions.is_empty() {
            let ours = NegotiateProtocolVersion::new(Startup::PROTOCOL_VERSION_3_0, extensions);
            wire.feed(Backend::NegotiateProtocolVersion(ours)).await?;
        }
        if let Err(cause) = self.authenticate(&mut wire, is_encrypted).await {
            let refusal = Refusal::new("28P01", "password authentication failed");
            return refusal.end(&mut wire).await.context(cause);
        }
        wire.feed(Backend::Authentication(Authentication::Ok)).await?;
        Ok((wire, parameter("application_name").to_owned()))
    }

    async fn negotiate(&self, socket: Box<dyn Io>) -> Result<(ServerWire, bool)> {
        let framed = |socket| ServerWire::new(socket, ServerCodec(DecodeContext::default()));
        let mut wire = framed(socket);
        loop {
            let answer = match (wire::receive(&mut wire).await?, &self.tls) {
                (Frontend::SslNegotiation(Negotiation::PostgresSsl(_)), Some(tls)) => {
                    ensure!(
                        wire.read_buffer().is_empty(),
                        "it sent data between TLS's request and start"
                    );
                    wire.send(Backend::SslResponse(SslResponse::Accept)).await?;
                    return Ok((framed(Box::new(tls.accept(wire.into_inner()).await?)), true));
                }
                (Frontend::SslNegotiation(Negotiation::PostgresSsl(_)), None) => {
                    Backend::SslResponse(SslResponse::Refuse)
                }
                (Frontend::SslNegotiation(Negotiation::PostgresGss(_)), _) => {
                    Backend::GssEncResponse(GssEncResponse::Refuse)
                }
                _ => return Ok((wire, false)),
            };
            wire.send(answer).await?;
        }
    }

    async fn authenticate(&self, wire: &mut ServerWire, is_encrypted: bool) -> Result<()> {
        let Some((salt, salted)) = self.password.clone() else { return Ok(()) };
        let plain = ScramServerAuth::new();
        let scram = if is_encrypted { &self.scram_over_tls } else { &plain };
        let bound = scram.supports_channel_binding().then(|| "SCRAM-SHA-256-PLUS".to_owned());
        let mechanisms = bound.into_iter().chain(["SCRAM-SHA-256".to_owned()]).collect();

        let first =
            ask(wire, Authentication::SASL(mechanisms)).await?.into_sasl_initial_response()?;
        let secret = ScramSecret::verifier_from_salted_password(salt, salted, SCRAM_ITERATIONS);
        let (challenge, exchange) =
            scram.on_client_first_message_with_secret(&first.data.unwrap_or_default(), secret)?;
        let last = ask(wire, Authentication::SASLContinue(challenge.into()))
            .await?
            .into_sasl_response()?;
        let proof = exchange.on_client_final_message(&last.data)?;
        ensure!(proof.starts_with("v="), "its proof is wrong");
        wire.feed(Backend::Authentication(Authentication::SASLFinal(proof.into()))).await
    }
}

async fn ask(wire: &mut ServerWire, request: Authentication) -> Result<PasswordMessageFamily> {
    wire.send(Backend::Authentication(request)).await?;
    match wire::receive(wire).await? {
        Frontend::PasswordMessageFamily(answer) => Ok(answer),
        _ => bail!("it sent something other than a password"),
    }
}
