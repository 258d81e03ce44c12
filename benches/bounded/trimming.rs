//! Disk, memory and start-up time, after twice the retained size has been written and after 100 times.

use std::path::Path;
use std::time::Duration;

use syncrep_soak::{Cluster, Process, Result, bytes_in};
use tokio::sync::mpsc;

use crate::node::RETAINED_BYTES;

/// Each figure rises and falls with the checkpoints, so it is the mean over one retained size.
const SAMPLES: u64 = 16;

pub async fn measure(directory: &Path) -> Result<()> {
    let cluster = Cluster::create(directory, "ANY 1 (a, b, c)").await?;
    let start = |name| cluster.start(name, mpsc::unbounded_channel().0);
    let [mut a, mut b, mut c] = [start("a")?, start("b")?, start("c")?];
    for node in [&mut a, &mut b, &mut c] {
        node.ask("read").await?;
    }
    a.ask("lead").await?;
    println!(
        "| Retained sizes written | Primary's disk | Its memory | A standby's disk | Its memory | Start-up |\n\
         | ---: |{}",
        " ---: |".repeat(5)
    );
    let (mut written, mut rows) = (0, Vec::new());
    for sizes in [2, 100] {
        a.ask(&format!("write {}", (sizes - written) * RETAINED_BYTES)).await?;
        let mut row = [0.0; 5];
        for _ in 0..SAMPLES {
            a.ask(&format!("write {}", RETAINED_BYTES / SAMPLES)).await?;
            // By then c has stored how far the log is confirmed, so it replays all of that.
            tokio::time::sleep(Duration::from_millis(1200)).await;
            let [a_disk, b_disk] =
                [bytes_in(&directory.join("a"))?, bytes_in(&directory.join("b"))?];
            c.kill().await?;
            c = start("c")?;
            let start_up = c.ask("start-up").await?.parse::<f64>()? * 1e3;
            let sample = [
                a_disk as f64 / 1e6,
                memory(&mut a).await?,
                b_disk as f64 / 1e6,
                memory(&mut b).await?,
                start_up,
            ];
            row.iter_mut().zip(sample).for_each(|(mean, value)| *mean += value / SAMPLES as f64);
        }
        let [a_disk, a_memory, b_disk, b_memory, start_up] = row;
        println!(
            "| {sizes} | {a_disk:.1} MB | {a_memory:.1} MB | {b_disk:.1} MB | {b_memory:.1} MB | {start_up:.1} ms |"
        );
        rows.push(row);
        written = sizes + 1;
    }
    let ratios = rows[1].iter().zip(rows[0]).map(|(late, early)| format!(" {:.2} |", late / early));
    println!("| Ratio |{}\n", String::from_iter(ratios));
    Ok(())
}

async fn memory(node: &mut Process) -> Result<f64> {
    Ok(node.ask("memory VmRSS").await?.parse::<f64>()? / 1e6)
}
