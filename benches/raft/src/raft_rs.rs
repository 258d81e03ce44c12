//! raft-rs with asynchronous readies, batched appends, no broadcast just for a commit, and no ticks.
//! Each node is one task, which does its own socket I/O.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use protobuf::{CodedInputStream, Message as _};
use raft::prelude::{ConfState, Entry, Message, Snapshot};
use raft::{GetEntriesContext, RaftState, RawNode, StateRole, Storage, StorageError};
use tokio::sync::oneshot;

use crate::disk::{Counted, Disk};
use crate::group_commit::{Batch, GroupCommit, Tuning, release};
use crate::measure::Cluster;
use crate::wire::Wire;

pub struct RaftRs(Arc<GroupCommit>);

impl Cluster for RaftRs {
    async fn start<D: Disk>(logs: [Counted<D>; 3], tuning: Tuning) -> Self {
        let (queue, stored) =
            (Arc::new(GroupCommit::new(tuning)), Arc::<[AtomicU64; 3]>::default());
        let ([to_b, b], [to_c, c]) = (Wire::pair().await, Wire::pair().await);
        let wires = [vec![(2, to_b), (3, to_c)], vec![(1, b)], vec![(1, c)]];
        for ((id, log), wires) in (1..).zip(logs).zip(wires) {
            let config = raft::Config {
                batch_append: true,
                skip_bcast_commit: true,
                max_size_per_msg: 4 << 20,
                ..raft::Config::new(id)
            };
            let mut raw = RawNode::new(
                &config,
                Entries::default(),
                &slog::Logger::root(slog::Discard, slog::o!()),
            )
            .unwrap();
            if id == 1 {
                raw.campaign().unwrap();
            }
            let (queue, stored) = (Arc::clone(&queue), Arc::clone(&stored));
            let (proposed, unwritten, writing) = Default::default();
            let mut node = Node { raw, wires, log, queue, stored, proposed, unwritten, writing };
            tokio::spawn(poll_fn(move |cx| node.poll(cx)));
        }
        Self(queue)
    }

    fn commit(&self, record: &[u8]) -> impl Future<Output = ()> + Send {
        self.0.commit(record)
    }
}

struct Node<D> {
    raw: RawNode<Entries>,
    wires: Vec<(u64, Wire)>,
    log: Counted<D>,
    queue: Arc<GroupCommit>,
    /// The last index that each node has. Earlier entries leave memory.
    stored: Arc<[AtomicU64; 3]>,
    proposed: VecDeque<(u64, Vec<oneshot::Sender<()>>)>,
    unwritten: Option<Readies>,
    writing: Option<(Readies, BoxFuture<'static, ()>)>,
}

/// The readies up to a number: what they write, and the messages that wait for that.
#[derive(Default)]
struct Readies {
    number: u64,
    parts: Vec<Bytes>,
    messages: Vec<Message>,
}

impl<D: Disk> Node<D> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        for (_, wire) in &mut self.wires {
            while let Poll::Ready(Some(bytes)) = wire.poll_message(cx) {
                let message =
                    Message::parse_from(&mut CodedInputStream::from_carllerche_bytes(&bytes));
                self.raw.step(message.unwrap()).unwrap();
            }
        }
        loop {
            self.write(cx);
            if !self.raw.has_ready() {
                self.propose(cx);
            }
            if !self.raw.has_ready() {
                self.wires.iter_mut().for_each(|(_, wire)| wire.flush(cx));
                return Poll::Pending;
            }
            self.take_ready();
        }
    }

    fn propose(&mut self, cx: &mut Context<'_>) {
        if self.raw.raft.state == StateRole::Leader && self.proposed.len() < self.queue.tuning.depth
        {
            let Poll::Ready(Batch { bytes, clients }) = self.queue.poll_batch(cx) else { return };
            self.raw.propose(Vec::new(), bytes).unwrap();
            self.proposed.push_back((self.raw.raft.raft_log.last_index(), clients));
        }
    }

    fn take_ready(&mut self) {
        let mut ready = self.raw.ready();
        self.send(ready.take_messages());
        if let Some(applied) = ready.committed_entries().last().map(|entry| entry.index) {
            while let Some((_, clients)) =
                self.proposed.pop_front_if(|(index, _)| *index <= applied)
            {
                release(clients);
            }
            self.raw.advance_apply_to(applied);
            let everywhere = self.stored.iter().map(|it| it.load(Ordering::Relaxed)).min().unwrap();
            self.raw.mut_store().forget_before(applied.min(everywhere).saturating_sub(16));
        }
        let unwritten = self.unwritten.get_or_insert_default();
        unwritten.number = ready.number();
        unwritten.messages.extend(ready.take_persisted_messages());
        unwritten.parts.extend(ready.entries().iter().map(|entry| entry.data.clone()));
        self.raw.mut_store().entries.extend(ready.entries().iter().cloned());
        self.stored[self.raw.raft.id as usize - 1]
            .store(self.raw.raft.raft_log.last_index(), Ordering::Relaxed);
        self.raw.advance_append_async(ready);
    }

    fn write(&mut self, cx: &mut Context<'_>) {
        loop {
            let done = match &mut self.writing {
                Some((_, writing)) => {
                    writing.as_mut().poll(cx).is_ready().then(|| self.writing.take().unwrap().0)
                }
                None => self.unwritten.take_if(|it| it.parts.is_empty()),
            };
            if let Some(Readies { number, messages, .. }) = done {
                self.raw.on_persist_ready(number);
                self.send(messages);
            } else if let Some(mut readies) = self.unwritten.take_if(|_| self.writing.is_none()) {
                self.wires.iter_mut().for_each(|(_, wire)| wire.flush(cx));
                let writing =
                    Box::pin(self.log.clone().persist(std::mem::take(&mut readies.parts)));
                self.writing = Some((readies, writing));
            } else {
                return;
            }
        }
    }

    fn send(&mut self, messages: Vec<Message>) {
        for message in messages {
            let (_, wire) = self.wires.iter_mut().find(|(id, _)| *id == message.to).unwrap();
            wire.queue(|out| message.write_to_vec(out).unwrap());
        }
    }
}

#[derive(Default)]
struct Entries {
    /// The index and the term of the last that was forgotten.
    before: (u64, u64),
    entries: VecDeque<Entry>,
}

impl Entries {
    fn forget_before(&mut self, index: u64) {
        while let Some(entry) = self.entries.pop_front_if(|entry| entry.index < index) {
            self.before = (entry.index, entry.term);
        }
    }
}

impl Storage for Entries {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(RaftState::new(Default::default(), ConfState::from((1..=3, []))))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        most: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let offset = |index: u64| (index - self.before.0 - 1) as usize;
        let mut entries = Vec::from_iter(self.entries.range(offset(low)..offset(high)).cloned());
        raft::util::limit_size(&mut entries, most.into());
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index.checked_sub(self.before.0).ok_or(StorageError::Compacted)? {
            0 => Ok(self.before.1),
            after => {
                Ok(self.entries.get(after as usize - 1).ok_or(StorageError::Unavailable)?.term)
            }
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.before.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.before.0 + self.entries.len() as u64)
    }

    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        unreachable!("no entry is forgotten that some node lacks")
    }
}
