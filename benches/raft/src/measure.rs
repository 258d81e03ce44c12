//! One round: a new cluster of three, and clients that each call again as soon as they can.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};

use crate::disk::{Counted, Disk};
use crate::group_commit::Tuning;

pub const RECORD: [u8; 256] = [7; 256];

#[derive(Clone, Copy)]
pub struct Trial {
    pub clients: usize,
    pub time: Duration,
    pub tuning: Tuning,
}

/// Calls a second, and latencies in microseconds.
#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub rate: f64,
    pub p50: f64,
    pub p99: f64,
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimals = if self.rate < 10_000.0 { 2 } else { usize::from(self.rate < 100_000.0) };
        write!(f, "{:.decimals$}", self.rate / 1000.0)?;
        if self.p50 > 0.0 { write!(f, " ({:.0}, {:.0})", self.p50, self.p99) } else { Ok(()) }
    }
}

pub trait Cluster: Send + Sync + Sized + 'static {
    async fn start<D: Disk>(logs: [Counted<D>; 3], tuning: Tuning) -> Self;

    /// Returns once the record is durable on two nodes.
    fn commit(&self, record: &[u8]) -> impl Future<Output = ()> + Send;
}

pub fn runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
}

pub fn run<D: Disk, C: Cluster>(trial: Trial) -> Figures {
    let directory = tempfile::tempdir().unwrap();
    runtime().block_on(async {
        let logs = Counted::<D>::three_in(directory.path()).await;
        let cluster = C::start(logs.clone(), trial.tuning).await;
        cluster.commit(&RECORD).await;
        let (commits, figures) = load(Commit(cluster), trial).await;
        let has_all = |log: &&Counted<D>| log.synced() >= (1 + commits) * RECORD.len() as u64;
        assert!(
            logs.iter().filter(has_all).count() >= 2,
            "commits were acknowledged before their syncs"
        );
        figures
    })
}

/// What each client does again and again.
pub trait Operation: Send + Sync + 'static {
    fn call(&self) -> impl Future<Output = ()> + Send;
}

struct Commit<C>(C);

impl<C: Cluster> Operation for Commit<C> {
    fn call(&self) -> impl Future<Output = ()> + Send {
        self.0.commit(&RECORD)
    }
}

/// Also returns how many calls were made, with those of the first quarter, which is not measured.
pub async fn load(operation: impl Operation, trial: Trial) -> (u64, Figures) {
    let (operation, start) = (Arc::new(operation), Instant::now() + trial.time / 4);
    let client = |_| tokio::spawn(client(Arc::clone(&operation), start, start + trial.time));
    let (mut calls, mut latencies) = (0, Vec::new());
    for client in Vec::from_iter((0..trial.clients).map(client)) {
        let (all, measured) = client.await.unwrap();
        calls += all;
        latencies.extend(measured);
    }
    latencies.sort_unstable();
    let percentile = |share: usize| {
        latencies.get(latencies.len() * share / 100).map_or(f64::NAN, |&it| f64::from(it) / 1000.0)
    };
    let rate = latencies.len() as f64 / trial.time.as_secs_f64();
    (calls, Figures { rate, p50: percentile(50), p99: percentile(99) })
}

/// Returns how many calls it has made, and the nanoseconds of each that ended in the measured time.
async fn client(operation: Arc<impl Operation>, start: Instant, end: Instant) -> (u64, Vec<u32>) {
    let (mut calls, mut latencies, mut began) = (0, Vec::with_capacity(512), Instant::now());
    while began < end {
        operation.call().await;
        let now = Instant::now();
        if (start..end).contains(&now) {
            latencies.push(u32::try_from((now - began).as_nanos()).unwrap_or(u32::MAX));
        }
        (calls, began) = (calls + 1, now);
    }
    (calls, latencies)
}
