//! A log of the host's own, with records in its own format, under a replica and under the checks.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use syncrep::conformance::{LogOnTrial, check_trimming};
use syncrep::driver::{BaseStore, Config, Log, Replica, StateMachine, TrimmableLog};
use syncrep::failover::Store;
use syncrep::{Lsn, Policy};
use tokio::io::{AsyncBufRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::rig::{MemoryStore, new_store, sleep};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    SplitsEarly,
    TrimsInMidRecord,
    TrimsTooMuch,
    RestartsOnlyForwards,
}

/// Each record is a line.
#[derive(Clone)]
struct Lines<const SPLITS_EARLY: bool> {
    /// Its start, and its bytes from there on.
    kept: Arc<Mutex<(usize, Vec<u8>)>>,
    state: MemoryStore,
    bases: BaseStore,
    flaw: Option<Flaw>,
}

impl<const E: bool> Lines<E> {
    fn new(directory: &std::path::Path, flaw: Option<Flaw>) -> Self {
        Self {
            kept: Arc::default(),
            state: MemoryStore::default(),
            bases: BaseStore::open(directory).unwrap(),
            flaw,
        }
    }
}

fn whole_lines(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1)
}

impl<const E: bool> Log for Lines<E> {
    fn state(&self) -> &impl Store {
        &self.state
    }

    async fn start(&self) -> io::Result<Lsn> {
        Ok(Lsn::new(self.kept.lock().unwrap().0 as u64))
    }

    async fn end_of_records(&self, _: Lsn) -> io::Result<Lsn> {
        let (start, bytes) = &*self.kept.lock().unwrap();
        Ok(Lsn::new((start + whole_lines(bytes)) as u64))
    }

    async fn append(&self, _: Lsn, data: &[u8]) -> io::Result<()> {
        self.kept.lock().unwrap().1.extend(data);
        Ok(())
    }

    async fn truncate(&self, end: Lsn) -> io::Result<()> {
        let (start, bytes) = &mut *self.kept.lock().unwrap();
        bytes.truncate(end.get() as usize - *start);
        Ok(())
    }

    async fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    async fn read(&self, from: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        let (start, bytes) = &*self.kept.lock().unwrap();
        buffer.copy_from_slice(&bytes[from.get() as usize - start..][..buffer.len()]);
        Ok(())
    }
}

impl<const SPLITS_EARLY: bool> TrimmableLog for Lines<SPLITS_EARLY> {
    fn bases(&self) -> &BaseStore {
        &self.bases
    }

    async fn trim(&self, position: Lsn) -> io::Result<()> {
        let (start, bytes) = &mut *self.kept.lock().unwrap();
        let gone = match self.flaw {
            Some(Flaw::TrimsInMidRecord) => position.get() as usize - *start,
            Some(Flaw::TrimsTooMuch) => bytes.len(),
            _ => whole_lines(&bytes[..position.get() as usize - *start]),
        };
        *start += bytes.drain(..gone).len();
        Ok(())
    }

    async fn restart(&self, start: Lsn) -> io::Result<()> {
        let kept = &mut *self.kept.lock().unwrap();
        if self.flaw != Some(Flaw::RestartsOnlyForwards) || start.get() as usize > kept.0 {
            *kept = (start.get() as usize, Vec::new());
        }
        Ok(())
    }

    fn first_record(wal: &[u8]) -> io::Result<Option<Range<usize>>> {
        let end = wal.iter().position(|&byte| byte == b'\n').map(|last| last + 1);
        Ok(end.or(SPLITS_EARLY.then_some(wal.len())).map(|end| 0..end))
    }
}

impl<const E: bool> LogOnTrial for Lines<E> {
    type Log = Self;

    async fn open(&mut self) -> io::Result<Self> {
        Ok(self.clone())
    }

    fn record(&self, text: &str) -> Vec<u8> {
        format!("{text}\n").into()
    }
}

#[tokio::test]
async fn each_flaw_of_a_trimmable_log_is_found() {
    let directory = tempfile::tempdir().unwrap();
    check_trimming(Lines::<false>::new(directory.path(), None)).await.unwrap();
    for (flaw, promise) in [
        (Flaw::SplitsEarly, "the first record"),
        (Flaw::TrimsInMidRecord, "a trim"),
        (Flaw::TrimsTooMuch, "a trim"),
        (Flaw::RestartsOnlyForwards, "a restart"),
    ] {
        let outcome = match flaw {
            Flaw::SplitsEarly => check_trimming(Lines::<true>::new(directory.path(), None)).await,
            _ => check_trimming(Lines::<false>::new(directory.path(), Some(flaw))).await,
        };
        assert!(outcome.unwrap_err().promise().starts_with(promise), "{flaw:?}");
    }
}

/// Adds up the numbers on the lines.
#[derive(Default)]
struct Sum(u64);

impl StateMachine for Sum {
    type Output = u64;

    async fn apply(&mut self, _: Lsn, record: &[u8]) -> io::Result<u64> {
        self.0 += std::str::from_utf8(record).unwrap().trim_end().parse::<u64>().unwrap();
        Ok(self.0)
    }

    fn write_base(
        &self,
        mut out: impl AsyncWrite + Send + Unpin + 'static,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let sum = self.0;
        async move { out.write_u64(sum).await }
    }

    async fn load_base(
        &mut self,
        _: Lsn,
        mut base: impl AsyncBufRead + Send + Unpin,
    ) -> io::Result<()> {
        base.read_u64().await.map(|sum| self.0 = sum)
    }
}

#[tokio::test]
async fn a_cluster_of_one_is_trimmed_and_then_seeds_a_second_node() {
    let (directory, store) = (tempfile::tempdir().unwrap(), new_store("a"));
    let open = async |name: &str| {
        let (log, config) = (
            Lines::<false>::new(&directory.path().join(name), None),
            Config::default().retained_bytes(50),
        );
        Replica::open(name, log, store.clone(), Sum::default(), config.send_bytes(3)).await.unwrap()
    };
    let a = open("a").await;
    let dial = |_| {
        let (near, far) = tokio::io::duplex(64);
        tokio::spawn(a.node().serve(far));
        async { Ok(near) }
    };
    let leader = a.node().take_over(dial).await.unwrap();
    leader.set_policy(Policy::empty()).await.unwrap();
    let mut sum = 0;
    while a.node().log().start().await.unwrap() == Lsn::ZERO {
        sum = a.execute(b"1001\n").await.unwrap();
    }

    let b = open("b").await;
    let grow = async {
        while b.node().state().is_rebuilding() {
            sleep(Duration::from_millis(2)).await;
        }
        leader.set_policy("ANY 1 (a, b)".parse().unwrap()).await.unwrap();
        leader.submit(b"7\n").await.unwrap().confirm(syncrep::Level::Apply).await.unwrap();
    };
    tokio::select! {
        why = b.node().follow(dial) => panic!("{why}"),
        () = grow => assert_eq!(b.read_stale(|it| it.0).await.unwrap(), sum + 7),
    }
    assert!(b.node().log().start().await.unwrap() > Lsn::ZERO);
}
