//! Tells `tracing` when standbys become or stop being synchronous, and the quorum comes and goes.
//!
//! Names are recorded through `Debug`, which quotes and escapes them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Shared;
use crate::policy::SyncState;
use crate::snapshot::{Label, Snapshots};
use crate::standby::ConnectionId;
use crate::sync::{AtomicUsize, Mutex, Ordering};

#[derive(Debug)]
pub(super) struct Reporter {
    /// Whoever takes this from zero reports, until it is zero again. So no reply waits to report.
    requests: AtomicUsize,
    /// Never contended.
    reported: Mutex<Picture>,
}

#[derive(Debug, Default)]
struct Picture {
    synchronous: BTreeMap<ConnectionId, Arc<Label>>,
    /// `None` under an empty policy.
    has_quorum: Option<bool>,
}

impl Reporter {
    pub(super) fn new() -> Self {
        Self { requests: AtomicUsize::new(0), reported: Mutex::new(Picture::default()) }
    }
}

impl Shared {
    /// Call this, holding no lock, after the candidates or the policy have changed.
    #[cold]
    pub(super) fn report_changes(&self) {
        let Reporter { requests, reported } = &self.reporter;
        // Each of these writes pairs with the next, handing the change to the one who reports.
        if !tracing::enabled!(tracing::Level::WARN) || requests.fetch_add(1, Ordering::AcqRel) > 0 {
            return;
        }
        let mut taken = 1;
        while taken > 0 {
            let (now, mut reported) = (self.picture(), reported.lock());
            report(&reported, &now);
            *reported = now;
            drop(reported);
            taken = requests.fetch_sub(taken, Ordering::AcqRel) - taken;
        }
    }

    fn picture(&self) -> Picture {
        let roster = Arc::clone(self.roster.reader().current());
        let snapshots = roster.listed.iter().zip(&roster.labels).filter_map(|(listed, label)| {
            Some((Arc::clone(label), self.slots.snapshot(listed.slot, listed.connection)?))
        });
        let (snapshots, policy) = (Snapshots(snapshots.collect()), &roster.term.policy);
        let has_quorum = (!policy.is_empty()).then(|| policy.decide(&snapshots).is_some());
        let synchronous = (policy.roles(&snapshots).into_iter().zip(snapshots.0))
            .filter(|(role, _)| role.sync_state >= SyncState::Quorum)
            .map(|(_, (label, data))| (data.connection, label));
        Picture { synchronous: synchronous.collect(), has_quorum }
    }
}

fn report(before: &Picture, now: &Picture) {
    for (from, to, change) in [(before, now, "no longer"), (now, before, "now")] {
        for (id, label) in
            from.synchronous.iter().filter(|(id, _)| !to.synchronous.contains_key(id))
        {
            tracing::info!(name = ?label.name, connection = id.get(), "standby is {change} synchronous");
        }
    }
    match (before.has_quorum, now.has_quorum) {
        (Some(true), Some(false)) => tracing::warn!("quorum lost: commits will wait"),
        (Some(false) | None, Some(true)) => tracing::info!("quorum reached"),
        _ => {}
    }
}
