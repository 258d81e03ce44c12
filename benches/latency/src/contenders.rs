//! Plays one schedule through syncrep, or through a bare `unpark`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use syncrep::Wait;

use crate::cluster::Cluster;
use crate::committers::{Committers, Tasks, Threads};
use crate::schedule::{Event, Schedule};

/// The bare unpark has no more threads than this where it stands beside tasks.
const THREADS_FOR_TASKS: usize = 64;

/// What one turn measured.
#[derive(Debug)]
pub struct Turn {
    /// For each commit, from when it was due until its committer ran.
    pub latencies: Vec<Duration>,
    /// How long each call that released commits took.
    pub releasing_calls: Vec<Duration>,
}

/// `start` is asked for the start of the schedule, once the committers are ready.
pub fn syncrep(
    cluster: &mut Cluster,
    committers: Committers,
    schedule: &Schedule,
    start: impl FnOnce() -> Instant,
) -> Result<Turn> {
    cluster.begin_turn();
    let mut releasing_calls = Vec::with_capacity(schedule.commits());
    let play = |hand_over: &dyn Fn(usize, Wait, Instant)| {
        schedule.play(start(), |event| match event {
            Event::Arrival { number, due } => hand_over(number, cluster.commit(number), due),
            Event::Replies(commits) => releasing_calls.push(cluster.reply(commits.end)),
        });
    };
    let latencies = match committers {
        Committers::Threads(count) => {
            let threads = Threads::start(count, |mut wait: Wait| wait.block().is_ok())?;
            play(&|number, wait, due| threads.hand_over(number, wait, due));
            threads.finish(schedule.commits())
        }
        Committers::Tasks(count) => {
            let tasks = Tasks::start(count)?;
            play(&|number, wait, due| tasks.hand_over(number, wait, due));
            tasks.finish(schedule.commits())
        }
    }?;
    Ok(Turn { latencies, releasing_calls })
}

/// The least that any library could do for a thread: raise a counter, and unpark it.
pub fn bare_unpark(committers: Committers, schedule: &Schedule) -> Result<Turn> {
    let released = Arc::new(AtomicUsize::new(0));
    let seen = Arc::clone(&released);
    let block = move |number| {
        // Acquire pairs with the store below.
        while seen.load(Ordering::Acquire) <= number {
            thread::park();
        }
        true
    };
    let count = match committers {
        Committers::Threads(count) => count,
        Committers::Tasks(count) => count.min(THREADS_FOR_TASKS),
    };
    let threads = Threads::start(count, block)?;
    let mut releasing_calls = Vec::with_capacity(schedule.commits());
    schedule.play(Instant::now(), |event| match event {
        Event::Arrival { number, due } => threads.hand_over(number, number, due),
        Event::Replies(commits) => {
            let start = Instant::now();
            released.store(commits.end, Ordering::Release);
            commits.take(count).for_each(|number| threads.thread_of(number).unpark());
            releasing_calls.push(start.elapsed());
        }
    });
    Ok(Turn { latencies: threads.finish(schedule.commits())?, releasing_calls })
}

#[cfg(test)]
mod tests {
    use syncrep::Level;

    use super::*;

    /// A schedule that began a second ago is one that has stalled for that long.
    #[test]
    fn a_stall_counts_against_every_commit_that_it_delays() {
        let (millis, mut rng) = (Duration::from_millis, fastrand::Rng::with_seed(1));
        let schedule = Schedule::new(1000.0, millis(100), millis(1), &mut rng);
        let mut cluster = Cluster::new(&"a".parse().unwrap(), Level::Flush).unwrap();
        for committers in [Committers::Threads(2), Committers::Tasks(2)] {
            let long_ago = || Instant::now() - millis(1000);
            let Turn { latencies, .. } =
                syncrep(&mut cluster, committers, &schedule, long_ago).unwrap();
            assert!(latencies.len() == schedule.commits() && latencies.len() > 50);
            assert!(latencies.iter().all(|&latency| latency >= millis(899)), "{latencies:?}");
        }
    }
}
