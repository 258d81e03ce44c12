//! Drives a [`Sender`] from a socket, and tells it as much of each reply as is believed.
//!
//! Each reply goes to the client's [`Vote`] first, which says whether it counts and how far. Only
//! that much reaches the sender. A client loses its vote before a reply is passed on, and gains it
//! only afterwards, so no position is ever counted under the wrong verdict.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow, bail};
use futures_util::{SinkExt, StreamExt};
use syncrep::replslot::Lease;
use syncrep::sender::{Config, Disconnect, Output, Sender, SenderMessage, StandbyMessage, Step};
use syncrep::{Level, Lsn, Positions, Standby};
use syncrep_votes::{Log, Verdict, Vote};
use tokio::time::Sleep;
use tracing::error;

use super::response::Refusal;
use super::session::Session;
use super::wire::{self, Backend, Frontend, ServerWire};
use crate::primary;
use crate::relay::{Relay, StandbyNote, Timeline};
use crate::wal::Removed;

/// How long the primary may take to say where its WAL ends.
const PRIMARY_PATIENCE: Duration = Duration::from_secs(5);

pub fn refusal_of_other_history(name: &str, why: &str) -> Refusal {
    let remedy = format!("Rebuild it, and then run: syncrep-relay readmit {name:?}");
    Refusal::new("XX000", format!("{why}: it has another history")).detail(remedy)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The client's timeline has been sent to its end.
    Timeline,
    ClientIsDone,
    /// The relay has left the timeline that it was on.
    Superseded,
    /// The relay is stopping, and the client has all its WAL.
    Stopped,
}

enum Event {
    Step(Step),
    /// The client claims more WAL than the primary is known to have.
    AheadOfPrimary,
    /// The upstream wants more than the standbys have reported.
    ReplyWanted,
    /// The relay may have begun to stop.
    Stopping,
    End(Ending),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reply {
    New {
        reply_requested: bool,
    },
    /// It has been counted already, but more or less of it may be believed by now.
    AsBefore,
}

/// A client's stream under one of the relay's coordinators.
pub struct Stream<'a> {
    relay: &'a Relay,
    timeline: Arc<Timeline>,
    sender: Sender,
    lease: Option<&'a Lease>,
    vote: &'a mut Vote,
    /// The verdict last applied to `sender`, so that an unchanged one is not applied again.
    verdict: Option<Verdict>,
    pub sent: Lsn,
    /// Where the client's timeline ends, if it is an old one.
    until: Option<Lsn>,
}

impl<'a> Stream<'a> {
    pub fn new<'session: 'a>(
        session: &Session<'session>,
        timeline: Arc<Timeline>,
        lease: Option<&'a Lease>,
        vote: &'a mut Vote,
        from: Lsn,
        until: Option<Lsn>,
    ) -> Result<Self, Refusal> {
        // We hold only part of the primary's log, so a standby may well have more of it.
        let config = Config::default().timeout(session.settings.standby_timeout).allow_ahead(true);
        let sender =
            Sender::new(&timeline.rep, Standby::new(&session.client.name).voting(false), config);
        let mut sender = sender.map_err(|error| Refusal::new("53300", error))?;
        let started = match until {
            Some(until) => sender.start_until(from, until, Instant::now()),
            None => sender.start(from, Instant::now()),
        };
        started.map_err(|why| Refusal::new("XX000", why))?;
        Ok(Self {
            relay: session.relay,
            timeline,
            sender,
            lease,
            vote,
            verdict: None,
            sent: from,
            until,
        })
    }

    /// Where the primary's WAL was last heard to end, if the client says that it has more.
    fn primary_end_before_claim(&self) -> Option<Lsn> {
        let claimed = self.vote.claimed();
        let end =
            self.relay.upstream.lock().link.as_ref().ok().filter(|link| link.is_primary)?.wal_end;
        // Replaying a switch of segments jumps to the segment's end, before the rest has arrived.
        let has_jumped = claimed == self.timeline.wal.origin.segment_end(end);
        // On a timeline that has ended, WAL beyond the end is only what the failover left behind.
        (claimed > end && !has_jumped && self.until.is_none()).then_some(end)
    }

    /// A standby may be ahead of us, but not of the primary. What we last heard may be out of date,
    /// so the primary is asked before anybody is refused for good.
    pub async fn check_history(&mut self) -> Result<()> {
        if self.primary_end_before_claim().is_none() {
            return Ok(());
        }
        let asked = tokio::time::timeout(PRIMARY_PATIENCE, primary::ask(self.relay)).await;
        let Some(end) = self.primary_end_before_claim().filter(|_| !self.timeline.rep.is_closed())
        else {
            return Ok(());
        };
        let why = format!(
            "the standby was at {} when the primary's WAL ended at {end}",
            self.vote.claimed()
        );
        if let Err(error) = asked.map_err(anyhow::Error::from).flatten() {
            bail!(
                Refusal::new("XX000", format!("{why}: it may have another history"))
                    .detail(format!("{error:#}"))
            );
        }
        let (name, refused) = (self.sender.handle().name(), Arc::clone(&self.relay.refused));
        error!(?name, "refused until it is readmitted: {why}");
        refused.add(name, why.clone());
        // If this fails, it is tried again each second.
        let _ = tokio::task::spawn_blocking(move || refused.sync()).await;
        bail!(refusal_of_other_history(name, &why))
    }

    /// Tells the sender as much of the client's last reply as is believed.
    fn count_reply(&mut self, reply: Reply, now: Instant) -> Result<()> {
        let timeline = &*self.timeline;
        let (end, sent) = (timeline.rep.wal_end(), self.sent);
        let log = Log {
            end,
            sent,
            confirmed: timeline.confirmed(),
            unseen_floor: timeline.unseen_floor,
            segment_bytes: timeline.wal.origin.segment_bytes,
        };
        let verdict = self.vote.review(log, now);
        if self.verdict.replace(verdict) == Some(verdict) && reply == Reply::AsBefore {
            return Ok(());
        }

        // The order matters: take the vote away, pass the reply on, and only then give the vote.
        let cap = if let Verdict::CountsUpTo(cap) = verdict { Some(cap) } else { None };
        if cap.is_none() {
            self.sender.set_voting(false);
        }
        let (reported, believable) =
            (self.vote.reported.unwrap_or_default(), self.vote.positions());
        let up_to = |cap: Lsn| Level::ALL.map(|level| believable.get(level).min(cap));
        if self.vote.reported.is_some() {
            let [write, flush, apply] = up_to(cap.unwrap_or(Lsn::MAX));
            let (positions, reply_requested) = (
                Positions::new(write, flush, apply),
                reply == Reply::New { reply_requested: true },
            );
            self.sender.receive(
                StandbyMessage::Reply { positions, time: Default::default(), reply_requested },
                now,
            )?;
        }
        self.sender.set_voting(cap.is_some());

        // A client with a gap must not move its slot, since it would then get a vote the next time.
        if let Some((lease, believed)) = self.lease.zip(self.vote.believed_up_to().ok()) {
            let [_, flushed, _] = up_to(believed.min(self.until.unwrap_or(end)).min(end));
            lease.advance(flushed, flushed)?;
        }
        let note = StandbyNote { reported, why_no_vote: why_no_vote(self.vote, verdict) };
        timeline.standbys.lock().insert(self.sender.handle().snapshot().connection(), note);
        Ok(())
    }

    pub async fn run(&mut self, wire: &mut ServerWire) -> Result<Ending> {
        let mut timer = pin!(tokio::time::sleep_until(Instant::now().into()));
        let (mut reply_wanted, mut stopping) =
            (self.relay.reply_wanted.subscribe(), self.relay.stopping.subscribe());
        stopping.mark_changed();
        loop {
            let event = tokio::select! {
                biased;
                _ = stopping.changed() => Event::Stopping,
                event = poll_fn(|cx| self.poll_event(wire, timer.as_mut(), cx)) => event?,
                _ = reply_wanted.changed() => Event::ReplyWanted,
            };
            let message = match event {
                Event::Step(Step::Send(range)) => {
                    let (start, wal_end) = (range.start, range.end);
                    let read = self.timeline.wal.read(range).await;
                    // A client takes the first code to mean that the WAL is gone for good.
                    let code = |error: &anyhow::Error| {
                        if error.is::<Removed>() { "58P01" } else { "58030" }
                    };
                    let data = &read.map_err(|error| Refusal::new(code(&error), error))?;
                    self.sent = Lsn::new(start.get() + data.len() as u64);
                    self.sender.sent(self.sent);
                    wire.start_send_unpin(wire::copy_data(|time| SenderMessage::Wal {
                        start,
                        wal_end,
                        time,
                        data,
                    }))?;
                    // An archiver does not report a segment that it has just closed, so we ask. If
                    // it had to reconnect before it reported, it would start beyond its slot, and
                    // lose its vote.
                    let ends_segment =
                        self.timeline.wal.origin.segment_start(self.sent) == self.sent;
                    if !(ends_segment && self.vote.is_archiver()) {
                        continue;
                    }
                    self.ping()
                }
                // For a client that is not reading, pings would pile up.
                Event::ReplyWanted if !wire.write_buffer().is_empty() => continue,
                Event::ReplyWanted => self.ping(),
                Event::Stopping => {
                    if *stopping.borrow() {
                        self.sender.stop();
                    }
                    continue;
                }
                Event::Step(Step::Keepalive { position, reply_requested }) => {
                    wire::copy_data(|time| SenderMessage::Keepalive {
                        position,
                        time,
                        reply_requested,
                    })
                }
                Event::Step(Step::Disconnect(Disconnect::Stopped)) => return Ok(Ending::Stopped),
                Event::Step(Step::Disconnect(why)) => bail!("{why}"),
                Event::Step(Step::EndOfStream | Step::Sleep(_)) => return Ok(Ending::Timeline),
                Event::End(ending) => return Ok(ending),
                Event::AheadOfPrimary => {
                    self.check_history().await?;
                    self.count_reply(Reply::New { reply_requested: false }, Instant::now())?;
                    continue;
                }
            };
            // This only queues the message. No more WAL is offered until it has gone, which bounds
            // the buffer.
            wire.start_send_unpin(message)?;
        }
    }

    fn ping(&self) -> Backend {
        wire::copy_data(|time| SenderMessage::Keepalive {
            position: self.sent,
            time,
            reply_requested: true,
        })
    }

    /// The next event that is not a sleep.
    fn poll_event(
        &mut self,
        wire: &mut ServerWire,
        mut timer: Pin<&mut Sleep>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Event>> {
        // Check this before any reply, since a change of timeline is moving the slots back. The
        // sender's feed has woken us for it.
        if self.timeline.rep.is_closed() {
            return Poll::Ready(Ok(Event::End(Ending::Superseded)));
        }
        let output =
            if wire.poll_flush_unpin(cx)?.is_ready() { Output::Ready } else { Output::Blocked };
        while let Poll::Ready(message) = wire.poll_next_unpin(cx) {
            let message = match message.context("the connection was closed")?? {
                Frontend::CopyData(payload) => StandbyMessage::decode(&payload.data)?,
                Frontend::CopyDone(_) => return Poll::Ready(Ok(Event::End(Ending::ClientIsDone))),
                _ => return Poll::Ready(Err(anyhow!("the standby left the stream"))),
            };
            if let StandbyMessage::Reply { positions, reply_requested, .. } = message {
                self.vote.replied(positions);
                if self.primary_end_before_claim().is_some() {
                    return Poll::Ready(Ok(Event::AheadOfPrimary));
                }
                self.count_reply(Reply::New { reply_requested }, Instant::now())?;
            } else {
                if let (StandbyMessage::Feedback { feedback, .. }, Some(lease)) =
                    (message, self.lease)
                {
                    lease.set_feedback(feedback)?;
                }
                self.sender.receive(message, Instant::now())?;
            }
        }
        // The client may have connected while the primary's end was unknown, so check again.
        if self.primary_end_before_claim().is_some() {
            return Poll::Ready(Ok(Event::AheadOfPrimary));
        }
        let now = Instant::now();
        if self.verdict != Some(Verdict::CountsUpTo(Lsn::MAX)) {
            self.count_reply(Reply::AsBefore, now)?;
        }
        let deadline = match self.sender.poll(now, output, cx.waker()) {
            Step::Sleep(deadline) => deadline.into_iter().chain(self.vote.deadline()).min(),
            step => return Poll::Ready(Ok(Event::Step(step))),
        };
        if let Some(deadline) = deadline {
            timer.as_mut().reset(deadline.into());
            if timer.poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
        Poll::Pending
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        self.timeline.standbys.lock().remove(&self.sender.handle().snapshot().connection());
    }
}

fn why_no_vote(vote: &Vote, verdict: Verdict) -> Option<String> {
    let slot = if vote.slot().is_some() { "its slot's position and " } else { "" };
    Some(match verdict {
        Verdict::CountsUpTo(_) => return None,
        Verdict::Excluded => "it is excluded by --non-voting".into(),
        Verdict::SkippedWal => format!(
            "it reports no apply position, and started at {}, after {slot}the last confirmed position",
            vote.start()
        ),
        Verdict::OnTrial => {
            "it has not yet replayed any WAL from this relay; if the primary is idle, \
                             a CHECKPOINT there gives it some"
                .into()
        }
        Verdict::BelowFloor => {
            "it lacks WAL that may have been confirmed before the relay started".into()
        }
    })
}
