//! Commits a second through the tokio driver, beside a bare loop that does the least it could.
//! Three standbys on loopback, `ANY 2`, logs in memory and no syncing. See docs/performance.md.

mod bare;
mod driven;

use std::time::{Duration, Instant};

use support::memory::MemoryLog;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Builder;

const RECORD: [u8; 64] = [7; 64];
const ROUNDS: usize = 41;
const ROUND: Duration = Duration::from_millis(100);

trait Cluster: Clone + Send + Sync + 'static {
    /// Returns the standbys' logs too.
    async fn start() -> (Self, [MemoryLog; 3]);

    fn commit(&self, record: &[u8]) -> impl Future<Output = ()> + Send;
}

fn main() {
    println!("| Runtime's threads | Committers | Bare loop | Driver | Ratio |");
    println!("| ---: | ---: | ---: | ---: | ---: |");
    for threads in [1, 2] {
        for committers in [1, 256] {
            let round = |number: usize| {
                let contenders = [rate::<bare::Bare>, rate::<driven::Driven>];
                let mut rates = [0.0_f64; 2];
                for turn in [number % 2, 1 - number % 2] {
                    rates[turn] = contenders[turn](threads, committers);
                }
                [rates[0], rates[1], rates[1] / rates[0]]
            };
            let mut rounds: Vec<_> = (0..ROUNDS).map(round).collect();
            let [bare, driven, ratio] = [0, 1, 2].map(|column| {
                rounds.sort_by(|a, b| a[column].total_cmp(&b[column]));
                rounds[ROUNDS / 2][column]
            });
            println!("| {threads} | {committers} | {bare:.0} | {driven:.0} | {ratio:.2} |");
        }
    }
}

fn rate<C: Cluster>(threads: usize, committers: usize) -> f64 {
    let runtime = Builder::new_multi_thread().worker_threads(threads).enable_all().build().unwrap();
    runtime.block_on(async {
        let (cluster, standbys) = C::start().await;
        cluster.commit(&RECORD).await;
        let start = Instant::now();
        let committer = |_| {
            let cluster = cluster.clone();
            tokio::spawn(async move {
                let mut commits = 0;
                // The clock is read only now and then, since it costs a tenth of a commit.
                while commits % 16 != 0 || start.elapsed() < ROUND {
                    cluster.commit(&RECORD).await;
                    commits += 1;
                }
                commits
            })
        };
        let mut commits = 0;
        for committer in (0..committers).map(committer).collect::<Vec<_>>() {
            commits += committer.await.unwrap();
        }
        let elapsed = start.elapsed();
        let has_all = |log: &&MemoryLog| log.bytes().len() == (commits + 1) * RECORD.len();
        assert!(standbys.iter().filter(has_all).count() >= 2, "commits were released early");
        commits as f64 / elapsed.as_secs_f64()
    })
}

async fn listen() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").await.unwrap()
}

fn without_delay(stream: TcpStream) -> TcpStream {
    stream.set_nodelay(true).unwrap();
    stream
}
