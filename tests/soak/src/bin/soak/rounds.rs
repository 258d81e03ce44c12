//! The faults, and the check of every acknowledged record.

use std::fmt;
use std::path::Path;
use std::time::{Duration, Instant};

use syncrep_soak::{Cluster, PATIENCE, Process, Result, bytes_in};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::harm;
use crate::node::{MEAN_RECORD_BYTES, RETAINED_BYTES};

const NAMES: [&str; 3] = ["a", "b", "c"];
/// Damage that nobody has noticed is trimmed away within this many, so a good copy is always left.
const RECORDS_IN_A_ROUND: usize = 4 * RETAINED_BYTES as usize / MEAN_RECORD_BYTES;

#[derive(Default)]
pub struct Counts {
    seconds: u64,
    checked: usize,
    failovers: u64,
    kills: u64,
    flipped_bits: u64,
    removed_files: u64,
    wipes: u64,
    most_bytes: u64,
}

struct Soak {
    cluster: Cluster,
    nodes: Vec<Process>,
    news: (mpsc::UnboundedSender<String>, mpsc::UnboundedReceiver<String>),
    /// The number and the hash of each record that is acknowledged, and not yet checked.
    unchecked: Vec<(u64, u64)>,
    /// The last that was. Its hash covers all before it, so it is checked again.
    last_checked: Option<(u64, u64)>,
    counts: Counts,
}

pub async fn run(directory: &Path, time: Duration) -> Result<Counts> {
    let (cluster, news) =
        (Cluster::create(directory, "ANY 1 (a, b, c)").await?, mpsc::unbounded_channel());
    let nodes =
        NAMES.iter().map(|name| cluster.start(name, news.0.clone())).collect::<Result<_>>()?;
    let mut soak = Soak {
        cluster,
        nodes,
        news,
        unchecked: Vec::new(),
        last_checked: None,
        counts: Counts::default(),
    };
    let began = Instant::now();
    loop {
        soak.commit(RECORDS_IN_A_ROUND).await?;
        soak.check().await?;
        if began.elapsed() >= time {
            return Ok(Counts { seconds: began.elapsed().as_secs(), ..soak.counts });
        }
        soak.upset().await?;
    }
}

impl Soak {
    async fn upset(&mut self) -> Result<()> {
        let victim = fastrand::usize(..NAMES.len());
        let directory = self.cluster.0.join(NAMES[victim]);
        let kind = fastrand::u8(..7);
        if kind == 0 {
            // It finds this while it runs, if another node comes back and needs that WAL.
            let other = (victim + 1) % NAMES.len();
            self.kill(other).await?;
            self.commit(RECORDS_IN_A_ROUND / 8).await?;
            self.counts.flipped_bits += u64::from(harm::flip_a_bit(&directory)?);
            return self.start(other);
        }
        let victims = if kind == 1 { vec![0, 1, 2] } else { vec![victim] };
        for &node in &victims {
            self.kill(node).await?;
        }
        match kind {
            2 | 3 => self.counts.flipped_bits += u64::from(harm::flip_a_bit(&directory)?),
            4 => self.counts.removed_files += harm::remove_a_file(&directory).map(|()| 1)?,
            5 => self.counts.wipes += std::fs::remove_dir_all(&directory).map(|()| 1)?,
            _ => {}
        }
        if kind != 1 {
            // It may be outrun meanwhile.
            self.commit(fastrand::usize(..RECORDS_IN_A_ROUND)).await?;
            // And it may die again while it is being seeded or repaired.
            if fastrand::bool() {
                self.start(victim)?;
                sleep(Duration::from_millis(fastrand::u64(..40))).await;
                self.kill(victim).await?;
            }
        }
        victims.into_iter().try_for_each(|node| self.start(node))
    }

    async fn kill(&mut self, node: usize) -> Result<()> {
        self.counts.kills += 1;
        self.nodes[node].kill().await
    }

    fn start(&mut self, node: usize) -> Result<()> {
        self.nodes[node] = self.cluster.start(NAMES[node], self.news.0.clone())?;
        Ok(())
    }

    /// The node that leads. If none does, it has some node take over.
    async fn leader(&mut self) -> Result<usize> {
        let began = Instant::now();
        loop {
            let running =
                Vec::from_iter((0..NAMES.len()).filter(|&node| !self.nodes[node].is_killed()));
            for &node in &running {
                if self.nodes[node].ask("is leading").await? == "true" {
                    return Ok(node);
                }
            }
            match self.nodes[running[fastrand::usize(..running.len())]].try_ask("lead").await? {
                Ok(_) => self.counts.failovers += 1,
                Err(why) if began.elapsed() > PATIENCE => {
                    return Err(format!("a stall: {why}").into());
                }
                Err(_) => sleep(Duration::from_millis(20)).await,
            }
        }
    }

    /// Waits until so many more records have been acknowledged.
    async fn commit(&mut self, records: usize) -> Result<()> {
        self.collect()?;
        let (goal, began) = (self.unchecked.len() + records, Instant::now());
        while self.unchecked.len() < goal {
            self.leader().await?;
            sleep(Duration::from_millis(10)).await;
            self.collect()?;
            if began.elapsed() > PATIENCE {
                return Err("a stall: commits do not resume".into());
            }
        }
        Ok(())
    }

    fn collect(&mut self) -> Result<()> {
        while let Ok(line) = self.news.1.try_recv() {
            let (number, hash) = line.split_once(' ').ok_or("a node says something else")?;
            self.unchecked.push((number.parse()?, hash.parse()?));
        }
        Ok(())
    }

    async fn check(&mut self) -> Result<()> {
        self.collect()?;
        let records = Vec::from_iter(self.unchecked.iter().copied().chain(self.last_checked));
        let last = records.iter().copied().max().ok_or("nothing was acknowledged")?;
        for (node, name) in NAMES.into_iter().enumerate() {
            let began = Instant::now();
            while self.nodes[node].ask("is rebuilding").await? == "true"
                || self.nodes[node].ask("count").await?.parse::<u64>()? <= last.0
            {
                if began.elapsed() > PATIENCE {
                    return Err(format!("a stall: {name} does not catch up").into());
                }
                self.leader().await?;
                sleep(Duration::from_millis(10)).await;
            }
            let answer = self.nodes[node].ask("hashes").await?;
            let numbers =
                answer.split(' ').map(str::parse).collect::<std::result::Result<Vec<u64>, _>>()?;
            let hash_of =
                |number: u64| numbers.get(1 + number.checked_sub(numbers[0])? as usize).copied();
            if let Some((number, _)) =
                records.iter().find(|&&(number, hash)| hash_of(number) != Some(hash))
            {
                return Err(format!(
                    "data loss: {name} lacks the record that was acknowledged as number {number}"
                )
                .into());
            }
            self.counts.most_bytes =
                self.counts.most_bytes.max(bytes_in(&self.cluster.0.join(name))?);
        }
        self.counts.checked += std::mem::take(&mut self.unchecked).len();
        self.last_checked = Some(last);
        // The clients print in any order, so news of a few earlier records may still be on its way.
        let forget = format!("forget {}", last.0.saturating_sub(4 * RECORDS_IN_A_ROUND as u64));
        let leader = self.leader().await?;
        self.nodes[leader].try_ask(&forget).await.map(drop)
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seconds, checked, failovers, kills, flipped_bits, removed_files, wipes, .. } =
            self;
        write!(
            f,
            "{seconds} s: {checked} acknowledged records checked on every node, 0 lost; {failovers} failovers, \
             {kills} kills, {flipped_bits} flipped bits, {removed_files} removed files, {wipes} wiped nodes; \
             at most {:.1} MB on a disk",
            self.most_bytes as f64 / 1e6
        )
    }
}
