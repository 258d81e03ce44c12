//! A node's process, and its clients' protocol: a line in, and `ok …` or `error …` out.

use std::net::SocketAddr;
use std::path::Path;
use std::{fs, io};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::AbortHandle;

use crate::Result;
use crate::server::Server;

pub async fn run(name: &str, cluster: &Path) -> Result<()> {
    // However the story ends, that closes our input, and no node is left behind.
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0)
    });
    let server = Server::open(name, cluster).await?;
    let peers = tokio::spawn(server.clone().serve_peers(listen(cluster, name, "peers").await?));
    tokio::spawn(server.clone().follow());
    let clients = listen(cluster, name, "clients").await?;
    println!("ready");
    loop {
        let (client, _) = clients.accept().await?;
        tokio::spawn(serve_client(client, server.clone(), peers.abort_handle()));
    }
}

async fn serve_client(client: TcpStream, server: Server, peers: AbortHandle) -> io::Result<()> {
    let (requests, mut answers) = client.into_split();
    let mut requests = BufReader::new(requests).lines();
    while let Some(request) = requests.next_line().await? {
        let outcome = match request.split_once(' ') {
            Some(("commit", text)) => {
                server.commit(text.as_bytes()).await.map(|end| end.to_string())
            }
            Some(("list", "records")) => server.records().await.map(|records| {
                Vec::from_iter(records.iter().map(|(end, text)| format!("{end} {text}"))).join("\t")
            }),
            Some(("take", "over")) => server.take_over().await.map(|term| term.to_string()),
            Some(("drop", "peers")) => {
                peers.abort();
                Ok("done".into())
            }
            _ => Err("expected: commit TEXT, list records, take over, or drop peers".into()),
        };
        let answer = outcome.map_or_else(|why| format!("error {why}\n"), |ok| format!("ok {ok}\n"));
        answers.write_all(answer.as_bytes()).await?;
    }
    Ok(())
}

/// Takes a free port, and leaves its address in a file for the others.
async fn listen(cluster: &Path, node: &str, purpose: &str) -> io::Result<TcpListener> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (temporary, path) =
        (cluster.join(format!("{node}.new")), cluster.join(format!("{node}.{purpose}")));
    fs::write(&temporary, listener.local_addr()?.to_string())?;
    fs::rename(temporary, path)?;
    Ok(listener)
}

pub fn address_of(cluster: &Path, node: &str, purpose: &str) -> io::Result<SocketAddr> {
    fs::read_to_string(cluster.join(format!("{node}.{purpose}")))?.parse().map_err(io::Error::other)
}
