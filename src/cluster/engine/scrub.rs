//! Reads some of the log for nobody, so that damage there is found.

use std::ops::Range;
use std::task::{Poll, ready};

use super::action::Request;
use super::local::Local;
use super::outside::Outside;
use super::reader::Read;
use crate::cluster::error::Error;
use crate::lsn::Lsn;

#[derive(Debug)]
pub(super) struct Scrub {
    pub(super) request: Request,
    unread: Range<Lsn>,
    read: Option<Read>,
}

impl Scrub {
    pub(super) fn new(request: Request, range: Range<Lsn>) -> Self {
        Self { request, unread: range, read: None }
    }

    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        local: &Local,
    ) -> Poll<Result<(), Error>> {
        while !self.unread.is_empty() {
            let read = match &mut self.read {
                Some(read) => read,
                None if self.unread.end > local.disk.durable() => {
                    return Poll::Ready(Err(Error::LogChanged));
                }
                none => {
                    none.insert(Read::new(outside, self.unread.clone(), local.disk.generation()))
                }
            };
            let bytes = ready!(read.poll(outside, &local.disk))?.len() as u64;
            (self.unread.start, self.read) = (Lsn::new(self.unread.start.get() + bytes), None);
        }
        Poll::Ready(Ok(()))
    }

    pub(super) fn abandon(&self, outside: &mut Outside) {
        self.read.iter().for_each(|read| read.abandon(outside));
    }
}
