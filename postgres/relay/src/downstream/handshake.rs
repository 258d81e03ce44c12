//! From an accepted socket to a client that has logged in: TLS, then SCRAM.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use futures_util::SinkExt;
use pgwire::messages::cancel::CancelRequest;
use pgwire::messages::response::{GssEncResponse, SslResponse};
use pgwire::messages::startup::{
    Authentication, NegotiateProtocolVersion, PasswordMessageFamily, Startup,
};
use pgwire::messages::{DecodeContext, SslNegotiationMetaMessage as Negotiation};
use tokio::net::TcpStream;

use super::response::Refusal;
use super::scram::{self, Verifier};
use super::tls::Tls;
use super::wire::{self, Backend, Frontend, Io, ServerCodec, ServerWire};

/// The first byte of a TLS handshake, with which `sslnegotiation=direct` starts.
const TLS_HANDSHAKE: u8 = 0x16;

pub struct Security {
    password: Option<Verifier>,
    tls: Option<Tls>,
}

pub enum Admitted {
    Client(Box<ServerWire>, Client),
    CancelRequest(CancelRequest),
}

pub struct Client {
    /// Its `application_name`.
    pub name: String,
    pub user: String,
    /// Whether it connected with `replication=database`.
    pub database: Option<String>,
    pub peer: SocketAddr,
}

impl Security {
    pub fn new(password: Option<&str>, cert_and_key: Option<(&Path, &Path)>) -> Result<Self> {
        let tls = cert_and_key.map(|(cert, key)| Tls::new(cert, key)).transpose()?;
        Ok(Self { password: password.map(Verifier::new).transpose()?, tls })
    }

    pub async fn admit(&self, socket: TcpStream, peer: SocketAddr) -> Result<Admitted> {
        let (mut wire, tls) = self.negotiate(socket).await?;
        wire.codec_mut().0.awaiting_frontend_ssl = false;
        let startup = match wire::receive(&mut wire).await? {
            Frontend::Startup(startup) => startup,
            Frontend::CancelRequest(request) => return Ok(Admitted::CancelRequest(request)),
            _ => bail!("it sent no startup message"),
        };
        wire.codec_mut().0.awaiting_frontend_startup = false;

        let parameter = |name| startup.parameters.get(name).cloned().unwrap_or_default();
        let (name, user) = (parameter("application_name"), parameter("user"));
        let database = match parameter("replication").to_ascii_lowercase().as_str() {
            "true" | "on" | "yes" | "1" | "t" | "y" => None,
            "database" => Some(startup.parameters.get("database").unwrap_or(&user).clone()),
            _ => {
                let message = "this is a WAL relay: it takes only replication connections";
                return Refusal::new("0A000", message).end(&mut wire).await;
            }
        };
        if self.tls.is_some() && tls.is_none() && !peer.ip().to_canonical().is_loopback() {
            return Refusal::new("28000", "this relay requires TLS").end(&mut wire).await;
        }
        let extensions = startup.parameters.keys().filter(|name| name.starts_with("_pq_."));
        let extensions: Vec<_> = extensions.cloned().collect();
        if startup.protocol_number_minor > 0 || !extensions.is_empty() {
            let ours = NegotiateProtocolVersion::new(Startup::PROTOCOL_VERSION_3_0, extensions);
            wire.feed(Backend::NegotiateProtocolVersion(ours)).await?;
        }
        if let Err(cause) = self.authenticate(&mut wire, tls).await {
            let refusal =
                Refusal::new("28P01", format!("password authentication failed for user {user:?}"));
            return refusal.end(&mut wire).await.context(cause);
        }
        wire.feed(Backend::Authentication(Authentication::Ok)).await?;
        Ok(Admitted::Client(Box::new(wire), Client { name, user, database, peer }))
    }

    /// Returns the connection, and its TLS if it has any.
    async fn negotiate(&self, socket: TcpStream) -> Result<(ServerWire, Option<&Tls>)> {
        let framed =
            |socket: Box<dyn Io>| ServerWire::new(socket, ServerCodec(DecodeContext::default()));
        let mut first = [0];
        socket.peek(&mut first).await?;
        if first == [TLS_HANDSHAKE] {
            let tls =
                self.tls.as_ref().context("it started TLS, and the relay has no certificate")?;
            let (socket, named_protocol) = tls.accept(Box::new(socket)).await?;
            ensure!(named_protocol, "it started TLS directly, without ALPN");
            return Ok((framed(socket), Some(tls)));
        }
        let mut wire = framed(Box::new(socket));
        loop {
            let answer = match (wire::receive(&mut wire).await?, &self.tls) {
                (Frontend::SslNegotiation(Negotiation::PostgresSsl(_)), Some(tls)) => {
                    ensure!(
                        wire.read_buffer().is_empty(),
                        "it sent data between TLS's request and start"
                    );
                    wire.send(Backend::SslResponse(SslResponse::Accept)).await?;
                    return Ok((framed(tls.accept(wire.into_inner()).await?.0), Some(tls)));
                }
                (Frontend::SslNegotiation(Negotiation::PostgresSsl(_)), None) => {
                    Backend::SslResponse(SslResponse::Refuse)
                }
                (Frontend::SslNegotiation(Negotiation::PostgresGss(_)), _) => {
                    Backend::GssEncResponse(GssEncResponse::Refuse)
                }
                _ => return Ok((wire, None)),
            };
            wire.send(answer).await?;
        }
    }

    async fn authenticate(&self, wire: &mut ServerWire, tls: Option<&Tls>) -> Result<()> {
        let Some(verifier) = &self.password else { return Ok(()) };
        let binding = tls.and_then(|tls| tls.binding.as_deref());
        let offer = Authentication::SASL(scram::mechanisms(binding));
        let first = ask(wire, offer).await?.into_sasl_initial_response()?;
        let challenge =
            verifier.challenge(&first.auth_method, &first.data.unwrap_or_default(), binding)?;
        let last =
            ask(wire, Authentication::SASLContinue(challenge.message.clone().into())).await?;
        let proof = verifier.verify(&challenge, &last.into_sasl_response()?.data)?;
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
