//! What the hook needs from Patroni's own configuration: where its API is, and the credentials.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde_json::Value;
use syncrep_postgres::ConnInfo;

/// What Patroni passes to libpq from `postgresql.authentication`, apart from the user's name.
const LOGIN_OPTIONS: [&str; 11] = [
    "password",
    "sslmode",
    "sslcert",
    "sslkey",
    "sslpassword",
    "sslrootcert",
    "sslcrl",
    "sslcrldir",
    "gssencmode",
    "channel_binding",
    "sslnegotiation",
];

pub struct Config {
    /// The later ones count for more.
    documents: Vec<Value>,
    variables: HashMap<String, String>,
}

impl Config {
    /// `path` is a file, or a directory of them, as Patroni takes it.
    pub fn read(path: Option<&Path>) -> Result<Self> {
        let variables = patronis_variables();
        let documents = match path {
            Some(path) => read_documents(path).with_context(|| format!("cannot read {path:?}"))?,
            None => variables
                .get("PATRONI_CONFIGURATION")
                .iter()
                .map(|text| parse(text))
                .try_collect()?,
        };
        Ok(Self { documents, variables })
    }

    /// `path` is as in `restapi.listen`.
    pub fn get(&self, path: &str) -> Option<String> {
        let variable =
            path.replace("postgresql.authentication.", "").replace("authentication.", "");
        let variable = format!("PATRONI_{}", variable.replace('.', "_").to_uppercase());
        let pointer = format!("/{}", path.replace('.', "/"));
        let in_file = || match self.documents.iter().rev().find_map(|it| it.pointer(&pointer))? {
            Value::Null => None,
            Value::String(text) => Some(text.clone()),
            other => Some(other.to_string()),
        };
        self.variables.get(&variable).cloned().or_else(in_file).filter(|value| !value.is_empty())
    }

    /// Patroni's superuser, at no host yet.
    pub fn login(&self) -> Result<ConnInfo> {
        let of_superuser =
            |key: &str| self.get(&format!("postgresql.authentication.superuser.{key}"));
        let database = self.get("postgresql.database").unwrap_or("postgres".into());
        let options = LOGIN_OPTIONS.into_iter().filter_map(|key| Some((key, of_superuser(key)?)));
        let options = options.chain(of_superuser("username").map(|name| ("user", name)));
        let login = crate::arguments::conninfo("")?.with("dbname", &database);
        Ok(options.fold(login, |login, (key, value)| login.with(key, &value)))
    }
}

/// Patroni takes its variables out of the environment that it passes on. Linux still shows them as they were when it
/// started.
fn patronis_variables() -> HashMap<String, String> {
    let of_parent = fs::read(format!("/proc/{}/environ", std::os::unix::process::parent_id()));
    let of_parent = String::from_utf8_lossy(&of_parent.unwrap_or_default()).into_owned();
    let of_parent = of_parent.split('\0').filter_map(|it| it.split_once('='));
    let own = std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let all = of_parent.map(|(name, value)| (name.to_owned(), value.to_owned())).chain(own);
    all.filter(|(name, value)| name.starts_with("PATRONI_") && !value.is_empty()).collect()
}

fn read_documents(path: &Path) -> Result<Vec<Value>> {
    let mut files = vec![path.to_owned()];
    if path.is_dir() {
        files = fs::read_dir(path)?.map_ok(|entry| entry.path()).try_collect()?;
        files.retain(|file| file.extension().is_some_and(|it| it == "yml" || it == "yaml"));
        files.sort();
    }
    files.iter().map(|file| parse(&fs::read_to_string(file)?)).collect()
}

fn parse(text: &str) -> Result<Value> {
    let document: Value = serde_yaml_ng::from_str(text.trim_start_matches('\u{feff}'))?;
    ensure!(document.is_object(), "it is not a configuration of Patroni");
    Ok(document)
}
