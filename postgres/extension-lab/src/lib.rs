//! A lab whose servers load `pg_syncrep` from the lab's own directory, so that the PostgreSQL
//! installation is left untouched.

mod patroni;

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use syncrep_lab::{Lab, Server, free_port, output, program_under_test};

pub use self::patroni::Patroni;

/// Builds the extension, and installs it below a new lab's directory.
pub fn lab() -> Result<Lab> {
    let lab = lab_with_headers()?;
    let mut install = Command::new(program_under_test(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../extension/install"
    )));
    install.arg(lab.programs().join("pg_config")).env("DESTDIR", lab.path("root"));
    install.env("CARGO_TERM_QUIET", "true").stdout(Stdio::null());
    ensure!(install.status()?.success(), "cannot build pg_syncrep");
    Ok(lab)
}

/// Without `PG_BINDIR`, a PostgreSQL that lacks its headers is passed over for one from
/// conda-forge. Installing the system's headers could upgrade, and so restart, a server that is in
/// use.
fn lab_with_headers() -> Result<Lab> {
    let has_headers = |lab: &Lab| {
        let headers =
            output(Command::new(lab.programs().join("pg_config")).arg("--includedir-server"));
        headers.is_ok_and(|headers| Path::new(&headers).join("postgres.h").exists())
    };
    let found = Lab::new();
    if std::env::var_os("PG_BINDIR").is_some() || found.as_ref().is_ok_and(has_headers) {
        return found;
    }
    let mut tool = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/tool"));
    match output(tool.arg("postgresql=18")) {
        Ok(prefix) => Lab::with_programs(Path::new(&prefix).join("bin")),
        // The install script then gets the headers, or says which package has them.
        Err(_) => found,
    }
}

/// The lab's stand-in for one of the directories that `pg_config` names.
fn installed(lab: &Lab, option: &str) -> Result<PathBuf> {
    let directory = output(Command::new(lab.programs().join("pg_config")).arg(option))?;
    Ok(lab.path(format!("root{directory}")))
}

pub fn major_version(lab: &Lab, name: &str) -> Result<u32> {
    Ok(fs::read_to_string(lab.path(name).join("PG_VERSION"))?.trim().parse()?)
}

/// A cluster that can find the module, with these lines in its `postgresql.conf`.
pub fn initialise(lab: &Lab, name: &str, segment_megabytes: u32, lines: &str) -> Result<()> {
    lab.initialise(name, segment_megabytes)?;
    let modules = installed(lab, "--pkglibdir")?;
    configure(lab, name, &format!("dynamic_library_path = '{}:$libdir'", modules.display()))?;
    configure(lab, name, lines)
}

/// The lines of `postgresql.conf` that put `policy` in force.
pub fn configuration(policy: &str) -> String {
    let policy = policy.replace('\'', "''");
    format!("shared_preload_libraries = 'pg_syncrep'\nsyncrep.policy = '{policy}'\n")
}

/// Adds lines to a server's `postgresql.conf`, which its base backups take with them.
pub fn configure(lab: &Lab, name: &str, lines: &str) -> Result<()> {
    let mut file = OpenOptions::new().append(true).open(lab.path(name).join("postgresql.conf"))?;
    Ok(writeln!(file, "{lines}")?)
}

/// A primary with these lines in its `postgresql.conf`, and the extension created.
pub fn primary(lab: &Lab, name: &str, segment_megabytes: u32, lines: &str) -> Result<Server> {
    initialise(lab, name, segment_megabytes, lines)?;
    let (primary, share) = (lab.start(name, free_port()?, &[])?, installed(lab, "--sharedir")?);
    let create = if major_version(lab, name)? >= 18 {
        format!("SET extension_control_path = '{}'; CREATE EXTENSION pg_syncrep", share.display())
    } else {
        // Earlier versions look for an extension only in their own directory, so we run its script.
        let script = fs::read_to_string(share.join("extension/pg_syncrep--1.0.sql"))?;
        let statements: Vec<_> =
            script.lines().filter(|line| !line.starts_with("\\echo")).collect();
        format!(
            "CREATE SCHEMA syncrep; {}",
            statements.join("\n").replace("MODULE_PATHNAME", "pg_syncrep")
        )
    };
    local_sql(lab, &primary, &create)?;
    Ok(primary)
}

/// Runs statements whose commit waits for no standby.
pub fn local_sql(lab: &Lab, server: &Server, sql: &str) -> Result<String> {
    output(lab.psql(server, sql).env("PGOPTIONS", "-c synchronous_commit=local"))
}
