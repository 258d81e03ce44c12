//! Requests from any thread, for one reader.
//!
//! Posting and closing take the same mutex. So each request is either refused, or is taken or
//! dropped by the reader: none is left behind with its sender waiting.

use std::task::Waker;

use crate::sync::Mutex;

#[derive(Debug)]
pub(super) struct Mailbox<T>(Mutex<Option<Open<T>>>);

#[derive(Debug)]
struct Open<T> {
    requests: Vec<T>,
    reader: Option<Waker>,
}

impl<T> Mailbox<T> {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Some(Open { requests: Vec::new(), reader: None })))
    }

    /// Gives the request back if the mailbox is closed.
    pub(super) fn post(&self, request: T) -> Result<(), T> {
        let mut mailbox = self.0.lock();
        let Some(Open { requests, reader }) = &mut *mailbox else { return Err(request) };
        requests.push(request);
        let reader = reader.take();
        drop(mailbox);
        reader.into_iter().for_each(Waker::wake);
        Ok(())
    }

    /// Takes all that is there, and has `waker` woken by the next request.
    pub(super) fn take(&self, waker: &Waker) -> Vec<T> {
        let Some(Open { requests, reader }) = &mut *self.0.lock() else { return Vec::new() };
        if reader.as_ref().is_none_or(|reader| !reader.will_wake(waker)) {
            *reader = Some(waker.clone());
        }
        std::mem::take(requests)
    }

    /// Drops the requests that are left, with the mutex unlocked.
    pub(super) fn close(&self) {
        let left = self.0.lock().take();
        drop(left);
    }
}
