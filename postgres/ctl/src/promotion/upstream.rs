//! Who is at the addresses that the standbys stream from, or try to.
//!
//! A standby that is between two attempts to connect shows no sign of its primary. And the name under which a
//! client streams from a member does not say which server that client is. So those addresses are asked.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;
use syncrep::Lsn;
use syncrep_postgres::{ConnInfo, Connection, RELAY_INSTANCE};
use tokio::sync::OnceCell;

use super::identity::Identity;
use crate::session::{self, query_json};

#[derive(Clone)]
pub enum Upstream {
    /// Nothing answers. A server that is cut off from us looks the same.
    Silent,
    Primary {
        system: String,
    },
    Standby(Identity),
    Relay(Relay),
    /// Something answers, and this is why we cannot tell what.
    Unknown(String),
}

#[derive(Clone, Deserialize)]
pub struct Relay {
    #[serde(skip)]
    pub instance: String,
    pub system: Option<String>,
    pub timeline: u32,
    /// `None` if it may have acknowledged more than it can serve.
    pub wal_end: Option<Lsn>,
    /// Whether it has tried every host of its upstream, and found nothing to stream from.
    pub is_upstream_gone: bool,
}

impl Relay {
    pub async fn ask(conninfo: &ConnInfo) -> Result<Self> {
        Self::of(&mut Connection::connect(&conninfo.clone().for_replication()).await?).await
    }

    async fn of(relay: &mut Connection) -> Result<Self> {
        let instance =
            relay.parameter(RELAY_INSTANCE).context("it is no relay, or an older one")?;
        Ok(Self { instance, ..serde_json::from_str(&relay.show("syncrep.status_json").await?)? })
    }
}

/// Asks each address once, however many standbys name it.
pub struct Upstreams {
    /// How long an address may be silent.
    patience: Duration,
    relay_login: Option<ConnInfo>,
    answers: RefCell<HashMap<String, Rc<OnceCell<Upstream>>>>,
}

impl Upstreams {
    pub fn new(patience: Duration, relay_login: Option<ConnInfo>) -> Self {
        Self { patience, relay_login, answers: RefCell::default() }
    }

    /// `login` has the address, with the credentials of the standby that named it.
    pub async fn ask(&self, login: ConnInfo) -> Upstream {
        let answer = Rc::clone(self.answers.borrow_mut().entry(login.server()).or_default());
        answer.get_or_init(|| self.identify(login)).await.clone()
    }

    async fn identify(&self, login: ConnInfo) -> Upstream {
        let login = login.with("target_session_attrs", "any");
        if tokio::time::timeout(self.patience, Connection::ping(&login)).await != Ok(true) {
            return Upstream::Silent;
        }
        let error = match identify(&login).await {
            Ok(upstream) => return upstream,
            Err(error) => error,
        };
        if let Some(relay_login) = &self.relay_login
            && let Ok(relay) = Relay::ask(&relay_login.clone().at(&login)).await
        {
            return Upstream::Relay(relay);
        }
        Upstream::Unknown(format!("{error:#}"))
    }
}

async fn identify(login: &ConnInfo) -> Result<Upstream> {
    let mut server = session::connect(login).await?;
    if server.parameter(RELAY_INSTANCE).is_some() {
        return Relay::of(&mut server).await.map(Upstream::Relay);
    }
    let identity = Identity::of(&mut server).await?;
    Ok(match query_json(&mut server, "SELECT to_json(pg_is_in_recovery())").await? {
        true => Upstream::Standby(identity),
        false => Upstream::Primary { system: identity.system },
    })
}
