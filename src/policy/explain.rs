//! Why a position is not confirmed.

use std::collections::BTreeMap;
use std::fmt;

use super::tally::{Tally, Votes};
use super::tree::{Group, Member, Method, WILDCARD, members_with_ids};
use super::voters::Voters;
use super::{Policy, print};
use crate::level::Level;
use crate::limits;
use crate::lsn::Lsn;
use crate::snapshot::{Disqualification, Snapshots};
use crate::standby::State;
use crate::text::{Bytes, Inert};

/// Why a commit is waiting, or why it is not. It displays as one line.
///
/// ```
/// # use syncrep::{Level, Lsn, SyncRep};
/// let rep = SyncRep::new("ANY 1 (a)".parse()?, Lsn::new(500), 4)?;
/// let why = rep.explain(Lsn::new(500), Level::Flush);
/// assert_eq!(why.to_string(), "needs 1 of (a), has 0: a is not connected");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Explanation {
    /// Enough standbys have the position.
    Met,
    /// The policy is empty.
    NotRequired,
    /// The coordinator is closed.
    Closed,
    /// The host has [published](crate::SyncRep::advance_wal_end) WAL only up to this position.
    WalEndsAt(Lsn),
    /// Enough standbys have the position, or none is required, but the primary itself has
    /// [synced](crate::DurableEnd) only up to here.
    SyncedUpTo(Lsn),
    /// The policy's outermost group has too few votes at the position.
    Unmet(Shortfall),
}

/// A group that has too few votes for a position. Its `Display` text says, for each member that
/// does not count, why not.
///
/// One explanation examines at most 32,768 connections, counting each once for every group that
/// names it. The text shows `…` in place of the rest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shortfall {
    method: Method,
    members: String,
    needs: usize,
    has: usize,
    obstacles: Vec<(String, Obstacle)>,
    is_cut_short: bool,
}

impl Shortfall {
    /// The votes that the group needs.
    pub fn needs(&self) -> usize {
        self.needs
    }

    /// How many of the votes that the group counts have reached the position.
    pub fn has(&self) -> usize {
        self.has
    }

    fn point_out(&mut self, primary: &str) {
        for (name, obstacle) in &mut self.obstacles {
            match obstacle {
                Obstacle::NotConnected if name.eq_ignore_ascii_case(primary) => {
                    *obstacle = Obstacle::IsPrimary
                }
                Obstacle::Unmet(inner) => inner.point_out(primary),
                _ => {}
            }
        }
    }
}

/// Why one member does not help.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Obstacle {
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
    /// It has the position, but `FIRST` counts only higher-ranked members.
    Outranked,
    /// It is a group that falls short itself.
    Unmet(Shortfall),
    /// Its flush has not reached the start of the primary's term, so it has no vote yet.
    BelowFloor,
    /// It is the primary itself, which never counts as its own standby.
    IsPrimary,
}

impl Explanation {
    /// Says of the `primary` that it is the primary, and not that it is disconnected.
    pub(crate) fn with_primary(mut self, primary: Option<&str>) -> Self {
        if let (Self::Unmet(shortfall), Some(primary)) = (&mut self, primary) {
            shortfall.point_out(primary);
        }
        self
    }
}

impl Policy {
    /// Why these standbys are not a quorum at `level`, however much WAL they receive.
    /// [`Explanation::Met`] if they are a quorum.
    pub fn explain_quorum(&self, snapshots: &Snapshots, level: Level) -> Explanation {
        // Every standby that votes has the first byte of WAL.
        self.explain(snapshots, Lsn::new(1), level)
    }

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
        let Some(root) = self.tree().root() else { return Explanation::NotRequired };
        let voters = Voters::among(self, snapshots);
        let (tally, decision) = Tally::of(&voters, snapshots);
        if decision.is_some_and(|decision| decision.get(level) >= lsn) {
            return Explanation::Met;
        }
        let (voters, goal, allowance) = (&voters, Goal { lsn, level }, 2 * limits::WALSND_SLOTS);
        Explanation::Unmet(Inquiry { voters, snapshots, tally, goal, allowance }.shortfall(root))
    }
}

struct Inquiry<'a> {
    voters: &'a Voters,
    snapshots: &'a Snapshots,
    tally: Tally,
    goal: Goal,
    /// How many more connections may be looked at. Thousands of groups can each name thousands.
    allowance: usize,
}

impl Inquiry<'_> {
    fn shortfall(&mut self, index: usize) -> Shortfall {
        let (tree, goal) = (self.voters.policy().tree(), self.goal);
        let group = &tree.groups[index];
        let ballot = self.tally.ballot(tree, index);
        let counted = ballot.all().iter().enumerate().filter(|&(place, vote)| {
            vote.positions.get(goal.level) >= goal.lsn && !group.outranks(place)
        });
        let mut shortfall = Shortfall {
            method: group.method,
            members: print::members(tree, group, " "),
            needs: group.count,
            // Under ALL, a member's second vote does not make up for another's absence.
            has: counted.count().min(group.count - 1),
            obstacles: Vec::new(),
            is_cut_short: false,
        };

        let (mut spoken_for, mut unmet_groups) = (BTreeMap::new(), Vec::new());
        let obstacles = &mut shortfall.obstacles;
        for (member, member_id) in members_with_ids((index, group)) {
            let name = match member {
                Member::Name(name) => name,
                &Member::Group(inner) => {
                    let identity = self.voters.identities() + inner as u32;
                    match goal.obstacle(group, ballot, identity) {
                        None => continue,
                        Some(Obstacle::Outranked) => {}
                        Some(_) => unmet_groups.push((obstacles.len(), inner)),
                    }
                    let text = print::group(tree, &tree.groups[inner], " ");
                    obstacles.push((text, Obstacle::Outranked));
                    continue;
                }
            };
            let Some(name_id) = tree.name_id_at(name, member_id) else { continue };
            let connections = self.voters.named(name_id);
            if connections.is_empty() {
                obstacles.push((name.clone(), Obstacle::NotConnected));
            }
            let allowed = connections.len().min(self.allowance);
            self.allowance -= allowed;
            shortfall.is_cut_short |= allowed < connections.len();
            for voter in &connections[..allowed] {
                let (name, standby) = self.snapshots.at(voter.slot);
                let obstacle = match (standby.disqualification(), spoken_for.get(&voter.identity)) {
                    (Some(why), _) => Some(Obstacle::of(why)),
                    (None, Some(&first)) => Some(Obstacle::SharesIdentity(String::from(first))),
                    (None, None) => {
                        spoken_for.insert(voter.identity, name);
                        goal.obstacle(group, ballot, voter.identity)
                    }
                };
                obstacles.extend(obstacle.map(|obstacle| (name.to_owned(), obstacle)));
            }
        }
        // Inner groups are explained last, since each overwrites the ballot.
        for (place, inner) in unmet_groups {
            obstacles[place].1 = Obstacle::Unmet(self.shortfall(inner));
        }
        shortfall
    }
}

#[derive(Clone, Copy)]
struct Goal {
    lsn: Lsn,
    level: Level,
}

impl Goal {
    /// Why the vote of `identity` does not help `group`, if it does not.
    fn obstacle(self, group: &Group, ballot: &Votes, identity: u32) -> Option<Obstacle> {
        let Some(place) = ballot.place_of(identity) else { return Some(Obstacle::NotConnected) };
        match ballot.all()[place].positions.get(self.level) {
            at if at >= self.lsn => group.outranks(place).then_some(Obstacle::Outranked),
            Lsn::ZERO if self.level == Level::Apply => Some(Obstacle::NoApply),
            at => Some(Obstacle::Behind(self.lsn.get() - at.get())),
        }
    }
}

impl Obstacle {
    fn of(disqualification: Disqualification) -> Self {
        match disqualification {
            Disqualification::NonVoting => Self::NonVoting,
            Disqualification::NotStreaming(state) => Self::NotStreaming(state),
            Disqualification::NoFlush => Self::NoFlush,
            Disqualification::BelowFloor => Self::BelowFloor,
        }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Met => write!(f, "enough standbys have it"),
            Self::NotRequired => write!(f, "the policy requires no standby"),
            Self::Closed => write!(f, "the coordinator was shut down"),
            Self::SyncedUpTo(end) => write!(f, "the primary itself has synced only up to {end}"),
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
        if self.obstacles.is_empty() && !self.is_cut_short {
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
                Obstacle::IsPrimary => write!(f, "{who} is the primary"),
                Obstacle::NonVoting => write!(f, "{who} is non-voting"),
                Obstacle::NotStreaming(State::Catchup) => write!(f, "{who} is catching up"),
                Obstacle::NotStreaming(state) => write!(f, "{who} is in {state}"),
                Obstacle::NoFlush => write!(f, "{who} has reported no flush"),
                Obstacle::BelowFloor => write!(f, "{who} has not reached the start of this term"),
                Obstacle::NoApply => write!(f, "{who} does not report apply"),
                Obstacle::Behind(bytes) => write!(f, "{who} is {} behind", Bytes(*bytes)),
                Obstacle::SharesIdentity(other) => {
                    write!(f, "{who} shares its identity with {}", Inert(other))
                }
                Obstacle::Outranked => write!(f, "{who} has it but is outranked"),
                Obstacle::Unmet(inner) => write!(f, "a group is unmet [{inner}]"),
            }?;
        }
        if self.is_cut_short {
            f.write_str(if self.obstacles.is_empty() { ": …" } else { ", …" })?;
        }
        Ok(())
    }
}
