//! The states of a sender, from startup to stopping.
//!
//! ```text
//! Startup --start--> Catchup --has sent what there was--> Streaming --stop--> Stopping
//!    ^------------------'---------------reset----------------'
//! ```
//!
//! Each poll takes the first of these that applies: disconnect, send a keepalive that is due, offer
//! unsent WAL, end a bounded stream, sleep.
//!
//! # Invariants
//!
//! - A sender never sleeps with skipped WAL that is neither announced nor acknowledged. Nor does it
//!   sleep past the time to ask for a reply that a commit may be waiting for (`prompt.rs`).
//! - Every poll leaves its waker with the coordinator, so it is woken whenever more WAL may be sent
//!   (`sendable.rs`), and when a standby that owes a reply gets a vote.
//! - The positions in its keepalives never go back, nor below where the standby resumed.
//! - Once the connection must end, the standby has no vote.

use std::task::Waker;
use std::time::Instant;

use super::sendable::Sendable;
use super::stream::{Due, Resumed, Situation, Stream, Truncation};
use super::{Config, Disconnect, Output, StandbyMessage, Step};
use crate::activity::{Activity, Feedback};
use crate::coordinator::{SenderHandle, StandingWatch, SyncRep};
use crate::decide::Quorum;
use crate::level::Positions;
use crate::lsn::Lsn;
use crate::standby::{Kind, Standby, State};
use crate::walsnd::{Evidence, RegisterError};

/// Runs one standby's connection, and owns its WalSnd slot. See the [module](super).
///
/// ```
/// # use std::{task::Waker, time::Instant};
/// # use syncrep::sender::{Config, Output, Sender, StandbyMessage, Step};
/// # use syncrep::{Level, Lsn, Positions, Standby, SyncRep};
/// let (end, now) = (Lsn::new(100), Instant::now());
/// let rep = SyncRep::new("a".parse()?, end, 4)?;
/// let mut sender = Sender::new(&rep, Standby::new("a"), Config::default())?;
/// sender.start(Lsn::ZERO, now)?;
/// while let Step::Send(range) = sender.poll(now, Output::Ready, Waker::noop()) {
///     sender.sent(range.end); // after writing those bytes to the socket
/// }
///
/// let (positions, time) = (Positions::all(end), Default::default());
/// sender.receive(StandbyMessage::Reply { positions, time, reply_requested: false }, now)?;
/// assert!(rep.is_confirmed(end, Level::Flush));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Sender {
    handle: SenderHandle,
    config: Config,
    sendable: Sendable,
    standing: StandingWatch,
    stream: Option<Stream>,
    feedback: Feedback,
    stopping: bool,
    disconnect: Option<Disconnect>,
}

impl Sender {
    /// Registers `standby`, always in [`State::Startup`], whatever state `standby` specifies.
    ///
    /// A [logical](Kind::Logical) consumer is sent only what is confirmed at the flush level. A
    /// consumer that the policy names would then wait for its own vote. So it is sent what would be
    /// confirmed if every streaming consumer had all the WAL.
    ///
    /// # Errors
    ///
    /// As for [`SyncRep::register`].
    pub fn new(rep: &SyncRep, standby: Standby, config: Config) -> Result<Self, RegisterError> {
        let voting = standby.voting && config.held_back_to.is_none();
        let sendable = match (config.held_back_to, standby.kind) {
            (Some(level), _) => Sendable::confirmed(rep, level),
            (None, Kind::Logical) => Sendable::confirmed_but_for_consumers(rep),
            (None, Kind::Physical) => Sendable::all(rep),
        };
        Ok(Self {
            handle: rep.register(standby.state(State::Startup).voting(voting))?,
            config,
            sendable,
            standing: StandingWatch::default(),
            stream: None,
            feedback: Feedback::default(),
            stopping: false,
            disconnect: None,
        })
    }

    /// The handle of its WalSnd slot, for the name and a snapshot.
    pub fn handle(&self) -> &SenderHandle {
        &self.handle
    }

    /// Gives the standby a vote or takes it away. A [held-back](Config::held_back_to) standby never
    /// gets a vote. If the coordinator belongs to a failover term, nor does a standby whose stream
    /// was started without `start_from_history`.
    pub fn set_voting(&mut self, voting: bool) {
        let may_vote = self.config.held_back_to.is_none()
            && self.disconnect.is_none()
            && self.stream.as_ref().is_none_or(|stream| self.has_our_wal(stream));
        self.handle.set_voting(voting && may_vote);
    }

    /// After a change of primary, a standby may hold the last one's WAL at the very positions that
    /// it would confirm.
    fn has_our_wal(&self, stream: &Stream) -> bool {
        stream.began_with_truncation || self.handle.rep().succession().is_none()
    }

    /// Shows the connection as sending a base backup, until [`reset`](Self::reset).
    pub fn start_backup(&mut self) {
        self.reset();
        self.handle.set_state(State::Backup);
    }

    /// Starts to stream from `from`, in the catch-up state. The timeout runs from `now`.
    ///
    /// The sender becomes `Streaming`, and may vote, once the host has sent a whole
    /// [range](Step::Send), the output has drained, and at most 128 KiB of WAL is unsent. If more
    /// is unsent, and the gap is no smaller than when the range was offered, the sender becomes
    /// `Streaming` only if the policy has no quorum without it.
    ///
    /// # Errors
    ///
    /// If `from` is beyond the end of the WAL, the standby [has diverged](Disconnect::Diverged), or
    /// the connection must already end. If the coordinator belongs to a failover term, a voting
    /// standby must use `start_from_history` instead.
    pub fn start(&mut self, from: Lsn, now: Instant) -> Result<(), Disconnect> {
        self.start_until(from, Lsn::MAX, now)
    }

    /// Like [`start`](Self::start), for a timeline that ends at `until`. Replies are clamped to `until`.
    ///
    /// # Errors
    ///
    /// As for [`start`](Self::start).
    pub fn start_until(&mut self, from: Lsn, until: Lsn, now: Instant) -> Result<(), Disconnect> {
        let resumed = match self.handle.snapshot().kind() {
            Kind::Physical => Resumed::At(from),
            Kind::Logical => Resumed::AtMost(self.handle.rep().wal_end().min(until)),
        };
        let mut stream = self.new_stream(from, resumed, now);
        // No log ever gets that far, so it stands for no end.
        stream.until = Some(until).filter(|&until| until != Lsn::MAX);
        self.start_stream(stream, now)
    }

    /// Like [`start`](Self::start), for a logical stream that is decoded from `from`, to a consumer
    /// that has every commit up to `resumed`. No keepalive has a position below `resumed`.
    ///
    /// After plain `start`, a sender does not know `resumed`, and a lower keepalive could make the
    /// consumer receive commits twice. So the sender sends no keepalive until it has had a reply,
    /// delivered a commit, or decoded all the WAL that existed at the start.
    ///
    /// # Errors
    ///
    /// As for [`start`](Self::start), with both `from` and `resumed` checked.
    pub fn resume(&mut self, from: Lsn, resumed: Lsn, now: Instant) -> Result<(), Disconnect> {
        self.start_stream(self.new_stream(from, Resumed::At(resumed), now), now)
    }

    /// Like [`start`](Self::start), for a standby that has been told to truncate its log to `from`.
    /// No WAL is offered until its first reply shows that it has.
    pub(crate) fn start_truncated(&mut self, from: Lsn, now: Instant) -> Result<(), Disconnect> {
        let mut stream = self.new_stream(from, Resumed::At(from), now);
        let otherwise = Disconnect::NotTruncated(from);
        stream.truncation = Some(Truncation { to: from, otherwise });
        stream.began_with_truncation = true;
        self.start_stream(stream, now)
    }

    fn new_stream(&self, from: Lsn, resumed: Resumed, now: Instant) -> Stream {
        Stream::new(self.handle.snapshot().kind(), from, resumed, &self.config, now)
    }

    fn start_stream(&mut self, mut stream: Stream, now: Instant) -> Result<(), Disconnect> {
        self.reset();
        if let Err(why) = self.check().and_then(|()| self.admit(&mut stream)) {
            self.fail(why);
        }
        self.check()?;
        if self.sendable.end() > stream.sent {
            stream.wal_grew(self.sendable.end(), now);
        }
        self.stream = Some(stream);
        self.handle.set_state(State::Catchup);
        self.publish_activity();
        Ok(())
    }

    /// Refuses a standby that has WAL from another history. Once our own WAL had grown as far, its
    /// replies would confirm what it was never sent.
    fn admit(&self, stream: &mut Stream) -> Result<(), Disconnect> {
        let (start, wal_end) = (stream.claimed(), self.handle.rep().wal_end());
        if self.handle.snapshot().is_voting() && !self.has_our_wal(stream) {
            return Err(Disconnect::NoHistory);
        }
        if start > wal_end && !self.config.allow_ahead {
            self.handle.remember_divergence(Evidence::Start);
            return Err(Disconnect::StartBeyondWalEnd { start, wal_end });
        }
        let Some((fork, evidence)) = self.handle.divergence() else { return Ok(()) };
        // A consumer whose position is unknown could not be asked for the reply that clears it.
        if start > fork || (evidence == Evidence::Reply && !stream.can_be_asked()) {
            return Err(Disconnect::Diverged { fork });
        }
        stream.suspected_beyond = Some(fork);
        match evidence {
            Evidence::Start => self.handle.forget_divergence(),
            Evidence::Reply => {
                let otherwise = Disconnect::Diverged { fork };
                stream.truncation.get_or_insert(Truncation { to: fork, otherwise });
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<(), Disconnect> {
        self.disconnect.clone().map_or(Ok(()), Err)
    }

    /// Goes back to startup, as after CopyDone. The standby's positions are forgotten, since the
    /// next stream may be on another timeline.
    pub fn reset(&mut self) {
        self.stream = None;
        self.handle.set_state(State::Startup);
        self.handle.forget_replies();
        self.publish_activity();
    }

    /// Shuts down once the standby has all the WAL. Call it after the last WAL is published.
    ///
    /// Closing the coordinator also stops the sender, but then the last replies confirm nothing.
    pub fn stop(&mut self) {
        self.stopping = true;
    }

    /// Reports that the host has queued the output for the WAL up to `lsn`. That output must tell
    /// the standby this position.
    pub fn sent(&mut self, lsn: Lsn) {
        self.advance(|stream| stream.sent_up_to(lsn));
    }

    /// Reports that the host has processed the WAL up to `lsn`, but that the last part produced no
    /// output, as with an empty transaction. The next [`poll`](Self::poll) announces the position
    /// in a keepalive.
    pub fn skipped(&mut self, lsn: Lsn) {
        self.advance(|stream| stream.skipped_up_to(lsn));
    }

    fn advance(&mut self, change: impl FnOnce(&mut Stream)) {
        if let Some(stream) = &mut self.stream {
            change(stream);
            self.publish_activity();
        }
    }

    /// Takes a message from the standby, and releases the commits that are now confirmed. Outside a
    /// stream, the message is ignored.
    ///
    /// # Errors
    ///
    /// If the connection must end, as after a reply beyond the end of the WAL. Discard such a
    /// message: above all, do not advance a replication slot from it. [`poll`](Self::poll) then
    /// returns the same reason.
    pub fn receive(&mut self, message: StandbyMessage, now: Instant) -> Result<(), Disconnect> {
        self.check()?;
        let Some(stream) = &mut self.stream else { return Ok(()) };
        stream.silence.restart(now);
        match message {
            StandbyMessage::Reply { positions, reply_requested, .. } => {
                if let Some(Truncation { to, otherwise }) = stream.truncation.take() {
                    if positions.level_beyond(&Positions::all(to)).is_some() {
                        self.fail(otherwise);
                        return self.check();
                    }
                    self.handle.forget_divergence();
                }
                if let Some(fork) = stream.fork_if_never_sent(positions) {
                    self.handle.remember_divergence(Evidence::Reply);
                    self.fail(Disconnect::Diverged { fork });
                    return self.check();
                }
                stream.replied(positions, reply_requested, now);
                self.count_reply();
            }
            StandbyMessage::Feedback { feedback, .. } => self.feedback = feedback,
        }
        self.publish_activity();
        self.check()
    }

    fn count_reply(&mut self) {
        let Some(stream @ Stream { reported: Some(reported), .. }) = &self.stream else { return };
        let wal_end = self.config.allow_ahead.then(|| self.handle.rep().wal_end());
        let positions = Positions::from_fn(|level| {
            let lsn = stream.cap(reported.get(level));
            wal_end.map_or(lsn, |wal_end| lsn.min(wal_end))
        });
        let last = self.handle.snapshot();
        if positions != last.positions() || !last.has_replied() {
            if let Err(error) = self.handle.reply(positions) {
                self.handle.remember_divergence(Evidence::Reply);
                self.fail(Disconnect::BeyondWalEnd(error));
            }
        }
    }

    /// Records why the connection must end. The vote goes at once: under `FIRST`, commits would
    /// otherwise wait for this standby until the host has dropped the sender.
    pub(crate) fn fail(&mut self, why: Disconnect) {
        self.disconnect.get_or_insert(why);
        self.handle.set_voting(false);
    }

    /// Says what to do next. First [`receive`](Self::receive) the messages that have arrived, or a
    /// standby that has replied may be timed out. `waker` is woken when the WAL grows. Also poll
    /// again when blocked output has drained.
    pub fn poll(&mut self, now: Instant, output: Output, waker: &Waker) -> Step {
        if self.stream.as_mut().is_some_and(|stream| stream.has_timed_out(now)) {
            self.fail(Disconnect::TimedOut);
        }
        self.follow_wal(now, waker);
        if let Some(why) = &self.disconnect {
            return Step::Disconnect(why.clone());
        }
        let Some(stream) = &mut self.stream else {
            return if self.stopping {
                Step::Disconnect(Disconnect::Stopped)
            } else {
                Step::Sleep(None)
            };
        };

        let (unsent, is_ready) = (stream.unsent(self.sendable.end()), output == Output::Ready);
        let is_needed = || self.handle.rep().quorum() == Quorum::Unmet;
        let has_caught_up = self.handle.snapshot().state().has_caught_up()
            || (is_ready && stream.has_caught_up(unsent.end, is_needed));
        if has_caught_up {
            self.handle.set_state(if self.stopping { State::Stopping } else { State::Streaming });
        }
        // A sender that is held back may have more to send, as soon as that is confirmed.
        let has_all =
            self.sendable.is_final() || stream.sent >= stream.cap(self.handle.rep().wal_end());
        let is_drained = unsent.is_empty() && is_ready;
        let is_shutting_down = self.stopping && is_drained && has_all && has_caught_up;
        if is_shutting_down && stream.is_acknowledged() {
            self.fail(Disconnect::Stopped);
            return Step::Disconnect(Disconnect::Stopped);
        }

        let is_over = stream.until.is_some_and(|until| stream.sent >= until);
        let has_vote = || self.standing.poll(&self.handle, waker).has_vote;
        let is_awaited = |level| self.handle.rep().waits(level).waiting() > 0;
        let wants_reply = self.config.asks_for_replies
            && is_ready
            && !is_over
            && stream.wants_reply(has_caught_up, has_vote, is_awaited);
        let situation = Situation { output, is_drained, is_shutting_down, wants_reply };
        match stream.take_due(now, situation) {
            Due::Keepalive { position, reply_requested } => {
                Step::Keepalive { position, reply_requested }
            }
            Due::Nothing { .. } if !unsent.is_empty() && is_ready => {
                stream.offer(&unsent);
                Step::Send(unsent)
            }
            Due::Nothing { .. } if is_over => {
                self.reset();
                Step::EndOfStream
            }
            Due::Nothing { until } => Step::Sleep(until),
        }
    }

    fn follow_wal(&mut self, now: Instant, waker: &Waker) {
        let before = self.sendable.end();
        self.sendable.poll(waker, || self.standing.poll(&self.handle, waker));
        self.stopping |= self.sendable.is_final();
        if let Some(stream) = self.stream.as_mut().filter(|_| self.sendable.end() > before) {
            let was_waiting = stream.waiting;
            stream.wal_grew(self.sendable.end(), now);
            if stream.waiting != was_waiting {
                self.publish_activity();
            }
            if self.config.allow_ahead {
                self.count_reply();
            }
        }
    }

    fn publish_activity(&self) {
        let sent = self.stream.as_ref().map(|stream| stream.sent).unwrap_or_default();
        let waiting = self.stream.as_ref().map(|stream| stream.waiting);
        self.handle.set_activity(Activity { sent, feedback: self.feedback, waiting });
    }
}
