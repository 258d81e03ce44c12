//! One node of the service. A client sends `put KEY VALUE`, `get KEY` or `status`, as a line.

use std::{error::Error, io, path::Path};

use syncrep::driver::{Config, ExecuteError, FileLog, Replica, Transport};
use syncrep::failover::Store;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::machine::Kv;

pub async fn run(
    name: &str,
    data: &Path,
    store: impl Store + 'static,
    peers: Transport,
    clients: TcpListener,
) -> Result<(), Box<dyn Error>> {
    let log = FileLog::open(data).await?;
    let replica = Replica::open(name, log, store, Kv::default(), Config::default()).await?;
    peers.start(replica.node()).await?;
    loop {
        tokio::select! {
            why = replica.node().stopped() => return Err(why.into()),
            client = clients.accept() => tokio::spawn(serve(replica.clone(), client?.0)),
        };
    }
}

async fn serve(
    kv: Replica<Kv, FileLog, impl Store + 'static>,
    client: TcpStream,
) -> io::Result<()> {
    let mut lines = BufReader::new(client).lines();
    while let Some(line) = lines.next_line().await? {
        let answer = match line.split_once(' ').unwrap_or((&line, "")) {
            ("put", pair) => match kv.execute(pair.as_bytes()).await {
                Err(ExecuteError::NotPrimary { primary: Some(name) }) => Ok(format!("ask {name}")),
                outcome => outcome.map(|()| "ok".into()).map_err(Box::from),
            },
            ("get", key) => kv.read(|kv| format!("ok {}", kv.get(key))).await.map_err(Box::from),
            ("status", "") => kv.node().status().await.map(|it| it.to_string()).map_err(Box::from),
            _ => Err(Box::<dyn Error + Send + Sync>::from("no such command")),
        };
        let answer = answer.unwrap_or_else(|error| format!("error: {error}")) + "\n";
        lines.get_mut().write_all(answer.as_bytes()).await?;
    }
    Ok(())
}
