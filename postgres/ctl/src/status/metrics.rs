//! The status in Prometheus's text format. A metric that the library also exports has its name.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::registry::Registry;
use syncrep::{Level, SyncState};
use syncrep_postgres::report::{Labels, gauge};

use super::Report;
use crate::primary::Sender;

pub(super) fn render(report: Report) -> Result<String> {
    let (mut registry, mut text) = (Registry::with_prefix("syncrep"), String::new());
    registry.register_collector(Box::new(report));
    prometheus_text::encode(&mut text, &registry)?;
    Ok(text)
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Report").finish_non_exhaustive()
    }
}

impl Collector for Report {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        let (primary, audit, out) = (&self.primary, self.audit.as_ref(), &mut out);
        for (name, help, value) in [
            (
                "absent_members",
                "The names in the policy that have no connection.",
                Some(self.absent.len() as u64),
            ),
            (
                "policy_empty",
                "1 if the policy requires no standby.",
                Some(primary.waits_for_nobody().into()),
            ),
            (
                "policy_bypassed",
                "1 if the server acknowledges commits without waiting for a policy.",
                Some(primary.is_bypassed().into()),
            ),
            (
                "standbys_without_spare",
                "The standbys that commits depend on, because others are away.",
                Some(self.without_spare.len() as u64),
            ),
            (
                "policy_established",
                "1 once a failover need not know earlier policies.",
                primary.established.map(u64::from),
            ),
            ("wal_end_bytes", "The end of the WAL.", Some(primary.wal_end.get())),
            ("commits_waiting", "The commits that wait for standbys.", Some(primary.waiting)),
            ("warnings", "The warnings that the status has.", Some(self.warnings.0.len() as u64)),
            (
                "audit_holds",
                "1 if the audited policy's standbys have every commit.",
                audit.map(|it| it.holds.into()),
            ),
            (
                "audit_uncovered_bytes",
                "The WAL that they lack.",
                audit.and_then(|it| it.uncovered_bytes),
            ),
        ] {
            value.map_or(Ok(()), |value| gauge(out, name, help, [(Labels::new(), value)]))?;
        }

        let at_level = |level: Level| vec![("level", level.to_string())];
        let quorum = Level::ALL.map(|level| (at_level(level), u64::from(self.has_quorum(level))));
        gauge(out, "quorum", "0 while commits wait for want of standbys.", quorum)?;
        // PostgreSQL does not show what it has confirmed, but only what its standbys would confirm now.
        if let Some(confirmed) =
            primary.confirmed.or_else(|| primary.policy.decide(&primary.voters()))
        {
            let series = Level::ALL.map(|level| (at_level(level), confirmed.get(level).get()));
            gauge(out, "confirmed_bytes", "The position that is confirmed.", series)?;
        }

        // One set of series for each name, which shows the best of its connections.
        let mut by_name: BTreeMap<String, Vec<&Sender>> =
            self.absent.iter().map(|name| (name.to_ascii_lowercase(), Vec::new())).collect();
        for sender in &primary.standbys {
            by_name.entry(sender.name.to_ascii_lowercase()).or_default().push(sender);
        }
        let standbys =
            || by_name.iter().map(|(name, senders)| (vec![("standby", name.clone())], senders));
        let connections = standbys().map(|(labels, senders)| (labels, senders.len() as u64));
        gauge(
            out,
            "standby_connections",
            "The standby's connections; 0 if it is absent.",
            connections,
        )?;
        let votes =
            |senders: &[&Sender]| senders.iter().any(|it| it.sync_state >= SyncState::Quorum);
        let synchronous = standbys().map(|(labels, senders)| (labels, u64::from(votes(senders))));
        gauge(out, "standby_synchronous", "1 if the standby's vote counts.", synchronous)?;
        let positions = standbys().flat_map(|(labels, senders)| {
            Level::ALL.map(|level| {
                let best = senders.iter().map(|it| it.positions.get(level).get()).max();
                ([labels.clone(), at_level(level)].concat(), best.unwrap_or(0))
            })
        });
        gauge(
            out,
            "standby_position_bytes",
            "The position that the standby last reported.",
            positions,
        )
    }
}
