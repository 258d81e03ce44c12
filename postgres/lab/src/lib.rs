//! Throw-away PostgreSQL servers on loopback, for demos, benchmarks and tests.

mod alerts;
mod load;
mod process;
mod relay;
mod wire;

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Context, Result};
pub use rustix::process::Signal;
use rustix::process::geteuid;

pub use self::load::Load;
pub use self::process::{Process, output, until};
pub use self::wire::Wire;

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;
const PASSWORD_FILE: &str = "lab-password";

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

/// For whichever of the servers on these ports is the primary.
pub fn conninfo_of_primary(ports: &[u16], name: &str) -> String {
    let hosts = vec!["127.0.0.1"; ports.len()].join(",");
    let ports = ports.iter().map(u16::to_string).collect::<Vec<_>>().join(",");
    format!(
        "host={hosts} port={ports} user=postgres application_name={name} target_session_attrs=primary"
    )
}

#[derive(Debug)]
pub struct Server {
    pub name: String,
    pub port: u16,
    pub process: Process,
}

/// A directory that goes when this is dropped, and the programs that run in it.
#[derive(Debug)]
pub struct Lab {
    directory: tempfile::TempDir,
    programs: PathBuf,
    relay: Option<PathBuf>,
    password: Option<String>,
}

impl Lab {
    pub fn new() -> Result<Self> {
        Self::with_programs(find_postgres()?)
    }

    /// A lab that uses the PostgreSQL whose programs are in this directory.
    pub fn with_programs(programs: PathBuf) -> Result<Self> {
        let private = Permissions::from_mode(0o700);
        let directory =
            tempfile::Builder::new().prefix("syncrep-").permissions(private).tempdir()?;
        if geteuid().is_root() {
            std::os::unix::fs::chown(&directory, Some(NOBODY), Some(NOBODY))?;
        }
        Ok(Self { directory, programs, relay: None, password: None })
    }

    /// A lab whose relays run this program.
    pub fn with_relay(program: PathBuf) -> Result<Self> {
        Ok(Self { relay: Some(program), ..Self::new()? })
    }

    /// Its servers then take a random password, which only its own programs have. Without that, any local user
    /// could connect as a superuser, and so run commands as the user of the servers.
    pub fn private(self) -> Result<Self> {
        let mut random = [0; 16];
        File::open("/dev/urandom")?.read_exact(&mut random)?;
        let password = format!("{:032x}", u128::from_ne_bytes(random));
        fs::write(self.path(PASSWORD_FILE), &password)?;
        self.give_to_postgres(PASSWORD_FILE)?;
        Ok(Self { password: Some(password), ..self })
    }

    pub fn password(&self) -> Option<&str> {
        self.password.as_deref()
    }

    /// Where PostgreSQL's programs are.
    pub fn programs(&self) -> &Path {
        &self.programs
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Makes a file or directory private to the user that PostgreSQL runs as.
    pub fn give_to_postgres(&self, name: impl AsRef<Path>) -> Result<()> {
        let path = self.path(name);
        fs::set_permissions(
            &path,
            Permissions::from_mode(if path.is_dir() { 0o700 } else { 0o600 }),
        )?;
        Ok(std::os::unix::fs::chown(&path, geteuid().is_root().then_some(NOBODY), None)?)
    }

    /// One of PostgreSQL's programs, or any other by its absolute path, run as PostgreSQL's user.
    pub fn program(&self, name: &str) -> Command {
        let mut command = self.command(&self.programs.join(name));
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// With none of the user's settings, which could point it at a real server.
    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("LC_ALL", "C")
            .env("HOME", self.path(""))
            .envs(self.password.iter().map(|it| ("PGPASSWORD", it)))
            .current_dir(&self.directory)
            .stdin(Stdio::null());
        command
    }

    /// Its output goes to a log of this name.
    pub fn spawn(&self, name: &str, command: &mut Command) -> Result<Process> {
        self.spawn_with_stderr(name, command, None)
    }

    pub fn spawn_with_stderr(
        &self,
        name: &str,
        command: &mut Command,
        stderr: impl Into<Option<Stdio>>,
    ) -> Result<Process> {
        let log = self.path(format!("{name}.log"));
        let file = File::create(&log)?;
        let stderr = stderr.into().unwrap_or(file.try_clone()?.into());
        // A server takes its children with it on QUIT. Others may have been started ignoring that.
        let is_server = Path::new(command.get_program()).ends_with("postgres");
        let last_signal = if is_server { Signal::QUIT } else { Signal::KILL };
        Ok(Process { child: command.stdout(file).stderr(stderr).spawn()?, log, last_signal })
    }

    /// Makes a new cluster, to be started with [`Self::start`].
    pub fn initialise(&self, name: &str, segment_megabytes: u32) -> Result<()> {
        let size = format!("--wal-segsize={segment_megabytes}");
        let options = ["-D", name, "-U", "postgres", "-N", &size];
        let access: &[&str] = match self.password {
            Some(_) => &["-A", "scram-sha-256", "--pwfile", PASSWORD_FILE],
            None => &["-A", "trust"],
        };
        output(self.program("initdb").args(options).args(access)).map(drop)
    }

    /// A primary that waits for no standby yet.
    pub fn primary(&self, name: &str, segment_megabytes: u32) -> Result<Server> {
        self.initialise(name, segment_megabytes)?;
        self.start(name, free_port()?, &[])
    }

    /// Copies `primary`, to be started as a standby with [`Self::follow`].
    pub fn copy(&self, primary: &Server, name: &str) -> Result<()> {
        let source = conninfo(primary.port, "backup");
        output(self.program("pg_basebackup").args(["-D", name, "-d", &source, "-cfast", "-N"]))?;
        Ok(fs::write(self.path(name).join("standby.signal"), "")?)
    }

    pub fn follow(&self, name: &str, upstream: u16, settings: &[&str]) -> Result<Server> {
        self.follow_on(free_port()?, name, upstream, settings)
    }

    pub fn follow_on(
        &self,
        port: u16,
        name: &str,
        upstream: u16,
        settings: &[&str],
    ) -> Result<Server> {
        let upstream = format!("primary_conninfo={}", conninfo(upstream, name));
        let ours = [&upstream, "wal_retrieve_retry_interval=100ms"];
        self.start(name, port, &[&ours, settings].concat())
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
}

/// The program that cargo has built, or its namesake in the directory that `SYNCREP_BINDIR` gives.
pub fn program_under_test(built: &str) -> PathBuf {
    let (built, installed) = (Path::new(built), std::env::var_os("SYNCREP_BINDIR"));
    installed.zip(built.file_name()).map_or(built.into(), |(it, name)| Path::new(&it).join(name))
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
