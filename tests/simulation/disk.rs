//! A disk that loses what was not synced, and that is slow, hangs, fails or panics.

use std::io;

use fastrand::Rng;
use support::at_once;
use support::memory::MemoryStore;
use syncrep::Lsn;
use syncrep::driver::Log;
use syncrep::failover::Store;

use crate::counts::Event;
use crate::world::{NAMES, Process, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// An append or a truncation.
    Write,
    Sync,
    Read,
    Swap,
}

#[derive(Default)]
pub struct Disk {
    /// As a process sees it.
    pub log: Vec<u8>,
    /// How much of that has been synced as it stands.
    synced: usize,
    /// What a truncation has removed, until that is synced.
    cut_off: Option<Vec<u8>>,
    /// Where the bytes of a failed sync start. As on Linux, they can be read, but no later sync
    /// writes them.
    hole: Option<usize>,
    pub state: MemoryStore,
}

impl Disk {
    /// Returns whether the log has changed.
    pub fn lose_power(&mut self, rng: &mut Rng) -> bool {
        let before = self.log.clone();
        match self.cut_off.take().filter(|_| rng.bool()) {
            Some(tail) => drop(self.log.splice(self.synced.., tail)),
            None => self.log.truncate(rng.usize(self.synced..=self.log.len())),
        }
        self.log.truncate(self.hole.take().unwrap_or(usize::MAX));
        self.synced = self.log.len();
        self.log != before
    }

    fn truncate(&mut self, end: usize) {
        let hole = self.hole.take();
        if end < self.synced {
            let earlier = self.cut_off.take().unwrap_or_default();
            let mut tail = [&self.log[end..self.synced], &earlier].concat();
            tail.truncate(hole.map_or(usize::MAX, |hole| hole.saturating_sub(end)));
            (self.cut_off, self.synced) = (Some(tail), end);
        }
        self.hole = hole.filter(|&hole| hole < end);
        drop(self.log.split_off(end));
    }
}

/// A record is a byte with its length, and the rest of it.
pub fn end_of_records(log: &[u8]) -> usize {
    let ends = std::iter::successors(Some(0), |&at| Some(at + usize::from(*log.get(at)?).max(1)));
    ends.take_while(|&end| end <= log.len()).last().unwrap()
}

#[derive(Clone)]
pub struct NodeDisk(pub Process);

impl NodeDisk {
    fn is_hung(&self, state: &State, call: Call) -> bool {
        self.0.is_alive(state) && state.machines[self.0.node].hung_calls.get().contains(&call)
    }

    pub async fn take_time(&self, call: Call, is_slow: bool) {
        let world = &self.0.world;
        world.sleep_millis(if is_slow { 1..=3 } else { 0..=0 }).await;
        if self.is_hung(&world.lock(), call) {
            world.count(Event::DiskCallsThatHung);
        }
        world.until(|state| !self.is_hung(state, call)).await;
    }

    /// As with `spawn_blocking`, a change that has to wait is made even if its future is dropped.
    async fn change<R: Send + 'static>(
        &self,
        call: Call,
        effect: impl FnOnce(&mut State, usize) -> R + Send + 'static,
    ) -> io::Result<R> {
        let (this, is_slow) = (self.clone(), self.0.world.chance(|odds| odds.slow_disk));
        let must_wait = is_slow || self.is_hung(&self.0.world.lock(), call);
        let change = async move {
            this.take_time(call, is_slow).await;
            this.0.lock().map(|mut state| effect(&mut state, this.0.node))
        };
        if must_wait { tokio::spawn(change).await? } else { change.await }
    }

    /// The steps between which a fault matters are too close together to be hit by chance. `share`
    /// is lower for the calls that are frequent.
    fn maybe_fail(&self, share: f64, call: Call) -> io::Result<()> {
        self.0.maybe_crash(|odds| odds.crash_at_a_write * share);
        let mut state = self.0.lock()?;
        if !state.chance(|odds| odds.failing_disk * share) {
            return Ok(());
        }
        let panics = state.rng.bool();
        let machine = &mut state.machines[self.0.node];
        if call == Call::Read {
            machine.process.strike()
        } else {
            machine.process.set(true)
        }
        let disk = &mut machine.disk;
        if call == Call::Sync && !panics && disk.synced < disk.log.len() {
            disk.hole.get_or_insert(disk.synced);
            state.counts.count(Event::SyncsThatFailed);
        }
        let how = if panics { "panics" } else { "fails" };
        state.note(format_args!("{}: a {call:?} {how}", NAMES[self.0.node]));
        if panics {
            state.counts.count(Event::PanicsOfTheLog);
            drop(state);
            // This skips the hook, which takes any panic for a bug.
            std::panic::resume_unwind(Box::new(()));
        }
        Err(io::Error::other("a simulated failure"))
    }
}

impl Log for NodeDisk {
    fn state(&self) -> &impl Store {
        self
    }

    async fn end_of_records(&self, known: Lsn) -> io::Result<Lsn> {
        self.take_time(Call::Read, false).await;
        let (mut state, known) = (self.0.lock()?, known.get() as usize);
        let log = &state.machines[self.0.node].disk.log;
        let (end, is_record_end) =
            (end_of_records(log), log.get(..known).map(end_of_records) == Some(known));
        state.require(
            is_record_end,
            format_args!("a node takes the middle of a record for its end"),
        );
        Ok(Lsn::new(end as u64))
    }

    async fn append(&self, start: Lsn, data: &[u8]) -> io::Result<()> {
        let data = data.to_vec();
        self.change(Call::Write, move |state, node| {
            let disk = &mut state.machines[node].disk;
            let (is_at_end, is_whole) = (start.get() == disk.log.len() as u64, disk.hole.is_none());
            disk.log.extend(data);
            state.require(is_at_end, format_args!("an append is not at the end of the log"));
            state.require(is_whole, format_args!("a node builds on WAL whose sync failed"));
        })
        .await?;
        self.maybe_fail(0.3, Call::Write)
    }

    async fn truncate(&self, end: Lsn) -> io::Result<()> {
        self.change(Call::Write, move |state, node| {
            let (disk, end) = (&mut state.machines[node].disk, end.get() as usize);
            if end != disk.log.len() {
                disk.truncate(end);
                state.note(format_args!("{}: truncates to {end}", NAMES[node]));
                state.counts.count(Event::TailsTruncated);
            }
        })
        .await?;
        self.maybe_fail(3.0, Call::Write)
    }

    async fn sync(&self) -> io::Result<()> {
        self.maybe_fail(0.3, Call::Sync)?;
        self.change(Call::Sync, |state, node| {
            let disk = &mut state.machines[node].disk;
            (disk.synced, disk.cut_off) = (disk.log.len(), None);
        })
        .await
    }

    async fn read(&self, start: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        self.take_time(Call::Read, self.0.world.chance(|odds| odds.slow_disk)).await;
        self.maybe_fail(0.1, Call::Read)?;
        let mut state = self.0.lock()?;
        let disk = &state.machines[self.0.node].disk;
        let range = start.get() as usize..start.get() as usize + buffer.len();
        let is_read =
            disk.log[..disk.synced].get(range).map(|wal| buffer.copy_from_slice(wal)).is_some();
        state.require(is_read, format_args!("a node reads WAL that it does not have"));
        Ok(())
    }
}

impl Store for NodeDisk {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        self.take_time(Call::Read, false).await;
        at_once(self.0.lock()?.machines[self.0.node].disk.state.load())
    }

    async fn compare_and_swap(&self, old: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        let (old, new) = (old.map(<[u8]>::to_vec), new.to_vec());
        self.maybe_fail(1.0, Call::Swap)?;
        let swap = self.change(Call::Swap, move |state, node| {
            at_once(state.machines[node].disk.state.compare_and_swap(old.as_deref(), &new))
        });
        let is_swapped = swap.await?;
        self.maybe_fail(1.0, Call::Swap).and(is_swapped)
    }
}
