//! Whether the commits that a primary has acknowledged are where a stricter policy would have them.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use syncrep::{Explanation, Level, Lsn, Member, Method, Policy};
use syncrep_postgres::Connection;
use tokio::time::Instant;

use crate::primary::Primary;
use crate::printable;
use crate::votes::{listed, loophole};

/// Under load some WAL is always on its way, so the standbys get this long to flush what there was.
const GRACE: Duration = Duration::from_secs(1);
const LOOK_AGAIN: Duration = Duration::from_millis(20);

#[derive(Serialize)]
pub struct Audit {
    policy: Policy,
    pub holds: bool,
    /// No commit beyond this had been acknowledged when the audit began.
    acknowledged: Lsn,
    /// How much of that WAL the policy's standbys lack, or `None` if too few are connected to tell.
    pub uncovered_bytes: Option<u64>,
    why_not: Option<String>,
}

impl Audit {
    /// Also returns the primary as it was last seen.
    pub async fn run(
        connection: &mut Connection,
        mut primary: Primary,
        policy: Policy,
        deadline: Instant,
    ) -> Result<(Primary, Self)> {
        // What PostgreSQL has acknowledged is not shown anywhere. It may be beyond what its
        // standbys have now, if one of them has left, and sessions can choose not to wait at all.
        let acknowledged = primary.wal_end;
        let any_copy = without_priorities(&policy);
        let deadline = Instant::now() + GRACE.min((deadline - Instant::now()) / 2);
        loop {
            let copies = primary.copies();
            let why = any_copy.explain(&copies, acknowledged, Level::Flush);
            if why == Explanation::Met || Instant::now() >= deadline {
                let covered = any_copy.decide(&copies).map(|it| it.get(Level::Flush));
                let audit = Self {
                    holds: why == Explanation::Met,
                    acknowledged,
                    uncovered_bytes: covered.map(|it| acknowledged.bytes_since(it).unwrap_or(0)),
                    why_not: (why != Explanation::Met).then(|| why.to_string()),
                    policy,
                };
                return Ok((primary, audit));
            }
            tokio::time::sleep(LOOK_AGAIN).await;
            primary = Primary::ask(connection).await?;
        }
    }

    /// An audit can hold by luck, only because the standbys are keeping up.
    pub fn warnings(&self, primary: &Primary) -> Vec<String> {
        let connected = primary.voting_names();
        let loophole = loophole(&primary.policy, &self.policy, &connected)
            .filter(|names| !names.is_empty())
            .map(|names| {
                format!(
                    "the server does not enforce the audited policy: {} can confirm a commit alone",
                    listed(&names)
                )
            });
        let lints =
            self.policy.lint().into_iter().map(|lint| format!("in the audited policy, {lint}"));
        lints.chain(loophole).collect()
    }
}

/// The same with `ANY` for `FIRST`. An outranked standby's copy of a commit is as good as any.
fn without_priorities(policy: &Policy) -> Policy {
    let members = policy.members().map(|member| match member {
        Member::Group(inner) => Member::Group(without_priorities(&inner)),
        other => other,
    });
    let method = match policy.method() {
        Some(Method::First(count) | Method::Any(count)) => Method::Any(count),
        _ => Method::All,
    };
    // This refuses only what the lint warns of, such as a name that is listed twice.
    Policy::new(method, members).unwrap_or_else(|_| policy.clone())
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "audit of {}: ", printable(&self.policy))?;
        match &self.why_not {
            None => write!(f, "it holds for every commit up to {}", self.acknowledged),
            Some(why) => {
                write!(f, "it may not hold for commits up to {}: {why}", self.acknowledged)
            }
        }
    }
}
