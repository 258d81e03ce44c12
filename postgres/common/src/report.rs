//! The parts of a status that read the same from every program.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::encoding::{DescriptorEncoder, EncodeGaugeValue};
use prometheus_client::metrics::MetricType;
use serde::Serialize;
use syncrep::{Explanation, Level};

/// For each level that has not confirmed all the WAL, why not.
#[derive(Debug, Serialize)]
#[serde(transparent)]
pub struct WhyWaiting(BTreeMap<String, String>);

impl WhyWaiting {
    /// `explain` is asked about the end of the WAL, at each level.
    pub fn new(explain: impl Fn(Level) -> Explanation) -> Self {
        let unmet = Level::ALL.into_iter().filter_map(|level| {
            let why = explain(level);
            (why != Explanation::Met).then(|| (level.to_string(), why.to_string()))
        });
        Self(unmet.collect())
    }
}

/// Each reason starts a new line.
impl fmt::Display for WhyWaiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The levels usually wait for the same reason.
        let mut levels = BTreeMap::<_, Vec<_>>::new();
        self.0.iter().for_each(|(level, why)| levels.entry(why).or_default().push(&**level));
        levels
            .iter()
            .try_for_each(|(why, levels)| write!(f, "\nwaiting for {}: {why}", levels.join(", ")))
    }
}

/// Things that work, but are probably not what was meant.
#[derive(Debug, Default, Serialize)]
#[serde(transparent)]
pub struct Warnings(pub Vec<String>);

impl<T: ToString> FromIterator<T> for Warnings {
    fn from_iter<I: IntoIterator<Item = T>>(warnings: I) -> Self {
        Self(warnings.into_iter().map(|warning| warning.to_string()).collect())
    }
}

/// Each starts a new line.
impl fmt::Display for Warnings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|warning| write!(f, "\nwarning: {warning}"))
    }
}

/// The names and values that tell one series of a metric from another.
pub type Labels = Vec<(&'static str, String)>;

/// Writes one metric, with all its series. The format escapes newlines in the labels, and this the
/// other control characters.
pub fn gauge(
    out: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = (Labels, impl EncodeGaugeValue)>,
) -> fmt::Result {
    let mut family = out.encode_descriptor(name, help, None, MetricType::Gauge)?;
    series.into_iter().try_for_each(|(mut labels, value)| {
        let escape = |c: char| {
            if c.is_control() && c != '\n' { c.escape_unicode().to_string() } else { c.into() }
        };
        labels.iter_mut().for_each(|(_, text)| *text = text.chars().map(escape).collect());
        family.encode_family(&labels)?.encode_gauge(&value)
    })
}
