//! A coordinator, and standbys that reply when they are told to.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use syncrep::{
    Explanation, Level, Lsn, Member, Method, Policy, Positions, SenderHandle, Standby, SyncRep,
    Wait, limits,
};

/// Each commit is one byte of WAL. The log starts with one, since a flush of 0 gives no vote.
const FIRST: u64 = 1;

#[derive(Debug)]
pub struct Cluster {
    rep: SyncRep,
    standbys: Vec<SenderHandle>,
    level: Level,
    /// Where the WAL ended before the commits of this turn.
    base: u64,
}

impl Cluster {
    /// Refuses a policy that its standbys could never meet.
    pub fn new(policy: &Policy, level: Level) -> Result<Self> {
        ensure!(!policy.is_empty(), "the policy is empty, so no commit would wait");
        // The standbys connect first, since each that a policy lists costs a decision.
        let (names, start) = (standby_names(policy), Lsn::new(FIRST));
        let rep = SyncRep::new(Policy::empty(), start, names.len())?;
        let connect = |name| -> Result<_> {
            let mut standby = rep.register(Standby::new(name))?;
            standby.reply(Positions::all(start))?;
            Ok(standby)
        };
        let standbys = names.into_iter().map(connect).collect::<Result<_>>();
        let cluster = Self {
            standbys: standbys.context("the policy can never be met")?,
            rep,
            level,
            base: FIRST,
        };
        cluster.rep.set_policy(policy.clone());
        match cluster.rep.explain(start, level) {
            Explanation::Met => Ok(cluster),
            why => bail!("the policy can never be met: with all its standbys connected, it {why}"),
        }
    }

    pub fn standbys(&self) -> usize {
        self.standbys.len()
    }

    /// Has the commits numbered from 0 again.
    pub fn begin_turn(&mut self) {
        self.base = self.rep.wal_end().get();
    }

    pub fn commit(&self, number: usize) -> Wait {
        let end = Lsn::new(self.base + number as u64 + 1);
        self.rep.advance_wal_end(end);
        self.rep.wait(end, self.level)
    }

    /// Has each standby in turn report that the first `commits` have reached the level. Returns the
    /// time spent in the one reply that released them.
    pub fn reply(&mut self, commits: usize) -> Duration {
        let (now, before) = (Lsn::new(self.base + commits as u64), self.rep.watermark(self.level));
        let positions = match self.level {
            Level::Write => Positions::new(now, before, before),
            Level::Flush => Positions::new(now, now, before),
            Level::Apply => Positions::all(now),
        };
        let mut releasing = None;
        for standby in &mut self.standbys {
            let start = Instant::now();
            standby.reply(positions).expect("those commits have been written");
            if releasing.is_none() && self.rep.is_confirmed(now, self.level) {
                releasing = Some(start.elapsed());
            }
        }
        releasing.expect("all the standbys together meet the policy")
    }
}

impl Drop for Cluster {
    /// Each standby that left would otherwise cost a decision over all the others.
    fn drop(&mut self) {
        self.rep.set_policy(Policy::empty());
    }
}

/// Every name in the policy. Under `*`, enough more for one standby to spare.
fn standby_names(policy: &Policy) -> Vec<String> {
    let mut names = Vec::from_iter(policy.names().map(String::from));
    if let Some(Method::Any(count) | Method::First(count)) = policy.method() {
        if policy.members().any(|member| member == Member::Wildcard) {
            let taken = BTreeSet::from_iter(names.iter().map(|name| name.to_ascii_lowercase()));
            let others = (1..).map(|n| format!("standby{n}")).filter(|name| !taken.contains(name));
            names.extend(
                others.take((count + 1).min(limits::WALSND_SLOTS).saturating_sub(taken.len())),
            );
        }
    }
    names
}
