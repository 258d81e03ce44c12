//! One node: all the glue between the network and the library.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use syncrep::Lsn;
use syncrep::driver::{Config, FileLog, Node};
use syncrep::failover::{FileStore, Term};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::Result;
use crate::shell::address_of;

#[derive(Clone)]
pub struct Server {
    node: Node<FileLog, FileStore>,
    cluster: PathBuf,
}

impl Server {
    pub async fn open(name: &str, cluster: &Path) -> Result<Self> {
        let (log, record) = (FileLog::open(cluster.join(name)).await?, cluster.join("record"));
        let node = Node::open(name, log, FileStore::new(record), Config::default()).await?;
        Ok(Self { node, cluster: cluster.to_owned() })
    }

    /// Answers standbys, failovers and new primaries.
    pub async fn serve_peers(self, listener: TcpListener) -> io::Result<()> {
        let mut peers = JoinSet::new();
        loop {
            let (stream, _) = listener.accept().await?;
            stream.set_nodelay(true)?;
            peers.spawn(self.node.serve(stream));
            while peers.try_join_next().is_some() {}
        }
    }

    /// Follows whichever node is the primary, whenever this one is not.
    pub async fn follow(self) {
        loop {
            eprintln!("not following: {}", self.node.follow(|peer| self.dial(&peer)).await);
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    pub async fn take_over(&self) -> Result<Term> {
        Ok(self.node.take_over(|peer| self.dial(&peer)).await?.term())
    }

    pub async fn commit(&self, record: &[u8]) -> Result<Lsn> {
        let leader = self.node.leader().ok_or("this node is not the primary")?;
        Ok(leader.commit(record).await?.lsn())
    }

    /// Each record, with the position of its end. A primary includes those that are not confirmed,
    /// for the story's sake. A real host applies only what `confirmed_beyond` gives.
    pub async fn records(&self) -> Result<Vec<(Lsn, String)>> {
        let end = match self.node.leader() {
            Some(leader) => leader.rep().durable_end(),
            None => self.node.confirmed_beyond(Lsn::ZERO).await?,
        };
        let (mut start, mut all) = (Lsn::ZERO, Vec::new());
        while start < end {
            let records = self.node.log().records(start..end).await?;
            all.extend(
                records.iter().map(|(end, text)| (end, String::from_utf8_lossy(text).into())),
            );
            start = records.end();
        }
        Ok(all)
    }

    fn dial(&self, peer: &str) -> impl Future<Output = io::Result<TcpStream>> + use<> {
        let address = address_of(&self.cluster, peer, "peers");
        async move {
            let stream = TcpStream::connect(address?).await?;
            stream.set_nodelay(true).map(|()| stream)
        }
    }
}
