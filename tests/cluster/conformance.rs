//! The conformance suite passes what is sound, and names the promise that each flaw breaks.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use support::memory::MemoryStore;
use syncrep::Lsn;
use syncrep::conformance::{LogOnTrial, check_log, check_store};
use syncrep::driver::Log;
use syncrep::failover::{FileStore, Store};
use tokio::task::yield_now;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    None,
    MissingIsEmpty,
    KeepsText,
    IsSmall,
    NeverSwapsAgain,
    IgnoresTheCondition,
    CreatesOverAValue,
    ComparesAPrefix,
    Caches,
    ReadsThenWrites,
    ForgetsWithItsClients,

    StartsWithAHeader,
    ReadsShort,
    EndsInMidRecord,
    IgnoresWhereToSearchFrom,
    OnlyMovesItsEnd,
    TruncatesToARecord,
    KeepsBufferedAppends,
    SharesOneCursor,
    HasASmallState,
    ForgetsItsState,
    NeverSyncs,
    SyncsWhenDropped,
    SyncsItsStateWithTheLog,
    DoesNotSyncATruncation,
    SyncsOnlyItsOwnWrites,
    EndsAtDamage,
    ServesDamage,
    IsCreatedAgain,
}

struct FlawedStore {
    flaw: Flaw,
    value: MemoryStore,
    cache: Mutex<Option<Option<Vec<u8>>>>,
}

impl FlawedStore {
    fn new(flaw: Flaw, value: &MemoryStore) -> Self {
        Self { flaw, value: value.clone(), cache: Mutex::default() }
    }
}

impl Drop for FlawedStore {
    fn drop(&mut self) {
        self.value
            .value()
            .take_if(|_| matches!(self.flaw, Flaw::ForgetsWithItsClients | Flaw::ForgetsItsState));
    }
}

impl Store for FlawedStore {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        let value = self.value.value().clone();
        Ok(match self.flaw {
            Flaw::MissingIsEmpty => Some(value.unwrap_or_default()),
            Flaw::Caches => self.cache.lock().unwrap().get_or_insert(value).clone(),
            _ => value,
        })
    }

    async fn compare_and_swap(&self, old: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        let current = self.value.value().clone();
        let is_swapped = match self.flaw {
            Flaw::IsSmall if new.len() > 4096 => return Err(io::ErrorKind::FileTooLarge.into()),
            Flaw::HasASmallState if new.len() > 1 << 20 => {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            Flaw::NeverSwapsAgain if current.is_some() => false,
            Flaw::IgnoresTheCondition => true,
            Flaw::CreatesOverAValue if old.is_none() => true,
            Flaw::ComparesAPrefix => current
                .as_ref()
                .zip(old)
                .map_or(current.as_deref() == old, |(a, b)| a.starts_with(b)),
            _ => current.as_deref() == old,
        };
        if self.flaw == Flaw::ReadsThenWrites {
            yield_now().await;
        }
        if is_swapped {
            let new = if self.flaw == Flaw::KeepsText {
                String::from_utf8_lossy(new).as_bytes().into()
            } else {
                new.into()
            };
            (*self.value.value(), *self.cache.lock().unwrap()) = (Some(new), None);
        }
        Ok(is_swapped)
    }
}

#[tokio::test]
async fn each_flaw_of_a_store_is_found() {
    let flaws = [
        (Flaw::MissingIsEmpty, "has no value"),
        (Flaw::KeepsText, "exactly the bytes"),
        (Flaw::IsSmall, "expects the current value succeeds"),
        (Flaw::NeverSwapsAgain, "expects the current value succeeds"),
        (Flaw::IgnoresTheCondition, "anything else fails"),
        (Flaw::CreatesOverAValue, "anything else fails"),
        (Flaw::ComparesAPrefix, "anything else fails"),
        (Flaw::Caches, "every client sees"),
        (Flaw::ReadsThenWrites, "exactly one succeeds"),
        (Flaw::ForgetsWithItsClients, "outlives its clients"),
    ];
    for (flaw, promise) in flaws {
        let value = MemoryStore::default();
        let broken = check_store(async || Ok(FlawedStore::new(flaw, &value))).await.unwrap_err();
        assert!(broken.promise().contains(promise), "{flaw:?}: {broken}");
    }
    let (value, directory) = (MemoryStore::default(), tempfile::tempdir().unwrap());
    check_store(async || Ok(FlawedStore::new(Flaw::None, &value))).await.unwrap();
    check_store(async || Ok(FileStore::new(directory.path().join("record")))).await.unwrap();
}

/// A record is a line of letters, and any other byte is damage.
#[derive(Default)]
struct Platter {
    cached: Vec<u8>,
    synced: Vec<u8>,
    state_at_sync: Option<Vec<u8>>,
    is_lost: bool,
}

struct Machine(Flaw, Arc<Mutex<Platter>>, MemoryStore);

struct FlawedLog {
    flaw: Flaw,
    platter: Arc<Mutex<Platter>>,
    state: FlawedStore,
    cursor: Mutex<usize>,
    has_appended: Mutex<bool>,
}

impl LogOnTrial for Machine {
    type Log = FlawedLog;

    async fn open(&mut self) -> io::Result<FlawedLog> {
        let Self(flaw, platter, state) = self;
        if platter.lock().unwrap().is_lost && *flaw != Flaw::IsCreatedAgain {
            return Err(io::ErrorKind::NotFound.into());
        }
        let (platter, state) = (Arc::clone(platter), FlawedStore::new(*flaw, state));
        Ok(FlawedLog { flaw: *flaw, platter, state, cursor: 0.into(), has_appended: false.into() })
    }

    fn record(&self, text: &str) -> Vec<u8> {
        format!("{text}\n").into()
    }

    fn cut_power(&mut self) -> bool {
        let Platter { synced, state_at_sync, .. } = std::mem::take(&mut *self.1.lock().unwrap());
        if self.0 == Flaw::SyncsItsStateWithTheLog {
            self.2.value().clone_from(&state_at_sync);
        }
        // The log that is open keeps the old one.
        let platter = Platter { cached: synced.clone(), synced, state_at_sync, is_lost: false };
        self.1 = Arc::new(platter.into());
        true
    }

    fn damage_first_record(&mut self) -> bool {
        self.1.lock().unwrap().cached[1] = 0;
        true
    }

    fn lose_log(&mut self) -> bool {
        *self.1.lock().unwrap() = Platter { is_lost: true, ..Platter::default() };
        true
    }
}

impl Drop for FlawedLog {
    fn drop(&mut self) {
        if self.flaw == Flaw::SyncsWhenDropped {
            let Platter { cached, synced, .. } = &mut *self.platter();
            synced.clone_from(cached);
        }
    }
}

impl FlawedLog {
    fn platter(&self) -> MutexGuard<'_, Platter> {
        self.platter.lock().unwrap()
    }

    async fn seek(&self, position: Lsn) -> usize {
        *self.cursor.lock().unwrap() = position.get() as usize;
        yield_now().await;
        if self.flaw == Flaw::SharesOneCursor {
            *self.cursor.lock().unwrap()
        } else {
            position.get() as usize
        }
    }
}

fn last_line_end(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1)
}

impl Log for FlawedLog {
    fn state(&self) -> &impl Store {
        &self.state
    }

    async fn end_of_records(&self, known: Lsn) -> io::Result<Lsn> {
        let log = &self.platter().cached;
        let end = match (self.flaw, log.iter().take(100).position(|&byte| byte == 0)) {
            (Flaw::StartsWithAHeader, _) => last_line_end(log) + 8,
            (Flaw::EndsInMidRecord, _) => log.len(),
            (Flaw::IgnoresWhereToSearchFrom, _) => last_line_end(&log[known.get() as usize..]),
            (Flaw::EndsAtDamage, Some(damage)) => last_line_end(&log[..damage]),
            (Flaw::ServesDamage, _) | (_, None) => last_line_end(log),
            (_, Some(_)) => return Err(io::ErrorKind::InvalidData.into()),
        };
        Ok(Lsn::new(end as u64))
    }

    async fn append(&self, start: Lsn, data: &[u8]) -> io::Result<()> {
        let start = self.seek(start).await;
        let log = &mut self.platter().cached;
        log.resize(log.len().max(start + data.len()), 0);
        log[start..][..data.len()].copy_from_slice(data);
        *self.has_appended.lock().unwrap() = true;
        Ok(())
    }

    async fn truncate(&self, end: Lsn) -> io::Result<()> {
        let (Platter { cached: log, synced, .. }, end) = (&mut *self.platter(), end.get() as usize);
        log.truncate(match self.flaw {
            Flaw::KeepsBufferedAppends if log.len() > synced.len() => log.len(),
            Flaw::OnlyMovesItsEnd => log.len(),
            Flaw::TruncatesToARecord => last_line_end(&log[..end]),
            _ => end,
        });
        Ok(())
    }

    async fn sync(&self) -> io::Result<()> {
        let Platter { cached, synced, state_at_sync, .. } = &mut *self.platter();
        state_at_sync.clone_from(&self.state.value.value());
        match self.flaw {
            Flaw::NeverSyncs | Flaw::SyncsWhenDropped => {}
            Flaw::DoesNotSyncATruncation if cached.len() < synced.len() => {}
            Flaw::SyncsOnlyItsOwnWrites if !*self.has_appended.lock().unwrap() => {}
            _ => synced.clone_from(cached),
        }
        Ok(())
    }

    async fn read(&self, start: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        let start = self.seek(start).await;
        let length =
            if self.flaw == Flaw::ReadsShort { buffer.len().min(1 << 16) } else { buffer.len() };
        let platter = self.platter();
        let bytes =
            platter.cached.get(start..start + length).ok_or(io::ErrorKind::UnexpectedEof)?;
        buffer[..length].copy_from_slice(bytes);
        Ok(())
    }
}

#[tokio::test]
async fn each_flaw_of_a_log_is_found() {
    let flaws = [
        (Flaw::StartsWithAHeader, "a new log is empty"),
        (Flaw::HasASmallState, "expects the current value succeeds"),
        (Flaw::ReadsShort, "exactly the bytes that were appended"),
        (Flaw::EndsInMidRecord, "the last whole one"),
        (Flaw::IgnoresWhereToSearchFrom, "the last whole one"),
        (Flaw::OnlyMovesItsEnd, "a truncation removes"),
        (Flaw::TruncatesToARecord, "a truncation removes"),
        (Flaw::KeepsBufferedAppends, "a truncation removes"),
        (Flaw::SharesOneCursor, "reads may overlap"),
        (Flaw::ForgetsItsState, "is opened again"),
        (Flaw::NeverSyncs, "every append and truncation"),
        (Flaw::SyncsWhenDropped, "every append and truncation"),
        (Flaw::SyncsItsStateWithTheLog, "a swap of the state is durable"),
        (Flaw::DoesNotSyncATruncation, "every append and truncation"),
        (Flaw::SyncsOnlyItsOwnWrites, "an earlier process"),
        (Flaw::EndsAtDamage, "damage"),
        (Flaw::ServesDamage, "damage"),
        (Flaw::IsCreatedAgain, "a state without its log"),
    ];
    let check = |flaw| check_log(Machine(flaw, Arc::default(), MemoryStore::default()));
    for (flaw, promise) in flaws {
        let broken = check(flaw).await.expect_err(promise);
        assert!(broken.promise().contains(promise), "{flaw:?}: {broken}");
    }
    assert_eq!(check(Flaw::None).await.unwrap().promises(), [""; 0]);
}
