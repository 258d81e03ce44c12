//! A state machine that keeps a hash of all that it has applied, and shows the oracle every step.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;

use syncrep::Lsn;
use syncrep::driver::StateMachine;
use syncrep::failover::Term;
use tokio::io::{AsyncBufRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::counts::Event;
use crate::world::{Process, Stack};

/// What is in front of each record of a `FileLog`.
const PREFIX_BYTES: u64 = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest {
    pub end: u64,
    pub hash: u64,
}

impl Digest {
    /// So that bases differ in size, and some take many messages.
    fn filler(self) -> Vec<u8> {
        self.hash.to_be_bytes().repeat(self.hash as usize % 20)
    }
}

pub struct Ledger {
    process: Process,
    pub digest: Digest,
}

impl Ledger {
    pub fn new(process: &Process) -> Self {
        let digest = process.world.lock().machines[process.node].files.flushed;
        Self { process: process.clone(), digest }
    }

    pub fn take(&mut self, end: Lsn, record: &[u8]) -> io::Result<Digest> {
        let (mut state, mut hasher) = (self.process.lock()?, DefaultHasher::new());
        let start = end.get() - record.len() as u64;
        state.require(
            self.digest.end + PREFIX_BYTES == start,
            format_args!("data loss: the record at {start} is applied after {}", self.digest.end),
        );
        (self.digest.hash, record).hash(&mut hasher);
        self.digest = Digest { end: end.get(), hash: hasher.finish() };
        state.oracle.acknowledged(Term::FIRST, start as usize, record);
        state.oracle.applied(self.digest, record);
        let machine = &mut state.machines[self.process.node];
        (machine.applied, machine.files.has_lost_ledger) = (end.get(), false);
        Ok(self.digest)
    }

    async fn dawdle(process: &Process) {
        if process.world.chance(|odds| odds.slow_disk / 5.0) {
            process.world.sleep_millis(1..=4).await;
        }
    }

    fn has_a_disk(&self) -> bool {
        self.process.world.lock().stack == Stack::ReplicaOnDisk
    }
}

impl StateMachine for Ledger {
    type Output = (Digest, Vec<u8>);

    async fn apply(&mut self, end: Lsn, record: &[u8]) -> io::Result<Self::Output> {
        Self::dawdle(&self.process).await;
        self.take(end, record).map(|digest| (digest, record.to_vec()))
    }

    async fn durable(&mut self) -> io::Result<Option<Lsn>> {
        if !self.has_a_disk() {
            return Ok(None);
        }
        Self::dawdle(&self.process).await;
        let state = &mut *self.process.lock()?;
        let machine = &mut state.machines[self.process.node];
        if state.rng.bool() {
            machine.files.flushed = self.digest;
        }
        machine.applied = self.digest.end;
        Ok(Some(machine.files.flushed.end.into()))
    }

    fn write_base(
        &self,
        mut out: impl AsyncWrite + Send + Unpin + 'static,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let (process, digest, has_a_disk) = (self.process.clone(), self.digest, self.has_a_disk());
        async move {
            out.write_u64(digest.hash).await?;
            Self::dawdle(&process).await;
            // Long enough for the node to be outrun, and be sent a base, meanwhile.
            if process.world.chance(|odds| odds.slow_disk / 20.0) {
                let timeout = process.world.lock().pace.timeout.as_millis() as u64;
                process.world.sleep_millis(1..=(5 * timeout).min(2000)).await;
            }
            process.maybe_crash(|odds| odds.crash_at_a_write);
            out.write_all(&digest.filler()).await?;
            let files = &mut process.lock()?.machines[process.node].files;
            files.furthest_base = files.furthest_base.max(if has_a_disk { 0 } else { digest.end });
            Ok(())
        }
    }

    async fn load_base(
        &mut self,
        position: Lsn,
        mut base: impl AsyncBufRead + Send + Unpin,
    ) -> io::Result<()> {
        // It is as far from atomic as it may be.
        let (process, end) = (self.process.clone(), position.get());
        self.digest = Digest { end, hash: 0 };
        if self.has_a_disk() {
            process.lock()?.machines[process.node].files.flushed = self.digest;
        }
        Self::dawdle(&process).await;
        process.maybe_crash(|odds| odds.crash_at_a_write * 5.0);
        let (hash, mut filler) = (base.read_u64().await?, Vec::new());
        base.read_to_end(&mut filler).await?;
        self.digest = Digest { end, hash };

        process.note(format_args!("loads a base at {end}"));
        let mut state = process.lock()?;
        let is_right = filler == self.digest.filler() && state.oracle.knows(self.digest);
        state.require(is_right, format_args!("data loss: a base at {end} is not the state there"));
        state.counts.count(Event::BasesLoaded);
        let has_a_disk = state.stack == Stack::ReplicaOnDisk;
        let machine = &mut state.machines[process.node];
        (machine.applied, machine.files.furthest_base) =
            (end, machine.files.furthest_base.max(end));
        if has_a_disk {
            (machine.files.flushed, machine.files.has_lost_ledger) = (self.digest, false);
        }
        Ok(())
    }
}
