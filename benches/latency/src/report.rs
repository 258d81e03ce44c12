//! The figures, as a table, as JSON and as a plot.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde_json::{Value, json};
use syncrep_latency::plot::Plot;

use crate::contenders::Turn;
use crate::options::Options;

const QUANTILES: [(&str, f64); 4] = [("p50", 0.5), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)];

/// One contender's times, in nanoseconds.
#[derive(Debug)]
pub struct Figures {
    latency: Histogram<u64>,
    releasing_call: Histogram<u64>,
}

impl Default for Figures {
    fn default() -> Self {
        let new = || Histogram::new_with_max(u64::MAX, 3).expect("three digits are allowed");
        Self { latency: new(), releasing_call: new() }
    }
}

impl Figures {
    pub fn add(&mut self, turn: Turn) {
        for (histogram, times) in
            [(&mut self.latency, turn.latencies), (&mut self.releasing_call, turn.releasing_calls)]
        {
            times.iter().for_each(|time| histogram.saturating_record(time.as_nanos() as u64));
        }
    }

    fn to_json(&self) -> Value {
        let summary = |histogram: &Histogram<u64>| {
            let quantiles = QUANTILES.map(|(name, at)| (name, histogram.value_at_quantile(at)));
            Value::from_iter(quantiles.into_iter().chain([("count", histogram.len())]))
        };
        json!({ "release_latency_ns": summary(&self.latency), "releasing_call_ns": summary(&self.releasing_call) })
    }
}

#[derive(Debug)]
pub struct Report<'a> {
    pub options: &'a Options,
    pub standbys: usize,
    pub syncrep: Figures,
    pub bare_unpark: Figures,
}

impl Report<'_> {
    pub fn to_json(&self) -> Value {
        let (options, committers) = (self.options, self.options.committers());
        json!({
            "version": 1,
            "policy": options.policy.to_string(),
            "standbys": self.standbys,
            format!("{}s", committers.kind()): committers.count(),
            "level": options.level.to_string(),
            "round_trip_ns": options.round_trip.as_nanos() as u64,
            "commits_per_second": options.rate(),
            "syncrep": self.syncrep.to_json(),
            "bare_unpark": self.bare_unpark.to_json(),
        })
    }

    pub fn to_plot(&self) -> Plot<'static> {
        let latencies =
            [("syncrep", &self.syncrep.latency), ("bare unpark", &self.bare_unpark.latency)];
        // Any further out, a percentile would rest on less than one commit.
        Plot::of_percentiles(
            "Release latency",
            self.syncrep.latency.len().ilog10().clamp(1, 5),
            latencies,
        )
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Options { policy, level, round_trip, .. } = self.options;
        let (committers, rate) = (self.options.committers(), self.options.rate());
        writeln!(f, "policy {:?}; standbys: {}", policy.to_string(), self.standbys)?;
        writeln!(f, "{committers} waiting for {level}, with a round trip of {round_trip:?}")?;
        writeln!(f, "{} commits, at {rate:.0} a second\n", self.syncrep.latency.len())?;
        write!(f, "{:28}", "")?;
        QUANTILES.iter().try_for_each(|(name, _)| write!(f, "{name:>10}"))?;
        for (title, histogram) in [
            ("release latency", &self.syncrep.latency),
            ("  of a bare unpark", &self.bare_unpark.latency),
            ("time in the releasing reply", &self.syncrep.releasing_call),
            ("  in a bare unpark", &self.bare_unpark.releasing_call),
        ] {
            write!(f, "\n{title:28}")?;
            let times =
                QUANTILES.map(|(_, at)| Duration::from_nanos(histogram.value_at_quantile(at)));
            times.iter().try_for_each(|time| write!(f, "{time:>10.1?}"))?;
        }
        Ok(())
    }
}
