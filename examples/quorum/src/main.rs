//! The server of `wal_server.rs` loses its standbys one by one, and gets one back.
//!
//! ```text
//! cargo run -p quorum
//! cargo run -p quorum -- --policy 'FIRST 2 (a, b, c)'
//! ```

#[allow(dead_code)]
#[path = "../../wal_server.rs"]
mod wal_server;

use std::fs;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Mutex;
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use syncrep::blocking::{Config, WalReceiver, WalServer};
use syncrep::{Level, Lsn, Policy, Positions, Standby};
use wal_server::{FileWal, Result};

const STANDBYS: [&str; 3] = ["a", "b", "c"];
const RECORD_BYTES: usize = 64;

struct Demo<'a> {
    server: WalServer<FileWal>,
    address: SocketAddr,
    dir: &'a Path,
    /// The end of each acknowledged commit, and how long it took.
    acknowledged: Mutex<Vec<(Lsn, Duration)>>,
}

impl Demo<'_> {
    /// Commits until the server is shut down.
    fn commit_loop(&self, client: usize) {
        for number in 0.. {
            let record = format!("{:RECORD_BYTES$}", format!("client {client}, commit {number}"));
            let start = Instant::now();
            let Ok(lsn) = wal_server::commit(&self.server, record.as_bytes()) else { return };
            self.acknowledged.lock().unwrap().push((lsn, start.elapsed()));
        }
    }

    /// Starts a standby. Shutting the returned socket down stops it.
    fn connect<'s>(&self, scope: &'s Scope<'s, '_>, name: &str) -> Result<TcpStream> {
        let mut standby = WalReceiver::new(name, FileWal::open(self.dir, name)?, Config::default());
        let socket = TcpStream::connect(self.address)?;
        let plug = socket.try_clone()?;
        scope.spawn(move || standby.follow(socket));
        Ok(plug)
    }

    fn stage(&self, title: &str) {
        println!("== {title}");
        let count = || self.acknowledged.lock().unwrap().len();
        thread::sleep(Duration::from_millis(200));
        let before = count();
        thread::sleep(Duration::from_secs(1));
        println!("{} commits in a second", count() - before);
        let status = self.server.rep().status();
        println!("{status}");
        let is_stalled = count() == before;
        if let Some(oldest) = status.waits(Level::Flush).oldest().filter(|_| is_stalled) {
            let why = self.server.rep().explain(oldest, Level::Flush);
            println!("the commit at {oldest}: {why}");
        }
        println!();
    }

    fn run<'s>(&self, scope: &'s Scope<'s, '_>) -> Result<()> {
        let [_a, b, c] = STANDBYS.map(|name| self.connect(scope, name));
        self.stage("three standbys");
        c?.shutdown(Shutdown::Both)?;
        self.stage("c is stopped");
        b?.shutdown(Shutdown::Both)?;
        self.stage("b is stopped too");
        let _c = self.connect(scope, "c")?;
        self.stage("c is back");
        Ok(())
    }
}

fn print_histogram(commits: &[(Lsn, Duration)]) {
    println!("== the time that a commit took");
    let mut buckets = std::collections::BTreeMap::new();
    for (_, waited) in commits {
        *buckets.entry(waited.as_micros().next_power_of_two()).or_insert(0) += 1;
    }
    for (micros, count) in buckets {
        let bar = "#".repeat(usize::div_ceil(count * 50, commits.len()));
        println!("up to {micros:>8} µs {count:>7} {bar}");
    }
}

/// Reads the standbys' files: those that have a commit's bytes must satisfy the policy.
fn verify(dir: &Path, policy: &Policy, commits: &[(Lsn, Duration)]) -> Result<()> {
    let primary = fs::read(dir.join("primary"))?;
    let copies = STANDBYS.map(|name| (name, fs::read(dir.join(name)).unwrap_or_default()));
    let mut fewest = None;
    for &(lsn, _) in commits {
        let record = lsn.get() as usize - RECORD_BYTES..lsn.get() as usize;
        let holders: syncrep::Snapshots = (copies.iter())
            .filter(|(_, copy)| copy.get(record.clone()) == Some(&primary[record.clone()]))
            .map(|(name, _)| (Standby::new(*name), Positions::all(lsn)))
            .collect();
        policy.decide(&holders).ok_or(format!("the commit at {lsn} is not replicated"))?;
        fewest = Some(holders.iter().len().min(fewest.unwrap_or(usize::MAX)));
    }
    let fewest = fewest.ok_or("nothing was acknowledged: the standbys are a, b and c")?;
    let commits = commits.len();
    println!(
        "\nverified: all {commits} acknowledged commits are in at least {fewest} standby files"
    );
    Ok(())
}

fn demo() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(|text| text.to_string_lossy()).collect();
    let policy: Policy = match &arguments[..] {
        [] => "ANY 2 (a, b, c)",
        [flag, policy] if flag == "--policy" => policy,
        [joined] if joined.starts_with("--policy=") => &joined["--policy=".len()..],
        _ => return Err("usage: quorum [--policy 'ANY 2 (a, b, c)']".into()),
    }
    .parse()?;
    if policy.is_empty() {
        return Err("an empty policy confirms nothing".into());
    }

    let dir = tempfile::tempdir()?;
    let wal = FileWal::open(dir.path(), "primary")?;
    let (server, address) = wal_server::primary(wal, policy.clone(), Config::default())?;
    let demo = &Demo { server, address, dir: dir.path(), acknowledged: Mutex::default() };
    thread::scope(|scope| {
        for client in 1..=4 {
            scope.spawn(move || demo.commit_loop(client));
        }
        // Even after a panic, as on a closed pipe: the scope waits for the clients.
        let ran = catch_unwind(AssertUnwindSafe(|| demo.run(scope)));
        demo.server.shut_down(Duration::from_secs(5));
        ran.unwrap_or_else(|panic| resume_unwind(panic))
    })?;

    let commits = demo.acknowledged.lock().unwrap();
    print_histogram(&commits);
    verify(dir.path(), &policy, &commits)
}

fn main() -> ExitCode {
    demo()
        .inspect_err(|error| eprintln!("quorum: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
