//! Throw-away PostgreSQL servers and relays on loopback, for the demo, the benchmark and the tests.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
pub use rustix::process::Signal;
use rustix::process::{Pid, geteuid, kill_process};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

/// Polls until `check` gives a value. The limit only turns a hang into an error.
pub fn until<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> Result<T> {
    let deadline = Instant::now() + Duration::from_secs(60);
    while Instant::now() < deadline {
        match check() {
            Some(value) => return Ok(value),
            None => std::thread::sleep(Duration::from_millis(20)),
        }
    }
    bail!("gave up waiting until {what}")
}

/// Below the range of outgoing connections, one of which could take it while its server restarts.
pub fn free_port() -> Result<u16> {
    static TRIED: AtomicU16 = AtomicU16::new(0);
    let next =
        || (std::process::id() * 997 + u32::from(TRIED.fetch_add(1, Ordering::Relaxed))) % 20_000;
    let mut ports = std::iter::repeat_with(|| 10_000 + next() as u16).take(1000);
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).context("no port is free")
}

pub fn conninfo(port: u16, name: &str) -> String {
    format!("host=127.0.0.1 port={port} user=postgres application_name={name}")
}

/// Runs a command to its end, and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// A child that is stopped when this is dropped.
pub struct Process {
    pub child: Child,
    log: PathBuf,
    last_signal: Signal,
}

impl Process {
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once it has been waited for, its id may be another's.
        if self.child.try_wait()?.is_none() {
            kill_process(Pid::from_child(&self.child), signal)?;
        }
        Ok(())
    }

    pub fn stop(&mut self, signal: Signal) -> Result<ExitStatus> {
        self.signal(signal)?;
        self.exit()
    }

    pub fn exit(&mut self) -> Result<ExitStatus> {
        until("the process exits", || self.child.try_wait().ok()?)
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.stop(self.last_signal).is_err() {
            let _ = self.child.kill();
        }
        if std::thread::panicking() {
            eprintln!("---- {}\n{}", self.log.display(), self.log());
        }
    }
}

pub struct Server {
    pub name: String,
    pub port: u16,
    pub process: Process,
}

pub struct Lab {
    directory: tempfile::TempDir,
    programs: PathBuf,
    relay: PathBuf,
}

impl Lab {
    pub fn new(relay: PathBuf) -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("syncrep-").tempdir()?;
        if geteuid().is_root() {
            std::os::unix::fs::chown(&directory, Some(NOBODY), Some(NOBODY))?;
        }
        Ok(Self { directory, programs: find_postgres()?, relay })
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(name)
    }

    /// One of PostgreSQL's programs, run in the lab's directory.
    pub fn program(&self, name: &str) -> Command {
        let mut command = self.command(&self.programs.join(name));
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    pub fn relay_command(&self) -> Command {
        self.command(&self.relay)
    }

    /// With none of the user's settings, which could point it at a real server.
    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("LC_ALL", "C").current_dir(&self.directory).stdin(Stdio::null());
        command
    }

    pub fn spawn(&self, name: &str, command: &mut Command) -> Result<Process> {
        let log = self.path(format!("{name}.log"));
        let file = File::create(&log)?;
        // A server takes its children with it on QUIT. Others may have been started ignoring that.
        let is_server = Path::new(command.get_program()).ends_with("postgres");
        let last_signal = if is_server { Signal::QUIT } else { Signal::KILL };
        Ok(Process {
            child: command.stdout(file.try_clone()?).stderr(file).spawn()?,
            log,
            last_signal,
        })
    }

    /// A primary that waits for no standby yet.
    pub fn primary(&self, name: &str, segment_megabytes: u32) -> Result<Server> {
        let size = format!("--wal-segsize={segment_megabytes}");
        output(
            self.program("initdb").args(["-D", name, "-U", "postgres", "-A", "trust", "-N", &size]),
        )?;
        self.start(name, free_port()?, &[])
    }

    /// Copies `primary`, to be started as a standby with [`Self::follow`].
    pub fn copy(&self, primary: &Server, name: &str) -> Result<()> {
        let source = conninfo(primary.port, "backup");
        output(self.program("pg_basebackup").args(["-D", name, "-d", &source, "-cfast", "-N"]))?;
        Ok(fs::write(self.path(name).join("standby.signal"), "")?)
    }

    pub fn follow(&self, name: &str, upstream: u16, settings: &[&str]) -> Result<Server> {
        let upstream = format!("primary_conninfo={}", conninfo(upstream, name));
        let ours = [&upstream, "wal_retrieve_retry_interval=100ms"];
        self.start(name, free_port()?, &[&ours, settings].concat())
    }

    pub fn start(&self, name: &str, port: u16, settings: &[&str]) -> Result<Server> {
        let mut command = self.program("postgres");
        command.args(["-D", name, "-h", "127.0.0.1", "-k", "", "-p", &port.to_string()]);
        command.args(settings.iter().flat_map(|setting| ["-c", setting]));
        let mut server =
            Server { name: name.into(), port, process: self.spawn(name, &mut command)? };
        let started = until("PostgreSQL starts", || {
            // It gives up while the children of a killed predecessor are still there.
            if server.process.child.try_wait().ok()?.is_some() {
                server.process = self.spawn(name, &mut command).ok()?;
            }
            output(self.program("pg_isready").args(["-d", &conninfo(port, "lab")])).ok()
        });
        started.with_context(|| server.process.log())?;
        Ok(server)
    }

    pub fn psql(&self, server: &Server, sql: &str) -> Command {
        let mut command = self.program("psql");
        command.args(["-XAtq", "-d", &conninfo(server.port, "lab"), "-c", sql]);
        command
    }

    pub fn sql(&self, server: &Server, sql: &str) -> Result<String> {
        output(&mut self.psql(server, sql))
    }

    pub fn until_true(&self, server: &Server, sql: &str) -> Result<()> {
        until(sql, || self.sql(server, sql).ok().filter(|answer| answer == "t").map(drop))
    }

    pub fn set_synchronous(&self, primary: &Server, names: &str) -> Result<()> {
        self.sql(primary, &format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'"))?;
        self.sql(primary, "SELECT pg_reload_conf()")?;
        self.until_true(
            primary,
            &format!("SELECT current_setting('synchronous_standby_names') = '{names}'"),
        )
    }

    /// A relay on `port` with its WAL in `wal`, that calls itself `relay` upstream.
    pub fn relay(&self, upstream: &str, port: u16, options: &[&str]) -> Result<Server> {
        let (listen, mut command) = (format!("127.0.0.1:{port}"), self.relay_command());
        command
            .args(["run", "--upstream", upstream, "--listen", &listen, "--wal-dir", "wal"])
            .args(options);
        let mut process = self.spawn("relay", &mut command)?;
        until("the relay starts", || {
            let has_exited = process.child.try_wait().ok()?.is_some();
            (has_exited || process.log().contains("listening on")).then_some(())
        })
        .with_context(|| process.log())?;
        Ok(Server { name: "relay".into(), port, process })
    }

    pub fn status(&self, relay: &Server, options: &[&str]) -> Result<String> {
        output(
            self.relay_command()
                .args(["status", "--relay", &conninfo(relay.port, "lab")])
                .args(options),
        )
    }
}

fn find_postgres() -> Result<PathBuf> {
    let candidates: Vec<PathBuf> = match std::env::var_os("PG_BINDIR") {
        Some(given) => vec![given.into()],
        None => {
            let debian =
                (15..30).rev().map(|major| format!("/usr/lib/postgresql/{major}/bin").into());
            debian
                .chain(std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()))
                .collect()
        }
    };
    let programs = ["postgres", "initdb", "pg_basebackup", "psql"];
    let is_complete =
        |directory: &PathBuf| programs.iter().all(|name| directory.join(name).exists());
    let found = candidates.into_iter().find(is_complete).context(
        "this needs PostgreSQL 15 or later: install it (apt install postgresql, or micromamba \
         install -c conda-forge postgresql), or set PG_BINDIR to the directory of its programs",
    )?;
    Ok(std::path::absolute(found)?)
}
