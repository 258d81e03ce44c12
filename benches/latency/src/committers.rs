//! Threads or tasks that each wait for the commits that they are handed, and note how late each was.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use syncrep::Wait;
use tokio::runtime::Runtime;

#[derive(Clone, Copy, Debug)]
pub enum Committers {
    Threads(usize),
    Tasks(usize),
}

impl Committers {
    pub fn count(self) -> usize {
        let (Self::Threads(count) | Self::Tasks(count)) = self;
        count
    }

    pub fn kind(self) -> &'static str {
        match self {
            Self::Threads(_) => "thread",
            Self::Tasks(_) => "task",
        }
    }
}

impl fmt::Display for Committers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.count(), self.kind(), if self.count() == 1 { "" } else { "s" })
    }
}

/// Counts the committers that have started, and then the commits that have ended too.
#[derive(Clone, Debug, Default)]
struct Progress(Arc<AtomicUsize>);

impl Progress {
    fn step(&self) {
        // Relaxed, here and below: the results themselves are handed over by a join.
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    fn wait_for(&self, steps: usize) {
        while self.0.load(Ordering::Relaxed) < steps {
            thread::yield_now();
        }
    }

    /// A commit has ended. Its lateness is `None` if it was not confirmed, or was too soon.
    fn ended(&self, is_confirmed: bool, due: Instant) -> Option<Duration> {
        let lateness = Instant::now().checked_duration_since(due);
        self.step();
        lateness.filter(|_| is_confirmed)
    }
}

const WRONG_RELEASE: &str = "a commit ended before its standbys had replied";

/// Threads that block on a `W` for each commit.
pub struct Threads<W> {
    inboxes: Vec<mpsc::Sender<(W, Instant)>>,
    threads: Vec<JoinHandle<Vec<Option<Duration>>>>,
    progress: Progress,
}

impl<W: Send + 'static> Threads<W> {
    /// `block` says whether the commit was confirmed.
    pub fn start(count: usize, block: impl Fn(W) -> bool + Clone + Send + 'static) -> Result<Self> {
        let mut this =
            Self { inboxes: Vec::new(), threads: Vec::new(), progress: Progress::default() };
        for _ in 0..count {
            let ((inbox, commits), progress, block) =
                (mpsc::channel(), this.progress.clone(), block.clone());
            let run = move || {
                progress.step();
                commits.iter().map(|(wait, due)| progress.ended(block(wait), due)).collect()
            };
            this.threads.push(thread::Builder::new().spawn(run).context("cannot start a thread")?);
            this.inboxes.push(inbox);
        }
        this.progress.wait_for(count);
        Ok(this)
    }

    pub fn hand_over(&self, number: usize, wait: W, due: Instant) {
        self.inboxes[number % self.inboxes.len()].send((wait, due)).expect("it runs until the end");
    }

    pub fn thread_of(&self, number: usize) -> &Thread {
        self.threads[number % self.threads.len()].thread()
    }

    /// The lateness of each of the `commits`.
    pub fn finish(self, commits: usize) -> Result<Vec<Duration>> {
        // Ending the idle threads any sooner would get in the way of the last commits.
        self.progress.wait_for(self.threads.len() + commits);
        drop(self.inboxes);
        let joined =
            self.threads.into_iter().map(|it| it.join().map_err(|_| anyhow!("a thread panicked")));
        joined
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect::<Option<_>>()
            .context(WRONG_RELEASE)
    }
}

/// Tasks that await each commit.
pub struct Tasks {
    inboxes: Vec<tokio::sync::mpsc::UnboundedSender<(Wait, Instant)>>,
    tasks: Vec<tokio::task::JoinHandle<Vec<Option<Duration>>>>,
    progress: Progress,
    runtime: Runtime,
}

impl Tasks {
    pub fn start(count: usize) -> Result<Self> {
        // One core is taken by the thread that keeps the schedule.
        let workers = thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).max(1));
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(workers).build()?;
        let progress = Progress::default();
        let start = |_| {
            let ((inbox, mut commits), progress) =
                (tokio::sync::mpsc::unbounded_channel::<(Wait, _)>(), progress.clone());
            let run = async move {
                progress.step();
                let mut latenesses = Vec::new();
                while let Some((wait, due)) = commits.recv().await {
                    latenesses.push(progress.ended(wait.await.is_ok(), due));
                }
                latenesses
            };
            (inbox, runtime.spawn(run))
        };
        let (inboxes, tasks) = (0..count).map(start).unzip();
        progress.wait_for(count);
        Ok(Self { inboxes, tasks, progress, runtime })
    }

    pub fn hand_over(&self, number: usize, wait: Wait, due: Instant) {
        self.inboxes[number % self.inboxes.len()].send((wait, due)).expect("it runs until the end");
    }

    /// As [`Threads::finish`].
    pub fn finish(self, commits: usize) -> Result<Vec<Duration>> {
        self.progress.wait_for(self.tasks.len() + commits);
        drop(self.inboxes);
        let joined = self.tasks.into_iter().map(|task| self.runtime.block_on(task));
        joined
            .collect::<Result<Vec<_>, _>>()?
            .into_iter()
            .flatten()
            .collect::<Option<_>>()
            .context(WRONG_RELEASE)
    }
}
