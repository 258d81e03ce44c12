//! Reads the arguments that several commands take.

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use syncrep::Policy;
use syncrep_postgres::{ConnInfo, policy_text};
use syncrep_votes::NameList;

/// A mistake in the arguments that only shows once they are put to use.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WrongUsage(pub String);

fn wrong_usage(error: anyhow::Error) -> anyhow::Error {
    WrongUsage(format!("{error:#}")).into()
}

pub fn policy(argument: &str) -> Result<Policy> {
    if is_conninfo(argument) {
        Err(WrongUsage("expected a policy, but found a connection string".into()))?;
    }
    policy_text::parse(argument).map_err(wrong_usage)
}

pub fn policy_file(path: &Path) -> Result<Policy> {
    policy_text::read(path).map_err(wrong_usage)
}

/// One standby's name.
pub fn name(argument: &str) -> Result<String, String> {
    let names = NameList::from_argument(argument)?;
    names.iter().exactly_one().map(String::from).map_err(|_| "expected one name".into())
}

pub fn conninfo(argument: &str) -> Result<ConnInfo> {
    let info = ConnInfo::parse(argument).map_err(|error| WrongUsage(error.to_string()))?;
    Ok(info.or("fallback_application_name", "syncrepctl").with("client_encoding", "UTF8"))
}

/// A policy has `=` only inside quotes or a comment, or in lines of `postgresql.conf`.
pub fn is_conninfo(argument: &str) -> bool {
    let is_setting = |line: &str| {
        let line = line.trim_start().to_ascii_lowercase();
        line.starts_with("synchronous_standby_names") || line.starts_with("syncrep.")
    };
    let is_key =
        |key: &str| key.trim().chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    let has_key = argument.split_once('=').is_some_and(|(key, _)| is_key(key));
    !argument.lines().any(is_setting) && (argument.contains("://") || has_key)
}
