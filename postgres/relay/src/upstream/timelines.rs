//! Whether the upstream's history may be followed, and the files that standbys need to follow it
//! too.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use syncrep::Lsn;
use syncrep::failover::History;
use syncrep::sender::SenderMessage;
use syncrep_postgres::{Connection, Error};
use tokio::task::spawn_blocking;
use tracing::warn;

use super::server::Server;
use crate::exit::NeedsOperator;
use crate::primary::PROBE_NAME;
use crate::wal::{Wal, files, history_file_name};

/// How many numbers below the upstream's timeline are tried for files of abandoned ones.
const RECENT_TIMELINES: u32 = 64;

/// Returns where the upstream's history leaves ours, or the highest position if it does not.
pub fn check(
    wal: &Wal,
    server: &Server,
    history: &History,
    accept_loss: Option<u32>,
) -> Result<Lsn> {
    // Two standbys can each be promoted to the same number, and their files would have the same
    // names.
    let twin = history
        .iter()
        .find(|&(term, start)| wal.history.iter().any(|ours| ours.0 == term && ours.1 != start));
    if let Some((term, start)) = twin {
        bail!(NeedsOperator(format!(
            "the upstream's timeline {term} starts at {start}, and is not the timeline {term} of the \
             stored WAL: start again with a new --wal-dir"
        )));
    }
    let (fork, timeline) =
        (wal.history.common_prefix(Lsn::MAX, history, Lsn::MAX), server.origin.timeline);
    if fork != Lsn::MAX && timeline == wal.origin.timeline {
        bail!(NeedsOperator(format!(
            "the upstream has another history from {fork}: start again with a new --wal-dir"
        )));
    }
    if wal.has_acknowledged_beyond(fork, server.page_bytes())? {
        let progress = wal.progress.get();
        let certainty =
            if progress.confirmed < progress.confirmed_at_most { "may have been" } else { "was" };
        let loss = format!(
            "timeline {timeline} of {} forks off at {fork}, but WAL up to {} {certainty} acknowledged",
            server.name, progress.confirmed_at_most
        );
        if accept_loss != Some(timeline) {
            bail!(NeedsOperator(format!(
                "{loss}: promote a standby that has it, or give it up with --accept-loss {timeline}"
            )));
        }
        warn!("{loss}: it is given up");
    }
    Ok(fork)
}

/// Fetching the last segment again shows whether the upstream has written other WAL than we have.
/// But just after a switch that segment is all but empty, so this compares the end of the one
/// before.
pub async fn check_previous_segment(wal: &Arc<Wal>, server: &Server) -> Result<()> {
    let stored = Arc::clone(wal);
    let Some((start, ours)) = spawn_blocking(move || stored.end_of_previous_segment()).await??
    else {
        return Ok(());
    };
    let conninfo = server.connection.for_this_server().with("application_name", PROBE_NAME);
    let timeline = wal.timeline_of_segment(start);
    let fetch = async {
        let mut upstream = Connection::connect(&conninfo).await.ok()?;
        upstream.query(&format!("START_REPLICATION {start} TIMELINE {timeline}")).await.ok()?;
        upstream.receive().await.ok()?
    };
    // The upstream need not have that segment any more, or room for another connection.
    let Ok(Some(message)) = tokio::time::timeout(Duration::from_secs(5), fetch).await else {
        return Ok(());
    };
    if let SenderMessage::Wal { data, .. } = SenderMessage::decode(&message)?
        && data.iter().zip(&ours).any(|(theirs, ours)| theirs != ours)
    {
        bail!(NeedsOperator(format!(
            "the upstream's WAL differs from the stored WAL after {start}"
        )));
    }
    Ok(())
}

/// Stores the history files that we lack, and those of every timeline after `current`.
///
/// A standby asks for the file of every number up to the server's, abandoned timelines too.
pub async fn store_history_files(
    server: &mut Server,
    directory: &Path,
    history: &History,
    current: u32,
) -> Result<()> {
    let latest = server.origin.timeline;
    let ancestors = history.iter().filter_map(|(term, _)| u32::try_from(term.get()).ok());
    let numbers: BTreeSet<_> =
        ancestors.chain(latest.saturating_sub(RECENT_TIMELINES)..=latest).collect();
    for &timeline in numbers.range(2..) {
        let (directory, name) = (directory.to_owned(), history_file_name(timeline));
        if timeline <= current && directory.join(&name).exists() {
            continue;
        }
        match server.history_file(timeline).await {
            Err(Error::Server { .. }) if timeline != latest => {}
            content => {
                let content = content?;
                spawn_blocking(move || files::replace(&directory, &name, [content])).await??;
            }
        }
    }
    Ok(())
}
