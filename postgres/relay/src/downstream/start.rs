//! `START_REPLICATION`: checks what is asked for, and sees the stream through changes of the
//! relay's timeline.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use futures_util::SinkExt;
use pgwire::messages::copy::{CopyBothResponse, CopyDone};
use syncrep::Lsn;
use syncrep::replslot::Lease;
use syncrep_votes::Vote;
use tracing::{info, warn};

use super::response::Type::{Int8, Text};
use super::response::{Refusal, complete, row, text};
use super::session::Session;
use super::streaming::{Ending, Stream, refusal_of_other_history};
use super::wire::{self, Backend, Frontend};
use crate::relay::Timeline;
use crate::wal::Switch;

/// Streams the timeline of this `number` from `from`.
pub async fn start_replication(
    session: &mut Session<'_>,
    mut timeline: Arc<Timeline>,
    lease: Option<Arc<Lease>>,
    from: Lsn,
    number: u32,
) -> Result<()> {
    let (relay, settings, name) = (session.relay, session.settings, session.client.name.clone());
    if let Some(why) = relay.refused.why(&name) {
        bail!(refusal_of_other_history(&name, &why));
    }
    let mut switch = end_of(&timeline, number)?;
    if let Some(Switch { at, .. }) = switch.filter(|switch| from > switch.at) {
        let message = format!(
            "requested starting point {from} on timeline {number} is not in this server's history"
        );
        bail!(
            Refusal::new("XX000", message)
                .detail(format!("This server's history forked from timeline {number} at {at}."))
        );
    }

    if switch.is_none_or(|switch| from < switch.at) {
        let mut vote = admit(session, &timeline, lease.as_deref(), from)?;
        let (mut position, mut has_begun) = (from, false);
        let ending = loop {
            let until = switch.map(|switch| switch.at);
            if until.is_some_and(|until| position >= until) {
                break Ending::Timeline;
            }
            let mut stream =
                Stream::new(session, timeline, lease.as_deref(), &mut vote, position, until)?;
            if !std::mem::replace(&mut has_begun, true) {
                stream.check_history().await?;
                session
                    .wire
                    .feed(Backend::CopyBothResponse(CopyBothResponse::new(0, 0, Vec::new())))
                    .await?;
            }
            match stream.run(&mut session.wire).await? {
                // The client's timeline now has an end, and it goes on to that under the new
                // coordinator.
                Ending::Superseded => position = stream.sent,
                ending => break ending,
            }
            drop(stream);
            timeline = relay.timeline().await.context("the relay has no WAL")?;
            switch = end_of(&timeline, number)?;
        };
        if let Some(switch) =
            switch.filter(|_| ending == Ending::Timeline && vote.believed_up_to().is_ok())
        {
            session.has_up_to = switch.at;
        }
        if ending == Ending::Stopped {
            // End the stream as a walsender does when its server shuts down.
            complete(&mut session.wire, "COPY 0").await?;
            settings.patiently(session.wire.flush()).await?;
            bail!("the relay is stopping, and the standby has all its WAL");
        }
        settings.patiently(session.wire.send(Backend::CopyDone(CopyDone::new()))).await?;
        while ending == Ending::Timeline
            && matches!(
                settings.patiently(wire::receive(&mut session.wire)).await?,
                Frontend::CopyData(_)
            )
        {}
    }
    if let Some(Switch { to, at }) = switch {
        row(
            &mut session.wire,
            [("next_tli", Int8, text(to)), ("next_tli_startpos", Text, text(at))],
        )
        .await?;
    }
    complete(&mut session.wire, "START_STREAMING").await
}

fn end_of(timeline: &Timeline, number: u32) -> Result<Option<Switch>, Refusal> {
    if !timeline.wal.has_timeline(number) {
        let message = format!("requested timeline {number} is not in this server's history");
        return Err(Refusal::new("XX000", message));
    }
    Ok(timeline.wal.end_of_timeline(number))
}

fn admit(
    session: &mut Session<'_>,
    timeline: &Timeline,
    lease: Option<&Lease>,
    from: Lsn,
) -> Result<Vote, Refusal> {
    let slot = lease.map(Lease::info).transpose()?.map(|slot| slot.restart());
    if let Some((lease, restart)) = lease.zip(slot) {
        // Where the client itself starts is checked apart from the slot: below against the WAL that
        // is kept, and after a failover against its timeline.
        lease.check_resume(restart)?;
    }
    if from < timeline.wal.oldest() {
        let refusal = Refusal::new("58P01", timeline.wal.removed(from));
        return Err(refusal.detail(format!("The relay's WAL starts at {}.", timeline.wal.oldest())));
    }
    let (name, peer) = (&session.client.name, session.client.peer);
    if timeline.rep.snapshots().iter().any(|(other, _)| other.eq_ignore_ascii_case(name)) {
        warn!(?name, %peer, "another connection has this name: they share one vote");
    }
    info!(?name, %peer, %from, "streaming to a standby");
    session.stopping.get_or_insert_with(|| session.relay.stopping.subscribe());
    let is_excluded = session.settings.non_voting.contains(name);
    Ok(Vote::new(is_excluded, from, slot, session.has_up_to))
}
