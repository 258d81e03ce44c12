//! How clients are treated.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use syncrep_votes::NameList;

use super::handshake::Security;

pub struct Settings {
    /// Replaced when its files are read again.
    pub security: Mutex<Arc<Security>>,
    pub login_timeout: Duration,
    pub standby_timeout: Duration,
    pub max_standbys: usize,
    pub non_voting: NameList,
}

impl Settings {
    /// Outside a stream there are no pings, so this is how a client that has vanished is noticed.
    pub(super) async fn patiently<T>(
        &self,
        exchange: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        match self.standby_timeout {
            Duration::ZERO => exchange.await,
            limit => {
                tokio::time::timeout(limit, exchange).await.context("the client went silent")?
            }
        }
    }
}
