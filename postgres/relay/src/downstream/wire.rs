//! PostgreSQL's messages on a socket: pgwire's codecs, with limits of our own.

use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use pgwire::messages::DecodeContext;
use pgwire::messages::copy::CopyData;
pub use pgwire::messages::{PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend};
use syncrep::sender::{SenderMessage, Timestamp};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::codec::{Decoder, Encoder, Framed};

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Our end of a standby's connection.
pub type ServerWire = Framed<Box<dyn Io>, ServerCodec>;

/// Nothing that a replication client says is long.
const LONGEST_FROM_CLIENT: u32 = 10_000;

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

/// Refuses a message by its header, before any of it is buffered.
fn check_length(bytes: &[u8], offset: usize, limit: u32) -> Result<()> {
    let header = bytes.get(offset..).and_then(<[u8]>::first_chunk);
    let length = header.map_or(0, |header| u32::from_be_bytes(*header));
    ensure!(length <= limit, "a message of {length} bytes is over the limit of {limit}");
    Ok(())
}

pub async fn receive(wire: &mut ServerWire) -> Result<Frontend> {
    wire.next().await.context("the connection was closed")?
}

/// `message` is given the time.
pub fn copy_data<'a>(message: impl FnOnce(Timestamp) -> SenderMessage<'a>) -> Backend {
    let mut payload = Vec::new();
    message(SystemTime::now().into()).encode(&mut payload);
    Backend::CopyData(CopyData::new(Bytes::from(payload)))
}
