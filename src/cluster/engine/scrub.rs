//! Reads some of the log for nobody, so that damage there is found. What the log does not have is
//! left out.

use std::ops::Range;
use std::task::{Poll, ready};

use super::action::Request;
use super::local::Local;
use super::outside::Outside;
use super::reader::Read;
use crate::cluster::damage::Damage;
use crate::cluster::error::Error;
use crate::lsn::Lsn;

#[derive(Debug)]
pub(super) struct Scrub {
    pub(super) request: Request,
    unread: Range<Lsn>,
    /// With the last damage that had been found when it began.
    reading: Option<(Read, Option<Damage>)>,
}

impl Scrub {
    pub(super) fn new(request: Request, range: Range<Lsn>) -> Self {
        Self { request, unread: range, reading: None }
    }

    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        local: &Local,
    ) -> Poll<Result<(), Error>> {
        let disk = &local.disk;
        loop {
            let there = self.unread.start.max(disk.start())..self.unread.end.min(disk.durable());
            let (read, damage_before) = match &mut self.reading {
                Some(reading) => reading,
                None if there.is_empty() => return Poll::Ready(Ok(())),
                none => {
                    // It is not to follow a log that grows.
                    self.unread = there.clone();
                    none.insert((
                        Read::new(outside, there.clone(), disk.generation()),
                        local.last_damage.clone(),
                    ))
                }
            };
            match (ready!(read.poll(outside, disk)), &local.last_damage) {
                (Ok(wal), _) => {
                    self.unread.start = Lsn::new(self.unread.start.get() + wal.len() as u64)
                }
                (Err(_), Some(damage)) if damage_before.as_ref() != Some(damage) => {
                    return Poll::Ready(Err(Error::Damaged(damage.clone())));
                }
                (Err(Error::Trimmed { .. } | Error::LogChanged), _) => read.abandon(outside),
                (Err(error), _) => return Poll::Ready(Err(error)),
            }
            self.reading = None;
        }
    }

    pub(super) fn abandon(&self, outside: &mut Outside) {
        self.reading.iter().for_each(|(read, _)| read.abandon(outside));
    }
}
