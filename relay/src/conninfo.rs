//! Connection strings as libpq reads them: `key=value` pairs or a URI, and then `PG*` variables.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

/// No `Debug`: it holds a password.
pub struct ConnInfo {
    /// A name, an address, or the directory of a Unix socket.
    pub host: String,
    pub address: Option<String>,
    pub port: u16,
    pub user: String,
    pub password: Option<String>,
    pub application_name: String,
    pub options: Option<String>,
    pub timeout: Duration,
    pub ssl_mode: SslMode,
    pub ssl_root_cert: Option<PathBuf>,
    pub ssl_cert_and_key: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// Options that mean nothing here. `pg_basebackup -R` writes many of them.
const IGNORED: &[&str] = &[
    "client_encoding",
    "dbname",
    "gssdelegation",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "krbsrvname",
    "load_balance_hosts",
    "passfile",
    "replication",
    "sslcompression",
    "sslnegotiation",
    "sslsni",
    "target_session_attrs",
    "tcp_user_timeout",
];

/// Options that we honour only with these values. To ignore another would be to connect with less
/// protection than was asked for.
const LIMITED: &[(&str, &[&str])] = &[
    ("channel_binding", &["disable", "prefer"]),
    ("gssencmode", &["disable", "prefer"]),
    ("ssl_min_protocol_version", &["TLSv1", "TLSv1.1", "TLSv1.2"]),
    ("sslcertmode", &["allow"]),
];

type Pairs = BTreeMap<String, String>;

impl ConnInfo {
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_with(text, |name| std::env::var(name).ok()).context("bad connection string")
    }

    fn parse_with(text: &str, environment: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let text = text.trim();
        let uri = text.strip_prefix("postgresql://").or_else(|| text.strip_prefix("postgres://"));
        let mut pairs = uri.map_or_else(|| keyword_pairs(text), uri_pairs)?;
        pairs.retain(|key, value| !value.is_empty() && !IGNORED.contains(&key.as_str()));
        let mut take = |key: &str| {
            let variable = match key {
                "application_name" => "PGAPPNAME".to_owned(),
                "channel_binding" => "PGCHANNELBINDING".to_owned(),
                key => format!("PG{}", key.to_uppercase()),
            };
            pairs.remove(key).or_else(|| environment(&variable)).filter(|value| !value.is_empty())
        };

        for (key, allowed) in LIMITED {
            if let Some(value) = take(key).filter(|value| !allowed.contains(&value.as_str())) {
                bail!("{key}={value:?} is not supported");
            }
        }
        let (host, address) = (take("host"), take("hostaddr"));
        let host = host.or_else(|| address.clone()).unwrap_or_else(|| "localhost".into());
        ensure!(!host.contains(','), "only one host can be given");
        let seconds = take("connect_timeout").map(|text| text.parse()).transpose();
        let seconds = seconds.context("connect_timeout is not a number of seconds")?;
        let info = Self {
            host,
            address,
            port: take("port").map_or(Ok(5432), |text| text.parse()).context("bad port")?,
            user: take("user").or_else(|| environment("USER")).unwrap_or_else(|| "postgres".into()),
            password: take("password"),
            application_name: (take("application_name").or(take("fallback_application_name")))
                .unwrap_or_else(|| "syncrep_relay".into()),
            options: take("options"),
            timeout: Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(10)),
            ssl_mode: match take("sslmode").as_deref() {
                Some("disable") => SslMode::Disable,
                Some("allow" | "prefer") | None => SslMode::Prefer,
                Some("require") => SslMode::Require,
                Some("verify-ca") => SslMode::VerifyCa,
                Some("verify-full") => SslMode::VerifyFull,
                Some(other) => bail!("{other:?} is not an sslmode"),
            },
            ssl_root_cert: take("sslrootcert").map(PathBuf::from),
            ssl_cert_and_key: match (take("sslcert"), take("sslkey")) {
                (Some(cert), Some(key)) => Some((cert.into(), key.into())),
                (None, None) => None,
                _ => bail!("sslcert and sslkey go together"),
            },
        };
        if let Some(key) = pairs.keys().next() {
            bail!("the option {key:?} is not supported");
        }
        let has_roots = info.ssl_mode < SslMode::VerifyCa || info.ssl_root_cert.is_some();
        ensure!(has_roots, "this sslmode needs sslrootcert");
        Ok(info)
    }
}

/// Errors quote no text, since any of it may be part of a password.
fn keyword_pairs(mut text: &str) -> Result<Pairs> {
    let mut pairs = Pairs::new();
    while !text.is_empty() {
        let split = text.split_once('=').map(|(key, rest)| (key.trim_end(), rest.trim_start()));
        let (key, rest) = (split.filter(|(key, _)| !key.contains(char::is_whitespace)))
            .context("expected key=value; a value with spaces needs single quotes")?;
        let quoted = rest.strip_prefix('\'');
        let (mut chars, mut value) = (quoted.unwrap_or(rest).chars(), String::new());
        loop {
            match (chars.next(), quoted) {
                (Some('\\'), _) => value.extend(chars.next()),
                (Some('\''), Some(_)) | (None, None) => break,
                (Some(space), None) if space.is_ascii_whitespace() => break,
                (Some(other), _) => value.push(other),
                (None, Some(_)) => bail!("a single quote is never closed"),
            }
        }
        pairs.insert(key.to_owned(), value);
        text = chars.as_str().trim_start();
    }
    Ok(pairs)
}

/// `[user[:password]@][host][:port][/database][?key=value&…]`
fn uri_pairs(uri: &str) -> Result<Pairs> {
    let (location, query) = uri.split_once('?').unwrap_or((uri, ""));
    let authority = location.split('/').next().unwrap_or_default();
    let (login, server) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let split = server.rsplit_once(':').filter(|_| !server.ends_with(']'));
    let (host, port) = split.unwrap_or((server, ""));
    let host = host.trim_start_matches('[').trim_end_matches(']');

    let named = [("user", user), ("password", password), ("host", host), ("port", port)].map(Some);
    let query = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('='));
    let decode = |pair: Option<(&str, &str)>| {
        let (key, value) = pair.context("expected key=value after the question mark")?;
        let value = percent_encoding::percent_decode_str(value).decode_utf8()?;
        Ok((key.to_owned(), value.into_owned()))
    };
    named.into_iter().chain(query).map(decode).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<ConnInfo> {
        ConnInfo::parse_with(text, |name| (name == "PGPASSWORD").then(|| "from env".into()))
    }

    #[test]
    fn every_spelling_reads_alike() {
        for text in [
            r"host=::1 port=6000 user=me password='a b\'@' application_name=r",
            "  host = '::1'\tport=1 port=6000\nuser=me password=a\\ b\\'@ application_name=r\r\n",
            "postgresql://me:a%20b'%40@[::1]:6000/db?application_name=r",
            "postgres://[::1]?user=me&password=a%20b'@&port=6000&fallback_application_name=r",
            r"user=me passfile='/x/.pgpass' channel_binding=prefer hostaddr=::1 port=6000 password='a b\'@'
              sslmode=prefer sslcompression=0 gssencmode=prefer target_session_attrs=any application_name=r",
        ] {
            let ConnInfo { host, port, user, password, application_name, .. } =
                parse(text).unwrap();
            assert_eq!(
                [host, user, password.unwrap(), application_name],
                ["::1", "me", "a b'@", "r"]
            );
            assert_eq!(port, 6000);
        }
        assert_eq!(parse("").unwrap().password.as_deref(), Some("from env"));
    }

    #[test]
    fn errors_name_the_cause_and_not_the_password() {
        for (text, cause) in [
            ("password=my secret port=1", "single quotes"),
            ("password='secret", "never closed"),
            ("hots=a", "\"hots\" is not supported"),
            ("port=99999", "bad port"),
            ("host=a,b", "one host"),
            ("sslmode=verify-full", "needs sslrootcert"),
            ("channel_binding=require", "not supported"),
        ] {
            let error = parse(text).err().unwrap().to_string();
            assert!(error.contains(cause) && !error.contains("secret"), "{error}");
        }
    }
}
