//! One node of the soak. While it leads, its own clients commit, and tell the parent what was
//! acknowledged.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::time::Duration;

use syncrep::Lsn;
use syncrep::driver::{Config, StateMachine};
use syncrep_soak::{Cluster, Result, obey};
use tokio::io::{AsyncBufRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub const RETAINED_BYTES: u64 = 256 * 1024;
pub const MEAN_RECORD_BYTES: usize = 1000;
const CLIENTS: usize = 16;

/// For each record, a hash of it and of all before it.
#[derive(Clone, Default)]
struct Chain {
    /// The number of the first record that has its hash here. The parent has checked those before.
    first: u64,
    hashes: VecDeque<u64>,
}

impl Chain {
    fn count(&self) -> u64 {
        self.first + self.hashes.len() as u64
    }
}

impl StateMachine for Chain {
    type Output = (u64, u64);

    async fn apply(&mut self, _: Lsn, record: &[u8]) -> io::Result<(u64, u64)> {
        let mut hasher = DefaultHasher::new();
        (self.hashes.back(), record).hash(&mut hasher);
        self.hashes.push_back(hasher.finish());
        if let Ok(checked) = record.try_into().map(u64::from_be_bytes) {
            let forgotten = checked.saturating_sub(self.first).min(self.hashes.len() as u64 - 1);
            self.hashes.drain(..forgotten as usize);
            self.first += forgotten;
        }
        Ok((self.count() - 1, hasher.finish()))
    }

    fn write_base(
        &self,
        mut out: impl AsyncWrite + Send + Unpin + 'static,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let numbers = [self.first].into_iter().chain(self.hashes.iter().copied());
        let bytes = Vec::from_iter(numbers.flat_map(u64::to_be_bytes));
        async move { out.write_all(&bytes).await }
    }

    async fn load_base(
        &mut self,
        _: Lsn,
        mut base: impl AsyncBufRead + Send + Unpin,
    ) -> io::Result<()> {
        *self = Self { first: base.read_u64().await?, hashes: VecDeque::new() };
        while let Ok(hash) = base.read_u64().await {
            self.hashes.push_back(hash);
        }
        Ok(())
    }
}

pub async fn run(cluster: Cluster, name: &str) -> Result<()> {
    let config = Config::default().retained_bytes(RETAINED_BYTES);
    let replica = cluster.open(name, Chain::default(), config).await?;
    let node = replica.node().clone();
    tokio::spawn(async move {
        eprintln!("{}", node.stopped().await);
        std::process::exit(1)
    });
    obey(async |order| match *order {
        ["lead"] => {
            let leader = cluster.take_over(&replica).await?;
            for _ in 0..CLIENTS {
                let (replica, leader) = (replica.clone(), leader.clone());
                tokio::spawn(async move {
                    while !leader.rep().is_closed() {
                        let length = fastrand::usize(9..2 * MEAN_RECORD_BYTES);
                        let record = Vec::from_iter(
                            std::iter::repeat_with(|| fastrand::u8(..)).take(length),
                        );
                        if let Ok((number, hash)) = replica.execute(&record).await {
                            println!("{number} {hash}");
                        }
                    }
                });
            }
            Ok(leader.term().to_string())
        }
        ["is", "leading"] => Ok(replica.node().leader().is_some().to_string()),
        ["is", "rebuilding"] => Ok(replica.node().state().is_rebuilding().to_string()),
        // A node that needs a base waits for a primary, which the parent may have to appoint first.
        ["count"] => {
            let count =
                tokio::time::timeout(Duration::from_millis(100), replica.read_stale(Chain::count))
                    .await;
            Ok(count.unwrap_or(Ok(0))?.to_string())
        }
        ["hashes"] => {
            let Chain { first, hashes } = replica.read_stale(Chain::clone).await?;
            Ok(Vec::from_iter([first].iter().chain(&hashes).map(u64::to_string)).join(" "))
        }
        ["forget", number] => {
            Ok(replica.execute(&number.parse::<u64>()?.to_be_bytes()).await?.0.to_string())
        }
        _ => Err("no such order".into()),
    })
    .await;
    Ok(())
}
