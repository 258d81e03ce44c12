//! A connection whose answers no default of a server, database or role can change.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use syncrep_postgres::{ConnInfo, Connection};

/// They are sent at log-in, since a short timeout would end the session before it could set them. Without a
/// fixed search path, whoever can create a function in the database could have us run it.
const SETTINGS: [&str; 11] = [
    "search_path=pg_catalog,pg_temp",
    "role=none",
    r"default_transaction_isolation=read\ committed",
    "statement_timeout=0",
    "lock_timeout=0",
    "idle_session_timeout=0",
    "idle_in_transaction_session_timeout=0",
    "standard_conforming_strings=on",
    "bytea_output=hex",
    "DateStyle=ISO",
    "jit=off",
];

pub async fn connect(conninfo: &ConnInfo) -> Result<Connection> {
    let ours = SETTINGS.map(|setting| format!("-c {setting}"));
    let options = Vec::from_iter(conninfo.resolved("options").into_iter().chain(ours)).join(" ");
    let mut connection = Connection::connect(&conninfo.clone().with("options", &options)).await?;
    let is_relay = connection.parameter(syncrep_postgres::RELAY_INSTANCE).is_some();
    ensure!(is_relay || connection.major_version() >= 15, "this needs PostgreSQL 15 or later");
    // Earlier versions would refuse a login that names it.
    if !is_relay && connection.major_version() >= 17 {
        connection.query("SET transaction_timeout = 0").await?;
    }
    Ok(connection)
}

/// Runs a query whose one value is JSON.
pub async fn query_json<T: DeserializeOwned>(
    connection: &mut Connection,
    query: &str,
) -> Result<T> {
    let row = connection.query(query).await?;
    serde_json::from_str(&row.parse::<String>(0, "status")?)
        .context("cannot read the server's answer")
}
