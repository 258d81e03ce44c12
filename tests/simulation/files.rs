//! The real `FileLog`, on a file system that loses power, fills up, flips bits and loses files.

use std::io;
use std::sync::Arc;

use syncrep::Lsn;
use syncrep::driver::{BaseStore, Directory, File, FileLog, Log, TrimmableLog};
use syncrep::failover::Store;

use crate::counts::Event;
use crate::disk::{Call, NodeDisk};
use crate::ledger::Digest;
use crate::world::{NAMES, Process, State};

#[allow(dead_code, reason = "the file log's own tests use the rest")]
#[path = "../../src/cluster/file_log/tests/power.rs"]
mod power;

use self::power::{Disk, Failure};

/// A few batches.
const SEGMENT_BYTES: u64 = 256;

/// What one machine keeps, in a run on files.
#[derive(Default)]
pub struct Files {
    disk: Disk,
    /// Whether its power goes at some step of the file system, to come.
    is_doomed: bool,
    /// Whether anything has been done to it, since its node opened, that may stop that.
    pub may_fail: bool,
    /// What a ledger with a disk of its own has there.
    pub flushed: Digest,
    /// No base that was written or loaded here is beyond this.
    pub furthest_base: u64,
    /// As its node last said.
    pub is_whole: bool,
    /// Until its ledger is filled again. Its log still counts, so its node does not say that it is rebuilding.
    pub has_lost_ledger: bool,
}

impl Files {
    /// The process that is gone keeps the old disk, which nobody looks at again.
    pub fn crash(&mut self, rng: Option<&mut fastrand::Rng>) {
        self.disk =
            rng.map_or_else(|| self.disk.copy().healed(), |rng| self.disk.after_power_cut(rng));
        self.is_doomed = false;
    }

    pub fn wipe_log(&mut self) {
        *self = Self { flushed: self.flushed, ..Self::default() };
    }

    pub fn has_lost_power(&self) -> bool {
        self.is_doomed && self.disk.has_failed()
    }

    pub fn heal(&mut self) {
        if !self.has_lost_power() {
            (self.disk, self.is_doomed) = (self.disk.healed(), false);
        }
    }
}

impl State {
    /// Its steps are too close together for a crash at a random moment to fall between them.
    pub fn doom_disk(&mut self, node: usize) {
        let (files, is_full) = (&mut self.machines[node].files, self.rng.u8(..3) == 0);
        if !files.has_lost_power() {
            let failure = if is_full { Failure::NoRoom } else { Failure::Everything };
            files.disk.clone().failing_after(self.rng.u64(..60), failure);
            (files.is_doomed, files.may_fail) = (!is_full, true);
            self.note(format_args!(
                "{}: its disk will {}",
                NAMES[node],
                if is_full { "fill" } else { "die" }
            ));
        }
    }

    pub fn harm_a_file(&mut self, node: usize) {
        let (files, rng) = (&mut self.machines[node].files, &mut self.rng);
        let kind = rng
            .choice([".wal", ".wal", ".wal", ".wal", ".patch", ".base", "head", "state"])
            .unwrap();
        let Some(name) = rng.choice(files.disk.names_ending(kind)) else { return };
        // Damage in the very last batch cannot be told from a torn write.
        let bytes = if kind == ".wal" { files.disk.last_write(&name) } else { 200 };
        let offset = rng.usize(..bytes.max(1));
        let event = match rng.u8(..6) {
            0 => Event::FilesLost,
            1 => Event::SectorsSpoilt,
            _ => Event::BitsFlipped,
        };
        match event {
            Event::FilesLost => files.disk.lose(&name),
            Event::SectorsSpoilt => files.disk.spoil_sector(&name, offset),
            _ => files.disk.flip_bit(&name, offset),
        }
        files.may_fail = true;
        self.counts.count(event);
        self.note(format_args!("{}: {event:?}, in {kind} at {offset}", NAMES[node]));
    }
}

/// It adds only time, and the death of its process.
pub struct LogOnFiles {
    log: FileLog,
    timing: NodeDisk,
}

impl LogOnFiles {
    pub async fn open(process: &Process) -> io::Result<Self> {
        let disk = process.lock()?.machines[process.node].files.disk.clone();
        let directory: Arc<dyn Directory> = Arc::new(disk);
        let log = FileLog::simulated(directory, SEGMENT_BYTES).await?;
        Ok(Self { log, timing: NodeDisk(process.clone()) })
    }

    pub fn inner(&self) -> &FileLog {
        &self.log
    }

    async fn slowly<T>(
        &self,
        call: Call,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let process = &self.timing.0;
        self.timing.take_time(call, process.world.chance(|odds| odds.slow_disk)).await;
        drop(process.lock()?);
        let outcome = work.await;
        if outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::StorageFull) {
            process.world.count(Event::CallsThatFoundTheDiskFull);
        }
        outcome
    }

    /// For a trim or a restart.
    async fn move_start(
        &self,
        event: Event,
        work: impl Future<Output = io::Result<()>>,
    ) -> io::Result<()> {
        let process = &self.timing.0;
        if process.world.chance(|odds| odds.crash_at_a_write * 3.0) {
            process.lock()?.doom_disk(process.node);
        }
        let (outcome, start) =
            (self.slowly(Call::Write, work).await, self.log.start().await?.get());
        let mut state = process.lock()?;
        state.counts.count(if outcome.is_ok() { event } else { Event::TrimsCutShort });
        state.note(format_args!("{}: its log starts at {start}", NAMES[process.node]));
        let Files { flushed, furthest_base, .. } = state.machines[process.node].files;
        let is_kept =
            event != Event::Trims || outcome.is_err() || start <= flushed.end.max(furthest_base);
        state.require(is_kept, format_args!("a node trims what it has not durably applied"));
        outcome
    }
}

impl Log for LogOnFiles {
    const IS_LENGTH_PREFIXED: bool = true;

    fn state(&self) -> &impl Store {
        self
    }

    async fn start(&self) -> io::Result<Lsn> {
        self.log.start().await
    }

    async fn end_of_records(&self, known: Lsn) -> io::Result<Lsn> {
        self.slowly(Call::Read, self.log.end_of_records(known)).await
    }

    async fn append(&self, start: Lsn, data: &[u8]) -> io::Result<()> {
        self.slowly(Call::Write, self.log.append(start, data)).await
    }

    async fn truncate(&self, end: Lsn) -> io::Result<()> {
        self.timing.0.note(format_args!("truncates to {}", end.get()));
        self.slowly(Call::Write, self.log.truncate(end)).await
    }

    async fn sync(&self) -> io::Result<()> {
        self.slowly(Call::Sync, self.log.sync()).await
    }

    async fn read(&self, start: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        self.slowly(Call::Read, self.log.read(start, buffer)).await
    }

    async fn mend(&self, start: Lsn, data: &[u8]) -> io::Result<()> {
        let process = &self.timing.0;
        process.note(format_args!("mends {} bytes from {}", data.len(), start.get()));
        self.slowly(Call::Write, self.log.mend(start, data))
            .await
            .map(|()| process.world.count(Event::PatchesMade))
    }
}

impl TrimmableLog for LogOnFiles {
    fn bases(&self) -> &BaseStore {
        self.log.bases()
    }

    async fn trim(&self, position: Lsn) -> io::Result<()> {
        self.move_start(Event::Trims, self.log.trim(position)).await
    }

    async fn restart(&self, start: Lsn) -> io::Result<()> {
        self.move_start(Event::LogsRestarted, self.log.restart(start)).await
    }
}

impl Store for LogOnFiles {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        self.slowly(Call::Read, self.log.state().load()).await
    }

    async fn compare_and_swap(&self, old: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        let is_swapped =
            self.slowly(Call::Swap, self.log.state().compare_and_swap(old, new)).await?;
        let process = &self.timing.0;
        let is_whole = !syncrep::failover::NodeState::decode(new).unwrap().is_rebuilding();
        let mut state = process.lock()?;
        let was_whole = std::mem::replace(
            &mut state.machines[process.node].files.is_whole,
            is_whole && is_swapped,
        );
        if was_whole != is_whole {
            state.note(format_args!("{}: is whole: {is_whole}", NAMES[process.node]));
            state.counts.count(if is_whole { Event::RebuildsEnded } else { Event::RebuildsBegun });
        }
        Ok(is_swapped)
    }
}
