//! How long commits pause when the primary is killed, falls silent or hands over. Three processes on real
//! files, with the default options. See docs/performance.md.

use std::io;
use std::time::Duration;

use syncrep::Lsn;
use syncrep::driver::{Config, StateMachine};
use syncrep_soak::{Cluster, PATIENCE, Result, leader_among, now, obey};
use tokio::io::{AsyncBufRead, AsyncWrite};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

const NAMES: [&str; 3] = ["a", "b", "c"];
const CLIENTS: usize = 16;
const ROUNDS: usize = 21;

#[derive(Clone, Copy, Debug)]
enum Outage {
    Kill,
    Freeze,
    HandOver,
}

struct Stateless;

impl StateMachine for Stateless {
    type Output = ();

    async fn apply(&mut self, _: Lsn, _: &[u8]) -> io::Result<()> {
        Ok(())
    }

    fn write_base(
        &self,
        _: impl AsyncWrite + Send + Unpin + 'static,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        std::future::ready(Ok(()))
    }

    async fn load_base(&mut self, _: Lsn, _: impl AsyncBufRead + Send + Unpin) -> io::Result<()> {
        Ok(())
    }
}

/// While it leads, its clients commit, and print when each commit was acknowledged.
async fn run_node(cluster: Cluster, name: &str) -> Result<()> {
    let replica = cluster.open(name, Stateless, Config::default()).await?;
    for _ in 0..CLIENTS {
        let (replica, name) = (replica.clone(), name.to_owned());
        tokio::spawn(async move {
            while replica.node().elected().await.is_ok() {
                match replica.execute(&[7; 256]).await {
                    Ok(()) => println!("{name} {}", now()),
                    Err(_) => sleep(Duration::from_millis(1)).await,
                }
            }
        });
    }
    let node = replica.node();
    obey(async |order| match *order {
        ["is", "leading"] => Ok(node.leader().is_some().to_string()),
        ["survivable"] => Ok(node.status().await?.survivable_losses().to_string()),
        ["hand", "over", "to", other] => Ok(node.hand_over(other).await.map(|()| String::new())?),
        _ => Err("no such order".into()),
    })
    .await;
    Ok(())
}

/// From the last acknowledgment by `old` to the first by another node.
async fn pause(news: &mut mpsc::UnboundedReceiver<String>, old: &str) -> Result<Duration> {
    let (mut last, mut first, mut resumed) = (0, u64::MAX, 0);
    // The two nodes' lines arrive in any order.
    while resumed < 1000 {
        let line = timeout(PATIENCE, news.recv()).await?.ok_or("the nodes have gone")?;
        match line.split_once(' ').ok_or("a node says something else")? {
            (name, time) if name == old => last = last.max(time.parse()?),
            (_, time) => (first, resumed) = (first.min(time.parse()?), resumed + 1),
        }
    }
    Ok(Duration::from_micros(first.saturating_sub(last)))
}

#[tokio::main]
async fn main() -> Result<()> {
    if let Some((cluster, name)) = Cluster::of_this_node() {
        return run_node(cluster, &name).await;
    }
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let cluster = Cluster::create(directory.path(), "ANY 1 (a, b, c)").await?;
    let (sender, mut news) = mpsc::unbounded_channel();
    let start = |name| cluster.start(name, sender.clone());
    let mut nodes = NAMES.into_iter().map(start).collect::<Result<Vec<_>>>()?;

    println!("| Outage | Median pause | Longest of {ROUNDS} |\n| --- | ---: | ---: |");
    for outage in [Outage::Kill, Outage::Freeze, Outage::HandOver] {
        let mut pauses = Vec::new();
        for _ in 0..ROUNDS {
            let old = leader_among(&mut nodes).await?;
            while nodes[old].ask("survivable").await? == "0" {
                sleep(Duration::from_millis(10)).await;
            }
            while news.try_recv().is_ok() {}
            // At any point between two heartbeats.
            sleep(Duration::from_millis(fastrand::u64(500..600))).await;
            match outage {
                Outage::Kill => nodes[old].kill().await?,
                Outage::Freeze => nodes[old].set_frozen(true)?,
                Outage::HandOver => {
                    nodes[old].ask(&format!("hand over to {}", NAMES[(old + 1) % 3])).await?;
                }
            }
            pauses.push(pause(&mut news, NAMES[old]).await?);
            if let Outage::Freeze = outage {
                nodes[old].kill().await?;
            }
            if !nodes[old].is_running() {
                nodes[old] = start(NAMES[old])?;
            }
        }
        pauses.sort();
        let [median, longest] = [ROUNDS / 2, ROUNDS - 1].map(|rank| pauses[rank].as_millis());
        println!("| {outage:?} | {median} ms | {longest} ms |");
    }
    Ok(())
}
