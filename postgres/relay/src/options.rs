//! The options of `syncrep-relay run`, and the files that they name.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use syncrep::Policy;
use syncrep::replslot::NewSlot;
use syncrep_postgres::{ConnInfo, policy_text};
use syncrep_votes::NameList;
use tracing::level_filters::LevelFilter;
use tracing::warn;

use crate::size;

const PASSWORD_VARIABLE: &str = "SYNCREP_RELAY_PASSWORD";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("policies").required(true))]
#[command(after_help = "SIGHUP reads the policy, password and certificate files again.\n\
    The exit code is 0 after SIGTERM, 2 for wrong usage, 78 if it needs an operator, and 1 if \
    starting it again may help.")]
pub struct Options {
    /// The primary, as a libpq connection string or URI. Put its application_name in the primary's
    /// synchronous_standby_names. To follow failovers, list every server, with
    /// target_session_attrs=primary.
    #[arg(long, value_name = "CONNINFO")]
    pub upstream: String,
    /// Where to keep the WAL.
    #[arg(long, value_name = "DIR")]
    pub wal_dir: PathBuf,
    /// Which standbys must have a commit, as in 'ALL (ANY 1 (a1, a2), ANY 1 (b1, b2))'.
    #[arg(long, group = "policies")]
    policy: Option<String>,
    /// A file with the policy. It may have comments.
    #[arg(long, value_name = "FILE", group = "policies")]
    pub policy_file: Option<PathBuf>,
    /// Where standbys connect. Any address but loopback needs a password, and TLS or --plain-text.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:5433")]
    pub listen: String,
    /// The replication slot to keep on the primary.
    #[arg(long, value_name = "NAME", default_value = "syncrep_relay", value_parser = parse_slot)]
    pub slot: String,
    /// Recent WAL to keep for standbys that have no slot.
    #[arg(long, value_name = "SIZE", default_value = "1GB", value_parser = size::parse)]
    pub keep: u64,
    /// The most that a slot may keep beyond that. A slot that needs more is lost.
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    pub max_slot_keep: Option<u64>,
    /// Never count the standbys of these names, which have commas between them. May be repeated.
    #[arg(long, value_name = "NAMES", value_parser = NameList::from_argument)]
    pub non_voting: Vec<NameList>,
    /// Follow the upstream to this timeline even if it lacks commits that were acknowledged.
    #[arg(long, value_name = "TIMELINE")]
    pub accept_loss: Option<u32>,
    /// A file with the password that standbys must give. SYNCREP_RELAY_PASSWORD does as well.
    #[arg(long, value_name = "FILE")]
    pub password_file: Option<PathBuf>,
    /// Ask for no password. Every local user can then read all the WAL, and confirm commits.
    #[arg(long, conflicts_with = "password_file")]
    pub trust: bool,
    /// Let WAL and votes cross the network without TLS, to the upstream and to standbys.
    #[arg(long, conflicts_with = "tls_cert")]
    pub plain_text: bool,
    /// A PEM certificate chain. With it, all but loopback clients must use TLS.
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its PEM private key.
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve Prometheus metrics here, and a readiness check at /ready, with no password.
    #[arg(long, value_name = "HOST:PORT")]
    pub metrics: Option<String>,
    /// The least serious messages to log: error, warn or info; or off.
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: LevelFilter,
    /// The most standbys that may stream at once, and the most replication slots.
    #[arg(long, value_name = "N", default_value_t = 64)]
    pub max_standbys: usize,
    /// Drop a client that is silent for this long. 0 never does.
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    pub standby_timeout: u32,
    /// Give up on an upstream that is silent for this long, and connect again.
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u32).range(3..))]
    pub upstream_timeout: u32,
    /// Drop a client that takes this long to log in.
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    pub login_timeout: u32,
    /// Let go of a primary that has tried for this long to shut down without the quorum.
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    pub shutdown_timeout: u32,
    /// After SIGTERM, give the connected standbys this long to take all the WAL.
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    pub drain_timeout: u32,
}

fn parse_slot(name: &str) -> Result<String> {
    NewSlot::check_name(name)?;
    Ok(name.to_owned())
}

impl Options {
    pub fn policy(&self) -> Result<Policy> {
        match &self.policy_file {
            Some(path) => policy_text::read(path),
            None => policy_text::parse(self.policy.as_deref().unwrap_or_default()),
        }
    }

    pub fn password(&self) -> Result<Option<String>> {
        let password = match &self.password_file {
            Some(path) => Some(read_password(path).with_context(|| format!("{path:?}"))?),
            None => std::env::var_os(PASSWORD_VARIABLE)
                .map(|text| text.to_string_lossy().trim_end_matches(['\r', '\n']).into()),
        };
        ensure!(password.as_deref() != Some(""), "the password is empty");
        ensure!(
            password.is_some() || self.trust,
            "standbys need a password: give --password-file or {PASSWORD_VARIABLE}, or --trust to let every local user in"
        );
        ensure!(password.is_none() || !self.trust, "--trust would ignore {PASSWORD_VARIABLE}");
        Ok(password)
    }

    /// Beyond this machine, libpq's default would fall back to plain text without a word.
    pub fn upstream(&self) -> Result<ConnInfo> {
        let conninfo = ConnInfo::parse(&self.upstream)?.for_replication();
        let is_local = |it: &ConnInfo| {
            let host = it.get("hostaddr").or(it.get("host")).unwrap_or("localhost");
            host == "localhost"
                || host.starts_with(['/', '@'])
                || host.parse().is_ok_and(|it: IpAddr| it.is_loopback())
        };
        let may_fall_back =
            matches!(conninfo.resolved("sslmode").as_deref(), Some("prefer" | "allow"));
        let needs_tls = may_fall_back && !self.plain_text && !conninfo.hosts().iter().all(is_local);
        Ok(if needs_tls { conninfo.with("sslmode", "require") } else { conninfo })
    }

    pub fn certificate_and_key(&self) -> Option<(&Path, &Path)> {
        self.tls_cert.as_deref().zip(self.tls_key.as_deref())
    }
}

fn read_password(path: &Path) -> Result<String> {
    let (text, file) = (policy_text::read_text(path)?, path.metadata()?);
    // As for PostgreSQL's own key, root may share it with a group.
    let others = if file.uid() == 0 { 0o037 } else { 0o077 };
    ensure!(
        !file.is_file() || file.mode() & others == 0,
        "other users have access to it: chmod 600 it"
    );
    let line = text.trim_start_matches('\u{feff}').trim_matches(['\r', '\n']);
    let password = line.trim();
    ensure!(!password.contains(['\r', '\n']), "it has more than one line");
    if password != line {
        warn!("the spaces round the password in {path:?} are not part of it");
    }
    Ok(password.to_owned())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    #[derive(Parser)]
    struct Run {
        #[command(flatten)]
        options: super::Options,
    }

    #[test]
    fn an_upstream_on_another_machine_takes_tls_unless_plain_text_is_asked_for() {
        for (upstream, option, mode) in [
            ("host=pg1", "--trust", Some("require")),
            ("host=localhost,pg1 sslmode=prefer", "--trust", Some("require")),
            ("host=pg1 sslmode=verify-full", "--trust", Some("verify-full")),
            ("host=pg1 sslmode=disable", "--trust", Some("disable")),
            ("host=pg1", "--plain-text", None),
            ("host=127.0.0.1,/tmp", "--trust", None),
        ] {
            let run = Run::parse_from([
                "run",
                "--policy=a",
                "--wal-dir=w",
                option,
                "--upstream",
                upstream,
            ]);
            assert_eq!(run.options.upstream().unwrap().get("sslmode"), mode, "{upstream}");
        }
    }
}
