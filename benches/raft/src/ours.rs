//! Three nodes of the driver, with its default options.

use std::collections::HashMap;
use std::time::Duration;

use support::memory::MemoryStore;
use syncrep::driver::{Config, Leader, Node};
use syncrep::failover::ClusterRecord;
use tokio::net::TcpStream;

use crate::disk::{Counted, Disk};
use crate::group_commit::Tuning;
use crate::measure::Cluster;
use crate::wire::{listen, without_delay};

pub struct Ours(Leader);

impl Cluster for Ours {
    async fn start<D: Disk>(logs: [Counted<D>; 3], _: Tuning) -> Self {
        Self(start(logs).await[0].leader().unwrap())
    }

    async fn commit(&self, record: &[u8]) {
        self.0.commit(record).await.unwrap();
    }
}

/// The first of them leads.
pub async fn start<D: Disk>(logs: [Counted<D>; 3]) -> Vec<Node<Counted<D>, MemoryStore>> {
    let store = MemoryStore::default();
    ClusterRecord::create(&store, "bench", "ANY 1 (a, b, c)".parse().unwrap()).await.unwrap();
    let (mut nodes, mut addresses) = (Vec::new(), HashMap::new());
    for (name, log) in ["a", "b", "c"].into_iter().zip(logs) {
        let node = Node::open(name, log, store.clone(), Config::default()).await.unwrap();
        let listener = listen().await;
        addresses.insert(name, listener.local_addr().unwrap());
        nodes.push(node.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(node.serve(without_delay(stream)));
            }
        });
    }
    let dial = move |name: String| {
        let address = addresses[&*name];
        async move { TcpStream::connect(address).await.map(without_delay) }
    };
    nodes[0].take_over(dial.clone()).await.unwrap();
    nodes.iter().for_each(|node| drop(tokio::spawn(node.run(dial.clone()))));
    while nodes.iter().any(|node| node.state().is_rebuilding()) {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    nodes
}
