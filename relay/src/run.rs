//! `syncrep-relay run`: reads the options, and starts the parts.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use syncrep::replslot::SlotStore;
use syncrep::{Lsn, Policy, SyncRep};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::{error, info, warn};

use crate::conninfo::ConnInfo;
use crate::downstream::{self, Security, Settings};
use crate::relay::{Relay, UpstreamState};
use crate::upstream::Upstream;
use crate::wal::{self, Origin, Wal};
use crate::{metrics, policy};

const PASSWORD_VARIABLE: &str = "SYNCREP_RELAY_PASSWORD";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("policies").required(true))]
pub struct Options {
    /// The primary, as a libpq connection string or URI. Put its application_name in the primary's
    /// synchronous_standby_names.
    #[arg(long, value_name = "CONNINFO")]
    upstream: String,
    /// Where to keep the WAL.
    #[arg(long, value_name = "DIR")]
    wal_dir: PathBuf,
    /// Which standbys must have a commit, as in 'ALL (ANY 1 (a1, a2), ANY 1 (b1, b2))'.
    #[arg(long, group = "policies")]
    policy: Option<String>,
    /// A file with the policy, which SIGHUP has read again.
    #[arg(long, value_name = "FILE", group = "policies")]
    policy_file: Option<PathBuf>,
    /// Where standbys connect. Any address but loopback needs a password.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:5433")]
    listen: String,
    /// The replication slot to keep on the primary.
    #[arg(long, value_name = "NAME", default_value = "syncrep_relay", value_parser = parse_slot)]
    slot: String,
    /// Recent WAL to keep for standbys that have no slot.
    #[arg(long, value_name = "SIZE", default_value = "1GB", value_parser = parse_size)]
    keep: u64,
    /// The most that a slot may keep beyond that. A slot that needs more is lost.
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_slot_keep: Option<u64>,
    /// Never count the standby of this name. May be repeated.
    #[arg(long, value_name = "NAME")]
    non_voting: Vec<String>,
    /// A file with the password that standbys must give. SYNCREP_RELAY_PASSWORD does as well.
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// A PEM certificate chain. With it, all but loopback clients must use TLS.
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its PEM private key.
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve Prometheus metrics here, with no password.
    #[arg(long, value_name = "HOST:PORT")]
    metrics: Option<String>,
    /// The most standbys that may stream at once, and the most replication slots.
    #[arg(long, value_name = "N", default_value_t = 64)]
    max_standbys: usize,
    /// Drop a client that is silent for this long. 0 never does.
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    standby_timeout: u32,
    /// Drop a client that takes this long to log in.
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    login_timeout: u32,
    /// Let go of a primary that has tried for this long to shut down without the quorum.
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    shutdown_timeout: u32,
}

/// With PostgreSQL's units, which go by 1,024.
pub fn parse_size(text: &str) -> Result<u64> {
    let size = parse_size::Config::new().with_binary().parse_size(text);
    size.with_context(|| format!("{text:?} is not a size such as 512MB"))
}

fn parse_slot(name: &str) -> Result<String> {
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
    let is_valid = (1..=63).contains(&name.len()) && name.bytes().all(is_allowed);
    ensure!(is_valid, "use 1 to 63 lower-case letters, digits and underscores");
    Ok(name.to_owned())
}

impl Options {
    fn password(&self) -> Result<Option<String>> {
        let password = match &self.password_file {
            Some(path) => Some(policy::read_text(path).with_context(|| format!("{path:?}"))?),
            None => std::env::var_os(PASSWORD_VARIABLE).map(|text| text.to_string_lossy().into()),
        };
        let trim = |text: String| {
            text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into()
        };
        let password: Option<String> = password.map(trim);
        ensure!(password.as_deref() != Some(""), "the password is empty");
        Ok(password)
    }
}

async fn listen(address: &str, may_be_public: bool) -> Result<TcpListener> {
    let bind = async {
        let addresses: Vec<SocketAddr> = tokio::net::lookup_host(address).await?.collect();
        ensure!(
            may_be_public || addresses.iter().all(|address| address.ip().is_loopback()),
            "it is not loopback, so it needs --password-file or {PASSWORD_VARIABLE}"
        );
        Ok(TcpListener::bind(&addresses[..]).await?)
    };
    bind.await.with_context(|| format!("cannot listen on {address}"))
}

pub async fn run(options: Options) -> Result<()> {
    // First of all, since by default these end the process.
    let hangup = signal(SignalKind::hangup())?;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    };
    let mut stop = std::pin::pin!(stop);

    let policy = match &options.policy_file {
        Some(path) => policy::read(path),
        None => policy::parse(options.policy.as_deref().unwrap_or_default()),
    }?;
    announce(&policy);
    let rep = SyncRep::new(policy, Lsn::ZERO, options.max_standbys)?;
    let seconds = |seconds: u32| Duration::from_secs(seconds.into());
    let upstream = Upstream {
        conninfo: ConnInfo::parse(&options.upstream)?,
        slot: options.slot.clone(),
        shutdown_timeout: seconds(options.shutdown_timeout),
    };
    let (password, tls) =
        (options.password()?, options.tls_cert.as_deref().zip(options.tls_key.as_deref()));
    let settings = Settings {
        security: Security::new(password.as_deref(), tls)?,
        login_timeout: seconds(options.login_timeout),
        standby_timeout: seconds(options.standby_timeout),
        max_standbys: options.max_standbys,
        non_voting: options.non_voting.clone(),
    };
    let listener = listen(&options.listen, password.is_some()).await?;
    let scrapers = match &options.metrics {
        Some(address) => Some(listen(address, true).await?),
        None => None,
    };

    let directory = &options.wal_dir;
    let _lock = wal::lock(directory)?;
    let origin = match Origin::read(directory)? {
        Some(origin) => origin,
        None => tokio::select! {
            origin = upstream.initialise(directory) => origin?,
            () = &mut stop => return Ok(()),
        },
    };
    let wal = Arc::new(Wal::open(directory, origin)?);
    let slots = SlotStore::open(directory.join("slots"), wal.oldest())?;
    slots.set_cap(options.max_slot_keep);
    rep.advance_wal_end(wal.end());
    let state = UpstreamState { wal_end: Err("connecting".into()), slot_position: Lsn::ZERO };
    let relay = Arc::new(Relay {
        rep,
        wal,
        slots,
        upstream: Mutex::new(state),
        voteless: Mutex::default(),
    });

    info!("listening on {} with WAL of {}", listener.local_addr()?, relay.wal.origin);
    if let Some(scrapers) = scrapers {
        tokio::spawn(metrics::serve(scrapers, Arc::clone(&relay)));
    }
    tokio::select! {
        ended = upstream.follow(&relay) => ended,
        ended = downstream::serve(listener, Arc::clone(&relay), settings) => ended,
        ended = tidy(&relay, options.keep) => ended,
        ended = reload(hangup, &relay.rep, options.policy_file.as_deref()) => ended,
        () = stop => Ok(relay.slots.sync()?),
    }
}

fn announce(policy: &Policy) {
    info!(policy = ?policy.to_string(), "policy set");
    policy.lint().iter().for_each(|lint| warn!("{lint}"));
}

async fn reload(mut hangup: Signal, rep: &SyncRep, path: Option<&Path>) -> Result<()> {
    while hangup.recv().await.is_some() {
        match path.context("there is no --policy-file").and_then(policy::read) {
            Ok(policy) => {
                rep.set_policy(policy.clone());
                announce(&policy);
            }
            Err(error) => error!("the policy stays as it is: {error:#}"),
        }
    }
    Ok(())
}

async fn tidy(relay: &Arc<Relay>, keep_bytes: u64) -> Result<()> {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let relay = Arc::clone(relay);
        if let Err(error) = tokio::task::spawn_blocking(move || relay.tidy(keep_bytes)).await? {
            warn!("{error:#}");
        }
    }
}
