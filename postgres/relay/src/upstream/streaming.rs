//! Receives the primary's WAL, and reports back what the policy has confirmed.
//!
//! One loop writes the WAL that arrives, syncs it in the background, and follows the three
//! watermarks. Whenever one of them has moved, it sends a reply.
//!
//! # Invariants
//!
//! - No reply is beyond a watermark, or beyond what the relay itself has synced.
//! - A position is recorded in the progress file before the primary is told of it.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use syncrep::sender::{SenderMessage, StandbyMessage, Timestamp};
use syncrep::{Feedback, Level, Lsn, Positions};
use syncrep_postgres::Connection;
use tokio::time::sleep_until;

use super::Timeouts;
use super::pacing::{Pacer, truthful};
use crate::relay::{Relay, Timeline};
use crate::wal::Writer;

/// How often standbys' feedback is looked at.
const FEEDBACK_INTERVAL: Duration = Duration::from_millis(500);
/// Time for standbys without slots to come back before the feedback of an earlier run is cleared.
const FEEDBACK_GRACE: Duration = Duration::from_secs(10);

pub struct Streaming<'a> {
    pub relay: &'a Relay,
    pub timeline: &'a Timeline,
    /// Where the timeline that is streamed ends, if it is an old one.
    pub until: Option<Lsn>,
    pub slot_position: Lsn,
    pub timeouts: Timeouts,
}

impl Streaming<'_> {
    /// Runs until an old timeline is complete, or something goes wrong.
    pub async fn run(&self, mut upstream: Connection, mut writer: Writer) -> Result<()> {
        let Timeline { rep, wal, .. } = self.timeline;
        let [mut write, mut flush, mut apply] = Level::ALL.map(|level| rep.subscribe(level));
        let started = Instant::now();
        let (mut pacer, mut heard_at, mut forwarded) = (Pacer::new(started), started, None);
        let mut feedback_timer = tokio::time::interval(FEEDBACK_INTERVAL);
        while self.until.is_none_or(|until| writer.position() < until) {
            let watermarks = Level::ALL.map(|level| rep.watermark(level));
            let watermarks = Positions::new(watermarks[0], watermarks[1], watermarks[2]);
            let (positions, now) =
                (truthful(watermarks, writer.synced(), self.slot_position), Instant::now());
            // Record it before sending it. A failover must know of all that the primary may have
            // acknowledged.
            wal.progress.advance(writer.synced(), positions.get(Level::Flush))?;
            if pacer.is_due(positions, now) {
                let reply_requested = now - heard_at > self.timeouts.receive / 3;
                send(&mut upstream, |time| StandbyMessage::Reply {
                    positions,
                    time,
                    reply_requested,
                })
                .await?;
            }

            tokio::select! {
                biased;
                // This branch comes first, so that a sync starts as early as it can.
                synced = writer.sync(), if writer.needs_sync() => synced?,
                Some(_) = flush.next() => {}
                Some(_) = write.next() => {}
                Some(_) = apply.next() => {}
                _ = feedback_timer.tick() => {
                    let feedback = self.timeline.oldest_feedback();
                    let may_clear = forwarded.is_some() || started.elapsed() > FEEDBACK_GRACE;
                    if forwarded != Some(feedback) && (may_clear || feedback != Feedback::default()) {
                        send(&mut upstream, |time| StandbyMessage::Feedback { feedback, time }).await?;
                        forwarded = Some(feedback);
                    }
                }
                message = upstream.receive() => {
                    let Ok(Some(payload)) = message else {
                        Self::keep_what_has_come(&mut writer, self.timeline).await;
                        message?;
                        upstream.end_of_stream().await?;
                        bail!("it ended the stream");
                    };
                    heard_at = Instant::now();
                    self.take(SenderMessage::decode(&payload)?, &mut writer, &mut pacer).await?;
                }
                () = sleep_until(pacer.next_repeat().into()) => {
                    ensure!(heard_at.elapsed() < self.timeouts.receive, "it has gone silent");
                }
            }
        }
        Ok(())
    }

    /// Syncs the last WAL of a primary that has gone, so that we can still serve it after a
    /// restart.
    async fn keep_what_has_come(writer: &mut Writer, timeline: &Timeline) {
        while writer.needs_sync() && writer.sync().await.is_ok() {
            let _ = timeline.wal.progress.advance(writer.synced(), Lsn::ZERO);
        }
    }

    async fn take(
        &self,
        message: SenderMessage<'_>,
        writer: &mut Writer,
        pacer: &mut Pacer,
    ) -> Result<()> {
        match message {
            SenderMessage::Wal { start, wal_end, data, .. } => {
                if let Ok(link) = &mut self.relay.upstream.lock().link {
                    link.wal_end = link.wal_end.max(wal_end);
                }
                // The server may have more of an old timeline than the next one took over.
                let room = self.until.map(|until| until.bytes_since(start).unwrap_or(0));
                let wanted = room.map_or(data.len(), |room| room.min(data.len() as u64) as usize);
                writer.append(start, &data[..wanted]).await?;
                // Publish before our own sync, so that the standbys' syncs overlap it. The primary
                // has flushed this WAL, and what we report waits for both.
                self.timeline.rep.advance_wal_end(writer.position());
                if writer.position() >= wal_end {
                    pacer.caught_up();
                }
            }
            SenderMessage::Keepalive { position, reply_requested: true, .. } => {
                // Some clients flush only when they are asked, and a shutdown is waiting for that.
                if self.timeline.rep.watermark(Level::Flush) < position {
                    self.relay.reply_wanted.send_replace(());
                }
                // Disconnecting lets the primary finish its shutdown, without our confirming
                // anything.
                let has_waited = pacer.pinged(position, Instant::now());
                ensure!(
                    has_waited <= self.timeouts.shutdown,
                    "it is shutting down without our quorum"
                );
            }
            _ => {}
        }
        Ok(())
    }
}

async fn send(
    upstream: &mut Connection,
    message: impl FnOnce(Timestamp) -> StandbyMessage,
) -> Result<()> {
    let mut payload = Vec::new();
    message(std::time::SystemTime::now().into()).encode(&mut payload);
    Ok(upstream.send(&payload).await?)
}
