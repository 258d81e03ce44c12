//! A replication connection to a server: the primary, or a relay whose status is wanted.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Buf, Bytes};
use futures_util::SinkExt;
use pgwire::messages::data::DataRow;
use pgwire::messages::response::ErrorResponse;
use pgwire::messages::simplequery::Query;
use pgwire::messages::startup::{
    Authentication, Password, PasswordMessageFamily, SASLInitialResponse, SASLResponse, SslRequest,
    Startup,
};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use crate::conninfo::{ConnInfo, SslMode};
use crate::tls;
use crate::wire::{self, Backend, ClientCodec, ClientWire, Frontend, Io};

/// How long a server may take over a command.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Client {
    pub wire: ClientWire,
    pub server_version: String,
}

/// The columns of a one-row answer.
#[derive(Default)]
pub struct Row(Vec<Option<Bytes>>);

impl Row {
    fn decode(mut row: DataRow) -> Result<Self> {
        let column = |_| {
            let Ok(length) = usize::try_from(row.data.try_get_i32()?) else { return Ok(None) };
            ensure!(length <= row.data.len(), "a row is cut short");
            Ok(Some(row.data.split_to(length).freeze()))
        };
        (0..row.field_count).map(column).collect::<Result<_>>().map(Self)
    }

    pub fn bytes(&self, column: usize) -> Option<&[u8]> {
        self.0.get(column)?.as_deref()
    }

    pub fn parse<T: std::str::FromStr>(&self, column: usize) -> Result<T> {
        let value = self.bytes(column).and_then(|bytes| str::from_utf8(bytes).ok()?.parse().ok());
        value.with_context(|| format!("the server's answer has a bad column {column}"))
    }
}

impl Client {
    pub async fn connect(info: &ConnInfo) -> Result<Self> {
        let connect = async {
            let wire = ClientWire::with_capacity(open(info).await?, ClientCodec, 256 * 1024);
            let mut client = Self { wire, server_version: String::new() };
            client.log_in(info).await.map(|()| client)
        };
        let connected = timeout(info.timeout, connect).await.context("timed out").flatten();
        connected.with_context(|| format!("cannot connect to {} port {}", info.host, info.port))
    }

    async fn log_in(&mut self, info: &ConnInfo) -> Result<()> {
        let mut startup = Startup::new();
        let named = [
            ("user", &*info.user),
            ("application_name", &info.application_name),
            ("replication", "true"),
        ];
        let parameters =
            named.into_iter().chain(info.options.as_deref().map(|text| ("options", text)));
        startup.parameters.extend(parameters.map(|(key, value)| (key.into(), value.into())));
        self.wire.send(Frontend::Startup(startup)).await?;

        let password = || info.password.as_deref().context("it wants a password: set PGPASSWORD");
        let plain = |text| PasswordMessageFamily::Password(Password::new(text));
        // Present while the server has yet to prove that it knows the password too.
        let mut scram: Option<ScramSha256> = None;
        loop {
            let answer = match (self.receive().await?, &mut scram) {
                (Backend::Authentication(Authentication::SASL(_)), None) => {
                    let new =
                        ScramSha256::new(password()?.as_bytes(), ChannelBinding::unsupported());
                    let first = Bytes::copy_from_slice(scram.insert(new).message());
                    let first = SASLInitialResponse::new(SCRAM_SHA_256.into(), Some(first));
                    PasswordMessageFamily::SASLInitialResponse(first)
                }
                (Backend::Authentication(Authentication::SASLContinue(challenge)), Some(scram)) => {
                    scram.update(&challenge)?;
                    let last = Bytes::copy_from_slice(scram.message());
                    PasswordMessageFamily::SASLResponse(SASLResponse::new(last))
                }
                (Backend::Authentication(Authentication::SASLFinal(proof)), Some(exchange)) => {
                    exchange.finish(&proof)?;
                    scram = None;
                    continue;
                }
                (Backend::Authentication(Authentication::CleartextPassword), None) => {
                    plain(password()?.into())
                }
                (Backend::Authentication(Authentication::MD5Password(salt)), None) => plain(
                    md5_hash(info.user.as_bytes(), password()?.as_bytes(), salt[..].try_into()?),
                ),
                (
                    Backend::Authentication(Authentication::Ok) | Backend::BackendKeyData(_),
                    None,
                ) => continue,
                (Backend::ReadyForQuery(_), None) => return Ok(()),
                _ => bail!("it does not follow any supported way to authenticate"),
            };
            self.wire.send(Frontend::PasswordMessageFamily(answer)).await?;
        }
    }

    /// The next message that is not an aside. Cancel safe.
    pub async fn receive(&mut self) -> Result<Backend> {
        loop {
            match wire::receive(&mut self.wire).await? {
                Backend::ErrorResponse(error) => return Err(server_error(&error)),
                Backend::ParameterStatus(status) if status.name == "server_version" => {
                    self.server_version = status.value;
                }
                Backend::ParameterStatus(_) | Backend::NoticeResponse(_) => {}
                message => return Ok(message),
            }
        }
    }

    /// Runs a command until the server is ready again, or has started to stream.
    pub async fn query(&mut self, command: &str) -> Result<Row> {
        let run = async {
            self.wire.send(Frontend::Query(Query::new(command.into()))).await?;
            let mut row = Row::default();
            loop {
                match self.receive().await? {
                    Backend::DataRow(data) => row = Row::decode(data)?,
                    Backend::ReadyForQuery(_) | Backend::CopyBothResponse(_) => return Ok(row),
                    _ => {}
                }
            }
        };
        timeout(PATIENCE, run).await.context("timed out").flatten().context(command.to_owned())
    }

    pub async fn show(&mut self, setting: &str) -> Result<String> {
        self.query(&format!("SHOW {setting}")).await?.parse(0)
    }
}

fn server_error(error: &ErrorResponse) -> anyhow::Error {
    let message = error.fields.iter().find(|(tag, _)| *tag == b'M');
    anyhow!("the server says {:?}", message.map_or("", |(_, message)| message))
}

async fn open(info: &ConnInfo) -> Result<Box<dyn Io>> {
    if info.host.starts_with('/') && info.address.is_none() {
        let path = format!("{}/.s.PGSQL.{}", info.host, info.port);
        return Ok(Box::new(UnixStream::connect(path).await?));
    }
    let mut socket =
        TcpStream::connect((info.address.as_deref().unwrap_or(&info.host), info.port)).await?;
    socket.set_nodelay(true)?;
    if info.ssl_mode == SslMode::Disable {
        return Ok(Box::new(socket));
    }
    // Unbuffered, so that nothing sent in the clear is taken for part of the TLS session.
    socket.write_all(&[8, SslRequest::BODY_MAGIC_NUMBER].map(i32::to_be_bytes).concat()).await?;
    match socket.read_u8().await? {
        b'S' => Ok(Box::new(
            tls::connector(info)?.connect(info.host.clone().try_into()?, socket).await?,
        )),
        b'N' if info.ssl_mode == SslMode::Prefer => Ok(Box::new(socket)),
        b'N' => bail!("it does not offer TLS, which sslmode requires"),
        _ => bail!("it does not answer as PostgreSQL does"),
    }
}
