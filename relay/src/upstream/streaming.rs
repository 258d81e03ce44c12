//! Takes in the primary's WAL, and reports back what the policy has confirmed.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::SinkExt;
use syncrep::sender::{SenderMessage, StandbyMessage};
use syncrep::{Feedback, Level, Lsn, Positions};
use tokio::time::{sleep_until, timeout};

use super::pacing::{Pacer, truthful};
use crate::client::Client;
use crate::relay::Relay;
use crate::wal::Writer;
use crate::wire::{self, Backend, Frontend};

/// After a sixth of this in silence the primary is pinged, and after all of it given up on.
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(60);
/// How often standbys' feedback is looked at.
const FEEDBACK_INTERVAL: Duration = Duration::from_millis(500);
/// Time for standbys to come back before the feedback of an earlier run is cleared.
const FEEDBACK_GRACE: Duration = Duration::from_secs(10);

/// Runs until something goes wrong, which the end of the stream counts as.
pub async fn run(
    relay: &Relay,
    mut client: Client,
    mut writer: Writer,
    slot_position: Lsn,
    shutdown_timeout: Duration,
) -> Result<()> {
    let [mut write, mut flush, mut apply] = Level::ALL.map(|level| relay.rep.subscribe(level));
    let started = Instant::now();
    let (mut pacer, mut heard_at, mut forwarded) = (Pacer::new(started), started, None);
    let mut feedback_timer = tokio::time::interval(FEEDBACK_INTERVAL);
    loop {
        let watermarks = Level::ALL.map(|level| relay.rep.watermark(level));
        let watermarks = Positions::new(watermarks[0], watermarks[1], watermarks[2]);
        let (positions, now) =
            (truthful(watermarks, writer.synced(), slot_position), Instant::now());
        if pacer.is_due(positions, now) {
            let reply_requested = now - heard_at > RECEIVE_TIMEOUT / 6;
            send(
                &mut client,
                StandbyMessage::Reply { positions, time: wire::now(), reply_requested },
            )
            .await?;
        }

        tokio::select! {
            biased;
            // First, so that a sync starts before anything else is done.
            synced = writer.sync(), if writer.needs_sync() => synced?,
            Some(_) = flush.next() => {}
            Some(_) = write.next() => {}
            Some(_) = apply.next() => {}
            _ = feedback_timer.tick() => {
                let feedback = relay.rep.oldest_feedback();
                let may_clear = forwarded.is_some() || started.elapsed() > FEEDBACK_GRACE;
                if forwarded != Some(feedback) && (may_clear || feedback != Feedback::default()) {
                    send(&mut client, StandbyMessage::Feedback { feedback, time: wire::now() }).await?;
                    forwarded = Some(feedback);
                }
            }
            message = client.receive() => {
                let Backend::CopyData(payload) = message? else { bail!("it ended the stream") };
                heard_at = Instant::now();
                let pestered = take(relay, &mut writer, &mut pacer, &payload.data).await?;
                // Disconnecting lets its shutdown finish, and claims nothing.
                ensure!(pestered <= shutdown_timeout, "it is shutting down without our quorum");
            }
            () = sleep_until(pacer.next_repeat().into()) => {
                ensure!(heard_at.elapsed() < RECEIVE_TIMEOUT, "it has gone silent");
            }
        }
    }
}

/// Returns as [`Pacer::pinged`] does.
async fn take(
    relay: &Relay,
    writer: &mut Writer,
    pacer: &mut Pacer,
    payload: &[u8],
) -> Result<Duration> {
    match SenderMessage::decode(payload)? {
        SenderMessage::Wal { start, wal_end, data, .. } => {
            let end = wal_end.max(Lsn::new(start.get().saturating_add(data.len() as u64)));
            relay.upstream.lock().wal_end.iter_mut().for_each(|known| *known = end.max(*known));
            writer.append(start, data).await?;
            // Before our own sync, so that the standbys' syncs overlap it. The primary has flushed
            // this WAL, and what we report waits for both.
            relay.rep.advance_wal_end(writer.position());
            if writer.position() >= wal_end {
                pacer.caught_up();
            }
        }
        SenderMessage::Keepalive { position, reply_requested: true, .. } => {
            return Ok(pacer.pinged(position, Instant::now()));
        }
        _ => {}
    }
    Ok(Duration::ZERO)
}

async fn send(client: &mut Client, message: StandbyMessage) -> Result<()> {
    let message = Frontend::CopyData(wire::copy_data(|out| message.encode(out)));
    timeout(RECEIVE_TIMEOUT, client.wire.send(message)).await.context("it has stopped reading")?
}
