//! The connection to the primary: made, checked and made again.

mod pacing;
mod streaming;

use std::fmt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use syncrep::Lsn;
use tracing::{info, warn};

use crate::client::Client;
use crate::conninfo::ConnInfo;
use crate::relay::{Relay, UpstreamState};
use crate::wal::{Origin, Wal, Writer, history};

/// An error that trying again cannot mend.
#[derive(Debug)]
pub struct Fatal(pub String);

impl fmt::Display for Fatal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Fatal {}

pub struct Upstream {
    pub conninfo: ConnInfo,
    /// Checked to need no escaping.
    pub slot: String,
    pub shutdown_timeout: Duration,
}

impl Upstream {
    /// Starts a new directory from where the upstream's slot stands, waiting until it can.
    pub async fn initialise(&self, directory: &Path) -> Result<Origin> {
        let attempt = async || {
            let (mut client, origin, _) = self.identify().await?;
            if self.slot_position(&mut client).await?.is_none() {
                let slot = &self.slot;
                client
                    .query(&format!("CREATE_REPLICATION_SLOT \"{slot}\" PHYSICAL (RESERVE_WAL)"))
                    .await?;
            }
            let mut start = self.slot_position(&mut client).await?.context("our slot is gone")?;
            let histories = self.histories(&mut client, origin.timeline).await?;
            if let Some((timeline, content)) = histories.first() {
                // This timeline's files begin with the segment in which it branched off.
                start =
                    history::parse(*timeline, content)?.iter().map(|s| s.at).fold(start, Lsn::max);
            }
            let created = Wal::create(directory, &origin, &histories, origin.segment_start(start));
            created.map(|()| origin).map_err(|error| Fatal(format!("{error:#}")).into())
        };
        retry(attempt, |_| ()).await
    }

    /// Streams for as long as the upstream has the log that we store.
    pub async fn follow(&self, relay: &Relay) -> Result<()> {
        let note = |problem: &str| relay.upstream.lock().wal_end = Err(problem.to_owned());
        retry(async || self.stream(relay).await, note).await
    }

    async fn stream(&self, relay: &Relay) -> Result<()> {
        let (mut client, origin, upstream_end) = self.identify().await?;
        let (stored, our_end) = (&relay.wal.origin, relay.wal.end());
        let give_up = |why: String| Fatal(format!("{why}: start again with a new --wal-dir"));
        if !origin.is_same_log(stored) {
            Err(give_up(format!("the upstream is {origin}, but the stored WAL is of {stored}")))?;
        }
        // It was restored from a backup. Waiting until it had caught up would splice two histories.
        if upstream_end < our_end {
            Err(give_up(format!(
                "the upstream's WAL ends at {upstream_end}, before the stored WAL at {our_end}"
            )))?;
        }
        // The slot is our record of what was confirmed. A new one would claim more.
        let slot_position = (self.slot_position(&mut client).await?)
            .ok_or_else(|| give_up(format!("the upstream no longer has the slot {}", self.slot)))?;

        let writer = Writer::new(&relay.wal)?;
        let (slot, start, timeline) = (&self.slot, writer.position(), origin.timeline);
        client
            .query(&format!("START_REPLICATION SLOT \"{slot}\" {start} TIMELINE {timeline}"))
            .await?;
        info!(%start, "streaming from the upstream");
        *relay.upstream.lock() = UpstreamState { wal_end: Ok(upstream_end), slot_position };
        streaming::run(relay, client, writer, slot_position, self.shutdown_timeout).await
    }

    async fn identify(&self) -> Result<(Client, Origin, Lsn)> {
        let mut client = Client::connect(&self.conninfo).await?;
        let row = client.query("IDENTIFY_SYSTEM").await?;
        let size = client.show("wal_segment_size").await?;
        let origin = Origin {
            system: row.parse::<u64>(0)?.to_string(),
            timeline: row.parse(1)?,
            segment_bytes: crate::run::parse_size(&size)?,
            server_version: client.server_version.clone(),
        };
        Ok((client, origin.checked()?, row.parse(2)?))
    }

    /// `None` if we have no slot.
    async fn slot_position(&self, client: &mut Client) -> Result<Option<Lsn>> {
        let slot = client.query(&format!("READ_REPLICATION_SLOT \"{}\"", self.slot)).await?;
        let position = slot.bytes(0).map(|_| slot.parse(1)).transpose();
        position.context("the upstream's slot reserves no WAL: drop it, and use a new --wal-dir")
    }

    /// The history files of `timeline` and its ancestors, its own first.
    async fn histories(&self, client: &mut Client, timeline: u32) -> Result<Vec<(u32, Vec<u8>)>> {
        let (mut wanted, mut histories) = (vec![timeline], Vec::new());
        while let Some(next) = wanted.pop().filter(|&next| next > 1) {
            let row = client.query(&format!("TIMELINE_HISTORY {next}")).await?;
            let content = row.bytes(1).unwrap_or_default().to_vec();
            if next == timeline {
                wanted.extend(history::parse(timeline, &content)?.iter().map(|switch| switch.from));
            }
            histories.push((next, content));
        }
        Ok(histories)
    }
}

async fn retry<T>(attempt: impl AsyncFn() -> Result<T>, note: impl Fn(&str)) -> Result<T> {
    const SHORTEST: Duration = Duration::from_millis(50);
    const LONGEST: Duration = Duration::from_secs(2);
    let (mut pause, mut last_problem) = (SHORTEST, String::new());
    loop {
        let started = Instant::now();
        let problem = match attempt().await {
            Err(error) if !error.is::<Fatal>() => format!("{error:#}"),
            finished => return finished,
        };
        let had_worked = started.elapsed() > LONGEST;
        if had_worked || problem != last_problem {
            warn!("not streaming from the upstream, and trying again: {problem}");
        }
        note(&problem);
        (pause, last_problem) =
            (if had_worked { SHORTEST } else { LONGEST.min(pause * 2) }, problem);
        tokio::time::sleep(pause).await;
    }
}
