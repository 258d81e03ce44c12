//! A replicated key-value store that runs itself. All that it takes is in `machine.rs` and `service.rs`.
//!
//! ```text
//! cargo run --features transport --example kv
//! ```
//!
//! That starts three copies of this program, and tries them: see `trial.rs`. `docs/service.md` takes the
//! same service to three machines.

mod client;
mod machine;
mod service;
mod trial;

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;

use syncrep::driver::Transport;
use syncrep::failover::FileStore;
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> ExitCode {
    let arguments =
        Vec::from_iter(std::env::args_os().skip(1).map(|it| it.to_string_lossy().into_owned()));
    let outcome = match &arguments[..] {
        [] => trial::run().await,
        [name, directory, clients, peers @ ..] => {
            node(name, directory.as_ref(), clients, peers).await
        }
        _ => Err("usage: kv [NAME DIRECTORY CLIENT_ADDRESS NAME=ADDRESS...]".into()),
    };
    outcome
        .inspect_err(|error| eprintln!("kv: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// The nodes share `directory`, which has the cluster record.
async fn node(
    name: &str,
    directory: &Path,
    clients: &str,
    peers: &[String],
) -> Result<(), Box<dyn Error>> {
    let peers: Option<Vec<_>> = peers.iter().map(|peer| peer.split_once('=')).collect();
    let peers = Transport::new(peers.ok_or("a peer is NAME=ADDRESS")?);
    let (store, clients) =
        (FileStore::new(directory.join("record")), TcpListener::bind(clients).await?);
    service::run(name, &directory.join(name), store, peers, clients).await
}
