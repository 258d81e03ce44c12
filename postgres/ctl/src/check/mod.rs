//! `syncrepctl check`.

mod failures;

use std::path::PathBuf;

use anyhow::Result;
use syncrep::{Explanation, Level, Policy};
use syncrep_postgres::report::Warnings;

use self::failures::Failures;
use crate::arguments::{self, is_conninfo};
use crate::primary::{DecidedBy, Primary};
use crate::{GOOD, Outcome, UNSAFE, printable, session};

#[derive(clap::Args)]
pub struct Options {
    /// A policy, as in 'ANY 2 (a, b, c)'; or a primary, to check its own.
    #[arg(value_name = "POLICY|CONNINFO", required_unless_present = "policy_file")]
    subject: Option<String>,
    /// A primary, to see whether its standbys would meet that policy right now.
    #[arg(value_name = "CONNINFO", conflicts_with = "policy_file")]
    primary: Option<String>,
    /// A file with the policy.
    #[arg(long, value_name = "FILE")]
    policy_file: Option<PathBuf>,
}

pub async fn run(Options { subject, primary, policy_file }: Options) -> Result<Outcome> {
    let (proposed, conninfo) = match (policy_file, subject) {
        (Some(path), conninfo) => (Some(arguments::policy_file(&path)?), conninfo),
        (None, Some(policy)) if primary.is_some() || !is_conninfo(&policy) => {
            (Some(arguments::policy(&policy)?), primary)
        }
        (None, conninfo) => (None, conninfo),
    };
    let Some(conninfo) = conninfo else { return Ok(by_itself(&proposed.unwrap_or_default())) };
    let mut connection = session::connect(&arguments::conninfo(&conninfo)?).await?;
    Ok(against(&Primary::ask(&mut connection).await?, proposed))
}

fn by_itself(policy: &Policy) -> Outcome {
    let (failures, warnings) = (Failures::of(policy, None), Warnings::from_iter(policy.lint()));
    let text = format!("{}\n{failures}{}{warnings}", printable(policy), portability(policy));
    Outcome::report(text, if failures.can_be_met { GOOD } else { UNSAFE })
}

fn against(primary: &Primary, proposed: Option<Policy>) -> Outcome {
    let policy = proposed.as_ref().unwrap_or(&primary.policy);
    let warnings = primary.warnings(policy);
    if policy.is_empty() {
        return Outcome::report(format!("the primary's policy is empty{warnings}"), UNSAFE);
    }
    let failures = Failures::of(policy, Some(&primary.voting_names()));
    let mut text = format!("{}\n{failures}", printable(policy));
    if primary.decided_by == DecidedBy::Postgres {
        text += portability(policy);
    }
    // It is met if enough standbys are voting, however far behind they are.
    let level = primary.level().unwrap_or(Level::Flush);
    let now = policy.explain_quorum(&primary.copies(), level);
    text += &match (&now, proposed.is_some()) {
        (Explanation::Met, true) => "\nit would be met right now".into(),
        (Explanation::Met, false) => "\nit is met right now".into(),
        (why, true) => format!("\nit would not be met right now: {why}"),
        (why, false) => format!("\nit is not met right now: {why}"),
    };
    let is_bypassed = proposed.is_none() && primary.is_bypassed();
    let code = if now == Explanation::Met && !is_bypassed { GOOD } else { UNSAFE };
    Outcome::report(format!("{text}{warnings}"), code)
}

fn portability(policy: &Policy) -> &'static str {
    if policy.is_postgres_compatible() {
        ""
    } else {
        "\nsynchronous_standby_names cannot express it: use pg_syncrep or syncrep-relay"
    }
}
