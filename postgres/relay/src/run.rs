//! `syncrep-relay run`: starts the parts, reloads their files, and stops them in order.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rustix::fs::Mode;
use syncrep::Policy;
use syncrep_votes::NameList;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::{error, info, warn};

use crate::downstream::{self, Security, Settings};
use crate::exit::NeedsOperator;
use crate::options::Options;
use crate::relay::{Relay, Storage};
use crate::upstream::{Timeouts, Upstream};
use crate::{metrics, primary, wal};

fn seconds(seconds: u32) -> Duration {
    Duration::from_secs(seconds.into())
}

/// SIGTERM and SIGINT.
struct Stop(Signal, Signal);

impl Stop {
    async fn requested(&mut self) {
        tokio::select! { _ = self.0.recv() => {}, _ = self.1.recv() => {} }
    }
}

pub async fn run(options: Options) -> Result<()> {
    // Take over the signals first, since by default they end the process.
    let hangup = signal(SignalKind::hangup())?;
    let mut stop = Stop(signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // Keep our files private, since WAL has all the database's data in it.
    rustix::process::umask(Mode::RWXG | Mode::RWXO);

    let (policy, upstream, settings) = configure(&options).map_err(NeedsOperator::from_error)?;
    announce(&policy);
    let reach = if options.trust {
        Reach::LoopbackOnly("--password-file in place of --trust")
    } else if options.certificate_and_key().is_none() && !options.plain_text {
        Reach::LoopbackOnly("--tls-cert and --tls-key, or else --plain-text")
    } else {
        Reach::Anywhere
    };
    let listener = listen(&options.listen, reach).await?;
    let scrapers = match &options.metrics {
        Some(address) => Some(listen(address, Reach::Anywhere).await?),
        None => None,
    };
    // It is held until the process has ended, since a thread may still be writing after we return.
    std::mem::forget(wal::lock(&options.wal_dir)?);
    let storage = Storage {
        directory: options.wal_dir.clone(),
        keep: options.keep,
        max_slot_keep: options.max_slot_keep,
    };
    let relay = Arc::new(Relay::open(storage, policy, options.max_standbys)?);

    let (address, settings) = (listener.local_addr()?, Arc::new(settings));
    let follow = async {
        if relay.timeline().await.is_none() {
            info!("{address} gives only the status until the upstream has been reached");
        }
        let mut upstream = upstream;
        let timeline = upstream.initialise(&relay).await?;
        info!("listening on {address} with WAL of {}", timeline.wal.origin);
        drop(timeline);
        upstream.follow(&relay).await
    };
    if let Some(scrapers) = scrapers {
        tokio::spawn(metrics::serve(scrapers, Arc::clone(&relay)));
    }
    tokio::select! {
        ended = follow => ended?,
        never = downstream::serve(listener, &relay, &settings) => match never {},
        never = relay.tidy_regularly() => match never {},
        never = primary::watch(&relay) => match never {},
        () = reload(hangup, &options, &relay, &settings) => {}
        () = stop.requested() => {}
    }

    // The upstream's slot lets go of what is confirmed, so a slower standby can get that only here.
    tokio::select! {
        () = relay.drain() => {}
        () = tokio::time::sleep(seconds(options.drain_timeout)) => {
            warn!("stopping, though not every standby has all the WAL");
        }
        () = stop.requested() => {}
    }
    relay.close().await
}

fn configure(options: &Options) -> Result<(Policy, Upstream, Settings)> {
    let policy = options.policy()?;
    let conninfo = options.upstream()?;
    let timeouts = Timeouts {
        receive: seconds(options.upstream_timeout),
        shutdown: seconds(options.shutdown_timeout),
    };
    let upstream = Upstream::new(conninfo, options.slot.clone(), options.accept_loss, timeouts);
    let settings = Settings {
        security: Mutex::new(security(options)?),
        login_timeout: seconds(options.login_timeout),
        standby_timeout: seconds(options.standby_timeout),
        max_standbys: options.max_standbys,
        non_voting: NameList::union(&options.non_voting),
    };
    Ok((policy, upstream, settings))
}

fn security(options: &Options) -> Result<Arc<Security>> {
    Security::new(options.password()?.as_deref(), options.certificate_and_key()).map(Arc::new)
}

enum Reach {
    /// With what it would take to go further.
    LoopbackOnly(&'static str),
    Anywhere,
}

async fn listen(address: &str, reach: Reach) -> Result<TcpListener> {
    let bind = async {
        let addresses: Vec<SocketAddr> = match tokio::net::lookup_host(address).await {
            Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => {
                bail!(NeedsOperator("it is not a host and a port".into()))
            }
            addresses => addresses?.collect(),
        };
        if let Reach::LoopbackOnly(remedy) = reach
            && !addresses.iter().all(|address| address.ip().is_loopback())
        {
            bail!(NeedsOperator(format!("it is not loopback, so it needs {remedy}")));
        }
        Ok(TcpListener::bind(&addresses[..]).await?)
    };
    bind.await.with_context(|| format!("cannot listen on {address}"))
}

fn announce(policy: &Policy) {
    info!(policy = ?policy.to_string(), "policy set");
    policy.lint().iter().for_each(|lint| warn!("{lint}"));
}

/// Connections that have logged in are left alone.
async fn reload(mut hangup: Signal, options: &Options, relay: &Relay, settings: &Settings) {
    while hangup.recv().await.is_some() {
        if options.password_file.is_some() || options.certificate_and_key().is_some() {
            match security(options) {
                Ok(security) => {
                    *settings.security.lock() = security;
                    info!("the password and certificate files were read again");
                }
                Err(error) => error!("the password and certificate stay as they are: {error:#}"),
            }
        }
        match options.policy() {
            // Setting it again would leave it unestablished for a while.
            Ok(policy) if policy == relay.rep().policy() => info!("the policy is unchanged"),
            Ok(policy) => {
                relay.rep().set_policy(policy.clone());
                announce(&policy);
            }
            Err(error) => error!("the policy stays as it is: {error:#}"),
        }
    }
}
