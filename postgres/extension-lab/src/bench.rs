//! `pg_syncrep` beside PostgreSQL's own `ANY 2`, with the same standbys and the same policy.

use std::fs;

use anyhow::{Context, Result};
use syncrep_lab::{Lab, Server, Signal, conninfo, free_port, output};

const POLICY: &str = "ANY 2 (a, b, c)";
const CLIENTS: [u32; 2] = [1, 32];

/// The runs of one side at one number of clients.
#[derive(Default)]
struct Runs {
    rates: Vec<f64>,
    latency_micros: Vec<u32>,
}

struct Cluster {
    primary: Server,
    _standbys: Vec<Server>,
}

impl Cluster {
    fn new(lab: &Lab, name: &str) -> Result<Self> {
        pg_syncrep_lab::initialise(lab, name, 16, "wal_keep_size = 1GB")?;
        let primary = lab.start(name, free_port()?, &[])?;
        output(lab.program("pgbench").args(["-i", "-s", "4", &conninfo(primary.port, "pgbench")]))?;
        let start = |standby| {
            let (directory, upstream) =
                (format!("{name}_{standby}"), conninfo(primary.port, standby));
            lab.copy(&primary, &directory)?;
            lab.follow(&directory, primary.port, &[&format!("primary_conninfo={upstream}")])
        };
        Ok(Self {
            _standbys: ["a", "b", "c"].into_iter().map(start).collect::<Result<_>>()?,
            primary,
        })
    }

    fn restart(&mut self, lab: &Lab, settings: &[&str]) -> Result<()> {
        self.primary.process.stop(Signal::INT)?;
        self.primary = lab.start(&self.primary.name, self.primary.port, settings)?;
        let are_level = "SELECT count(*) = 3 FROM pg_stat_replication \
                         WHERE state = 'streaming' AND flush_lsn = pg_current_wal_flush_lsn()";
        lab.until_true(&self.primary, are_level)?;
        lab.until_true(&self.primary, "SELECT count(*) > 0 FROM pgbench_branches")?;
        // The first writes after a checkpoint are of whole pages.
        pgbench(lab, &self.primary, 32, 5, &mut Runs::default())
    }
}

/// A disk's speed drifts from second to second, so each side has a cluster of its own, and their short turns follow
/// each other at once. They swap clusters half-way, in case one has the better files.
pub fn run(lab: &Lab, seconds: u32, turns: u32) -> Result<()> {
    let mut clusters = [Cluster::new(lab, "first")?, Cluster::new(lab, "second")?];
    let (own_rule, policy) =
        (format!("synchronous_standby_names={POLICY}"), format!("syncrep.policy={POLICY}"));
    let sides: [&[&str]; 2] = [&[&own_rule], &["shared_preload_libraries=pg_syncrep", &policy]];
    let mut runs: [[Runs; 2]; 2] = Default::default();
    for half in [0..turns / 2, turns / 2..turns] {
        clusters.reverse();
        clusters.iter_mut().zip(sides).try_for_each(|(it, settings)| it.restart(lab, settings))?;
        for (load, clients) in CLIENTS.into_iter().enumerate() {
            // Each side goes first as often as the other.
            for side in half.clone().flat_map(|turn| if turn % 2 == 0 { [0, 1] } else { [1, 0] }) {
                pgbench(lab, &clusters[side].primary, clients, seconds, &mut runs[side][load])?;
            }
        }
    }

    println!("PostgreSQL {}, {POLICY}", lab.sql(&clusters[0].primary, "SHOW server_version")?);
    println!("| Clients | Decided by | Commits a second | Median | p99 | Ratio (quartiles) |");
    println!("| ---: | --- | ---: | ---: | ---: | ---: |");
    let [own, ours] = runs;
    for ((clients, own), ours) in CLIENTS.into_iter().zip(own).zip(ours) {
        let ratios = ours.rates.iter().zip(&own.rates).map(|(ours, own)| ours / own);
        let [low, middle, high] = quantiles(ratios, [0.25, 0.5, 0.75]);
        let ratio = format!("{middle:.3} ({low:.2} to {high:.2})");
        for (name, runs, ratio) in [("PostgreSQL", own, ""), ("pg_syncrep", ours, &ratio)] {
            let [rate] = quantiles(runs.rates, [0.5]);
            let millis = runs.latency_micros.into_iter().map(|micros| f64::from(micros) / 1000.0);
            let [median, p99] = quantiles(millis, [0.5, 0.99]);
            println!("| {clients} | {name} | {rate:.0} | {median:.2} ms | {p99:.2} ms | {ratio} |");
        }
    }
    Ok(())
}

fn pgbench(lab: &Lab, primary: &Server, clients: u32, seconds: u32, runs: &mut Runs) -> Result<()> {
    let mut command = lab.program("pgbench");
    command.args(["-n", "-N", "-M", "prepared", "--log", "--log-prefix", "latencies"]);
    command.args([
        "-c",
        &clients.to_string(),
        "-T",
        &seconds.to_string(),
        &conninfo(primary.port, "pgbench"),
    ]);
    let mut process = lab.spawn("pgbench", &mut command)?;
    process.child.wait()?;
    let report = process.log();
    let rate = report.split("tps = ").nth(1).and_then(|rest| rest.split(' ').next()?.parse().ok());
    runs.rates.push(rate.with_context(|| format!("pgbench gave no rate: {report}"))?);

    let log = lab.path(format!("latencies.{}", process.child.id()));
    for line in fs::read_to_string(&log)?.lines() {
        let latency = line.split(' ').nth(2).and_then(|micros| micros.parse().ok());
        runs.latency_micros.push(latency.with_context(|| format!("pgbench logged {line:?}"))?);
    }
    Ok(fs::remove_file(log)?)
}

fn quantiles<const N: usize>(values: impl IntoIterator<Item = f64>, at: [f64; N]) -> [f64; N] {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    at.map(|quantile| {
        let place = quantile * (values.len() - 1) as f64;
        f64::midpoint(values[place.floor() as usize], values[place.ceil() as usize])
    })
}
