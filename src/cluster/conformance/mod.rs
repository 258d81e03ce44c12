//! Checks that a [`Log`](crate::driver::Log) or a [`Store`](crate::failover::Store) of your own keeps its
//! contract, without which commits can be lost. Call the checks from a test, on any executor.
//!
//! ```
//! # use syncrep::{conformance::check_store, failover::FileStore};
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let directory = tempfile::tempdir()?;
//! check_store(async || Ok(FileStore::new(directory.path().join("scratch")))).await?;
//! # Ok(()) }
//! ```
//!
//! The checks write to what they are given, so give them nothing that a cluster uses. No check has a
//! timeout. If a future is dropped, the check just ends.

mod log;
mod store;
mod trimming;

use std::future::poll_fn;
use std::io;
use std::task::Poll;

pub use self::log::{LogOnTrial, Untried, check_log};
pub use self::store::check_store;
pub use self::trimming::check_trimming;

/// A promise was not kept.
#[derive(Debug, thiserror::Error)]
#[error("this promise is broken: {promise}. {evidence}")]
pub struct Broken {
    promise: &'static str,
    evidence: String,
}

impl Broken {
    /// The promise, as a sentence.
    pub fn promise(&self) -> &'static str {
        self.promise
    }
}

#[derive(Clone, Copy)]
struct Promise(&'static str);

impl Promise {
    fn require(self, holds: bool, evidence: impl FnOnce() -> String) -> Result<(), Broken> {
        if holds { Ok(()) } else { Err(Broken { promise: self.0, evidence: evidence() }) }
    }

    /// For a call that has no reason to fail.
    fn call<T>(self, outcome: io::Result<T>) -> Result<T, Broken> {
        outcome.map_err(|error| Broken {
            promise: self.0,
            evidence: format!("A call failed: {error}"),
        })
    }
}

/// Bytes of every value, which differ with the `seed` and do not repeat.
fn noise(seed: u64, length: usize) -> Vec<u8> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(seed), next)
        .skip(2)
        .take(length)
        .map(|state| (state >> 56) as u8)
        .collect()
}

/// Polls all the futures in turn, so that their calls overlap.
async fn overlapping<F: Future>(futures: impl IntoIterator<Item = F>) -> Vec<F::Output> {
    let mut all = Vec::from_iter(futures.into_iter().map(|future| (Box::pin(future), None)));
    poll_fn(|cx| {
        for (future, outcome) in all.iter_mut().filter(|(_, outcome)| outcome.is_none()) {
            if let Poll::Ready(value) = future.as_mut().poll(cx) {
                *outcome = Some(value);
            }
        }
        if all.iter().all(|(_, outcome)| outcome.is_some()) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    })
    .await;
    all.into_iter().filter_map(|(_, outcome)| outcome).collect()
}
