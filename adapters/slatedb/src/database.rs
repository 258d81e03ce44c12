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

impl Database {
    pub async fn manifest(&self) -> Result<Option<VersionedManifest>, Error> {
        let admin = Admin::builder(self.path.clone(), Arc::clone(&self.store)).build();
        Ok(admin.read_manifest(None).await?)
    }

    /// The id of the log that it belongs to.
    pub async fn owner(&self) -> Result<Option<u64>, Error> {
        let bytes = match self.store.get(&self.owner_file()).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            found => found?.bytes().await?,
        };
        match Record::decode(&bytes) {
            Ok(Record::Bound(binding)) => Ok(Some(binding.log)),
            _ => Err(self.is_not_ours()),
        }
    }

    pub async fn set_owner(&self, binding: Binding, mode: PutMode) -> Result<(), Error> {
        let bytes = Record::Bound(binding).encode();
        self.store.put_opts(&self.owner_file(), bytes.into(), mode.into()).await?;
        Ok(())
    }

    fn owner_file(&self) -> Path {
        self.path.clone().join("syncrep")
    }

    pub fn is_not_ours(&self) -> Error {
        Error::WrongDatabase { path: self.path.to_string() }
    }

    /// Refuses tables that the log's batches would not fit onto, and returns the last writer epoch.
    pub fn check(manifest: Option<&VersionedManifest>, log: &Unflushed) -> Result<u64, Error> {
        let (epoch, flushed) = manifest.map_or((0, 0), |it| (it.writer_epoch(), it.last_l0_seq()));
        if flushed < log.flushed_seq {
            return Err(Error::DatabaseBehind { has: flushed, trimmed: log.flushed_seq });
        }
        // A writer that has only opened the database has done no harm. One that has flushed may have reused one of
        // our sequence numbers, but not at the same time of day.
        let last = manifest.map(|it| (flushed, it.last_l0_clock_tick()));
        let is_ours = log.batches.iter().any(|it| Some((it.seq, it.time)) == last);
        if epoch > log.epoch && flushed > log.flushed_seq && !is_ours {
            return Err(Error::ForeignWriter);
        }
        Ok(epoch)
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
