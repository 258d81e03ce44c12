//! The decision: turns snapshots into votes, and votes into positions.

use super::tree::{Group, Listing, Method, Seat, Tree};
use crate::level::Positions;
use crate::snapshot::{Identity, Snapshots, SyncRepStandbyData};

#[derive(Clone, Copy, Debug)]
pub(super) struct Vote {
    /// `None` for the vote of an inner group.
    pub(super) identity: Option<Identity>,
    pub(super) precedence: Precedence,
    pub(super) positions: Positions,
}

/// The order in which `FIRST` takes votes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Precedence {
    pub(super) rank: u32,
    pub(super) slot: u32,
}

impl Precedence {
    /// That of the inner group at `seat`, which has its rank to itself.
    pub(super) fn of_group(seat: Seat) -> Self {
        let rank = seat.rank;
        Self { rank, slot: 0 }
    }
}

#[derive(Debug, Default)]
struct Ballot {
    votes: Vec<Vote>,
    decision: Option<Positions>,
}

/// The working memory of a decision, one ballot to a group. Reused, it stops allocating.
#[derive(Debug, Default)]
pub(crate) struct Tally(Vec<Ballot>);

impl Tally {
    /// The finished tally of all `snapshots`.
    pub(super) fn of(tree: &Tree, snapshots: &Snapshots) -> Self {
        let mut listed: Vec<_> = (snapshots.iter())
            .filter_map(|(name, standby)| Some((tree.listing(name)?, *standby)))
            .collect();
        listed.sort_by_key(|(_, standby)| standby.identity);
        let mut tally = Self::default();
        tally.decide(tree, listed);
        tally
    }

    /// Decides from `snapshots`, in which those of one identity must be adjacent.
    #[inline]
    pub(crate) fn decide(
        &mut self,
        tree: &Tree,
        snapshots: impl IntoIterator<Item = (Listing, SyncRepStandbyData)>,
    ) -> Option<Positions> {
        let groups = tree.groups.len();
        if self.0.len() < groups {
            self.0.resize_with(groups, Ballot::default);
        }
        let ballots = &mut self.0[..groups];
        ballots.iter_mut().for_each(|ballot| ballot.votes.clear());

        for (listing, standby) in snapshots {
            if !standby.can_vote() {
                continue;
            }
            for &Seat { group, rank } in tree.seats(listing) {
                let slot = standby.slot;
                ballots[group].votes.push(Vote {
                    identity: Some(standby.identity),
                    precedence: Precedence { rank, slot },
                    positions: standby.positions,
                });
            }
        }

        let mut decision = None;
        for (index, group) in tree.groups.iter().enumerate() {
            decision = count(group, tree.distinct_members[index], &mut ballots[index].votes);
            ballots[index].decision = decision;
            if let (Some(positions), Some(seat)) = (decision, tree.parents[index]) {
                ballots[seat.group].votes.push(Vote {
                    identity: None,
                    precedence: Precedence::of_group(seat),
                    positions,
                });
            }
        }
        decision
    }

    pub(super) fn decision(&self, group: usize) -> Option<Positions> {
        self.0[group].decision
    }

    /// A group's votes, one to an identity. Under `FIRST`, those that count come first.
    pub(super) fn votes(&self, group: usize) -> &[Vote] {
        &self.0[group].votes
    }
}

#[inline]
fn count(group: &Group, distinct_members: usize, votes: &mut Vec<Vote>) -> Option<Positions> {
    let n = group.count;
    if group.method == Method::All {
        let each_member = lowest_member(votes, distinct_members);
        // Looking at the members has parted the connections of each identity.
        votes.sort_unstable_by_key(|vote| vote.identity);
        merge_identities(votes);
        return Some(each_member?.min(nth_highest(votes, n)?));
    }
    merge_identities(votes);
    if group.method == Method::First { lowest_of_first(votes, n) } else { nth_highest(votes, n) }
}

/// One identity, one vote: at the best positions and the best rank of its connections.
#[inline]
fn merge_identities(votes: &mut Vec<Vote>) {
    votes.dedup_by(|vote, kept| {
        let same = vote.identity.is_some() && vote.identity == kept.identity;
        if same {
            kept.positions = kept.positions.max(vote.positions);
            kept.precedence = kept.precedence.min(vote.precedence);
        }
        same
    });
}

#[inline]
fn nth_highest(votes: &mut [Vote], n: usize) -> Option<Positions> {
    let surplus = votes.len().checked_sub(n)?;
    if surplus == 0 {
        return lowest(votes);
    }
    Some(Positions::from_fn(|level| {
        let at_level = |vote: &Vote| vote.positions.get(level);
        at_level(votes.select_nth_unstable_by_key(surplus, at_level).1)
    }))
}

#[inline]
fn lowest_of_first(votes: &mut [Vote], n: usize) -> Option<Positions> {
    if votes.len().checked_sub(n)? > 0 {
        votes.select_nth_unstable_by_key(n, |vote| vote.precedence);
    }
    lowest(&votes[..n])
}

#[inline]
fn lowest(votes: &[Vote]) -> Option<Positions> {
    let positions = votes.iter().map(|vote| vote.positions);
    positions.reduce(Positions::min)
}

/// What every member has, each at its best connection; `None` if one of them is absent.
fn lowest_member(votes: &mut [Vote], members: usize) -> Option<Positions> {
    votes.sort_unstable_by_key(|vote| vote.precedence);
    let by_member = votes.chunk_by(|a, b| a.precedence.rank == b.precedence.rank);
    if by_member.clone().count() < members {
        return None;
    }
    by_member
        .filter_map(|votes| votes.iter().map(|v| v.positions).reduce(Positions::max))
        .reduce(Positions::min)
}
