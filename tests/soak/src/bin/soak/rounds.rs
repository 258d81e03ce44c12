//! The faults, and the checks after each.

use std::fmt;
use std::path::Path;
use std::time::{Duration, Instant};

use syncrep_soak::{Cluster, PATIENCE, Process, Result, bytes_in, leader_among, now};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::harm;
use crate::node::{MEAN_RECORD_BYTES, RETAINED_BYTES};
use crate::register::Register;

const NAMES: [&str; 3] = ["a", "b", "c"];
/// Damage that nobody has noticed is trimmed away within this many, so a good copy is always left.
const RECORDS_IN_A_ROUND: usize = 4 * RETAINED_BYTES as usize / MEAN_RECORD_BYTES;

#[derive(Default)]
pub struct Counts {
    seconds: u64,
    checked: usize,
    reads: u64,
    terms: u64,
    hand_overs: u64,
    kills: u64,
    freezes: u64,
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
    register: Register,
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
        register: Register::default(),
        counts: Counts::default(),
    };
    match soak.run(time).await {
        Ok(()) => Ok(soak.counts),
        Err(error) => Err(format!("{error}{}", soak.statuses().await).into()),
    }
}

impl Soak {
    async fn run(&mut self, time: Duration) -> Result<()> {
        let began = Instant::now();
        loop {
            self.commit(RECORDS_IN_A_ROUND).await?;
            let time_of_news = now();
            self.check().await?;
            let is_over = began.elapsed() >= time;
            if is_over || self.register.is_due(time_of_news) {
                // Each node has answered since, which it does after its earlier news.
                self.collect()?;
                self.register.check_up_to(time_of_news)?;
            }
            if is_over {
                self.counts.terms = self.nodes[0].ask("term").await?.parse()?;
                (self.counts.seconds, self.counts.reads) =
                    (began.elapsed().as_secs(), self.register.reads);
                return Ok(());
            }
            self.upset().await?;
        }
    }

    async fn statuses(&mut self) -> String {
        let mut text = String::new();
        for node in self.nodes.iter_mut().filter(|node| node.is_running()) {
            text += &node.ask("status").await.map_or(String::new(), |it| format!("\n{it}"));
        }
        text
    }

    async fn upset(&mut self) -> Result<()> {
        let leader = leader_among(&mut self.nodes).await?;
        let victim = if fastrand::bool() { leader } else { fastrand::usize(..NAMES.len()) };
        let (directory, other) = (self.cluster.0.join(NAMES[victim]), (victim + 1) % NAMES.len());
        let kind = fastrand::u8(..9);
        if kind == 7 {
            let order = format!("hand over to {}", NAMES[other]);
            self.counts.hand_overs += u64::from(self.nodes[leader].try_ask(&order).await?.is_ok());
            return Ok(());
        }
        if kind == 8 {
            // A primary wakes up deposed, with its clients in the middle of their calls.
            self.nodes[victim].set_frozen(true)?;
            self.commit(RECORDS_IN_A_ROUND / 2).await?;
            self.counts.freezes += 1;
            return self.nodes[victim].set_frozen(false);
        }
        if kind == 0 {
            // It finds this while it runs, if another node comes back and needs that WAL.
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

    /// Waits until so many more records have been acknowledged.
    async fn commit(&mut self, records: usize) -> Result<()> {
        self.collect()?;
        let (goal, began) = (self.unchecked.len() + records, Instant::now());
        while self.unchecked.len() < goal {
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
            let (what, numbers) = line.split_once(' ').unwrap_or((&line, ""));
            match (what, &numbers_in(numbers)?[..]) {
                ("acknowledged", &[number, hash]) => self.unchecked.push((number, hash)),
                (what, numbers) => self.register.hear(what, numbers)?,
            }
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
                sleep(Duration::from_millis(10)).await;
            }
            let numbers = numbers_in(&self.nodes[node].ask("hashes").await?)?;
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
        let leader = leader_among(&mut self.nodes).await?;
        self.nodes[leader].try_ask(&forget).await.map(drop)
    }
}

fn numbers_in(text: &str) -> Result<Vec<u64>> {
    text.split(' ').map(|number| Ok(number.parse()?)).collect()
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seconds, checked, reads, terms, hand_overs, .. } = self;
        let Self { kills, freezes, flipped_bits, removed_files, wipes, .. } = self;
        write!(
            f,
            "{seconds} s: {checked} acknowledged records checked on every node, 0 lost; {reads} reads, 0 stale; \
             {terms} terms, {hand_overs} hand-overs, {kills} kills, {freezes} freezes, {flipped_bits} flipped bits, \
             {removed_files} removed files, {wipes} wiped nodes; at most {:.1} MB on a disk",
            self.most_bytes as f64 / 1e6
        )
    }
}
