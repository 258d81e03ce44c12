//! The connection to the primary: made, checked and made again.

mod hosts;
mod pacing;
mod retry;
mod server;
mod streaming;
mod timelines;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use syncrep::Lsn;
use syncrep_postgres::{ConnInfo, Error};
use tracing::{info, warn};

use self::hosts::Hosts;
use self::retry::Retry;
use self::server::{INVALID_SLOT, Server, Slot};
use self::streaming::Streaming;
use crate::exit::{NeedsOperator, flattened};
use crate::primary;
use crate::relay::{Commits, Link, Relay, Timeline};
use crate::wal::{Progress, Wal, Writer};

/// What PostgreSQL says when the WAL that is asked for has been removed.
const UNDEFINED_FILE: &str = "58P01";

#[derive(Clone, Copy)]
pub struct Timeouts {
    /// After a third of this in silence the primary is pinged, and after all of it given up on.
    pub receive: Duration,
    /// How long a primary that is shutting down may wait for our quorum.
    pub shutdown: Duration,
}

pub struct Upstream {
    hosts: Hosts,
    /// The name of our slot on the upstream. It has been checked to need no escaping.
    slot: String,
    accept_loss: Option<u32>,
    timeouts: Timeouts,
    /// Whether the settings have been good enough to reach a server with.
    has_connected: bool,
    has_read_slot: bool,
    /// The server on which our slot was found invalid, until it has been made again.
    replacing_slot_on: Option<String>,
    /// Where our WAL ended, if the last stream failed for want of a segment.
    missing_wal: Option<Lsn>,
}

impl Upstream {
    pub fn new(
        conninfo: ConnInfo,
        slot: String,
        accept_loss: Option<u32>,
        timeouts: Timeouts,
    ) -> Self {
        Self {
            hosts: Hosts::new(conninfo.or("fallback_application_name", "syncrep_relay")),
            slot,
            accept_loss,
            timeouts,
            has_connected: false,
            has_read_slot: false,
            replacing_slot_on: None,
            missing_wal: None,
        }
    }

    /// Starts a new directory from where the upstream's slot stands, waiting until it can.
    pub async fn initialise(&mut self, relay: &Relay) -> Result<Arc<Timeline>> {
        let mut retry = Retry::default();
        loop {
            if let Some(timeline) = relay.timeline().await {
                return Ok(timeline);
            }
            retry.after(self.create_directory(relay), relay).await?;
        }
    }

    /// Streams for as long as the upstream has the log that we store, or one that continues it.
    pub async fn follow(&mut self, relay: &Relay) -> Result<()> {
        let mut retry = Retry::default();
        loop {
            retry.after(self.stream(relay), relay).await?;
        }
    }

    async fn connect(&mut self, relay: &Relay) -> Result<Server> {
        let connected = self.hosts.connect().await;
        relay.upstream.lock().is_gone = connected.as_ref().is_err_and(|it| !it.may_have_primary);
        let connection = connected.map_err(|failure| match failure.error {
            error @ Error::Settings(_) if !self.has_connected => NeedsOperator::from_error(error),
            error => error.into(),
        })?;
        let server = Server::new(connection).await?;
        self.has_connected = true;
        relay.upstream.lock().settings = server.settings.clone();
        Ok(server)
    }

    async fn create_directory(&mut self, relay: &Relay) -> Result<()> {
        let mut server = self.connect(relay).await?;
        let history = server.history().await?;
        let (position, confirmed_at_most) = match server.usable_slot(&self.slot).await? {
            // An earlier relay may have acknowledged that much.
            Slot::At(position) => (position, position),
            absent => (server.make_slot(&self.slot, absent).await?, Lsn::ZERO),
        };
        let directory = relay.storage.directory.clone();
        timelines::store_history_files(&mut server, &directory, &history, 1).await?;
        let (origin, progress) =
            (server.origin, Progress { synced: Lsn::ZERO, confirmed: position, confirmed_at_most });
        // A server that was made from a backup may lack the segments of earlier timelines.
        let start = position.max(history.start());
        let create = move || Wal::create(&directory, &origin, &history, start, progress);
        relay.change_timeline(create).await.map(drop)
    }

    /// Connects, checks the upstream, and streams. It returns `Ok` only at the end of an old
    /// timeline.
    async fn stream(&mut self, relay: &Relay) -> Result<()> {
        let mut server = self.connect(relay).await?;
        let mut timeline = relay.timeline().await.context("there is no WAL yet")?;
        let (stored, origin) = (timeline.wal.origin.clone(), server.origin.clone());
        if !origin.is_same_system(&stored) {
            bail!(NeedsOperator(format!(
                "the upstream is {origin}, but the stored WAL is of {stored}: start again with a new --wal-dir"
            )));
        }
        if origin.timeline < stored.timeline {
            // An old primary that has come back must not hide the new one from us.
            self.hosts.prefer_another();
            bail!(
                "{} is still on timeline {}, and we are on {}",
                server.name,
                origin.timeline,
                stored.timeline
            );
        }

        let history = server.history().await?;
        let fork = timelines::check(&timeline.wal, &server, &history, self.accept_loss)?;
        self.check_end(&server, timeline.wal.end().min(fork))?;
        let slot_position = self.slot_position(&mut server, &timeline).await?;
        let directory = &relay.storage.directory;
        timelines::store_history_files(&mut server, directory, &history, stored.timeline).await?;
        if origin.timeline > stored.timeline {
            let (old, new) = (Arc::clone(&timeline), origin.clone());
            let switch = move || {
                old.slots.rewind(fork).map_err(flattened)?;
                old.wal.switch_to(&new, &history, fork)
            };
            timeline = relay.change_timeline(switch).await?;
            info!(
                "following timeline {}, which leaves timeline {} at {fork}",
                origin.timeline, stored.timeline
            );
        }

        timelines::check_previous_segment(&timeline.wal, &server).await?;
        // No WAL need be held back any longer.
        timeline.rep.advance_wal_end(timeline.wal.end());
        let name = server.name.clone();
        let streamed = self.stream_timeline(relay, &timeline, server, slot_position).await;
        let was_missing = self.missing_wal.take();
        streamed.map_err(|error| match error.downcast_ref().and_then(Error::sqlstate) {
            // A promotion renames the last segment, so the first such failure may be only a race
            // with that.
            Some(UNDEFINED_FILE) if was_missing != Some(timeline.wal.end()) => {
                self.missing_wal = Some(timeline.wal.end());
                error
            }
            Some(UNDEFINED_FILE) => NeedsOperator::from_error(error.context(format!(
                "the upstream has removed WAL that the relay lacks, from {}: put its segments back \
                 into pg_wal, or start again with a new --wal-dir",
                origin.segment_start(timeline.wal.end())
            ))),
            Some(INVALID_SLOT) => {
                self.replacing_slot_on = Some(name);
                error
            }
            _ => error,
        })
    }

    fn check_end(&mut self, server: &Server, our_end: Lsn) -> Result<()> {
        if server.wal_end >= our_end {
            return Ok(());
        }
        let problem = format!(
            "the upstream's WAL ends at {}, before the stored WAL at {our_end}",
            server.wal_end
        );
        if server.is_primary {
            // It was restored from a backup. Waiting until it had caught up would splice two
            // histories.
            bail!(NeedsOperator(format!("{problem}: start again with a new --wal-dir")));
        }
        self.hosts.prefer_another();
        bail!("{problem}; it is a standby or a relay, and may yet catch up")
    }

    /// Where our slot on the upstream stands, once it is fit for use.
    async fn slot_position(&mut self, server: &mut Server, timeline: &Timeline) -> Result<Lsn> {
        let is_new_timeline = server.origin.timeline > timeline.wal.origin.timeline;
        let slot = server.slot(&self.slot).await?;
        let is_replacing = self.replacing_slot_on.as_ref() == Some(&server.name);
        let is_first_look = !std::mem::replace(&mut self.has_read_slot, true);
        match slot {
            Slot::At(position) if !is_replacing => {
                if is_first_look && timeline.wal.had_no_progress && !is_new_timeline {
                    // The slot is the only record of what an earlier run confirmed.
                    timeline.wal.progress.advance(Lsn::ZERO, position)?;
                }
                return Ok(position);
            }
            Slot::Absent if !is_new_timeline && !is_replacing => {
                let (name, slot) = (&server.name, self.slot.clone());
                if !server.is_primary && self.hosts.prefer_another() {
                    bail!(
                        "{name} is a standby without the slot {slot}: add target_session_attrs=primary"
                    );
                }
                // A backup has no slots, so this may be one that has since written other WAL.
                bail!(NeedsOperator(format!(
                    "the upstream no longer has the slot {slot}. If it was restored from a backup, \
                     start again with a new --wal-dir. If not, run there: \
                     SELECT pg_create_physical_replication_slot('{slot}', true)"
                )));
            }
            Slot::Absent => {}
            _ => warn!("the slot {} keeps no WAL on the upstream, and is made again", self.slot),
        }
        self.replacing_slot_on = Some(server.name.clone());
        let position = server.make_slot(&self.slot, slot).await?;
        self.replacing_slot_on = None;
        Ok(position)
    }

    async fn stream_timeline(
        &self,
        relay: &Relay,
        timeline: &Timeline,
        mut server: Server,
        slot_position: Lsn,
    ) -> Result<()> {
        let writer = Writer::new(&timeline.wal)?;
        let (slot, start) = (&self.slot, writer.position());
        let wanted = timeline.wal.timeline_of_segment(start);
        let until = timeline.wal.end_of_timeline(wanted).map(|end| end.at);

        let connection = &mut server.connection;
        let application_name = connection.parameter("application_name").unwrap_or_default();
        let mut commits = Commits::default();
        if server.is_primary {
            commits = primary::commits(connection, &application_name).await?;
        }
        connection
            .query(&format!("START_REPLICATION SLOT \"{slot}\" {start} TIMELINE {wanted}"))
            .await?;
        info!(%start, timeline = wanted, server = server.name, "streaming from the upstream");
        commits.why_unprotected.iter().for_each(|why| warn!("{why}"));
        relay.upstream.lock().link = Ok(Link {
            conninfo: connection.for_this_server(),
            wal_end: server.wal_end,
            is_primary: server.is_primary,
            application_name,
            commits,
            asked_at: Instant::now(),
        });
        let streaming =
            Streaming { relay, timeline, until, slot_position, timeouts: self.timeouts };
        streaming.run(server.connection, writer).await
    }
}
