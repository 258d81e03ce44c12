//! The latency of a durable write, on this log and on SlateDB's own WAL.

#[path = "../tests/slatedb/rig.rs"]
mod rig;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use syncrep::driver::Config;
use syncrep_slatedb::slatedb::object_store::throttle::{ThrottleConfig, ThrottledStore};
use syncrep_slatedb::slatedb::object_store::{ObjectStore, memory::InMemory};
use syncrep_slatedb::slatedb::{Db, Settings};

const RUN: Duration = Duration::from_secs(3);

fn store(delay: Duration) -> Arc<dyn ObjectStore> {
    let config = ThrottleConfig {
        wait_put_per_call: delay,
        wait_get_per_call: delay,
        wait_list_per_call: delay,
        ..Default::default()
    };
    Arc::new(ThrottledStore::new(InMemory::new(), config))
}

async fn measure(label: &str, delay: Duration, db: Db) {
    for writers in [1, 64] {
        let until = Instant::now() + RUN;
        let write = |writer: usize| {
            let db = db.clone();
            tokio::spawn(async move {
                let mut latencies = Vec::new();
                while let Some(start) = Some(Instant::now()).filter(|&now| now < until) {
                    let key = format!("{writer}-{}", latencies.len());
                    db.put(key, [0; 100]).await.unwrap().await_durable().await.unwrap();
                    latencies.push(start.elapsed());
                }
                latencies
            })
        };
        let mut all: Vec<_> =
            join_all((0..writers).map(write)).await.into_iter().flat_map(Result::unwrap).collect();
        all.sort_unstable();
        let [median, p99] =
            [50, 99].map(|percent| all[all.len() * percent / 100].as_secs_f64() * 1000.0);
        let rate = all.len() as f64 / RUN.as_secs_f64();
        println!("| {delay:?} | {label} | {writers} | {median:.2} ms | {p99:.2} ms | {rate:.0} |");
    }
    db.close().await.unwrap();
}

#[tokio::main]
async fn main() {
    println!("| Store's delay | WAL | Writers | Median | p99 | Writes a second |");
    println!("| ---: | --- | ---: | ---: | ---: | ---: |");
    for delay in [5, 50].map(Duration::from_millis) {
        let directory = rig::create("ANY 1 (a, b, c)").await;
        let mut nodes = Vec::new();
        for (name, priority) in rig::NAMES.into_iter().zip([1, 0, 0]) {
            let wal = rig::open(directory.path(), name, Config::default().priority(priority)).await;
            nodes.push(rig::connect(directory.path(), wal).await);
        }
        measure("syncrep", delay, nodes[0].0.lead("db", store(delay), |it| it).await.unwrap())
            .await;
        join_all(nodes.iter().map(|(wal, _)| wal.node().shut_down())).await;

        for interval in [1, 100].map(Duration::from_millis) {
            let settings = Settings { flush_interval: Some(interval), ..Settings::default() };
            let db = Db::builder("db", store(delay)).with_settings(settings).build().await.unwrap();
            measure(&format!("Its own, flushed every {interval:?}"), delay, db).await;
        }
    }
}
