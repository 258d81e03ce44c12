//! Asks the primary what a stream does not tell: where its WAL ends right now, and whether its
//! commits wait for the relay at all. Each question takes a short connection of its own.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use syncrep::{Lsn, Policy, SynchronousCommit};
use syncrep_postgres::Connection;
use syncrep_votes::{has_wildcard, lists};
use tracing::{info, warn};

use crate::relay::{Commits, Link, Relay};

/// What such connections are called, so that none is taken for the synchronous standby.
pub const PROBE_NAME: &str = "syncrep_relay_probe";

const WATCH_INTERVAL: Duration = Duration::from_secs(30);

/// Brings the relay's [`Link`] up to date.
pub async fn ask(relay: &Relay) -> Result<()> {
    let timeline = relay.timeline().await.context("there is no WAL yet")?;
    let link = relay.upstream.lock().link.clone().map_err(anyhow::Error::msg)?;

    let conninfo = link.conninfo.with("application_name", PROBE_NAME);
    let mut primary = Connection::connect(&conninfo).await?;
    let row = primary.query("IDENTIFY_SYSTEM").await?;
    let origin = &timeline.wal.origin;
    let identity = (row.parse(0, "system identifier")?, row.parse(1, "timeline")?);
    ensure!(identity == (origin.system.clone(), origin.timeline), "the upstream has changed");
    let wal_end: Lsn = row.parse(2, "position")?;
    let commits = commits(&mut primary, &link.application_name).await?;

    if let (Ok(link), false) = (&mut relay.upstream.lock().link, timeline.rep.is_closed()) {
        announce(&link.commits.why_unprotected, &commits.why_unprotected);
        (link.wal_end, link.commits) = (link.wal_end.max(wal_end), commits);
    }
    Ok(())
}

fn announce(before: &Option<String>, why_unprotected: &Option<String>) {
    match why_unprotected {
        why if why == before => {}
        Some(why) => warn!("{why}"),
        None => info!("the primary now waits for the relay"),
    }
}

/// Asks again if the last answer is older than `age`, but holds its caller up for a second at most. A slower
/// answer is there for the next caller.
pub async fn refresh(relay: &Relay, age: Duration) {
    let is_old = |link: &Link| link.is_primary && link.asked_at.elapsed() >= age;
    if relay.upstream.lock().link.as_ref().is_ok_and(is_old) {
        let answered = relay.settings_read.notified();
        relay.settings_wanted.notify_one();
        let _ = tokio::time::timeout(Duration::from_secs(1), answered).await;
    }
}

/// Asks when that is wanted, and regularly too, so that a change is logged even if nobody reads the status.
pub async fn watch(relay: &Relay) -> Infallible {
    loop {
        let _ = tokio::time::timeout(WATCH_INTERVAL, relay.settings_wanted.notified()).await;
        match &mut relay.upstream.lock().link {
            Ok(link) if link.is_primary => link.asked_at = Instant::now(),
            _ => continue,
        }
        let asked =
            tokio::time::timeout(WATCH_INTERVAL, ask(relay)).await.context("it does not answer");
        if let (Err(error), Ok(link)) = (asked.flatten(), &mut relay.upstream.lock().link) {
            let why = Some(format!(
                "the relay does not know whether the primary waits for it: {error:#}"
            ));
            announce(&link.commits.why_unprotected, &why);
            link.commits.why_unprotected = why;
        }
        relay.settings_read.notify_waiters();
    }
}

/// Reads how the primary's commits wait. `name` is what the primary calls us.
pub async fn commits(primary: &mut Connection, name: &str) -> Result<Commits> {
    let names = primary.show("synchronous_standby_names").await?;
    let level = primary.show("synchronous_commit").await?;
    Ok(Commits {
        why_unprotected: judge(&names, &level, name),
        level: level.parse().ok().and_then(SynchronousCommit::level),
    })
}

/// Why the primary could acknowledge a commit without the standby called `name`, if it could.
fn judge(names: &str, level: &str, name: &str) -> Option<String> {
    let policy: Policy = names.parse().unwrap_or_default();
    let others = policy.names().filter(|other| !other.eq_ignore_ascii_case(name));
    let setting = format!("synchronous_standby_names is {names:?}");

    if !lists(&policy, name) {
        Some(format!(
            "the primary does not wait for the relay: its {setting}, which lacks {name:?}"
        ))
    } else if has_wildcard(&policy) || policy.could_be_satisfied_by(&Vec::from_iter(others)) {
        Some(format!("the primary may commit on another standby's word alone: its {setting}"))
    } else if matches!(level, "off" | "local") {
        Some(format!("the primary does not wait for the relay: its synchronous_commit is {level}"))
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_primary_that_cannot_commit_without_the_relay_is_protected() {
        for (names, level, complaint) in [
            ("Relay", "on", ""),
            ("ANY 2 (relay, x)", "remote_write", ""),
            ("", "on", "which lacks"),
            ("other", "on", "which lacks"),
            ("relay, x", "on", "another standby"),
            ("*", "on", "another standby"),
            ("relay", "local", "synchronous_commit is local"),
        ] {
            let why = super::judge(names, level, "relay").unwrap_or_default();
            assert!(
                why.contains(complaint) && why.is_empty() == complaint.is_empty(),
                "{names}: {why}"
            );
        }
    }
}
