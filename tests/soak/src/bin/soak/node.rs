//! One node of the soak. Its own clients read, and commit while it leads. They tell the parent what they
//! have seen.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::time::Duration;

use syncrep::Lsn;
use syncrep::driver::{Config, ExecuteError, FileLog, Replica, StateMachine};
use syncrep::failover::FileStore;
use syncrep_soak::{Cluster, Result, now, obey};
use tokio::io::{AsyncBufRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::sleep;

pub const RETAINED_BYTES: u64 = 256 * 1024;
pub const MEAN_RECORD_BYTES: usize = 1000;
const CLIENTS: usize = 16;
/// Shorter than the default, for more failovers in a run.
const FAILOVER_TIMEOUT: Duration = Duration::from_millis(200);
/// Between two calls of a client of the register, so that its history stays small.
const PAUSE: Duration = Duration::from_millis(1);

/// The first byte of a record. A number follows the first two, and noise any other.
const FORGET: u8 = 0;
const WRITE: u8 = 1;
const NOISE: u8 = 2;

type Node = Replica<Chain, FileLog, FileStore>;

/// For each record, a hash of it and of all before it. And a register.
#[derive(Clone, Default)]
struct Chain {
    /// The number of the first record that has its hash here. The parent has checked those before.
    first: u64,
    hashes: VecDeque<u64>,
    register: u64,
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
        match (record[0], record[1..].try_into().map(u64::from_be_bytes)) {
            (FORGET, Ok(checked)) => {
                let count = checked.saturating_sub(self.first).min(self.hashes.len() as u64 - 1);
                self.hashes.drain(..count as usize);
                self.first += count;
            }
            (WRITE, Ok(value)) => self.register = value,
            _ => {}
        }
        Ok((self.count() - 1, hasher.finish()))
    }

    fn write_base(
        &self,
        mut out: impl AsyncWrite + Send + Unpin + 'static,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let numbers = [self.first, self.register].into_iter().chain(self.hashes.iter().copied());
        let bytes = Vec::from_iter(numbers.flat_map(u64::to_be_bytes));
        async move {
            // A large state takes a while, so a base from a peer may arrive meanwhile.
            sleep(Duration::from_millis(fastrand::u64(..50))).await;
            out.write_all(&bytes).await
        }
    }

    async fn load_base(
        &mut self,
        _: Lsn,
        mut base: impl AsyncBufRead + Send + Unpin,
    ) -> io::Result<()> {
        let (first, register) = (base.read_u64().await?, base.read_u64().await?);
        *self = Self { first, hashes: VecDeque::new(), register };
        while let Ok(hash) = base.read_u64().await {
            self.hashes.push_back(hash);
        }
        Ok(())
    }
}

fn record(kind: u8, number: u64) -> Vec<u8> {
    [&[kind][..], &number.to_be_bytes()].concat()
}

async fn commit_noise(replica: Node) {
    while replica.node().elected().await.is_ok() {
        let mut record = vec![NOISE; fastrand::usize(1..2 * MEAN_RECORD_BYTES)];
        fastrand::fill(&mut record[1..]);
        match replica.execute(&record).await {
            Ok((number, hash)) => println!("acknowledged {number} {hash}"),
            Err(_) => sleep(PAUSE).await,
        }
    }
}

async fn write_register(replica: Node) {
    while replica.node().elected().await.is_ok() {
        let value = fastrand::u64(1..);
        println!("writing {value} {}", now());
        match replica.execute(&record(WRITE, value)).await {
            Ok(_) => println!("written {value} {}", now()),
            Err(ExecuteError::NotPrimary { .. }) => println!("refused {value} {}", now()),
            Err(_) => {}
        }
        sleep(PAUSE).await;
    }
}

async fn read_register(replica: Node) {
    loop {
        let began = now();
        if let Ok(value) = replica.read(|chain| chain.register).await {
            println!("read {value} {began} {}", now());
        }
        sleep(PAUSE).await;
    }
}

pub async fn run(cluster: Cluster, name: &str) -> Result<()> {
    let config =
        Config::default().retained_bytes(RETAINED_BYTES).failover_timeout(FAILOVER_TIMEOUT);
    let replica = cluster.open(name, Chain::default(), config).await?;
    let node = replica.node().clone();
    tokio::spawn(async move {
        eprintln!("{}", node.stopped().await);
        std::process::exit(1)
    });
    (0..CLIENTS).for_each(|_| drop(tokio::spawn(commit_noise(replica.clone()))));
    tokio::spawn(write_register(replica.clone()));
    tokio::spawn(read_register(replica.clone()));
    obey(async |order| match *order {
        ["hand", "over", "to", other] => {
            Ok(replica.node().hand_over(other).await.map(|()| String::new())?)
        }
        ["term"] => Ok(replica.node().state().promised().to_string()),
        ["status"] => Ok(format!("{:?}", replica.node().status().await?.to_string())),
        ["is", "leading"] => Ok(replica.node().leader().is_some().to_string()),
        ["is", "rebuilding"] => Ok(replica.node().state().is_rebuilding().to_string()),
        ["count"] => Ok(replica.read_stale(Chain::count).await?.to_string()),
        ["hashes"] => {
            let Chain { first, hashes, .. } = replica.read_stale(Chain::clone).await?;
            Ok(Vec::from_iter([first].iter().chain(&hashes).map(u64::to_string)).join(" "))
        }
        ["forget", number] => {
            Ok(replica.execute(&record(FORGET, number.parse()?)).await?.0.to_string())
        }
        _ => Err("no such order".into()),
    })
    .await;
    Ok(())
}
