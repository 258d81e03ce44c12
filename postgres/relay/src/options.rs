//! The options of `syncrep-relay run`, and the files that they name.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use syncrep::Policy;
use syncrep::replslot::NewSlot;
use syncrep_postgres::policy_text;
use tracing::level_filters::LevelFilter;
use tracing::warn;

use crate::size;

pub const PASSWORD_VARIABLE: &str = "SYNCREP_RELAY_PASSWORD";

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
    /// Where standbys connect. Any address but loopback needs a password.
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
    /// Never count the standby of this name. May be repeated.
    #[arg(long, value_name = "NAME")]
    pub non_voting: Vec<String>,
    /// Follow the upstream to this timeline even if it lacks commits that were acknowledged.
    #[arg(long, value_name = "TIMELINE")]
    pub accept_loss: Option<u32>,
    /// A file with the password that standbys must give. SYNCREP_RELAY_PASSWORD does as well.
    #[arg(long, value_name = "FILE")]
    pub password_file: Option<PathBuf>,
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
        Ok(password)
    }

    pub fn certificate_and_key(&self) -> Option<(&Path, &Path)> {
        self.tls_cert.as_deref().zip(self.tls_key.as_deref())
    }
}

fn read_password(path: &Path) -> Result<String> {
    let text = policy_text::read_text(path)?;
    let line = text.trim_start_matches('\u{feff}').trim_matches(['\r', '\n']);
    let password = line.trim();
    ensure!(!password.contains(['\r', '\n']), "it has more than one line");
    if password != line {
        warn!("the spaces round the password in {path:?} are not part of it");
    }
    Ok(password.to_owned())
}
