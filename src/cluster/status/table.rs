//! The status as text.

use std::fmt;

use super::{ClusterStatus, NodeStatus};
use crate::text::{Bytes, Inert, write_table};

impl fmt::Display for ClusterStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (cluster, node) = (Inert(&self.cluster), Inert(&self.node));
        write!(f, "{cluster}, as {node} sees it in term {}: {}", self.term, self.condition())?;
        if let Some(why) = self.why_commits_wait() {
            write!(f, "\ncommits wait: {}", Inert(why))?;
        }
        if !self.is_store_reachable {
            write!(
                f,
                "\nthe store does not give the record, so this node cannot take over or fall back"
            )?;
        }
        if let Some(why) = self.why_peer_is_unreachable() {
            write!(f, "\na failover could fail, since this node cannot dial {}", Inert(why))?;
        }
        let Some(policy) = self.policy().map(ToString::to_string) else { return Ok(()) };
        let policy = Inert(if policy.is_empty() { "(empty)" } else { &policy });
        let kind = if self.has_fallen_back() { "fallback policy" } else { "policy" };
        writeln!(f, "\n{kind} {policy}; survivable losses: {}", self.survivable_losses())?;
        let header = ["name", "role", "behind", "lag", "unapplied"].map(String::from).to_vec();
        write_table(f, &Vec::from_iter([header].into_iter().chain(self.nodes().iter().map(row))))
    }
}

fn row(node: &NodeStatus) -> Vec<String> {
    let bytes = |bytes: Option<u64>| bytes.map_or(String::new(), |it| Bytes(it).to_string());
    vec![
        Inert(node.name()).to_string(),
        node.role().to_string(),
        bytes(node.lag_bytes()),
        node.lag().map_or(String::new(), |lag| format!("{lag:.1?}")),
        bytes(node.apply_lag_bytes()),
    ]
}
