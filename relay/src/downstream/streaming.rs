//! `START_REPLICATION`: drives a [`Sender`] from a socket, and decides whether its standby votes.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use anyhow::{Context as _, Result, bail};
use futures_util::{SinkExt, StreamExt};
use pgwire::messages::copy::{CopyBothResponse, CopyDone};
use syncrep::replslot::Lease;
use syncrep::sender::{Config, Output, Sender, SenderMessage, StandbyMessage, Step};
use syncrep::{Level, Lsn, Positions, Standby};
use tokio::time::Sleep;
use tracing::{info, warn};

use super::response::{Refusal, complete, row, text};
use super::session::Session;
use crate::relay::Relay;
use crate::wire::{self, Backend, Frontend, ServerWire};

impl Session<'_> {
    pub async fn start_replication(
        &mut self,
        lease: Option<Arc<Lease>>,
        from: Lsn,
        timeline: u32,
    ) -> Result<()> {
        let relay = &*self.relay;
        let switch = relay.wal.switches.iter().find(|switch| switch.from == timeline);
        let until = switch.map_or(Lsn::MAX, |switch| switch.at);
        if (switch.is_none() && timeline != relay.wal.origin.timeline) || from > until {
            let message = format!("{from} on timeline {timeline} is not in this server's history");
            bail!(Refusal::new("XX000", message));
        }
        if from < until {
            if from < relay.wal.oldest() {
                bail!(Refusal::new("58P01", relay.wal.removed(from)));
            }
            let mut stream = Stream::new(self, lease, from, until)?;
            self.wire
                .feed(Backend::CopyBothResponse(CopyBothResponse::new(0, 0, Vec::new())))
                .await?;
            let mut client_is_done = stream.run(&mut self.wire).await?;
            drop(stream);
            self.settings.patiently(self.wire.send(Backend::CopyDone(CopyDone::new()))).await?;
            while !client_is_done {
                client_is_done = !matches!(
                    self.settings.patiently(wire::receive(&mut self.wire)).await?,
                    Frontend::CopyData(_)
                );
            }
        }
        if let Some(switch) = switch {
            row(
                &mut self.wire,
                [("next_tli", text(switch.to)), ("next_tli_startpos", text(switch.at))],
            )
            .await?;
        }
        complete(&mut self.wire, "START_STREAMING").await
    }
}

struct Stream {
    relay: Arc<Relay>,
    sender: Sender,
    lease: Option<Arc<Lease>>,
    from: Lsn,
    until: Lsn,
    /// The furthest that it has said it has.
    claimed: Lsn,
    is_excluded: bool,
    /// Whether it is known to have the WAL before `from`, or that WAL no longer needs a vote.
    has_earlier_wal: bool,
}

impl Stream {
    fn new(
        session: &Session<'_>,
        lease: Option<Arc<Lease>>,
        from: Lsn,
        until: Lsn,
    ) -> Result<Self, Refusal> {
        let Session { relay, name, peer, settings, .. } = session;
        let mut has_earlier_wal = false;
        if let Some(lease) = &lease {
            let slot = lease.info()?;
            // Clients start at the beginning of the segment, which is kept whole.
            lease.check_resume(from.max(slot.restart()))?;
            has_earlier_wal = from <= slot.restart();
        }
        if relay.rep.snapshots().iter().any(|(other, _)| other.eq_ignore_ascii_case(name)) {
            warn!(?name, %peer, "another connection has this name: they share one vote");
        }
        // We hold only part of the primary's log, so a standby may well have more of it.
        let config = Config::default().timeout(settings.standby_timeout).allow_ahead(true);
        let sender = Sender::new(&relay.rep, Standby::new(name).voting(false), config);
        let mut sender = sender.map_err(|error| Refusal::new("53300", error))?;
        sender
            .start_until(from, until, Instant::now())
            .map_err(|why| Refusal::new("XX000", why))?;
        info!(?name, %peer, %from, "streaming to a standby");

        let is_excluded = settings.non_voting.iter().any(|other| other.eq_ignore_ascii_case(name));
        let relay = Arc::clone(relay);
        let mut stream =
            Self { relay, sender, lease, from, until, claimed: from, is_excluded, has_earlier_wal };
        stream.check_history()?;
        stream.review_vote(Positions::default());
        Ok(stream)
    }

    /// A standby may be ahead of us, but not of the primary. This comes before each chance to count
    /// its reply, since it may have connected while the primary's end was unknown.
    fn check_history(&self) -> Result<(), Refusal> {
        match (self.claimed, &self.relay.upstream.lock().wal_end) {
            (claimed, &Ok(end)) if claimed > end => Err(Refusal::new(
                "XX000",
                format!(
                    "the standby is at {claimed}, but the primary's WAL ends at {end}: it has another history"
                ),
            )),
            _ => Ok(()),
        }
    }

    /// A fresh `pg_receivewal` reports all the WAL before its start as flushed. A standby that
    /// applies WAL cannot have skipped any.
    fn review_vote(&mut self, reply: Positions) {
        if self.sender.handle().snapshot().is_voting() {
            return;
        }
        self.has_earlier_wal |=
            reply.get(Level::Apply) != Lsn::ZERO || self.from <= self.relay.confirmed();
        let why_not = if self.is_excluded {
            Some("it is excluded by --non-voting".to_owned())
        } else {
            let slot = if self.lease.is_some() { "its slot's position and " } else { "" };
            let why = || {
                format!(
                    "it reports no apply position, and started at {}, after {slot}the last confirmed position",
                    self.from
                )
            };
            (!self.has_earlier_wal).then(why)
        };
        self.sender.set_voting(why_not.is_none());
        let (connection, mut voteless) =
            (self.sender.handle().snapshot().connection(), self.relay.voteless.lock());
        match why_not {
            Some(why) => voteless.insert(connection, why),
            None => voteless.remove(&connection),
        };
    }

    fn receive(&mut self, message: StandbyMessage) -> Result<()> {
        if let StandbyMessage::Reply { positions, .. } = message {
            let furthest = Level::ALL
                .map(|level| positions.get(level))
                .into_iter()
                .fold(self.claimed, Lsn::max);
            self.claimed = furthest.min(self.until);
            self.check_history()?;
        }
        self.sender.receive(message, Instant::now())?;
        if let StandbyMessage::Reply { positions, .. } = message {
            self.review_vote(positions);
            // Were the slot to follow a client with a gap, that client could vote next time.
            if let Some(lease) = self.lease.as_ref().filter(|_| self.has_earlier_wal) {
                let flushed =
                    positions.get(Level::Flush).min(self.until).min(self.relay.rep.wal_end());
                lease.advance(flushed, flushed)?;
            }
        }
        Ok(())
    }

    /// Streams until the timeline ends, or the client says it is done. Returns whether it did.
    async fn run(&mut self, wire: &mut ServerWire) -> Result<bool> {
        let mut timer = pin!(tokio::time::sleep_until(Instant::now().into()));
        loop {
            let message = match poll_fn(|cx| self.poll_step(wire, timer.as_mut(), cx)).await? {
                Some(Step::Send(range)) => {
                    let (start, wal_end, time) = (range.start, range.end, wire::now());
                    let read = self.relay.wal.read(range).await;
                    let data = &read.map_err(|error| Refusal::new("58P01", error))?;
                    self.sender.sent(Lsn::new(start.get() + data.len() as u64));
                    wire::copy_data(|out| {
                        SenderMessage::Wal { start, wal_end, time, data }.encode(out)
                    })
                }
                Some(Step::Keepalive { position, reply_requested }) => {
                    let time = wire::now();
                    wire::copy_data(|out| {
                        SenderMessage::Keepalive { position, time, reply_requested }.encode(out)
                    })
                }
                Some(Step::Disconnect(why)) => bail!("{why}"),
                last => return Ok(last.is_none()),
            };
            // It only queues. No more WAL is offered until it has gone, which bounds the buffer.
            wire.start_send_unpin(Backend::CopyData(message))?;
        }
    }

    /// The next step that is not a sleep, or `None` once the client is done.
    fn poll_step(
        &mut self,
        wire: &mut ServerWire,
        mut timer: Pin<&mut Sleep>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Step>>> {
        let output =
            if wire.poll_flush_unpin(cx)?.is_ready() { Output::Ready } else { Output::Blocked };
        while let Poll::Ready(message) = wire.poll_next_unpin(cx) {
            match message.context("the connection was closed")?? {
                Frontend::CopyData(payload) => {
                    self.receive(StandbyMessage::decode(&payload.data)?)?
                }
                Frontend::CopyDone(_) => return Poll::Ready(Ok(None)),
                _ => return Poll::Ready(Err(anyhow::anyhow!("the standby left the stream"))),
            }
        }
        self.check_history()?;
        match self.sender.poll(Instant::now(), output, cx.waker()) {
            Step::Sleep(None) => Poll::Pending,
            Step::Sleep(Some(deadline)) => {
                timer.as_mut().reset(deadline.into());
                if timer.poll(cx).is_ready() {
                    cx.waker().wake_by_ref();
                }
                Poll::Pending
            }
            step => Poll::Ready(Ok(Some(step))),
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.relay.voteless.lock().remove(&self.sender.handle().snapshot().connection());
    }
}
