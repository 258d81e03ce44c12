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

type Ballot = Vec<Vote>;

/// The working memory of a decision, one ballot to a group. Reused, it stops allocating.
#[derive(Debug)]
pub(crate) struct Tally(Vec<Ballot>);

impl Tally {
    pub(crate) const fn new() -> Self {
        Self(Vec::new())
    }

    /// The finished tally of all `snapshots`, and its decision.
    pub(super) fn of(tree: &Tree, snapshots: &Snapshots) -> (Self, Option<Positions>) {
        let mut listed: Vec<_> = (snapshots.iter())
            .filter_map(|(name, standby)| Some((tree.listing(name)?, standby)))
            .collect();
        listed.sort_by_key(|(_, standby)| standby.identity);
        let mut tally = Self::new();
        let mut poll = tally.open(tree);
        listed.into_iter().for_each(|(listing, standby)| poll.cast(listing, standby));
        let decision = poll.close();
        (tally, decision)
    }

    #[inline]
    pub(crate) fn open<'a>(&'a mut self, tree: &'a Tree) -> Poll<'a> {
        let groups = tree.groups.len();
        if self.0.len() < groups {
            self.0.resize_with(groups, Ballot::default);
        }
        let ballots = &mut self.0[..groups];
        ballots.iter_mut().for_each(Vec::clear);
        Poll { tree, ballots }
    }

    /// A group's votes, one to an identity. Under `FIRST`, those that count come first.
    pub(super) fn votes(&self, group: usize) -> &[Vote] {
        &self.0[group]
    }
}

/// One decision in the making. Snapshots are the only thing that it takes.
pub(crate) struct Poll<'a> {
    tree: &'a Tree,
    ballots: &'a mut [Ballot],
}

impl Poll<'_> {
    /// The snapshots of one identity must be cast one after another.
    #[inline(always)]
    pub(crate) fn cast(&mut self, listing: Listing, standby: &SyncRepStandbyData) {
        if !standby.can_vote() {
            return;
        }
        for &Seat { group, rank } in self.tree.seats(listing) {
            self.ballots[group].push(Vote {
                identity: Some(standby.identity),
                precedence: Precedence { rank, slot: standby.slot },
                positions: standby.positions,
            });
        }
    }

    #[inline(always)]
    pub(crate) fn close(self) -> Option<Positions> {
        let Self { tree, ballots } = self;
        let root = tree.root()?;
        if root > 0 {
            close_inner_groups(tree, ballots);
        }
        count(tree, root, &mut ballots[root])
    }
}

fn close_inner_groups(tree: &Tree, ballots: &mut [Ballot]) {
    for (index, seat) in tree.parents.iter().flatten().enumerate() {
        if let Some(positions) = count(tree, index, &mut ballots[index]) {
            let precedence = Precedence::of_group(*seat);
            ballots[seat.group].push(Vote { identity: None, precedence, positions });
        }
    }
}

/// Inlined so that the decision stays in registers: passing it through memory costs a reply more
/// than working it out does.
#[inline(always)]
fn count(tree: &Tree, index: usize, votes: &mut Vec<Vote>) -> Option<Positions> {
    let Group { method, count: n, .. } = tree.groups[index];
    if method == Method::All {
        return count_all(votes, n, tree.distinct_members[index]);
    }
    merge_identities(votes);
    if votes.len().checked_sub(n)? > 0 {
        if method == Method::Any {
            return nth_highest(votes, n);
        }
        votes.select_nth_unstable_by_key(n, |vote| vote.precedence);
    }
    votes[..n].iter().map(|vote| vote.positions).reduce(Positions::min)
}

fn count_all(votes: &mut Vec<Vote>, n: usize, distinct_members: usize) -> Option<Positions> {
    let each_member = lowest_member(votes, distinct_members);
    // Looking at the members has parted the connections of each identity.
    votes.sort_unstable_by_key(|vote| vote.identity);
    merge_identities(votes);
    Some(each_member?.min(nth_highest(votes, n)?))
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

fn nth_highest(votes: &mut [Vote], n: usize) -> Option<Positions> {
    let surplus = votes.len().checked_sub(n)?;
    if surplus == 0 {
        return votes.iter().map(|vote| vote.positions).reduce(Positions::min);
    }
    Some(Positions::from_fn(|level| {
        let at_level = |vote: &Vote| vote.positions.get(level);
        at_level(votes.select_nth_unstable_by_key(surplus, at_level).1)
    }))
}

/// What every member has, each at its best connection; `None` if one of them is absent.
fn lowest_member(votes: &mut [Vote], members: usize) -> Option<Positions> {
    votes.sort_unstable_by_key(|vote| vote.precedence);
    let by_member = || votes.chunk_by(|a, b| a.precedence.rank == b.precedence.rank);
    if by_member().count() < members {
        return None;
    }
    by_member()
        .filter_map(|votes| votes.iter().map(|v| v.positions).reduce(Positions::max))
        .reduce(Positions::min)
}
