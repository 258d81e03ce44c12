//! The connection to the primary: made, checked and made again.

mod pacing;
mod streaming;

use std::fmt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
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
            let (mut start, _) = self.slot_position(&mut client).await?;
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
        let note = |problem: &str| relay.upstream.lock().problem = Some(problem.to_owned());
        retry(async || self.stream(relay).await, note).await
    }

    async fn stream(&self, relay: &Relay) -> Result<()> {
        let (mut client, origin, upstream_end) = self.identify().await?;
        let (stored, our_end) = (&relay.wal.origin, relay.wal.end());
        if !origin.is_same_log(stored) {
            let both = format!("the upstream is {origin}, but the stored WAL is of {stored}");
            return Err(Fatal(format!("{both}: start again with a new --wal-dir")).into());
        }
        ensure!(
            our_end <= upstream_end,
            "its WAL ends at {upstream_end}, before ours at {our_end}"
        );

        let (position, is_new) = self.slot_position(&mut client).await?;
        let writer = Writer::new(&relay.wal)?;
        let (slot, start, timeline) = (&self.slot, writer.position(), origin.timeline);
        client
            .query(&format!("START_REPLICATION SLOT \"{slot}\" {start} TIMELINE {timeline}"))
            .await?;
        info!(%start, "streaming from the upstream");
        // A slot that had to be made again says nothing of what was confirmed.
        let slot_position = if is_new { Lsn::ZERO } else { position };
        *relay.upstream.lock() = UpstreamState { problem: None, slot_position };
        streaming::run(relay, client, writer, position, self.shutdown_timeout).await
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

    /// Creates our slot if there is none, and says whether it did.
    async fn slot_position(&self, client: &mut Client) -> Result<(Lsn, bool)> {
        let read = format!("READ_REPLICATION_SLOT \"{}\"", self.slot);
        let is_new = client.query(&read).await?.bytes(0).is_none();
        if is_new {
            let create =
                format!("CREATE_REPLICATION_SLOT \"{}\" PHYSICAL (RESERVE_WAL)", self.slot);
            client.query(&create).await?;
        }
        let position = client.query(&read).await?.parse(1);
        let hint = "the upstream's slot reserves no WAL: drop it, and the relay will create it";
        Ok((position.context(hint)?, is_new))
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
