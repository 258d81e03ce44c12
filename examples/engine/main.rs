//! Three nodes of a cluster on std threads and TCP, with no async runtime. The primary is stopped,
//! and its commit survives.
//!
//! `host.rs` is all that it takes to run the engine.

mod host;
mod storage;

use std::collections::HashMap;
use std::error::Error;
use std::net::TcpListener;
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};

use syncrep::failover::{ClusterRecord, FileStore};

use crate::host::{Host, Input};
use crate::storage::Storage;

fn main() -> Result<(), Box<dyn Error>> {
    let directory = tempfile::tempdir()?;
    let record = FileStore::new(directory.path().join("record"));
    block_on(ClusterRecord::create(&record, "example", "ANY 1 (a, b, c)".parse()?))?;

    let (mut listeners, mut addresses) = (Vec::new(), HashMap::new());
    for name in ["a", "b", "c"] {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        addresses.insert(name.to_owned(), listener.local_addr()?);
        listeners.push((name, listener));
    }
    let mut nodes = HashMap::new();
    for (name, listener) in listeners {
        let storage = Storage::new(FileStore::new(directory.path().join(name)), record.clone());
        nodes.insert(name, (Host::spawn(name, &storage, listener, addresses.clone())?, storage));
    }
    let take_over = |name: &str| -> Result<_, Box<dyn Error>> {
        let (answer, answered) = mpsc::channel();
        nodes[name].0.send(Input::TakeOver(answer))?;
        let leader = answered.recv()??;
        println!("{name} is the primary of term {}.", leader.term());
        Ok(leader)
    };

    let leader = take_over("a")?;
    block_on(leader.commit(b"one\n"))?;
    // Until both standbys have caught up once, a failover cannot count on them.
    while !(nodes["b"].1.is_whole()? && nodes["c"].1.is_whole()?) {
        thread::yield_now();
    }
    nodes["a"].0.send(Input::ShutDown)?;
    block_on(leader.ended());

    block_on(take_over("b")?.commit(b"two\n"))?;
    println!("Its log is {:?}.", nodes["b"].1.text());
    Ok(())
}

/// The library's futures need no runtime, only something that polls them.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (pin!(future), Arc::new(Unpark(thread::current())).into());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}
