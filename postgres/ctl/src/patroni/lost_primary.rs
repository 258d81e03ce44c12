//! Who the lost primary was, on which timeline, and how far it got.

use std::collections::BTreeSet;

use anyhow::Result;
use itertools::Itertools;
use syncrep::failover::Term;
use syncrep::{Lsn, Policy};

use super::api::{Api, Fork};
use super::survey::Survey;
use crate::promotion::{Log, LostPrimary, Member, Source};

impl Survey {
    /// `keeps_member_slots` says whether each member has a replication slot for each other one, even a lost one.
    pub(super) fn lost_primary(
        &self,
        fork: Option<&Fork>,
        stepped_down: &BTreeSet<String>,
        keeps_member_slots: bool,
    ) -> LostPrimary {
        let Self { cluster, note, .. } = self;
        // Patroni keeps no history for a standby cluster, and loses it with its store.
        if fork.is_none()
            && note.promoted.is_empty()
            && cluster.logs().all(|it| it.1.timeline() > 1)
        {
            return LostPrimary::default();
        }
        let descendants =
            || cluster.logs().filter_map(|(_, log)| Some((after(fork, log)?, log.timeline())));
        let recorded =
            descendants().map(|it| it.0).next().unwrap_or(fork.map_or(1, |it| it.parent + 1));
        // A later timeline is that of a leader which died before Patroni had recorded it, or else a mistake.
        let latest = descendants()
            .map(|it| it.1)
            .max()
            .filter(|_| !note.promoted.is_empty())
            .unwrap_or(recorded);

        let mut suspects = match fork.and_then(|fork| fork.leader.clone()) {
            _ if latest > recorded => Vec::new(),
            Some(leader) => vec![leader],
            None if stepped_down.len() == 1 => stepped_down.iter().cloned().collect(),
            None if keeps_member_slots && self.has_member_slots => self.never_standbys(recorded),
            None if keeps_member_slots && self.is_founder_alone() => vec![self.own_name.clone()],
            None => return LostPrimary { timeline: Some(latest), suspects: Vec::new() },
        };
        suspects.extend(note.promoted.iter().cloned());
        LostPrimary { timeline: Some(latest), suspects }
    }

    /// The servers that are not known to have streamed from the primary of that timeline.
    fn never_standbys(&self, timeline: u32) -> Vec<String> {
        let record = self.own().and_then(|it| it.standby()?.record.as_ref());
        let standbys = record.filter(|it| it.timeline == timeline).map(|it| &it.standbys);
        let members = self.cluster.members.iter().map(|it| it.name.as_str());
        let names = members.chain(self.note.policies.iter().flat_map(Policy::names));
        names
            .map(str::to_ascii_lowercase)
            .filter(|name| name != "*" && standbys.is_none_or(|it| !it.contains(name)))
            .unique()
            .collect()
    }

    /// Whether our own member made the cluster, and no other has joined it.
    fn is_founder_alone(&self) -> bool {
        let origin = self.own().and_then(|it| it.standby()?.origin);
        origin.is_some_and(|it| it.source == Source::Initdb) && self.cluster.members.len() == 1
    }

    /// Patroni shows the lost primary's last position only as how far members lag behind it. For a member that
    /// does not lag, it shows that member's position, which means nothing if it is on another timeline. If that
    /// leaves nothing, the lost primary may be back to say so itself.
    pub(super) fn add_leader_position(&mut self, api: &Api) -> Result<()> {
        let Self { cluster, listing, note, own_name, .. } = self;
        let is_on_timeline =
            |log: &Log| cluster.lost_primary.timeline.is_none_or(|it| it == log.timeline());
        let Some(own) = cluster.member(own_name) else { return Ok(()) };
        let Some((standby, log)) = own.standby().zip(cluster.log_of(own)) else { return Ok(()) };
        let elsewhere =
            cluster.logs().filter(|(it, log)| !is_on_timeline(log) && !it.is_replaying());
        note.dead_ends.extend(elsewhere.map(|(_, log)| log.end));
        let bound = |member: &Member, at: Lsn, lag: u64| {
            (lag > 0 || cluster.log_of(member).is_some_and(is_on_timeline))
                .then(|| Lsn::new(at.get().saturating_add(lag)))
        };
        let listed = listing.members.iter().filter_map(|listed| {
            let (at, lag) = listed.position_and_lag()?;
            bound(cluster.member(&listed.name)?, at, lag)
        });
        let mut position = listed.min();
        if position.is_none_or(|it| it > log.end) {
            if own.is_replaying() {
                return Ok(());
            }
            let by_own = api.own_lag()?.and_then(|lag| bound(own, standby.replayed, lag));
            position = position.into_iter().chain(by_own).min();
        }
        // Patroni stores the position of a refused member too.
        let is_believable = |at: &Lsn| !note.dead_ends.contains(at);
        note.wal_end = note.wal_end.max(position.filter(is_believable));
        if let ([name], None) = (&cluster.lost_primary.suspects[..], note.wal_end) {
            let has_replayed_all = cluster.member(name).is_some_and(|it| !it.is_replaying());
            let log =
                cluster.whole_log_of(name).filter(|&log| has_replayed_all && is_on_timeline(log));
            note.wal_end = log.map(|it| it.end);
        }
        Ok(())
    }
}

/// The timeline that began at `fork`. Its number may have been skipped, so only a log that has it can tell.
fn after(fork: Option<&Fork>, log: &Log) -> Option<u32> {
    let Some(fork) = fork else { return Some(1) };
    let is_fork = |((parent, _), (_, start)): &((Term, _), (_, _))| {
        parent.get() == u64::from(fork.parent) && *start == fork.at
    };
    let (_, (term, _)) = log.history.iter().tuple_windows().find(is_fork)?;
    term.get().try_into().ok()
}
