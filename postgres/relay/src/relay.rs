//! What the relay's tasks share, and how much WAL it keeps.
//!
//! All tasks run on one thread. The upstream task writes the primary's WAL, publishes its end to
//! the coordinator, and reports the watermarks back. Each downstream task sends that WAL to one
//! client, and gives its replies to the coordinator. Disk work that may block runs on other
//! threads.
//!
//! # Invariants
//!
//! - Each timeline has a coordinator of its own, and the old one is closed first. So what standbys
//!   confirmed beyond a fork can confirm nothing on the new timeline.
//! - WAL is removed only once it is confirmed, and no slot or connected client needs it.
//! - Removing WAL and changing the timeline both hold `disk`, so they never overlap.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use syncrep::replslot::{SlotError, SlotStore};
use syncrep::{ConnectionId, Feedback, Level, Lsn, Policy, Positions, State, SyncRep, Wait};
use syncrep_postgres::ConnInfo;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;
use tracing::warn;

use crate::exit::{NeedsOperator, flattened};
use crate::refused::Refused;
use crate::wal::{Origin, Wal, files};

/// The upstream's settings that a server reports at log-in, each with what clients are told until
/// we know better. A relay stands in for its upstream, so that `target_session_attrs` treats them
/// alike.
pub const REPORTED_SETTINGS: [(&str, Option<&str>); 9] = [
    ("DateStyle", Some("ISO, MDY")),
    ("default_transaction_read_only", Some("off")),
    ("in_hot_standby", Some("off")),
    ("IntervalStyle", Some("postgres")),
    ("search_path", None),
    ("server_encoding", Some("UTF8")),
    ("server_version", None),
    ("standard_conforming_strings", Some("on")),
    ("TimeZone", Some("UTC")),
];

/// More of its settings, which clients may ask for.
pub const SHOWN_SETTINGS: [&str; 5] =
    ["block_size", "data_checksums", "server_version_num", "wal_block_size", "wal_level"];

/// Reported at log-in by relays alone.
pub const RELAY_PARAMETER: &str = "syncrep.relay_version";

pub struct Storage {
    pub directory: PathBuf,
    pub keep: u64,
    pub max_slot_keep: Option<u64>,
}

pub struct Relay {
    pub storage: Storage,
    /// Tells this run of this relay from any other, whatever address a client knows it by.
    pub instance: String,
    max_standbys: usize,
    /// The current timeline's coordinator. Before there is a timeline, it only holds the policy.
    rep: Mutex<SyncRep>,
    /// `None` until the directory has been started from an upstream.
    timeline: watch::Sender<Option<Arc<Timeline>>>,
    /// Held while segments are removed, and while the timeline changes.
    disk: tokio::sync::Mutex<()>,
    pub upstream: Mutex<UpstreamState>,
    /// Asks for the primary's settings to be read again; and is signalled when they have been.
    pub settings_wanted: Notify,
    pub settings_read: Notify,
    pub refused: Arc<Refused>,
    /// Signalled when the upstream waits for a reply that only the standbys can improve on.
    pub reply_wanted: watch::Sender<()>,
    /// True once the relay is stopping. Each client that has streamed holds a receiver.
    pub stopping: watch::Sender<bool>,
}

/// The log as one timeline has it. Its coordinator is closed when the relay leaves it.
pub struct Timeline {
    pub rep: SyncRep,
    pub wal: Arc<Wal>,
    pub slots: SlotStore,
    /// After a crash of the machine, an earlier run may have confirmed more WAL than we can serve
    /// yet. This is the end of that WAL, and otherwise zero. A standby that lacks it must not
    /// establish the policy.
    pub unseen_floor: Lsn,
    pub standbys: Mutex<BTreeMap<ConnectionId, StandbyNote>>,
    /// For each level, one wait that stands for all the commits that wait on the primary.
    pub waits: Mutex<[Option<Wait>; 3]>,
    /// Each watermark, and when it last rose or had nothing to confirm.
    last_progress: Mutex<[(Lsn, Instant); 3]>,
}

/// What the coordinator does not know of a connection.
#[derive(Clone, Default)]
pub struct StandbyNote {
    /// Its last reply, of which less may count.
    pub reported: Positions,
    pub why_no_vote: Option<String>,
}

pub struct UpstreamState {
    /// The stream, or why there is none.
    pub link: Result<Link, String>,
    /// Whether the last attempt to connect found no server that could be the primary.
    pub is_gone: bool,
    /// Those of its settings that our own clients are shown, as last heard.
    pub settings: BTreeMap<&'static str, String>,
}

#[derive(Clone)]
pub struct Link {
    pub conninfo: ConnInfo,
    /// The end of its WAL, as last heard.
    pub wal_end: Lsn,
    /// False for a standby or another relay, which our own standbys may be ahead of.
    pub is_primary: bool,
    /// What it calls us.
    pub application_name: String,
    pub commits: Commits,
    /// When `commits` was last asked for.
    pub asked_at: Instant,
}

/// How the primary's commits wait, by its own settings.
#[derive(Clone, Default)]
pub struct Commits {
    /// `None` if they do not wait, or the upstream is not a primary.
    pub level: Option<Level>,
    /// Why they could be acknowledged without us.
    pub why_unprotected: Option<String>,
}

impl Relay {
    pub fn open(storage: Storage, policy: Policy, max_standbys: usize) -> Result<Self> {
        let rep =
            SyncRep::new(policy, Lsn::ZERO, max_standbys).map_err(NeedsOperator::from_error)?;
        let upstream = UpstreamState {
            link: Err("connecting".into()),
            is_gone: false,
            settings: BTreeMap::new(),
        };
        let mut instance = [0; 16];
        openssl::rand::rand_bytes(&mut instance)?;
        let relay = Self {
            instance: format!("{:032x}", u128::from_ne_bytes(instance)),
            settings_wanted: Notify::new(),
            settings_read: Notify::new(),
            refused: Arc::new(Refused::open(&storage.directory)?),
            storage,
            max_standbys,
            rep: Mutex::new(rep),
            timeline: watch::Sender::new(None),
            disk: tokio::sync::Mutex::new(()),
            upstream: Mutex::new(upstream),
            reply_wanted: watch::Sender::new(()),
            stopping: watch::Sender::new(false),
        };
        if let Some(origin) = Origin::read(&relay.storage.directory)? {
            let wal = Wal::open(&relay.storage.directory, origin)?;
            // A standby may have been promoted meanwhile, without the WAL that was never acknowledged. Any
            // other that took this WAL could then not follow it.
            let served = wal.progress.get().confirmed.clamp(wal.oldest(), wal.end());
            relay.publish(served, wal)?;
        }
        Ok(relay)
    }

    pub fn rep(&self) -> SyncRep {
        self.rep.lock().clone()
    }

    /// The current timeline, once any change of timeline that is under way has ended.
    pub async fn timeline(&self) -> Option<Arc<Timeline>> {
        let is_settled =
            |it: &Option<Arc<Timeline>>| !it.as_ref().is_some_and(|it| it.rep.is_closed());
        self.timeline.subscribe().wait_for(is_settled).await.ok()?.clone()
    }

    /// Stops all streams, lets `change` alter the directory, and goes on with the timeline that is
    /// then in it.
    pub async fn change_timeline(
        &self,
        change: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<Arc<Timeline>> {
        let _disk = self.disk.lock().await;
        self.rep().close();
        let directory = self.storage.directory.clone();
        let (changed, wal) = spawn_blocking(move || {
            // A change that fails leaves the old timeline or the new one, whole.
            let changed = change();
            let origin = Origin::read(&directory).transpose();
            (changed, origin.map(|origin| Wal::open(&directory, origin?)))
        })
        .await?;
        // Without a timeline there is nothing to go on with, so that is not tried again.
        let timeline = wal.map(|wal| wal.and_then(|wal| self.publish(wal.end(), wal))).transpose();
        let timeline = timeline.map_err(NeedsOperator::from_error)?;
        changed?;
        timeline.ok_or_else(|| NeedsOperator("the directory has been emptied".into()).into())
    }

    /// WAL beyond `served` is held back until the upstream has shown that it is still on this timeline.
    fn publish(&self, served: Lsn, wal: Wal) -> Result<Arc<Timeline>> {
        let slots = self.timeline.borrow().as_ref().map(|timeline| timeline.slots.clone());
        let slots = slots.map_or_else(|| self.open_slots(wal.oldest()), Ok)?;
        let rep = SyncRep::new(self.rep().policy(), served, self.max_standbys)?;
        let unseen_floor = Some(wal.progress.get().confirmed_at_most).filter(|&it| it > served);
        let timeline = Arc::new(Timeline {
            rep: rep.clone(),
            wal: Arc::new(wal),
            slots,
            unseen_floor: unseen_floor.unwrap_or_default(),
            standbys: Mutex::default(),
            waits: Mutex::default(),
            last_progress: Mutex::new([(Lsn::ZERO, Instant::now()); 3]),
        });
        *self.rep.lock() = rep;
        self.timeline.send_replace(Some(Arc::clone(&timeline)));
        Ok(timeline)
    }

    fn open_slots(&self, oldest_wal: Lsn) -> Result<SlotStore> {
        let slots = SlotStore::open(self.storage.directory.join("slots"), oldest_wal);
        let slots = slots.map_err(|error| match error {
            SlotError::Io { .. } => flattened(error),
            _ => NeedsOperator::from_error(error),
        })?;
        slots.set_cap(self.storage.max_slot_keep);
        Ok(slots)
    }

    pub async fn tidy_regularly(&self) -> Infallible {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let _disk = self.disk.lock().await;
            let Some(timeline) = self.timeline.borrow().clone() else { continue };
            Level::ALL.into_iter().for_each(|level| _ = timeline.stalled_for(level));
            let (keep, refused) = (self.storage.keep, Arc::clone(&self.refused));
            if let Ok(Err(error)) =
                spawn_blocking(move || timeline.tidy(keep).and(refused.sync())).await
            {
                warn!("{error:#}");
            }
        }
    }

    /// Returns once every client that streams has taken all the WAL, or left.
    pub async fn drain(&self) {
        self.upstream.lock().link = Err("the relay is stopping".into());
        self.stopping.send_replace(true);
        self.stopping.closed().await;
    }

    /// Nothing may be acknowledged upstream after this.
    pub async fn close(&self) -> Result<()> {
        let Some(timeline) = self.timeline.borrow().clone() else { return Ok(()) };
        // A change of timeline that was cut short may still be writing.
        if timeline.rep.is_closed() {
            return Ok(());
        }
        timeline.slots.sync().map_err(flattened)?;
        timeline.wal.progress.close()?;
        self.refused.sync()
    }
}

impl Timeline {
    /// The last confirmed flush position, in this run or an earlier one.
    pub fn confirmed(&self) -> Lsn {
        // Only confirmed WAL is ever removed.
        let earlier = self.wal.progress.get().confirmed.max(self.wal.oldest());
        self.rep.watermark(Level::Flush).max(earlier)
    }

    /// Whether we serve every commit that was ever acknowledged from this directory.
    pub fn serves_all_acknowledged(&self) -> bool {
        self.rep.wal_end() >= self.unseen_floor
    }

    /// What the standbys need, whether they are connected or have only left a slot.
    pub fn oldest_feedback(&self) -> Feedback {
        self.rep.oldest_feedback().oldest(self.slots.oldest_feedback())
    }

    /// For how long WAL has been waiting without the watermark rising. It must be called regularly.
    pub fn stalled_for(&self, level: Level) -> Duration {
        let (watermark, last) =
            (self.rep.watermark(level), &mut self.last_progress.lock()[level as usize]);
        if watermark > last.0 || watermark >= self.rep.wal_end() {
            *last = (watermark, Instant::now());
        }
        last.1.elapsed()
    }

    /// Syncs the slots, and removes the WAL that is confirmed and that nobody needs. Blocks.
    fn tidy(&self, keep_bytes: u64) -> Result<()> {
        // Go on even if the sync fails. The slots then stay where they were, and removing WAL may
        // free the space that it needs.
        let synced =
            files::with_reserve(self.wal.directory(), || self.slots.sync().map_err(flattened));
        let status = self.rep.status();
        let streaming =
            status.standbys().iter().filter(|row| row.snapshot().state() != State::Startup);
        let needs = streaming.map(|row| match row.snapshot().positions().get(Level::Flush) {
            Lsn::ZERO => row.sent(),
            flushed => flushed.min(row.sent()),
        });
        let kept = Lsn::new(status.wal_end().get().saturating_sub(keep_bytes));
        let wanted = needs.fold(kept.min(self.confirmed()), Lsn::min);
        self.wal.remove_before(self.slots.trim(self.wal.origin.segment_start(wanted)))?;
        synced
    }
}
