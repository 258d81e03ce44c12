//! Appends SlateDB's writes to the log, and tells it as they are confirmed.
//!
//! SlateDB appends from one task, so an append that waited for its confirmation would end group commit. A task of
//! ours follows the confirmations instead.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use slatedb::RowEntry;
use slatedb::wal::{
    WalError, WalEvent, WalFlushResult, WalObserver, WalStatus, WalStatusListener, WalWriter,
};
use syncrep::driver::Leader;
use syncrep::{Level, Lsn};
use tokio::sync::{mpsc, watch};

use crate::record::{Batch, Record, Transformer};

/// The WAL of one opening of the database. Once it is closed, it reports no more writes as durable.
#[derive(Clone)]
pub struct Writer(Arc<Shared>);

struct Shared {
    leader: Leader,
    epoch: u64,
    transformer: Transformer,
    status: watch::Sender<WalStatus>,
    /// SlateDB subscribes once.
    listener: OnceLock<WalStatusListener>,
}

struct Appender {
    writer: Writer,
    unconfirmed: mpsc::UnboundedSender<Appended>,
    /// A batch's WAL id is its sequence number plus this.
    id_offset: u64,
    last_id: u64,
}

struct Appended {
    end: Lsn,
    id: u64,
    seq: u64,
    bytes: usize,
}

impl Writer {
    pub fn new(leader: Leader, epoch: u64, transformer: Transformer) -> Self {
        let status = WalStatus {
            closed_reason: None,
            estimated_bytes: 0,
            last_flushed_wal_id: 0,
            last_flushed_seq: None,
            buffered_wal_entries_count: 0,
        };
        let (status, listener) = (watch::Sender::new(status), OnceLock::new());
        Self(Arc::new(Shared { leader, epoch, transformer, status, listener }))
    }

    /// Everything up to `last_seq` is durable.
    pub fn start(&self, last_seq: u64, id_offset: u64) -> Box<dyn WalWriter> {
        let last_id = last_seq + id_offset;
        self.0.status.send_modify(|status| status.last_flushed_wal_id = last_id);
        let (writer, (unconfirmed, appended)) = (self.clone(), mpsc::unbounded_channel());
        tokio::spawn(async move {
            tokio::select! {
                why = writer.follow_confirmations(appended) => writer.close(why),
                () = writer.0.leader.ended() => writer.close(WalError::Fenced),
                () = writer.closed() => {}
            }
        });
        Box::new(Appender { writer: self.clone(), unconfirmed, id_offset, last_id })
    }

    pub fn epoch(&self) -> u64 {
        self.0.epoch
    }

    pub fn transformer(&self) -> &Transformer {
        &self.0.transformer
    }

    pub fn leader(&self) -> &Leader {
        &self.0.leader
    }

    pub async fn closed(&self) {
        let _ = self.0.status.subscribe().wait_for(|it| it.closed_reason.is_some()).await;
    }

    /// The first reason stays.
    pub fn close(&self, why: WalError) {
        self.change(|status| status.closed_reason = Some(why));
    }

    /// Returns why it has to stop.
    async fn follow_confirmations(
        &self,
        mut appended: mpsc::UnboundedReceiver<Appended>,
    ) -> WalError {
        let mut confirmations = self.0.leader.rep().subscribe(Level::Flush);
        let (mut waiting, mut confirmed) = (Vec::new(), Lsn::ZERO);
        while appended.recv_many(&mut waiting, usize::MAX).await > 0 {
            let mut rest = &waiting[..];
            while let Some(first) = rest.first() {
                while confirmed < first.end {
                    let Some(further) = confirmations.next().await else { return WalError::Fenced };
                    confirmed = further.lsn();
                }
                let done;
                (done, rest) = rest.split_at(rest.partition_point(|it| it.end <= confirmed));
                self.change(|status| {
                    for Appended { id, seq, bytes, .. } in done {
                        (status.last_flushed_wal_id, status.last_flushed_seq) = (*id, Some(*seq));
                        status.estimated_bytes -= bytes;
                        status.buffered_wal_entries_count -= 1;
                    }
                });
            }
            waiting.clear();
        }
        WalError::Closed
    }

    /// Does nothing once it is closed. SlateDB hears of the change before any flush that waits for it does.
    fn change(&self, change: impl FnOnce(&mut WalStatus)) {
        self.0.status.send_if_modified(|status| {
            let is_open = status.closed_reason.is_none();
            if is_open {
                change(status);
                self.0.listener.get().inspect(|listener| listener(event(status)));
            }
            is_open
        });
    }
}

fn event(status: &WalStatus) -> WalEvent {
    match status.closed_reason {
        None => WalEvent::WalFlushed(status.clone()),
        Some(_) => WalEvent::WalClosed(status.clone()),
    }
}

impl WalObserver for Writer {
    fn status(&self) -> Result<WalStatus, WalStatus> {
        let status = self.0.status.borrow().clone();
        if status.closed_reason.is_none() { Ok(status) } else { Err(status) }
    }

    fn subscribe(&self, listener: WalStatusListener) -> Result<(), WalError> {
        // The term may have ended already. Under the lock, that is told once, either here or by `change`.
        let status = self.0.status.borrow();
        listener(event(&status));
        let second = std::io::Error::other("the WAL takes only one listener");
        self.0.listener.set(listener).map_err(|_| WalError::InternalError(Arc::new(second)))
    }
}

#[async_trait]
impl WalWriter for Appender {
    async fn append(&mut self, rows: &[RowEntry]) -> Result<(), WalError> {
        self.writer.status()?;
        let Some(batch) = Batch::new(rows) else { return Ok(()) };
        let Shared { leader, epoch, transformer, status, .. } = &*self.writer.0;
        let batch = batch.transformed(transformer).await;
        let batch = batch.map_err(|error| WalError::InternalError(Arc::new(error)))?;
        let (id, seq, bytes) = (batch.seq + self.id_offset, batch.seq, batch.bytes());
        let record = Record::Batch { epoch: *epoch, batch }.encode();
        let end = match leader.submit(&record).await {
            Ok(submitted) => submitted.lsn(),
            Err(why) if u32::try_from(record.len()).is_err() => {
                return Err(WalError::DataError(Arc::new(why)));
            }
            Err(_) => return Err(WalError::Fenced),
        };
        // Nobody waits for these two to rise.
        status.send_if_modified(|status| {
            status.estimated_bytes += bytes;
            status.buffered_wal_entries_count += 1;
            false
        });
        self.last_id = id;
        self.unconfirmed
            .send(Appended { end, id, seq, bytes })
            .map_err(|_| self.writer.status().err().map_or(WalError::Fenced, WalError::from))
    }

    /// The log syncs and sends each write at once, so this only waits.
    async fn flush(&mut self) -> Result<WalFlushResult, WalError> {
        let (wal_id, mut status) = (self.last_id, self.writer.0.status.subscribe());
        let completion = Box::pin(async move {
            let is_over =
                |it: &WalStatus| it.last_flushed_wal_id >= wal_id || it.closed_reason.is_some();
            let status = status.wait_for(is_over).await.map_err(|_| WalError::Closed)?;
            if status.last_flushed_wal_id >= wal_id { Ok(()) } else { Err(status.clone().into()) }
        });
        Ok(WalFlushResult { wal_id, completion })
    }

    fn observer(&self) -> Box<dyn WalObserver> {
        Box::new(self.writer.clone())
    }

    fn status(&self) -> Result<WalStatus, WalStatus> {
        self.writer.status()
    }

    async fn close(&mut self) -> Result<(), WalError> {
        self.writer.close(WalError::Closed);
        Ok(())
    }
}
