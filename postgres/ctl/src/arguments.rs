//! Reads the arguments that several commands take, and keeps their passwords out of messages.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use syncrep::Policy;
use syncrep_postgres::{ConnInfo, policy_text};

/// A mistake in the arguments that only shows once they are put to use.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WrongUsage(pub String);

/// A policy, or the name of a file that has one.
pub fn policy(argument: &str) -> Result<Policy> {
    if is_conninfo(argument) {
        Err(WrongUsage("expected a policy or a file, but found a connection string".into()))?;
    }
    Ok(policy_text::read_or_parse(argument).map_err(|error| WrongUsage(format!("{error:#}")))?)
}

pub fn conninfo(argument: &str) -> Result<ConnInfo> {
    let info = ConnInfo::parse(argument).map_err(|error| WrongUsage(error.to_string()))?;
    Ok(info.or("fallback_application_name", "syncrepctl").or("client_encoding", "UTF8"))
}

/// A policy has `=` only inside quotes or a comment, or after the name of its setting.
pub fn is_conninfo(argument: &str) -> bool {
    let argument = argument.trim_start();
    let is_key = |key: &str| {
        key.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
            && !["synchronous_standby_names", "shared_preload_libraries"]
                .contains(&&*key.to_ascii_lowercase())
    };
    let has_key = argument.split_once('=').is_some_and(|(key, _)| is_key(key.trim_end()));
    argument.contains("://") || (has_key && !Path::new(argument).is_file())
}

/// A message may quote an argument that was in the wrong place, or the value of an option.
pub fn without_passwords(mut message: String, arguments: &[OsString]) -> String {
    for argument in arguments.iter().map(|argument| argument.to_string_lossy()) {
        let option = argument.split_once('=').filter(|(name, _)| name.starts_with("--"));
        let value = option.map_or(&*argument, |(_, value)| value);
        let has_user_info = value.split_once(':').is_some_and(|(_, rest)| rest.contains('@'));
        if (value.contains("password") && value.contains('='))
            || value.contains("://")
            || has_user_info
        {
            let quoted = format!("{value:?}");
            message = message.replace(&quoted, "\"...\"").replace(value, "...");
        }
    }
    message
}
