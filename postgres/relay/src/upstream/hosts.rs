//! Tries each of the upstream's hosts.
//!
//! libpq stops at the first that refuses the login, even if that is a standby and the primary comes next.

use syncrep_postgres::{ConnInfo, Connection, Error};

/// What libpq says of a host that is no primary, or that has had all its time to answer.
const NO_PRIMARY: [&str; 3] =
    ["server is in hot standby mode", "session is read-only", "timeout expired"];

pub struct Hosts {
    conninfo: ConnInfo,
    /// Which is tried first, counting round and round.
    first: usize,
}

pub struct Failure {
    pub error: Error,
    /// Whether a server answered that is not known to be a standby.
    pub may_have_primary: bool,
}

impl Hosts {
    pub fn new(conninfo: ConnInfo) -> Self {
        Self { conninfo, first: 0 }
    }

    pub async fn connect(&self) -> Result<Connection, Failure> {
        let mut hosts = self.conninfo.hosts();
        let count = hosts.len();
        hosts.rotate_left(self.first % count);
        // These two choose among the hosts, which only libpq can do.
        let is = |key, value| self.conninfo.resolved(key).as_deref() == Some(value);
        let has_preference =
            is("target_session_attrs", "prefer-standby") || is("load_balance_hosts", "random");
        if has_preference
            && self.first == 0
            && let Ok(connection) = Connection::connect(&self.conninfo).await
        {
            return Ok(connection);
        }
        let (mut reasons, mut may_have_primary) = (Vec::new(), false);
        for host in if count > 1 { hosts } else { vec![self.conninfo.clone()] } {
            let why = match Connection::connect(&host).await {
                Ok(connection) => return Ok(connection),
                Err(Error::Connection(why)) => why,
                Err(error) => return Err(Failure { error, may_have_primary: true }),
            };
            may_have_primary = may_have_primary
                || (!NO_PRIMARY.iter().any(|words| why.contains(words))
                    && Connection::ping(&host).await);
            reasons.push(why);
        }
        Err(Failure { error: Error::Connection(reasons.join("; ")), may_have_primary })
    }

    /// Makes the next connection start with the next host. Returns `false` if there is only one.
    pub fn prefer_another(&mut self) -> bool {
        self.first += 1;
        self.conninfo.hosts().len() > 1
    }
}
