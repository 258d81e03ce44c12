//! What tells one running server from another, whatever names and addresses it has.

use anyhow::Result;
use serde::Deserialize;
use syncrep_postgres::Connection;

use crate::session::query_json;

const IDENTITY: &str = "SELECT json_build_object('system', system_identifier::text,
    'started_at', extract(epoch FROM pg_postmaster_start_time())::text) FROM pg_control_system()";

#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
pub struct Identity {
    pub system: String,
    /// To the microsecond, which tells two servers of one system apart.
    started_at: String,
}

impl Identity {
    pub async fn of(server: &mut Connection) -> Result<Self> {
        query_json(server, IDENTITY).await
    }
}
