//! The members' answers, and which of the safe standbys is best. It has no I/O.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt;

use itertools::Itertools;
use syncrep::Policy;
use syncrep_votes::lists;

use super::probe::{Answer, Log, Standby};
use super::upstream::{Relay, Upstream};
use crate::printable;

pub struct Member {
    pub name: String,
    /// Whether the operator has said that it may not lead.
    pub is_barred: bool,
    /// It has been cloned again, so it may have confirmed commits that it no longer has.
    pub is_rebuilt: bool,
    pub answer: Answer,
}

pub struct Cluster {
    pub members: Vec<Member>,
    /// Those that the standbys show are added to these.
    pub policies: Vec<KnownPolicy>,
    pub lost_primary: LostPrimary,
    /// Whether `members` has every standby that `*` could have matched.
    pub has_every_standby: bool,
    pub fence: Fence,
}

#[derive(Clone)]
pub struct KnownPolicy {
    pub policy: Policy,
    /// As in "given with --policy".
    pub source: String,
}

#[derive(Default)]
pub struct LostPrimary {
    pub timeline: Option<u32>,
    /// It was one of these. If there are none, it may have been any server, member or not.
    pub suspects: Vec<String>,
}

/// What keeps the lost primary from acknowledging more commits.
pub enum Fence {
    /// It is down, as far as its standbys' addresses for it show.
    Down,
    /// The same, and it could acknowledge nothing without this relay.
    Relay(Relay),
    /// It has lost Patroni's leader key to this member, and the others are leaving it.
    LeaderKey(String),
}

impl Member {
    pub fn new(name: &str, answer: Answer) -> Self {
        Self { name: name.into(), is_barred: false, is_rebuilt: false, answer }
    }

    pub fn standby(&self) -> Option<&Standby> {
        match &self.answer {
            Answer::Standby(standby) => Some(standby),
            _ => None,
        }
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }

    pub fn may_lead(&self) -> bool {
        !self.is_barred && self.standby().is_some_and(|it| !it.has_recovery_target)
    }

    pub fn is_replay_held_back(&self) -> bool {
        self.standby().is_some_and(|it| it.is_replay_held_back)
    }

    /// Whether it is on its way to saying more.
    pub fn is_replaying(&self) -> bool {
        self.standby().is_some_and(|it| !it.has_replayed_all && !it.is_replay_held_back)
    }
}

impl Cluster {
    /// The error says why no standby is safe.
    pub fn choose(&self) -> Result<&Member, String> {
        self.check_answers()?;
        let mut first_refusal = None;
        for member in self.best_first() {
            match self.prove(member) {
                Ok(()) => return Ok(member),
                Err(why) => first_refusal = first_refusal.or(Some(why)),
            }
        }
        Err(first_refusal.unwrap_or_else(|| match self.logs().next() {
            None => "none can say how much it has".into(),
            Some(_) => "none that may lead can say how much it has".into(),
        }))
    }

    /// Those that may lead, safe or not.
    pub fn best_first(&self) -> impl Iterator<Item = &Member> {
        let mut leaders = self.logs().filter(|(member, _)| member.may_lead()).collect_vec();
        leaders.sort_by_cached_key(|(member, log)| {
            (
                Reverse((log.timeline(), log.end, self.can_commit(member))),
                member.is_replay_held_back(),
            )
        });
        leaders.into_iter().map(|(member, _)| member)
    }

    /// Whether the other standbys that answer would meet its policy, once it was the primary.
    pub fn can_commit(&self, leader: &Member) -> bool {
        let others =
            self.standbys().map(|(member, _)| &member.name).filter(|&name| *name != leader.name);
        let own = leader.standby().and_then(|it| it.own_policy.as_ref());
        let policy = own.or(self.policies.last().map(|it| &it.policy));
        policy.is_none_or(|it| it.is_empty() || it.could_be_satisfied_by(&others.collect_vec()))
    }

    /// Refuses answers that make the positions meaningless.
    pub fn check_answers(&self) -> Result<(), String> {
        if let Some(Member { name, .. }) =
            self.members.iter().find(|it| matches!(it.answer, Answer::Primary))
        {
            return Err(format!("{name:?} is running as a primary"));
        }
        let mut seen = HashMap::new();
        for (Member { name, .. }, standby) in self.standbys() {
            let (first, of_first) = self.standbys().next().expect("there is this one");
            if of_first.identity.system != standby.identity.system {
                return Err(format!("{:?} and {name:?} belong to different clusters", first.name));
            } else if let Some(twin) = seen.insert(&standby.identity, name) {
                return Err(format!("{twin:?} and {name:?} are the same server"));
            }
        }
        self.standbys().try_for_each(|(member, standby)| self.check_upstreams(member, standby))
    }

    fn check_upstreams(&self, member: &Member, standby: &Standby) -> Result<(), String> {
        let name = &member.name;
        // Its votes went by the other name.
        let is_voter = |name: &str| self.policies.iter().any(|it| lists(&it.policy, name));
        if let Some(other) = standby.application_name.as_ref().filter(|it| !member.is_called(it))
            && (is_voter(other) || is_voter(name))
        {
            return Err(format!("the server that was given as {name:?} streams as {other:?}"));
        }
        if matches!(self.fence, Fence::LeaderKey(_)) {
            return Ok(());
        }
        if self.may_follow_primary(member) {
            return Err(format!("{name:?} is still streaming, so the primary may be alive"));
        }
        for (address, upstream) in &standby.upstreams {
            let why = match upstream {
                Upstream::Primary { system } if *system == standby.identity.system => {
                    "is running as a primary".into()
                }
                Upstream::Relay(relay) if !relay.is_upstream_gone => {
                    "is a relay that can still reach a primary".into()
                }
                Upstream::Unknown(why) => format!("answers, and may be the primary: {why}"),
                _ => continue,
            };
            return Err(format!("{address}, which {name:?} follows, {why}"));
        }
        Ok(())
    }

    /// What the operator should know before promoting `chosen`.
    pub fn notes_on(&self, chosen: &Member) -> Vec<String> {
        let Some(own) = self.log_of(chosen) else { return Vec::new() };
        let mut notes =
            vec![format!("{:?} has every commit that could have been confirmed", chosen.name)];
        for (Member { name, .. }, _) in self.logs().filter(|(_, log)| !own.has_all_of(log)) {
            notes.push(format!(
                "{name:?} has unconfirmed WAL that it lacks, and will have to be rewound"
            ));
        }
        if !self.can_commit(chosen) {
            notes.push(
                "its commits will wait until more standbys are back, or its policy is relaxed"
                    .into(),
            );
        }
        notes
    }

    pub fn member(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.is_called(name))
    }

    pub fn standbys(&self) -> impl Iterator<Item = (&Member, &Standby)> {
        self.members.iter().filter_map(|member| Some((member, member.standby()?)))
    }

    /// A standby that streams from another member, or from a relay that has no primary, confirms nothing to
    /// anybody. Nor does the holder of the leader key confirm anything that it would lack.
    fn may_follow_primary(&self, member: &Member) -> bool {
        let Some(standby) = member.standby() else { return false };
        let Some(address) = &standby.streams_from else { return false };
        let mut others = self.standbys().filter(|(other, _)| other.name != member.name);
        match (&self.fence, standby.upstreams.iter().find(|it| it.0 == *address)) {
            (Fence::LeaderKey(holder), _) => {
                !member.is_called(holder) && !others.any(|(_, it)| it.address == *address)
            }
            (_, Some((_, Upstream::Standby(identity)))) => {
                !others.any(|(_, it)| it.identity == *identity)
            }
            (_, Some((_, Upstream::Relay(relay)))) => !relay.is_upstream_gone,
            _ => true,
        }
    }

    /// `None` if it is not known, or the primary may still be adding to it.
    pub fn log_of<'a>(&self, member: &'a Member) -> Option<&'a Log> {
        member.standby()?.log.as_ref().ok().filter(|_| !self.may_follow_primary(member))
    }

    /// The log of that member, if it is sure to have all that the member ever had.
    pub fn whole_log_of(&self, name: &str) -> Option<&Log> {
        self.log_of(self.member(name).filter(|it| !it.is_rebuilt)?)
    }

    pub fn logs(&self) -> impl Iterator<Item = (&Member, &Log)> {
        self.members.iter().filter_map(|member| Some((member, self.log_of(member)?)))
    }
}

/// One line for each member.
impl fmt::Display for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.members.iter().try_for_each(|member| writeln!(f, "{member}"))
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} ", self.name)?;
        match &self.answer {
            Answer::Unreachable(why) => write!(f, "cannot be asked: {why}")?,
            Answer::Primary => write!(f, "is a primary")?,
            Answer::Standby(standby) => {
                match &standby.log {
                    Ok(log) => write!(f, "has timeline {} up to {}", log.timeline(), log.end)?,
                    Err(why) => write!(f, "cannot yet say how much it has: {why}")?,
                }
                if let Some(upstream) = &standby.streams_from {
                    write!(f, ", and is streaming from {}", printable(upstream))?;
                }
            }
        }
        if self.is_rebuilt {
            write!(
                f,
                " (it may have been cloned again, so that says nothing of what it had confirmed)"
            )?;
        }
        if self.standby().is_some_and(|it| it.has_recovery_target) {
            write!(f, " (it may not lead: it has a recovery target)")
        } else if self.is_barred {
            write!(f, " (it may not lead)")
        } else {
            Ok(())
        }
    }
}
