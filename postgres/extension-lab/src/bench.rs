//! `pg_syncrep` beside PostgreSQL's own `ANY 2`, with the same standbys and the same policy.

use std::fs;

use anyhow::{Context, Result};
use syncrep_lab::{Lab, Signal, conninfo, free_port, output};

const POLICY: &str = "ANY 2 (a, b, c)";
const CLIENTS: [u32; 2] = [1, 32];

/// The runs of one side at one number of clients.
#[derive(Default)]
struct Runs {
    rates: Vec<f64>,
    latency_micros: Vec<u32>,
}

pub fn run(lab: &Lab, seconds: u32, turns: u32) -> Result<()> {
    pg_syncrep_lab::initialise(lab, "primary", 16, "wal_keep_size = 1GB")?;
    let mut primary = lab.start("primary", free_port()?, &[])?;
    let source = conninfo(primary.port, "pgbench");
    output(lab.program("pgbench").args(["-i", "-s", "4", &source]))?;
    let start = |name| lab.copy(&primary, name).and_then(|()| lab.follow(name, primary.port, &[]));
    let _standbys = [start("a")?, start("b")?, start("c")?];

    // PostgreSQL's own side runs without the module loaded, so each turn restarts the primary.
    let (own_rule, policy) =
        (format!("synchronous_standby_names={POLICY}"), format!("syncrep.policy={POLICY}"));
    let sides: [&[&str]; 2] = [&[&own_rule], &["shared_preload_libraries=pg_syncrep", &policy]];
    let mut runs: [[Runs; 2]; 2] = Default::default();
    // Each side goes first as often as the other, so that a drift favours neither.
    for side in [0, 1, 1, 0].into_iter().cycle().take(2 * turns as usize) {
        primary.process.stop(Signal::INT)?;
        primary = lab.start("primary", primary.port, sides[side])?;
        let are_level = "SELECT count(*) = 3 FROM pg_stat_replication \
                         WHERE state = 'streaming' AND flush_lsn = pg_current_wal_flush_lsn()";
        lab.until_true(&primary, are_level)?;
        lab.until_true(&primary, "SELECT count(*) > 0 FROM pgbench_branches")?;
        // The first writes after a checkpoint are of whole pages.
        pgbench(lab, &source, 32, 1, &mut Runs::default())?;
        for (runs, clients) in runs[side].iter_mut().zip(CLIENTS) {
            pgbench(lab, &source, clients, seconds, runs)?;
        }
    }

    println!("PostgreSQL {}, {POLICY}", lab.sql(&primary, "SHOW server_version")?);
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

fn pgbench(lab: &Lab, source: &str, clients: u32, seconds: u32, runs: &mut Runs) -> Result<()> {
    let mut command = lab.program("pgbench");
    command.args(["-n", "-N", "-M", "prepared", "--log", "--log-prefix", "latencies"]);
    command.args(["-c", &clients.to_string(), "-T", &seconds.to_string(), source]);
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
