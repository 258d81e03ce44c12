//! The series of one scrape.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeGaugeValue, NoLabelSet};
use prometheus_client::metrics::MetricType;

use crate::coordinator::{StandbyStatus, Status};
use crate::decide::Quorum;
use crate::level::Level;
use crate::policy::SyncState;
use crate::text::is_invisible;

const LEVELS: [(Level, &str); 3] =
    [(Level::Write, "write"), (Level::Flush, "flush"), (Level::Apply, "apply")];

/// What tells one standby's series from another's.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct StandbyKey {
    name: String,
    /// Empty if it is the default, which is the name.
    identity: String,
}

impl StandbyKey {
    pub(super) fn named(name: &str) -> Self {
        Self { name: name.to_ascii_lowercase(), identity: String::new() }
    }

    pub(super) fn of(row: &StandbyStatus) -> Self {
        let key = Self::named(row.name());
        if row.identity() == key.name {
            key
        } else {
            Self { identity: row.identity().into(), ..key }
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }
}

#[derive(Debug)]
pub(super) struct Log {
    status: Status,
    /// Each standby's connections.
    standbys: BTreeMap<StandbyKey, Vec<StandbyStatus>>,
}

impl Log {
    pub(super) fn new(status: Status, standbys: Vec<StandbyKey>) -> Self {
        let mut standbys: BTreeMap<_, _> =
            standbys.into_iter().map(|it| (it, Vec::new())).collect();
        for row in status.standbys() {
            standbys.entry(StandbyKey::of(row)).or_default().push(row.clone());
        }
        Self { status, standbys }
    }
}

#[derive(Debug)]
pub(super) struct Scrape(pub(super) Vec<Log>);

pub(crate) type Labels<'a> = Vec<(&'static str, Cow<'a, str>)>;

impl Collector for Scrape {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        self.encode_logs(&mut out)?;
        self.encode_waits(&mut out)?;
        self.encode_standbys(&mut out)
    }
}

impl Scrape {
    fn logs(&self) -> impl Iterator<Item = (Labels<'_>, &Status)> {
        self.0.iter().map(|Log { status, .. }| (labels_of(status), status))
    }

    fn standbys(&self) -> impl Iterator<Item = (Labels<'_>, &[StandbyStatus])> {
        self.0.iter().flat_map(|log| {
            log.standbys.iter().map(|(StandbyKey { name, identity }, connections)| {
                let mut labels = labels_of(&log.status);
                labels.push(("standby", label(name)));
                labels.extend((!identity.is_empty()).then(|| ("identity", label(identity))));
                (labels, connections.as_slice())
            })
        })
    }

    fn encode_logs(&self, out: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let about = ("quorum", "0 while commits wait for want of standbys.");
        gauge(out, about, by_level(self.logs()), |(status, level)| {
            u64::from(status.quorum(level) != Quorum::Unmet)
        })?;
        let about = ("absent_members", "The names in the policy that have no connection.");
        gauge(out, about, self.logs(), |status| status.absent().len() as u64)?;
        let about = ("policy_empty", "1 if the policy requires no standby.");
        gauge(out, about, self.logs(), |status| u64::from(status.policy().is_empty()))?;
        let about = ("policy_established", "1 once a failover need not know earlier policies.");
        gauge(out, about, self.logs(), |status| u64::from(status.is_established()))?;
        let about = ("policy_version", "The version of the policy in force.");
        gauge(out, about, self.logs(), |status| status.policy_version().get())?;
        let about = ("wal_end_bytes", "The end of the WAL.");
        gauge(out, about, self.logs(), |status| status.wal_end().get())?;
        let about = ("confirmed_bytes", "The position that is confirmed.");
        gauge(out, about, by_level(self.logs()), |(status, level)| {
            status.watermarks().get(level).get()
        })?;
        let about = ("unconfirmed_bytes", "The WAL beyond the confirmed position.");
        gauge(out, about, by_level(self.logs()), |(status, level)| status.unconfirmed_bytes(level))
    }

    fn encode_waits(&self, out: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let about = ("commits_waiting", "The commits that wait for standbys.");
        gauge(out, about, by_level(self.logs()), |(status, level)| status.waits(level).waiting())?;

        let help = "The waits that have ended, less those that were confirmed from the start.";
        let mut family = out.encode_descriptor("waits", help, None, MetricType::Counter)?;
        for (labels, (status, level)) in by_level(self.logs()) {
            let waits = status.waits(level);
            for (outcome, count) in [
                ("confirmed", waits.confirmed()),
                ("not_required", waits.not_required()),
                ("closed", waits.closed()),
                ("timed_out", waits.timed_out()),
                ("cancelled", waits.cancelled()),
            ] {
                let labels = (labels.as_slice(), [("outcome", outcome)]);
                family
                    .encode_family(&labels)?
                    .encode_counter::<NoLabelSet, _, u64>(&count, None)?;
            }
        }
        Ok(())
    }

    fn encode_standbys(&self, out: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let about = ("standby_connections", "The standby's connections; 0 if it is absent.");
        gauge(out, about, self.standbys(), |rows| rows.len() as u64)?;
        let about = ("standby_synchronous", "1 if the standby's vote counts.");
        gauge(out, about, self.standbys(), |rows| {
            u64::from(rows.iter().any(|row| row.sync_state() >= SyncState::Quorum))
        })?;
        let about =
            ("standby_since_last_reply_seconds", "The time since the standby last replied.");
        gauge(out, about, self.standbys(), |rows| shortest(rows, StandbyStatus::since_last_reply))?;
        let about = ("standby_position_bytes", "The position that the standby last reported.");
        gauge(out, about, by_level(self.standbys()), |(rows, level)| {
            let positions = rows.iter().map(|row| row.snapshot().positions().get(level));
            positions.max().unwrap_or_default().get()
        })?;
        let about = ("standby_lag_seconds", "The age of the oldest WAL that is unacknowledged.");
        gauge(out, about, by_level(self.standbys()), |(rows, level)| {
            shortest(rows, |row| row.current_lag(level))
        })
    }
}

fn labels_of(status: &Status) -> Labels<'_> {
    Vec::from_iter(status.name().map(|name| ("log", label(name))))
}

/// The format escapes only quotes, backslashes and newlines, so a terminal would act on any other
/// control character. Those are written as `\u{1b}`. So is the backslash of text that looks like
/// that already, or two names could get one series.
pub(crate) fn label(text: &str) -> Cow<'_, str> {
    let needs_escape =
        |(at, c): (usize, char)| (is_invisible(c) && c != '\n') || text[at..].starts_with("\\u{");
    if !text.char_indices().any(needs_escape) {
        return text.into();
    }
    let escape = |(at, c): (usize, char)| {
        if needs_escape((at, c)) { c.escape_unicode().to_string() } else { c.to_string() }
    };
    text.char_indices().map(escape).collect()
}

fn by_level<'a, T: Copy>(
    series: impl Iterator<Item = (Labels<'a>, T)>,
) -> impl Iterator<Item = (Labels<'a>, (T, Level))> {
    series.flat_map(|(labels, subject)| {
        LEVELS.map(|(level, name)| {
            ([&labels[..], &[("level", name.into())]].concat(), (subject, level))
        })
    })
}

/// In seconds, and 0 if no connection has a figure.
fn shortest(rows: &[StandbyStatus], time: impl Fn(&StandbyStatus) -> Option<Duration>) -> f64 {
    rows.iter().filter_map(time).min().unwrap_or_default().as_secs_f64()
}

pub(crate) fn gauge<'a, T, V: EncodeGaugeValue>(
    out: &mut DescriptorEncoder<'_>,
    (name, help): (&str, &str),
    mut series: impl Iterator<Item = (Labels<'a>, T)>,
    value: impl Fn(T) -> V,
) -> fmt::Result {
    let mut family = out.encode_descriptor(name, help, None, MetricType::Gauge)?;
    series.try_for_each(|(labels, it)| family.encode_family(&labels)?.encode_gauge(&value(it)))
}
