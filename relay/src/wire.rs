//! PostgreSQL's messages on a socket: pgwire's codecs, with limits of our own.

use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use pgwire::messages::copy::CopyData;
use pgwire::messages::{DecodeContext, ProtocolVersion};
pub use pgwire::messages::{PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend};
use syncrep::sender::Timestamp;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::codec::{Decoder, Encoder, Framed};

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Our end of a standby's connection.
pub type ServerWire = Framed<Box<dyn Io>, ServerCodec>;
/// Our end of a connection to a server.
pub type ClientWire = Framed<Box<dyn Io>, ClientCodec>;

/// Nothing that a replication client says is long.
const LONGEST_FROM_CLIENT: u32 = 10_000;
/// Eight times the largest chunk of WAL, which leaves room for the status of many standbys.
const LONGEST_FROM_SERVER: u32 = 1 << 20;

pub struct ServerCodec(pub DecodeContext);

impl Decoder for ServerCodec {
    type Item = Frontend;
    type Error = anyhow::Error;

    fn decode(&mut self, bytes: &mut BytesMut) -> Result<Option<Frontend>> {
        check_length(bytes, usize::from(!self.0.awaiting_frontend_startup), LONGEST_FROM_CLIENT)?;
        Ok(Frontend::decode(bytes, &self.0)?)
    }
}

impl Encoder<Backend> for ServerCodec {
    type Error = anyhow::Error;

    fn encode(&mut self, message: Backend, bytes: &mut BytesMut) -> Result<()> {
        Ok(message.encode(bytes)?)
    }
}

pub struct ClientCodec;

impl Decoder for ClientCodec {
    type Item = Backend;
    type Error = anyhow::Error;

    fn decode(&mut self, bytes: &mut BytesMut) -> Result<Option<Backend>> {
        check_length(bytes, 1, LONGEST_FROM_SERVER)?;
        Ok(Backend::decode(bytes, &DecodeContext::new(ProtocolVersion::PROTOCOL3_0))?)
    }
}

impl Encoder<Frontend> for ClientCodec {
    type Error = anyhow::Error;

    fn encode(&mut self, message: Frontend, bytes: &mut BytesMut) -> Result<()> {
        Ok(message.encode(bytes)?)
    }
}

/// Refuses a message by its header, before any of it is buffered.
fn check_length(bytes: &[u8], offset: usize, limit: u32) -> Result<()> {
    let header = bytes.get(offset..).and_then(<[u8]>::first_chunk);
    let length = header.map_or(0, |header| u32::from_be_bytes(*header));
    ensure!(length <= limit, "a message of {length} bytes is over the limit of {limit}");
    Ok(())
}

pub async fn receive<C: Decoder<Error = anyhow::Error>>(
    wire: &mut Framed<Box<dyn Io>, C>,
) -> Result<C::Item> {
    wire.next().await.context("the connection was closed")?
}

pub fn copy_data(encode: impl FnOnce(&mut Vec<u8>)) -> CopyData {
    let mut payload = Vec::new();
    encode(&mut payload);
    CopyData::new(Bytes::from(payload))
}

pub fn now() -> Timestamp {
    SystemTime::now().into()
}
