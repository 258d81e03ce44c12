//! What the nodes of a cluster say to each other, and how it is framed.
//!
//! The first message of a connection says what it is for:
//!
//! | First message | Answer | Then |
//! | --- | --- | --- |
//! | [`Hello`](Message::Hello), from a standby | [`Welcome`](Message::Welcome) | The standby truncates and replies, and the stream begins. |
//! | [`Fence`](Message::Fence) | [`Report`](Message::Report) | Nothing. |
//! | [`Fetch`](Message::Fetch), from a new primary | [`Welcome`](Message::Welcome) | As for a standby, until it has the whole log. |
//!
//! Any of them may be [refused](Message::Refused). The stream has PostgreSQL's own messages, and
//! one more for what is confirmed.
//!
//! Frames have a version and a checksum, but nothing here authenticates or encrypts. Whoever can
//! connect can read the log, vote and depose a primary: let only the cluster's own nodes do so.

use crate::failover::codec::{Field, VERSION, fields};
use crate::failover::{Choice, Fence, FormatError, History, Report, Term};
use crate::limits;
use crate::lsn::Lsn;
use crate::sender::{SenderMessage, StandbyMessage};

const WHAT: &str = "message";
const LENGTH_BYTES: usize = 4;
const CHECKSUM_BYTES: usize = 4;

/// One message between nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Message<'a> {
    /// A standby asks to follow the primary.
    Hello(Hello),
    /// A node that was chosen to lead asks for the log that it must start from.
    Fetch(Hello),
    /// The answer to either.
    Welcome(Welcome),
    /// A failover asks for a promise.
    Fence(Fence),
    /// The answer to that.
    Report(Report),
    /// A failover that runs elsewhere tells the node that it has chosen.
    Lead(Choice),
    /// The answer is no, for this reason.
    Refused(String),
    /// WAL, or a keepalive. A primary must give as `wal_end` an [end](crate::SyncRep::wal_end) that
    /// it has published, however little of that WAL the message holds: standbys take it for a
    /// record's end.
    Sender(SenderMessage<'a>),
    /// A reply, or feedback.
    Standby(StandbyMessage),
    /// The primary's flush watermark.
    Confirmed(Lsn),
}

/// Who a node is, and what its durable log holds. A [`Receiver`](crate::receiver::Receiver) makes
/// it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub(crate) cluster: String,
    pub(crate) name: String,
    pub(crate) promised: Term,
    pub(crate) history: History,
    pub(crate) flushed: Lsn,
}

fields!(Hello { cluster, name, promised, history, flushed });

impl Hello {
    /// The name that the node gives, to be checked against the connection's credentials.
    pub fn name(&self) -> &str {
        &self.name
    }
}

/// The log that a node is about to be sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Welcome {
    pub(crate) cluster: String,
    /// The term on whose authority it is sent. When a log is handed on, its history lacks that
    /// term.
    pub(crate) term: Term,
    pub(crate) history: History,
    pub(crate) start: Lsn,
    pub(crate) wal_end: Lsn,
}

fields!(Welcome { cluster, term, history, start, wal_end });

impl Welcome {
    /// Where the node must truncate, and the stream begins.
    pub fn start(&self) -> Lsn {
        self.start
    }

    /// Where the log now ends.
    pub fn wal_end(&self) -> Lsn {
        self.wal_end
    }
}

impl<'a> Message<'a> {
    /// Appends it to `out`, as one frame.
    ///
    /// # Errors
    ///
    /// If it is larger than [`limits::ENCODED_BYTES`], as only WAL or a reason can be. `out` is
    /// then as it was.
    pub fn encode(&self, out: &mut Vec<u8>) -> Result<(), FormatError> {
        let start = out.len();
        out.extend([0; LENGTH_BYTES]);
        out.push(VERSION as u8);
        self.put_payload(out);
        let length = out.len() - start - LENGTH_BYTES;
        if length > limits::ENCODED_BYTES {
            out.truncate(start);
            return Err(FormatError::TooLarge(WHAT));
        }
        out[start..][..LENGTH_BYTES].copy_from_slice(&(length as u32).to_be_bytes());
        out.extend(crc32fast::hash(&out[start..]).to_be_bytes());
        Ok(())
    }

    /// Reads the frame at the front of `input`, and returns its message and its length. `None`
    /// means that more bytes are needed.
    ///
    /// # Errors
    ///
    /// If it is damaged, from a later release, or says that it is too large. End the connection.
    pub fn decode(input: &'a [u8]) -> Result<Option<(Self, usize)>, FormatError> {
        let Some(frame) = frame_length(input)?.and_then(|length| input.get(..length)) else {
            return Ok(None);
        };
        let (checked, checksum) = frame.split_at(frame.len() - CHECKSUM_BYTES);
        let is_intact = crc32fast::hash(checked).to_be_bytes() == checksum;
        let message = match checked[LENGTH_BYTES..].split_first().filter(|_| is_intact) {
            Some((&version, _)) if u32::from(version) != VERSION => {
                return Err(FormatError::UnknownVersion { what: WHAT, version: version.into() });
            }
            Some((_, payload)) => Self::from_payload(payload),
            None => None,
        };
        Ok(Some((message.ok_or(FormatError::Damaged(WHAT))?, frame.len())))
    }

    fn put_payload(&self, out: &mut Vec<u8>) {
        fn tagged(tag: u8, body: &impl Field, out: &mut Vec<u8>) {
            out.push(tag);
            body.put(out);
        }
        match self {
            Self::Hello(hello) => tagged(b'H', hello, out),
            Self::Fetch(hello) => tagged(b'G', hello, out),
            Self::Welcome(welcome) => tagged(b'W', welcome, out),
            Self::Fence(fence) => tagged(b'F', fence, out),
            Self::Report(report) => tagged(b'R', report, out),
            Self::Lead(choice) => tagged(b'L', choice, out),
            Self::Refused(reason) => tagged(b'E', reason, out),
            Self::Confirmed(lsn) => tagged(b'C', lsn, out),
            Self::Sender(message) => message.encode(out),
            Self::Standby(message) => message.encode(out),
        }
    }

    fn from_payload(payload: &'a [u8]) -> Option<Self> {
        let (tag, body) = payload.split_first()?;
        match tag {
            b'H' => Field::from_whole(body).map(Self::Hello),
            b'G' => Field::from_whole(body).map(Self::Fetch),
            b'W' => Field::from_whole(body).map(Self::Welcome),
            b'F' => Field::from_whole(body).map(Self::Fence),
            b'R' => Field::from_whole(body).map(Self::Report),
            b'L' => Field::from_whole(body).map(Self::Lead),
            b'E' => Field::from_whole(body).map(Self::Refused),
            b'C' => Field::from_whole(body).map(Self::Confirmed),
            b'w' | b'k' => SenderMessage::decode(payload).ok().map(Self::Sender),
            _ => StandbyMessage::decode(payload).ok().map(Self::Standby),
        }
    }
}

/// The length of the whole frame at the front of `input`, once enough is there to tell.
pub(crate) fn frame_length(input: &[u8]) -> Result<Option<usize>, FormatError> {
    let Some(length) = input.first_chunk() else { return Ok(None) };
    match u32::from_be_bytes(*length) as usize {
        length if length > limits::ENCODED_BYTES => Err(FormatError::TooLarge(WHAT)),
        length => Ok(Some(LENGTH_BYTES + length + CHECKSUM_BYTES)),
    }
}
