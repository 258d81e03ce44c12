//! What SlateDB's tools are told of the WAL, since they cannot reach the log.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use slatedb::manifest::VersionedManifest;
use slatedb::object_store::path::Path;
use slatedb::wal::{WalAdmin, WalError, WalFileRange, WalGc};

/// For `AdminBuilder::with_wal_admin`. A clone then has what was flushed to tables, and no later write. Without this,
/// cloning looks for WAL files in the object store, and fails.
#[derive(Clone, Copy, Debug, Default)]
pub struct TablesOnly;

#[async_trait]
impl WalAdmin for TablesOnly {
    fn garbage_collector(&self, _: &Path) -> Arc<dyn WalGc> {
        Arc::new(Self)
    }

    async fn delete_wal(&self, _: &Path, _dry_run: bool) -> Result<Vec<String>, WalError> {
        Ok(Vec::new())
    }

    async fn is_empty(&self, _: &Path, _after: u64, _last: u64) -> Result<bool, WalError> {
        Ok(true)
    }

    async fn clone_wal(
        &self,
        _from: &Path,
        manifest: VersionedManifest,
        _to: &Path,
    ) -> Result<(u64, u64), WalError> {
        Ok((manifest.replay_after_wal_id(), manifest.replay_after_wal_id()))
    }
}

/// The log trims itself.
#[async_trait]
impl WalGc for TablesOnly {
    async fn collect(
        &self,
        _: Vec<WalFileRange>,
        _: Duration,
        _dry_run: bool,
    ) -> Result<(), WalError> {
        Ok(())
    }
}
