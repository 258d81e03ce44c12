//! One node's share of the replicated WAL, and how its primary opens the database.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use slatedb::object_store::ObjectStore;
use slatedb::object_store::path::Path;
use slatedb::wal::{WalError, WalObserver};
use slatedb::{BlockTransformer, CloseReason, Db, DbBuilder, ErrorKind};
use syncrep::Unconfirmed;
use syncrep::driver::{self, Config, FileLog, Leader, Node, Replica};
use syncrep::failover::Store;
use tokio::sync::{Mutex, watch};

use crate::database::{Database, check_last_flush};
use crate::error::Error;
use crate::flushes;
use crate::record::{Binding, Record, Transformer};
use crate::replay::Init;
use crate::unflushed::Unflushed;
use crate::writer::Writer;

/// One node of the cluster that holds a database's WAL. One cluster serves one database.
pub struct Wal<S> {
    replica: Replica<Unflushed, FileLog, S>,
    may_adopt: bool,
    transformer: Transformer,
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
            may_adopt: false,
            transformer: None,
            opening: Mutex::new(()),
            writer: watch::Sender::new(None),
        })
    }

    /// Lets a new cluster take over a database that exists, with all that is in its tables and in SlateDB's own WAL.
    /// If another cluster has had it, delete the object `PATH/syncrep` first. That cluster's unflushed writes are lost.
    ///
    /// This has no effect once the cluster has opened any database.
    #[must_use]
    pub fn adopt_existing(self) -> Self {
        Self { may_adopt: true, ..self }
    }

    /// Applies `transformer`, such as a cipher, to the rows in the log and to the tables. Use this in place of
    /// `DbBuilder::with_block_transformer`, which does not reach the log.
    #[must_use]
    pub fn with_block_transformer(self, transformer: Arc<dyn BlockTransformer>) -> Self {
        Self { transformer: Some(transformer), ..self }
    }

    /// The cluster node: run it, see its status, hand over, or shut it down. Commit no records of your own through it.
    pub fn node(&self) -> &Node<FileLog, S> {
        self.replica.node()
    }

    /// Waits until this node leads, and opens or creates the database with every write that was ever durable.
    ///
    /// The database closes as [fenced](CloseReason::Fenced) when the node's term ends, or when this is called again.
    /// `customise` sets SlateDB's options, and may be called more than once. This replaces its WAL writer and its
    /// expected epoch.
    ///
    /// # Errors
    ///
    /// If the node stops, the object store fails, or the database cannot be opened or does not match the log. The node
    /// may still lead, so try again, hand over, or shut it down. SlateDB itself retries a store that fails half-way
    /// without limit, by default.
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
        let (database, _opening) =
            (Database { path: path.into(), store: tables }, self.opening.lock().await);
        loop {
            let leader = self.node().elected().await?;
            let open = async {
                let opened = self.open_database(&leader, &database, &customise).await;
                if opened.is_err() {
                    // To a deposed primary, its successor looks like a foreign writer.
                    self.read(&leader, |_| ()).await?;
                }
                opened
            };
            // Without a wait for the term's end, a store that hangs would keep us from the next.
            let opened = tokio::select! {
                opened = open => opened,
                () = leader.ended() => continue,
            };
            match opened {
                // Another writer has claimed the epoch first.
                Err(Error::Database(error))
                    if error.kind() == ErrorKind::Closed(CloseReason::Fenced) => {}
                Err(Error::NotPrimary | Error::Node(driver::Error::ReadTimedOut(_))) => {}
                outcome => return outcome,
            }
        }
    }

    /// SlateDB fences its last writer before it calls ours. So the epoch is read first, and claimed only once the log
    /// has shown that we still led after that. A deposed primary then never takes the writer epoch from its successor.
    async fn open_database(
        &self,
        leader: &Leader,
        database: &Database,
        customise: impl Fn(DbBuilder<Path>) -> DbBuilder<Path>,
    ) -> Result<Db, Error> {
        let builder = || {
            let builder =
                customise(Db::builder(database.path.clone(), Arc::clone(&database.store)));
            self.transformer.iter().cloned().fold(builder, DbBuilder::with_block_transformer)
        };
        let log = self.bind(leader, database, builder).await?;
        let epoch = database.epoch(&log).await?;
        database.check_own_wal(log.own_wal_id()).await?;

        if let Some(replaced) = self.writer.send_replace(None) {
            replaced.close(WalError::Fenced);
        }
        let log = self.commit(leader, &[Record::Opening { epoch: epoch + 1 }]).await?;
        // `Init` checks this again, but can give only SlateDB's errors.
        database.manifest().await?.iter().try_for_each(|it| check_last_flush(it, &log))?;
        let (writer, trimmed) =
            (Writer::new(leader.clone(), epoch + 1, self.transformer.clone()), log.flushed_seq);
        let init = Init { writer: writer.clone(), database: database.clone(), log };
        let db =
            builder().with_expected_epoch(epoch).with_wal_writer(Box::new(init)).build().await?;
        if writer.status().is_err_and(|it| matches!(it.closed_reason, Some(WalError::Closed))) {
            db.close().await?;
            return Err(Error::WalDisabled);
        }
        tokio::spawn(flushes::announce(writer.clone(), db.subscribe(), database.clone(), trimmed));
        self.writer.send_replace(Some(writer));
        Ok(db)
    }

    /// Makes sure that the log and the database belong together, and returns what the log holds.
    async fn bind(
        &self,
        leader: &Leader,
        database: &Database,
        builder: impl Fn() -> DbBuilder<Path>,
    ) -> Result<Unflushed, Error> {
        let log = self.read(leader, Unflushed::clone).await?;
        match database.owner().await? {
            Some(owner)
                if log
                    .binding
                    .as_ref()
                    .is_some_and(|it| (it.log, &it.path) == (owner.log, &owner.path)) =>
            {
                return Ok(log);
            }
            None if log.epoch == 0 => {}
            _ => return Err(database.is_not_ours()),
        }
        if database.manifest().await?.is_some() {
            if !self.may_adopt {
                return Err(database.is_not_ours());
            }
            // This fences its last writer, and moves SlateDB's own WAL into the tables.
            builder().build().await?.close().await?;
        }
        let own_wal_id = database.check_own_wal(u64::MAX).await?.unwrap_or_default();
        let seq = database.manifest().await?.map_or(0, |it| it.last_l0_seq());
        // The id never changes, so a deposed primary that stores it late does no harm.
        let id = log.binding.map_or_else(|| RandomState::new().hash_one(()), |it| it.log);
        let binding = Binding { log: id, own_wal_id, path: database.path.as_ref().into() };
        let log =
            self.commit(leader, &[Record::Bound(binding.clone()), Record::Flushed { seq }]).await?;
        database.set_owner(binding).await?;
        Ok(log)
    }

    /// Returns what the log holds afterwards.
    async fn commit(&self, leader: &Leader, records: &[Record]) -> Result<Unflushed, Error> {
        match leader.commit_batch(&Vec::from_iter(records.iter().map(Record::encode))).await {
            Ok(_) | Err(Unconfirmed::NotRequired) => self.read(leader, Unflushed::clone).await,
            Err(_) => Err(Error::NotPrimary),
        }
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

impl<S> fmt::Debug for Wal<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Wal").field(&self.replica).finish()
    }
}
