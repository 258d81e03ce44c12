//! One node of the benchmark, and the orders that it takes.

use std::fs::File;
use std::io::{self, BufReader};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use syncrep::driver::{Config, FileLog, Replica};
use syncrep::failover::FileStore;
use syncrep_soak::{Cluster, Result, obey};
use tokio::task::{JoinSet, spawn_blocking};

use crate::image::{BUFFER_BYTES, Image};

pub const RETAINED_BYTES: u64 = 32 << 20;
const RECORD_BYTES: usize = 1018;
const CLIENTS: usize = 64;

type Node = Replica<Image, FileLog, FileStore>;

/// Each commits until the count has reached `goal`, or the set is dropped.
fn clients(node: &Node, count: &Arc<AtomicU64>, goal: u64) -> JoinSet<Result<()>> {
    let client = |_| {
        let (node, count) = (node.clone(), Arc::clone(count));
        async move {
            while count.fetch_add(1, Relaxed) < goal {
                node.execute(&[7; RECORD_BYTES]).await?;
            }
            Ok(())
        }
    };
    (0..CLIENTS).map(client).collect()
}

fn memory(field: &str) -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find(|line| line.starts_with(field)).ok_or("no such field")?;
    Ok(1024 * line.split_whitespace().nth(1).ok_or("no value")?.parse::<u64>()?)
}

pub async fn run(cluster: Cluster, name: &str) -> Result<()> {
    let (began, file) = (Instant::now(), cluster.0.join(format!("{name}.image")));
    let image = Image::new(Some(file.clone()).filter(|file| file.exists()));
    let config = Config::default().retained_bytes(RETAINED_BYTES).priority((name == "a").into());
    let node = cluster.open(name, image, config).await?;
    node.read_stale(|_| ()).await?;
    let (start_up, count, mut load, mut copying) =
        (began.elapsed(), Arc::default(), JoinSet::new(), None);
    let leader = || node.node().leader().ok_or("it does not lead");
    obey(async |order| match *order {
        ["lead"] => Ok(node.node().elected().await?.term().to_string()),
        ["write", bytes] => {
            let records = bytes.parse::<u64>()? / (RECORD_BYTES as u64 + 6);
            clients(&node, &Arc::default(), records)
                .join_all()
                .await
                .into_iter()
                .collect::<Result<()>>()?;
            Ok(String::new())
        }
        ["load", on_or_off] => {
            load =
                if on_or_off == "on" { clients(&node, &count, u64::MAX) } else { JoinSet::new() };
            Ok(load.len().to_string())
        }
        ["count"] => Ok(count.load(Relaxed).to_string()),
        ["add", peer] => Ok(leader()?.add_node(peer).await.map(|()| String::new())?),
        ["remove", peer] => Ok(leader()?.remove_node(peer).await.map(|()| String::new())?),
        ["read"] => Ok(node.read_stale(|_| String::new()).await?),
        ["is", "rebuilding"] => Ok(node.node().state().is_rebuilding().to_string()),
        ["start-up"] => Ok(start_up.as_secs_f64().to_string()),
        ["memory", field] => Ok(memory(field)?.to_string()),
        // A plain copy of the file, through buffers as large as those of the state machine.
        ["offer"] => {
            let (listener, file) = (TcpListener::bind("127.0.0.1:0")?, File::open(&file)?);
            let address = listener.local_addr()?;
            copying = Some(spawn_blocking(move || {
                io::copy(
                    &mut BufReader::with_capacity(BUFFER_BYTES, file),
                    &mut listener.accept()?.0,
                )
            }));
            Ok(address.to_string())
        }
        ["take", address] => {
            let (stream, path) = (TcpStream::connect(address)?, file.with_extension("copy"));
            let copy = move || {
                let mut copy = File::create(path)?;
                io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, stream), &mut copy)?;
                copy.sync_all()
            };
            Ok(spawn_blocking(copy).await?.map(|()| String::new())?)
        }
        _ => Err("no such order".into()),
    })
    .await;
    drop(copying);
    Ok(())
}
