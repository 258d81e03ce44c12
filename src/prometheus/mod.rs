//! Turns each [`Status`] into Prometheus's text format.
//!
//! ```
//! use syncrep::prometheus::Exporter;
//! use syncrep::{Lsn, SyncRep};
//!
//! let rep = SyncRep::named("orders", "ANY 1 (a, b)".parse()?, Lsn::ZERO, 4)?;
//! let mut exporter = Exporter::new();
//!
//! // For each scrape, with the same exporter:
//! let text = exporter.encode([rep.status()])?;
//! assert!(text.contains(r#"syncrep_standby_connections{log="orders",standby="a"} 0"#));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Serve the text as it is, or append it to the text of your own metrics.
//!
//! | Metric, after `syncrep_` | Labels | Value |
//! | --- | --- | --- |
//! | `quorum` | `level` | 0 while there are too few voting standbys to confirm commits, and otherwise 1 |
//! | `absent_members` | | How many of the names in the policy have no connection |
//! | `policy_empty` | | 1 if the policy requires no standby |
//! | `policy_established` | | 1 once the policy is established |
//! | `policy_version` | | The policy's version |
//! | `wal_end_bytes` | | The end of the WAL |
//! | `confirmed_bytes` | `level` | The watermark |
//! | `unconfirmed_bytes` | `level` | The WAL beyond the watermark |
//! | `commits_waiting` | `level` | The waits that have not ended |
//! | `waits_total` | `level`, `outcome` | The waits that have ended, as in [`WaitCounts`](crate::WaitCounts) |
//! | `standby_connections` | `standby` | How many connections the standby has |
//! | `standby_synchronous` | `standby` | 1 if its vote counts |
//! | `standby_since_last_reply_seconds` | `standby` | [The time since its last reply](crate::StandbyStatus::since_last_reply) |
//! | `standby_position_bytes` | `standby`, `level` | The position in its last reply |
//! | `standby_lag_seconds` | `standby`, `level` | Its [current lag](crate::StandbyStatus::current_lag) |
//!
//! Every series of a [named](crate::SyncRep::named) coordinator has a `log` label too.
//!
//! `standby` is the name in ASCII lower case, as a policy matches it. An
//! [identity](crate::Standby::identity) other than that name adds an `identity` label. A standby
//! keeps its series when it reconnects, and while it has several connections each series shows the
//! best value: the highest position, or the shortest time. While a standby is absent all its series
//! are 0, even its lag, so alert on `absent_members`.

mod series;

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::registry::Registry;

#[allow(unused_imports, reason = "they are for a feature that stands on this one")]
pub(crate) use self::series::{Labels, gauge, label};
use self::series::{Log, Scrape, StandbyKey};
use crate::coordinator::Status;
use crate::limits;
use crate::text::excerpt;

/// Remembers the standbys of earlier scrapes, so that one that has left reads as zero.
///
/// A standby that the policy names always has its series. For other standbys that have left, each
/// log keeps the series of the latest [`limits::DEPARTED_STANDBYS`]. To drop those series, make a
/// new exporter.
///
/// ```
/// # use syncrep::{Lsn, Standby, SyncRep, prometheus::Exporter};
/// let (rep, mut exporter) = (SyncRep::new("*".parse()?, Lsn::ZERO, 4)?, Exporter::new());
/// let connection = rep.register(Standby::new("a"))?;
/// assert!(exporter.encode([rep.status()])?.contains(r#"connections{standby="a"} 1"#));
/// drop(connection);
/// assert!(exporter.encode([rep.status()])?.contains(r#"connections{standby="a"} 0"#));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Exporter {
    scrapes: u64,
    /// By log, each standby and the last scrape at which it was connected.
    seen: BTreeMap<String, BTreeMap<StandbyKey, u64>>,
}

impl Exporter {
    /// The HTTP `Content-Type` of the text.
    pub const CONTENT_TYPE: &'static str = prometheus_text::CONTENT_TYPE;

    /// An exporter that has seen no standby.
    pub fn new() -> Self {
        Self::default()
    }

    /// The metrics of all the server's logs. If a log is left out, the exporter forgets its
    /// departed standbys.
    ///
    /// # Errors
    ///
    /// If two logs have the same [name](crate::SyncRep::named), or two are unnamed. Prometheus
    /// would mix their series up.
    pub fn encode(
        &mut self,
        statuses: impl IntoIterator<Item = Status>,
    ) -> Result<String, RepeatedLogName> {
        let mut by_name = BTreeMap::new();
        for status in statuses {
            if let Some(other) = by_name.insert(status.name().unwrap_or("").to_owned(), status) {
                return Err(RepeatedLogName::of(other.name().unwrap_or("")));
            }
        }
        self.scrapes += 1;
        self.seen.retain(|name, _| by_name.contains_key(name));
        let logs = by_name.into_iter().map(|(name, status)| {
            let standbys = remember(self.seen.entry(name).or_default(), &status, self.scrapes);
            Log::new(status, standbys)
        });
        Ok(text_of("syncrep", Scrape(logs.collect())))
    }
}

pub(crate) fn text_of(prefix: &str, collector: impl Collector) -> String {
    let (mut registry, mut text) = (Registry::with_prefix(prefix), String::new());
    registry.register_collector(Box::new(collector));
    prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
    text
}

/// Brings `seen` up to date, and returns every standby that is to have series.
fn remember(seen: &mut BTreeMap<StandbyKey, u64>, status: &Status, scrape: u64) -> Vec<StandbyKey> {
    seen.extend(status.standbys().iter().map(|row| (StandbyKey::of(row), scrape)));
    let mut departures: Vec<_> =
        seen.iter().filter(|&(_, &at)| at < scrape).map(|(key, &at)| (at, key.clone())).collect();
    departures.sort_unstable();
    for (_, key) in departures.iter().rev().skip(limits::DEPARTED_STANDBYS) {
        seen.remove(key);
    }

    let names: BTreeSet<_> = seen.keys().map(StandbyKey::name).collect();
    let unseen = status.absent().map(StandbyKey::named).filter(|key| !names.contains(key.name()));
    seen.keys().cloned().chain(unseen).collect()
}

/// Two statuses of one scrape have the same name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepeatedLogName(String);

impl RepeatedLogName {
    pub(crate) fn of(name: &str) -> Self {
        Self(excerpt(name))
    }
}

impl fmt::Display for RepeatedLogName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "two logs are called {:?}: give each its own name with SyncRep::named", self.0)
    }
}

impl Error for RepeatedLogName {}
