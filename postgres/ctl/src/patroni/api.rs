//! The documented calls of Patroni's REST API that the hook makes. They block, each for a short time.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use openssl::pkey::PKey;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use syncrep::Lsn;
use ureq::Agent;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, TlsProvider};

use super::config::Config;

/// Our own Patroni may have to ask its store.
const PATIENCE: Duration = Duration::from_secs(10);
/// For calls whose answer we can do without.
const SHORT_PATIENCE: Duration = Duration::from_secs(1);

pub struct Api {
    agent: Agent,
    base: String,
    authorization: Option<String>,
}

/// From `/patroni`.
#[derive(Deserialize)]
pub struct Status {
    #[serde(default)]
    pub role: String,
    pub patroni: About,
}

#[derive(Deserialize)]
pub struct About {
    version: String,
    /// Patroni tells it from 3.2.
    pub name: Option<String>,
}

/// From `/cluster`. A member is listed for as long as its Patroni keeps its key.
#[derive(Deserialize)]
pub struct Listing {
    pub members: Vec<Listed>,
}

#[derive(Deserialize)]
pub struct Listed {
    pub name: String,
    pub role: String,
    pub state: String,
    pub api_url: Option<String>,
    pub host: Option<String>,
    pub port: Option<u16>,
    #[serde(default)]
    tags: Value,
    /// These two may be the word "unknown". Patroni gives the first from 4.1.
    #[serde(default)]
    lsn: Value,
    #[serde(default)]
    lag: Value,
}

/// The last row of `/history`: where a timeline was left, and for which leader.
pub struct Fork {
    pub parent: u32,
    pub at: Lsn,
    /// Patroni leaves it out if a timeline's number was skipped.
    pub leader: Option<String>,
}

impl About {
    /// From version 4, each member keeps a replication slot for each other member, even a lost one.
    pub fn has_member_slots(&self) -> bool {
        self.version.split('.').next().and_then(|it| it.parse::<u32>().ok()) >= Some(4)
    }
}

impl Listed {
    pub fn is_leader(&self) -> bool {
        self.role == "leader"
    }

    /// The lag is behind the position that the last leader stored.
    pub fn position_and_lag(&self) -> Option<(Lsn, u64)> {
        self.lsn.as_str()?.parse().ok().zip(self.lag.as_u64())
    }

    /// 0 if it may not lead.
    pub fn priority(&self) -> i64 {
        let priority = &self.tags["failover_priority"];
        let priority = priority.as_i64().or_else(|| priority.as_str()?.parse().ok()).unwrap_or(1);
        match &self.tags["nofailover"] {
            Value::Null => priority.max(0),
            Value::Bool(false) => priority.max(1),
            _ => 0,
        }
    }
}

impl Api {
    pub fn new(config: &Config) -> Result<Self> {
        let address =
            config.get("restapi.connect_address").or_else(|| config.get("restapi.listen"));
        let address =
            address.context("found no restapi.listen: give the path of Patroni's configuration")?;
        let scheme = if config.get("restapi.certfile").is_some() { "https" } else { "http" };
        let credentials = ["ctl", "restapi"].into_iter().find_map(|section| {
            let part = |key| config.get(&format!("{section}.authentication.{key}"));
            Some(format!("{}:{}", part("username")?, part("password")?))
        });
        let agent = Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(PATIENCE))
            .tls_config(tls(config)?)
            .build();
        Ok(Self {
            agent: agent.into(),
            base: format!("{scheme}://{address}"),
            authorization: credentials
                .map(|it| format!("Basic {}", openssl::base64::encode_block(it.as_bytes()))),
        })
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let get = || -> Result<T> {
            let mut response = self.agent.get(format!("{}{path}", self.base)).call()?;
            ensure!(response.status().is_success(), "it answers {}", response.status());
            Ok(serde_json::from_str(&response.body_mut().read_to_string()?)?)
        };
        get().with_context(|| format!("cannot get {path} from Patroni at {}", self.base))
    }

    pub fn last_fork(&self) -> Result<Option<Fork>> {
        let history: Vec<Value> = self.get("/history")?;
        let fork = |row: &Value| {
            let (parent, at) = (row[0].as_u64()?.try_into().ok()?, Lsn::new(row[1].as_u64()?));
            Some(Fork { parent, at, leader: row[4].as_str().map(String::from) })
        };
        history.last().map(|row| fork(row).context("cannot read Patroni's history")).transpose()
    }

    /// How far our replay is behind the position that the last leader stored. `/replica` only says whether that is
    /// within a limit, so this searches. `None` if we fail that check for another reason, such as `noloadbalance`.
    pub fn own_lag(&self) -> Result<Option<u64>> {
        let is_within = |lag: u64| -> Result<bool> {
            Ok(self
                .agent
                .get(format!("{}/replica?lag={lag}", self.base))
                .call()?
                .status()
                .is_success())
        };
        let (mut low, mut high) = (0, 1 << 48);
        if is_within(low)? {
            return Ok(Some(0));
        } else if !is_within(high)? {
            return Ok(None);
        }
        while high - low > 1 {
            let middle = u64::midpoint(low, high);
            *(if is_within(middle)? { &mut high } else { &mut low }) = middle;
        }
        Ok(Some(high))
    }

    /// Whether that member's Patroni has just given up the leader key of its own accord.
    pub fn has_stepped_down(&self, member: &Listed) -> bool {
        let status = || -> Option<Status> {
            let request = self
                .agent
                .get(member.api_url.as_ref()?)
                .config()
                .timeout_global(Some(SHORT_PATIENCE));
            serde_json::from_str(&request.build().call().ok()?.body_mut().read_to_string().ok()?)
                .ok()
        };
        status().is_some_and(|status| status.role == "demoted")
    }

    pub fn patch_config(&self, patch: &Value) -> Result<()> {
        let mut request = self.agent.patch(format!("{}/config", self.base));
        if let Some(authorization) = &self.authorization {
            request = request.header("Authorization", authorization);
        }
        let status = request.send(patch.to_string())?.status();
        ensure!(status.is_success(), "Patroni answers {status} to PATCH /config");
        Ok(())
    }

    /// Patroni answers only once the failover is over, which it cannot be while the hook runs.
    pub fn request_failover(&self, candidate: &str) {
        let mut request = self.agent.post(format!("{}/failover", self.base));
        if let Some(authorization) = &self.authorization {
            request = request.header("Authorization", authorization);
        }
        let request = request.config().timeout_global(Some(SHORT_PATIENCE)).build();
        let _ = request.send(json!({ "candidate": candidate }).to_string());
    }
}

/// As `patronictl` takes it.
fn tls(config: &Config) -> Result<TlsConfig> {
    let read = |path: &str| fs::read(path).with_context(|| format!("cannot read {path:?}"));
    let certificates = |path: &str| -> Result<Vec<Certificate<'static>>> {
        let items = ureq::tls::parse_pem(&read(path)?).collect::<Result<Vec<_>, _>>()?;
        Ok(items
            .into_iter()
            .filter_map(|item| if let PemItem::Certificate(it) = item { Some(it) } else { None })
            .collect())
    };
    let roots = match config.get("ctl.cacert").or_else(|| config.get("restapi.cafile")) {
        Some(path) => RootCerts::Specific(Arc::new(certificates(&path)?)),
        None => RootCerts::PlatformVerifier,
    };
    let identity = |path: String| -> Result<ClientCert> {
        let key = read(&config.get("ctl.keyfile").unwrap_or(path.clone()))?;
        let password = config.get("ctl.keyfile_password").unwrap_or_default();
        let key = PKey::private_key_from_pem_passphrase(&key, password.as_bytes())
            .context("cannot read ctl.keyfile")?;
        Ok(ClientCert::new_with_certs(
            &certificates(&path)?,
            PrivateKey::from_pem(&key.private_key_to_pem_pkcs8()?)?,
        ))
    };
    let is_insecure = config
        .get("ctl.insecure")
        .is_some_and(|it| ["true", "yes", "on", "1"].contains(&&*it.to_lowercase()));
    Ok(TlsConfig::builder()
        .provider(TlsProvider::NativeTls)
        .root_certs(roots)
        .client_cert(config.get("ctl.certfile").map(identity).transpose()?)
        .disable_verification(is_insecure)
        .build())
}
