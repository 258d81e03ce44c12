//! pgbench through the relay, beside PostgreSQL's own quorum.

use anyhow::{Context, Result};
use syncrep_lab::{Lab, Signal, conninfo, free_port, output, until};

fn main() -> Result<()> {
    const SECONDS: u32 = 5;
    const POLICY: &str = "ANY 2 (a, b, c)";
    const CLIENTS: [&str; 2] = ["1", "32"];
    const ROUNDS: usize = 3;
    let lab = Lab::with_relay(env!("CARGO_BIN_EXE_syncrep-relay").into())?.private()?;
    let primary = lab.primary("primary", 16)?;
    let (source, length) = (conninfo(primary.port, "pgbench"), SECONDS.to_string());
    output(lab.program("pgbench").args(["-i", "-s", "4", &source]))?;
    let start_relay =
        || lab.relay(&conninfo(primary.port, "relay"), free_port()?, &["--policy", POLICY]);
    // Its slot keeps the WAL for everyone, whoever they follow.
    drop(start_relay()?);
    ["a", "b", "c"].iter().try_for_each(|name| lab.copy(&primary, name))?;

    let pgbench = |clients| {
        let options = ["-n", "-N", "-M", "prepared", "-c", clients, "-T", &length, &source];
        let report = output(lab.program("pgbench").args(options))?;
        let rate = report
            .split("tps = ")
            .nth(1)
            .and_then(|rest| rest.split(' ').next()?.parse::<f64>().ok());
        rate.context("pgbench gave no rate")
    };
    // By route, then by number of clients.
    let mut rates = [[const { Vec::new() }; 2], [const { Vec::new() }; 2]];
    let mut peak_kilobytes = None;
    for through_relay in [false, true].into_iter().cycle().take(2 * ROUNDS) {
        let relay = through_relay.then(start_relay).transpose()?;
        let upstream = relay.as_ref().unwrap_or(&primary).port;
        let standbys: Result<Vec<_>> =
            ["a", "b", "c"].iter().map(|name| lab.follow(name, upstream, &[])).collect();
        let mut standbys = standbys?;
        lab.set_synchronous(&primary, if through_relay { "relay" } else { POLICY })?;
        let end = lab.sql(&primary, "CHECKPOINT; SELECT pg_current_wal_flush_lsn()")?;
        for standby in &standbys {
            lab.until_true(standby, &format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"))?;
        }
        for (rates, clients) in rates[usize::from(through_relay)].iter_mut().zip(CLIENTS) {
            rates.push(pgbench(clients)?);
        }
        peak_kilobytes =
            peak_kilobytes.max(relay.as_ref().and_then(|it| it.process.peak_kilobytes()));
        standbys.iter_mut().try_for_each(|standby| standby.process.stop(Signal::INT).map(drop))?;
        drop(relay);
        until("the senders are gone", || {
            lab.sql(&primary, "TABLE pg_stat_replication").ok().filter(String::is_empty)
        })?;
    }

    println!("PostgreSQL {}", lab.sql(&primary, "SHOW server_version")?);
    println!(
        "| Clients | Its own {POLICY} | Through the relay | Ratio |\n| ---: | ---: | ---: | ---: |"
    );
    rates.iter_mut().flatten().for_each(|rates| rates.sort_by(f64::total_cmp));
    for (index, clients) in CLIENTS.iter().enumerate() {
        let [direct, relayed] = [0, 1].map(|route| rates[route][index][ROUNDS / 2]);
        println!("| {clients} | {direct:.0} tps | {relayed:.0} tps | {:.2} |", relayed / direct);
    }
    peak_kilobytes.inspect(|peak| {
        println!("The relay's peak resident memory: {:.1} MiB", *peak as f64 / 1024.0)
    });
    Ok(())
}
