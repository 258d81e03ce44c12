//! The library's `kv` example, on three machines: with etcd for its store, and TLS. `docs/service.md` is
//! the guide. It reads its certificates from the current directory.

#[path = "../../../examples/kv/machine.rs"]
mod machine;
#[path = "../../../examples/kv/service.rs"]
mod service;

use std::error::Error;
use std::process::ExitCode;

use syncrep::driver::Transport;
use syncrep::failover::ClusterRecord;
use syncrep_etcd::EtcdStore;
use syncrep_etcd::etcd_client::{Certificate, ConnectOptions, Identity, TlsOptions};
use tokio::net::TcpListener;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[tokio::main]
async fn main() -> ExitCode {
    let arguments =
        Vec::from_iter(std::env::args_os().skip(1).map(|it| it.to_string_lossy().into_owned()));
    let outcome = match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["create", policy] => create(policy).await,
        ["run", name, clients] => run(name, clients).await,
        _ => Err("usage: kv create POLICY | kv run NAME CLIENT_ADDRESS".into()),
    };
    outcome
        .inspect_err(|error| eprintln!("kv: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn create(policy: &str) -> Result<()> {
    ClusterRecord::create(&store().await?, "kv", policy.parse()?).await?;
    Ok(())
}

async fn run(name: &str, clients: &str) -> Result<()> {
    let peers = setting("KV_PEERS")?;
    let peers: Option<Vec<_>> = peers.split_whitespace().map(|peer| peer.split_once('=')).collect();
    let peers = Transport::new(peers.ok_or("KV_PEERS: each is NAME=HOST:PORT")?);
    let peers = peers.tls("ca.pem", format!("{name}.pem"), format!("{name}.key"));
    let (data, clients) = (format!("data-{name}"), TcpListener::bind(clients).await?);
    service::run(name, data.as_ref(), store().await?, peers, clients).await
}

async fn store() -> Result<EtcdStore> {
    let read = |path: &str| std::fs::read(path).map_err(|error| format!("{path}: {error}"));
    let tls = TlsOptions::new()
        .ca_certificate(Certificate::from_pem(read("etcd-ca.pem")?))
        .identity(Identity::from_pem(read("etcd-client.pem")?, read("etcd-client.key")?));
    let options = Some(ConnectOptions::new().with_tls(tls));
    Ok(EtcdStore::connect(setting("KV_ETCD")?.split_whitespace(), "/syncrep/kv", options).await?)
}

fn setting(name: &str) -> Result<String> {
    Ok(std::env::var(name).map_err(|error| format!("{name}: {error}"))?)
}
