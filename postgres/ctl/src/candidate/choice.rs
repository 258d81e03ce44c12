//! Picks the standby to promote from the members' answers. It has no I/O.
//!
//! A standby is safe if every commit that it lacks could not have been confirmed. Such a commit is
//! held only by members that have WAL which this standby lacks, and by those whose position is not
//! known. So it is safe if those members together satisfy none of the policies.
//!
//! That needs no guess at which timeline is the right one. A later timeline is usually the last
//! primary's, but it may be that of a standby which was promoted by mistake.

use std::cmp::Reverse;
use std::fmt;

use itertools::Itertools;
use syncrep::{Lsn, Policy, PromotionRefused, choose_promotion_among};

use super::probe::{Answer, Log, Standby, State};
use crate::printable;

pub struct Member {
    pub name: String,
    /// Whether `--no-lead` names it.
    pub is_barred: bool,
    pub answer: Answer,
}

impl Member {
    fn state(&self) -> Option<&State> {
        match &self.answer {
            Answer::Standby(standby) => Some(&standby.state),
            _ => None,
        }
    }

    fn has_recovery_target(&self) -> bool {
        self.state().is_some_and(|state| state.has_recovery_target)
    }

    fn may_lead(&self) -> bool {
        !self.is_barred && !self.has_recovery_target()
    }

    fn is_replay_held_back(&self) -> bool {
        self.state().is_some_and(|state| state.is_replay_held_back)
    }
}

pub struct Cluster {
    pub members: Vec<Member>,
    pub policies: Vec<Policy>,
    pub lost_primary: Option<String>,
    pub timeline: Option<u32>,
    /// The primary can acknowledge nothing without its relay, whoever is streaming.
    pub is_behind_idle_relay: bool,
}

impl Cluster {
    /// The error says why no standby is safe.
    pub fn choose(&self) -> Result<&Member, String> {
        self.check_answers()?;
        let is_on_timeline =
            |log: &Log| self.timeline.is_none_or(|it| log.timeline().get() == u64::from(it));
        let leaders = self.logs().filter(|(member, log)| member.may_lead() && is_on_timeline(log));
        let mut first_refusal = None;
        let best_first = leaders.sorted_by_key(|(member, log)| {
            (Reverse((log.timeline(), log.end)), member.is_replay_held_back())
        });
        for (member, log) in best_first {
            match self.check(member, log) {
                Ok(()) => return Ok(member),
                Err(why) => first_refusal = first_refusal.or(Some(why)),
            }
        }
        Err(first_refusal.unwrap_or_else(|| match self.timeline {
            _ if self.logs().next().is_none() => "none can say how much it has".into(),
            Some(timeline) => format!("none that may lead has reached timeline {timeline}"),
            None => "none that may lead can say how much it has".into(),
        }))
    }

    /// Refuses answers that make the positions meaningless.
    fn check_answers(&self) -> Result<(), String> {
        if let Some(Member { name, .. }) =
            self.members.iter().find(|it| matches!(it.answer, Answer::Primary))
        {
            return Err(format!("{name:?} is running as a primary"));
        }
        for ((first, one), (second, other)) in self.standbys().tuple_combinations() {
            let (first, second) = (&first.name, &second.name);
            if one.system != other.system {
                return Err(format!("{first:?} and {second:?} belong to different clusters"));
            } else if one.state.started_at == other.state.started_at {
                return Err(format!("{first:?} and {second:?} are the same server"));
            }
        }
        // A primary that is still serving one voter could be serving the others a moment later.
        let is_voter = |member: &Member| self.policies.iter().any(|it| lists(it, &member.name));
        if let Some((Member { name, .. }, _)) =
            self.standbys().find(|(member, _)| self.may_follow_primary(member) && is_voter(member))
        {
            return Err(format!("{name:?} is still streaming, so the primary may be alive"));
        }
        let is_later =
            |log: &Log| self.timeline.is_some_and(|it| log.timeline().get() > u64::from(it));
        match self.logs().find(|(_, log)| is_later(log)) {
            Some((member, _)) => {
                Err(format!("{:?} is on a later timeline than --timeline", member.name))
            }
            None => Ok(()),
        }
    }

    fn check(&self, leader: &Member, own: &Log) -> Result<(), String> {
        // The library compares positions on one timeline, so each member is put either level with
        // the leader or beyond it. The lost primary is level, since it has confirmed nothing.
        let (level, beyond) = (Lsn::new(1), Lsn::new(2));
        let lost_primary = self.lost_primary.as_deref();
        let is_lost_primary =
            |name: &str| lost_primary.is_some_and(|it| it.eq_ignore_ascii_case(name));
        // Given the lost primary's timeline, WAL on a branch that it had left is not its commits.
        let is_superseded = |log: &Log| self.timeline.is_some() && log.timeline() < own.timeline();
        let others = self.members.iter().filter(|it| !is_lost_primary(&it.name)).map(|member| {
            let place = self
                .log_of(member)
                .map(|log| if own.has_all_of(log) || is_superseded(log) { level } else { beyond });
            (member.name.as_str(), place)
        });
        let places = others.chain(lost_primary.map(|name| (name, Some(level)))).collect_vec();

        let is_leader = |name: &str| name.eq_ignore_ascii_case(&leader.name);
        choose_promotion_among(&self.policies, &places, is_leader).map(drop).map_err(|refusal| match refusal {
            PromotionRefused::Missing { policy, standbys, .. } => {
                format!("{standbys:?} gave no position, and could have satisfied {policy} alone")
            }
            PromotionRefused::Behind { standby, ahead, .. } => {
                let has_forked = self.logs().any(|(_, log)| log.timeline() < own.timeline() && !own.has_all_of(log));
                let hint = if has_forked { "; the timelines have forked, so give --timeline" } else { "" };
                format!("{standby:?} is the best that may lead, but {ahead:?} could have commits that it lacks{hint}")
            }
            other => other.to_string(),
        })
    }

    /// What the operator should know before promoting `chosen`.
    pub fn notes_on(&self, chosen: &Member) -> Vec<String> {
        let Some(own) = self.log_of(chosen) else { return Vec::new() };
        let mut notes =
            vec![format!("{:?} has every commit that could have been confirmed", chosen.name)];
        for (Member { name, .. }, _) in self.logs().filter(|(_, log)| !own.has_all_of(log)) {
            notes.push(format!(
                "warning: {name:?} has WAL that it lacks, and will have to be rewound"
            ));
        }
        for (Member { name, .. }, _) in
            self.standbys().filter(|(member, _)| self.may_follow_primary(member))
        {
            notes.push(format!(
                "warning: {name:?} is still streaming: make sure that the primary is down"
            ));
        }
        if chosen.state().is_some_and(|state| state.is_replay_held_back && state.reads_an_archive) {
            notes.push("warning: its replay is paused or delayed: clear its restore_command before promoting it, or it may follow another timeline from the archive".into());
        }
        if self.lost_primary.is_some() && self.timeline.is_none() {
            let timeline = own.timeline();
            notes.push(format!(
                "warning: without --timeline, this takes timeline {timeline} for the lost primary's"
            ));
        }
        if self.policies.iter().any(has_wildcard) {
            notes.push(
                "warning: the policy has *, so this holds only if every standby was given".into(),
            );
        }
        notes
    }

    fn standbys(&self) -> impl Iterator<Item = (&Member, &Standby)> + Clone {
        self.members.iter().filter_map(|member| match &member.answer {
            Answer::Standby(standby) => Some((member, standby)),
            _ => None,
        })
    }

    /// A standby that streams from another member confirms nothing to anybody. Either end can show
    /// that: its upstream may be spelled differently from that member's address.
    fn may_follow_primary(&self, member: &Member) -> bool {
        let Some(upstream) = member.state().and_then(|state| state.upstream.as_ref()) else {
            return false;
        };
        let name = member.name.to_ascii_lowercase();
        let mut others = self.standbys().filter(|(other, _)| other.name != member.name);
        !self.is_behind_idle_relay
            && !others.any(|(_, it)| it.address == *upstream || it.state.downstream.contains(&name))
    }

    /// `None` if it is not known, or the primary may still be adding to it.
    fn log_of<'a>(&self, member: &'a Member) -> Option<&'a Log> {
        let Answer::Standby(standby) = &member.answer else { return None };
        standby.log.as_ref().ok().filter(|_| !self.may_follow_primary(member))
    }

    fn logs(&self) -> impl Iterator<Item = (&Member, &Log)> {
        self.members.iter().filter_map(|member| Some((member, self.log_of(member)?)))
    }
}

fn has_wildcard(policy: &Policy) -> bool {
    policy.members().any(|member| member == syncrep::Member::Wildcard)
}

fn lists(policy: &Policy, name: &str) -> bool {
    has_wildcard(policy) || policy.names().any(|listed| listed.eq_ignore_ascii_case(name))
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} ", self.name)?;
        match &self.answer {
            Answer::Unreachable(why) => write!(f, "cannot be asked: {why}")?,
            Answer::Primary => write!(f, "is a primary")?,
            Answer::Standby(Standby { log, state, .. }) => {
                match log {
                    Ok(log) => write!(f, "has timeline {} up to {}", log.timeline(), log.end)?,
                    Err(why) => write!(f, "cannot yet say how much it has: {why}")?,
                }
                if let Some(upstream) = &state.upstream {
                    write!(f, ", and is streaming from {}", printable(upstream))?;
                }
            }
        }
        if self.has_recovery_target() {
            write!(f, " (it may not lead: it has a recovery target)")
        } else if self.is_barred {
            write!(f, " (it may not lead)")
        } else {
            Ok(())
        }
    }
}
