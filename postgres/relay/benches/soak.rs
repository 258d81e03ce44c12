//! The longest gap between commits while a cluster leads its ordinary life.
//!
//! ```text
//! cargo bench -p syncrep-relay --bench soak -- [SECONDS]
//! ```
//!
//! pgbench runs through a relay under `ANY 2 (a, b, c)`, with `archive_timeout=2`. Meanwhile base
//! backups, vacuums and restarts of one standby take turns, so there is always a quorum.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use syncrep_lab::{Lab, Server, Signal, conninfo, free_port, output};

const NAMES: [&str; 3] = ["a", "b", "c"];

fn main() -> Result<()> {
    let seconds = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(120);
    let lab = Lab::with_relay(env!("CARGO_BIN_EXE_syncrep-relay").into())?;
    let mut primary = lab.primary("primary", 16)?;
    primary.process.stop(Signal::INT)?;
    let archiving = ["archive_mode=on", "archive_command=/bin/true", "archive_timeout=2"];
    let primary = lab.start("primary", primary.port, &archiving)?;
    let source = conninfo(primary.port, "pgbench");
    output(lab.program("pgbench").args(["-i", "-s", "4", &source]))?;

    let options = ["--policy", "ANY 2 (a, b, c)", "--keep", "64MB"];
    let relay = lab.relay(&conninfo(primary.port, "relay"), free_port()?, &options)?;
    let follow = |name: &str| {
        lab.follow(
            name,
            relay.port,
            &[&format!("primary_slot_name={name}"), "hot_standby_feedback=on"],
        )
    };
    let mut standbys = Vec::new();
    for name in NAMES {
        output(lab.program("pg_receivewal").args([
            "-d",
            &conninfo(relay.port, name),
            "--create-slot",
            "-S",
            name,
        ]))?;
        lab.copy(&primary, name)?;
        standbys.push(follow(name)?);
    }
    lab.set_synchronous(&primary, "relay")?;
    standbys.iter().try_for_each(|standby| until_caught_up(&lab, &primary, standby))?;

    let load = ["-n", "-N", "-M", "prepared", "-c", "4", "-l", "-T", &seconds.to_string(), &source];
    let mut pgbench = lab.spawn("pgbench", lab.program("pgbench").args(load))?;
    let (end, mut rounds) = (Instant::now() + Duration::from_secs(seconds), 0);
    while Instant::now() < end {
        lab.copy(&primary, "backup")?;
        fs::remove_dir_all(lab.path("backup"))?;
        lab.sql(&primary, "VACUUM ANALYZE")?;
        let standby = &mut standbys[rounds % NAMES.len()];
        standby.process.stop(if rounds % 2 == 0 { Signal::INT } else { Signal::QUIT })?;
        *standby = follow(&standby.name)?;
        until_caught_up(&lab, &primary, standby)?;
        rounds += 1;
        std::thread::sleep(Duration::from_secs(3));
    }
    ensure!(pgbench.exit()?.success(), "pgbench failed: {}", pgbench.log());

    let commits = commit_times(&fs::read_to_string(
        lab.path(format!("pgbench_log.{}", pgbench.child.id())),
    )?)?;
    let longest =
        commits.windows(2).map(|pair| pair[1] - pair[0]).max().context("nothing committed")?;
    let log = relay.process.log();
    println!("PostgreSQL {}, {seconds} s", lab.sql(&primary, "SHOW server_version")?);
    println!("{} commits, with {rounds} each of base backups, vacuums and restarts", commits.len());
    println!("the longest gap between commits: {longest:.0?}");
    println!("streams to standbys: {}", log.matches("streaming to a standby").count());
    relay
        .process
        .peak_kilobytes()
        .inspect(|peak| println!("the relay's peak memory: {:.1} MiB", *peak as f64 / 1024.0));
    Ok(())
}

fn until_caught_up(lab: &Lab, primary: &Server, standby: &Server) -> Result<()> {
    let end = lab.sql(primary, "SELECT pg_current_wal_flush_lsn()")?;
    lab.until_true(standby, &format!("SELECT pg_last_wal_receive_lsn() >= '{end}'"))
}

/// The fifth and sixth fields of pgbench's log are the seconds and microseconds at which each
/// ended.
fn commit_times(log: &str) -> Result<Vec<Duration>> {
    let time = |line: &str| {
        let mut fields = line.split(' ').skip(4).map(str::parse::<u64>);
        Some(
            Duration::from_secs(fields.next()?.ok()?) + Duration::from_micros(fields.next()?.ok()?),
        )
    };
    let mut times = log.lines().map(time).collect::<Option<Vec<_>>>().context("bad pgbench log")?;
    times.sort_unstable();
    Ok(times)
}
