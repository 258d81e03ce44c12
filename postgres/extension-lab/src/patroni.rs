//! A cluster under real Patroni and etcd, all on loopback.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use rustix::process::{Pid, kill_process};
use serde_json::{Value, json};
use syncrep_lab::{Lab, Process, Signal, conninfo, free_port, output, until};

#[derive(Debug)]
pub struct Patroni {
    members: BTreeMap<String, Member>,
    etcd: Process,
    etcd_address: String,
    etcd_programs: PathBuf,
    programs: PathBuf,
    pub lab: Lab,
}

#[derive(Debug)]
struct Member {
    port: u16,
    patroni: Option<Process>,
    /// Those of the variables that Patroni is started with.
    variables: Vec<(String, String)>,
}

fn script(name: &str, arguments: &[&str]) -> Result<PathBuf> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts").join(name);
    output(Command::new(path).args(arguments)).map(PathBuf::from)
}

impl Patroni {
    /// Starts etcd. `syncrepctl` is the program that the hook's line names.
    pub fn new(syncrepctl: &Path) -> Result<Self> {
        let (lab, etcd_programs) = (crate::lab()?, script("tool", &["etcd"])?.join("bin"));
        // PostgreSQL's user may be unable to reach the build directory.
        output(Command::new("cp").arg(syncrepctl).arg(lab.path("syncrepctl")))?;
        let [client, peer] = [free_port()?, free_port()?].map(|port| format!("127.0.0.1:{port}"));
        let mut etcd = lab.command(&etcd_programs.join("etcd"));
        etcd.args(["--data-dir=etcd", &format!("--initial-cluster=default=http://{peer}")]);
        etcd.args(
            ["listen-client", "advertise-client"].map(|it| format!("--{it}-urls=http://{client}")),
        );
        etcd.args(
            ["listen-peer", "initial-advertise-peer"]
                .map(|it| format!("--{it}-urls=http://{peer}")),
        );
        let (etcd, programs) = (lab.spawn("etcd", &mut etcd)?, script("patroni", &[])?);
        let cluster = Self {
            members: BTreeMap::new(),
            etcd,
            etcd_address: client,
            etcd_programs,
            programs,
            lab,
        };
        until("etcd starts", || cluster.etcdctl(&["get", "x"]).ok())
            .with_context(|| cluster.etcd.log())?;
        Ok(cluster)
    }

    /// The shared settings under which `pg_syncrep` enforces `policy`.
    pub fn with_module(&self, policy: &str) -> Result<Value> {
        let path = format!("{}:$libdir", crate::installed(&self.lab, "--pkglibdir")?.display());
        let parameters = json!({ "shared_preload_libraries": "pg_syncrep", "dynamic_library_path": path, "syncrep.policy": policy });
        Ok(json!({ "postgresql": { "parameters": parameters } }))
    }

    /// Writes a member's configuration, as a directory in which `own` overrules the rest. Of the first member,
    /// `shared` becomes the cluster's.
    pub fn configure(&mut self, name: &str, shared: &Value, own: &Value) -> Result<()> {
        let (port, api) = (free_port()?, format!("127.0.0.1:{}", free_port()?));
        let (address, directory) =
            (format!("127.0.0.1:{port}"), self.lab.path(format!("{name}.d")));
        let login =
            |user: &str| json!({ "username": user, "password": format!("{user}'s secret") });
        let usual = json!({
            "scope": "test",
            "name": name,
            "etcd3": { "host": self.etcd_address },
            "restapi": { "listen": api, "connect_address": api, "authentication": login("operator") },
            "watchdog": { "mode": "off" },
            "bootstrap": {
                "initdb": ["no-sync", { "wal-segsize": "1" }],
                "dcs": { "ttl": 20, "loop_wait": 1, "retry_timeout": 5, "maximum_lag_on_failover": 1 << 30, "slots": { "backup": { "type": "physical" } }, "postgresql": {
                    "use_pg_rewind": true,
                    "pg_hba": ["host all postgres 127.0.0.1/32 trust", "host all all 127.0.0.1/32 scram-sha-256",
                        "host replication all 127.0.0.1/32 scram-sha-256"],
                    "parameters": { "unix_socket_directories": "", "shared_buffers": "8MB", "fsync": "off" },
                } },
            },
            "postgresql": {
                "listen": address,
                "connect_address": address,
                "data_dir": self.lab.path(name),
                "bin_dir": self.lab.programs(),
                "pgpass": self.lab.path(format!("{name}.pgpass")),
                "basebackup": ["no-sync", { "checkpoint": "fast" }],
                "authentication": { "superuser": login("admin"), "replication": login("replicator") },
                "pre_promote": format!("syncrepctl pre-promote {}", directory.display()),
            },
        });
        fs::create_dir_all(&directory)?;
        for (file, document) in [
            ("1.yml", &usual),
            ("2.yml", &json!({ "bootstrap": { "dcs": shared } })),
            ("3.yaml", own),
        ] {
            fs::write(directory.join(file), document.to_string())?;
        }
        self.members.insert(name.into(), Member { port, patroni: None, variables: Vec::new() });
        Ok(())
    }

    pub fn set_variable(&mut self, name: &str, variable: &str, value: &str) {
        self.member(name).variables.push((variable.into(), value.into()));
    }

    /// Bootstraps the cluster, with a role `postgres` that needs no password.
    pub fn start_first(&mut self, name: &str) -> Result<()> {
        self.start(name)?;
        let admin = conninfo(self.port(name), "lab")
            + " user=admin dbname=postgres options='-c synchronous_commit=local'";
        until("it leads", || self.log(name).contains("the leader with the lock").then_some(()))?;
        let mut psql = self.lab.program("psql");
        psql.args(["-Xd", &admin, "-c", "CREATE ROLE postgres LOGIN SUPERUSER"]);
        output(psql.env("PGPASSWORD", "admin's secret")).map(drop)
    }

    /// Starts the first as the leader, and waits until the others stream from it and have a slot for each member.
    pub fn start_all(&mut self, names: &[&str]) -> Result<()> {
        self.start_first(names[0])?;
        names[1..].iter().try_for_each(|name| self.start(name))?;
        self.until_streaming(names[0], names.len() - 1)?;
        let has_slots = format!("SELECT count(*) = {} FROM pg_replication_slots", names.len());
        names.iter().try_for_each(|name| self.until_true(name, &has_slots))
    }

    pub fn start(&mut self, name: &str) -> Result<()> {
        let mut command = self.program("patroni");
        command.arg(format!("{name}.d")).envs(self.member(name).variables.clone());
        self.member(name).patroni = Some(self.lab.spawn(name, &mut command)?);
        Ok(())
    }

    /// As when its machine loses power. Its keys stay in etcd until they expire.
    pub fn kill(&mut self, name: &str) {
        if let Some(patroni) = &mut self.member(name).patroni {
            let _ = patroni.stop(Signal::KILL);
        }
        let lock_file = self.lab.path(name).join("postmaster.pid");
        let pid =
            || Pid::from_raw(fs::read_to_string(&lock_file).ok()?.lines().next()?.parse().ok()?);
        if pid().is_some_and(|pid| kill_process(pid, Signal::QUIT).is_ok()) {
            let _ = until("its server stops", || pid().is_none().then_some(()));
        }
    }

    /// Ends the lease of each of these dead members, as `ttl` would.
    pub fn expire(&self, names: &[&str]) -> Result<()> {
        for name in names {
            let key = self.etcdctl(&["get", "-wjson", &format!("/service/test/members/{name}")])?;
            if let Some(lease) = serde_json::from_str::<Value>(&key)?["kvs"][0]["lease"].as_u64() {
                self.etcdctl(&["lease", "revoke", &format!("{lease:x}")])?;
            }
        }
        Ok(())
    }

    /// Signals only its Patroni.
    pub fn signal(&mut self, name: &str, signal: Signal) -> Result<()> {
        self.member(name).patroni.as_mut().context("it was never started")?.signal(signal)
    }

    /// As `systemctl stop` does.
    pub fn stop(&mut self, name: &str) -> Result<()> {
        self.member(name)
            .patroni
            .as_mut()
            .context("it was never started")?
            .stop(Signal::TERM)
            .map(drop)
    }

    /// With the configuration of that member.
    pub fn patronictl(&self, name: &str, arguments: &[&str]) -> Result<String> {
        output(self.program("patronictl").args(["-c", &format!("{name}.d")]).args(arguments))
    }

    pub fn key_holder(&self) -> Result<String> {
        self.etcdctl(&["get", "--print-value-only", "/service/test/leader"])
    }

    /// The member that is running as a primary, if there is one.
    pub fn primary(&self) -> Option<String> {
        let is_primary =
            |name: &&String| self.sql(name, "SELECT pg_is_in_recovery()").is_ok_and(|it| it == "f");
        self.members.keys().find(is_primary).cloned()
    }

    pub fn until_streaming(&self, primary: &str, standbys: usize) -> Result<()> {
        self.until_true(primary, &format!(
            "SELECT count(*) = {standbys} AND NOT pg_is_in_recovery() FROM pg_stat_replication
             WHERE state = 'streaming' AND flush_lsn = pg_current_wal_flush_lsn() AND replay_lsn = flush_lsn"
        ))
    }

    pub fn until_true(&self, name: &str, sql: &str) -> Result<()> {
        until(sql, || self.sql(name, sql).ok().filter(|answer| answer == "t").map(drop))
    }

    pub fn sql(&self, name: &str, sql: &str) -> Result<String> {
        output(self.lab.program("psql").args([
            "-XAtq",
            "-d",
            &conninfo(self.port(name), "lab"),
            "-c",
            sql,
        ]))
    }

    pub fn port(&self, name: &str) -> u16 {
        self.members[name].port
    }

    /// Of its Patroni, its server and its hook, since it was last started.
    pub fn log(&self, name: &str) -> String {
        self.members[name].patroni.as_ref().map(Process::log).unwrap_or_default()
    }

    fn member(&mut self, name: &str) -> &mut Member {
        self.members.get_mut(name).expect("it has been configured")
    }

    fn program(&self, name: &str) -> Command {
        let mut command = self.lab.program(&self.programs.join(name).to_string_lossy());
        command.env("PATH", format!("{}:/usr/bin:/bin", self.lab.path("").display()));
        command
    }

    fn etcdctl(&self, arguments: &[&str]) -> Result<String> {
        let mut etcdctl = self.lab.command(&self.etcd_programs.join("etcdctl"));
        output(etcdctl.args(["--endpoints", &self.etcd_address]).args(arguments))
    }
}

impl Drop for Patroni {
    fn drop(&mut self) {
        Vec::from_iter(self.members.keys().cloned()).iter().for_each(|name| self.kill(name));
    }
}
