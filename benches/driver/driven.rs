//! Four nodes of the driver, with its default options.

use std::collections::HashMap;
use std::sync::Arc;

use syncrep::State;
use syncrep::driver::{Config, Leader, Node};
use syncrep::failover::ClusterRecord;
use tokio::net::TcpStream;

use crate::{Cluster, listen, without_delay};
use support::memory::{MemoryLog, MemoryStore};

#[derive(Clone)]
pub struct Driven(Leader);

impl Cluster for Driven {
    async fn start() -> (Self, [MemoryLog; 3]) {
        let store = MemoryStore::default();
        ClusterRecord::create(&store, "bench", "ANY 2 (b, c, d)".parse().unwrap()).await.unwrap();
        let (mut nodes, mut addresses) = (Vec::new(), HashMap::new());
        for name in ["a", "b", "c", "d"] {
            let node = Node::open(name, MemoryLog::default(), store.clone(), Config::default());
            let (node, listener) = (node.await.unwrap(), listen().await);
            addresses.insert(name, listener.local_addr().unwrap());
            nodes.push(node.clone());
            tokio::spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(node.serve(without_delay(stream)));
                }
            });
        }
        let addresses = Arc::new(addresses);
        let dial = move |name: String| {
            let address = addresses[&*name];
            async move { TcpStream::connect(address).await.map(without_delay) }
        };
        let leader = nodes[0].take_over(dial.clone()).await.unwrap();
        for standby in &nodes[1..] {
            let (standby, dial) = (standby.clone(), dial.clone());
            tokio::spawn(async move { standby.follow(dial).await });
        }
        let streaming = || {
            leader.rep().snapshots().iter().filter(|(_, s)| s.state() == State::Streaming).count()
        };
        while streaming() < 3 {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
        (Self(leader), [1, 2, 3].map(|index| nodes[index].log().clone()))
    }

    async fn commit(&self, record: &[u8]) {
        self.0.commit(record).await.unwrap();
    }
}
