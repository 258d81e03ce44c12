//! Turns the bytes of each connection into messages, and messages into bytes.
//!
//! What arrives waits here until the link's owner asks for it. If the owner stops asking, as a standby with
//! a slow disk does, reads soon stop too, which applies back-pressure to the peer.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::time::Instant;

use super::action::{Action, Link, Request};
use crate::cluster::error::Error;
use crate::cluster::failover::codec::Version;
use crate::cluster::protocol::{Cause, Message, Refused, frame_length};
use crate::cluster::shared_bytes::SharedBytes;

/// Beyond this, a link is read only to complete the next message.
const READ_AHEAD_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Links {
    by_link: BTreeMap<Link, Connection>,
    /// Those that have had an event since the engine last had nothing to do.
    news: Vec<Link>,
    /// Those that may have output to begin.
    written: Vec<Link>,
    pub(super) actions: VecDeque<Action>,
}

#[derive(Debug)]
struct Connection {
    /// For one that the peer dialled, `None` until its first message.
    version: Option<Version>,
    is_dialling: bool,
    /// The bytes from `decoded` on are still to be decoded.
    input: Vec<u8>,
    decoded: usize,
    is_receiving: bool,
    heard_at: Instant,
    output: Option<SharedBytes>,
    is_sending: bool,
    /// It is reported after the messages that came before it.
    failure: Option<io::Error>,
    has_news: bool,
}

impl Links {
    pub(super) fn dial(
        &mut self,
        request: Request,
        link: Link,
        node: &str,
        version: Version,
        now: Instant,
    ) {
        let connection =
            Connection { version: Some(version), is_dialling: true, ..Connection::new(now) };
        self.by_link.insert(link, connection);
        self.actions.push_back(Action::Dial { request, link, node: node.to_ascii_lowercase() });
    }

    pub(super) fn accept(&mut self, link: Link, now: Instant) {
        self.by_link.insert(link, Connection::new(now));
        self.connected(link, now);
    }

    pub(super) fn connected(&mut self, link: Link, now: Instant) {
        self.on_event(link, |connection| {
            (connection.is_dialling, connection.heard_at) = (false, now)
        });
    }

    pub(super) fn received(&mut self, link: Link, bytes: &[u8], now: Instant) {
        if bytes.is_empty() {
            return self
                .broken(link, io::Error::new(ErrorKind::UnexpectedEof, "the peer closed it"));
        }
        self.on_event(link, |connection| {
            connection.input.drain(..std::mem::take(&mut connection.decoded));
            // One huge message should not keep its memory for as long as the link lasts.
            if connection.input.is_empty() {
                connection.input.shrink_to(2 * READ_AHEAD_BYTES);
            }
            connection.input.extend_from_slice(bytes);
            (connection.is_receiving, connection.heard_at) = (false, now);
        });
    }

    pub(super) fn sent(&mut self, link: Link) {
        self.on_event(link, |connection| connection.is_sending = false);
    }

    pub(super) fn broken(&mut self, link: Link, error: io::Error) {
        self.on_event(link, |connection| _ = connection.failure.get_or_insert(error));
    }

    fn on_event(&mut self, link: Link, change: impl FnOnce(&mut Connection)) {
        let Some(connection) = self.by_link.get_mut(&link) else { return };
        change(connection);
        if !std::mem::replace(&mut connection.has_news, true) {
            self.news.push(link);
        }
        if connection.output.is_some() {
            self.written.push(link);
        }
        // This comes before the engine next acts, so all that has arrived shares one append.
        if connection.input.len() - connection.decoded < READ_AHEAD_BYTES && connection.begin_read()
        {
            self.actions.push_back(Action::Receive(link));
        }
    }

    pub(super) fn news(&self) -> &[Link] {
        &self.news
    }

    pub(super) fn is_open(&self, link: Link) -> bool {
        self.by_link.contains_key(&link)
    }

    pub(super) fn has_news(&self, link: Link) -> bool {
        self.by_link[&link].has_news
    }

    /// When bytes last arrived, whether or not they completed a message.
    pub(super) fn heard_at(&self, link: Link) -> Instant {
        self.by_link[&link].heard_at
    }

    /// How much has arrived, and has yet to be decoded.
    pub(super) fn backlog(&self, link: Link) -> usize {
        let connection = &self.by_link[&link];
        connection.input.len() - connection.decoded
    }

    pub(super) fn version(&self, link: Link) -> Version {
        self.by_link[&link].version.unwrap_or(Version::One)
    }

    /// Whether all earlier output has been handed to the network.
    pub(super) fn is_drained(&self, link: Link) -> bool {
        let connection = &self.by_link[&link];
        !connection.is_sending && connection.output.is_none()
    }

    /// The next message, if all of it has arrived. After an error, the link must be closed.
    pub(super) fn next_message(&mut self, link: Link) -> Result<Option<Message<'_>>, Error> {
        let connection = self.by_link.get_mut(&link).expect("only its owner closes a link");
        let Some(length) = frame_length(&connection.input[connection.decoded..])? else {
            if connection.begin_read() {
                self.actions.push_back(Action::Receive(link));
            }
            return connection.failure.take().map_or(Ok(None), |error| Err(error.into()));
        };
        let frame = &connection.input[connection.decoded..][..length];
        connection.decoded += length;
        let (version, message) = Message::decode(frame)?;
        connection.version.get_or_insert(version);
        Ok(Some(message))
    }

    pub(super) fn send(&mut self, link: Link, message: &Message<'_>) {
        let version = self.version(link);
        self.output(link)
            .get_or_insert_default()
            .extend_with(|output| message.encode(version, output));
    }

    /// For frames of the link's version. They are copied only if other output goes with them.
    pub(super) fn send_frames(&mut self, link: Link, frames: &SharedBytes) {
        match self.output(link) {
            Some(output) => output.extend_with(|output| output.extend_from_slice(frames)),
            nothing => *nothing = Some(frames.clone()),
        }
    }

    fn output(&mut self, link: Link) -> &mut Option<SharedBytes> {
        let connection = self.by_link.get_mut(&link).expect("only its owner closes a link");
        if connection.output.is_none() {
            self.written.push(link);
        }
        &mut connection.output
    }

    /// Begins the writes, so that all that was sent to a link since the last call goes in one.
    pub(super) fn flush(&mut self) {
        for link in self.written.drain(..) {
            let Some(connection) = self.by_link.get_mut(&link) else { continue };
            if let Some(output) =
                connection.output.take_if(|_| !connection.is_dialling && !connection.is_sending)
            {
                connection.is_sending = true;
                self.actions.push_back(Action::Send(link, output));
            }
        }
        for link in self.news.drain(..) {
            self.by_link.get_mut(&link).into_iter().for_each(|it| it.has_news = false);
        }
    }

    /// Closes the link. If there is an error, and the peer may be listening, it is told why.
    pub(super) fn close(&mut self, link: Link, why: Option<&Error>) {
        let is_heard = !matches!(why, Some(Error::Connection(_) | Error::PeerRefused(_)));
        if let Some(why) = why.filter(|_| is_heard) {
            self.send(
                link,
                &Message::Refused(Refused { reason: why.to_string(), cause: cause(why) }),
            );
        }
        let connection = self.by_link.remove(&link).filter(|it| is_heard && !it.is_dialling);
        self.actions.push_back(Action::Close(
            link,
            connection.and_then(|it| it.output).unwrap_or_default(),
        ));
    }

    pub(super) fn close_all(&mut self, why: &Error) {
        while let Some((&link, _)) = self.by_link.first_key_value() {
            self.close(link, Some(why));
        }
    }
}

impl Connection {
    fn new(now: Instant) -> Self {
        Self {
            version: None,
            is_dialling: false,
            input: Vec::new(),
            decoded: 0,
            is_receiving: false,
            heard_at: now,
            output: None,
            is_sending: false,
            failure: None,
            has_news: false,
        }
    }

    /// Returns whether the caller must ask for a read.
    fn begin_read(&mut self) -> bool {
        !self.is_dialling
            && self.failure.is_none()
            && !std::mem::replace(&mut self.is_receiving, true)
    }
}

fn cause(error: &Error) -> Cause {
    match error {
        Error::Promised(term) => Cause::Promised(*term),
        Error::RecordWentBack => Cause::RecordWentBack,
        Error::MustRebuild(_) | Error::NameInUse(_) => Cause::MustRebuild,
        _ => Cause::Other,
    }
}
