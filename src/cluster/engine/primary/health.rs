//! Whether the primary can commit, and whether another node should take its place.

use std::time::{Duration, Instant};

use super::presence::Presence;
use super::standby::Standby;
use crate::cluster::engine::local::Local;
use crate::cluster::engine::outside::Outside;
use crate::cluster::status::Condition;
use crate::coordinator::SyncRep;
use crate::lsn::Lsn;

#[derive(Debug)]
pub(super) struct Health {
    pub(super) condition: Condition,
    /// If not, its standbys count it as lost.
    pub(super) is_healthy: bool,
    took_office: Instant,
    has_committed: bool,
    /// What is confirmed, and when that last moved or had nothing to wait for.
    progress: (Lsn, Instant),
}

impl Health {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            condition: Condition::Committing,
            is_healthy: true,
            took_office: now,
            has_committed: false,
            progress: (Lsn::ZERO, now),
        }
    }

    /// For how long commits have waited with none confirmed, as of the last update.
    pub(super) fn standstill(&self, outside: &Outside) -> Duration {
        outside.now.duration_since(self.progress.1)
    }

    pub(super) fn update(
        &mut self,
        outside: &Outside,
        local: &Local,
        rep: &SyncRep,
        presence: &Presence,
        standbys: &[Standby],
        is_seeding: bool,
    ) {
        let (config, now) = (&outside.config, outside.now);
        let age =
            |since: Option<Instant>| since.map_or(Duration::ZERO, |it| now.duration_since(it));
        if local.confirmed != self.progress.0 || local.confirmed >= rep.durable_end() {
            self.progress = (local.confirmed, now);
        }
        // A read that hangs matters only while commits wait.
        let read = age(standbys.iter().filter_map(Standby::reading_since).min());
        let disk = age(local.disk.busy_since()).max(read.min(self.standstill(outside)));
        let machine = age(local.applying_since());
        let has_quorum = rep.policy().could_commit_with(&presence.answering());
        self.condition = if disk >= config.silence() {
            Condition::DiskStalled
        } else if !has_quorum {
            Condition::NoQuorum
        } else if machine >= config.silence() || local.is_machine_behind(outside) {
            Condition::MachineStalled
        } else if self.standstill(outside) >= config.silence() {
            Condition::StandbysBehind
        } else {
            Condition::Committing
        };

        // A successor would have to seed the same standby again. And standbys that answer a poll but cannot
        // stream would fail each new primary in turn, so a new primary gets a whole timeout to find a
        // quorum.
        self.has_committed |= rep.is_established();
        let is_new = !self.has_committed && age(Some(self.took_office)) < config.timeout;
        self.is_healthy = disk.max(machine) < config.hang() && (has_quorum || is_seeding || is_new);
    }
}
