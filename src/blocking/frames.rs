//! Messages on a socket. docs/formats.md gives their layout.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use super::{Config, Error};
use crate::lsn::Lsn;
use crate::sender::{SenderMessage, StandbyMessage};

const VERSION: u8 = 1;
const LENGTH_BYTES: usize = 4;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Message<'a> {
    /// A standby's first message. `tail` is the last bytes of its log, which ends at `end`.
    Hello {
        name: &'a str,
        end: Lsn,
        tail: &'a [u8],
    },
    Standby(StandbyMessage),
    Sender(SenderMessage<'a>),
    /// The server is shutting down, and the standby has all the WAL.
    Done,
    Refused(&'a str),
}

impl<'a> Message<'a> {
    fn encode(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Hello { name, end, tail } => {
                let (end, name_bytes) =
                    (end.get().to_be_bytes(), (name.len() as u16).to_be_bytes());
                out.extend(
                    [&[b'S', VERSION][..], &end, &name_bytes, name.as_bytes(), tail].concat(),
                );
            }
            Self::Standby(message) => message.encode(out),
            Self::Sender(message) => message.encode(out),
            Self::Done => out.push(b'c'),
            Self::Refused(why) => out.extend([b"E", why.as_bytes()].concat()),
        }
    }

    fn decode(payload: &'a [u8]) -> Option<Self> {
        match payload {
            [b'S', VERSION, rest @ ..] => {
                let (&end, rest) = rest.split_first_chunk()?;
                let (&name_bytes, rest) = rest.split_first_chunk()?;
                let (name, tail) = rest.split_at_checked(u16::from_be_bytes(name_bytes).into())?;
                let (name, end) = (std::str::from_utf8(name).ok()?, u64::from_be_bytes(end));
                (tail.len() as u64 <= end).then_some(Self::Hello { name, end: end.into(), tail })
            }
            [b'r' | b'h', ..] => StandbyMessage::decode(payload).ok().map(Self::Standby),
            [b'w' | b'k', ..] => SenderMessage::decode(payload).ok().map(Self::Sender),
            [b'c'] => Some(Self::Done),
            [b'E', why @ ..] => std::str::from_utf8(why).ok().map(Self::Refused),
            _ => None,
        }
    }

    /// Writes it whole. `scratch` is only there to be reused.
    pub(super) fn send(&self, mut socket: &TcpStream, scratch: &mut Vec<u8>) -> Result<(), Error> {
        scratch.resize(LENGTH_BYTES, 0);
        self.encode(scratch);
        let length = (scratch.len() - LENGTH_BYTES) as u32;
        scratch[..LENGTH_BYTES].copy_from_slice(&length.to_be_bytes());
        socket.write_all(scratch).map_err(|error| {
            if is_timeout(&error) { timed_out() } else { Error::Connection(error) }
        })
    }
}

/// Refuses an untrusted peer. Sets the read timeout to `patience`, and the write timeout from `config`.
pub(super) fn prepare(
    socket: &TcpStream,
    config: &Config,
    patience: Option<Duration>,
) -> Result<(), Error> {
    check_peer(socket.peer_addr().map_err(Error::Connection)?, config)?;
    (socket.set_nonblocking(false))
        .and_then(|()| socket.set_nodelay(true))
        .and_then(|()| socket.set_read_timeout(patience))
        .and_then(|()| socket.set_write_timeout(config.timeout))
        .map_err(Error::Connection)
}

fn check_peer(peer: SocketAddr, config: &Config) -> Result<(), Error> {
    let is_trusted = config.trusts_network || peer.ip().to_canonical().is_loopback();
    if is_trusted { Ok(()) } else { Err(Error::Untrusted(peer)) }
}

/// What has arrived on a socket. A frame that is larger than the buffer is an error.
pub(super) struct Input {
    buffer: Box<[u8]>,
    /// The bytes in `decoded..filled` are still to be decoded.
    decoded: usize,
    filled: usize,
}

impl Input {
    pub(super) fn new(bytes: usize) -> Self {
        Self { buffer: vec![0; bytes].into(), decoded: 0, filled: 0 }
    }

    /// Reads once. Returns whether anything came before the socket's timeout.
    pub(super) fn fill(&mut self, mut socket: &TcpStream) -> Result<bool, Error> {
        self.buffer.copy_within(self.decoded..self.filled, 0);
        (self.decoded, self.filled) = (0, self.filled - self.decoded);
        loop {
            match socket.read(&mut self.buffer[self.filled..]) {
                Ok(0) => return Err(broken(ErrorKind::UnexpectedEof, "the peer closed it")),
                Ok(bytes) => break self.filled += bytes,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if is_timeout(&error) => return Ok(false),
                Err(error) => return Err(Error::Connection(error)),
            }
        }
        Ok(true)
    }

    /// Where the next frame ends, if all of it has arrived.
    fn frame_end(&self) -> Result<Option<usize>, Error> {
        let arrived = &self.buffer[self.decoded..self.filled];
        let Some((&length, payload)) = arrived.split_first_chunk() else { return Ok(None) };
        match u32::from_be_bytes(length) as usize {
            length if length > self.buffer.len() - LENGTH_BYTES => Err(unexpected()),
            length => Ok((length <= payload.len()).then_some(self.decoded + LENGTH_BYTES + length)),
        }
    }

    /// The next message, if all of it has arrived.
    pub(super) fn next(&mut self) -> Result<Option<Message<'_>>, Error> {
        let Some(end) = self.frame_end()? else { return Ok(None) };
        let start = std::mem::replace(&mut self.decoded, end) + LENGTH_BYTES;
        Message::decode(&self.buffer[start..end]).map(Some).ok_or_else(unexpected)
    }

    /// Waits for the next message, for as long as bytes keep coming.
    pub(super) fn receive(&mut self, socket: &TcpStream) -> Result<Message<'_>, Error> {
        while self.frame_end()?.is_none() {
            if !self.fill(socket)? {
                return Err(timed_out());
            }
        }
        self.next()?.ok_or_else(unexpected)
    }
}

/// Unix reports a socket's timeout as `WouldBlock`, and Windows as `TimedOut`.
fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
}

pub(super) fn timed_out() -> Error {
    broken(ErrorKind::TimedOut, "the peer did not respond in time")
}

pub(super) fn unexpected() -> Error {
    broken(ErrorKind::InvalidData, "the peer does not speak version 1 of syncrep's WAL stream")
}

fn broken(kind: ErrorKind, why: &str) -> Error {
    Error::Connection(io::Error::new(kind, why))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_is_trusted_by_default() {
        let trusting = Config::default().trust_network(true);
        for (peer, is_loopback) in [
            ("127.0.0.2:1", true),
            ("[::1]:1", true),
            ("[::ffff:127.0.0.1]:1", true),
            ("192.0.2.1:1", false),
            ("[2001:db8::1]:1", false),
        ] {
            let peer = peer.parse().unwrap();
            assert_eq!(check_peer(peer, &Config::default()).is_ok(), is_loopback, "{peer}");
            assert!(check_peer(peer, &trusting).is_ok());
        }
    }
}
