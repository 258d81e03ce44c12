//! Each connection's priority and `sync_state`, as `pg_stat_replication` reports them.

use std::fmt;

use super::Policy;
use super::tally::Tally;
use super::tree::{MemberId, Method, Tree};
use super::voters::Voters;
use crate::snapshot::{Snapshots, SyncRepStandbyData};
use crate::standby::State;

/// The part that a connection plays in releasing commits. The variants are ordered from the
/// smallest part to the largest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum SyncState {
    /// The standby is not listed, is not voting, or has reported no flush (after a failover, none
    /// that reaches the start of the term).
    Async,
    /// The standby is listed, but is not streaming yet or is outranked under `FIRST`.
    Potential,
    /// The standby's vote counts, and passes through at least one `ANY` group.
    Quorum,
    /// The standby's vote counts, and passes through only `FIRST` and `ALL` groups.
    Sync,
}

impl fmt::Display for SyncState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Async => "async",
            Self::Potential => "potential",
            Self::Quorum => "quorum",
            Self::Sync => "sync",
        })
    }
}

/// One connection's priority and `sync_state` under a policy, from [`Policy::roles`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Role {
    pub(crate) priority: u32,
    pub(crate) sync_state: SyncState,
}

impl Role {
    /// 0 if the standby is [async](SyncState::Async). Otherwise, if the outermost group is a
    /// `FIRST`, the standby's rank in that group, from 1. Under any other policy, 1.
    pub fn priority(&self) -> u32 {
        self.priority
    }

    /// The part that it plays in releasing commits.
    pub fn sync_state(&self) -> SyncState {
        self.sync_state
    }
}

pub(super) fn roles(policy: &Policy, snapshots: &Snapshots) -> Vec<Role> {
    let (tree, voters) = (policy.tree(), Voters::among(policy, snapshots));
    let by_identity = sync_states(&voters, snapshots);
    let mut roles = vec![Role { priority: 0, sync_state: SyncState::Async }; snapshots.0.len()];
    for of_one_name in voters.all().chunk_by(|a, b| a.name_id == b.name_id) {
        let member_ids = tree.member_ids(of_one_name[0].name_id).iter();
        let priority =
            member_ids.map(|&member_id| priority(tree, member_id)).min().unwrap_or_default();
        for voter in of_one_name {
            let (_, standby) = snapshots.at(voter.slot);
            let sync_state = if standby.is_candidate() {
                by_identity[voter.identity as usize]
            } else if (SyncRepStandbyData { state: State::Streaming, ..standby }).is_candidate() {
                SyncState::Potential
            } else {
                continue;
            };
            roles[voter.slot as usize] = Role { priority, sync_state };
        }
    }
    roles
}

/// The highest state that each identity has in any group, followed by the state of each group.
fn sync_states(voters: &Voters, snapshots: &Snapshots) -> Vec<SyncState> {
    let (tree, identities) = (voters.policy().tree(), voters.identities() as usize);
    let (mut tally, _) = Tally::of(voters, snapshots);
    let mut states = vec![SyncState::Async; identities];
    states.resize(identities + tree.groups.len(), SyncState::Sync);

    // Go from the root inwards, since a member's state is at most that of its group.
    for (index, group) in tree.groups.iter().enumerate().rev() {
        let of_group = states[identities + index];
        let at_place = |place| match group.method {
            Method::Any => SyncState::Quorum.min(of_group),
            _ if group.outranks(place) => SyncState::Potential,
            _ => of_group,
        };
        let ballot = tally.ballot(tree, index);
        for (place, vote) in ballot.all().iter().enumerate() {
            if let Some(state) = states[..identities].get_mut(vote.identity as usize) {
                *state = at_place(place).max(*state);
            }
        }
        // An inner group without a vote still gets a state, from the place that its vote would
        // have.
        for (rank, &source) in (0..).zip(tree.sources(index)) {
            if let Some(inner) = tree.inner_group(source) {
                let place = ballot.all().partition_point(|vote| vote.rank < rank);
                states[identities + inner] = at_place(place);
            }
        }
    }
    states
}

/// The member's place in the outermost group, from 1. It is always 1 unless that group is a
/// `FIRST`.
fn priority(tree: &Tree, member_id: MemberId) -> u32 {
    match tree.parents[member_id.group] {
        Some(outer) => priority(tree, outer),
        None if tree.groups[member_id.group].method == Method::First => member_id.rank + 1,
        None => 1,
    }
}
