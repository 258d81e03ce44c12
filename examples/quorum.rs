//! A small WAL server: committer threads, a log file, and three standbys over loopback TCP.
//!
//! ```text
//! cargo run --release --example quorum
//! cargo run --release --example quorum -- --policy 'FIRST 2 (a, b, c)'
//! ```

use std::error::Error;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Mutex;
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use syncrep::{Level, Lsn, Policy, Positions, Standby, SyncRep, Unconfirmed};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const STANDBYS: [&str; 3] = ["a", "b", "c"];
const RECORD_BYTES: usize = 64;

struct Server<'a> {
    rep: SyncRep,
    dir: &'a Path,
    log: Mutex<File>,
    /// The end of each acknowledged commit, and how long it waited for the standbys.
    acknowledged: Mutex<Vec<(Lsn, Duration)>>,
}

impl Server<'_> {
    /// Commits until the coordinator is closed.
    fn commit_loop(&self, client: usize) -> Result<()> {
        for number in 0.. {
            let record = format!("{:RECORD_BYTES$}", format!("client {client}, commit {number}"));
            let mut log = self.log.lock().unwrap();
            log.write_all(record.as_bytes())?;
            log.sync_data()?;
            let lsn = Lsn::new(log.stream_position()?);
            drop(log);

            // Publish the end of WAL first: it wakes the senders, and lets their replies in.
            self.rep.advance_wal_end(lsn);
            let start = Instant::now();
            match self.rep.wait(lsn, Level::Flush).block() {
                Ok(_) => self.acknowledged.lock().unwrap().push((lsn, start.elapsed())),
                Err(Unconfirmed::Closed) => break,
                Err(why) => return Err(why.into()),
            }
        }
        Ok(())
    }

    /// Streams the log to one standby, and passes on its replies.
    fn send_loop(&self, name: &str, mut socket: TcpStream) -> Result<()> {
        let mut sender = self.rep.register(Standby::new(name))?;
        let mut wal_end = self.rep.subscribe_wal_end();
        let mut log = File::open(self.dir.join("primary"))?;
        let mut sent = log.seek(SeekFrom::Start(read_u64(&mut socket)?))?;
        let mut replies = socket.try_clone()?;
        thread::scope(|scope| {
            scope.spawn(move || {
                // Either failure ends the connection, and dropping `sender` frees its slot.
                while let Ok(flushed) = read_u64(&mut replies) {
                    let flushed = Lsn::new(flushed);
                    if sender.reply(Positions::new(flushed, flushed, Lsn::ZERO)).is_err() {
                        break;
                    }
                }
                let _ = replies.shutdown(Shutdown::Both);
            });
            while let Some(end) = wal_end.block() {
                match io::copy(&mut (&mut log).take(end.lsn().get() - sent), &mut socket) {
                    Ok(bytes) => sent += bytes,
                    Err(_) => break,
                }
            }
            let _ = socket.shutdown(Shutdown::Both);
        });
        Ok(())
    }

    /// Starts a standby and its sender. Shutting the returned socket down stops both.
    fn connect<'s>(&'s self, scope: &'s Scope<'s, '_>, name: &'s str) -> Result<TcpStream> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let (far, (near, _)) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?);
        far.set_nodelay(true)?;
        near.set_nodelay(true)?;
        let plug = far.try_clone()?;
        scope.spawn(move || self.send_loop(name, near));
        scope.spawn(move || standby_loop(&self.dir.join(name), far));
        Ok(plug)
    }

    fn stage(&self, title: &str) {
        let count = || self.acknowledged.lock().unwrap().len();
        thread::sleep(Duration::from_millis(200));
        let before = count();
        thread::sleep(Duration::from_secs(1));
        println!("== {title}: {} commits in a second", count() - before);
        let status = self.rep.status();
        println!("{status}");
        if let Some(oldest) = status.waits(Level::Flush).oldest() {
            println!("the commit at {oldest}: {}", self.rep.explain(oldest, Level::Flush));
        }
        println!();
    }

    fn run<'s>(&'s self, scope: &'s Scope<'s, '_>) -> Result<()> {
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

/// Appends what arrives to its own file, and reports it only once it is synced.
fn standby_loop(path: &Path, mut socket: TcpStream) -> Result<()> {
    let mut file = OpenOptions::new().create(true).append(true).open(path)?;
    let mut buffer = vec![0; 64 * 1024];
    // The first message says where to start.
    socket.write_all(&file.metadata()?.len().to_be_bytes())?;
    while let bytes @ 1.. = socket.read(&mut buffer)? {
        file.write_all(&buffer[..bytes])?;
        file.sync_data()?;
        socket.write_all(&file.metadata()?.len().to_be_bytes())?;
    }
    Ok(())
}

fn read_u64(socket: &mut TcpStream) -> io::Result<u64> {
    let mut bytes = [0; 8];
    socket.read_exact(&mut bytes).map(|()| u64::from_be_bytes(bytes))
}

fn print_histogram(commits: &[(Lsn, Duration)]) {
    println!("== time spent waiting for the standbys");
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
    let server = &Server {
        rep: SyncRep::new(policy.clone(), Lsn::ZERO, 10)?,
        dir: dir.path(),
        log: Mutex::new(File::create(dir.path().join("primary"))?),
        acknowledged: Mutex::default(),
    };
    thread::scope(|scope| {
        let clients = [1, 2, 3, 4].map(|client| scope.spawn(move || server.commit_loop(client)));
        let ran = server.run(scope);
        server.rep.close();
        clients.into_iter().try_for_each(|client| client.join().unwrap()).and(ran)
    })?;

    let commits = server.acknowledged.lock().unwrap();
    print_histogram(&commits);
    verify(dir.path(), &policy, &commits)
}

fn main() -> ExitCode {
    demo()
        .inspect_err(|error| eprintln!("quorum: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
