//! What SlateDB calls once it has claimed its writer epoch.

use std::collections::VecDeque;
use std::sync::Arc;

use async_trait::async_trait;
use slatedb::wal::{WalError, WalIterator, WalRows, WriterInit, WriterInitResult, WriterManifest};

use crate::record::Batch;
use crate::writer::Writer;

/// The log is fenced already: by the term, and within that by the record that announced this epoch.
pub struct Init {
    pub writer: Writer,
    /// Confirmed, since SlateDB takes whatever it replays to be durable.
    pub batches: VecDeque<Batch>,
}

#[async_trait]
impl WriterInit for Init {
    async fn fence_and_init(
        &self,
        manifest: &mut WriterManifest,
    ) -> Result<WriterInitResult, WalError> {
        // The last writer may have flushed more until a moment ago.
        let flushed = manifest.manifest().last_l0_seq();
        let batches: VecDeque<_> =
            self.batches.iter().filter(|it| it.seq > flushed).cloned().collect();
        let last_seq = batches.back().map_or(flushed, |batch| batch.seq);
        let wal_writer = self.writer.start(last_seq, batches.iter().map(Batch::bytes).sum());
        Ok(WriterInitResult { replay_iterator: Box::new(Replay(batches)), wal_writer })
    }
}

struct Replay(VecDeque<Batch>);

#[async_trait]
impl WalIterator for Replay {
    async fn next(&mut self) -> Result<Option<WalRows>, WalError> {
        let Some(batch) = self.0.pop_front() else { return Ok(None) };
        let rows = batch.rows().map_err(|error| WalError::DataError(Arc::new(error)))?;
        Ok(Some(WalRows { rows, last_consumed_wal_file_id: batch.seq }))
    }
}
