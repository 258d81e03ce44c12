//! Why a position is not confirmed.

use std::collections::BTreeMap;
use std::fmt;

use super::role::cutoff;
use super::tally::{Precedence, Tally, Vote};
use super::tree::{Member, Method, Seat, Tree, WILDCARD};
use super::{Policy, print};
use crate::level::Level;
use crate::lsn::Lsn;
use crate::snapshot::{Snapshots, SyncRepStandbyData};
use crate::standby::State;
use crate::text::{Bytes, Inert};

/// Why a commit is waiting, or why it is not. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Explanation {
    /// Enough standbys have it.
    Met,
    /// The policy is empty.
    NotRequired,
    /// The coordinator is closed.
    Closed,
    /// The host has [published](crate::SyncRep::advance_wal_end) WAL only up to this position.
    WalEndsAt(Lsn),
    /// The policy's outermost group falls short.
    Unmet(Shortfall),
}

/// A group that has too few votes for a position.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shortfall {
    method: Method,
    members: String,
    needs: usize,
    has: usize,
    obstacles: Vec<(String, Obstacle)>,
}

impl Shortfall {
    /// The votes that the group needs.
    pub fn needs(&self) -> usize {
        self.needs
    }

    /// The votes that count and have the position.
    pub fn has(&self) -> usize {
        self.has
    }

    /// Those that do not help, each with why: a standby by its name, a group by its text.
    pub fn obstacles(&self) -> impl ExactSizeIterator<Item = (&str, &Obstacle)> {
        self.obstacles.iter().map(|(who, why)| (who.as_str(), why))
    }
}

/// Why one member does not help.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Obstacle {
    /// No connection has this name.
    NotConnected,
    /// The host gave it no vote.
    NonVoting,
    /// It is in this state, in which it cannot vote.
    NotStreaming(State),
    /// Its last flush position is 0, or it has not replied.
    NoFlush,
    /// Its apply position is 0, as an archiver's always is.
    NoApply,
    /// It lacks this many bytes.
    Behind(u64),
    /// It has one vote together with the standby of this name.
    SharesIdentity(String),
    /// It has the position, but `FIRST` listens to others.
    Outranked,
    /// It is a group that falls short itself.
    Unmet(Shortfall),
}

impl Policy {
    /// Why these snapshots do not confirm `lsn` at `level`.
    ///
    /// ```
    /// # use syncrep::{Level, Lsn, Policy, Positions, Snapshots, Standby};
    /// let standby = |name, offset| (Standby::new(name), Positions::all(Lsn::new(offset)));
    /// let snapshots = Snapshots::from_iter([standby("a", 5000), standby("c", 904)]);
    /// let policy: Policy = "ANY 2 (a, b, c)".parse()?;
    /// assert_eq!(
    ///     policy.explain(&snapshots, Lsn::new(5000), Level::Flush).to_string(),
    ///     "needs 2 of (a, b, c), has 1: b is not connected, c is 4 kB behind",
    /// );
    /// # Ok::<(), syncrep::ParsePolicyError>(())
    /// ```
    pub fn explain(&self, snapshots: &Snapshots, lsn: Lsn, level: Level) -> Explanation {
        let tree = self.tree();
        let Some(root) = tree.root() else { return Explanation::NotRequired };
        let (tally, decision) = Tally::of(tree, snapshots);
        if decision.is_some_and(|decision| decision.get(level) >= lsn) {
            return Explanation::Met;
        }
        let mut seated = BTreeMap::<_, Vec<_>>::new();
        for (name, standby) in snapshots.iter() {
            for &seat in tree.listing(name).map_or(&[][..], |listing| tree.seats(listing)) {
                seated.entry(seat).or_default().push((name, standby));
            }
        }
        Explanation::Unmet(Inquiry { tree, tally, seated, lsn, level }.shortfall(root))
    }
}

struct Inquiry<'a> {
    tree: &'a Tree,
    tally: Tally,
    seated: BTreeMap<Seat, Vec<(&'a str, &'a SyncRepStandbyData)>>,
    lsn: Lsn,
    level: Level,
}

impl Inquiry<'_> {
    fn shortfall(&self, index: usize) -> Shortfall {
        let (tree, votes) = (self.tree, self.tally.votes(index));
        let group = &tree.groups[index];
        let cutoff = cutoff(tree, &self.tally, index);
        let by_identity: BTreeMap<_, _> = votes.iter().map(|vote| (vote.identity, vote)).collect();
        let mut spoken_for = BTreeMap::new();

        let mut obstacles = Vec::new();
        for (rank, member) in (0..).zip(&group.members) {
            let seat = Seat { group: index, rank };
            match (member, self.seated.get(&seat)) {
                (&Member::Group(inner), _) => {
                    let vote = votes.iter().find(|vote| vote.precedence.rank == rank);
                    let obstacle = match vote.map(|vote| self.judge(vote, cutoff)) {
                        Some(None) => continue,
                        Some(Some(Obstacle::Outranked)) => Obstacle::Outranked,
                        _ => Obstacle::Unmet(self.shortfall(inner)),
                    };
                    obstacles.push((print::group(tree, &tree.groups[inner], " "), obstacle));
                }
                (Member::Name(name), None) if tree.is_best_seat(name, seat) => {
                    obstacles.push((name.clone(), Obstacle::NotConnected));
                }
                (Member::Name(_), connections) => {
                    for &(name, standby) in connections.into_iter().flatten() {
                        let obstacle = disqualification(standby).or_else(|| {
                            match spoken_for.get(&standby.identity) {
                                Some(&first) => Some(Obstacle::SharesIdentity(String::from(first))),
                                None => {
                                    spoken_for.insert(standby.identity, name);
                                    self.judge(by_identity[&Some(standby.identity)], cutoff)
                                }
                            }
                        });
                        obstacles.extend(obstacle.map(|obstacle| (name.to_owned(), obstacle)));
                    }
                }
            }
        }

        let counted = votes.iter().filter(|vote| self.judge(vote, cutoff).is_none());
        Shortfall {
            method: group.method,
            members: print::members(tree, group, " "),
            needs: group.count,
            // Under ALL, a member's second vote does not make up for another's absence.
            has: counted.count().min(group.count - 1),
            obstacles,
        }
    }

    fn judge(&self, vote: &Vote, cutoff: Option<Precedence>) -> Option<Obstacle> {
        match vote.positions.get(self.level) {
            at if at >= self.lsn => {
                cutoff.filter(|&last| vote.precedence > last).map(|_| Obstacle::Outranked)
            }
            Lsn::ZERO if self.level == Level::Apply => Some(Obstacle::NoApply),
            at => Some(Obstacle::Behind(self.lsn.get() - at.get())),
        }
    }
}

fn disqualification(standby: &SyncRepStandbyData) -> Option<Obstacle> {
    if !standby.voting {
        Some(Obstacle::NonVoting)
    } else if !standby.state.may_vote() {
        Some(Obstacle::NotStreaming(standby.state))
    } else {
        (!standby.has_flushed()).then_some(Obstacle::NoFlush)
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Met => write!(f, "enough standbys have it"),
            Self::NotRequired => write!(f, "the policy requires no standby"),
            Self::Closed => write!(f, "the coordinator was shut down"),
            Self::WalEndsAt(end) => write!(f, "it is beyond the published end of WAL, {end}"),
            Self::Unmet(shortfall) => shortfall.fmt(f),
        }
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.method {
            Method::Any => write!(f, "needs {}", self.needs),
            Method::First => write!(f, "needs the first {}", self.needs),
            Method::All => write!(f, "needs all {}", self.needs),
        }?;
        write!(f, " of ({}), has {}", Inert(&self.members), self.has)?;
        if self.obstacles.is_empty() {
            return write!(f, ": no other standby that it lists is connected");
        }
        for (index, (member, obstacle)) in self.obstacles.iter().enumerate() {
            let who = Inert(if member.is_empty() { "\"\"" } else { member });
            f.write_str(if index == 0 { ": " } else { ", " })?;
            match obstacle {
                Obstacle::NotConnected if member == WILDCARD => {
                    write!(f, "nobody else is connected")
                }
                Obstacle::NotConnected => write!(f, "{who} is not connected"),
                Obstacle::NonVoting => write!(f, "{who} is non-voting"),
                Obstacle::NotStreaming(State::Catchup) => write!(f, "{who} is catching up"),
                Obstacle::NotStreaming(state) => write!(f, "{who} is in {state}"),
                Obstacle::NoFlush => write!(f, "{who} has reported no flush"),
                Obstacle::NoApply => write!(f, "{who} does not report apply"),
                Obstacle::Behind(bytes) => write!(f, "{who} is {} behind", Bytes(*bytes)),
                Obstacle::SharesIdentity(other) => {
                    write!(f, "{who} shares its identity with {}", Inert(other))
                }
                Obstacle::Outranked => write!(f, "{who} has it but is outranked"),
                Obstacle::Unmet(inner) => write!(f, "a group is unmet [{inner}]"),
            }?;
        }
        Ok(())
    }
}
