//! Linearizable reads with no lease: each waits for a round trip that began after it.

use std::sync::Arc;

use openraft::ReadPolicy::ReadIndex;
use support::memory::MemoryStore;
use syncrep::driver::Node;

use crate::disk::{Counted, Memory};
use crate::group_commit::GroupCommit;
use crate::measure::{Figures, Operation, RECORD, Trial, load, runtime};
use crate::open_raft::{self, Raft};
use crate::{Contender, ours};

pub const HEADINGS: &str =
    "syncrep | openraft | openraft, with readers that share calls | syncrep, on a standby";

pub const CONTENDERS: [Contender; 4] = [
    |trial| run(trial, async |logs| node(logs, 0).await),
    |trial| run(trial, open_raft::start),
    |trial| run(trial, async |logs| shared(open_raft::start(logs).await, trial)),
    |trial| run(trial, async |logs| node(logs, 1).await),
];

type Logs = [Counted<Memory>; 3];

fn run<O: Operation>(trial: Trial, start: impl AsyncFnOnce(Logs) -> O) -> Figures {
    let directory = tempfile::tempdir().unwrap();
    runtime().block_on(async {
        load(start(Counted::three_in(directory.path()).await).await, trial).await.1
    })
}

async fn node(logs: Logs, index: usize) -> impl Operation {
    let mut nodes = ours::start(logs).await;
    nodes[0].leader().unwrap().commit(&RECORD).await.unwrap();
    nodes.swap_remove(index)
}

impl Operation for Node<Counted<Memory>, MemoryStore> {
    async fn call(&self) {
        assert!(self.read_barrier().await.unwrap().get() >= RECORD.len() as u64);
    }
}

impl Operation for Raft {
    async fn call(&self) {
        self.ensure_linearizable(ReadIndex).await.unwrap();
    }
}

fn shared(leader: Raft, trial: Trial) -> impl Operation {
    let queue = Arc::new(GroupCommit::new(trial.tuning));
    tokio::spawn(Arc::clone(&queue).serve(move |_| {
        let leader = leader.clone();
        async move { leader.ensure_linearizable(ReadIndex).await.is_ok() }
    }));
    queue
}

impl Operation for Arc<GroupCommit> {
    fn call(&self) -> impl Future<Output = ()> + Send {
        self.commit(&[])
    }
}
