//! The state that every node builds from the log: the writes that SlateDB's tables do not have yet.
//!
//! It is all that a new primary replays, and all that a base holds. So the node can trim its log, and seed a new
//! node, as for any other state machine, and only the primary needs the object store.

use std::collections::VecDeque;
use std::io;

use syncrep::Lsn;
use syncrep::driver::StateMachine;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::record::{Batch, Binding, Record};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unflushed {
    pub binding: Option<Binding>,
    /// The latest writer epoch that a primary has announced. It may have failed to claim it.
    pub epoch: u64,
    pub flushed_seq: u64,
    pub batches: VecDeque<Batch>,
}

impl Unflushed {
    pub fn bytes(&self) -> usize {
        self.batches.iter().map(Batch::bytes).sum()
    }

    /// Rows in a later file of SlateDB's own WAL are a foreign writer's.
    pub fn own_wal_id(&self) -> u64 {
        self.binding.as_ref().map_or(0, |it| it.own_wal_id)
    }

    fn take(&mut self, record: Record) {
        match record {
            // Until the database is first opened, the log may be bound again, even to another.
            Record::Bound(binding) => (self.binding, self.flushed_seq) = (Some(binding), 0),
            Record::Opening { epoch } => self.epoch = epoch,
            // A writer that was replaced within one term may have been half-way through an append.
            Record::Batch { epoch, .. } if epoch != self.epoch => {}
            Record::Batch { batch, .. } => self.batches.push_back(batch),
            Record::Flushed { seq } => {
                self.flushed_seq = self.flushed_seq.max(seq);
                self.batches.drain(..self.batches.partition_point(|batch| batch.seq <= seq));
            }
        }
    }
}

impl StateMachine for Unflushed {
    type Output = ();

    async fn apply(&mut self, _end: Lsn, record: &[u8]) -> io::Result<()> {
        Record::decode(record).map(|record| self.take(record))
    }

    /// A base is the records that would build this state, each after its length.
    fn write_base(
        &self,
        mut out: impl AsyncWrite + Send + Unpin + 'static,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let Self { binding, epoch, flushed_seq, batches } = self.clone();
        let start = [Record::Opening { epoch }, Record::Flushed { seq: flushed_seq }];
        let start = binding.map(Record::Bound).into_iter().chain(start);
        let batches = batches.into_iter().map(move |batch| Record::Batch { epoch, batch });
        async move {
            for record in start.chain(batches) {
                let bytes = record.encode();
                out.write_u32(bytes.len() as u32).await?;
                out.write_all(&bytes).await?;
            }
            out.flush().await
        }
    }

    async fn load_base(
        &mut self,
        _position: Lsn,
        mut base: impl AsyncBufRead + Send + Unpin,
    ) -> io::Result<()> {
        *self = Self::default();
        while !base.fill_buf().await?.is_empty() {
            let mut record = vec![0; base.read_u32().await? as usize];
            base.read_exact(&mut record).await?;
            self.take(Record::decode(&record)?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use slatedb::{RowEntry, ValueDeletable};

    use super::*;

    fn rows(seq: u64) -> Vec<RowEntry> {
        let row = |key: &'static str, value, create_ts, expire_ts| RowEntry {
            key: key.into(),
            value,
            seq,
            create_ts,
            expire_ts,
        };
        vec![
            row("put", ValueDeletable::Value("1".into()), Some(-1), Some(2)),
            row("merge", ValueDeletable::Merge("".into()), None, Some(3)),
            row("delete", ValueDeletable::Tombstone, None, None),
        ]
    }

    fn batch(epoch: u64, seq: u64) -> Record {
        Record::Batch { epoch, batch: Batch::new(&rows(seq)).unwrap() }
    }

    #[tokio::test]
    async fn it_keeps_the_batches_that_count_and_its_base_is_the_sample() {
        let mut state = Unflushed::default();
        let (opening, flushed) = (|epoch| Record::Opening { epoch }, Record::Flushed { seq: 1 });
        let bound = Record::Bound(Binding { log: 7, own_wal_id: 5, path: "db".into() });
        for record in [
            bound,
            opening(1),
            batch(1, 1),
            batch(1, 2),
            opening(2),
            batch(1, 3),
            flushed,
            batch(2, 3),
        ] {
            state.apply(Lsn::ZERO, &record.encode()).await.unwrap();
        }
        let kept = state.batches.iter().map(async |it| it.rows(&None).await.unwrap());
        assert_eq!(futures_util::future::join_all(kept).await, [rows(2), rows(3)]);

        let sample =
            concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/formats/slatedb-wal-v1/base");
        let ((out, mut written), mut base) = (tokio::io::duplex(4096), Vec::new());
        state.write_base(out).await.unwrap();
        written.read_to_end(&mut base).await.unwrap();
        assert_eq!(base, std::fs::read(sample).unwrap());
        let mut loaded = Unflushed::default();
        loaded.load_base(Lsn::ZERO, &base[..]).await.unwrap();
        assert_eq!(loaded, state);

        for bad in [&b"\x02O\0\0\0\0\0\0\0\x01"[..], b"\x01O\0", b""] {
            assert!(state.apply(Lsn::ZERO, bad).await.is_err());
        }
    }
}
