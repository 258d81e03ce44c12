//! The database in the object store, and whether it is the one that the log belongs to.
//!
//! The log is trimmed on the word of the database's manifest, so a wrong path would destroy writes. SlateDB has no
//! identity for a database, so the log's own id is stored beside the manifest.

use std::sync::Arc;

use futures_util::TryStreamExt;
use slatedb::admin::Admin;
use slatedb::manifest::VersionedManifest;
use slatedb::object_store::path::Path;
use slatedb::object_store::{self, ObjectStore, ObjectStoreExt, PutMode, PutPayload};

use crate::error::Error;
use crate::record::{Binding, Record};
use crate::unflushed::Unflushed;

#[derive(Clone)]
pub struct Database {
    pub path: Path,
    pub store: Arc<dyn ObjectStore>,
}

/// Refuses tables that end on a write which the log never had. Another writer reuses our sequence numbers, but not at
/// the same time of day. `log` must have every batch that our own writers can have flushed.
pub fn check_last_flush(manifest: &VersionedManifest, log: &Unflushed) -> Result<(), Error> {
    let (seq, time) = (manifest.last_l0_seq(), manifest.last_l0_clock_tick());
    let is_ours =
        seq <= log.flushed_seq || log.batches.iter().any(|it| (it.seq, it.time) == (seq, time));
    if is_ours { Ok(()) } else { Err(Error::ForeignWriter) }
}

impl Database {
    pub async fn manifest(&self) -> Result<Option<VersionedManifest>, Error> {
        let admin = Admin::builder(self.path.clone(), Arc::clone(&self.store)).build();
        Ok(admin.read_manifest(None).await?)
    }

    /// The log that it belongs to.
    pub async fn owner(&self) -> Result<Option<Binding>, Error> {
        let bytes = match self.store.get(&self.owner_file()).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            found => found?.bytes().await?,
        };
        match Record::decode(&bytes) {
            Ok(Record::Bound(binding)) if binding.path == self.path.as_ref().as_bytes() => {
                Ok(Some(binding))
            }
            _ => Err(self.is_not_ours()),
        }
    }

    /// Fails if it has one already.
    pub async fn set_owner(&self, binding: Binding) -> Result<(), Error> {
        let bytes = Record::Bound(binding).encode();
        self.store.put_opts(&self.owner_file(), bytes.into(), PutMode::Create.into()).await?;
        Ok(())
    }

    fn owner_file(&self) -> Path {
        self.path.clone().join("syncrep")
    }

    pub fn is_not_ours(&self) -> Error {
        Error::WrongDatabase { path: self.path.to_string() }
    }

    /// The last writer's, unless the tables lack writes that the log has dropped.
    pub async fn epoch(&self, log: &Unflushed) -> Result<u64, Error> {
        let manifest = self.manifest().await?;
        if manifest.is_none() && !log.batches.is_empty() {
            return Err(self.is_not_ours());
        }
        let (epoch, has) = manifest.map_or((0, 0), |it| (it.writer_epoch(), it.last_l0_seq()));
        let trimmed = log.flushed_seq;
        if has < trimmed { Err(Error::DatabaseBehind { has, trimmed }) } else { Ok(epoch) }
    }

    /// A plain `Db::open` takes SlateDB's own WAL, where it starts with an empty file. This refuses rows in any file
    /// after `flushed_id`, and returns the id of the last file.
    pub async fn check_own_wal(&self, flushed_id: u64) -> Result<Option<u64>, Error> {
        let (mut files, mut last) = (self.store.list(Some(&self.path.clone().join("wal"))), None);
        while let Some(file) = files.try_next().await? {
            let id = file.location.filename().and_then(|it| it.strip_suffix(".sst")?.parse().ok());
            if id > Some(flushed_id) && file.size > 0 {
                return Err(Error::ForeignWriter);
            }
            last = last.max(id);
        }
        Ok(last)
    }

    /// A plain writer goes on acknowledging writes until it finds its next file taken.
    pub async fn fence_own_wal(&self, flushed_id: u64) -> Result<(), Error> {
        while let Some(last) = self.check_own_wal(flushed_id).await? {
            let next = self.path.clone().join("wal").join(format!("{:020}.sst", last + 1));
            match self.store.put_opts(&next, PutPayload::new(), PutMode::Create.into()).await {
                Err(object_store::Error::AlreadyExists { .. }) => {}
                outcome => return Ok(outcome.map(drop)?),
            }
        }
        Ok(())
    }
}
