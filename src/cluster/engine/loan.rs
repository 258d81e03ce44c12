//! Both ends of borrowing WAL, to [mend](super::mender) a log.
//!
//! Within their common prefix two logs have the same bytes, whatever their nodes' roles and promises.
//! So any node may lend, even from WAL that it has set aside itself.

use std::task::{Poll, ready};
use std::time::Instant;

use super::action::Link;
use super::local::{Local, refusal_in};
use super::outside::Outside;
use super::reader::Read;
use crate::cluster::damage::Damage;
use crate::cluster::error::Error;
use crate::cluster::protocol::{Hello, Message};
use crate::lsn::Lsn;

#[derive(Debug)]
pub(super) struct Borrower {
    pub(super) link: Link,
    /// The position, the generation of our log, and the time.
    asked: Option<(Lsn, u64, Instant)>,
    /// The peer has nothing from here on.
    declined: Option<Lsn>,
}

impl Borrower {
    pub(super) fn new(link: Link) -> Self {
        Self { link, asked: None, declined: None }
    }

    pub(super) fn is_needed(&self, local: &Local) -> bool {
        local.disk.may_be_mended() || self.asked.is_some()
    }

    /// Is ready while there is nothing to ask this peer for, and no answer is on its way.
    pub(super) fn poll(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
    ) -> Poll<Result<(), Error>> {
        while let Some(message) = outside.links.next_message(self.link)? {
            match (message, self.asked.take(), &mut local.mender) {
                (Message::Lent([]), Some((start, ..)), _) => self.declined = Some(start),
                (Message::Lent(wal), Some((start, generation, _)), mender) => {
                    if let Some(mender) =
                        mender.as_mut().filter(|_| generation == local.disk.generation())
                    {
                        mender.take(&mut local.disk, start, wal);
                    }
                }
                (other, ..) => {
                    let refused = refusal_in(other)?;
                    return Poll::Ready(Err(local.heed(outside, refused)));
                }
            }
        }
        match (self.asked, local.mender.as_ref().map(|mender| mender.wanted())) {
            (Some((.., since)), _) => {
                outside.check_timeout(since.max(outside.links.heard_at(self.link)))?
            }
            (None, _) if !local.disk.may_be_mended() => return Poll::Ready(Ok(())),
            (None, None | Some(None)) => {}
            (None, Some(wanted)) if wanted == self.declined => return Poll::Ready(Ok(())),
            (None, Some(Some(start))) => {
                let hello = Hello { flushed: local.disk.held_end(), ..*local.hello() };
                outside.links.send(self.link, &Message::Borrow(start, hello.into()));
                (self.asked, outside.must_repeat) =
                    (Some((start, local.disk.generation(), outside.now)), true);
            }
        }
        Poll::Pending
    }
}

/// The answer to one request.
#[derive(Debug)]
pub(super) struct Lender {
    start: Lsn,
    hello: Box<Hello>,
    /// It is halved whenever a read meets damage of our own.
    most_bytes: u64,
    read: Option<Read>,
}

impl Lender {
    pub(super) fn new(outside: &Outside, start: Lsn, hello: Box<Hello>) -> Self {
        Self { start, hello, most_bytes: outside.config.send_bytes as u64, read: None }
    }

    pub(super) fn poll(
        &mut self,
        outside: &mut Outside,
        local: &Local,
        link: Link,
    ) -> Poll<Result<(), Error>> {
        let (Self { start, hello, most_bytes, read }, disk) = (self, &local.disk);
        let wal = loop {
            let shared =
                hello.history.common_prefix(hello.flushed, &local.state().history, disk.held_end());
            let range = *start..shared.min(Lsn::new(start.get().saturating_add(*most_bytes)));
            let attempt = match read {
                Some(read) => read,
                None if range.is_empty() => break Vec::new(),
                None => read.insert(Read::new(outside, range.clone(), disk.generation())),
            };
            let outcome = ready!(attempt.poll(outside, disk));
            read.take().inspect(|read| read.abandon(outside));
            match outcome {
                Ok(wal) => break wal,
                Err(Error::Trimmed { .. }) => break Vec::new(),
                Err(Error::LogChanged) => {}
                Err(Error::Read(error)) if Damage::of(&error).is_some() => {
                    *most_bytes = range.end.get().saturating_sub(start.get()) / 2;
                }
                Err(error) => return Poll::Ready(Err(error)),
            }
        };
        outside.links.send(link, &Message::Lent(&wal));
        Poll::Ready(Ok(()))
    }

    pub(super) fn abandon(&self, outside: &mut Outside) {
        self.read.iter().for_each(|read| read.abandon(outside));
    }
}
