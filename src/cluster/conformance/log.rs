//! The promises of a log.

use std::io;

use super::store::{check_clients, require_value};
use super::{Broken, Promise, noise, overlapping};
use crate::cluster::failover::Store;
use crate::cluster::log::Log;
use crate::limits;
use crate::lsn::Lsn;

const STARTS_EMPTY: Promise = Promise("a new log is empty");
const KEEPS_BYTES: Promise = Promise("a read gives exactly the bytes that were appended there");
const FINDS_END: Promise = Promise("the end of the records is that of the last whole one");
const TRUNCATES: Promise = Promise("a truncation removes all after its position, and nothing else");
const MENDS: Promise = Promise("mending, if it is supported, changes no other bytes");
const READS_BESIDE: Promise = Promise("reads may overlap each other, an append and a sync");
const REOPENS: Promise = Promise("a log that is opened again has what was synced, and its state");
const SYNCS: Promise = Promise("a sync makes every append and truncation so far durable");
const SYNCS_EARLIER: Promise =
    Promise("a sync also makes durable what an earlier process has left");
const KEEPS_STATE: Promise = Promise("a swap of the state is durable when it returns");
const SEES_DAMAGE: Promise =
    Promise("damage to what was synced is an error, not the end of the log");
const SEES_LOSS: Promise = Promise("a state without its log is an error, not an empty log");

/// A test fixture that opens your log and injects faults into its storage. The storage must start empty.
///
/// `cut_power`, `damage_first_record` and `lose_log` inject the faults. Each returns whether it did so; by
/// default it does nothing and returns `false`.
///
/// ```
/// # use std::{io, path::PathBuf};
/// # use syncrep::{conformance::*, driver::FileLog};
/// struct Files(PathBuf);
///
/// impl LogOnTrial for Files {
///     type Log = FileLog;
///
///     async fn open(&mut self) -> io::Result<FileLog> {
///         FileLog::open(&self.0).await
///     }
///
///     fn record(&self, text: &str) -> Vec<u8> {
///         [&[0xF5, 0x52], &(text.len() as u32).to_be_bytes()[..], text.as_bytes()].concat()
///     }
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// let untried = check_log(Files(directory.path().into())).await?;
/// assert_eq!(untried.promises().len(), 5, "no fault was made");
/// # Ok(()) }
/// ```
pub trait LogOnTrial {
    /// The log to be checked.
    type Log: Log;

    /// Opens the log, as a starting node would.
    fn open(&mut self) -> impl Future<Output = io::Result<Self::Log>>;

    /// Encodes `text`, which has only ASCII letters, as one whole record, exactly as the log stores it.
    fn record(&self, text: &str) -> Vec<u8>;

    /// Simulates a power cut: discards every unsynced write to the log and its state. The log is still
    /// open, and is dropped next. Anything that it writes while being dropped must be discarded too.
    fn cut_power(&mut self) -> bool {
        false
    }

    /// Changes a stored byte of the first record. The log is not open.
    fn damage_first_record(&mut self) -> bool {
        false
    }

    /// Removes the log, which is not open, and leaves its state.
    fn lose_log(&mut self) -> bool {
        false
    }
}

/// The promises that could not be checked, since the fixture could not inject their faults.
#[derive(Debug)]
#[must_use = "these promises may be broken"]
pub struct Untried(Vec<&'static str>);

impl Untried {
    /// Each unchecked promise, as a sentence.
    pub fn promises(&self) -> &[&'static str] {
        &self.0
    }
}

/// Checks a log, and the store of its state. It writes some 20 MB.
///
/// # Errors
///
/// The first promise that is found broken.
pub async fn check_log(mut on_trial: impl LogOnTrial) -> Result<Untried, Broken> {
    let log = STARTS_EMPTY.call(on_trial.open().await)?;
    let mut trial =
        Trial { on_trial, bytes: Vec::new(), ends: vec![0], state: Vec::new(), records: 0 };
    trial.require_end(STARTS_EMPTY, &log).await?;
    trial.state = check_clients(&[log.state()], limits::ENCODED_BYTES).await?;
    trial.check_appends(&log).await?;
    trial.check_truncations(&log).await?;
    trial.check_overlapping_reads(&log).await?;
    trial.check_mending(&log).await?;
    drop(log);
    drop(trial.reopen(REOPENS).await?);

    let mut untried = Vec::new();
    if !trial.check_power_cuts().await? {
        untried.extend([SYNCS.0, KEEPS_STATE.0, SYNCS_EARLIER.0]);
    }
    if trial.on_trial.damage_first_record() {
        trial.check_damage().await?;
    } else {
        untried.push(SEES_DAMAGE.0);
    }
    if trial.on_trial.lose_log() {
        SEES_LOSS.require(trial.end_on_opening().await.is_err(), || "It has opened.".into())?;
    } else {
        untried.push(SEES_LOSS.0);
    }
    Ok(Untried(untried))
}

/// What the log should hold.
struct Trial<T> {
    on_trial: T,
    bytes: Vec<u8>,
    /// Zero, and the end of each whole record.
    ends: Vec<usize>,
    state: Vec<u8>,
    records: u64,
}

fn at(position: usize) -> Lsn {
    Lsn::new(position as u64)
}

impl<T: LogOnTrial> Trial<T> {
    fn record(&mut self, letters: usize) -> Vec<u8> {
        self.records += 1;
        let letters =
            noise(self.records, letters).into_iter().map(|byte| char::from(b'a' + byte % 26));
        self.on_trial.record(&String::from_iter(letters))
    }

    fn record_end(&self) -> usize {
        self.ends[self.ends.len() - 1]
    }

    async fn append(&mut self, promise: Promise, log: &T::Log, bytes: &[u8]) -> Result<(), Broken> {
        promise.call(log.append(at(self.bytes.len()), bytes).await)?;
        self.bytes.extend(bytes);
        Ok(())
    }

    /// Appends a record, and syncs.
    async fn commit(
        &mut self,
        promise: Promise,
        log: &T::Log,
        letters: usize,
    ) -> Result<(), Broken> {
        let record = self.record(letters);
        self.append(promise, log, &record).await?;
        self.ends.push(self.bytes.len());
        promise.call(log.sync().await)
    }

    async fn truncate(&mut self, promise: Promise, log: &T::Log, end: usize) -> Result<(), Broken> {
        promise.call(log.truncate(at(end)).await)?;
        self.bytes.truncate(end);
        self.ends.retain(|&record_end| record_end <= end);
        promise.call(log.sync().await)
    }

    async fn require_end(&self, promise: Promise, log: &T::Log) -> Result<(), Broken> {
        for known in [0, self.ends[self.ends.len() / 2], self.record_end()] {
            let (found, expected) =
                (promise.call(log.end_of_records(at(known)).await)?, self.record_end());
            promise.require(found == at(expected), || {
                format!(
                    "Its records end at byte {expected}. Asked from byte {known}, it says {}.",
                    found.get()
                )
            })?;
        }
        Ok(())
    }

    async fn require_bytes(
        &self,
        promise: Promise,
        log: &T::Log,
        start: usize,
        end: usize,
    ) -> Result<(), Broken> {
        let mut found = Vec::from_iter(self.bytes[start..end].iter().map(|byte| !byte));
        promise.call(log.read(at(start), &mut found).await)?;
        promise
            .require(found == self.bytes[start..end], || format!("Bytes {start} to {end} differ."))
    }

    async fn require_all(&self, promise: Promise, log: &T::Log) -> Result<(), Broken> {
        self.require_end(promise, log).await?;
        self.require_bytes(promise, log, 0, self.bytes.len()).await
    }

    async fn check_appends(&mut self, log: &T::Log) -> Result<(), Broken> {
        for letters in [30, 1, 700, 4096, 70_000, 3 << 20, 30] {
            self.commit(KEEPS_BYTES, log, letters).await?;
        }
        let length = self.bytes.len();
        for (start, end) in [(0, length), (1, 2), (9, 5000), (4095, 200_000), (length - 1, length)]
        {
            self.require_bytes(KEEPS_BYTES, log, start, end).await?;
        }
        self.require_end(FINDS_END, log).await?;

        // A standby gets records in pieces that begin and end anywhere.
        let records = [self.record(12), self.record(12)];
        let (stream, first_end) = (records.concat(), length + records[0].len());
        for (index, piece) in stream[..2].chunks(1).chain(stream[2..].chunks(5)).enumerate() {
            self.append(KEEPS_BYTES, log, piece).await?;
            let passed = self.bytes.len() - piece.len() + 1..=self.bytes.len();
            self.ends.extend(
                [first_end, length + stream.len()].into_iter().filter(|end| passed.contains(end)),
            );
            // Now and then, two appends share a sync.
            if index % 3 != 2 || self.bytes.len() == length + stream.len() {
                KEEPS_BYTES.call(log.sync().await)?;
                self.require_bytes(KEEPS_BYTES, log, length, self.bytes.len()).await?;
                self.require_end(FINDS_END, log).await?;
            }
        }
        Ok(())
    }

    async fn check_truncations(&mut self, log: &T::Log) -> Result<(), Broken> {
        // What follows a shorter record must not come back, nor the rest of one that was cut.
        let (last, sixth) = (self.bytes.len(), self.ends[6]);
        for end in [last, last - 1, self.ends[7], sixth - 100_000, self.ends[2], 0] {
            self.truncate(TRUNCATES, log, end).await?;
            self.require_all(TRUNCATES, log).await?;
            self.truncate(TRUNCATES, log, self.record_end()).await?;
            self.commit(TRUNCATES, log, 12).await?;
            self.require_all(TRUNCATES, log).await?;
        }

        // A node that is fenced cuts off what it has just appended, with no sync in between.
        let unsynced = self.record(40);
        self.append(TRUNCATES, log, &unsynced).await?;
        self.truncate(TRUNCATES, log, self.record_end()).await?;
        self.require_all(TRUNCATES, log).await?;
        self.commit(TRUNCATES, log, 12).await?;
        self.require_all(TRUNCATES, log).await
    }

    async fn check_overlapping_reads(&mut self, log: &T::Log) -> Result<(), Broken> {
        self.commit(READS_BESIDE, log, 100_000).await?;
        for _ in 0..20 {
            let (record, end, this) = (self.record(5000), self.bytes.len(), &*self);
            let call = async |turn: usize| match turn {
                1 => READS_BESIDE
                    .call(async { log.append(at(end), &record).await.and(log.sync().await) }.await),
                _ => this.require_bytes(READS_BESIDE, log, turn * 10_007, end - turn * 101).await,
            };
            overlapping((0..4).map(call)).await.into_iter().collect::<Result<(), Broken>>()?;
            self.bytes.extend(record);
            self.ends.push(self.bytes.len());
        }
        self.require_all(READS_BESIDE, log).await
    }

    async fn check_mending(&self, log: &T::Log) -> Result<(), Broken> {
        // In mid-record, and at the very end.
        for part in
            [self.ends[3] + 1..self.ends[3] + 70_000, self.bytes.len() - 9..self.bytes.len()]
        {
            match log.mend(at(part.start), &self.bytes[part]).await {
                Err(error) if error.kind() == io::ErrorKind::Unsupported => return Ok(()),
                outcome => MENDS.call(outcome)?,
            }
        }
        self.require_all(MENDS, log).await
    }

    async fn reopen(&mut self, promise: Promise) -> Result<T::Log, Broken> {
        let log = promise.call(self.on_trial.open().await)?;
        self.require_end(promise, &log).await?;
        promise.call(log.sync().await)?;
        self.require_bytes(promise, &log, 0, self.record_end()).await?;
        require_value(promise, log.state(), Some(&self.state)).await?;
        self.truncate(promise, &log, self.record_end()).await.map(|()| log)
    }

    /// Returns whether the power could be cut. If not, this still checks openings.
    async fn check_power_cuts(&mut self) -> Result<bool, Broken> {
        let mut log = self.reopen(REOPENS).await?;
        for truncates in [false, true] {
            self.commit(REOPENS, &log, 30).await?;
            if truncates {
                self.truncate(REOPENS, &log, self.ends[3] - 1).await?;
            }
            (log, _) = self.cut_power(SYNCS, log).await?;
        }
        let old = std::mem::replace(&mut self.state, b"the last state".into());
        let is_swapped =
            REOPENS.call(log.state().compare_and_swap(Some(&old), &self.state).await)?;
        REOPENS.require(is_swapped, || "A swap of its state was refused.".into())?;
        (log, _) = self.cut_power(KEEPS_STATE, log).await?;

        // A process that is killed may or may not leave what it had not synced.
        let (record, start) = (self.record(30), self.bytes.len());
        REOPENS.call(log.append(at(start), &record).await)?;
        drop(log);
        let log = REOPENS.call(self.on_trial.open().await)?;
        if REOPENS.call(log.end_of_records(Lsn::ZERO).await)? > at(start) {
            self.bytes.extend(record);
            self.ends.push(self.bytes.len());
        }
        REOPENS.call(log.sync().await)?;
        self.cut_power(SYNCS_EARLIER, log).await.map(|(_, is_cut)| is_cut)
    }

    /// Opens the log again, and says whether the power could be cut before that.
    async fn cut_power(&mut self, promise: Promise, log: T::Log) -> Result<(T::Log, bool), Broken> {
        // In this order, since a power cut runs no destructor.
        let is_cut = self.on_trial.cut_power();
        drop(log);
        self.reopen(if is_cut { promise } else { REOPENS }).await.map(|log| (log, is_cut))
    }

    async fn end_on_opening(&mut self) -> io::Result<(T::Log, Lsn)> {
        let log = self.on_trial.open().await?;
        log.end_of_records(Lsn::ZERO).await.map(|end| (log, end))
    }

    /// It may be found at the opening, or only when those bytes are read.
    async fn check_damage(&mut self) -> Result<(), Broken> {
        let Ok((log, end)) = self.end_on_opening().await else { return Ok(()) };
        SEES_DAMAGE.require(end == at(self.record_end()), || {
            format!("It now ends at byte {}.", end.get())
        })?;
        let mut first = vec![0; self.ends[1]];
        let is_refused = log.read(Lsn::ZERO, &mut first).await.is_err();
        SEES_DAMAGE.require(is_refused || self.bytes.starts_with(&first), || {
            "A read gave the damaged bytes.".into()
        })
    }
}
