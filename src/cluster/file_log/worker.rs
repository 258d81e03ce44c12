//! A thread that does jobs in order. It ends once its handle is dropped and its jobs are done.

use std::io;
use std::sync::mpsc;
use std::thread;

use futures_channel::oneshot;

pub(super) type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Worker(mpsc::Sender<Job>);

impl Worker {
    pub(super) fn spawn(name: &str) -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel::<Job>();
        thread::Builder::new()
            .name(name.into())
            .spawn(|| jobs.into_iter().for_each(|job| job()))?;
        Ok(Self(sender))
    }

    pub(super) fn begin(&self, job: Job) {
        // If the thread has panicked, the job is dropped, which its caller sees.
        let _ = self.0.send(job);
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
