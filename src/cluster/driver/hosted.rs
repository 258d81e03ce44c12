//! The host's state machine behind its lock, and each thing that is done to it.

use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::io;
use std::pin::{Pin, pin};
use std::task::{Poll, ready};

use parking_lot::Mutex;
use tokio::sync::{RwLock, oneshot};
use tokio::time::timeout;

use super::pipe;
use super::state_machine::StateMachine;
use crate::cluster::config::Config;
use crate::cluster::file_log::{BaseStore, TrimmableLog};
use crate::lsn::Lsn;

/// The memory that is kept for the next WAL, after a huge record.
const KEPT_BYTES: usize = 1 << 20;

pub(super) struct Hosted<M: StateMachine> {
    guarded: RwLock<Guarded<M>>,
    /// The callers that wait for an output, in the order of their records' ends.
    waiters: Mutex<VecDeque<(Lsn, oneshot::Sender<M::Output>)>>,
}

struct Guarded<M> {
    machine: M,
    /// `None` from when a change begins until it has succeeded.
    applied: Option<Lsn>,
    /// The WAL that follows, which is less than a record.
    partial: Vec<u8>,
}

impl<M> Guarded<M> {
    fn applied(&self) -> io::Result<Lsn> {
        self.applied.ok_or_else(|| io::Error::other("an earlier apply or load did not finish"))
    }
}

impl<M: StateMachine> Hosted<M> {
    pub(super) fn new(machine: M, applied: Lsn) -> Self {
        let guarded = Guarded { machine, applied: Some(applied), partial: Vec::new() };
        Self { guarded: RwLock::new(guarded), waiters: Mutex::default() }
    }

    /// Gives `read` back if the machine is half changed, or has not applied up to `position`.
    pub(super) async fn read<R, F: FnOnce(&M) -> R>(&self, position: Lsn, read: F) -> Result<R, F> {
        let guarded = self.guarded.read().await;
        if guarded.applied >= Some(position) { Ok(read(&guarded.machine)) } else { Err(read) }
    }

    /// Runs `append`, and registers for the output of the appended record.
    ///
    /// Both happen under one lock. Otherwise the record could be applied in between.
    pub(super) async fn sign_up<E>(
        &self,
        append: impl Future<Output = Result<Lsn, E>>,
    ) -> Result<(Lsn, oneshot::Receiver<M::Output>), E> {
        let mut append = pin!(append);
        poll_fn(|cx| {
            let mut waiters = self.waiters.lock();
            let (end, (sender, output)) = (ready!(append.as_mut().poll(cx))?, oneshot::channel());
            waiters.push_back((end, sender));
            Poll::Ready(Ok((end, output)))
        })
        .await
    }

    /// Ends the waits for records up to `end`, and returns the one for the record that ends there.
    fn waiter_at(&self, end: Lsn) -> Option<oneshot::Sender<M::Output>> {
        let mut waiters = self.waiters.lock();
        let passed = waiters.iter().take_while(|&&(earlier, _)| earlier <= end).count();
        waiters.drain(..passed).next_back().filter(|&(last, _)| last == end).map(|(_, it)| it)
    }

    /// Called between terms, when no caller can sign up.
    pub(super) fn end_waits(&self) {
        let waiters = std::mem::take(&mut *self.waiters.lock());
        drop(waiters);
    }

    pub(super) async fn apply<L: TrimmableLog>(&self, start: Lsn, wal: &[u8]) -> io::Result<Lsn> {
        let guarded = &mut *self.guarded.write().await;
        let mut end = guarded.applied()?;
        let Guarded { machine, applied, partial } = guarded;
        *applied = None;
        partial.truncate((start.get() - end.get()) as usize);
        partial.extend_from_slice(wal);
        let mut rest = &partial[..];
        let at = |end: Lsn, error: io::Error| {
            io::Error::new(error.kind(), format!("the record after {end}: {error}"))
        };
        while let Some(range) = L::first_record(rest).map_err(|error| at(end, error))? {
            let record = rest.get(range.clone()).filter(|_| range.end > 0);
            let record = record.ok_or_else(|| {
                at(end, io::Error::other("the log's `first_record` gave an invalid range"))
            })?;
            let next = Lsn::new(end.get() + range.end as u64);
            let output = machine.apply(next, record).await.map_err(|error| at(end, error))?;
            self.waiter_at(next).map(|waiter| waiter.send(output));
            (end, rest) = (next, &rest[range.end..]);
        }
        partial.drain(..partial.len() - rest.len());
        partial.shrink_to(KEPT_BYTES.max(2 * partial.len()));
        *applied = Some(end);
        Ok(end)
    }

    pub(super) async fn persist(&self) -> io::Result<Lsn> {
        let mut guarded = self.guarded.write().await;
        // The engine ignores the answer while a base is being loaded.
        let Some(applied) = guarded.applied else { return Ok(Lsn::ZERO) };
        match guarded.machine.durable().await? {
            Some(durable) if durable <= applied => Ok(durable),
            other => Err(io::Error::other(format!(
                "it has applied {applied}, but `durable` gives {other:?}"
            ))),
        }
    }

    /// Begins a base. Returns its position, and a future that gives `take` its chunks, and then
    /// returns how many bytes there were.
    pub(super) async fn begin_base<F: Future<Output = io::Result<()>> + Send>(
        &self,
        config: &Config,
        mut take: impl FnMut(Vec<u8>) -> F + Send,
    ) -> io::Result<(Lsn, impl Future<Output = io::Result<u64>> + Send)> {
        let ((out, pipe), patience) = (pipe::from_machine(config.chunk_bytes()), config.patience());
        let guarded = self.guarded.read().await;
        let position = guarded.applied()?;
        let write: Pin<Box<dyn Future<Output = io::Result<()>> + Send>> =
            Box::pin(guarded.machine.write_base(out));
        let drain = async move {
            let mut bytes = 0;
            loop {
                let chunk = timeout(patience, poll_fn(|cx| pipe.poll_chunk(cx))).await;
                let chunk = chunk.map_err(|_| {
                    io::Error::other(format!("its base has not moved in {patience:?}"))
                })?;
                if chunk.is_empty() {
                    return Ok(bytes);
                }
                bytes += chunk.len() as u64;
                take(chunk).await?;
            }
        };
        Ok((position, async move { tokio::try_join!(write, drain).map(|((), bytes)| bytes) }))
    }

    pub(super) async fn save(
        &self,
        bases: &BaseStore,
        id: u64,
        config: &Config,
    ) -> io::Result<(Lsn, u64)> {
        let (position, write) =
            self.begin_base(config, |chunk| bases.append(id, chunk.into())).await?;
        let bytes = write.await?;
        bases.finish(id).await.map(|()| (position, bytes))
    }

    pub(super) async fn load(
        &self,
        bases: &BaseStore,
        id: u64,
        position: Lsn,
        bytes: u64,
    ) -> io::Result<()> {
        let guarded = &mut *self.guarded.write().await;
        (guarded.applied, guarded.partial) = (None, Vec::new());
        let (pipe, base) = pipe::to_machine();
        let fill = async {
            let mut chunks = bases.chunks(id, bytes);
            while let Some(chunk) = chunks.next().await? {
                // The machine need not want it all.
                if pipe.send(chunk).await.is_err() {
                    break;
                }
            }
            let _ = pipe.send(Vec::new()).await;
            pending().await
        };
        tokio::select! {
            biased;
            failure = fill => return failure,
            loaded = guarded.machine.load_base(position, base) => loaded?,
        }
        guarded.applied = Some(position);
        drop(self.waiter_at(position));
        Ok(())
    }
}
