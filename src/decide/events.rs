//! Tells `tracing` when standbys become or stop being synchronous, and the quorum comes and goes.
//!
//! A thread that has made a change works out the new [`LoggedState`], swaps it for the last one
//! with a compare-and-swap, and logs the difference. So each difference is logged by one thread,
//! and no lock is held while the subscriber runs.
//!
//! Two threads' lines can reach the log in the wrong order. So each then checks the latest state,
//! and corrects any of its lines that is no longer true.
//!
//! Names are recorded through `Debug`, which quotes and escapes them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Quorum;
use crate::policy::SyncState;
use crate::snapshot::{Label, Snapshots};
use crate::standby::ConnectionId;
use crate::sync::Published;
use crate::walsnd::{VotingConfig, WalSndArray};

/// Remembers what the log last said about the quorum and the synchronous standbys.
pub(super) struct EventLog(Published<LoggedState>);

/// What the log says about a coordinator.
#[derive(Debug)]
pub(super) struct LoggedState {
    synchronous: BTreeMap<ConnectionId, Arc<Label>>,
    quorum: Quorum,
}

impl Default for LoggedState {
    fn default() -> Self {
        Self { synchronous: BTreeMap::new(), quorum: Quorum::NotRequired }
    }
}

enum Event {
    NowSynchronous(ConnectionId, Arc<Label>),
    NoLongerSynchronous(ConnectionId, Arc<Label>),
    QuorumReached,
    QuorumLost,
}

impl EventLog {
    pub(super) fn new() -> Self {
        Self(Published::new(Arc::default()))
    }

    /// Logs how the state that `current` gives differs from the last one.
    pub(super) fn catch_up(&self, name: Option<&str>, current: impl Fn() -> LoggedState) {
        if !tracing::enabled!(tracing::Level::WARN) {
            return;
        }
        // Two tries are enough. If we lose the second as well, its winner read the slots after our
        // change, and logs that for us.
        let swap = |_| {
            let (before, now) = (self.0.load(), Arc::new(current()));
            self.0.replace_if_current(&before, Arc::clone(&now)).then_some((before, now))
        };
        let Some((before, now)) = (0..2).find_map(swap) else { return };

        let mut events = before.transitions_to(&now);
        // A standby that flips during every one of these rounds must not keep us here.
        for _ in 0..3 {
            events.iter().for_each(|event| event.log(name));
            // A later change may have been logged ahead of ours. The last word must be the true
            // one.
            let latest = self.0.load();
            events = events.into_iter().filter_map(|event| latest.correction_of(event)).collect();
        }
    }
}

impl LoggedState {
    pub(super) fn of(config: &VotingConfig, slots: &WalSndArray) -> Self {
        let snapshots = config.labels.iter().filter_map(|(connection, slot, label)| {
            Some((Arc::clone(label), slots.snapshot(*slot, *connection)?))
        });
        let (snapshots, policy) = (Snapshots(snapshots.collect()), config.voters.policy());
        let quorum = match policy.decide(&snapshots) {
            Some(_) => Quorum::Met,
            None if policy.is_empty() => Quorum::NotRequired,
            None => Quorum::Unmet,
        };
        let synchronous = (policy.roles(&snapshots).into_iter().zip(snapshots.0))
            .filter(|(role, _)| role.sync_state >= SyncState::Quorum)
            .map(|(_, (label, data))| (data.connection, label));
        Self { synchronous: synchronous.collect(), quorum }
    }

    fn transitions_to(&self, now: &Self) -> Vec<Event> {
        let gone =
            self.synchronous_but_not_in(now).map(|(id, l)| Event::NoLongerSynchronous(id, l));
        let come = now.synchronous_but_not_in(self).map(|(id, l)| Event::NowSynchronous(id, l));
        let quorum = match (self.quorum, now.quorum) {
            (Quorum::Met, Quorum::Unmet) => Some(Event::QuorumLost),
            (Quorum::Unmet | Quorum::NotRequired, Quorum::Met) => Some(Event::QuorumReached),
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

    /// The opposite of `event`, if this state contradicts it.
    fn correction_of(&self, event: Event) -> Option<Event> {
        let is_synchronous = |id| self.synchronous.contains_key(&id);
        match event {
            Event::NowSynchronous(id, label) if !is_synchronous(id) => {
                Some(Event::NoLongerSynchronous(id, label))
            }
            Event::NoLongerSynchronous(id, label) if is_synchronous(id) => {
                Some(Event::NowSynchronous(id, label))
            }
            Event::QuorumReached if self.quorum == Quorum::Unmet => Some(Event::QuorumLost),
            Event::QuorumLost if self.quorum == Quorum::Met => Some(Event::QuorumReached),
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
