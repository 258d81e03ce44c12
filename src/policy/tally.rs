//! The decision: turns snapshots into votes, and votes into positions.
//!
//! Take `ALL (ANY 1 (a1, a2), b)`, with `a1` at 30, `a2` at 10 and `b` at 20.
//!
//! 1. Each candidate casts a vote for its name.
//! 2. Each group is counted after those inside it, and casts its decision as one vote. `ANY 1 (a1,
//!    a2)` casts 30, the higher of its two.
//! 3. The outermost group's vote is the result. `ALL` takes the lower of 30 and 20, so 20 is
//!    confirmed.
//!
//! A group's votes are collected on a *ballot*, where those of one identity are merged. All groups
//! reuse one ballot, so memory is O(connections + groups), not O(connections × groups).

use std::ops::Range;

use super::tree::{Group, Method, Tree, VoteSource};
use super::voters::{Clause, Shape, Voter, Voters};
use crate::level::Positions;
use crate::snapshot::{Snapshots, SyncRepStandbyData};

#[derive(Clone, Copy, Debug)]
pub(super) struct Vote {
    /// Whose it is: the number of an identity, or a higher one for an inner group.
    pub(super) identity: u32,
    /// On a ballot, the index of the first member of the group that cast it.
    pub(super) rank: u32,
    pub(super) positions: Positions,
}

/// The working memory of a decision. Reused, it stops allocating.
#[derive(Debug)]
pub(crate) struct Tally {
    /// The votes of each listed name, and then the vote of each group that has a decision.
    cast: Votes,
    /// For each [`VoteSource`], the range of `cast` that holds its votes.
    cast_by: Vec<Range<usize>>,
    /// The votes of the group that is being counted.
    ballot: Votes,
}

impl Tally {
    pub(crate) const fn new() -> Self {
        Self { cast: Votes::new(), cast_by: Vec::new(), ballot: Votes::new() }
    }

    /// The positions that the policy confirms, or `None` if there are too few votes.
    ///
    /// `copy` is asked once for each voter's snapshot, and the result depends on nothing else.
    #[inline]
    pub(crate) fn decide(
        &mut self,
        voters: &Voters,
        mut copy: impl FnMut(&Voter) -> Option<SyncRepStandbyData>,
    ) -> Option<Positions> {
        let tree = voters.policy().tree();
        let identities = voters.identities() as usize + tree.groups.len();
        self.cast.reset(identities);
        self.ballot.reset(identities);
        self.cast_by.clear();
        self.cast_by.resize(tree.name_count(), 0..0);

        for voter in voters.all() {
            let Some(vote) = vote_of(voter, copy(voter)) else { continue };
            // The voters of one name are side by side, and so their votes are too.
            let range = &mut self.cast_by[VoteSource::from(voter.name_id).index()];
            let start = if range.end == 0 { self.cast.votes.len() } else { range.start };
            self.cast.add(vote, start);
            *range = start..self.cast.votes.len();
        }

        let mut root = 0..0;
        for (group, identity) in (0..tree.groups.len()).zip(voters.identities()..) {
            let start = self.cast.votes.len();
            self.count_group(voters, group, identity);
            root = start..self.cast.votes.len();
            self.cast_by.push(root.clone());
        }
        positions(&self.cast.votes[root]).next()
    }

    /// Casts the group's own vote, if it has a decision.
    #[inline]
    fn count_group(&mut self, voters: &Voters, index: usize, identity: u32) {
        let tree = voters.policy().tree();
        let (Group { method, count, .. }, sources) = (&tree.groups[index], tree.sources(index));
        // The first two cases need no ballot, since merging votes by identity could not change
        // their result.
        match method {
            Method::Any if *count == 1 => {
                self.cast_for_group(identity, self.highest_member(sources))
            }
            Method::All if *count == sources.len() && !voters.share_identities() => {
                self.cast_for_group(identity, self.lowest_member(sources));
            }
            _ => self.count_by_ballot(tree, index, identity),
        }
    }

    #[inline]
    fn cast_for_group(&mut self, identity: u32, decision: Option<Positions>) {
        if let Some(positions) = decision {
            self.cast.votes.push(Vote { identity, rank: 0, positions });
        }
    }

    #[inline(never)]
    fn count_by_ballot(&mut self, tree: &Tree, index: usize, identity: u32) {
        let decision = self.decide_by_ballot(tree, index);
        self.cast_for_group(identity, decision);
    }

    #[inline]
    fn decide_by_ballot(&mut self, tree: &Tree, index: usize) -> Option<Positions> {
        let Group { method, count, .. } = tree.groups[index];
        self.ballot(tree, index);
        match method {
            Method::Any => nth_highest(&mut self.ballot.votes, count),
            Method::First => positions(self.ballot.votes.get(..count)?).reduce(Positions::min),
            Method::All => {
                let each_member = self.lowest_member(tree.sources(index))?;
                Some(each_member.min(nth_highest(&mut self.ballot.votes, count)?))
            }
        }
    }

    /// The highest vote of any member, or `None` if they are all absent.
    #[inline]
    fn highest_member(&self, sources: &[VoteSource]) -> Option<Positions> {
        let (mut highest, mut is_present) = (Positions::default(), false);
        for &source in sources {
            for vote in self.cast_by(source) {
                (highest, is_present) = (highest.max(vote.positions), true);
            }
        }
        is_present.then_some(highest)
    }

    /// The lowest of the members' best votes, or `None` if one of them is absent.
    #[inline]
    fn lowest_member(&self, sources: &[VoteSource]) -> Option<Positions> {
        let mut lowest = Positions::MAX;
        for &source in sources {
            lowest = lowest.min(positions(self.cast_by(source)).reduce(Positions::max)?);
        }
        Some(lowest)
    }

    /// The finished tally of `snapshots`, from which `voters` were taken, and its decision.
    pub(super) fn of(voters: &Voters, snapshots: &Snapshots) -> (Self, Option<Positions>) {
        let mut tally = Self::new();
        let decision = tally.decide(voters, |voter| Some(snapshots.at(voter.slot).1));
        (tally, decision)
    }

    /// A group's votes, one to an identity, in the order in which `FIRST` takes them.
    #[inline]
    pub(super) fn ballot(&mut self, tree: &Tree, group: usize) -> &Votes {
        self.ballot.votes.clear();
        for (rank, source) in (0..).zip(tree.sources(group)) {
            for &vote in &self.cast.votes[self.cast_by[source.index()].clone()] {
                self.ballot.add(Vote { rank, ..vote }, 0);
            }
        }
        &self.ballot
    }

    #[inline]
    fn cast_by(&self, source: VoteSource) -> &[Vote] {
        &self.cast.votes[self.cast_by[source.index()].clone()]
    }
}

/// A shortcut does not apply, because an `ANY n` has more than n votes or the policy has another
/// [`Shape`]. The caller must use a [`Tally`].
pub(crate) struct NeedsTally;

/// [`Tally::decide`] for the usual reply under a flat policy, without working memory.
#[inline]
pub(crate) fn decide_flat(
    voters: &Voters,
    mut copy: impl FnMut(&Voter) -> Option<SyncRepStandbyData>,
) -> Result<Option<Positions>, NeedsTally> {
    let Shape::Flat(clause) = voters.shape else { return Err(NeedsTally) };
    lowest_of_enough(clause, voters.all(), &mut copy)
}

/// The shortcut for `ALL` over flat groups, whose decision is the lowest of theirs.
#[inline]
pub(crate) fn decide_all_of(
    voters: &Voters,
    mut copy: impl FnMut(&Voter) -> Option<SyncRepStandbyData>,
) -> Result<Option<Positions>, NeedsTally> {
    let Shape::AllOf(clauses) = &voters.shape else { return Err(NeedsTally) };
    let (mut rest, mut lowest) = (voters.all(), Positions::MAX);
    for &clause in clauses {
        let own;
        (own, rest) = rest.split_at(clause.voters);
        let decision = if clause.method == Method::Any && clause.count == 1 {
            highest_of_any(own, &mut copy)
        } else {
            lowest_of_enough(clause, own, &mut copy)?
        };
        let Some(decision) = decision else { return Ok(None) };
        lowest = lowest.min(decision);
    }
    Ok(Some(lowest))
}

/// The decision of `ANY 1`.
#[inline]
fn highest_of_any(
    voters: &[Voter],
    copy: &mut impl FnMut(&Voter) -> Option<SyncRepStandbyData>,
) -> Option<Positions> {
    let (mut highest, mut is_present) = (Positions::default(), false);
    for voter in voters {
        match copy(voter) {
            Some(snapshot) if snapshot.is_candidate() => {
                (highest, is_present) = (highest.max(snapshot.positions), true)
            }
            _ => {}
        }
    }
    is_present.then_some(highest)
}

/// With exactly n votes under `ANY n`, or the first n under `FIRST n`, the decision is the lowest
/// of them.
#[inline]
fn lowest_of_enough(
    Clause { method, count: mut needed, .. }: Clause,
    voters: &[Voter],
    copy: &mut impl FnMut(&Voter) -> Option<SyncRepStandbyData>,
) -> Result<Option<Positions>, NeedsTally> {
    let mut lowest = Positions::MAX;
    for voter in voters {
        // Not `vote_of`: the compiler passes its result through memory, which is about 10% slower.
        let positions = match copy(voter) {
            Some(snapshot) if snapshot.is_candidate() => snapshot.positions,
            _ => continue,
        };
        needed = needed.checked_sub(1).ok_or(NeedsTally)?;
        lowest = lowest.min(positions);
        if needed == 0 && method == Method::First {
            break;
        }
    }
    Ok((needed == 0).then_some(lowest))
}

#[inline]
fn vote_of(voter: &Voter, snapshot: Option<SyncRepStandbyData>) -> Option<Vote> {
    let candidate = snapshot.filter(SyncRepStandbyData::is_candidate)?;
    Some(Vote { identity: voter.identity, rank: 0, positions: candidate.positions })
}

/// Votes in order, with a way to find each by its identity.
#[derive(Debug)]
pub(super) struct Votes {
    votes: Vec<Vote>,
    /// For each identity, where its vote was last put. It is never cleared, so an entry is believed
    /// only if the vote there still has that identity.
    places: Vec<u32>,
}

impl Votes {
    const fn new() -> Self {
        Self { votes: Vec::new(), places: Vec::new() }
    }

    #[inline]
    fn reset(&mut self, identities: usize) {
        self.votes.clear();
        if self.places.len() < identities {
            self.places.resize(identities, 0);
        }
    }

    /// Adds a vote. If its identity has voted at or after `start` already, that vote keeps its
    /// place and takes the higher positions instead.
    #[inline]
    fn add(&mut self, vote: Vote, start: usize) {
        match self.place_of(vote.identity).filter(|&place| place >= start) {
            Some(place) => {
                let earlier = &mut self.votes[place].positions;
                *earlier = earlier.max(vote.positions);
            }
            None => {
                self.places[vote.identity as usize] = self.votes.len() as u32;
                self.votes.push(vote);
            }
        }
    }

    #[inline]
    pub(super) fn place_of(&self, identity: u32) -> Option<usize> {
        let place = self.places[identity as usize] as usize;
        (self.votes.get(place)?.identity == identity).then_some(place)
    }

    pub(super) fn all(&self) -> &[Vote] {
        &self.votes
    }
}

#[inline]
fn positions(votes: &[Vote]) -> impl Iterator<Item = Positions> {
    votes.iter().map(|vote| vote.positions)
}

/// The n-th highest vote, for each level separately. With votes at 30, 20 and 10, the second
/// highest is 20.
fn nth_highest(votes: &mut [Vote], n: usize) -> Option<Positions> {
    let surplus = votes.len().checked_sub(n)?;
    if surplus == 0 {
        return positions(votes).reduce(Positions::min);
    }
    Some(Positions::from_fn(|level| {
        let at_level = |vote: &Vote| vote.positions.get(level);
        at_level(votes.select_nth_unstable_by_key(surplus, at_level).1)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Lsn, Policy, Standby};

    /// Each of five connections is absent, behind or ahead. The last has the first one's name.
    #[test]
    fn the_shortcuts_agree_with_the_tally() {
        for (text, has_shortcut) in [
            ("ANY 2 (a, b, c)", true),
            ("FIRST 2 (d, a, b)", true),
            ("ALL (a, b)", true),
            ("ALL (ANY 1 (a, c), ANY 1 (b, d))", true),
            ("ALL (d, FIRST 1 (x, c, b), ANY 2 (a, y))", true),
            ("ALL (ANY 1 (a, b), ANY 1 (b, c))", false),
            ("ALL (a, A)", false),
            ("ALL (a, ALL (b, c))", false),
            ("ALL (a, ANY 1 (b, ANY 2 (c, d)))", false),
            ("ANY 1 (a, ANY 2 (b, c))", false),
        ] {
            let policy: Policy = text.parse().unwrap();
            let mut was_taken = false;
            for case in 0..3_u64.pow(5) {
                let connections = (0..5).zip(["a", "b", "c", "d", "a"]).map(|(slot, name)| {
                    let flush =
                        [0, 10 + slot, 20 + slot][(case / 3_u64.pow(slot as u32) % 3) as usize];
                    let positions = Positions::new(Lsn::new(30 - slot), flush.into(), Lsn::ZERO);
                    (Standby::new(name).identity(slot.to_string()), positions)
                });
                let snapshots: Snapshots = connections.collect();
                let voters = Voters::among(&policy, &snapshots);
                let copy = |voter: &Voter| Some(snapshots.at(voter.slot).1);
                let shortcut = decide_flat(&voters, copy).or_else(|_| decide_all_of(&voters, copy));
                if let Ok(decision) = shortcut {
                    assert_eq!(decision, policy.decide(&snapshots), "{text}: {snapshots:?}");
                    was_taken |= decision.is_some();
                }
            }
            assert_eq!(was_taken, has_shortcut, "{text}");
        }
    }
}
