//! The proof that a standby has every commit that was confirmed. It has no I/O.
//!
//! A commit that the standby lacks is held only by members that have WAL which it lacks, and by those whose
//! position is not known. So the standby is safe if those members together satisfy no policy that may have been in
//! force beyond its end of WAL.
//!
//! That needs no guess at which timeline is the right one. A later timeline is usually the last primary's, but it
//! may be that of a standby which was promoted by mistake.

use itertools::Itertools;
use syncrep::{Lint, Policy, Positions, Snapshots};
use syncrep_votes::{has_wildcard, lists};

use super::choice::{Cluster, Fence, KnownPolicy, Member};
use super::probe::{Log, Standby};
use super::upstream::{Relay, Upstream};

impl Cluster {
    /// The error says what the proof lacks.
    pub fn prove(&self, leader: &Member) -> Result<(), String> {
        let name = &leader.name;
        let Some((standby, log)) = leader.standby().zip(self.log_of(leader)) else {
            return Err(leader.to_string());
        };
        if let Some(timeline) = self.lost_primary.timeline.filter(|&it| it != log.timeline()) {
            let own = log.timeline();
            return Err(format!(
                "{name:?} is on timeline {own}, and the lost primary was on {timeline}"
            ));
        }
        if standby.is_replay_held_back && standby.reads_an_archive && !standby.has_replayed_all {
            return Err(format!(
                "{name:?} has WAL left to replay, and could follow another timeline from its archive instead: \
                 resume its replay, or clear its restore_command"
            ));
        }
        if let Fence::Relay(relay) = &self.fence {
            self.check_relay(relay, standby)?;
            match has_all_of_relay(leader, log, relay) {
                Err(_) if !self.policies.is_empty() => {}
                outcome => return outcome,
            }
        }
        if let Some(Member { name, .. }) = self.with_unread_policies(leader, log) {
            return Err(format!(
                "{name:?} has WAL left to replay, which may tell of another policy"
            ));
        }
        let policies = self.policies_beyond(leader);
        if policies.is_empty() {
            return Err("no policy is known".into());
        }
        self.suspects(log)
            .into_iter()
            .try_for_each(|primary| self.prove_given(primary, leader, log, &policies))
    }

    fn check_relay(&self, relay: &Relay, leader: &Standby) -> Result<(), String> {
        let is_it = |(_, upstream): &(_, Upstream)| matches!(upstream, Upstream::Relay(it) if it.instance == relay.instance);
        if relay.system.as_ref() != Some(&leader.identity.system) {
            Err("--relay has the WAL of another cluster, or none".into())
        } else if !self.standbys().any(|(_, standby)| standby.upstreams.iter().any(is_it)) {
            Err("none of these standbys follows the relay that --relay names".into())
        } else if !relay.is_upstream_gone {
            Err("the relay can still reach a primary".into())
        } else {
            Ok(())
        }
    }

    /// A standby shows a logged policy only once it has replayed that. Patroni knows the policy too, so under it
    /// a delayed standby that is ahead need not hold up the election.
    fn with_unread_policies(&self, leader: &Member, own: &Log) -> Option<&Member> {
        let can_wait_for =
            |member: &Member| member.is_replaying() || !matches!(self.fence, Fence::LeaderKey(_));
        self.logs().find_map(|(member, log)| {
            let is_unread =
                member.standby().is_some_and(|it| it.has_module && !it.has_replayed_all);
            let matters =
                member.name == leader.name || (!self.is_covered(own, log) && can_wait_for(member));
            (is_unread && matters).then_some(member)
        })
    }

    /// Every policy that may have confirmed a commit which `leader` lacks, as far as anybody here can tell.
    pub fn policies_beyond(&self, leader: &Member) -> Vec<KnownPolicy> {
        let mut known = self.policies.clone();
        for (member, standby) in self.standbys() {
            let mut add = |policy: &Policy, place: &str| {
                known.push(KnownPolicy {
                    policy: policy.clone(),
                    source: format!("in the {place} of {:?}", member.name),
                });
            };
            // PostgreSQL's own rule says nothing of these standbys if it names only a relay.
            let concerns_us = |policy: &&Policy| {
                standby.has_module || self.members.iter().any(|it| lists(policy, &it.name))
            };
            standby
                .own_policy
                .iter()
                .filter(concerns_us)
                .for_each(|policy| add(policy, "settings"));
            // The record of a member that is behind has been overtaken by the leader's.
            let logs = self.log_of(leader).zip(standby.log.as_ref().ok());
            let is_ahead = logs.is_some_and(|(own, log)| !self.is_covered(own, log));
            if member.name == leader.name || is_ahead {
                standby
                    .record
                    .iter()
                    .flat_map(|it| &it.policies)
                    .for_each(|policy| add(policy, "WAL"));
            }
        }
        known.into_iter().unique_by(|it| it.policy.to_string()).collect()
    }

    /// Given the lost primary's timeline, WAL on a branch that it had left is not its commits.
    fn is_covered(&self, own: &Log, other: &Log) -> bool {
        own.has_all_of(other)
            || (self.lost_primary.timeline.is_some() && other.timeline() < own.timeline())
    }

    /// Who may have been the primary. Only on a known timeline is it sure that a standby has all that such a
    /// server confirmed before it was promoted.
    fn suspects(&self, own: &Log) -> Vec<Option<&str>> {
        // A primary has all the WAL of its timeline.
        let has_less = |name: &str| self.whole_log_of(name).is_some_and(|log| !log.has_all_of(own));
        let suspects = self.lost_primary.suspects.iter().filter(|name| !has_less(name));
        let suspects = suspects.map(|name| Some(name.as_str())).collect_vec();
        if suspects.is_empty() || self.lost_primary.timeline.is_none() {
            vec![None]
        } else {
            suspects
        }
    }

    fn prove_given(
        &self,
        primary: Option<&str>,
        leader: &Member,
        own: &Log,
        policies: &[KnownPolicy],
    ) -> Result<(), String> {
        let of_primary = primary.and_then(|name| self.whole_log_of(name));
        if of_primary.is_some_and(|log| own.has_all_of(log)) {
            return Ok(());
        }
        // A primary casts no vote.
        let could_vote = |name: &&str| primary.is_none_or(|it| !it.eq_ignore_ascii_case(name));
        let ahead = self.logs().filter(|(_, log)| !self.is_covered(own, log));
        let ahead = ahead.map(|(member, _)| member.name.as_str()).filter(could_vote).collect_vec();

        for KnownPolicy { policy, source } in policies {
            if policy.is_empty() {
                return Err(format!(
                    "the policy {source} is empty, so a commit may be on the lost primary alone"
                ));
            }
            if has_wildcard(policy) && !self.has_every_standby {
                return Err(format!(
                    "the policy {source} has *, and it is not known that these are all the standbys"
                ));
            }
            let names =
                self.members.iter().map(|it| it.name.as_str()).filter(|name| lists(policy, name));
            let missing =
                names.chain(policy.names()).filter(|name| *name != "*" && could_vote(name));
            let missing = missing.filter(|name| self.whole_log_of(name).is_none());
            let missing = missing.unique_by(|name| name.to_ascii_lowercase()).collect_vec();
            if policy.could_be_satisfied_by(&missing) {
                let hint = self.near_miss(policy).unwrap_or_default();
                return Err(format!(
                    "{missing:?} gave no position, and could alone have satisfied {policy}, the policy {source}{hint}"
                ));
            }
            if policy.could_be_satisfied_by(&[&missing[..], &ahead].concat()) {
                let has_forked = |(_, log): (_, &Log)| !own.has_all_of(log) && !log.has_all_of(own);
                let is_in_doubt =
                    self.lost_primary.timeline.is_none() && self.logs().any(has_forked);
                let hint = if is_in_doubt {
                    "; the timelines have forked, so give --timeline"
                } else {
                    ""
                };
                return Err(format!(
                    "{ahead:?} could have commits that {:?} lacks{hint}",
                    leader.name
                ));
            }
        }
        Ok(())
    }

    fn near_miss(&self, policy: &Policy) -> Option<String> {
        let given =
            self.members.iter().map(|it| (syncrep::Standby::new(&it.name), Positions::default()));
        policy.lint_against(&Snapshots::from_iter(given)).into_iter().find_map(|lint| match lint {
            Lint::Typo { listed, connected, .. } => {
                Some(format!("; is {connected:?} meant to be {listed:?}?"))
            }
            _ => None,
        })
    }
}

/// A relay serves every commit that it has acknowledged, so then no policy matters.
fn has_all_of_relay(leader: &Member, log: &Log, relay: &Relay) -> Result<(), String> {
    let Relay { timeline, wal_end, .. } = *relay;
    let end = wal_end.ok_or("the relay's machine has crashed, so it may serve less than it acknowledged: give --policy, and every standby")?;
    if log.timeline() == timeline && log.end >= end {
        return Ok(());
    }
    Err(format!(
        "{:?} does not yet have the relay's WAL, which is timeline {timeline} up to {end}",
        leader.name
    ))
}
