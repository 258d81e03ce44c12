//! What `syncrep-relay status` prints.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use syncrep::replslot::SlotInfo;
use syncrep::{Explanation, Level, Lsn, Status};

use crate::relay::Relay;

/// The report is fetched with `SHOW`, so it has the same password and TLS as the WAL.
pub const TEXT_SETTING: &str = "syncrep.status";
pub const JSON_SETTING: &str = "syncrep.status_json";

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub status: Status,
    pub oldest_wal: Lsn,
    pub upstream_problem: Option<String>,
    /// By level, why the end of the WAL is not confirmed.
    why_waiting: BTreeMap<String, String>,
    no_vote: Vec<NoVote>,
    pub slots: Vec<SlotInfo>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct NoVote {
    name: String,
    connection: u64,
    why: String,
}

impl Report {
    pub fn of(relay: &Relay) -> Self {
        let status = relay.rep.status();
        let why_waiting = Level::ALL.into_iter().filter_map(|level| {
            let why = relay.rep.explain(status.wal_end(), level);
            (why != Explanation::Met).then(|| (level.to_string(), why.to_string()))
        });
        let no_vote = status.standbys().iter().filter_map(|row| {
            let connection = row.snapshot().connection();
            let why = relay.voteless.lock().get(&connection)?.clone();
            Some(NoVote { name: row.name().into(), connection: connection.get(), why })
        });
        let lints = status.policy().lint_against(&relay.rep.snapshots());
        Self {
            oldest_wal: relay.wal.oldest(),
            upstream_problem: relay.upstream.lock().wal_end.clone().err(),
            why_waiting: why_waiting.collect(),
            no_vote: no_vote.collect(),
            slots: relay.slots.list(),
            warnings: lints.iter().map(ToString::to_string).collect(),
            status,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.status)?;
        if let Some(problem) = &self.upstream_problem {
            write!(f, "\nnot streaming from the upstream: {problem}")?;
        }
        // The levels usually wait for the same reason.
        let mut levels = BTreeMap::<_, Vec<_>>::new();
        self.why_waiting
            .iter()
            .for_each(|(level, why)| levels.entry(why).or_default().push(&**level));
        for (why, levels) in levels {
            write!(f, "\nwaiting for {}: {why}", levels.join(", "))?;
        }
        for NoVote { name, why, .. } in &self.no_vote {
            write!(f, "\n{name:?} has no vote: {why}")?;
        }
        for slot in &self.slots {
            let state = if slot.is_lost() { "is lost, and needed" } else { "keeps" };
            write!(f, "\nslot {} {state} WAL from {}", slot.name(), slot.restart())?;
        }
        self.warnings.iter().try_for_each(|warning| write!(f, "\nwarning: {warning}"))
    }
}
