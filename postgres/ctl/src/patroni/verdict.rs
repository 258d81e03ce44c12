//! What the member that holds the leader key should do, given a survey. It has no I/O.
//!
//! A member that gives the key up sits out the elections for `ttl`. So it keeps the key while no other member is
//! better, and the others meanwhile stream from it.

use std::collections::BTreeSet;
use std::time::Duration;

use super::survey::Survey;
use crate::promotion::{Log, Member};

/// How long a member that can commit gets to catch up with ours, which cannot.
const CATCH_UP: Duration = Duration::from_secs(4);
/// How long a leader that has stepped down gets to come back as a standby.
const HAND_OVER: Duration = Duration::from_secs(60);

pub enum Verdict {
    Promote,
    /// The operator has named this member, though it is not proved safe.
    AcceptLoss,
    Yield {
        to: String,
        why: String,
    },
    /// This member is safe, and a better outcome may be near.
    Pause(String),
    /// Nobody is proved safe yet.
    Unproved(String),
}

impl Survey {
    pub fn verdict(&self, stepped_down: &BTreeSet<String>, waited: Duration) -> Verdict {
        let cluster = &self.cluster;
        let Some(own) = self.own() else {
            return Verdict::Unproved(format!("Patroni does not list {:?}", self.own_name));
        };
        match self.note.accept_loss.as_deref().and_then(|name| cluster.member(name)) {
            Some(named) if named.name == own.name => return Verdict::AcceptLoss,
            Some(named) if named.standby().is_some() => {
                return Verdict::Yield {
                    to: named.name.clone(),
                    why: "accept_loss names it".into(),
                };
            }
            _ => {}
        }
        // These may pass too. For one, Patroni takes a moment to demote a primary that has lost the key.
        if let Some(why) = self.misconfiguration.clone().or(cluster.check_answers().err()) {
            return Verdict::Unproved(why);
        }
        let Err(why) = self.prove(own) else { return self.among_safe(own, stepped_down, waited) };
        // Patroni would elect no other while ours is ahead of it, and is only replaying.
        match cluster.best_first().find(|it| self.prove(it).is_ok()).filter(|_| !own.is_replaying())
        {
            Some(safe) => Verdict::Yield { to: safe.name.clone(), why },
            None => Verdict::Unproved(why),
        }
    }

    /// A policy can be relaxed and restored while a member is away, and leave no trace but in the WAL.
    fn prove(&self, member: &Member) -> Result<(), String> {
        if member.standby().is_some() && !member.may_lead() {
            return Err(member.to_string());
        }
        self.cluster.prove(member)?;
        let wal_end = self.note.wal_end.ok_or(
            "Patroni has not shown how far the lost primary got: that takes a second member, or no noloadbalance on this one",
        )?;
        match self.cluster.log_of(member) {
            Some(Log { end, .. }) if *end < wal_end => Err(format!(
                "the lost primary wrote WAL up to {wal_end}, and {:?} has it only up to {end}: the policy may have been relaxed in between",
                member.name
            )),
            _ => Ok(()),
        }
    }

    fn among_safe(
        &self,
        own: &Member,
        stepped_down: &BTreeSet<String>,
        waited: Duration,
    ) -> Verdict {
        let cluster = &self.cluster;
        if cluster.can_commit(own) || self.note.yielded.contains(&own.name) {
            return Verdict::Promote;
        }
        // A switchover goes to the member that the operator chose. A leader that stepped down because its server
        // is broken does not come back.
        for former in self.listing.members.iter().filter(|it| stepped_down.contains(&it.name)) {
            if cluster.member(&former.name).is_some_and(|it| it.standby().is_some()) {
                return Verdict::Promote;
            } else if waited < HAND_OVER
                && !former.state.contains("failed")
                && former.state != "crashed"
            {
                return Verdict::Pause(format!(
                    "{:?} has stepped down, and is restarting",
                    former.name
                ));
            }
        }

        // Among members with the same WAL, Patroni elects one of the highest priority.
        let is_better = |it: &&Member| {
            cluster.can_commit(it) && self.priority(&it.name) >= self.priority(&own.name)
        };
        let has_caught_up = |it: &&Member| {
            cluster
                .log_of(it)
                .zip(cluster.log_of(own))
                .is_some_and(|(its, own)| its.has_all_of(own))
        };
        let mut better =
            cluster.members.iter().filter(|it| it.may_lead()).filter(is_better).peekable();
        let first = better.peek().map(|it| it.name.clone());
        match (better.filter(has_caught_up).find(|it| self.prove(it).is_ok()), first) {
            (Some(it), _) => Verdict::Yield {
                to: it.name.clone(),
                why: format!("{:?} is safe, but would have no quorum", own.name),
            },
            (None, Some(name)) if waited < CATCH_UP => {
                Verdict::Pause(format!("{name:?} could commit, and is catching up"))
            }
            _ => Verdict::Promote,
        }
    }

    fn priority(&self, name: &str) -> i64 {
        self.listing.members.iter().find(|it| it.name == name).map_or(0, |it| it.priority())
    }

    /// Whether an ordinary election would pass `name` over. Patroni compares positions as numbers, whatever their
    /// timelines.
    pub fn would_lose_election(&self, name: &str) -> bool {
        let end = |member: &Member| member.standby()?.log.as_ref().ok().map(|log| log.end);
        let its_end = self.cluster.member(name).and_then(end);
        self.cluster.members.iter().any(|it| it.may_lead() && end(it) > its_end)
    }
}
