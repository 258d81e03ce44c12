//! A disk that loses what was not synced, and a store that is slow, fails, and acts late.

use std::future::pending;
use std::io;

use fastrand::Rng;
use syncrep::Lsn;
use syncrep::driver::Log;
use syncrep::failover::Store;

use crate::world::{Event, Strike, World};

#[derive(Default)]
pub struct Disk {
    /// As a process sees it.
    pub log: Vec<u8>,
    /// How much of that is durable as it stands.
    synced: usize,
    /// What a truncation has removed, until that is synced.
    cut_off: Option<Vec<u8>>,
    pub state: Option<Vec<u8>>,
}

impl Disk {
    /// Returns whether the log has changed.
    pub fn lose_power(&mut self, rng: &mut Rng) -> bool {
        let before = self.log.clone();
        match self.cut_off.take().filter(|_| rng.bool()) {
            Some(tail) => drop(self.log.splice(self.synced.., tail)),
            None => self.log.truncate(rng.usize(self.synced..=self.log.len())),
        }
        self.synced = self.log.len();
        self.log != before
    }
}

/// A record is a byte with its length, and the rest of it.
pub fn end_of_records(log: &[u8]) -> usize {
    let ends = std::iter::successors(Some(0), |&at| Some(at + usize::from(*log.get(at)?).max(1)));
    ends.take_while(|&end| end <= log.len()).last().unwrap()
}

#[derive(Clone)]
pub struct NodeDisk {
    pub world: World,
    pub node: usize,
}

impl NodeDisk {
    fn with<R>(&self, access: impl FnOnce(&mut Disk) -> R) -> R {
        access(&mut self.world.lock().machines[self.node].disk)
    }

    fn require(&self, holds: bool, failure: &str) {
        if !holds {
            self.world.lock().oracle.violation.get_or_insert(failure.into());
        }
    }

    async fn take_time(&self) {
        if self.world.chance(|odds| odds.slow_disk) {
            self.world.sleep(1..=3).await;
        }
    }

    /// The steps between which a crash matters are too close together to be hit by chance.
    async fn maybe_crash(&self) {
        if self.world.chance(|odds| odds.crash_at_a_write) {
            self.world.lock().struck.push((self.node, Strike::Crash));
            pending().await
        }
    }
}

impl Log for NodeDisk {
    fn state(&self) -> &impl Store {
        self
    }

    async fn end_of_records(&self, known: Lsn) -> io::Result<Lsn> {
        let known = known.get() as usize;
        let is_record_end =
            self.with(|disk| disk.log.get(..known).map(end_of_records) == Some(known));
        self.require(is_record_end, "a node takes the middle of a record for its end");
        Ok(Lsn::new(self.with(|disk| end_of_records(&disk.log)) as u64))
    }

    async fn append(&self, start: Lsn, data: &[u8]) -> io::Result<()> {
        self.with(|disk| {
            assert_eq!(start.get(), disk.log.len() as u64);
            disk.log.extend(data);
        });
        Ok(())
    }

    async fn truncate(&self, end: Lsn) -> io::Result<()> {
        let end = end.get() as usize;
        if end == self.with(|disk| disk.log.len()) {
            return Ok(());
        }
        self.world.note(self.node, format_args!("truncates to {end}"));
        self.world.lock().counts.count(Event::TailsTruncated);
        self.with(|disk| {
            if end < disk.synced {
                let earlier = disk.cut_off.take().unwrap_or_default();
                disk.cut_off = Some([&disk.log[end..disk.synced], &earlier].concat());
                disk.synced = end;
            }
            drop(disk.log.split_off(end));
        });
        self.maybe_crash().await;
        Ok(())
    }

    async fn sync(&self) -> io::Result<()> {
        self.take_time().await;
        // Syncs are many times as frequent as the other writes.
        if self.world.chance(|_| 0.1) {
            self.maybe_crash().await;
        }
        self.with(|disk| (disk.synced, disk.cut_off) = (disk.log.len(), None));
        Ok(())
    }

    async fn read(&self, start: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        self.take_time().await;
        let range = start.get() as usize..start.get() as usize + buffer.len();
        let read = self
            .with(|disk| disk.log[..disk.synced].get(range).map(|wal| buffer.copy_from_slice(wal)));
        self.require(read.is_some(), "a node reads WAL that it does not have");
        Ok(())
    }
}

impl Store for NodeDisk {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        Ok(self.with(|disk| disk.state.clone()))
    }

    async fn compare_and_swap(&self, old: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        self.maybe_crash().await;
        self.take_time().await;
        let is_swapped = self.with(|disk| swap(&mut disk.state, old, new));
        self.maybe_crash().await;
        Ok(is_swapped)
    }
}

pub fn swap(value: &mut Option<Vec<u8>>, old: Option<&[u8]>, new: &[u8]) -> bool {
    let is_unchanged = value.as_deref() == old;
    if is_unchanged {
        *value = Some(new.to_vec());
    }
    is_unchanged
}

/// The cluster's store, as one node reaches it.
#[derive(Clone)]
pub struct RemoteStore {
    pub world: World,
    pub node: usize,
}

impl RemoteStore {
    async fn travel(&self) -> io::Result<()> {
        self.world.sleep(0..=1).await;
        if self.world.lock().machines[self.node].is_cut_off_from_store {
            self.world.sleep(0..=10).await;
            return Err(io::ErrorKind::HostUnreachable.into());
        }
        Ok(())
    }
}

impl Store for RemoteStore {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        self.travel().await?;
        let value = self.world.lock().record.clone();
        self.travel().await.map(|()| value)
    }

    async fn compare_and_swap(&self, old: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        self.travel().await?;
        if self.world.chance(|odds| odds.failing_store) {
            self.world.lock().late_swaps.push((old.map(<[u8]>::to_vec), new.to_vec()));
            return Err(io::ErrorKind::TimedOut.into());
        }
        let is_swapped = swap(&mut self.world.lock().record, old, new);
        self.travel().await.map(|()| is_swapped)
    }
}
