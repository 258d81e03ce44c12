//! A new node gets a base of 1 GB from a primary, beside a plain copy of that between the same
//! processes.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use syncrep_soak::{Cluster, Process, Result};
use tokio::sync::mpsc;

use crate::node::RETAINED_BYTES;

const MEGABYTES: usize = 1000;
const ROUNDS: usize = 3;

pub async fn measure(directory: &Path) -> Result<()> {
    let cluster = Cluster::create(directory, "ANY 1 (a, b)").await?;
    let start = |name: &str| -> Result<Process> {
        File::options().create(true).append(true).open(directory.join(format!("{name}.image")))?;
        cluster.start(name, mpsc::unbounded_channel().0)
    };
    let (mut image, noise) = (
        File::create(directory.join("a.image"))?,
        Vec::from_iter((0..1_000_000).map(|_| fastrand::u8(..))),
    );
    (0..MEGABYTES).try_for_each(|_| image.write_all(&noise))?;
    image.sync_all()?;
    let [mut a, mut b] = [start("a")?, start("b")?];
    b.ask("read").await?;
    a.ask("lead").await?;
    a.ask(&format!("write {}", 2 * RETAINED_BYTES)).await?;

    println!(
        "| Primary | Plain copy | Seeded and caught up | Of the copy's speed | Loaded too | Of the copy's speed \
         | Commit rate while sent | Until loaded | Beside the copy | Source's memory | New node's |\n| --- |{}",
        " ---: |".repeat(10)
    );
    for (round, is_busy) in [false, true].into_iter().flat_map(|it| [it; ROUNDS]).enumerate() {
        let name = format!("new{round}");
        a.ask(if is_busy { "load on" } else { "load off" }).await?;
        let idle = Lap::begin(&mut a).await?;
        tokio::time::sleep(Duration::from_secs(2)).await;
        let (_, usual_rate) = idle.read(&mut a).await?;

        touch_free_memory(directory)?;
        let seeding = Lap::begin(&mut a).await?;
        let mut new = start(&name)?;
        while new.ask("is rebuilding").await? == "true" {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let (seeded, rate_while_sent) = seeding.read(&mut a).await?;
        a.ask(&format!("add {name}")).await?;
        let (loaded, rate) = seeding.read(&mut a).await?;
        if fs::metadata(directory.join(format!("{name}.image")))?.len() != image.metadata()?.len() {
            return Err("the new node has no base".into());
        }
        let [source, target] = [peak_memory(&mut a).await?, peak_memory(&mut new).await?];
        a.ask(&format!("remove {name}")).await?;
        new.kill().await?;
        fs::remove_file(directory.join(format!("{name}.image")))?;
        fs::remove_dir_all(directory.join(&name))?;
        tokio::time::sleep(Duration::from_secs(2)).await;

        touch_free_memory(directory)?;
        let (copying, address) = (Lap::begin(&mut a).await?, a.ask("offer").await?);
        b.ask(&format!("take {address}")).await?;
        let (copied, rate_beside_copy) = copying.read(&mut a).await?;
        fs::remove_file(directory.join("b.copy"))?;

        let [kept_while_sent, kept, kept_beside_copy] = [rate_while_sent, rate, rate_beside_copy]
            .map(|rate| if is_busy { format!("{:.2}", rate / usual_rate) } else { String::new() });
        println!(
            "| {} | {copied:.2} s | {seeded:.2} s | {:.2} | {loaded:.2} s | {:.2} | {kept_while_sent} | {kept} | {kept_beside_copy} \
             | {source:.0} MB | {target:.0} MB |",
            if is_busy { format!("{usual_rate:.0} commits a second") } else { "Idle".into() },
            copied / seeded,
            copied / loaded,
        );
    }
    Ok(())
}

/// In a virtual machine, page cache that has not been used lately can cost more than all the rest.
fn touch_free_memory(directory: &Path) -> Result<()> {
    let (mut file, megabyte) = (tempfile::tempfile_in(directory)?, vec![1; 1_000_000]);
    Ok((0..5 * MEGABYTES / 2).try_for_each(|_| file.write_all(&megabyte))?)
}

/// A moment, and how many commits the primary had made by then.
struct Lap(Instant, f64);

impl Lap {
    async fn begin(primary: &mut Process) -> Result<Self> {
        let count = primary.ask("count").await?.parse()?;
        Ok(Self(Instant::now(), count))
    }

    /// The seconds since, and the commits in each.
    async fn read(&self, primary: &mut Process) -> Result<(f64, f64)> {
        let Self(now, count) = Self::begin(primary).await?;
        let seconds = (now - self.0).as_secs_f64();
        Ok((seconds, (count - self.1) / seconds))
    }
}

async fn peak_memory(node: &mut Process) -> Result<f64> {
    Ok(node.ask("memory VmHWM").await?.parse::<f64>()? / 1e6)
}
