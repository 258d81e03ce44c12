//! The decision: turns snapshots into votes, and votes into positions.
//!
//! Groups are counted one after another, inner ones first, on a single ballot. So memory goes by
//! the connections plus the groups, however many groups name each connection.

use std::ops::Range;

use super::tree::{Group, Method, Source, Tree};
use super::voters::{Voter, Voters};
use crate::level::Positions;
use crate::snapshot::{Snapshots, SyncRepStandbyData};

#[derive(Clone, Copy, Debug)]
pub(super) struct Vote {
    /// Whose it is: the number of an identity, or a higher one for an inner group.
    pub(super) identity: u32,
    /// On a ballot, the first of the group's sources to cast it.
    pub(super) rank: u32,
    pub(super) positions: Positions,
}

/// The working memory of a decision. Reused, it stops allocating.
#[derive(Debug)]
pub(crate) struct Tally {
    /// The votes of each listed name, and then the vote of each group that has a decision.
    cast: Votes,
    /// Which of those each [`Source`] has cast.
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
    /// `copy` is asked at most once for each voter's snapshot. Nothing else has a say.
    #[inline(always)]
    pub(crate) fn decide(
        &mut self,
        voters: &Voters,
        copy: impl FnMut(&Voter) -> Option<SyncRepStandbyData>,
    ) -> Option<Positions> {
        match voters.flat {
            Some((method, count)) => self.decide_flat(voters, method, count, copy),
            None => self.decide_by_groups(voters, copy),
        }
    }

    /// The common case, in which each candidate is one vote in the only group.
    #[inline(always)]
    fn decide_flat(
        &mut self,
        voters: &Voters,
        method: Method,
        count: usize,
        mut copy: impl FnMut(&Voter) -> Option<SyncRepStandbyData>,
    ) -> Option<Positions> {
        let (ballot, mut lowest) = (&mut self.ballot.votes, Positions::MAX);
        ballot.clear();
        for voter in voters.all() {
            let Some(vote) = vote_of(voter, copy(voter)) else { continue };
            ballot.push(vote);
            lowest = lowest.min(vote.positions);
            if method == Method::First && ballot.len() == count {
                break;
            }
        }
        if ballot.len() == count { Some(lowest) } else { nth_highest(ballot, count) }
    }

    /// Unlike [`Self::decide`], this always leaves the tally ready for [`Self::ballot`].
    #[inline(never)]
    fn decide_by_groups(
        &mut self,
        voters: &Voters,
        mut copy: impl FnMut(&Voter) -> Option<SyncRepStandbyData>,
    ) -> Option<Positions> {
        let tree = voters.policy().tree();
        let identities = voters.identities() as usize + tree.groups.len();
        self.cast.reset(identities);
        self.ballot.reset(identities);
        self.cast_by.clear();
        self.cast_by.resize(tree.listings(), 0..0);

        for of_one_name in voters.all().chunk_by(|a, b| a.listing == b.listing) {
            let start = self.cast.votes.len();
            for voter in of_one_name {
                if let Some(vote) = vote_of(voter, copy(voter)) {
                    self.cast.add(vote, start);
                }
            }
            self.cast_by[Source::from(of_one_name[0].listing).index()] =
                start..self.cast.votes.len();
        }

        let mut decision = None;
        for (group, identity) in (0..tree.groups.len()).zip(voters.identities()..) {
            decision = self.decide_group(tree, group);
            let start = self.cast.votes.len();
            self.cast.votes.extend(decision.map(|positions| Vote { identity, rank: 0, positions }));
            self.cast_by.push(start..self.cast.votes.len());
        }
        decision
    }

    fn decide_group(&mut self, tree: &Tree, index: usize) -> Option<Positions> {
        let Group { method, count, .. } = tree.groups[index];
        self.ballot(tree, index);
        match method {
            Method::Any => nth_highest(&mut self.ballot.votes, count),
            Method::First => positions(self.ballot.votes.get(..count)?).reduce(Positions::min),
            Method::All => {
                let mut decision = nth_highest(&mut self.ballot.votes, count)?;
                for &source in tree.sources(index) {
                    let best = positions(self.cast_by(source)).reduce(Positions::max)?;
                    decision = decision.min(best);
                }
                Some(decision)
            }
        }
    }

    /// The finished tally of `snapshots`, from which `voters` were taken, and its decision.
    pub(super) fn of(voters: &Voters, snapshots: &Snapshots) -> (Self, Option<Positions>) {
        let mut tally = Self::new();
        let decision = tally.decide_by_groups(voters, |voter| Some(snapshots.at(voter.slot).1));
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
    fn cast_by(&self, source: Source) -> &[Vote] {
        &self.cast.votes[self.cast_by[source.index()].clone()]
    }
}

#[inline(always)]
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

    /// One identity, one vote: if it has one at or after `start`, that keeps its place and takes the
    /// better positions.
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

/// At each level by itself. With votes at 30, 20 and 10, the second highest is 20.
#[inline]
fn nth_highest(votes: &mut [Vote], n: usize) -> Option<Positions> {
    match votes.len().checked_sub(n)? {
        0 => positions(votes).reduce(Positions::min),
        _ if n == 1 => positions(votes).reduce(Positions::max),
        surplus => Some(select(votes, surplus)),
    }
}

#[inline(never)]
fn select(votes: &mut [Vote], lower_votes: usize) -> Positions {
    Positions::from_fn(|level| {
        let at_level = |vote: &Vote| vote.positions.get(level);
        at_level(votes.select_nth_unstable_by_key(lower_votes, at_level).1)
    })
}
