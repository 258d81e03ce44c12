//! The one thing that a failover needs from outside.

use std::io;
use std::sync::Arc;

/// One durable value with compare-and-swap: a key in etcd, a Kubernetes object, a row, or a
/// [file](super::FileStore).
///
/// Calls must be linearizable: each takes effect at one moment, in an order that all nodes agree on. So a
/// load may not come from a cache, or from a replica that lags. The library never writes the same value
/// twice, so there is no ABA problem: comparing values is as good as comparing revisions. For the same
/// reason, a swap whose outcome is in doubt has succeeded if a load returns its new value.
///
/// A swap that fails with an error, or whose future is dropped, may still take effect later.
pub trait Store: Send + Sync {
    /// The value, or `None` if there has never been one. The returned value must already be durable.
    fn load(&self) -> impl Future<Output = io::Result<Option<Vec<u8>>>> + Send;

    /// Durably replaces the value with `new`, if it is still `old`. Returns whether it did.
    fn compare_and_swap(
        &self,
        old: Option<&[u8]>,
        new: &[u8],
    ) -> impl Future<Output = io::Result<bool>> + Send;
}

impl<S: Store> Store for Arc<S> {
    fn load(&self) -> impl Future<Output = io::Result<Option<Vec<u8>>>> + Send {
        S::load(self)
    }

    fn compare_and_swap(
        &self,
        old: Option<&[u8]>,
        new: &[u8],
    ) -> impl Future<Output = io::Result<bool>> + Send {
        S::compare_and_swap(self, old, new)
    }
}
