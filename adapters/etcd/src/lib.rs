//! Keeps a `syncrep` cluster's record in etcd.
//!
//! ```no_run
//! use syncrep::failover::ClusterRecord;
//! use syncrep_etcd::EtcdStore;
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let store = EtcdStore::connect(["http://127.0.0.1:2379"], "/syncrep/orders", None).await?;
//! ClusterRecord::create(&store, "orders", "ANY 1 (a, b, c)".parse()?).await?;
//! # Ok(()) }
//! ```
//!
//! Building it needs `protoc`.

#![warn(missing_docs, clippy::missing_errors_doc)]

mod endpoints;
mod value;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub use etcd_client;
use etcd_client::ConnectOptions;
use syncrep::failover::Store;

use self::endpoints::Endpoints;

/// A [`Store`] in one key of etcd. Cheap to clone.
///
/// A value of over 1 MiB is split into parts under `KEY/parts/`, since etcd limits a request to 1.5 MiB. So
/// the etcd user needs read and write permission on that prefix too. A call that fails or hangs is retried
/// on the other endpoints, over a new connection and so with a new auth token.
#[derive(Clone, Debug)]
pub struct EtcdStore {
    endpoints: Arc<Endpoints>,
    key: Arc<str>,
}

impl EtcdStore {
    /// Connects to etcd. List every member of the etcd cluster in `endpoints`. `options` has the
    /// credentials and the TLS settings.
    ///
    /// # Errors
    ///
    /// If an endpoint is not a URL that fits the options, two endpoints belong to different etcd clusters,
    /// or no endpoint can read the key.
    pub async fn connect(
        endpoints: impl IntoIterator<Item = impl Into<String>>,
        key: &str,
        options: Option<ConnectOptions>,
    ) -> io::Result<Self> {
        if key.is_empty() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "key: it cannot be empty"));
        }
        let endpoints =
            Endpoints::new(endpoints.into_iter().map(Into::into).collect(), key, options);
        endpoints.check().await?;
        let store = Self { endpoints: Arc::new(endpoints), key: key.into() };
        store.load().await.map(|_| store)
    }
}

impl Store for EtcdStore {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        let read = |client| async move { value::read(client, &self.key).await };
        Ok(self.endpoints.call(read).await?.value)
    }

    async fn compare_and_swap(&self, old: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        // Relaxed: only this one future uses it.
        let has_written = &AtomicBool::new(false);
        let swap = |client: etcd_client::KvClient| async move {
            loop {
                let found = value::read(client.clone(), &self.key).await?;
                if found.value.as_deref() != old {
                    // No value is written twice, so finding `new` means that our write landed and its
                    // answer was lost.
                    return Ok(
                        has_written.load(Ordering::Relaxed) && found.value.as_deref() == Some(new)
                    );
                }
                has_written.store(true, Ordering::Relaxed);
                if value::replace(client.clone(), &self.key, &found, new).await? {
                    return Ok(true);
                }
            }
        };
        self.endpoints.call(swap).await
    }
}
