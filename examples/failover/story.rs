//! Starts a cluster, kills its primary under load, and compares the logs with what clients were told.

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use syncrep::Lsn;
use syncrep::failover::{ClusterRecord, FileStore};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

use crate::Result;
use crate::shell::address_of;

const NODES: [&str; 4] = ["a", "b", "c", "d"];
/// It lists all four, so that it suits any primary. The primary itself never counts.
const POLICY: &str = "ANY 2 (a, b, c, d)";
const CLIENTS: usize = 8;
const COMMITS_IN_EACH_TERM: usize = 500;
const DOOMED: &str = "a record that only a will ever have";

/// The position of its end, and its text.
type Record = (Lsn, String);

pub async fn tell() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let cluster = directory.path();
    ClusterRecord::create(&FileStore::new(cluster.join("record")), "example", POLICY.parse()?)
        .await?;
    let mut processes = Vec::new();
    for node in NODES {
        processes.push(start(cluster, node).await?);
    }
    let term = Client::connect(cluster, "a").await?.ask("take over").await?;
    println!("a is the primary of term {term}, under {POLICY}.");

    let mut acknowledged = Vec::new();
    let mut commits = start_clients(cluster, "a", usize::MAX).await?;
    while acknowledged.len() < COMMITS_IN_EACH_TERM {
        acknowledged.push(commits.recv().await.ok_or("the clients have all failed")?);
    }

    let mut client = Client::connect(cluster, "a").await?;
    client.ask("drop peers").await?;
    until("a still listens", async || {
        Ok(std::net::TcpStream::connect(address_of(cluster, "a", "peers")?).is_err())
    })
    .await?;
    let doomed = tokio::spawn(async move { client.ask(&format!("commit {DOOMED}")).await.is_ok() });
    let is_doomed = |(_, text): &Record| text == DOOMED;
    until("a writes nothing", async || Ok(log_of(cluster, "a").await?.iter().any(is_doomed)))
        .await?;
    let old_log = log_of(cluster, "a").await?;
    processes[0].kill().await?;
    while let Some(commit) = commits.recv().await {
        acknowledged.push(commit);
    }
    println!(
        "a acknowledges {} commits, loses its standbys, writes on, and gets kill -9.",
        acknowledged.len()
    );
    if doomed.await? {
        return Err("a acknowledged a record that no standby had".into());
    }

    let started = Instant::now();
    let term = Client::connect(cluster, "b").await?.ask("take over").await?;
    println!("b takes over in {:.0?}, as the primary of term {term}.", started.elapsed());
    let mut commits = start_clients(cluster, "b", COMMITS_IN_EACH_TERM.div_ceil(CLIENTS)).await?;
    let before = acknowledged.len();
    while let Some(commit) = commits.recv().await {
        acknowledged.push(commit);
    }
    if acknowledged.len() < before + COMMITS_IN_EACH_TERM {
        return Err("commits failed on the new primary".into());
    }
    println!("b acknowledges {} more.", acknowledged.len() - before);

    processes[0] = start(cluster, "a").await?;
    let log = log_of(cluster, "b").await?;
    for node in NODES {
        until("the logs differ", async || Ok(log_of(cluster, node).await? == log)).await?;
    }
    let kept = old_log.iter().zip(&log).take_while(|(old, new)| old == new).count();
    println!(
        "a comes back as a standby, and its last {} records are truncated.",
        old_log.len() - kept
    );

    for mut process in processes {
        process.kill().await?;
    }
    match acknowledged.iter().find(|commit| !log.contains(commit)) {
        Some((end, text)) => {
            Err(format!("{text:?}, which was acknowledged at {end}, is lost").into())
        }
        None if log.iter().any(is_doomed) => Err("the unconfirmed tail was not truncated".into()),
        None => {
            let commits = acknowledged.len();
            println!(
                "All {commits} acknowledged commits are in all four logs, which are identical."
            );
            Ok(())
        }
    }
}

async fn start(cluster: &Path, node: &str) -> Result<Child> {
    let messages = cluster.join(format!("{node}.messages"));
    let mut process = Command::new(std::env::current_exe()?)
        .args(["--node", node])
        .arg(cluster)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(File::create(&messages)?)
        .kill_on_drop(true)
        .spawn()?;
    let output = process.stdout.as_mut().ok_or("the node has no output")?;
    match BufReader::new(output).lines().next_line().await? {
        Some(_ready) => Ok(process),
        None => Err(format!("{node} did not start: {}", fs::read_to_string(messages)?).into()),
    }
}

/// Each commits `each` records, or until one fails. The channel closes when all have finished.
async fn start_clients(
    cluster: &Path,
    node: &'static str,
    each: usize,
) -> Result<mpsc::UnboundedReceiver<Record>> {
    let (acknowledged, commits) = mpsc::unbounded_channel();
    for id in 0..CLIENTS {
        let (mut client, acknowledged) =
            (Client::connect(cluster, node).await?, acknowledged.clone());
        tokio::spawn(async move {
            for number in 0..each {
                let text = format!("record {number} of client {id} of {node}");
                let end = client.ask(&format!("commit {text}")).await?.parse()?;
                acknowledged.send((end, text))?;
            }
            Result::Ok(())
        });
    }
    Ok(commits)
}

struct Client(BufReader<TcpStream>);

impl Client {
    async fn connect(cluster: &Path, node: &str) -> Result<Self> {
        Ok(Self(BufReader::new(TcpStream::connect(address_of(cluster, node, "clients")?).await?)))
    }

    async fn ask(&mut self, request: &str) -> Result<String> {
        self.0.write_all(format!("{request}\n").as_bytes()).await?;
        let mut answer = String::new();
        self.0.read_line(&mut answer).await?;
        let ok = answer.strip_prefix("ok ").and_then(|ok| ok.strip_suffix('\n'));
        Ok(ok.ok_or_else(|| format!("{request:?} was answered with {answer:?}"))?.to_owned())
    }
}

async fn log_of(cluster: &Path, node: &str) -> Result<Vec<Record>> {
    let list = Client::connect(cluster, node).await?.ask("list records").await?;
    let records = list.split('\t').filter_map(|record| record.split_once(' '));
    records.map(|(end, text)| Ok((end.parse()?, text.to_owned()))).collect()
}

async fn until(failure: &str, mut is_done: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !is_done().await? {
        if started.elapsed() > Duration::from_secs(60) {
            return Err(format!("after a minute, {failure}").into());
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}
