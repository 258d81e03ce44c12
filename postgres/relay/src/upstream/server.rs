//! The commands that an upstream is asked before it streams.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use syncrep::Lsn;
use syncrep::failover::History;
use syncrep_postgres::{Connection, Error};

use crate::exit::NeedsOperator;
use crate::relay::{RELAY_PARAMETER, REPORTED_SETTINGS, SHOWN_SETTINGS};
use crate::size;
use crate::wal::{Origin, parse_history};

/// The first version of PostgreSQL with `READ_REPLICATION_SLOT`.
const OLDEST_VERSION: i32 = 15;
/// What PostgreSQL 18 says when it has invalidated the slot that is asked for.
pub const INVALID_SLOT: &str = "55000";

pub struct Server {
    pub connection: Connection,
    /// Its host and port.
    pub name: String,
    pub origin: Origin,
    pub wal_end: Lsn,
    pub is_primary: bool,
    pub settings: BTreeMap<&'static str, String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    Absent,
    /// It has been invalidated, or was made without reserving WAL.
    KeepsNothing,
    At(Lsn),
}

impl Server {
    pub async fn new(mut connection: Connection) -> Result<Self> {
        let (row, name) = (connection.query("IDENTIFY_SYSTEM").await?, connection.server());
        let version = connection.parameter("server_version").unwrap_or_default();
        ensure!(
            connection.major_version() >= OLDEST_VERSION,
            NeedsOperator(format!(
                "{name} is PostgreSQL {version:?}, and the oldest that the relay supports is {OLDEST_VERSION}"
            ))
        );
        let segment_bytes = size::parse(&connection.show("wal_segment_size").await?)?;
        let (system, timeline) = (row.parse(0, "system identifier")?, row.parse(1, "timeline")?);

        let reported = REPORTED_SETTINGS
            .iter()
            .filter_map(|&(name, _)| Some((name, connection.parameter(name)?)));
        let mut settings: BTreeMap<_, _> = reported.collect();
        for setting in SHOWN_SETTINGS {
            match connection.show(setting).await {
                // Another relay may not know it.
                Err(Error::Server { .. }) => {}
                value => _ = settings.insert(setting, value?),
            }
        }
        let is_primary = connection.parameter("in_hot_standby").as_deref() == Some("off")
            && connection.parameter(RELAY_PARAMETER).is_none();
        let origin = Origin::new(system, timeline, segment_bytes, version)?;
        Ok(Self {
            connection,
            name,
            origin,
            wal_end: row.parse(2, "position")?,
            is_primary,
            settings,
        })
    }

    pub fn page_bytes(&self) -> u64 {
        let size = self.settings.get("wal_block_size").and_then(|size| size.parse().ok());
        size.filter(|&size| size >= 1024).unwrap_or(8192)
    }

    pub async fn slot(&mut self, name: &str) -> Result<Slot> {
        let slot = self.connection.query(&format!("READ_REPLICATION_SLOT \"{name}\"")).await?;
        Ok(match (slot.bytes(0), slot.bytes(1)) {
            (None, _) => Slot::Absent,
            (Some(_), None) => Slot::KeepsNothing,
            (Some(_), Some(_)) => Slot::At(slot.parse(1, "restart position")?),
        })
    }

    /// The same, without streaming from it. A slot that was invalidated for being idle still shows its position.
    pub async fn usable_slot(&mut self, name: &str) -> Result<Slot> {
        let slot = self.slot(name).await?;
        if slot == Slot::Absent || self.connection.major_version() < 18 {
            return Ok(slot);
        }
        // The server takes the slot before it finds that it has no such timeline.
        let start = format!("START_REPLICATION SLOT \"{name}\" 0/0 TIMELINE {}", i32::MAX);
        match self.connection.query(&start).await {
            Err(error) if error.sqlstate() == Some(INVALID_SLOT) => Ok(Slot::KeepsNothing),
            Err(Error::Server { .. }) => Ok(slot),
            other => other
                .map_err(Into::into)
                .and_then(|_| bail!("it streams a timeline that it cannot have")),
        }
    }

    /// Makes the slot in place of the `old` one, and returns where it stands.
    pub async fn make_slot(&mut self, name: &str, old: Slot) -> Result<Lsn> {
        if old != Slot::Absent {
            self.connection.query(&format!("DROP_REPLICATION_SLOT \"{name}\"")).await?;
        }
        self.connection
            .query(&format!("CREATE_REPLICATION_SLOT \"{name}\" PHYSICAL (RESERVE_WAL)"))
            .await?;
        match self.slot(name).await? {
            Slot::At(position) => Ok(position),
            _ => bail!("the slot {name} was lost as soon as it was made"),
        }
    }

    pub async fn history_file(&mut self, timeline: u32) -> Result<Vec<u8>, Error> {
        let row = self.connection.query(&format!("TIMELINE_HISTORY {timeline}")).await?;
        Ok(row.bytes(1).unwrap_or_default().to_vec())
    }

    pub async fn history(&mut self) -> Result<History> {
        let timeline = self.origin.timeline;
        let content = if timeline == 1 { Vec::new() } else { self.history_file(timeline).await? };
        parse_history(timeline, &content)
    }
}
