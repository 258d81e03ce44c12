//! Tells `tracing` when standbys become or stop being synchronous, and the quorum comes and goes.
//!
//! Each thread that makes a change takes a picture of the result, swaps it for the last one, and
//! logs the difference. Nothing is held while the subscriber runs. Names are recorded through
//! `Debug`, which quotes and escapes them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Shared;
use crate::policy::SyncState;
use crate::snapshot::{Label, Snapshots};
use crate::standby::ConnectionId;

#[derive(Debug, Default)]
pub(super) struct Picture {
    synchronous: BTreeMap<ConnectionId, Arc<Label>>,
    /// `None` under an empty policy.
    has_quorum: Option<bool>,
}

enum Event {
    NowSynchronous(ConnectionId, Arc<Label>),
    NoLongerSynchronous(ConnectionId, Arc<Label>),
    QuorumReached,
    QuorumLost,
}

impl Shared {
    /// Call this, holding no lock, after the candidates or the policy have changed.
    #[cold]
    pub(super) fn report_changes(&self) {
        if !tracing::enabled!(tracing::Level::WARN) {
            return;
        }
        // Two tries are enough. If we lose the second as well, its winner took its picture after our
        // change, and logs that for us.
        let swap = |_| {
            let (before, now) = (self.reported.load(), Arc::new(self.picture()));
            self.reported.replace_if_current(&before, Arc::clone(&now)).then_some((before, now))
        };
        let Some((before, now)) = (0..2).find_map(swap) else { return };

        let mut events = before.changes_to(&now);
        // A standby that flips during every one of these rounds must not keep us here.
        for _ in 0..3 {
            events.iter().for_each(|event| event.log(self.name.as_deref()));
            // A later change may have been logged ahead of ours. The last word must be the true one.
            let latest = self.reported.load();
            events = events.into_iter().filter_map(|event| latest.correction_of(event)).collect();
        }
    }

    fn picture(&self) -> Picture {
        let roster = self.roster.load();
        let snapshots = roster.labels.iter().filter_map(|(connection, slot, label)| {
            Some((Arc::clone(label), self.slots.snapshot(*slot, *connection)?))
        });
        let (snapshots, policy) = (Snapshots(snapshots.collect()), roster.voters.policy());
        let has_quorum = (!policy.is_empty()).then(|| policy.decide(&snapshots).is_some());
        let synchronous = (policy.roles(&snapshots).into_iter().zip(snapshots.0))
            .filter(|(role, _)| role.sync_state >= SyncState::Quorum)
            .map(|(_, (label, data))| (data.connection, label));
        Picture { synchronous: synchronous.collect(), has_quorum }
    }
}

impl Picture {
    fn changes_to(&self, now: &Self) -> Vec<Event> {
        let gone =
            self.synchronous_but_not_in(now).map(|(id, l)| Event::NoLongerSynchronous(id, l));
        let come = now.synchronous_but_not_in(self).map(|(id, l)| Event::NowSynchronous(id, l));
        let quorum = match (self.has_quorum, now.has_quorum) {
            (Some(true), Some(false)) => Some(Event::QuorumLost),
            (Some(false) | None, Some(true)) => Some(Event::QuorumReached),
            _ => None,
        };
        gone.chain(come).chain(quorum).collect()
    }

    fn synchronous_but_not_in(
        &self,
        other: &Self,
    ) -> impl Iterator<Item = (ConnectionId, Arc<Label>)> {
        let only_here =
            self.synchronous.iter().filter(|(id, _)| !other.synchronous.contains_key(id));
        only_here.map(|(&id, label)| (id, Arc::clone(label)))
    }

    /// The opposite of `event`, if this picture says the opposite.
    fn correction_of(&self, event: Event) -> Option<Event> {
        let is_synchronous = |id| self.synchronous.contains_key(&id);
        match event {
            Event::NowSynchronous(id, label) if !is_synchronous(id) => {
                Some(Event::NoLongerSynchronous(id, label))
            }
            Event::NoLongerSynchronous(id, label) if is_synchronous(id) => {
                Some(Event::NowSynchronous(id, label))
            }
            Event::QuorumReached if self.has_quorum == Some(false) => Some(Event::QuorumLost),
            Event::QuorumLost if self.has_quorum == Some(true) => Some(Event::QuorumReached),
            _ => None,
        }
    }
}

impl Event {
    /// An unnamed coordinator's events have no `log` field.
    fn log(&self, log: Option<&str>) {
        let log = log.map(tracing::field::debug);
        let (id, label, change) = match self {
            Self::NowSynchronous(id, label) => (id, label, "now"),
            Self::NoLongerSynchronous(id, label) => (id, label, "no longer"),
            Self::QuorumReached => return tracing::info!(log, "quorum reached"),
            Self::QuorumLost => return tracing::warn!(log, "quorum lost: commits will wait"),
        };
        tracing::info!(log, name = ?label.name, connection = id.get(), "standby is {change} synchronous");
    }
}
