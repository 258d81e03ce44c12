//! A connection's settings. libpq reads them, and fills in the rest when it connects.

use std::ffi::CString;
use std::fmt;

use crate::error::{Error, one_line};
use crate::libpq;

const HOST_LISTS: [&str; 3] = ["host", "hostaddr", "port"];

/// The options of a connection string or URI.
#[derive(Clone)]
pub struct ConnInfo(pub(crate) Vec<(String, String)>);

impl ConnInfo {
    /// Two defaults differ from libpq's, unless a service is named. The host is `localhost`, since
    /// where the socket is depends on how the server was built. And each host gets ten seconds.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let pairs = CString::new(text)
            .map_err(|_| "there is a NUL character".to_owned())
            .and_then(|text| libpq::parse(&text));
        let mut info =
            Self(pairs.map_err(|message| Error::Settings(without_quotations(&message, text)))?);
        info.check_for_stray_password(text).map_err(Error::Settings)?;

        let is_set = |info: &Self, key, variable| {
            info.get(key).is_some() || std::env::var_os(variable).is_some_and(|it| !it.is_empty())
        };
        if !is_set(&info, "service", "PGSERVICE") {
            if !is_set(&info, "host", "PGHOST") && !is_set(&info, "hostaddr", "PGHOSTADDR") {
                info = info.with("host", "localhost");
            }
            if !is_set(&info, "connect_timeout", "PGCONNECT_TIMEOUT") {
                info = info.with("connect_timeout", "10");
            }
        }
        Ok(info)
    }

    /// A mistake can put a password into another option, whose value libpq or the server would
    /// then quote in an error.
    fn check_for_stray_password(&self, text: &str) -> Result<(), String> {
        let uri = ["postgres://", "postgresql://"].iter().find_map(|it| text.strip_prefix(it));
        let before_query = uri.and_then(|uri| uri.split('?').next()).unwrap_or_default();
        if before_query.split_once(['@', '/']).is_some_and(|(_, rest)| rest.contains('@')) {
            return Err("in a URI, write an @ in a name or password as %40, and a / as %2F".into());
        }
        for (key, value) in self.0.iter().filter(|(key, _)| !key.ends_with("password")) {
            if key != "options" && value.contains("password=") {
                return Err(format!("the value of {key} runs into a password: is it empty?"));
            }
            if key == "port" && !value.chars().all(|c| c.is_ascii_digit() || ", ".contains(c)) {
                return Err("the port is not a number".into());
            }
        }
        Ok(())
    }

    /// For physical replication. As for a standby, `.pgpass` is searched for `replication`, whatever `dbname` says.
    #[must_use]
    pub fn for_replication(self) -> Self {
        self.with("dbname", "replication").with("replication", "true")
    }

    /// Sets an option.
    #[must_use]
    pub fn with(mut self, key: &str, value: &str) -> Self {
        self.0.retain(|(other, _)| other != key);
        self.0.push((key.into(), value.into()));
        self
    }

    /// Sets an option, unless the string has it.
    #[must_use]
    pub fn or(self, key: &str, value: &str) -> Self {
        if self.get(key).is_some() { self } else { self.with(key, value) }
    }

    /// The value that the string, the environment or a service file gives to an option.
    pub fn resolved(&self, key: &str) -> Option<String> {
        Self(libpq::resolve(&self.0)).get(key).map(String::from)
    }

    /// These settings once for each of their hosts, in order.
    pub fn hosts(&self) -> Vec<Self> {
        let resolved = Self(libpq::resolve(&self.0));
        let lists =
            HOST_LISTS.map(|key| Vec::from_iter(resolved.get(key).unwrap_or("").split(',')));
        // One port serves for all hosts.
        let item =
            |list: &Vec<&str>, index: usize| list.get(index).unwrap_or(&list[0]).trim().into();
        let only = |index| self.clone().with_only(lists.each_ref().map(|list| item(list, index)));
        (0..lists[0].len().max(lists[1].len())).map(only).collect()
    }

    /// These settings, for the hosts of `other`.
    #[must_use]
    pub fn at(self, other: &Self) -> Self {
        self.with_only(HOST_LISTS.map(|key| other.get(key).unwrap_or_default().into()))
    }

    /// The host and port, for people to read.
    pub fn server(&self) -> String {
        let host = self.get("host").or(self.get("hostaddr")).unwrap_or("localhost");
        format!("{} port {}", one_line(host), self.get("port").unwrap_or("5432"))
    }

    pub(crate) fn with_only(self, server: [String; 3]) -> Self {
        HOST_LISTS.iter().zip(server).fold(self, |info, (key, value)| info.with(key, &value))
    }

    /// The value that the string itself gives to an option.
    pub fn get(&self, key: &str) -> Option<&str> {
        let value = self.0.iter().find(|(other, _)| other == key).map(|(_, value)| value.as_str());
        value.filter(|value| !value.is_empty())
    }
}

/// Only the keys, since a value may be a password.
impl fmt::Debug for ConnInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.iter().map(|(key, _)| key)).finish()
    }
}

/// libpq quotes the part of `text` that it could not read, which may be part of a password. An
/// unknown option is still named if it is a plain word, and no password comes before it.
fn without_quotations(message: &str, text: &str) -> String {
    let unknown_option = ["invalid connection option", "invalid URI query parameter"];
    let quoted = message.split_once('"').and_then(|(_, rest)| rest.rsplit_once('"'));
    let is_harmless = quoted.is_some_and(|(word, _)| {
        word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && text.rsplit_once(word).is_some_and(|(before, _)| !before.contains("password"))
    });
    if message.starts_with("missing \"=\" after") {
        "expected key=value; a value with spaces needs single quotes".into()
    } else if is_harmless && unknown_option.iter().any(|start| message.starts_with(start)) {
        one_line(message)
    } else {
        one_line(message.split('"').next().unwrap_or_default()).trim_end_matches(':').into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_name_the_cause_and_not_the_password() {
        for (text, cause) in [
            ("password=my secret port=1", "single quotes"),
            ("password='secret", "unterminated"),
            ("hots=a", "\"hots\""),
            ("postgres://me:secret@[::1/db", "end of string"),
            ("postgres://me:secret%zz@host", "percent-encoded"),
            ("password=secret\0", "NUL"),
        ] {
            let error = ConnInfo::parse(text).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("secret"), "{error}");
        }
        assert!(!format!("{:?}", ConnInfo::parse("password=secret")).contains("secret"));
    }

    #[test]
    fn each_host_has_its_own_port_or_the_only_one() {
        let hosts = |text| {
            Vec::from_iter(ConnInfo::parse(text).unwrap().hosts().iter().map(ConnInfo::server))
        };
        assert_eq!(hosts("postgres://a:1,b:2"), ["a port 1", "b port 2"]);
        assert_eq!(hosts("host=a,b port=3"), ["a port 3", "b port 3"]);
    }
}
