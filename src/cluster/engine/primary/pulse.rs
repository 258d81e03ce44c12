//! What the primary does ten times in each failover timeout: it sees who is there, falls back or
//! returns, and tells its standbys how it is.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::admission::Standbys;
use super::fallback;
use super::health::Health;
use super::margin::Margin;
use super::presence::Presence;
use super::standby::Standby;
use super::upkeep::Upkeep;
use crate::cluster::engine::local::Local;
use crate::cluster::engine::outside::{Deadline, Outside, no_answer_in};
use crate::cluster::protocol::Message;
use crate::cluster::status::{Condition, NodeRole, NodeStatus, Overview};
use crate::coordinator::SyncRep;
use crate::level::Level;
use crate::lsn::Lsn;

const BEATS_IN_AN_OVERVIEW: u32 = 5;
/// These keep an overview within one message.
const MOST_NODES: usize = 1024;
const MOST_EXPLANATION_CHARS: usize = 2000;

#[derive(Debug)]
pub(super) struct Pulse {
    due: Deadline,
    beats: u32,
    presence: Presence,
    pub(super) health: Health,
    /// The peers that were being sent a base at the last beat.
    seeding: Vec<String>,
    margin: Margin,
    pub(super) is_handing_over: bool,
}

impl Pulse {
    pub(super) fn new(outside: &Outside, expected: impl Iterator<Item = String>) -> Self {
        Self {
            due: outside.after(outside.config.heartbeat_interval()),
            beats: 0,
            presence: Presence::new(outside, expected),
            health: Health::new(outside.now),
            seeding: Vec::new(),
            margin: Margin::default(),
            is_handing_over: false,
        }
    }

    pub(super) fn advance<'a>(
        &mut self,
        outside: &mut Outside,
        local: &Local,
        rep: &SyncRep,
        all: &mut Standbys,
        upkeep: &mut Upkeep,
        seeding: impl Iterator<Item = &'a str>,
    ) {
        if !outside.has_passed(self.due) {
            return;
        }
        // If this process has been stopped, it has yet to read what its standbys sent meanwhile.
        let is_late = self.due.is_some_and(|due| outside.now - due > outside.config.presence() / 2);
        (self.due, outside.must_repeat) =
            (outside.after(outside.config.heartbeat_interval()), true);
        if !is_late {
            let standbys = &all.streaming;
            self.seeding = seeding.map(str::to_ascii_lowercase).collect();
            self.presence.update(outside, standbys);
            self.health.update(
                outside,
                local,
                rep,
                &self.presence,
                standbys,
                !self.seeding.is_empty(),
            );
            self.shift_policy(outside, rep, standbys, upkeep);
            self.unseat_the_silent(outside, rep, all);
        }

        let standbys = &mut all.streaming;
        self.beats = self.beats.wrapping_add(1);
        if self.beats % BEATS_IN_AN_OVERVIEW == 0 {
            standbys.iter_mut().for_each(|standby| standby.needs_overview = true);
        }
        let is_wanted = standbys.iter().any(|standby| standby.needs_overview);
        let overview = is_wanted.then(|| self.overview(outside, local, rep, standbys));
        for standby in standbys.iter_mut().filter(|standby| standby.is_probed()) {
            let is_due = standby.needs_overview && outside.links.is_drained(standby.link);
            if let Some(overview) = overview.clone().filter(|_| is_due) {
                outside.links.send(standby.link, &Message::Overview(overview));
                standby.needs_overview = false;
            }
            outside.links.send(standby.link, &Message::Heartbeat(self.health.is_healthy));
        }
    }

    /// Under `FIRST` a silent standby keeps its place for as long as it is connected, even if the next
    /// standby could take over its vote. So hang up on it.
    fn unseat_the_silent(&self, outside: &mut Outside, rep: &SyncRep, standbys: &mut Standbys) {
        let patience = outside.config.presence();
        if self.health.standstill(outside) >= patience
            && rep.policy().could_commit_with(&self.presence.voting())
        {
            standbys.each(outside, |standby, outside| match standby.is_silent(outside) {
                true => Err(no_answer_in(patience).into()),
                false => Ok(()),
            });
        }
    }

    /// The standbys that vote, and have been heard of late.
    pub(super) fn voting(&self) -> Vec<String> {
        self.presence.voting()
    }

    fn shift_policy(
        &self,
        outside: &Outside,
        rep: &SyncRep,
        standbys: &[Standby],
        upkeep: &mut Upkeep,
    ) {
        if upkeep.ladder().fallbacks().is_empty() || !upkeep.is_idle() {
            return;
        }
        let (voting, steady) = (self.presence.voting(), self.presence.steady(outside, standbys));
        if let Some(policy) = fallback::shift(upkeep.ladder(), &rep.policy(), &voting, &steady) {
            upkeep.shift_to(policy.clone());
        }
    }

    pub(super) fn overview(
        &mut self,
        outside: &Outside,
        local: &Local,
        rep: &SyncRep,
        standbys: &[Standby],
    ) -> Arc<Overview> {
        // The policy may have changed since the last beat.
        self.health.update(outside, local, rep, &self.presence, standbys, !self.seeding.is_empty());
        let condition =
            if self.is_handing_over { Condition::HandingOver } else { self.health.condition };
        let is_ready = |it: &&Standby| self.presence.answers(&it.name) && it.has_caught_up();
        let ready = standbys.iter().filter(is_ready).map(|it| (it.name.clone(), it.readiness));
        let (record, policy) = (local.record.as_ref().map(|known| &known.record), rep.policy());
        Arc::new(Overview {
            condition,
            why_commits_wait: self.explain(condition, local, rep),
            has_fallen_back: record.is_some_and(|it| {
                *it.preferred_policy() != policy && it.fallbacks().contains(&policy)
            }),
            policy,
            confirmed: local.confirmed,
            survivable_losses: (record.filter(|_| local.is_store_reachable))
                .map_or(0, |record| self.margin.of(record, ready.collect())),
            nodes: self.nodes(outside, local, rep, standbys),
        })
    }

    fn explain(&self, condition: Condition, local: &Local, rep: &SyncRep) -> Option<String> {
        let why = match condition {
            Condition::Committing | Condition::NoPrimary | Condition::Unknown => return None,
            Condition::NoQuorum => {
                let (policy, is_missing) = (rep.policy(), |name: &&str| {
                    !local.is_named(name) && !self.presence.answers(&name.to_ascii_lowercase())
                });
                let missing = Vec::from_iter(policy.names().filter(is_missing));
                format!("{missing:?} do not answer, and the others cannot meet {policy}")
            }
            Condition::StandbysBehind => rep.explain(rep.durable_end(), Level::Flush).to_string(),
            Condition::DiskStalled => "the primary's disk does not answer".into(),
            Condition::MachineStalled => "the primary's state machine does not keep up".into(),
            Condition::HandingOver => "the primary is handing over".into(),
        };
        Some(why.chars().take(MOST_EXPLANATION_CHARS).collect())
    }

    fn nodes(
        &self,
        outside: &Outside,
        local: &Local,
        rep: &SyncRep,
        standbys: &[Standby],
    ) -> Vec<NodeStatus> {
        let away = |name: &String, role| {
            let (lag_bytes, lag_micros, apply_lag_bytes) = (None, None, None);
            let name = name.clone();
            (name.clone(), NodeStatus { name, role, lag_bytes, lag_micros, apply_lag_bytes })
        };
        let behind = |end: Lsn, at: Lsn| Some(end.get().saturating_sub(at.get()));
        let listed = local.record.iter().flat_map(|known| known.record.nodes());
        let mut nodes = BTreeMap::from_iter(listed.map(|name| away(&name, NodeRole::Absent)));
        nodes.extend(self.seeding.iter().map(|name| away(name, NodeRole::Seeding)));
        let status = rep.status_at(outside.now);
        let rows = status.standbys().iter();
        let rows = BTreeMap::from_iter(rows.map(|row| (row.name().to_ascii_lowercase(), row)));
        for (standby, row) in standbys.iter().filter_map(|it| Some((it, rows.get(&it.name)?))) {
            let role = match standby.has_caught_up() {
                _ if standby.is_silent(outside) => NodeRole::Absent,
                true => NodeRole::Standby,
                false => NodeRole::CatchingUp,
            };
            let positions = row.snapshot().positions();
            let node = NodeStatus {
                name: standby.name.clone(),
                role,
                lag_bytes: behind(rep.wal_end(), positions.get(Level::Flush)),
                lag_micros: row.current_lag(Level::Flush).map(|lag| lag.as_micros() as u64),
                apply_lag_bytes: behind(local.confirmed, positions.get(Level::Apply)),
            };
            nodes.insert(standby.name.clone(), node);
        }

        let name = local.state().name.to_ascii_lowercase();
        nodes.remove(&name);
        let primary = NodeStatus {
            name,
            role: NodeRole::Primary,
            lag_bytes: behind(rep.wal_end(), rep.durable_end()),
            lag_micros: None,
            apply_lag_bytes: behind(local.confirmed, local.applied),
        };
        [primary].into_iter().chain(nodes.into_values()).take(MOST_NODES).collect()
    }
}

#[cfg(test)]
mod tests;
