//! The status in Prometheus's text format.

use std::collections::BTreeSet;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;

use super::{ClusterStatus, Condition, NodeRole, NodeStatus};
use crate::prometheus::{Labels, RepeatedLogName, gauge, label, text_of};

impl ClusterStatus {
    /// Renders statuses in Prometheus's text format. Pass one status for each node that this process runs,
    /// and scrape every process. `docs/alerts.yml` has alerting rules.
    ///
    /// | Metric, after `syncrep_cluster_` | More labels than `log` and `node` | Value |
    /// | --- | --- | --- |
    /// | `term` | | The term that the node has promised |
    /// | `is_primary` | | 1 on the primary |
    /// | `store_reachable` | | 1 if the store answers this node |
    /// | `condition` | `condition` | 1 for the [`Condition`] that holds, and 0 for the others |
    /// | `survivable_losses` | | [How many more nodes may be lost](Self::survivable_losses) |
    /// | `fallen_back` | | 1 while a fallback is in force |
    /// | `confirmed_bytes` | | How far the log is confirmed |
    /// | `member_role` | `member`, `role` | 1 for the [`NodeRole`] that it has, and 0 for the others |
    /// | `member_lag_bytes`, `member_lag_seconds`, `member_apply_lag_bytes` | `member` | As in [`NodeStatus`], while it streams |
    ///
    /// Only the primary exports the rows below `condition`, so each appears once per cluster.
    ///
    /// # Errors
    ///
    /// If two statuses have the same cluster and node names.
    pub fn metrics(statuses: impl IntoIterator<Item = Self>) -> Result<String, RepeatedLogName> {
        let (statuses, mut seen) = (Vec::from_iter(statuses), BTreeSet::new());
        if let Some(repeated) = statuses.iter().find(|it| !seen.insert((&it.cluster, &it.node))) {
            return Err(RepeatedLogName::of(&repeated.cluster));
        }
        Ok(text_of("syncrep_cluster", Scrape(statuses)))
    }

    fn is_primary(&self) -> bool {
        self.primary() == Some(self.node())
    }
}

#[derive(Debug)]
struct Scrape(Vec<ClusterStatus>);

impl Scrape {
    fn nodes(&self) -> impl Iterator<Item = (Labels<'_>, &ClusterStatus)> {
        self.0.iter().map(|it| (vec![("log", label(&it.cluster)), ("node", label(&it.node))], it))
    }

    fn primaries(&self) -> impl Iterator<Item = (Labels<'_>, &ClusterStatus)> {
        self.nodes().filter(|(_, status)| status.is_primary())
    }

    fn members(&self) -> impl Iterator<Item = (Labels<'_>, &NodeStatus)> {
        self.primaries().flat_map(|(labels, status)| {
            let with_name = move |name| [&labels[..], &[("member", label(name))]].concat();
            status.nodes().iter().map(move |member| (with_name(member.name()), member))
        })
    }
}

impl Collector for Scrape {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        let out = &mut out;
        let about = ("term", "The term that the node has promised.");
        gauge(out, about, self.nodes(), |status| status.term().get())?;
        let about = ("is_primary", "1 on the primary.");
        gauge(out, about, self.nodes(), |status| u64::from(status.is_primary()))?;
        let about = ("store_reachable", "1 if the store of the cluster record answers.");
        gauge(out, about, self.nodes(), |status| u64::from(status.is_store_reachable()))?;
        let about = ("condition", "1 for the condition that the cluster is in.");
        let conditions = one_of(self.nodes(), "condition", Condition::ALL);
        gauge(out, about, conditions, |(status, it)| u64::from(status.condition() == it))?;

        let about = ("survivable_losses", "How many more nodes may be lost.");
        gauge(out, about, self.primaries(), ClusterStatus::survivable_losses)?;
        let about = ("fallen_back", "1 while a fallback policy is in force.");
        gauge(out, about, self.primaries(), |status| u64::from(status.has_fallen_back()))?;
        let about = ("confirmed_bytes", "How far the log is confirmed.");
        gauge(out, about, self.primaries(), |status| status.confirmed().unwrap_or_default().get())?;

        let about = ("member_role", "1 for the role that the member has.");
        let roles = one_of(self.members(), "role", NodeRole::ALL);
        gauge(out, about, roles, |(member, role)| u64::from(member.role() == role))?;
        let known = |figure: fn(&NodeStatus) -> Option<u64>| {
            self.members().filter_map(move |(labels, member)| Some((labels, figure(member)?)))
        };
        let about = ("member_lag_bytes", "The WAL that the member has not synced.");
        gauge(out, about, known(NodeStatus::lag_bytes), |bytes| bytes)?;
        let about = ("member_lag_seconds", "The age of the oldest WAL that it has not synced.");
        gauge(out, about, known(|member| member.lag_micros), |micros| micros as f64 / 1e6)?;
        let about = ("member_apply_lag_bytes", "The confirmed WAL that it has not applied.");
        gauge(out, about, known(NodeStatus::apply_lag_bytes), |bytes| bytes)
    }
}

/// Each series once for each of `values`, under one more label.
fn one_of<'a, T: Copy, V: Copy + fmt::Display>(
    series: impl Iterator<Item = (Labels<'a>, T)>,
    name: &'static str,
    values: &'static [V],
) -> impl Iterator<Item = (Labels<'a>, (T, V))> {
    series.flat_map(move |(labels, subject)| {
        values.iter().map(move |&value| {
            ([&labels[..], &[(name, value.to_string().into())]].concat(), (subject, value))
        })
    })
}
