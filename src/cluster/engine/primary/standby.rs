//! The stream to one standby. Its [`Sender`] decides what is sent, and counts its replies.
//!
//! Where a commit takes only microseconds, most of that goes on system calls for its messages. A
//! standby whose last reply came after the commit was confirmed is then *spare*, and gets its WAL in
//! fewer and larger messages. If the others fall behind, its next reply confirms something, and it is
//! spare no more.

use std::ops::Range;
use std::task::{Poll, Waker};
use std::time::Instant;

use super::tail::Tail;
use crate::cluster::engine::action::Link;
use crate::cluster::engine::local::{Local, refusal_in};
use crate::cluster::engine::outside::{Deadline, Outside};
use crate::cluster::engine::reader::Read;
use crate::cluster::error::Error;
use crate::cluster::failover::Id;
use crate::cluster::failover::codec::Version;
use crate::cluster::protocol::{Hello, Message, NO_TIME, Piece, Readiness, Welcome};
use crate::coordinator::SyncRep;
use crate::level::Level;
use crate::lsn::Lsn;
use crate::sender::{Disconnect, Output, Sender, SenderMessage, StandbyMessage, Step, Timestamp};
use crate::standby::State;

#[derive(Debug)]
pub(super) struct Standby {
    pub(super) link: Link,
    /// In ASCII lower case.
    pub(super) name: String,
    /// `None` if it has said hello in version 1.
    pub(super) run: Option<Id>,
    pub(super) speaks_latest_version: bool,
    sender: Sender,
    /// The sender is polled again only after news, after this, or once the WAL is beyond `wal_end`.
    sender_due: Deadline,
    wal_end: Lsn,
    /// The end of the WAL at its welcome.
    inherited: Lsn,
    /// What its state machine must have applied, to count as caught up.
    to_apply: Lsn,
    has_replied: bool,
    read: Option<Read>,
    pub(super) sent: Lsn,
    /// How far it has been told that the log is confirmed, and when we last sent it WAL or that position.
    told: Lsn,
    told_at: Instant,
    pub(super) is_spare: bool,
    /// Version 1 has no probes and no heartbeats.
    is_probed: bool,
    probes: u64,
    echoed: u64,
    /// Only an echo shows that it hears us. Its requests for read barriers would keep coming even if it did
    /// not.
    echoed_at: Instant,
    /// The number of its last read barrier that no round has taken yet, and of the last that one has.
    barrier: Option<u64>,
    barrier_in_round: Option<u64>,
    /// The probe that it has been sent for the round under way.
    round_probe: Option<u64>,
    /// As its last echo said.
    pub(super) readiness: Readiness,
    pub(super) needs_overview: bool,
    /// Why it has not taken over, when it was invited to.
    pub(super) decline: Option<String>,
}

impl Standby {
    pub(super) fn welcome(
        outside: &mut Outside,
        local: &Local,
        rep: &SyncRep,
        link: Link,
        hello: &Hello,
    ) -> Result<Self, Error> {
        let mut sender =
            Sender::new(rep, crate::Standby::new(&hello.name), outside.config.for_sender())?;
        let start = sender.start_from_history(
            &hello.history,
            hello.flushed,
            hello.promised,
            outside.now,
        )?;
        outside
            .links
            .send(link, &Message::Welcome(Welcome::of(local.state(), start, rep.wal_end())));
        Ok(Self {
            link,
            name: hello.name.to_ascii_lowercase(),
            run: hello.runs.latest(),
            speaks_latest_version: outside.links.version(link) == Version::LATEST,
            sender,
            sender_due: Some(outside.now),
            wal_end: Lsn::ZERO,
            inherited: rep.wal_end(),
            to_apply: hello.applied.map_or(Lsn::ZERO, |_| local.applied),
            has_replied: false,
            read: None,
            sent: start,
            told: Lsn::ZERO,
            told_at: outside.now,
            is_spare: false,
            is_probed: outside.links.version(link) > Version::One,
            probes: 0,
            echoed: 0,
            echoed_at: outside.now,
            barrier: None,
            barrier_in_round: None,
            round_probe: None,
            readiness: Readiness::default(),
            needs_overview: true,
            decline: None,
        })
    }

    pub(super) fn flushed(&self) -> Lsn {
        self.sender.handle().snapshot().positions().get(Level::Flush)
    }

    /// Whether it is not rebuilding, has loaded any base, and is close enough not to hold commits up.
    pub(super) fn has_caught_up(&self) -> bool {
        let snapshot = self.sender.handle().snapshot();
        self.has_replied
            && snapshot.state() == State::Streaming
            && snapshot.positions().get(Level::Flush) >= self.inherited
            && snapshot.positions().get(Level::Apply) >= self.to_apply
    }

    pub(super) fn is_voting(&self) -> bool {
        self.has_replied && self.sender.handle().snapshot().state() == State::Streaming
    }

    pub(super) fn is_probed(&self) -> bool {
        self.is_probed
    }

    /// One that sends no heartbeats counts as heard for as long as it is connected.
    pub(super) fn heard_at(&self, outside: &Outside) -> Instant {
        if self.is_probed { self.echoed_at } else { outside.now }
    }

    pub(super) fn is_silent(&self, outside: &Outside) -> bool {
        outside.now.duration_since(self.heard_at(outside)) >= outside.config.presence()
    }

    /// When the read of the log that it waits for began.
    pub(super) fn reading_since(&self) -> Option<Instant> {
        self.read.as_ref().map(|read| read.since)
    }

    pub(super) fn wants_round(&self) -> bool {
        self.barrier.is_some()
    }

    pub(super) fn join_round(&mut self) {
        (self.barrier_in_round, self.round_probe) = (self.barrier.take(), None);
    }

    /// Returns whether it has echoed a probe that was sent since the round began (rule 17).
    pub(super) fn poll_round(&mut self, outside: &mut Outside) -> bool {
        if self.round_probe.is_none() && self.is_probed {
            self.round_probe = Some(self.probe(outside));
        }
        self.round_probe.is_some_and(|probe| self.has_echoed(probe))
    }

    pub(super) fn end_round(&mut self, outside: &mut Outside, position: Lsn) {
        if let Some(number) = self.barrier_in_round.take() {
            outside.links.send(self.link, &Message::BarrierAt(number, position));
            // Its readers now wait for that WAL.
            self.is_spare = false;
        }
    }

    /// Asks for a sign of life. Unlike a reply, the echo cannot have been sent before the probe.
    pub(super) fn probe(&mut self, outside: &mut Outside) -> u64 {
        self.probes += 1;
        outside.links.send(self.link, &Message::Probe(self.probes));
        self.probes
    }

    pub(super) fn has_echoed(&self, probe: u64) -> bool {
        self.echoed >= probe
    }

    /// Counts its replies, which releases the commits that they confirm.
    pub(super) fn listen(&mut self, outside: &mut Outside, local: &mut Local) -> Result<(), Error> {
        while let Some(message) = outside.links.next_message(self.link)? {
            match message {
                Message::Standby(message) => {
                    let latest = Timestamp::from_micros(Version::LATEST as i64);
                    self.speaks_latest_version |=
                        matches!(message, StandbyMessage::Reply { time, .. } if time >= latest);
                    let (flushed, confirmed) =
                        (self.flushed(), self.sender.handle().rep().watermark(Level::Flush));
                    self.sender.receive(message, outside.now)?;
                    self.has_replied = true;
                    if self.flushed() > flushed {
                        self.is_spare = self.flushed() <= confirmed;
                    }
                }
                Message::Echo(probe, readiness) if probe <= self.probes => {
                    (self.echoed, self.echoed_at, self.readiness) = (probe, outside.now, readiness)
                }
                Message::Barrier(number) => self.barrier = Some(number),
                Message::Declined(why) => self.decline = Some(why),
                other => {
                    let refused = refusal_in(other)?;
                    return Err(local.heed(outside, refused));
                }
            }
        }
        Ok(())
    }

    pub(super) fn speak(
        &mut self,
        outside: &mut Outside,
        local: &Local,
        tail: &Tail,
        is_chatty: bool,
    ) -> Result<(), Error> {
        let wal_end = self.sender.handle().rep().wal_end();
        let is_little =
            (1..outside.config.send_bytes as u64).contains(&(wal_end.get() - self.sent.get()));
        let is_held_back = self.is_spare && is_chatty && is_little && self.read.is_none();
        if is_held_back
            && !outside.has_passed(self.told_at.checked_add(outside.config.confirmation_delay))
        {
            self.sender_due = Some(outside.now);
            return Ok(());
        }
        if std::mem::replace(&mut self.wal_end, wal_end) < wal_end
            || outside.links.has_news(self.link)
            || outside.has_passed(self.sender_due)
        {
            self.poll_sender(outside, local, tail)?;
        }
        if let Some(read) = &mut self.read {
            if let Poll::Ready(end) = read.poll_send(outside, &local.disk, self.link)? {
                (self.sent, self.read) = (end, None);
                self.sender.sent(end);
                self.tell_confirmed(outside, local);
            }
        } else if self.told < local.confirmed.min(self.sent)
            && outside.links.is_drained(self.link)
            && outside.has_passed(self.told_at.checked_add(outside.config.confirmation_delay))
        {
            self.tell_confirmed(outside, local);
        }
        Ok(())
    }

    fn poll_sender(
        &mut self,
        outside: &mut Outside,
        local: &Local,
        tail: &Tail,
    ) -> Result<(), Error> {
        loop {
            let is_ready = self.read.is_none() && outside.links.is_drained(self.link);
            let output = if is_ready { Output::Ready } else { Output::Blocked };
            // Nothing but the engine publishes WAL, so the sender needs no waker.
            match self.sender.poll(outside.now, output, Waker::noop()) {
                Step::Send(Range { start, .. }) if tail.from(start).next().is_none() => {
                    let synced = start..self.sender.handle().rep().durable_end();
                    self.read = Some(Read::new(outside, synced, local.disk.generation()));
                }
                Step::Send(Range { start, .. }) => {
                    let limit = Lsn::new(start.get() + outside.config.send_bytes as u64);
                    for piece in tail.from(start).take_while(|piece| piece.span.end <= limit) {
                        self.send_piece(outside, piece);
                    }
                    self.sender.sent(self.sent);
                }
                Step::Keepalive { position, reply_requested } => {
                    let keepalive =
                        SenderMessage::Keepalive { position, time: NO_TIME, reply_requested };
                    outside.links.send(self.link, &Message::Sender(keepalive));
                }
                Step::Sleep(deadline) => {
                    self.sender_due = deadline;
                    outside.must_repeat |= outside.has_passed(deadline);
                    return Ok(());
                }
                Step::Disconnect(Disconnect::Stopped) | Step::EndOfStream => {
                    return Err(Error::NotPrimary);
                }
                Step::Disconnect(why) => return Err(why.into()),
            }
        }
    }

    fn send_piece(&mut self, outside: &mut Outside, piece: &Piece) {
        let Piece { ref span, wal_end, confirmed, version, ref frames } = *piece;
        if span.start == self.sent && version == outside.links.version(self.link) {
            outside.links.send_frames(self.link, frames);
            self.told = self.told.max(confirmed);
        } else {
            let (start, data) =
                (self.sent, &piece.wal()[(self.sent.get() - span.start.get()) as usize..]);
            outside.links.send(
                self.link,
                &Message::Sender(SenderMessage::Wal { start, wal_end, time: NO_TIME, data }),
            );
        }
        (self.sent, self.told_at) = (span.end, outside.now);
    }

    fn tell_confirmed(&mut self, outside: &mut Outside, local: &Local) {
        self.told_at = outside.now;
        if std::mem::replace(&mut self.told, local.confirmed) < local.confirmed {
            outside.links.send(self.link, &Message::Confirmed(local.confirmed));
        }
    }

    pub(super) fn hang_up(self, outside: &mut Outside, why: Error) {
        self.read.iter().for_each(|read| read.abandon(outside));
        outside.hang_up(self.link, Err(why));
        // Under `FIRST`, its leaving may have confirmed more.
        outside.must_repeat = true;
    }
}
