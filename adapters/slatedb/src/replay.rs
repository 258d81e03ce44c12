//! What SlateDB calls once it has claimed its writer epoch.

use std::collections::VecDeque;
use std::sync::Arc;

use async_trait::async_trait;
use slatedb::wal::{WalError, WalIterator, WalRows, WriterInit, WriterInitResult, WriterManifest};

use crate::database::{Database, check_last_flush};
use crate::record::{Batch, Transformer};
use crate::unflushed::Unflushed;
use crate::writer::Writer;

/// The log is fenced already: by the term, and within that by the record that announced this epoch.
pub struct Init {
    pub writer: Writer,
    pub database: Database,
    /// Confirmed, since SlateDB takes whatever it replays to be durable.
    pub log: Unflushed,
}

#[async_trait]
impl WriterInit for Init {
    async fn fence_and_init(
        &self,
        manifest: &mut WriterManifest,
    ) -> Result<WriterInitResult, WalError> {
        let fenced = self.database.fence_own_wal(self.log.own_wal_id()).await;
        fenced.map_err(|error| WalError::Unavailable(Arc::new(error)))?;

        // The last writer may have flushed more until a moment ago.
        let manifest = manifest.manifest();
        check_last_flush(&manifest, &self.log)
            .map_err(|error| WalError::DataError(Arc::new(error)))?;
        let flushed = manifest.last_l0_seq();
        let batches: VecDeque<_> =
            self.log.batches.iter().filter(|it| it.seq > flushed).cloned().collect();
        let last_seq = batches.back().map_or(flushed, |batch| batch.seq);
        // WAL ids must never go back, and SlateDB's own WAL may have used more than there are sequence numbers.
        let id_offset = (manifest.replay_after_wal_id().saturating_sub(flushed))
            .max(manifest.next_wal_sst_id().saturating_sub(last_seq + 1));
        let transformer = self.writer.transformer().clone();
        Ok(WriterInitResult {
            replay_iterator: Box::new(Replay { batches, id_offset, transformer }),
            wal_writer: self.writer.start(last_seq, id_offset),
        })
    }
}

struct Replay {
    batches: VecDeque<Batch>,
    id_offset: u64,
    transformer: Transformer,
}

#[async_trait]
impl WalIterator for Replay {
    async fn next(&mut self) -> Result<Option<WalRows>, WalError> {
        let Some(batch) = self.batches.pop_front() else { return Ok(None) };
        let rows = batch.rows(&self.transformer).await;
        let rows = rows.map_err(|error| WalError::DataError(Arc::new(error)))?;
        Ok(Some(WalRows { rows, last_consumed_wal_file_id: batch.seq + self.id_offset }))
    }
}
