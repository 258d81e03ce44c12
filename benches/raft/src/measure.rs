//! One round: a new cluster of three, and clients that each commit again as soon as they can.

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

/// Commits a second, and latencies in microseconds.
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
        let cluster = Arc::new(C::start(logs.clone(), trial.tuning).await);
        cluster.commit(&RECORD).await;

        // The first quarter is not measured.
        let start = Instant::now() + trial.time / 4;
        let client = |_| tokio::spawn(client(Arc::clone(&cluster), start, start + trial.time));
        let (mut commits, mut latencies) = (1, Vec::new());
        for client in Vec::from_iter((0..trial.clients).map(client)) {
            let (all, measured) = client.await.unwrap();
            commits += all;
            latencies.extend(measured);
        }
        let has_all = |log: &&Counted<D>| log.synced() >= commits * RECORD.len() as u64;
        assert!(
            logs.iter().filter(has_all).count() >= 2,
            "commits were acknowledged before their syncs"
        );

        latencies.sort_unstable();
        let percentile = |share: usize| {
            latencies
                .get(latencies.len() * share / 100)
                .map_or(f64::NAN, |&it| f64::from(it) / 1000.0)
        };
        Figures {
            rate: latencies.len() as f64 / trial.time.as_secs_f64(),
            p50: percentile(50),
            p99: percentile(99),
        }
    })
}

/// Returns how many commits it has made, and the nanoseconds of each that ended in the measured time.
async fn client(cluster: Arc<impl Cluster>, start: Instant, end: Instant) -> (u64, Vec<u32>) {
    let (mut commits, mut latencies, mut began) = (0, Vec::with_capacity(512), Instant::now());
    while began < end {
        cluster.commit(&RECORD).await;
        let now = Instant::now();
        if (start..end).contains(&now) {
            latencies.push(u32::try_from((now - began).as_nanos()).unwrap_or(u32::MAX));
        }
        (commits, began) = (commits + 1, now);
    }
    (commits, latencies)
}
