//! Each connection's priority and `sync_state`, as `pg_stat_replication` reports them.

use std::collections::BTreeMap;
use std::fmt;

use super::tally::{Precedence, Tally};
use super::tree::{Method, Seat, Tree};
use crate::snapshot::Snapshots;

/// The part that a connection plays in releasing commits. Later variants play a larger one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum SyncState {
    /// It is not listed, not voting, or has reported no flush.
    Async,
    /// It is listed, but is not streaming yet or is outranked under `FIRST`.
    Potential,
    /// It counts, through at least one `ANY` group.
    Quorum,
    /// It counts, through `FIRST` and `ALL` groups alone.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub(crate) struct Role {
    pub(crate) priority: u32,
    pub(crate) sync_state: SyncState,
}

pub(super) fn roles(tree: &Tree, snapshots: &Snapshots) -> Vec<Role> {
    let (tally, _) = Tally::of(tree, snapshots);
    let mut of_groups = vec![SyncState::Sync; tree.groups.len()];
    let mut of_identities = BTreeMap::new();
    let cutoffs: Vec<_> = (0..tree.groups.len()).map(|group| cutoff(tree, &tally, group)).collect();
    let within = |group: usize, precedence| match tree.groups[group].method {
        Method::Any => SyncState::Quorum,
        _ if cutoffs[group].is_some_and(|last| precedence > last) => SyncState::Potential,
        _ => SyncState::Sync,
    };
    // From the root inwards: a member plays no larger part than its group.
    for group in (0..tree.groups.len()).rev() {
        if let Some(seat) = tree.parents[group] {
            let own = within(seat.group, Precedence::of_group(seat));
            of_groups[group] = own.min(of_groups[seat.group]);
        }
        for vote in tally.votes(group) {
            let state = within(group, vote.precedence).min(of_groups[group]);
            let best = of_identities.entry(vote.identity).or_insert(state);
            *best = state.max(*best);
        }
    }

    let roles = snapshots.iter().map(|(name, standby)| {
        let listing = tree.listing(name);
        let listing = listing.filter(|_| standby.voting && standby.has_flushed());
        let seats = listing.map_or(&[][..], |listing| tree.seats(listing));
        let priority = seats.iter().map(|&seat| priority(tree, seat)).min();
        Role {
            priority: priority.unwrap_or(0),
            sync_state: match priority {
                None => SyncState::Async,
                Some(_) if standby.can_vote() => of_identities[&Some(standby.identity)],
                Some(_) => SyncState::Potential,
            },
        }
    });
    roles.collect()
}

/// The last vote that a `FIRST` group takes, once it has enough.
pub(super) fn cutoff(tree: &Tree, tally: &Tally, index: usize) -> Option<Precedence> {
    let group = &tree.groups[index];
    let taken = tally.votes(index).get(..group.count)?;
    let last = taken.iter().map(|vote| vote.precedence).max();
    last.filter(|_| group.method == Method::First)
}

/// The place of `seat` in the outermost group, from 1. Only `FIRST` tells places apart.
fn priority(tree: &Tree, seat: Seat) -> u32 {
    match tree.parents[seat.group] {
        Some(outer) => priority(tree, outer),
        None if tree.groups[seat.group].method == Method::First => seat.rank + 1,
        None => 1,
    }
}
