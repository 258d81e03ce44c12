//! Takes WAL from another node: as a standby from its primary, or as a candidate from the best log.
//! A standby that is damaged first borrows what it can. If WAL alone will not do, a base comes first.
//!
//! # Invariants
//!
//! - Nothing that a message says can be undone by a crash.
//! - No WAL is taken from a peer that acts for a term below the promise (rule 1).
//! - The log is cut back to the common prefix before the first reply (rule 5), but never below what
//!   is known to be confirmed.
//! - A probe is echoed only while the promise is the primary's term (rule 17).
//! - A node whose disk hangs sends no replies, so that its primary does without it. A node whose state
//!   machine hangs disconnects.

use std::collections::VecDeque;
use std::task::{Poll, ready};
use std::time::Instant;

use super::action::{Link, Request};
use super::base_receiver::BaseReceiver;
use super::journal;
use super::loan::Borrower;
use super::local::{Invitation, Local, refusal_in};
use super::outside::Outside;
use crate::cluster::error::Error;
use crate::cluster::failover::codec::Version;
use crate::cluster::failover::{LogEnd, Term};
use crate::cluster::protocol::{Cause, Message, Readiness, Welcome};
use crate::level::Positions;
use crate::lsn::Lsn;
use crate::sender::{SenderMessage, StandbyMessage, Timestamp};

/// How many of the primary's published ends are remembered. A standby that is further behind than
/// that reports its flush in larger steps.
const MOST_ENDS_AHEAD: usize = 1024;

#[derive(Debug)]
pub(super) struct Upstream {
    link: Link,
    peer: String,
    /// The promise under which the link runs.
    term: Term,
    /// The log that a candidate is fetching. `None` for a standby.
    fetching: Option<LogEnd>,
    phase: Phase,
    /// Until it has nothing more to ask for.
    borrower: Option<Borrower>,
    /// While the state machine holds it up: how far that had been fed, and since when.
    held_up: Option<(Lsn, Instant)>,
    /// While it awaits its welcome.
    base: Option<BaseReceiver>,
    /// How often the node had found damage when the link began.
    damages: u64,
    /// When the peer was last heard, or we last were too busy to listen.
    heard_at: Instant,
    has_pinged: bool,
    owes_answer: bool,
    /// `None` until the first reply, before which no WAL may come.
    replied: Option<(Positions, Instant)>,
    /// How far the primary's log is confirmed. It may be beyond ours.
    confirmed: Lsn,
    /// Ends of WAL that the primary has published and our durable log has yet to reach, in rising
    /// order.
    ends_ahead: VecDeque<Lsn>,
    /// As its last heartbeat said.
    is_primary_healthy: bool,
    /// The number of the last probe, and when we last sent that.
    echo: (u64, Instant),
    /// The number of the last read barrier that we have asked about.
    barrier: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    OwesHello,
    AwaitsWelcome,
    Streaming {
        /// The end of the peer's log at the welcome.
        inherited: Lsn,
    },
}

impl Upstream {
    pub(super) fn dial(
        outside: &mut Outside,
        local: &Local,
        request: Request,
        peer: &str,
        fetching: Option<LogEnd>,
    ) -> Self {
        outside.must_repeat = true;
        let (version, is_standby) = (local.state().version(), fetching.is_none());
        let link = outside.dial(request, peer, version);
        Self {
            link,
            borrower: (is_standby && version > Version::One).then(|| Borrower::new(link)),
            held_up: None,
            peer: peer.to_ascii_lowercase(),
            term: local.promised(),
            fetching,
            phase: Phase::OwesHello,
            base: None,
            damages: local.damages,
            heard_at: outside.now,
            has_pinged: false,
            owes_answer: false,
            replied: None,
            confirmed: Lsn::ZERO,
            ends_ahead: VecDeque::new(),
            is_primary_healthy: version == Version::One,
            echo: (0, outside.now),
            barrier: None,
        }
    }

    pub(super) fn is_streaming(&self) -> bool {
        self.replied.is_some()
    }

    pub(super) fn peer(&self) -> &str {
        &self.peer
    }

    /// Ends with the link closed: with an error, or once a fetch is complete and durable.
    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
    ) -> Poll<Result<(), Error>> {
        let outcome = self.exchange(outside, local);
        outcome.map(|outcome| self.close(outside, outcome))
    }

    pub(super) fn close(
        &self,
        outside: &mut Outside,
        outcome: Result<(), Error>,
    ) -> Result<(), Error> {
        self.base.iter().for_each(|base| base.abandon(outside));
        outside.links.close(self.link, outcome.as_ref().err());
        outcome.map_err(|error| error.with_peer(&self.peer))
    }

    fn exchange(&mut self, outside: &mut Outside, local: &mut Local) -> Poll<Result<(), Error>> {
        local.check_promise(self.term)?;
        local.check_undamaged(self.damages)?;
        // The cluster has been upgraded, and the primary should learn which disk this is.
        if self.fetching.is_none() && outside.links.version(self.link) < local.state().version() {
            return Poll::Ready(Err(Error::Replaced));
        }
        if let Some(borrower) = self.borrower.as_mut().filter(|it| it.is_needed(local)) {
            ready!(borrower.poll(outside, local))?;
            self.heard_at = outside.now;
        }
        self.borrower = None;
        self.watch_machine(outside, local)?;
        self.listen(outside, local)?;
        if self.base.as_mut().map_or(Poll::Pending, |base| base.advance(outside, local))?.is_ready()
        {
            (self.base, self.phase) = (None, Phase::OwesHello);
        }
        if let Phase::Streaming { inherited } = self.phase {
            self.note_durable_progress(local);
            if local.disk.durable() >= inherited && local.disk.is_dependable() {
                if self.fetching.is_some() {
                    return Poll::Ready(Ok(()));
                }
                // The node now has all that the primary had sent when it connected (rule 13). That
                // includes any WAL that was voted for under its name before.
                if local.state().is_rebuilding() {
                    local.disk.urgently().end_rebuilding();
                }
            }
        }
        self.speak(outside, local);
        if self.fetching.is_none() {
            self.keep_in_touch(outside, local);
        }
        outside.check_timeout(self.heard_at)?;
        Poll::Pending
    }

    fn listen(&mut self, outside: &mut Outside, local: &mut Local) -> Result<(), Error> {
        if outside.links.heard_at(self.link) > self.heard_at {
            (self.heard_at, self.has_pinged) = (outside.links.heard_at(self.link), false);
        }
        while self.has_room(local) {
            let Some(message) = outside.links.next_message(self.link)? else { return Ok(()) };
            let has_welcome = matches!(self.phase, Phase::Streaming { .. });
            let may_be_welcomed = self.phase == Phase::AwaitsWelcome && self.base.is_none();
            match message {
                Message::Sender(SenderMessage::Wal { start, wal_end, data, .. })
                    if self.is_streaming()
                        && start == local.disk.end()
                        && start.get().checked_add(data.len() as u64).is_some() =>
                {
                    local.disk.append_copy(data);
                    self.note_published_end(wal_end);
                }
                Message::Sender(SenderMessage::Keepalive { position, reply_requested, .. })
                    if has_welcome && position == local.disk.end() =>
                {
                    self.owes_answer |= reply_requested;
                }
                Message::Confirmed(lsn) if has_welcome => self.confirmed = self.confirmed.max(lsn),
                Message::Probe(number) if has_welcome => self.send_echo(outside, local, number),
                Message::Heartbeat(is_healthy) if has_welcome => {
                    self.is_primary_healthy = is_healthy;
                    self.send_echo(outside, local, self.echo.0);
                }
                Message::Overview(overview) if has_welcome => {
                    self.note_contact(outside, local);
                    local.contact.set_overview(overview);
                }
                Message::BarrierAt(number, position) if Some(number) <= self.barrier => {
                    self.confirmed = self.confirmed.max(position);
                    local.barriers.answer(number, position);
                }
                Message::Invite if has_welcome && self.fetching.is_none() => {
                    (local.invitation, outside.must_repeat) =
                        (Some(Invitation::Received(self.term)), true);
                }
                Message::Welcome(welcome) if may_be_welcomed => {
                    self.welcomed(outside, local, *welcome)?;
                    journal::note(local, "this node takes the WAL of", &self.peer);
                }
                Message::Base(offer) if may_be_welcomed && local.machine.is_some() => {
                    self.check_offer(local, &offer)?;
                    self.accept_offer(outside, local, &offer);
                    self.base = Some(BaseReceiver::new(outside, offer));
                }
                Message::Chunk(_, []) if !has_welcome => {}
                Message::Chunk(offset, chunk) => self.base()?.receive(offset, Some(chunk))?,
                Message::BaseEnd(bytes) => self.base()?.receive(bytes, None)?,
                other => {
                    let refused = refusal_in(other)?;
                    // A standby that is streaming keeps its name: it is only being told that another node
                    // has claimed it.
                    if refused.cause == Cause::MustRebuild && !has_welcome {
                        local.rebuild();
                    }
                    return Err(local.heed(outside, refused));
                }
            }
        }
        self.heard_at = outside.now;
        Ok(())
    }

    fn send_echo(&mut self, outside: &mut Outside, local: &Local, probe: u64) {
        let may_lead = local.is_store_reachable && local.check_may_lead(outside).is_ok();
        let readiness = Readiness { may_lead, reaches_peers: local.unreachable.is_none() };
        outside.links.send(self.link, &Message::Echo(probe, readiness));
        self.echo = (probe, outside.now);
    }

    /// It goes by the bytes that arrive, so a node that has stopped reading loses touch.
    fn note_contact(&self, outside: &Outside, local: &mut Local) {
        let is_healthy = self.is_primary_healthy || self.base.is_some();
        local.contact.hear(&self.peer, outside.links.heard_at(self.link), is_healthy);
    }

    /// What a standby says besides its replies.
    fn keep_in_touch(&mut self, outside: &mut Outside, local: &mut Local) {
        let has_welcome = matches!(self.phase, Phase::Streaming { .. });
        if has_welcome || self.base.is_some() {
            self.note_contact(outside, local);
        }
        if !has_welcome || outside.links.version(self.link) == Version::One {
            return;
        }
        // Heartbeats wait behind WAL while the link or our disk is slow, and the primary must not conclude
        // that we are lost. But if we hear nothing, the primary should do without us before we try to
        // replace it.
        let due = self.echo.1.checked_add(2 * outside.config.heartbeat_interval());
        let is_busy = self.heard_at > self.echo.1 || !self.has_room(local);
        if is_busy && outside.has_passed(due) && outside.links.is_drained(self.link) {
            self.send_echo(outside, local, self.echo.0);
            outside.must_repeat = true;
        }
        if let Some(number) = local.barriers.unanswered().filter(|&it| Some(it) > self.barrier) {
            outside.links.send(self.link, &Message::Barrier(number));
            self.barrier = Some(number);
        }
        if let Some(Invitation::Declined(why)) =
            local.invitation.take_if(|it| matches!(it, Invitation::Declined(_)))
        {
            outside.links.send(self.link, &Message::Declined(why));
        }
    }

    /// A failover does not wait for a state machine.
    fn watch_machine(&mut self, outside: &mut Outside, local: &Local) -> Result<(), Error> {
        let is_behind = self.fetching.is_none() && local.is_machine_behind(outside);
        let fed = local.machine.as_ref().filter(|_| is_behind).map(|machine| machine.applier.fed());
        self.held_up =
            fed.map(|fed| self.held_up.filter(|it| it.0 == fed).unwrap_or((fed, outside.now)));
        let timed_out =
            self.held_up.is_some_and(|(_, since)| outside.check_timeout(since).is_err());
        if timed_out { Err(Error::MachineStalled) } else { Ok(()) }
    }

    fn has_room(&self, local: &Local) -> bool {
        local.disk.has_room()
            && self.base.as_ref().is_none_or(BaseReceiver::has_room)
            && self.held_up.is_none()
    }

    fn base(&mut self) -> Result<&mut BaseReceiver, Error> {
        self.base.as_mut().ok_or(Error::Unexpected)
    }

    /// For WAL or a base. Returns how much the peer has of what we know was confirmed.
    fn check_offer(&self, local: &Local, offer: &Welcome) -> Result<Lsn, Error> {
        let Welcome { ref cluster, term, ref history, start, wal_end, identity, ref seen } = *offer;
        local.check_peer(cluster, identity, seen)?;
        local.check_promise(term)?;
        match self.fetching {
            Some(chosen) if LogEnd::of(history, wal_end) != chosen || term != self.term => {
                return Err(Error::LogChanged);
            }
            None if history.term() != term => return Err(Error::Unexpected),
            _ if start > wal_end => return Err(Error::Unexpected),
            _ => {}
        }
        let state = local.state();
        if seen.losses < state.seen.losses {
            return Err(Error::NoPrimary);
        }
        // The mark may be beyond our own log, if that has lost WAL.
        let kept = state.history.confirmed_in(state.confirmed, history, wal_end);
        let is_loss_accepted = seen.losses > state.losses;
        if kept < state.confirmed && !is_loss_accepted {
            return Err(Error::WouldCutConfirmed { start: kept, confirmed: state.confirmed });
        }
        Ok(kept)
    }

    fn accept_offer(&mut self, outside: &mut Outside, local: &mut Local, offer: &Welcome) {
        self.term = offer.term;
        local.promise(outside, offer.term);
        local.note_stamp(&offer.seen);
    }

    fn welcomed(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
        welcome: Welcome,
    ) -> Result<(), Error> {
        let kept = self.check_offer(local, &welcome)?;
        let Welcome { ref history, start, wal_end, .. } = welcome;
        let ours = &local.state().history;
        if start != ours.common_prefix(local.disk.durable(), history, wal_end) {
            return Err(Error::Unexpected);
        }
        // A peer with a state machine would have sent a base.
        local.check_machine()?;
        if ours.common_prefix(local.applying(), history, wal_end) < local.applying() {
            let confirmed = local.state().confirmed.max(local.applying());
            return Err(Error::WouldCutConfirmed { start, confirmed });
        }

        self.accept_offer(outside, local, &welcome);
        local.accept_history(start, welcome.history, kept, false);
        self.phase = Phase::Streaming { inherited: wal_end };
        self.note_published_end(wal_end);
        Ok(())
    }

    fn note_published_end(&mut self, wal_end: Lsn) {
        // Only a primary's ends are ends of records. A log that is fetched from a standby may end
        // anywhere.
        if self.fetching.is_none() && self.ends_ahead.back().is_none_or(|&last| last < wal_end) {
            self.ends_ahead.truncate(MOST_ENDS_AHEAD - 1);
            self.ends_ahead.push_back(wal_end);
        }
    }

    fn note_durable_progress(&mut self, local: &mut Local) {
        let durable = local.disk.durable();
        while let Some(&end) = self.ends_ahead.front().filter(|&&end| end <= durable) {
            local.disk.note_record_end(end);
            self.ends_ahead.pop_front();
        }
        // The host must not apply what a term has confirmed while its state shows an earlier one.
        if local.disk.is_dependable() {
            local.note_confirmed(self.confirmed.min(durable));
        }
    }

    fn speak(&mut self, outside: &mut Outside, local: &Local) {
        match self.phase {
            Phase::OwesHello if local.disk.is_settled() && self.held_up.is_none() => {
                let greeting =
                    if self.fetching.is_some() { Message::Fetch } else { Message::Hello };
                outside.links.send(self.link, &greeting(local.hello()));
                self.phase = Phase::AwaitsWelcome;
            }
            // So a primary that hears that we have caught up knows that a failover can count on us.
            Phase::Streaming { .. }
                if outside.links.is_drained(self.link) && local.disk.is_dependable() =>
            {
                self.reply(outside, local)
            }
            _ => {}
        }
    }

    fn reply(&mut self, outside: &mut Outside, local: &Local) {
        // A new primary removes a record that it has only part of, and writes others in its place.
        // So a flush inside a record would vouch for bytes that may still change.
        let applied = if local.is_machine_whole() { local.applied } else { Lsn::ZERO };
        let (written, flushed) = (local.disk.durable(), local.state().synced);
        let positions = Positions::new(written, flushed, applied.min(written));
        let (timeout, is_idle) = (outside.config.timeout, local.disk.is_settled());
        let is_standby = self.fetching.is_none();
        let (is_due, ping) = match self.replied {
            None => (is_idle, false),
            // An earlier release that hands its log on treats a second reply as the end of the fetch.
            Some(_) if !is_standby && outside.links.version(self.link) == Version::One => return,
            Some((last, at)) => {
                let may_ping = is_standby && is_idle && !self.has_pinged;
                let ping = may_ping && outside.has_passed(self.heard_at.checked_add(timeout / 2));
                // On a slow link, one message can take longer than the peer waits for a reply.
                let is_overdue = is_idle
                    && self.heard_at > at
                    && outside.has_passed(at.checked_add(timeout / 2));
                (ping || is_overdue || positions != last || (self.owes_answer && is_idle), ping)
            }
        };
        if is_due {
            let time = Timestamp::from_micros(Version::LATEST as i64);
            let reply = StandbyMessage::Reply { positions, time, reply_requested: ping };
            outside.links.send(self.link, &Message::Standby(reply));
            outside.must_repeat |= self.replied.replace((positions, outside.now)).is_none();
            (self.owes_answer, self.has_pinged) = (false, self.has_pinged || ping);
        }
    }
}

#[cfg(test)]
mod tests;
