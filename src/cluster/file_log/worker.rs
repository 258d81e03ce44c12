//! A thread that does jobs in order. It ends once its handles are dropped and its jobs are done.

use std::io;
use std::sync::mpsc;
use std::thread;

use futures_channel::oneshot;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub(super) struct Worker(Option<mpsc::Sender<Job>>);

impl Worker {
    /// It has no thread, and does each job at once. A simulation needs that to be repeatable.
    pub(super) const INLINE: Self = Self(None);

    pub(super) fn spawn(name: &str) -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel::<Job>();
        thread::Builder::new()
            .name(name.into())
            .spawn(|| jobs.into_iter().for_each(|job| job()))?;
        Ok(Self(Some(sender)))
    }

    pub(super) fn begin(&self, job: Job) {
        match &self.0 {
            // If the thread has panicked, the job is dropped, which its caller sees.
            Some(jobs) => drop(jobs.send(job)),
            None => job(),
        }
    }

    /// What `job` has captured is dropped before this returns. It is done even if the future is dropped.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (answer, answered) = oneshot::channel();
        self.begin(Box::new(move || drop(answer.send(job()))));
        answered.await.map_err(|_| io::Error::other("the log's thread has panicked"))?
    }
}
