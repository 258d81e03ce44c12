//! Three replicas under load, on real files. In each round one is killed, frozen, damaged or wiped, or
//! hands over. The cluster must then heal by itself. Every node must have every acknowledged record, and
//! no read may be stale.

mod harm;
mod node;
mod register;
mod rounds;

use std::process::ExitCode;
use std::time::Duration;

use syncrep_soak::{Cluster, Result};

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match Cluster::of_this_node() {
        Some((cluster, name)) => node::run(cluster, &name).await,
        None => soak().await,
    };
    if let Err(error) = &outcome {
        eprintln!("soak: {error}");
    }
    ExitCode::from(u8::from(outcome.is_err()))
}

async fn soak() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    let seconds = match &arguments[..] {
        [seconds] => seconds.to_str().and_then(|text| text.parse::<u32>().ok()),
        _ => None,
    };
    let time = Duration::from_secs(seconds.ok_or("usage: scripts/soak SECONDS")?.into());
    let directory = tempfile::tempdir()?;
    match rounds::run(directory.path(), time).await {
        Ok(counts) => {
            println!("{counts}");
            Ok(())
        }
        Err(error) => {
            Err(format!("{error}. The nodes' files and messages are in {:?}", directory.keep())
                .into())
        }
    }
}
