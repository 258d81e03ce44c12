//! One node's share of the replicated WAL, and how its primary opens the database.

use std::fmt;
use std::sync::Arc;

use futures_util::TryStreamExt;
use slatedb::admin::Admin;
use slatedb::object_store::ObjectStore;
use slatedb::object_store::path::Path;
use slatedb::wal::{WalError, WalObserver};
use slatedb::{CloseReason, Db, DbBuilder, ErrorKind};
use syncrep::driver::{self, Config, FileLog, Leader, Node, Replica};
use syncrep::failover::Store;
use tokio::sync::{Mutex, watch};

use crate::error::Error;
use crate::flushes;
use crate::record::Record;
use crate::replay::Init;
use crate::unflushed::Unflushed;
use crate::writer::Writer;

/// One node of the cluster that holds a database's WAL. One cluster serves one database.
pub struct Wal<S> {
    replica: Replica<Unflushed, FileLog, S>,
    flush_bytes: usize,
    /// Held while a database is being opened.
    opening: Mutex<()>,
    /// That of the database which was opened last.
    writer: watch::Sender<Option<Writer>>,
}

impl<S: Store + 'static> Wal<S> {
    /// Opens the node called `name`, as [`Replica::open`] does. `record` has the cluster record. Then start a
    /// `Transport` for its [node](Self::node).
    ///
    /// # Errors
    ///
    /// As for [`Replica::open`].
    pub async fn open(name: &str, log: FileLog, record: S, config: Config) -> Result<Self, Error> {
        let replica = Replica::open(name, log, record, Unflushed::default(), config).await?;
        Ok(Self {
            replica,
            flush_bytes: 128 << 20,
            opening: Mutex::new(()),
            writer: watch::Sender::new(None),
        })
    }

    /// Has SlateDB flush its memtable after each so many bytes of writes, even if that is not full. The default is
    /// 128 MiB. Every node keeps the unflushed writes in memory, and a new primary replays them.
    #[must_use]
    pub fn flush_after(self, bytes: usize) -> Self {
        Self { flush_bytes: bytes, ..self }
    }

    /// To run it, see its status, hand over, and shut down. Commit no records of your own through it.
    pub fn node(&self) -> &Node<FileLog, S> {
        self.replica.node()
    }

    /// Waits until this node leads, and opens or creates the database with every write that was ever durable.
    ///
    /// The database closes as [fenced](CloseReason::Fenced) when the node's term ends, or when this is called again.
    /// `customise` may set any option but those of the WAL, and may be called more than once.
    ///
    /// # Errors
    ///
    /// If the node stops, SlateDB cannot open the database, or that does not match the log. The node may still lead,
    /// so try again or shut it down.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the database that was open may have been closed. No durable write is lost.
    pub async fn lead(
        &self,
        path: impl Into<Path>,
        tables: Arc<dyn ObjectStore>,
        customise: impl Fn(DbBuilder<Path>) -> DbBuilder<Path>,
    ) -> Result<Db, Error> {
        let (path, _opening) = (path.into(), self.opening.lock().await);
        loop {
            let leader = self.node().elected().await?;
            // Without a wait for the term's end, a store that hangs would keep us from the next.
            let opened = tokio::select! {
                opened = self.open_database(&leader, &path, &tables, &customise) => opened,
                () = leader.ended() => continue,
            };
            match opened {
                // A deposed primary has claimed the epoch first, or we are the deposed one.
                Err(Error::Database(error))
                    if error.kind() == ErrorKind::Closed(CloseReason::Fenced) => {}
                Err(Error::NotPrimary | Error::Node(driver::Error::ReadTimedOut(_))) => {}
                outcome => return outcome,
            }
        }
    }

    /// SlateDB fences its last writer before it calls ours. So the epoch is read first, and claimed only once the log
    /// has shown that we still led after that. A deposed primary can then never fence a database that its successor
    /// has opened.
    async fn open_database(
        &self,
        leader: &Leader,
        path: &Path,
        tables: &Arc<dyn ObjectStore>,
        customise: impl Fn(DbBuilder<Path>) -> DbBuilder<Path>,
    ) -> Result<Db, Error> {
        let (announced, trimmed) = self.read(leader, |it| (it.epoch, it.flushed_seq)).await?;
        let admin = Admin::builder(path.clone(), Arc::clone(tables)).build();
        let manifest = admin.read_manifest(None).await?;
        let (epoch, flushed) = manifest.map_or((0, 0), |it| (it.writer_epoch(), it.last_l0_seq()));
        // One that has only opened the database has done no harm.
        if (epoch > announced && flushed > trimmed) || has_rows_in_own_wal(path, tables).await? {
            // A successor's epoch looks the same.
            self.read(leader, |_| ()).await?;
            return Err(Error::ForeignWriter { epoch });
        } else if flushed < trimmed {
            return Err(Error::DatabaseBehind { has: flushed, trimmed });
        }

        let writer = Writer::new(leader.clone(), epoch + 1, self.flush_bytes);
        if let Some(replaced) = self.writer.send_replace(None) {
            replaced.close(WalError::Fenced);
        }
        let opening = Record::Opening { epoch: epoch + 1 }.encode();
        self.replica.execute(&opening).await.map_err(|_| Error::NotPrimary)?;
        let batches = self.read(leader, |it| it.batches.clone()).await?;
        let db = customise(Db::builder(path.clone(), Arc::clone(tables)))
            .with_expected_epoch(epoch)
            .with_wal_writer(Box::new(Init { writer: writer.clone(), batches }))
            .build()
            .await?;
        tokio::spawn(flushes::announce(writer.clone(), db.subscribe(), admin, trimmed));
        self.writer.send_replace(Some(writer));
        Ok(db)
    }

    /// Makes sure that no other node has opened the database since this one did. A read that follows, at
    /// `DurabilityLevel::Remote`, is then linearizable. It costs one round trip to the standbys.
    ///
    /// # Errors
    ///
    /// [`Error::NotPrimary`] if the database here is closed, or about to be. Also as for [`Node::read_barrier`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn read_barrier(&self) -> Result<(), Error> {
        let writer = self.writer.borrow().clone().ok_or(Error::NotPrimary)?;
        self.read(writer.leader(), |_| ()).await?;
        writer.status().map(drop).map_err(|_| Error::NotPrimary)
    }

    async fn read<R>(
        &self,
        leader: &Leader,
        read: impl FnOnce(&Unflushed) -> R,
    ) -> Result<R, Error> {
        self.replica.read_as_leader(leader, read).await.map_err(|error| match error {
            driver::Error::NotPrimary => Error::NotPrimary,
            other => other.into(),
        })
    }

    /// How many bytes of writes this node holds that it does not know to be in SlateDB's tables.
    ///
    /// # Errors
    ///
    /// If the node has stopped.
    pub async fn unflushed_bytes(&self) -> Result<usize, Error> {
        Ok(self.replica.read_stale(Unflushed::bytes).await?)
    }
}

/// The manifest does not say which WAL the database uses, so a plain `Db::open` takes SlateDB's own. That fences with
/// an empty file.
async fn has_rows_in_own_wal(
    path: &Path,
    tables: &Arc<dyn ObjectStore>,
) -> Result<bool, slatedb::Error> {
    let files = tables.list(Some(&path.clone().join("wal")));
    let unavailable = |error| {
        slatedb::Error::unavailable("cannot list the database".into()).with_source(Box::new(error))
    };
    files.try_any(|file| std::future::ready(file.size > 0)).await.map_err(unavailable)
}

impl<S> fmt::Debug for Wal<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Wal").field(&self.replica).finish()
    }
}
